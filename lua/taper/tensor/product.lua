-- Matrix products, and where recipes attach to them.
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local modes = require "taper.tensor.modes"
local shares = require "taper.internal.shares"

local C, make, pointer, is_tensor = core.C, handle.make, handle.pointer, handle.is_tensor

---@class taper.Tensor
local Tensor = handle.Tensor

local product = {}

---The recipe in force. Under a monitor with no recipe, it is one that rounds nothing.
local function recipe_in_force()
  local monitor = modes.get("monitor")
  return modes.get("recipe") or monitor and monitor.plain
end

local function roundable(x, like)
  return is_tensor(x) and x:is_floating_point() and x:dtype() ~= "float64" and x:device() == like:device()
    and (core.modes.autocast >= 0 or x:dtype() == like:dtype())
end

---Whether a recipe can multiply these. If not, the plain product runs, or reports the mistake.
local function fits(x, weight, bias)
  return is_tensor(x) and roundable(x, x) and roundable(weight, x) and x:dim() > 0 and weight:dim() == 2
    and x:size(-1) == weight:size(2) and (not bias or roundable(bias, x) and bias:dim() == 1 and #bias == #weight)
end

local function is_matrix(x) return is_tensor(x) and x:dim() == 2 end

local function is_batch(x) return is_tensor(x) and x:dim() > 2 and roundable(x, x) end

---Whether `x` is a parameter or a buffer, or a view of a parameter.
---@param x taper.Tensor
---@return boolean
function product.is_weight(x)
  if x.role_ ~= 0 then return true end
  local storage = x:storage_id()
  for parameter in pairs(handle.parameters) do
    if parameter.ptr_ ~= nil and C.tp_storage_id(parameter.ptr_) == storage then return true end
  end
  return false
end

---A product of two batches as a batch of linear maps, with the right one as the weights unless only the left is one.
local function as_batched(recipe, a, b)
  if not roundable(b, a) or a:size(-1) ~= b:size(-2) then return nil end
  local flipped, batch = product.is_weight(a) and not product.is_weight(b), {}
  for d = -math.max(a:dim(), b:dim()), -3 do
    local left, right = -d <= a:dim() and a:size(d) or 1, -d <= b:dim() and b:size(d) or 1
    if left ~= right and left ~= 1 and right ~= 1 then return nil end
    batch[#batch + 1] = left == 1 and right or left
  end
  local function stacked(x)
    local shape = { unpack(batch) }
    shape[#batch + 1], shape[#batch + 2] = x:size(-2), x:size(-1)
    return x:expand(shape):flatten(1, -3)
  end
  local x, weight = flipped and b:transpose(-2, -1) or a, flipped and a or b:transpose(-2, -1)
  local y = recipe:batched(flipped and a or b, function() return stacked(x), stacked(weight) end)
  y = y and y:unflatten(1, batch)
  return y and flipped and y:transpose(-2, -1) or y
end

---A product with a matrix is a linear map. If both are matrices the right one is the weight, unless the left is a
---parameter.
local function as_linear(recipe, a, b)
  if is_batch(a) and is_batch(b) then return as_batched(recipe, a, b) end
  if is_matrix(a) and is_tensor(b) and (b:dim() ~= 2 or a.role_ ~= 0 and b.role_ == 0) then
    local function flipped(x) return x and x:dim() > 1 and x:transpose(-2, -1) or x end
    local x = flipped(b)
    return fits(x, a) and flipped(recipe:linear(x, a))
  end
  local weight = is_matrix(b) and b:transpose(1, 2)
  return fits(a, weight) and recipe:linear(a, weight)
end

local function matmul(a, b)
  local recipe = recipe_in_force()
  return recipe and as_linear(recipe, a, b) or make(C.tp_matmul, pointer("matmul", a), pointer("matmul", b))
end

local function linear(x, weight, bias)
  local recipe = recipe_in_force()
  return recipe and fits(x, weight, bias) and recipe:linear(x, weight, bias)
    or make(C.tp_linear, pointer("linear", x), pointer("linear", weight), bias and pointer("linear", bias) or nil)
end

---The matrix product, with vectors and broadcast batches as in PyTorch.
---@param other taper.Tensor
---@return taper.Tensor
function Tensor:matmul(other) return shares.product(matmul, self, other) end

---`x` times the transpose of `weight` (out, in), plus `bias` (out).
---@param x taper.Tensor
---@param weight taper.Tensor
---@param bias? taper.Tensor
---@return taper.Tensor
function product.linear(x, weight, bias) return shares.product(linear, x, weight, bias) end

---The recipe or the monitor's stand-in that a product of these operands goes to, if any.
---@param x taper.Tensor
---@param weight taper.Tensor
---@return taper.amp.Recipe?
function product.recipe_for(x, weight) return roundable(x, x) and roundable(weight, x) and recipe_in_force() or nil end

---The site of another kind of product with `weight`, if a recipe covers it or a monitor watches it.
---@param x taper.Tensor
---@param weight taper.Tensor
---@return taper.amp.Site?
function product.site_for(x, weight)
  local recipe = product.recipe_for(x, weight)
  local site = recipe and recipe:site(weight)
  return site and (site.covered or modes.get("monitor")) and site or nil
end

return product
