-- The linear map under a recipe: three products, each of two rounded operands.
--
--   forward: y = input x weight^T     input_grad: d input = grad x weight     weight_grad: d weight = grad^T x input
local Call = require "taper.amp.call"
local autograd = require "taper.tensor.autograd"
local blocks = require "taper.precision.blocks"
local core = require "taper.internal.core"
local modes = require "taper.tensor.modes"
local operand = require "taper.amp.operand"
local scope = require "taper.tensor.scope"
local views = require "taper.tensor.views"

local C = core.C

local linear = {}

local INPUT, WEIGHT, BIAS = 1, 2, 3

---Whether a rounding must happen in the forward pass, needed or not, so that the random stream is the same with a
---recompute and without. Only the second run of a recompute needs it. What a function draws is unknown, so for one it
---is only the two runs that agree.
local function must_draw(policy)
  if policy.cast and policy.cast.element then return policy.cast.draws end
  return modes.get("journal") ~= nil
end

local function is_wanted(call, role, needed)
  local policy = call:use(role, 2).policy
  return needed or call.learning and policy and must_draw(policy) and not call:shares(role)
end

local function multiply(call, product, a, b, dtype, bias)
  if call.multiply then return call.multiply(product, a, b, dtype, bias) end
  return operand.multiply(a, b, dtype, bias, product == "forward" and call.site.fast_accumulation)
end

local function forward(call, needs_grad, raw, given, bias)
  local input = call:round("input", raw.input, { true, is_wanted(call, "input", needs_grad[WEIGHT]) }, given.input)
  local weight = call:round("weight", raw.weight, { true, is_wanted(call, "weight", needs_grad[INPUT]) }, given.weight)
  local y = multiply(call, "forward", input.forward, operand.unpacked(weight.forward), call.dtype, bias)
  return y, { input = needs_grad[WEIGHT] and input.weight_grad, weight = needs_grad[INPUT] and weight.input_grad }
end

local function bias_gradient(grad)
  local sums = {}
  for i, part in ipairs(blocks.column_parts(grad)) do
    sums[i] = part:sum(1, { dtype = "float32" })
  end
  return sums[2] and views.cat(sums) or sums[1]
end

local function backward(saved, grad)
  local call, kept, needs_grad = saved.call, saved.kept, saved.needs_grad
  local factors, grads = {}, {}
  if needs_grad[INPUT] or needs_grad[WEIGHT] then
    factors = call:round("grad", grad, { needs_grad[INPUT], needs_grad[WEIGHT] })
  end
  -- Else a compiled step would unpack in the forward pass, and hold the wide values after all.
  local packed_weight = kept.weight and kept.weight.packed and not call.site.remote
  if kept.input and kept.input.packed or packed_weight then C.tp_trace_fence() end
  if needs_grad[INPUT] then
    grads[INPUT] = multiply(call, "input_grad", factors.input_grad, operand.unpacked(kept.weight), saved.dtypes[INPUT])
  end
  if needs_grad[WEIGHT] then
    local input = operand.unpacked(kept.input)
    grads[WEIGHT] = multiply(call, "weight_grad", factors.weight_grad, input, saved.dtypes[WEIGHT])
  end
  return grads[INPUT], grads[WEIGHT], needs_grad[BIAS] and bias_gradient(grad) or nil
end

-- Gradients go to `x` and `weight`. Where an operand is a function, that is its result, and `raw` has its argument.
local apply = autograd.custom_op({
  once_differentiable = true,
  forward = function(saved, x, weight, bias, call, raw, given)
    local y
    saved.call, saved.dtypes = call, { x:dtype(), weight:dtype() }
    y, saved.kept = scope.fuse(forward, call, saved.needs_grad, raw, given, bias)
    return y
  end,
  backward = function(saved, grad)
    saved.call.site.recipe:restart()
    return scope.fuse(backward, saved, grad)
  end,
})

---`x` times the transpose of `weight`, plus `bias`, by the site's policies. A batch of weights takes a batch of inputs.
---@param site taper.amp.Site
---@param x taper.Tensor
---@param weight taper.Tensor
---@param bias? taper.Tensor
---@param owner? taper.Tensor the layer's weight, if `weight` is a copy of it
---@return taper.Tensor
function linear.apply(site, x, weight, bias, owner)
  if site.recipe.product then return site.recipe.product(site, x, weight, bias) end
  local raw, given = { input = weight:dim() == 2 and blocks.as_matrix(x) or x, weight = weight }, {}
  local call = (site.new_call or Call.new)(site, raw.input, owner or weight)
  for _, role in ipairs({ "input", "weight" }) do
    local use = call:use(role, 1)
    if use.policy and use.policy.fn then
      use.products[2] = call:shares(role) and call:use(role, 2).products[1] or nil
      given[role] = call:by_function(use, raw[role], -1)
    end
  end
  local shape = x:shape()
  shape[#shape] = weight:size(-2)
  return apply(given.input or raw.input, given.weight or weight, bias, call, raw, given):view(shape)
end

---Like linear.apply on matrices, for any other map that is linear in both, where Site:rounds_by_element.
---@param site taper.amp.Site
---@param x taper.Tensor
---@param weight taper.Tensor
---@param bias? taper.Tensor
---@param products taper.amp.Multiply
---@return taper.Tensor
function linear.bilinear(site, x, weight, bias, products)
  local call = Call.new(site, x, weight)
  call.native, call.multiply = {}, products
  return apply(x, weight, bias, call, { input = x, weight = weight }, {})
end

return linear
