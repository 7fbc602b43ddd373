-- The values that each element of a matrix can take once its scales are fixed: offset + step * (a value of the format).
local pack = require "taper.precision.pack"
local packing = require "taper.precision.packing"
local quantize = require "taper.precision.quantize"
local tp = require "taper.tensor"

---@class taper.quantization.Grid
---@field step taper.Tensor float32, in the matrix's shape
---@field offset taper.Tensor likewise; 0 unless there are zero points
---@field private description {shape: integer[], dtype: taper.Dtype, format: taper.Format, options: table}
---@field private cast taper.Cast
---@field private rounded taper.Rounded
local Grid = {}
Grid.__index = Grid

---The grid of the scales that tp.pack would give `weight`.
---@param weight taper.Tensor
---@param format taper.Format
---@param options taper.QuantizeOptions
---@return taper.quantization.Grid
function Grid.new(weight, format, options)
  local cast = quantize.describe("quantize", 2, format, options)
  local rounded = tp.fuse(function()
    local all = cast:round(weight, {})
    return { elements = all.elements, parts = all.parts, tiling = all.tiling }
  end)
  local function value_of(element)
    local elements = tp.full_like(rounded.elements, element)
    return cast:values({ elements = elements, parts = rounded.parts, tiling = rounded.tiling }, "float32", true)
  end
  local self = { cast = cast, rounded = rounded }
  self.description = { shape = weight:shape(), dtype = weight:dtype(), format = format, options = options }
  self.step, self.offset = tp.fuse(function() return value_of(1) - value_of(0), value_of(0) end)
  return setmetatable(self, Grid)
end

---@private
function Grid:elements(x, step, offset)
  return self.cast.format:nearest(tp.where(step:eq(0), 0, (x - offset) / step))
end

---The nearest values on the grid. For a part of the matrix, give the same parts of `step` and `offset`.
---@param x taper.Tensor
---@param step? taper.Tensor
---@param offset? taper.Tensor
---@return taper.Tensor
function Grid:nearest(x, step, offset)
  step, offset = step or self.step, offset or self.offset
  return offset + step * self:elements(x, step, offset)
end

---The nearest values on the grid, packed with its scales.
---@param x taper.Tensor
---@return taper.Packed
function Grid:pack(x)
  local tiling = self.rounded.tiling
  return pack.from_tensors("quantize", tp.fuse(function()
    local elements = self:elements(x, self.step, self.offset)
    elements = tiling and tiling:split(elements) or elements
    return packing.pack(self.cast, { elements = elements, parts = self.rounded.parts, tiling = tiling })
  end), self.description)
end

return Grid
