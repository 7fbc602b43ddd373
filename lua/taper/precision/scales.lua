-- Scales: the factor that brings a tensor, or each block of it, into a format's range before it is rounded.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local ops = require("taper.tensor.pointwise").ops
local views = require "taper.tensor.views"

local raise = core.raise

local scales = {}

---How a scale follows from amax. "exact": amax becomes the target. "power_of_two": the largest such scale that keeps
---amax within the target. "mx": amax gets the target's exponent, as in OCP Microscaling, and may be clipped.
---@alias taper.ScaleRule "exact"|"power_of_two"|"mx"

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
---@return taper.ScaleRule
function scales.check_rule(op, rule)
  if not RULES[rule] then
    raise('%s: scale_rule must be "exact", "power_of_two" or "mx", not %s', op, arguments.describe(rule))
  end
  return rule
end

---@param op string
---@param what string
---@param value any
---@return number
function scales.check_positive(op, what, value)
  if type(value) ~= "number" or not (value >= 2 ^ -126 and value < 2 ^ 128) then
    raise("%s: %s must be a positive number within float32's range, not %s", op, what, arguments.describe(value))
  end
  return value
end

---@param op string
---@param block any a length, or {rows, columns}
---@return integer[] block {rows, columns}
function scales.check_block(op, block)
  if type(block) ~= "table" then block = { 1, block } end
  if
    #block ~= 2
    or arguments.integer(op, "a block's size", block[1]) < 1
    or arguments.integer(op, "a block's size", block[2]) < 1
  then
    raise("%s: a block is a positive length, or {rows, columns}", op)
  end
  return { block[1], block[2] }
end

---Whether an amax can give a scale: it is not 0, infinite or NaN.
---@param amax taper.Tensor
---@return taper.Tensor
function scales.usable(amax) return amax:gt(0):logical_and(amax:lt(math.huge)) end

---The scale for `amax`, or 1 where that is not usable. Both it and its inverse are normal float32 numbers.
---@param amax taper.Tensor
---@param target number
---@param rule taper.ScaleRule
---@return taper.Tensor
function scales.from_amax(amax, target, rule)
  local scale = RULES[rule](amax:clamp_min(math.max(target, 1) * 2 ^ -126), target)
  return ops.where(scales.usable(amax), scale:clamp_min(2 ^ -126), 1)
end

---The largest magnitude along `dims`, which are kept, or over all; NaN wins.
---@param x taper.Tensor
---@param dims? integer[]
---@return taper.Tensor float32
function scales.amax(x, dims)
  local sizes = ops.as_float32(x):abs()
  return x:numel() == 0 and sizes:sum(dims, { keepdim = dims ~= nil }) or sizes:amax(dims, { keepdim = dims ~= nil })
end

---A matrix as (row blocks, rows, column blocks, columns), padded with zeros to whole blocks.
---@param x taper.Tensor
---@param block integer[]
---@return taper.Tensor
function scales.to_blocks(x, block)
  for dim = 1, 2 do
    local shape = x:shape()
    shape[dim] = -shape[dim] % block[dim]
    if shape[dim] > 0 then
      x = views.cat({ x, create.zeros(shape, { dtype = x:dtype(), device = x:device() }) }, dim)
    end
  end
  return x:reshape({ x:size(1) / block[1], block[1], x:size(2) / block[2], block[2] })
end

---The inverse of to_blocks.
---@param blocks taper.Tensor
---@param shape integer[] the matrix's
---@return taper.Tensor
function scales.from_blocks(blocks, shape)
  local sizes = blocks:shape()
  return blocks:reshape({ sizes[1] * sizes[2], sizes[3] * sizes[4] }):narrow(1, 1, shape[1]):narrow(2, 1, shape[2])
end

---`x` as a matrix whose rows run along its last dimension.
---@param x taper.Tensor
---@return taper.Tensor
function scales.as_matrix(x)
  local shape, rows = x:shape(), 1
  for dim = 1, #shape - 1 do
    rows = rows * shape[dim]
  end
  return #shape == 2 and x or x:reshape({ rows, shape[#shape] or 1 })
end

return scales
