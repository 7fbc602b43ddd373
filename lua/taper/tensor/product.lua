-- Matrix products.
local core = require "taper.core"
local handle = require "taper.tensor.handle"

local C, make, pointer = core.C, handle.make, handle.pointer

---@class taper.Tensor
local Tensor = handle.Tensor

local product = {}

---The matrix product, with vectors and broadcast batches as in PyTorch.
---@param other taper.Tensor
---@return taper.Tensor
function Tensor:matmul(other) return make(C.tp_matmul, pointer("matmul", self), pointer("matmul", other)) end

---`x` times the transpose of `weight` (out, in), plus `bias` (out).
---@param x taper.Tensor
---@param weight taper.Tensor
---@param bias? taper.Tensor
---@return taper.Tensor
function product.linear(x, weight, bias)
  return make(C.tp_linear, pointer("linear", x), pointer("linear", weight), bias and pointer("linear", bias) or nil)
end

return product
