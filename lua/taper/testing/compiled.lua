-- Holding a compiled function to what it does eagerly.
local arguments = require "taper.internal.arguments"
local compare = require "taper.testing.compare"
local compile = require("taper.compile").compile
local tp = require "taper.tensor"
local tree = require "taper.tensor.tree"

local compiled = {}

local function reach(x)
  local last = x:storage_offset()
  for d = 1, x:dim() do
    last = last + (x:size(d) - 1) * x:stride(d)
  end
  return x:numel() > 0 and last + 1 or 0
end

---Copies of the tensors in `inputs` with the same strides, offsets and sharing of storage, perhaps on another device.
---@param inputs any[]
---@param device? string
---@return table packed
function compiled.replicas(inputs, device)
  local lengths, stores, copies = {}, {}, {}
  for _, x in ipairs(tree.tensors(inputs)) do
    lengths[x:storage_id()] = math.max(lengths[x:storage_id()] or 0, reach(x))
  end
  return tree.map(tree.pack(unpack(inputs, 1, table.maxn(inputs))), function(x)
    local id, address = x:storage_id(), tostring(x.ptr_)
    stores[id] = stores[id] or x:detach():as_strided({ lengths[id] }, { 1 }, 0):clone():to(device or x:device())
    copies[address] = copies[address] or stores[id]:as_strided(x:shape(), x:stride(), x:storage_offset()):detach()
    return copies[address]:requires_grad_(x.requires_grad)
  end)
end

---Everything that two calls give or change, with a name for each. The second call of a compiled function is a replay.
local function observe(fn, inputs, stream, state)
  local args, seen = compiled.replicas(inputs), {}
  local function note(x, ...) seen[#seen + 1] = { name = string.format(...), value = x and x:detach():clone() } end
  stream:copy_(state)
  for call = 1, 2 do
    for i, y in ipairs(tree.tensors({ fn(tree.unpack(args)) })) do
      note(y, "result %d of call %d", i, call)
    end
    for i, x in ipairs(tree.tensors(args)) do
      note(x, "input %d after call %d", i, call)
      note(x.grad, "the gradient of input %d after call %d", i, call)
    end
  end
  return seen
end

---@param fn function
---@param inputs any[]
---@param options? {exact?: boolean, rtol?: number, atol?: number, ulps?: number}
---@return string? difference
function compiled.equals_eager(fn, inputs, options)
  local any = arguments.OPTIONAL
  options = arguments.options("compiled_equals_eager", options, { exact = true, rtol = any, atol = any, ulps = any })
  local first = tree.tensors(inputs)[1]
  local stream = tp.random_state(first and first:device())
  local state, tolerance = stream:clone(), { rtol = options.rtol, atol = options.atol, ulps = options.ulps }
  local eager = observe(fn, inputs, stream, state)
  local fused = observe(compile(fn, { exact = options.exact }), inputs, stream, state)
  for i, wanted in ipairs(eager) do
    local got = fused[i] and fused[i].name == wanted.name and fused[i].value
    local difference
    if not got or not wanted.value then
      difference = (got or wanted.value) and "only one of the two has it"
    elseif got:dtype() ~= wanted.value:dtype() then
      difference = compare.identical(got, wanted.value)
    else
      difference = compare.close(got, wanted.value, tolerance)
    end
    if difference then return ("%s differs between compiled and eager: %s"):format(wanted.name, difference) end
  end
end

---@param kernels integer
---@param fn function|taper.Compiled
---@param inputs any[]
---@return string? difference
function compiled.fuses_into(kernels, fn, inputs)
  local step = type(fn) == "table" and rawget(fn, "variants") and fn or compile(fn)
  step(tree.unpack(compiled.replicas(inputs)))
  local stats = step:stats()
  if stats.kernels == kernels then return nil end
  local text = "its %d ops became %d kernels and %d library calls, but %d kernels were expected; tp.explain says why"
  return text:format(stats.ops, stats.kernels, stats.calls, kernels)
end

return compiled
