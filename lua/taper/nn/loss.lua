-- Losses. They compute in float32, and give float32 for 16-bit inputs too.
local Module = require "taper.nn.module"
local arguments = require "taper.internal.arguments"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local report_targets = require("taper.nn.targets").report
local softplus = require("taper.nn.activation").softplus
local tp = require "taper.tensor"

local widen, shape_text = composite.widen, arguments.shape_text

local nn = {}

local KEEP = { keepdim = true }
local REDUCTIONS = {
  mean = function(losses, count) return losses:sum() / count end,
  sum = function(losses) return losses:sum() end,
  none = function(losses) return losses end,
}
local KL_REDUCTIONS = { batchmean = true, mean = false, sum = false, none = false }

local function options_of(op, given, defaults)
  defaults.reduction = "mean"
  local options = arguments.options(op, given, defaults)
  arguments.choice(op, "reduction", options.reduction, REDUCTIONS)
  return options
end

-- ---- Cross-entropy ----
-- The gradient needs only the logits, statistics of their rows and the count of targets, and a target's logit is picked
-- by a comparison, not a gather. So a compiled step makes the loss and its gradient in one pass over the logits.

local function is_target(logits, labels)
  return tp.arange(0, logits:size(-1), { dtype = "int32", device = logits:device() }):eq(labels)
end

local function capped(logits, cap) return cap and (widen(logits) * (1 / cap)):tanh() * cap or widen(logits) end

local function entropy(logits, targets, options)
  local classes, smoothing = logits:size(-1), options.label_smoothing
  local column = targets:unsqueeze(-1):to("int64")
  local valid = column:ne(options.ignore_index)
  local unchecked = tp.where(valid, column, 0)
  local labels = handle.make(core.C.tp_check_index, handle.pointer("cross_entropy", unchecked), classes):to("int32")
  local x = capped(logits, options.softcap)
  local peak = x:amax(-1, KEEP)
  local shifted = x - peak
  local sum = shifted:exp():sum(-1, KEEP)
  local picked = tp.where(is_target(logits, labels), x, 0):sum(-1, KEEP) - peak
  if smoothing > 0 then picked = picked * (1 - smoothing) + shifted:sum(-1, KEEP) * (smoothing / classes) end
  local count = valid:to("int32"):sum():clamp_min(1):to(x:dtype())
  local loss = REDUCTIONS[options.reduction](tp.where(valid, sum:log() - picked, 0):view(targets:shape()), count)
  return loss, { valid = valid, labels = labels, peak = peak, sum = sum, count = count }
end

local function entropy_gradient(saved, grad)
  local logits, rows, options = saved.logits, saved.rows, saved.options
  local x, smoothing = capped(logits, options.softcap), options.label_smoothing
  if tp.is_grad_enabled() then -- a second derivative goes through the sum; the peak cancels
    rows.peak, rows.count = rows.peak:detach(), rows.count:detach()
    rows.sum = (x - rows.peak):exp():sum(-1, KEEP)
  end
  -- This kernel is limited by arithmetic, so every factor that a row shares is computed once for the row.
  local weight = tp.where(rows.valid, options.reduction == "mean" and grad / rows.count or grad:unsqueeze(-1), 0)
  local result = (x - rows.peak):exp() * (weight / rows.sum)
  if smoothing > 0 then result = result - weight * (smoothing / logits:size(-1)) end
  result = result - tp.where(is_target(logits, rows.labels), weight * (1 - smoothing), 0)
  if options.softcap then result = result * (1 - x:square() * options.softcap ^ -2) end
  return result:to(logits:dtype())
end

local cross_entropy = tp.custom_op({
  forward = function(saved, logits, targets, options)
    local loss
    loss, saved.rows = tp.fuse(entropy, logits, targets, options)
    saved.logits, saved.options = logits, options
    return loss
  end,
  backward = function(saved, grad) return tp.fuse(entropy_gradient, saved, grad) end,
})

local function soft_entropy(logits, probabilities, options)
  local smoothing, wanted = options.label_smoothing, widen(probabilities)
  if smoothing > 0 then wanted = wanted * (1 - smoothing) + smoothing / logits:size(-1) end
  local losses = -(wanted * capped(logits, options.softcap):log_softmax(-1)):sum(-1)
  return REDUCTIONS[options.reduction](losses, losses:numel())
end

local function entropy_options(op, given)
  local options = options_of(op, given, { ignore_index = -100, label_smoothing = 0, softcap = arguments.OPTIONAL })
  arguments.integer(op, "ignore_index", options.ignore_index)
  arguments.fraction(op, "label_smoothing", options.label_smoothing)
  if options.softcap then arguments.positive_number(op, "softcap", options.softcap) end
  return options
end

---@class taper.nn.CrossEntropyOptions
---@field ignore_index? integer -100 by default
---@field reduction? "mean"|"sum"|"none"
---@field label_smoothing? number
---@field softcap? number the logits become softcap * tanh(logits / softcap) first

