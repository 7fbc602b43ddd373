-- Layer, RMS, group and batch normalisation. All compute in float32 whatever the input's dtype, and keep only the
-- input and its statistics for backward.
local Module = require "taper.nn.module"
local arguments = require "taper.internal.arguments"
local autocast = require "taper.amp.autocast"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local init = require "taper.nn.initializers"
local members = require "taper.nn.members"
local modes = require "taper.tensor.modes"
local tp = require "taper.tensor"

local widen = composite.widen

local nn = {}

---@class taper.nn.Normalizing
---@field dim integer the statistics are taken along it; weights always go along the last
---@field eps number
---@field centers boolean
---@field observe? fun(mean: taper.Tensor, variance: taper.Tensor)

local function mean_along(x, dim) return x:sum(dim, { keepdim = true }) * (1 / x:size(dim)) end

local function column_sum(x) return x:reshape({ -1, x:size(-1) }):sum(1) end

local function centered(x, mean) return mean and widen(x) - mean or widen(x) end

local function finish(x, normal, weight, bias)
  if weight then normal = normal * weight end
  if bias then normal = normal + bias end
  return normal:to(autocast.activation_dtype(x))
end

local function statistics(x, how)
  local mean = how.centers and mean_along(widen(x), how.dim) or nil
  local deviations = centered(x, mean)
  local variance = mean_along(deviations:square(), how.dim)
  return mean, (variance + how.eps):rsqrt(), deviations, variance
end

local function forward(x, weight, bias, how)
  local mean, scale, deviations, variance = statistics(x, how)
  if how.observe then how.observe(mean, variance) end
  return finish(x, deviations * scale, weight, bias), mean, scale
end

local function backward(saved, grad)
  local needs, dim, g = saved.needs_grad, saved.how.dim, widen(grad)
  -- A second derivative goes through the statistics, so they need a history.
  if tp.is_grad_enabled() then saved.mean, saved.scale = statistics(saved.x, saved.how) end
  local normal = centered(saved.x, saved.mean) * saved.scale
  local weighted = saved.weight and g * saved.weight or g
  local along = centered(weighted, saved.mean and mean_along(weighted, dim))
    - normal * mean_along(weighted * normal, dim)
  return needs[1] and (along * saved.scale):to(saved.x:dtype()) or nil,
    needs[2] and column_sum(g * normal) or nil,
    needs[3] and column_sum(g) or nil
end

local normalize = tp.custom_op({
  forward = function(saved, x, weight, bias, how)
    local y
    y, saved.mean, saved.scale = tp.fuse(forward, x, weight, bias, how)
    saved.x, saved.weight, saved.how = x, weight, how
    return y
  end,
  backward = function(saved, grad) return tp.fuse(backward, saved, grad) end,
})

local function check_operands(op, x, ...)
  handle.peek(op, x)
  if x:dim() == 0 or not x:is_floating_point() then
    core.raise("%s: the input must be floating and have a dimension, not %s %s", op, x:dtype(), arguments.shape_text(x))
  end
  for i, name in ipairs({ "weight", "bias" }) do
    local vector = select(i, ...)
    if vector and handle.peek(op, vector) and (vector:dim() ~= 1 or vector:size(1) ~= x:size(-1)) then
      core.raise("%s: the %s %s does not fit the input %s",
        op, name, arguments.shape_text(vector), arguments.shape_text(x))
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
  local eps = arguments.options("layer_norm", options, { eps = 1e-5 }).eps
  return normalize(x, weight, bias, { dim = -1, eps = eps, centers = true })
end

---Each row of `x` over its root mean square, times `weight`; in the activation dtype.
---@param x taper.Tensor
---@param weight? taper.Tensor
---@param options? {eps?: number}
---@return taper.Tensor
function nn.rms_norm(x, weight, options)
  check_operands("rms_norm", x, weight, nil)
  local eps = arguments.options("rms_norm", options, { eps = 1e-5 }).eps
  return normalize(x, weight, nil, { dim = -1, eps = eps, centers = false })
end

---Checks the input of a norm that has no weight to check it against.
local function of_width(layer, x, dim)
  if not layer.weight and handle.Tensor.size(x, dim or -1) ~= layer.width then
    core.raise("%s: the width %d does not fit the input %s", layer.class_name, layer.width, arguments.shape_text(x))
  end
  return x
end

