-- A model's head and its cross-entropy as one op that never holds all the logits. Where it can, it makes each chunk's
-- gradients in the forward pass and only scales them in backward, so that no product runs twice.
local arguments = require "taper.internal.arguments"
local autocast = require "taper.amp.autocast"
local chunk_loss = require("taper.nn.head_loss").sum
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local head = require "taper.nn.head"
local modes = require "taper.tensor.modes"
local report_targets = require("taper.nn.targets").report
local tp = require "taper.tensor"

local widen = composite.widen

local nn = {}

local OP = "linear_cross_entropy"
local X, WEIGHT, BIAS = 1, 2, 3

local function each_chunk(x, targets, chunks, fn)
  local count = #targets
  local size = math.max(math.ceil(count / chunks), 1)
  for first = 1, math.max(count, 1), size do
    local length = math.min(size, count - first + 1)
    fn(x:narrow(1, first, length), targets:narrow(1, first, length))
  end
end

---One chunk's summed loss, and its gradients by position, where `wanted`.
local function loss_and_gradients(operands, wanted, targets, options)
  local leaves, asked, grads = {}, {}, {}
  for i = X, BIAS do
    leaves[i] = operands[i] and operands[i]:detach():requires_grad_(wanted[i] == true)
    asked[#asked + 1] = wanted[i] and leaves[i] or nil
  end
  local loss = chunk_loss(leaves[X], leaves[WEIGHT], leaves[BIAS], targets, options)
  local found = asked[1] and tp.grad(loss, asked)
  for i = X, BIAS do
    grads[i] = wanted[i] and table.remove(found, 1) or nil
  end
  return loss:detach(), grads
end

local function add_chunk(sums, operands, wanted, targets, options)
  local loss, grads = modes.enable_grad(loss_and_gradients, operands, wanted, targets, options)
  sums.loss = sums.loss and sums.loss:add_(loss) or loss:clone()
  sums.rows[#sums.rows + 1] = grads[X]
  for i = WEIGHT, BIAS do
    sums[i] = grads[i] and (sums[i] and sums[i]:add_(grads[i]) or widen(grads[i]):clone())
  end
  core.C.tp_trace_fence() -- or the compiler would hold every chunk's gradients for one sum
  return sums
end

local function sum_with_recompute(x, weight, bias, targets, chunks, options)
  local sum
  each_chunk(x, targets, chunks, function(rows, labels)
    local loss = tp.recompute(chunk_loss, rows, weight, bias, labels, options)
    sum = sum and sum + loss or loss
  end)
  return sum
end

---For a second derivative: the gradients once more, with their history.
local function recorded_gradients(saved, grad)
  local operands, asked, grads = {}, {}, {}
  for i = X, BIAS do -- as new views, or the pass would go on from x to a weight that is tied to the embedding
    operands[i] = saved.operands[i] and saved.operands[i]:view_as(saved.operands[i])
    asked[#asked + 1] = saved.needs_grad[i] and operands[i] or nil
  end
  local loss = modes.with("autocast", saved.autocast, sum_with_recompute, operands[X], operands[WEIGHT], operands[BIAS],
    unpack(saved.rest))
  local found = tp.grad(loss, asked, { grad_outputs = grad, create_graph = true })
  for i = X, BIAS do
    grads[i] = saved.needs_grad[i] and table.remove(found, 1) or nil
  end
  return unpack(grads, X, BIAS)
end

local sum_with_early_gradients = tp.custom_op({
  forward = function(saved, x, weight, bias, targets, chunks, options)
    local sums = { rows = {} }
    each_chunk(x, targets, chunks, function(rows, labels)
      tp.scope(add_chunk, sums, { rows, weight, bias }, saved.needs_grad, labels, options)
    end)
    saved.sums = { sums.rows[1] and tp.cat(sums.rows, 1) or false, sums[WEIGHT] or false, sums[BIAS] or false }
    saved.operands, saved.rest = { x, weight, bias }, { targets, chunks, options }
    saved.autocast = modes.get("autocast")
    return sums.loss
  end,
  backward = function(saved, grad)
    if tp.is_grad_enabled() then return recorded_gradients(saved, grad) end
    local grads = {}
    for i = X, BIAS do
      grads[i] = saved.sums[i] and saved.sums[i] * grad or nil
    end
    return unpack(grads, X, BIAS)
  end,
})

---Whether the logits' gradient is rounded to a format of narrow range. It must then carry the loss scale, which only
---backward knows: without it, small probabilities vanish, and an overflow stays however far the scale backs off.
local function needs_loss_scale(x, weight)
  local site = head.site(weight)
  return autocast.activation_dtype(x) == "float16" or site and site.covered
end

---@class taper.nn.ChunkedLossOptions
---@field bias? taper.Tensor (classes)
---@field chunks? integer 8 by default
---@field ignore_index? integer this and the rest are as in nn.cross_entropy
---@field reduction? "mean"|"sum"
---@field label_smoothing? number
---@field softcap? number

---`cross_entropy(linear(x, weight, bias), targets)` for a model's head, with only one of `chunks` parts of the
---logits in memory at a time.
---@param x taper.Tensor (..., width)
---@param weight taper.Tensor (classes, width)
---@param targets taper.Tensor (...)
---@param options? taper.nn.ChunkedLossOptions
---@return taper.Tensor
function nn.linear_cross_entropy(x, weight, targets, options)
  options = arguments.options(OP, options, {
    bias = arguments.OPTIONAL,
    chunks = 8,
    ignore_index = -100,
    reduction = "mean",
    label_smoothing = 0,
    softcap = arguments.OPTIONAL,
  })
  arguments.positive(OP, "chunks", options.chunks)
  arguments.integer(OP, "ignore_index", options.ignore_index)
  if options.softcap then arguments.positive_number(OP, "softcap", options.softcap) end
  arguments.choice(OP, "reduction", options.reduction, { mean = true, sum = true })
  handle.peek(OP, x)
  handle.peek(OP, weight)
  handle.peek(OP, targets)
  handle.peek(OP, options.bias or weight)
  local leading = x:shape()
  local width = table.remove(leading)
  if not width or table.concat(leading, " ") ~= table.concat(targets:shape(), " ") then
    core.raise("%s: the input %s does not fit targets %s", OP, arguments.shape_text(x), arguments.shape_text(targets))
  end
  if targets:is_floating_point() or targets:dtype() == "bool" then
    core.raise("%s: the targets must be integers, not %s", OP, targets:dtype())
  end
  local count = targets:numel()
  x, targets = x:reshape({ count, width }), targets:reshape({ count })
  local summed = arguments.pass_on(options, "ignore_index", "label_smoothing", "softcap")
  summed.reduction = "sum"
  local sum = needs_loss_scale(x, weight) and sum_with_recompute or sum_with_early_gradients
  local loss = options.chunks == 1 and chunk_loss(x, weight, options.bias, targets, summed)
    or sum(x, weight, options.bias, targets, options.chunks, summed)
  if options.reduction == "sum" then return loss end
  report_targets(targets, options.ignore_index)
  return loss / targets:long():ne(options.ignore_index):sum():clamp_min(1)
end

return nn
