-- Hadamard rotation (QuaRot: Ashkboos et al., arXiv 2404.00456): the residual stream and each head's values are
-- rotated, which spreads outliers over their neighbours. An RMS norm without a weight commutes with a rotation, so all
-- of it folds into the weights, and the model needs nothing new to run. The head is no longer tied.
local core = require "taper.internal.core"
local hadamard = require("taper.precision.hadamard").hadamard
local hash = require("taper.data.order").hash
local nn = require "taper.nn"

---@type taper.quantization.Method
local method = {}

---Rotates `x` along `dim` in place, in the longest runs that divide `period`. The signs are random, but fixed.
local function rotate(x, dim, period)
  local signs = { 1 }
  while period % (2 * #signs) == 0 do
    for i = #signs + 1, 2 * #signs do
      signs[i] = hash(0, i) % 2 * 2 - 1
    end
  end
  x:copy_(hadamard(x, { signs = signs, dim = dim }))
end

---For the layers that read the stream through a norm, whose weight moves into theirs.
local function rotate_readers(norm, layers)
  for _, layer in ipairs(layers) do
    rotate(layer.weight:mul_(norm.weight), -1, #norm.weight)
  end
  norm.weight:fill_(1)
end

local function rotate_outputs(layer, first, count, period)
  rotate(layer.weight:narrow(-2, first, count), -2, period)
  if layer.bias then rotate(layer.bias:narrow(1, first, count), 1, period) end
end

local function rotate_block(block, width)
  local attention, mlp = block.attention, block.mlp or block.experts
  rotate_readers(block.norm, { attention.qkv })
  rotate_readers(block.experts_norm or mlp.norm, { mlp.up, mlp.router })
  rotate_outputs(attention.out, 1, width, width)
  rotate_outputs(mlp.down, 1, width, width)
  local values = attention.kv_heads * attention.head_size
  rotate_outputs(attention.qkv, #attention.qkv.weight - values + 1, values, attention.head_size)
  rotate(attention.out.weight, -1, attention.head_size)
end

function method.prepare(model, visiting)
  local config = model.config
  if config.norm ~= "rms" or config.norm_place ~= "before" then
    core.raise("hadamard: a rotation cannot pass the norms of %s; it needs RMS norms before the branches alone",
      model.class_name)
  end
  model.head.weight, config.tied = nn.Parameter(model.head.weight:detach():clone()), false
  visiting(model.embed, function() rotate(model.embed.weight, -1, config.width) end)
  for _, block in ipairs(model.blocks) do
    visiting(block, function() rotate_block(block, config.width) end)
  end
  visiting(model.norm, function()
    visiting(model.head, function() rotate_readers(model.norm, { model.head }) end)
  end)
end

return method