---The cross-entropy of `logits` (..., classes) against `targets`: classes (...) that count from 0, or probabilities
---(..., classes). Classes equal to `ignore_index` are left out of the mean; if all are, the loss and gradient are 0.
---@param logits taper.Tensor
---@param targets taper.Tensor
---@param options? taper.nn.CrossEntropyOptions
---@return taper.Tensor
function nn.cross_entropy(logits, targets, options)
  local op = "cross_entropy"
  options = entropy_options(op, options)
  handle.peek(op, logits)
  handle.peek(op, targets)
  local shape, soft = logits:shape(), targets:is_floating_point()
  local fits = #shape > 0 and (soft or table.remove(shape))
    and table.concat(shape, " ") == table.concat(targets:shape(), " ")
  if not logits:is_floating_point() or targets:dtype() == "bool" or soft and not fits then
    core.raise("%s: expected floating logits, and integer targets or probabilities of the logits' shape; got %s %s and "
      .. "%s %s", op, logits:dtype(), shape_text(logits), targets:dtype(), shape_text(targets))
  end
  if not fits then
    core.raise("%s: logits %s do not fit targets %s; the classes are the last dimension",
      op, shape_text(logits), shape_text(targets))
  end
  if soft then
    if options.ignore_index >= 0 then core.raise("%s: ignore_index needs integer targets", op) end
    return tp.fuse(soft_entropy, logits, targets, options)
  end
  if options.reduction == "mean" then report_targets(targets, options.ignore_index) end
  return cross_entropy(logits, targets, options)
end

-- ---- Losses by element ----

local function by_element(op, x, target, options, loss)
  handle.peek(op, x)
  handle.peek(op, target)
  if shape_text(x) ~= shape_text(target) then
    core.raise("%s: the shapes differ, %s and %s", op, shape_text(x), shape_text(target))
  end
  return tp.fuse(function() return REDUCTIONS[options.reduction](loss(widen(x), widen(target)), x:numel()) end)
end

---The mean of the squared differences.
---@param x taper.Tensor
---@param target taper.Tensor of the same shape
---@param options? {reduction?: "mean"|"sum"|"none"}
---@return taper.Tensor
function nn.mse_loss(x, target, options)
  local op = "mse_loss"
  return by_element(op, x, target, options_of(op, options, {}), function(a, b) return (a - b):square() end)
end

---The mean of the absolute differences.
---@param x taper.Tensor
---@param target taper.Tensor of the same shape
---@param options? {reduction?: "mean"|"sum"|"none"}
---@return taper.Tensor
function nn.l1_loss(x, target, options)
  local op = "l1_loss"
  return by_element(op, x, target, options_of(op, options, {}), function(a, b) return (a - b):abs() end)
end

---The mean of half the squared differences, which go on as straight lines beyond `delta` (1).
---@param x taper.Tensor
---@param target taper.Tensor of the same shape
---@param options? {reduction?: "mean"|"sum"|"none", delta?: number}
---@return taper.Tensor
function nn.huber_loss(x, target, options)
  local op = "huber_loss"
  options = options_of(op, options, { delta = 1 })
  local delta = arguments.positive_number(op, "delta", options.delta)
  return by_element(op, x, target, options, function(a, b)
    local distance = (a - b):abs()
    local near = distance:clamp_max(delta)
    return near * (distance - 0.5 * near)
  end)
end

---The cross-entropy of sigmoid(logits) against probabilities. `weight` multiplies each loss, and `pos_weight` the part
---of the positive class; both broadcast.
---@param logits taper.Tensor
---@param target taper.Tensor of the same shape
---@param options? {reduction?: "mean"|"sum"|"none", weight?: taper.Tensor, pos_weight?: taper.Tensor}
---@return taper.Tensor
function nn.binary_cross_entropy_with_logits(logits, target, options)
  local op, factor = "binary_cross_entropy_with_logits", arguments.optional("tensor", "number")
  options = options_of(op, options, { weight = factor, pos_weight = factor })
  return by_element(op, logits, target, options, function(x, y)
    local losses = (options.pos_weight or 1) * y * softplus(x:neg()) + (1 - y) * softplus(x)
    return options.weight and losses * options.weight or losses
  end)
end

---The Kullback-Leibler divergence of `target` from the distribution whose logarithm is `x`, by element. The reduction
---"batchmean" divides the sum by the first size, which is the divergence proper; "mean" divides by every element.
---@param x taper.Tensor log-probabilities
---@param target taper.Tensor probabilities, or with `log_target` their logarithms
---@param options? {reduction?: "mean"|"batchmean"|"sum"|"none", log_target?: boolean}
---@return taper.Tensor
function nn.kl_div(x, target, options)
  local op = "kl_div"
  options = arguments.options(op, options, { reduction = "mean", log_target = false })
  local by_batch = arguments.choice(op, "reduction", options.reduction, KL_REDUCTIONS)
  local loss = by_element(op, x, target, by_batch and { reduction = "sum" } or options, function(a, b)
    if options.log_target then return b:exp() * (b - a) end
    return b * (tp.where(b:eq(0), 1, b):log() - a)
  end)
  return by_batch and x:dim() > 0 and loss / x:size(1) or loss
end

local function layer(name, fn)
  local Loss = Module:extend(name)

  function Loss:init(options) self.options = options and arguments.typed(name, "the options", options, "table") end

  function Loss:forward(x, target) return fn(x, target, self.options) end

  return Loss
end

---nn.binary_cross_entropy_with_logits as a layer, with that function's options.
nn.BCEWithLogitsLoss = layer("BCEWithLogitsLoss", nn.binary_cross_entropy_with_logits)
---nn.cross_entropy as a layer, with that function's options.
nn.CrossEntropyLoss = layer("CrossEntropyLoss", nn.cross_entropy)
---nn.huber_loss as a layer, with that function's options.
nn.HuberLoss = layer("HuberLoss", nn.huber_loss)
---nn.kl_div as a layer, with that function's options.
nn.KLDivLoss = layer("KLDivLoss", nn.kl_div)
---nn.l1_loss as a layer, with that function's options.
nn.L1Loss = layer("L1Loss", nn.l1_loss)
---nn.mse_loss as a layer, with that function's options.
nn.MSELoss = layer("MSELoss", nn.mse_loss)

return nn
