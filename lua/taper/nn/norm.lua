-- Layer and RMS normalisation over the last dimension. Both compute in float32 whatever the input's dtype, and keep
-- only the input and two numbers a row for backward.
local Module = require "taper.nn.module"
local arguments = require "taper.arguments"
local autocast = require "taper.amp.autocast"
local check = require "taper.nn.check"
local composite = require "taper.tensor.composite"
local core = require "taper.core"
local handle = require "taper.tensor.handle"
local init = require "taper.nn.initializers"
local tp = require "taper"

local widen = composite.widen

local nn = {}

local function row_mean(x) return x:sum(-1, { keepdim = true }) * (1 / x:size(-1)) end

local function column_sum(x) return x:reshape({ -1, x:size(-1) }):sum(1) end

local function centered(x, mean) return mean and widen(x) - mean or widen(x) end

local function forward(x, weight, bias, eps, centers)
  local mean = centers and row_mean(widen(x)) or nil
  local deviations = centered(x, mean)
  local scale = (row_mean(deviations:square()) + eps):rsqrt()
  local y = deviations * scale
  if weight then y = y * weight end
  if bias then y = y + bias end
  return y:to(autocast.activation_dtype(x)), mean, scale
end

local function backward(saved, grad)
  local needs, g = saved.needs_grad, widen(grad)
  local normal = centered(saved.x, saved.mean) * saved.scale
  local weighted = saved.weight and g * saved.weight or g
  local along = centered(weighted, saved.mean and row_mean(weighted)) - normal * row_mean(weighted * normal)
  return needs[1] and (along * saved.scale):to(saved.x:dtype()) or nil,
    needs[2] and column_sum(g * normal) or nil,
    needs[3] and column_sum(g) or nil
end

local normalize = tp.custom_op({
  forward = function(saved, x, weight, ...)
    local y
    y, saved.mean, saved.scale = tp.fuse(forward, x, weight, ...)
    saved.x, saved.weight = x, weight
    return y
  end,
  backward = function(saved, grad) return tp.fuse(backward, saved, grad) end,
})

local function check_operands(op, x, ...)
  handle.peek(op, x)
  if x:dim() == 0 or not x:is_floating_point() then
    core.raise("%s: the input must be floating and have a dimension, not %s %s", op, x:dtype(), check.shape_text(x))
  end
  for i, name in ipairs({ "weight", "bias" }) do
    local vector = select(i, ...)
    if vector and handle.peek(op, vector) and (vector:dim() ~= 1 or vector:size(1) ~= x:size(-1)) then
      core.raise("%s: the %s %s does not fit the input %s", op, name, check.shape_text(vector), check.shape_text(x))
    end
  end
end

---Each row of `x` less its mean and over its deviation, times `weight`, plus `bias`; in the activation dtype.
---@param x taper.Tensor
---@param weight? taper.Tensor
---@param bias? taper.Tensor
---@param options? {eps?: number}
---@return taper.Tensor
function nn.layer_norm(x, weight, bias, options)
  check_operands("layer_norm", x, weight, bias)
  return normalize(x, weight, bias, arguments.options("layer_norm", options, { eps = 1e-5 }).eps, true)
end

---Each row of `x` over its root mean square, times `weight`; in the activation dtype.
---@param x taper.Tensor
---@param weight? taper.Tensor
---@param options? {eps?: number}
---@return taper.Tensor
function nn.rms_norm(x, weight, options)
  check_operands("rms_norm", x, weight, nil)
  return normalize(x, weight, nil, arguments.options("rms_norm", options, { eps = 1e-5 }).eps, false)
end

local function norm_class(name, defaults)
  local Norm = Module:extend(name)

  function Norm:init(width, options)
    options = check.layer_options(name, options, defaults)
    self.width, self.eps = check.positive(name, "the width", width), options.eps
    if not options.elementwise_affine then return end
    self.weight = init.ones_(init.parameter({ width }, options))
    self.bias = options.bias and init.zeros_(init.parameter({ width }, options)) or nil
  end

  function Norm:extra_repr() return ("%d, eps = %g"):format(self.width, self.eps) end

  return Norm
end

---nn.layer_norm with a weight and a bias of its own. Options: `eps`, `bias`, `elementwise_affine`.
---@class taper.nn.LayerNorm: taper.nn.Module
---@overload fun(width: integer, options?: table): taper.nn.LayerNorm
nn.LayerNorm = norm_class("LayerNorm", { eps = 1e-5, bias = true, elementwise_affine = true })

---@param x taper.Tensor (..., width)
---@return taper.Tensor
function nn.LayerNorm:forward(x) return nn.layer_norm(x, self.weight, self.bias, { eps = self.eps }) end

---nn.rms_norm with a weight of its own. Options: `eps`, `elementwise_affine`.
---@class taper.nn.RMSNorm: taper.nn.Module
---@overload fun(width: integer, options?: table): taper.nn.RMSNorm
nn.RMSNorm = norm_class("RMSNorm", { eps = 1e-5, elementwise_affine = true })

---@param x taper.Tensor (..., width)
---@return taper.Tensor
function nn.RMSNorm:forward(x) return nn.rms_norm(x, self.weight, { eps = self.eps }) end

return nn
