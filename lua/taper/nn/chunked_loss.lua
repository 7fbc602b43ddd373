-- A model's head and its cross-entropy as one op that never holds all the logits. Each chunk's gradients are made at
-- once, for a sum of losses, and backward only scales them. So no product runs twice.
local arguments = require "taper.internal.arguments"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local cross_entropy = require("taper.nn.loss").cross_entropy
local handle = require "taper.tensor.handle"
local head_linear = require "taper.nn.head"
local modes = require "taper.tensor.modes"
local tp = require "taper.tensor"

local widen = composite.widen

local nn = {}

local OP = "linear_cross_entropy"
local X, WEIGHT, BIAS = 1, 2, 3

---One chunk's summed loss, and its gradients by position, where `wanted`.
local function chunk_loss(operands, wanted, targets, options)
  local leaves, asked, grads = {}, {}, {}
  for i = X, BIAS do
    leaves[i] = operands[i] and operands[i]:detach():requires_grad_(wanted[i] == true)
    asked[#asked + 1] = wanted[i] and leaves[i] or nil
  end
  local loss = cross_entropy(head_linear(leaves[X], leaves[WEIGHT], leaves[BIAS]), targets, options)
  local found = asked[1] and tp.grad(loss, asked)
  for i = X, BIAS do
    grads[i] = wanted[i] and table.remove(found, 1) or nil
  end
  return loss:detach(), grads
end

local function add_chunk(sums, operands, wanted, targets, options)
  local loss, grads = modes.enable_grad(chunk_loss, operands, wanted, targets, options)
  sums.loss = sums.loss and sums.loss:add_(loss) or loss:clone()
  sums.rows[#sums.rows + 1] = grads[X]
  for i = WEIGHT, BIAS do
    sums[i] = grads[i] and (sums[i] and sums[i]:add_(grads[i]) or widen(grads[i]):clone())
  end
  core.C.tp_trace_fence() -- or the compiler would hold every chunk's gradients for one sum
  return sums
end

local chunked = tp.custom_op({
  forward = function(saved, x, weight, bias, targets, options)
    local each = { reduction = "sum", ignore_index = options.ignore_index, label_smoothing = options.label_smoothing }
    local count, sums = #targets, { rows = {} }
    local size = math.max(math.ceil(count / options.chunks), 1)
    for first = 1, math.max(count, 1), size do
      local length = math.min(size, count - first + 1)
      local operands = { x:narrow(1, first, length), weight, bias }
      tp.scope(add_chunk, sums, operands, saved.needs_grad, targets:narrow(1, first, length), each)
    end
    saved.sums = { sums.rows[1] and tp.cat(sums.rows, 1) or false, sums[WEIGHT] or false, sums[BIAS] or false }
    saved.divisor = options.reduction == "mean" and targets:ne(options.ignore_index):sum():clamp_min(1) or 1
    return sums.loss / saved.divisor
  end,
  backward = function(saved, grad)
    local factor, grads = grad / saved.divisor, {}
    for i = X, BIAS do
      grads[i] = saved.sums[i] and saved.sums[i] * factor or nil
    end
    return unpack(grads, X, BIAS)
  end,
})

---@class taper.nn.ChunkedLossOptions
---@field bias? taper.Tensor (classes)
---@field chunks? integer 8 by default
---@field ignore_index? integer this and the rest are as in nn.cross_entropy
---@field reduction? "mean"|"sum"
---@field label_smoothing? number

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
  })
  arguments.positive(OP, "chunks", options.chunks)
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
  local count = targets:numel()
  return chunked(x:reshape({ count, width }), weight, options.bias, targets:reshape({ count }), options)
end

return nn