local function norm_class(name, defaults)
  local Norm = Module:extend(name)

  function Norm:init(width, options)
    options = arguments.layer_options(name, options, defaults)
    self.width, self.eps = arguments.positive(name, "the width", width), options.eps
    if not options.elementwise_affine then return end
    self.weight = init.ones_(init.parameter({ width }, options))
    self.bias = options.bias and init.zeros_(init.parameter({ width }, options)) or nil
  end

  function Norm:extra_repr() return ("%d, eps = %g"):format(self.width, self.eps) end

  return Norm
end

---nn.layer_norm with a weight and a bias of its own. Options: `eps`, `bias`, `elementwise_affine`.
---@class taper.nn.LayerNorm: taper.nn.Module
---@overload fun(width: integer, options?: table): taper.nn.Module
nn.LayerNorm = norm_class("LayerNorm", { eps = 1e-5, bias = true, elementwise_affine = true })

---@param x taper.Tensor (..., width)
---@return taper.Tensor
function nn.LayerNorm:forward(x) return nn.layer_norm(of_width(self, x), self.weight, self.bias, { eps = self.eps }) end

---nn.rms_norm with a weight of its own. Options: `eps`, `elementwise_affine`.
---@class taper.nn.RMSNorm: taper.nn.Module
---@overload fun(width: integer, options?: table): taper.nn.Module
nn.RMSNorm = norm_class("RMSNorm", { eps = 1e-5, elementwise_affine = true })

---@param x taper.Tensor (..., width)
---@return taper.Tensor
function nn.RMSNorm:forward(x) return nn.rms_norm(of_width(self, x), self.weight, { eps = self.eps }) end

-- ---- Group normalisation ----

---Normalises each of `groups` runs of channels of each example (batch, channels, ...), and applies a `weight` and a
---`bias` for each channel; in the activation dtype.
---@param x taper.Tensor
---@param groups integer
---@param weight? taper.Tensor
---@param bias? taper.Tensor
---@param options? {eps?: number}
---@return taper.Tensor
function nn.group_norm(x, groups, weight, bias, options)
  local op = "group_norm"
  local how = { dim = -1, eps = arguments.options(op, options, { eps = 1e-5 }).eps, centers = true }
  if handle.Tensor.dim(x) < 2 or x:size(2) % arguments.positive(op, "the groups", groups) ~= 0 then
    core.raise("%s: %s groups do not divide the channels of %s", op, groups, arguments.shape_text(x))
  end
  check_operands(op, x:movedim(2, -1), weight, bias)
  return tp.fuse(function()
    local rows = widen(x):unflatten(2, { groups, x:size(2) / groups }):flatten(3)
    local normal = autocast.without(normalize, rows, nil, nil, how):reshape(x:shape())
    return finish(x, normal:movedim(2, -1), weight, bias):movedim(-1, 2)
  end)
end

---nn.group_norm with a weight and a bias of its own.
---@class taper.nn.GroupNorm: taper.nn.Module
---@overload fun(groups: integer, channels: integer, options?: table): taper.nn.Module
nn.GroupNorm = Module:extend("GroupNorm")

---@param groups integer
---@param channels integer
---@param options? {eps?: number, affine?: boolean}
function nn.GroupNorm:init(groups, channels, options)
  local op = "GroupNorm"
  options = arguments.layer_options(op, options, { eps = 1e-5, affine = true })
  if arguments.positive(op, "the channels", channels) % arguments.positive(op, "the groups", groups) ~= 0 then
    core.raise("%s: %d groups do not divide %d channels", op, groups, channels)
  end
  self.groups, self.width, self.eps = groups, channels, options.eps
  if options.affine then
    self.weight = init.ones_(init.parameter({ channels }, options))
    self.bias = init.zeros_(init.parameter({ channels }, options))
  end
end

---@param x taper.Tensor (batch, channels, ...)
---@return taper.Tensor
function nn.GroupNorm:forward(x)
  return nn.group_norm(of_width(self, x, 2), self.groups, self.weight, self.bias, { eps = self.eps })
end

function nn.GroupNorm:extra_repr() return ("%d, %d"):format(self.groups, self.width) end

-- ---- Unit vectors ----

local function unit(x, p, dim, eps) return widen(x) / widen(x):norm(p, dim, { keepdim = true }):clamp_min(eps) end

---`x` over its `p`-norm (2) along `dim` (2, the channels), or over `eps` (1e-12) if that is larger.
---@param x taper.Tensor
---@param options? {p?: number, dim?: integer, eps?: number}
---@return taper.Tensor
function nn.normalize(x, options)
  options = arguments.options("normalize", options, { p = 2, dim = 2, eps = 1e-12 })
  check_operands("normalize", x, nil, nil)
  return tp.fuse(function() return unit(x, options.p, options.dim, options.eps):to(x:dtype()) end)
