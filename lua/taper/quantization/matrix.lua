-- What a method works on: a linear layer's weight, or those of its rows that are rounded apart, such as one expert's.
local Grid = require "taper.quantization.grid"
local core = require "taper.internal.core"
local pack = require "taper.precision.pack"
local quantize = require("taper.precision.quantize").quantize

---A format with the options of tp.quantize; or for a recipe's function, `round`.
---@class taper.quantization.Rounding
---@field format? taper.Format
---@field options? taper.QuantizeOptions
---@field round? fun(x: taper.Tensor): taper.Tensor

---@class taper.quantization.Matrix
---@field path string the layer's
---@field layer taper.nn.Module
---@field expert? integer
---@field first integer its first row in the layer's weight, or in the expert's
---@field rows integer
---@field weights taper.quantization.Rounding
---@field inputs? taper.quantization.Rounding
---@field weight taper.Tensor float32 (outputs, inputs), a view of the layer's while its block is on the device
---@field seen? table<string, taper.Tensor> the sums of the method's `observe`; nil for an expert that no token chose
---@field tokens? integer how many those are over
---@field input_peak? taper.Tensor the largest magnitude among its inputs, if they get a static scale
local Matrix = {}
Matrix.__index = Matrix

---@nodoc
---@param fields table
---@return taper.quantization.Matrix
function Matrix.new(fields) return setmetatable(fields, Matrix) end

---Its rows of the layer's weight, wherever that now is.
---@nodoc
---@return taper.Tensor
function Matrix:view()
  local all = self.layer.weight:detach()
  return (self.expert and all:select(1, self.expert) or all):narrow(1, self.first, self.rows)
end

---The values of `x` after rounding to nearest in this matrix's format.
---@param x taper.Tensor
---@return taper.Tensor
function Matrix:quantize(x)
  local rounding = self.weights
  return rounding.round and rounding.round(x) or quantize(x, rounding.format, rounding.options)
end

---Whether its format has codes, so that `pack` and `grid` work. One that is a function has none.
---@return boolean
function Matrix:has_codes() return self.weights.format ~= nil and self.weights.format.bits ~= nil end

---The same as `quantize`, packed.
---@param x taper.Tensor
---@return taper.Packed
function Matrix:pack(x) return pack.pack(x, self.weights.format, self.weights.options) end

---The grid of the scales that `x` would get.
---@param x taper.Tensor
---@return taper.quantization.Grid
function Matrix:grid(x)
  if not self:has_codes() then core.raise("%s is rounded by a function, so it has no scales to fix", self.path) end
  return Grid.new(x, self.weights.format, self.weights.options)
end

return Matrix
