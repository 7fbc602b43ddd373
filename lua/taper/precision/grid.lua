-- Rounding to a sorted list of values, by a binary search that fuses like any other ops.
local control = require "taper.tensor.control"
local create = require "taper.tensor.create"
local ops = require("taper.tensor.pointwise").ops
local random = require "taper.tensor.random"

---@nodoc
---@class taper.Grid
---@field values number[] rising
---@field private size integer a power of two that is at least their count
---@field private origin integer the position of the first value that is not negative, which counts as even
---@field private on_device table<string, taper.Tensor>
local Grid = {}
Grid.__index = Grid

---@param values number[]
---@return taper.Grid
function Grid.new(values)
  local size = 2
  while size < #values do
    size = size * 2
  end
  local origin = 0
  while origin < #values - 1 and values[origin + 1] < 0 do
    origin = origin + 1
  end
  return setmetatable({ values = values, size = size, origin = origin, on_device = {} }, Grid)
end

---The values at int64 positions from 0. NaN follows the last value, and compares as above nothing.
---@private
function Grid:at(positions)
  local device = positions:device()
  if not self.on_device[device] then
    local padded = {}
    for i = 1, 2 * self.size do
      padded[i] = self.values[i] or 0 / 0
    end
    self.on_device[device] = control.state(create.tensor, padded, { device = device })
  end
  local within = positions:reshape({ positions:numel() }):bitwise_and(2 * self.size - 1) -- so the check compiles away
  return self.on_device[device]:gather(1, within):view(positions:shape())
end

---The position of the last value that is at most `x`, or 0.
---@private
function Grid:search(x)
  local position, step = create.zeros(x:shape(), { dtype = "int64", device = x:device() }), self.size / 2
  while step >= 1 do
    position = ops.where(x:ge(self:at(position + step)), position + step, position)
    step = step / 2
  end
  return position
end

local GOES_UP = {
  even = function(below, above, _, position)
    return above:lt(below):logical_or(above:eq(below) * position:bitwise_and(1))
  end,
  away = function(below, above, x) return ops.where(x:lt(0), above:lt(below), above:le(below)) end,
  lower = function(_, _, x, _, low, high) return x:gt((low + high) / 2) end,
  zero = function(below, above, x) return x:lt(0):logical_and(below:gt(0)):logical_and(above:gt(0)) end,
  stochastic = function(below, above, x, _, _, _, dither)
    return ((dither or random.rand(x:shape(), { device = x:device() })) * (below + above)):lt(below)
  end,
}

---The float32 `x` rounded to the values. It saturates, and NaN stays NaN.
---@param x taper.Tensor
---@param rounding taper.Rounding
---@param dither? taper.Tensor uniform numbers for stochastic rounding, in place of the stream's
---@return taper.Tensor
function Grid:round(x, rounding, dither)
  local position = self:search(x)
  local low, high = self:at(position), self:at(position + 1)
  local up = GOES_UP[rounding](x - low, high - x, x, position - self.origin, low, high, dither)
  return ops.where(x:isnan(), x, ops.where(up, high, low))
end

---The position of each element of `x`, which is already rounded. NaN gets the last code, which decodes to NaN if the
---values leave it free.
---@param x taper.Tensor
---@return taper.Tensor int32
function Grid:encode(x) return ops.where(x:isnan(), self.size - 1, self:search(x)):to("int32") end

---The value of each code.
---@param codes taper.Tensor
---@return taper.Tensor float32
function Grid:decode(codes) return self:at(codes:to("int64")) end

return Grid
