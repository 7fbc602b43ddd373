-- What composite ops share: they compute narrow floats in float32, as one fused region, and round once.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local scope = require "taper.tensor.scope"

local composite = {}

---The dtype that sums and exponentials of `x` are computed in.
---@param x taper.Tensor
---@return taper.Dtype
function composite.wide_dtype(x) return x:dtype() == "float64" and "float64" or "float32" end

---@param x taper.Tensor
---@return taper.Tensor
function composite.widen(x) return x:to(composite.wide_dtype(x)) end

---The dtype that an op of autocast's float32 column gives: the one asked for, else float32 under autocast, else x's.
---@param op string
---@param x taper.Tensor
---@param asked? taper.Dtype
---@return taper.Dtype
function composite.result_dtype(op, x, asked)
  handle.peek(op, x)
  local dtype = asked and arguments.dtype(op, asked) or arguments.dtype(op, x:dtype())
  if not core.C.tp_dtype_is_float(dtype) then
    core.raise("%s: not defined for %s; cast to a floating dtype first", op, arguments.dtype_names[dtype])
  end
  return not asked and core.modes.autocast >= 0 and composite.wide_dtype(x) or arguments.dtype_names[dtype]
end

---`fn(x, ...)` on the widened `x`, fused, and rounded to `dtype`.
---@param dtype taper.Dtype
---@param fn fun(x: taper.Tensor, ...): taper.Tensor
---@param x taper.Tensor
---@param ... any
---@return taper.Tensor
function composite.in_float32(dtype, fn, x, ...)
  return scope.fuse(
    function(...) return fn(dtype == "float64" and x:to(dtype) or composite.widen(x), ...):to(dtype) end,
    ...
  )
end

---The options that make a new tensor match `x`, with `overrides` on top.
---@param x taper.Tensor
---@param overrides? table
---@return taper.TensorOptions
function composite.like(x, overrides)
  if overrides ~= nil and type(overrides) ~= "table" then return overrides end -- for the creator to refuse
  local options = { dtype = x:dtype(), device = x:device() }
  for key, value in pairs(overrides or options) do
    options[key] = value
  end
  return options
end

---Gives the method `name` an in-place form, `name_`, which writes its result back.
---@param name string
function composite.in_place(name)
  local function write(x, ...)
    -- The result's gradient may need the old values.
    local before = core.modes.grad and x:clone() or x
    x:copy_(before[name](before, ...))
  end
  handle.Tensor[name .. "_"] = function(x, ...)
    handle.peek(name .. "_", x)
    scope.fuse(write, x, ...)
    return x
  end
end

---For an op whose result has a size that depends on the values.
---@param op string
---@param advice string what to do instead
function composite.refuse_in_trace(op, advice)
  if core.C.tp_tracing() then
    core.raise("%s: the result's size depends on the values, so it cannot be compiled; %s", op, advice)
  end
end

---0, 1, ... along one dimension of `x`, with size 1 in the others.
---@param x taper.Tensor
---@param dim integer from 1
---@return taper.Tensor
function composite.positions(x, dim)
  local shape = {}
  for d = 1, x:dim() do
    shape[d] = d == dim and x:size(d) or 1
  end
  return handle.make(core.C.tp_iota, shape[dim], arguments.device("arange", x:device())):view(shape)
end

return composite
