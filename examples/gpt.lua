-- A GPT from layers, trained on bytes by a loop of its own. The whole step is one compiled function.
-- usage: taper examples/gpt.lua TEXT [STEPS]
local tp = require "taper"
local nn, optim, amp = tp.nn, tp.optim, tp.amp

local path, steps = assert(arg[1], "usage: taper examples/gpt.lua TEXT [STEPS]"), tonumber(arg[2] or 300)
local VOCAB, LENGTH, WIDTH, HEADS, LAYERS = 256, 128, 128, 4, 4

local on_gpu = tp.device_count("cuda") > 0
tp.set_default_device(on_gpu and "cuda" or "cpu")
tp.seed(1)

local GPT = nn.Module:extend("GPT")

function GPT:init()
  self.tokens, self.positions = nn.Embedding(VOCAB, WIDTH, { std = 0.02 }), nn.Embedding(LENGTH, WIDTH, { std = 0.02 })
  self.blocks = nn.Sequential()
  for _ = 1, LAYERS do
    self.blocks:append(nn.TransformerLayer(WIDTH, HEADS, { std = 0.02 }))
  end
  self.norm = nn.LayerNorm(WIDTH)
end

function GPT:forward(ids)
  local x = self.tokens(ids) + self.positions(tp.arange(0, ids:size(2)))
  return tp.linear(self.norm(self.blocks(x)), self.tokens.weight)
end

local model, loader = GPT(), tp.data.windows(path, { batch = 16, length = LENGTH })
local schedule = optim.schedules.cosine({ warmup = 20, steps = steps, floor = 0.1 })
local opt = optim.AdamW(optim.decay_groups(model:parameters()), { lr = 2e-3, schedule = schedule })

local step = tp.compile(function(ids, targets)
  local loss = amp.autocast({ dtype = "bfloat16", enabled = on_gpu }, function()
    return nn.cross_entropy(model(ids), targets)
  end)
  loss:backward()
  nn.clip_grad_norm_(model:parameters(), 1.0)
  opt:step()
  opt:zero_grad()
  return loss
end)

for i = 1, steps do
  local loss = step(loader:next())
  if i % 20 == 0 or i == steps then print(("step %d  loss %.4f"):format(i, loss:item())) end
end
