-- Holding backward to central finite differences, in float64.
local arguments = require "taper.internal.arguments"
local compare = require "taper.testing.compare"
local tp = require "taper.tensor"
local tree = require "taper.tensor.tree"

local DEFAULTS = { eps = 1e-6, rtol = 1e-5, atol = 1e-6, samples = 64 }
local GOLDEN = (math.sqrt(5) - 1) / 2

---A weight for each element, all different, so that no error cancels in the weighted sum.
local function weights_for(y, salt)
  local counts = tp.arange(0, y:numel(), { dtype = "float64", device = y:device() })
  return ((counts + salt) * GOLDEN % 1 + 0.5):view_as(y)
end

local function weighted_sum(fn, inputs, leaves, stream, state)
  stream:copy_(state)
  local copies, total = tree.map(leaves, tp.clone), nil
  for i, y in ipairs(tree.tensors({ fn(tree.unpack(tree.fill(inputs, copies))) })) do
    if y:is_floating_point() then total = (y * weights_for(y, i)):sum() + (total or 0) end
  end
  return total
end

---All the offsets below `count`, or `samples` of them that take in both ends.
local function sampled(count, samples)
  local offsets = {}
  for i = 1, math.min(count, samples) do
    offsets[i] = count <= samples and i - 1 or i == 2 and count - 1 or math.floor((i - 1) * GOLDEN % 1 * count)
  end
  return offsets
end

local function check_leaf(leaf, grad, evaluate, options)
  local flat, values, slopes = leaf:detach():flatten(), compare.numbers(leaf), {}
  for _, offset in ipairs(sampled(leaf:numel(), options.samples)) do
    local function at(shift)
      flat[offset + 1] = values[offset] + shift
      return evaluate():item()
    end
    slopes[offset] = (tp.scope(at, options.eps) - tp.scope(at, -options.eps)) / (2 * options.eps)
    flat[offset + 1] = values[offset]
  end
  local found, expected = compare.numbers(grad), {}
  for offset = 0, leaf:numel() - 1 do
    expected[offset + 1] = slopes[offset] or found[offset]
  end
  expected = tp.tensor(expected, { dtype = "float64", device = "cpu" }):view_as(leaf)
  return compare.close(grad, expected, { rtol = options.rtol, atol = options.atol })
end

---@class taper.GradientCheck
---@field eps? number the step, 1e-6 by default
---@field rtol? number 1e-5 by default
---@field atol? number 1e-6 by default
---@field samples? integer the most elements to try in each input, 64 by default

---@param fn function
---@param inputs any[]
---@param options? taper.GradientCheck
---@return string? difference
return function(fn, inputs, options)
  options, inputs =
    arguments.options("gradients_match", options, DEFAULTS), tree.pack(unpack(inputs, 1, table.maxn(inputs)))
  arguments.positive("gradients_match", "samples", options.samples)
  local leaves, floating = tree.tensors(inputs), {}
  for i, x in ipairs(leaves) do
    if x:is_floating_point() then
      leaves[i] = x:detach():double():clone():requires_grad_()
      floating[#floating + 1] = leaves[i]
    end
  end
  if #floating == 0 then return "no input is a floating tensor" end
  local stream = tp.random_state(floating[1]:device())
  local state = stream:clone()
  local total = tp.enable_grad(weighted_sum, fn, inputs, leaves, stream, state)
  if not total or not total.requires_grad then return "no result has a gradient" end
  local grads = tp.grad(total, floating, { allow_unused = true })
  local function evaluate() return tp.no_grad(weighted_sum, fn, inputs, leaves, stream, state) end
  for i, leaf in ipairs(floating) do
    local difference = check_leaf(leaf, grads[i] or tp.zeros_like(leaf), evaluate, options)
    if difference then
      return ("the gradient of floating input %d is not the finite difference: %s"):format(i, difference)
    end
  end
end
