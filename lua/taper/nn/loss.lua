-- Losses. They compute in float32, and give float32 for 16-bit inputs too.
local Module = require "taper.nn.module"
local arguments = require "taper.internal.arguments"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local tp = require "taper.tensor"

local widen = composite.widen

local nn = {}

local KEEP = { keepdim = true }
local REDUCTIONS = {
  mean = function(losses, count) return losses:sum() / count end,
  sum = function(losses) return losses:sum() end,
  none = function(losses) return losses end,
}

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

local function entropy(logits, targets, options)
  local classes, smoothing = logits:size(-1), options.label_smoothing
  local column = targets:unsqueeze(-1):to("int64")
  local valid = column:ne(options.ignore_index)
  local unchecked = tp.where(valid, column, 0)
  local labels = handle.make(core.C.tp_check_index, handle.pointer("cross_entropy", unchecked), classes):to("int32")
  local x = widen(logits)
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
  local logits, rows, smoothing = saved.logits, saved.rows, saved.options.label_smoothing
  local weight = saved.options.reduction == "mean" and grad / rows.count or grad:unsqueeze(-1)
  weight = tp.where(rows.valid, weight, 0) -- all that can be is worked out once a row: arithmetic limits this kernel
  local result = (widen(logits) - rows.peak):exp() * (weight / rows.sum)
  if smoothing > 0 then result = result - weight * (smoothing / logits:size(-1)) end
  return (result - tp.where(is_target(logits, rows.labels), weight * (1 - smoothing), 0)):to(logits:dtype())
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

---The cross-entropy of `logits` (..., classes) against `targets` (...), which count from 0. Targets equal to
---`ignore_index` (-100) are left out of the mean; if all are, the loss and the gradient are 0.
---@param logits taper.Tensor
---@param targets taper.Tensor
---@param options? {ignore_index?: integer, reduction?: "mean"|"sum"|"none", label_smoothing?: number}
---@return taper.Tensor
function nn.cross_entropy(logits, targets, options)
  local op = "cross_entropy"
  options = options_of(op, options, { ignore_index = -100, label_smoothing = 0 })
  arguments.fraction(op, "label_smoothing", options.label_smoothing)
  handle.peek(op, logits)
  handle.peek(op, targets)
  if not logits:is_floating_point() or targets:is_floating_point() or targets:dtype() == "bool" then
    core.raise("%s: expected floating logits and integer targets, got %s and %s", op, logits:dtype(), targets:dtype())
  end
  local leading = logits:shape()
  if not table.remove(leading) or table.concat(leading, " ") ~= table.concat(targets:shape(), " ") then
    core.raise(
      "%s: logits %s do not fit targets %s; the classes are the last dimension",
      op,
      arguments.shape_text(logits),
      arguments.shape_text(targets)
    )
  end
  return cross_entropy(logits, targets, options)
end

-- ---- Losses by element ----

local function by_element(op, x, target, options, loss)
  options = options_of(op, options, {})
  handle.peek(op, x)
  handle.peek(op, target)
  if arguments.shape_text(x) ~= arguments.shape_text(target) then
    core.raise("%s: the shapes differ, %s and %s", op, arguments.shape_text(x), arguments.shape_text(target))
  end
  return tp.fuse(function() return REDUCTIONS[options.reduction](loss(widen(x), widen(target)), x:numel()) end)
end

---The mean of the squared differences.
---@param x taper.Tensor
---@param target taper.Tensor of the same shape
---@param options? {reduction?: "mean"|"sum"|"none"}
---@return taper.Tensor
function nn.mse_loss(x, target, options)
  return by_element("mse_loss", x, target, options, function(a, b) return (a - b):square() end)
end

---The mean of the absolute differences.
---@param x taper.Tensor
---@param target taper.Tensor of the same shape
---@param options? {reduction?: "mean"|"sum"|"none"}
---@return taper.Tensor
function nn.l1_loss(x, target, options)
  return by_element("l1_loss", x, target, options, function(a, b) return (a - b):abs() end)
end

local function layer(name, fn)
  local Loss = Module:extend(name)

  function Loss:init(options) self.options = options end

  function Loss:forward(x, target) return fn(x, target, self.options) end

  return Loss
end

---nn.cross_entropy as a layer, with that function's options.
nn.CrossEntropyLoss = layer("CrossEntropyLoss", nn.cross_entropy)
---nn.l1_loss as a layer, with that function's options.
nn.L1Loss = layer("L1Loss", nn.l1_loss)
---nn.mse_loss as a layer, with that function's options.
nn.MSELoss = layer("MSELoss", nn.mse_loss)

return nn