end

---The cosine of the angle between `a` and `b`, which broadcast, along `dim` (2). Norms below `eps` (1e-8) count as it.
---Like a loss, it gives float32 for 16-bit inputs.
---@param a taper.Tensor
---@param b taper.Tensor
---@param options? {dim?: integer, eps?: number}
---@return taper.Tensor
function nn.cosine_similarity(a, b, options)
  options = arguments.options("cosine_similarity", options, { dim = 2, eps = 1e-8 })
  check_operands("cosine_similarity", a, nil, nil)
  check_operands("cosine_similarity", b, nil, nil)
  return tp.fuse(function()
    local shape, dim, eps = (a + b):shape(), options.dim, options.eps
    return (unit(a:expand(shape), 2, dim, eps) * unit(b:expand(shape), 2, dim, eps)):sum(dim)
  end)
end

-- ---- Batch normalisation ----

---Normalises each channel of (batch, channels, ...) over all else: in training by the batch's statistics, of which it
---keeps running averages, and in evaluation by those.
---@class taper.nn.BatchNorm: taper.nn.Module
---@overload fun(channels: integer, options?: table): taper.nn.Module
nn.BatchNorm = Module:extend("BatchNorm")

---nn.BatchNorm under PyTorch's name for (batch, channels) and (batch, channels, length).
nn.BatchNorm1d = nn.BatchNorm:extend("BatchNorm1d")
---nn.BatchNorm under PyTorch's name for images.
nn.BatchNorm2d = nn.BatchNorm:extend("BatchNorm2d")

---@param channels integer
---@param options? {eps?: number, momentum?: number, affine?: boolean}
function nn.BatchNorm:init(channels, options)
  local op = self.class_name
  options = arguments.layer_options(op, options, { eps = 1e-5, momentum = 0.1, affine = true })
  local shape = { arguments.positive(op, "the channels", channels) }
  self.eps, self.momentum = options.eps, arguments.fraction(op, "the momentum", options.momentum)
  self.running_mean = members.Buffer(tp.zeros(shape, arguments.pass_on(options)))
  self.running_var = members.Buffer(tp.ones(shape, arguments.pass_on(options)))
  self.num_batches_tracked = members.Buffer(tp.zeros({}, { dtype = "int64", device = options.device }))
  if options.affine then
    self.weight, self.bias = init.ones_(init.parameter(shape, options)), init.zeros_(init.parameter(shape, options))
  end
end

local function by_batch(self, rows)
  local count = rows:size(1)
  if count < 2 then core.raise("%s: training needs more than one value a channel, not %d", self.class_name, count) end
  local function observe(mean, variance)
    if modes.get("recomputing") then return end
    -- A batch that overflowed is left out, or the averages would stay NaN for good.
    tp.when(variance:isfinite():all(), function()
      self.running_mean:copy_(widen(self.running_mean):lerp(mean[1], self.momentum))
      self.running_var:copy_(widen(self.running_var):lerp(variance[1] * (count / (count - 1)), self.momentum))
      self.num_batches_tracked:add_(1)
    end)
  end
  return normalize(rows, self.weight, self.bias, { dim = 1, eps = self.eps, centers = true, observe = observe })
end

local function by_running(self, rows)
  local scale = (widen(self.running_var) + self.eps):rsqrt()
  return finish(rows, centered(rows, self.running_mean) * scale, self.weight, self.bias)
end

---@param x taper.Tensor (batch, channels, ...)
---@return taper.Tensor
function nn.BatchNorm:forward(x)
  local channels = self.running_mean:numel()
  handle.peek(self.class_name, x)
  if x:dim() < 2 or x:size(2) ~= channels or not x:is_floating_point() then
    core.raise(
      "%s: expected floating (batch, %d, ...), got %s %s",
      self.class_name,
      channels,
      x:dtype(),
      arguments.shape_text(x)
    )
  end
  return tp.fuse(function()
    local moved = x:movedim(2, -1)
    local rows = (self.training and by_batch or by_running)(self, moved:reshape({ -1, channels }))
    return rows:view(moved:shape()):movedim(-1, 2)
  end)
end

function nn.BatchNorm:extra_repr() return tostring(self.running_mean:numel()) end

return nn
