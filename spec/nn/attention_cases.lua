-- Attention's options, for the specs of each of its forms. A case gets the sizes (n.batch, n.heads, n.queries, n.keys)
-- and `use`, which puts a tensor on the device; a floating one becomes a leaf whose gradient is compared.
local core = require "taper.internal.core"
local modes = require "taper.tensor.modes"
local tp = require "taper"

local cases = {}

local LEARN = { bias = true, alibi = true, relative = true } -- which `n.constants` leaves out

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

---A recipe's attention with its four operands in one format.
function cases.all_in(format) return { query = format, key = format, value = format, probabilities = format } end

---One that runs on FP8 tensor cores.
cases.FP8 = cases.all_in({ format = "e4m3", scaling = "current" })
cases.FP8.probabilities = { format = "e4m3", scale = 256 }

---A random choice of options, by name. Documents and offsets need a key at each query's position.
function cases.choose(n)
  local names = {}
  for _, name in ipairs(require("taper.internal.arguments").sorted_keys(cases.OPTIONS)) do
    local fits = (n.queries <= n.keys or name ~= "documents" and name ~= "offset") and not (n.constants and LEARN[name])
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
  for i, shape in ipairs(n.packed and { { n.keys, n.heads + 2 * n.key_heads, n.size } } or shapes) do
    operands[i] = use(tp.randn({ n.batch, unpack(shape) }), true)
  end
  for _, name in ipairs(names) do
    for key, value in pairs(cases.OPTIONS[name](n, use)) do
      options[key] = value
    end
  end
  local shape = { n.batch, n.heads, n.queries, n.value_size or n.size }
  return operands, options, leaves, tp.randn(shape):to(n.dtype or "float32"):to(device)
end

---A function that gives the results of `attention` with these options, then every gradient. `how` has the `device` and
---the `dtype` to compute in. The inputs depend only on the sizes and the names.
function cases.step(attention, n, names, how)
  local before = tp.get_default_device()
  tp.set_default_device("cpu")
  tp.seed(n.queries + n.keys)
  local operands, options, leaves, weights = inputs_for(n, names, how.device, how.dtype)
  tp.set_default_device(before)
  local recipe = n.rounded and tp.amp.recipe({ attention = n.rounded })
  local function run()
    local qkv = n.packed and operands[1]:transpose(2, 3):split({ n.heads, n.key_heads, n.key_heads }, 2) or operands
    local output, lse = modes.with("recipe", recipe, attention, qkv[1], qkv[2], qkv[3], options)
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
  return function() return (n.forward_only and tp.no_grad or tp.enable_grad)(run) end
end

---What that gives, `compiled` if `how` says so, on the CPU in float64.
function cases.results(attention, n, names, how)
  local step = cases.step(attention, n, names, how)
  tp.seed(1)
  tp.deterministic(n.repeatable or false)
  local results = core.finally(function() tp.deterministic(false) end, how.compiled and tp.compile(step) or step)
  for i, x in ipairs(results) do
    results[i] = x:cpu():double()
  end
  return results
end

return cases
