-- The linear map of a model's output layer, which recipes leave out by default.
local arguments = require "taper.internal.arguments"
local modes = require "taper.tensor.modes"
local tp = require "taper.tensor"

-- A GPU's product is several times slower when a size is no multiple of 8, as with GPT-2's 50,257 tokens.
local function padded_linear(x, weight, bias)
  local rows = weight:size(1)
  if rows % 8 == 0 or not arguments.on_gpu(weight) or x:numel() < 64 * weight:size(2) then
    return tp.linear(x, weight, bias)
  end
  local extra = -rows % 64
  return tp.linear(x, weight:pad({ 0, 0, 0, extra }), bias and bias:pad({ 0, extra })):narrow(-1, 1, rows)
end

---@param x taper.Tensor
---@param weight taper.Tensor
---@param bias? taper.Tensor
---@return taper.Tensor
return function(x, weight, bias) return modes.with("product_role", "head", padded_linear, x, weight, bias) end
