-- What lets a step stay on the device: conditions, state made on first use, flags and taps.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local modes = require "taper.tensor.modes"
local scope = require "taper.tensor.scope"
local tree = require "taper.tensor.tree"

local C = core.C

local control = {}

---The flags of the open tp.when calls, outermost first.
---@type taper.Tensor[]
control.conditions = {}

---Calls `fn(...)`, whose in-place writes happen only if the one-element tensor `flag` is non-zero. A compiled
---function skips the products and factorisations that only those writes need. So does tp.fuse, and on a GPU it then
---waits for the flag; otherwise the host never does.
---@param flag taper.Tensor
---@param fn function
---@param ... any
---@return any ...
function control.when(flag, fn, ...)
  core.check(C.tp_when_begin, handle.pointer("when", flag))
  local conditions = control.conditions
  conditions[#conditions + 1] = flag
  return core.finally(function()
    conditions[#conditions] = nil
    C.tp_when_end()
  end, fn, ...)
end

-- Runs `init` and its ops at once: state must have its values even if the fused region around it fails.
local function made_now(init, ...)
  local results = tree.pack(scope.scope(init, ...))
  core.check(C.tp_fuse_flush)
  return results
end

---Calls `init(...)` at once, outside any trace or tp.when, and keeps the tensors that it returns. For state made on
---first use: `self.m = self.m or tp.state(function() return tp.zeros(shape) end)`.
---@param init function
---@param ... any
---@return any ...
function control.state(init, ...)
  local conditions = control.conditions
  control.conditions = {}
  C.tp_trace_suspend()
  local results = core.finally(function()
    C.tp_trace_resume()
    control.conditions = conditions
  end, made_now, init, ...)
  tree.map(results, handle.Tensor.keep)
  return tree.unpack(results)
end

---A bool scalar on the device: whether every index since the last report was in range.
---@param device? string
---@return taper.Tensor
function control.indices_valid(device)
  local code = arguments.device("indices_valid", device or modes.get("device"))
  return handle.make(C.tp_flag_read, code, C.TP_FLAG_BAD_INDEX, false):logical_not()
end

---The latest value of each tap, and the taps of the trace that is open.
---@type table<string, taper.Tensor>, table<string, taper.Tensor>?
control.taps, control.traced_taps = {}, nil

---Whether a trace is open that need not round as eager code does.
control.may_reround = false

---With a tensor: remembers its values under `name` each time this line runs, in a compiled step too, and returns it.
---With a name alone: the latest values.
---@param name string
---@param x? taper.Tensor
---@return taper.Tensor
function control.tap(name, x)
  if type(name) ~= "string" then core.raise("tap: the name must be a string, not %s", arguments.describe(name)) end
  if not x then return control.taps[name] or core.raise("tap: nothing has been tapped as %q", name) end
  handle.peek("tap", x)
  local taps = C.tp_tracing() and control.traced_taps or control.taps
  taps[name] = x:detach():clone():keep()
  return x
end

return control
