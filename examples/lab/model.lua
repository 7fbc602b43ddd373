-- A small language model for `taper train --model`. In place of attention, each block mixes every token with the three
-- before it, under a gate.
local tp = require "taper"
local nn = tp.nn

local REACH = 4

local Block = nn.Module:extend("Block")

function Block:init(width)
  self.norm, self.up, self.down = nn.RMSNorm(width), nn.Linear(width, 4 * width), nn.Linear(2 * width, width)
  self.taps = nn.Parameter(tp.randn({ REACH, 2 * width }) / REACH)
end

function Block:forward(x)
  local values, gates = unpack(self.up(self.norm(x)):chunk(2, 3))
  local padded = tp.cat({ tp.zeros_like(values:narrow(2, 1, REACH - 1)), values }, 2)
  local mixed = 0
  for i = 1, REACH do
    mixed = mixed + padded:narrow(2, i, x:size(2)) * self.taps[i]
  end
  return x + self.down(mixed * nn.silu(gates))
end

return function(options)
  local width = options.width or 64
  local model = nn.Sequential(nn.Embedding(options.vocab, width))
  for _ = 1, options.layers or 2 do
    model:append(Block(width))
  end
  model:append(nn.RMSNorm(width))
  model:append(nn.Linear(width, options.vocab, { head = true })) -- recipes leave a head alone
  return model
end
