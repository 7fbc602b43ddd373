-- Attention's options, for the specs of each of its forms. A case gets the sizes (n.batch, n.heads, n.queries, n.keys)
-- and `use`, which puts a tensor on the device; a floating one becomes a leaf whose gradient is compared.
local modes = require "taper.tensor.modes"
local tp = require "taper"

local cases = {}

local function documents(n) return tp.rand({ n.batch, n.keys }):lt(3 / n.keys):long():cumsum(2) end

cases.OPTIONS = {
  causal = function() return { causal = true } end,
  scale = function() return { scale = 0.2 } end,
  window = function(n) return { window = math.ceil(n.keys * 0.45) } end,
  documents = function(n, use) return { documents = use(documents(n)), offset = n.queries ~= n.keys and 0 or nil } end,
  lengths = function(n, use) return { lengths = use((tp.linspace(0, 0.7, n.batch) * n.keys):long()) } end,
  offset = function(n, use) return { offset = use(tp.randint(0, n.keys - n.queries + 1, { n.batch })) } end,
  mask = function(n, use) return { mask = use(tp.rand({ n.heads, n.queries, n.keys }):lt(0.7)) } end,
  prefix = function(n, use)
    local prefix = use(tp.randint(0, n.keys, { n.batch }))
    return { mask = function(at) return at.key:lt(prefix[at.batch]):logical_or(at.key:le(at.query)) end }
  end,
  softcap = function() return { softcap = 2 } end,
  bias = function(n, use) return { bias = use(tp.randn({ n.batch, 1, n.queries, n.keys })) } end,
  alibi = function(n, use)
    local logs = use(tp.rand({ n.heads }) - math.log(n.keys))
    return { score = function(s, at) return s - logs:exp()[at.head] * (at.query - at.key):abs() end }
  end,
  relative = function(n, use)
    local learned, temperature = use(tp.randn({ n.heads, 9 })), use(tp.tensor(0.8))
    local function distance(at) return (at.query - at.key):clamp(-4, 4) + 4 end
    return { score = function(s, at) return s * temperature + learned[{ at.head, distance(at) }] end }
  end,
  sinks = function(n, use) return { sinks = use(tp.randn({ n.heads })) } end,
  dropout = function() return { dropout = 0.25 } end,
  lse = function() return { return_lse = true } end,
}

---A random choice of options, by name. Documents and offsets need a key at each query's position.
function cases.choose(n)
  local names = {}
  for _, name in ipairs(require("taper.internal.arguments").sorted_keys(cases.OPTIONS)) do
    local fits = n.queries <= n.keys or name ~= "documents" and name ~= "offset"
    if tp.rand({}, { device = "cpu" }):item() < 0.3 and fits then names[#names + 1] = name end
  end
  return names
end

local function inputs_for(n, names, device, dtype)
  local leaves = {}
  local function use(x, rounded)
    x = x:to(device)
    if not x:is_floating_point() then return x end
    leaves[#leaves + 1] = (rounded and x:to(n.dtype or "float32"):to(dtype) or dtype == "float64" and x:double() or x)
    return leaves[#leaves]:requires_grad_()
  end
  local operands, options = {}, {}
  local shapes = {
    { n.heads, n.queries, n.size },
    { n.key_heads, n.keys, n.size },
    { n.key_heads, n.keys, n.value_size or n.size },
  }
  if n.packed then
    local joined = use(tp.randn({ n.batch, n.keys, n.heads + 2 * n.key_heads, n.size }), true)
    operands = joined:transpose(2, 3):split({ n.heads, n.key_heads, n.key_heads }, 2)
  end
  for i = #operands + 1, 3 do
    operands[i] = use(tp.randn({ n.batch, unpack(shapes[i]) }), true)
  end
  for _, name in ipairs(names) do
    for key, value in pairs(cases.OPTIONS[name](n, use)) do
      options[key] = value
    end
  end
  local shape = { n.batch, n.heads, n.queries, n.value_size or n.size }
  return operands, options, leaves, tp.randn(shape):to(n.dtype or "float32"):to(device)
end

---The results of `attention` with these options, then every gradient, on the CPU in float64. `how` has the `device`,
---the `dtype` to compute in, and perhaps `compiled`. The inputs depend only on the sizes and the names.
function cases.results(attention, n, names, how)
  local before = tp.get_default_device()
  tp.set_default_device("cpu")
  tp.seed(n.queries + n.keys)
  local operands, options, leaves, weights = inputs_for(n, names, how.device, how.dtype)
  tp.set_default_device(before)
  local recipe = n.rounded and tp.amp.recipe({ attention = { key = n.rounded, probabilities = n.rounded } })
  local function run()
    local output, lse = modes.with("recipe", recipe, attention, operands[1], operands[2], operands[3], options)
    lse = lse and tp.where(lse:eq(-math.huge), 7, lse)
    if n.forward_only then return { output, lse } end
    local loss = (output * weights):sum()
    local grads = tp.grad(lse and loss + lse:sin():sum() or loss, leaves, { allow_unused = true })
    local results = { output:detach(), lse and lse:detach() }
    for i = 1, #leaves do
      results[#results + 1] = grads[i]
    end
    return results
  end
  tp.seed(1)
  local results = (n.forward_only and tp.no_grad or tp.enable_grad)(how.compiled and tp.compile(run) or run)
  for i, x in ipairs(results) do
    results[i] = x:cpu():double()
  end
  return results
end

return cases
