-- The linear map of a model's output layer, which recipes leave out by default.
local arguments = require "taper.internal.arguments"
local modes = require "taper.tensor.modes"
local tp = require "taper.tensor"

local head = {}

---The rows of zeros to add to the weight. A GPU's product is several times slower when a size is no multiple of 8, as
---with GPT-2's 50,257 tokens.
---@param x taper.Tensor
---@param weight taper.Tensor
---@return integer
function head.padding(x, weight)
  local rows = weight:size(1)
  return (rows % 8 == 0 or not arguments.on_gpu(weight) or x:numel() < 64 * weight:size(2)) and 0 or -rows % 64
end

local function padded_linear(x, weight, bias)
  local extra = head.padding(x, weight)
  if extra == 0 then return tp.linear(x, weight, bias) end
  return tp.linear(x, weight:pad({ 0, 0, 0, extra }), bias and bias:pad({ 0, extra })):narrow(-1, 1, weight:size(1))
end

---@param x taper.Tensor
---@param weight taper.Tensor
---@param bias? taper.Tensor
---@return taper.Tensor
function head.linear(x, weight, bias) return modes.with("product_role", "head", padded_linear, x, weight, bias) end

---The head's site in the recipe in force, if there is one.
---@param weight taper.Tensor
---@return taper.amp.Site?
function head.site(weight)
  local recipe = modes.get("recipe")
  return recipe and modes.with("product_role", "head", recipe.site, recipe, weight)
end

return head
