-- One scale for a whole tensor: the factor that brings it into a format's range before it is rounded.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local ops = require("taper.tensor.pointwise").ops

local scales = {}

local function binade(number) return 2 ^ (select(2, math.frexp(number)) - 1) end

local RULES = {
  exact = function(amax, target) return target / amax end,
  power_of_two = function(amax, target) -- by exponents alone, since a compiled division may be approximate
    local below, top = ops.binade(amax), binade(target)
    return ops.where(amax:gt(below * (target / top)), top / 2, top) / below
  end,
  mx = function(amax, target) return binade(target) / ops.binade(amax) end,
}

---@param op string
---@param rule any
---@return "exact"|"power_of_two"|"mx"
function scales.check_rule(op, rule)
  if not RULES[rule] then
    local given = arguments.describe(rule)
    core.raise('%s: with no block, scale_rule must be "exact", "power_of_two" or "mx", not %s', op, given)
  end
  return rule
end

---@param op string
---@param what string
---@param value any
---@return number
function scales.check_positive(op, what, value)
  if type(value) ~= "number" or not (value >= 2 ^ -126 and value < 2 ^ 128) then
    core.raise("%s: %s must be a positive number within float32's range, not %s", op, what, arguments.describe(value))
  end
  return value
end

---Whether an amax can give a scale: it is not 0, infinite or NaN.
---@param amax taper.Tensor
---@return taper.Tensor
function scales.usable(amax) return amax:gt(0):logical_and(amax:lt(math.huge)) end

---The scale for `amax`, or 1 where that is not usable. Both it and its inverse are normal float32 numbers.
---@param amax taper.Tensor
---@param target number
---@param rule "exact"|"power_of_two"|"mx"
---@return taper.Tensor
function scales.from_amax(amax, target, rule)
  local scale = RULES[rule](amax:clamp_min(math.max(target, 1) * 2 ^ -126), target)
  return ops.where(scales.usable(amax), scale:clamp_min(2 ^ -126), 1)
end

---The largest magnitude along `dim`, which is kept, or over all; NaN wins.
---@param x taper.Tensor
---@param dim? integer
---@return taper.Tensor float32
function scales.amax(x, dim)
  local sizes, options = ops.as_float32(x):abs(), { keepdim = dim ~= nil }
  return x:numel() == 0 and sizes:sum(dim, options) or sizes:amax(dim, options)
end

return scales
