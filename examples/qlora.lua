-- QLoRA (Dettmers et al., arXiv 2305.14314): a frozen model whose linear layers are held in NF4, each with a trained
-- correction of low rank.
-- usage: taper examples/qlora.lua MODEL TEXT [STEPS]    MODEL is a Hugging Face folder or name
local tp = require "taper"
local nn = tp.nn

assert(arg[2], "usage: taper examples/qlora.lua MODEL TEXT [STEPS]")
if tp.device_count("cuda") > 0 then tp.set_default_device("cuda") end
tp.seed(1)

local Adapted = nn.Module:extend("Adapted")

function Adapted:init(linear, rank)
  self.frozen, self.bias = tp.pack(linear.weight, "nf4"), linear.bias
  self.down = nn.Linear(linear.in_features, rank, { bias = false })
  self.up = nn.Linear(rank, linear.out_features, { bias = false })
  nn.init.zeros_(self.up.weight)
  self:set_recompute() -- backward unpacks the weight again, and so nothing keeps it wide
end

function Adapted:forward(x) return tp.linear(x, self.frozen:dequantize(), self.bias) + self.up(self.down(x)) end

local model = tp.models.load(arg[1]):requires_grad_(false)
for _, module in ipairs(model:modules()) do
  for _, child in ipairs(module:named_children()) do
    local name, layer = unpack(child)
    if layer:is_a(nn.Linear) and not layer.head then module[name] = Adapted(layer, 8) end
  end
end

local tokenizer = model.config.vocab > 256 and tp.tokenizer.load(arg[1]) or nil -- else the model reads bytes
tp.train.fit({
  model = model,
  data = tp.data.windows(arg[2], { batch = 8, length = 64, tokenizer = tokenizer }),
  optimizer = tp.optim.AdamW(model:parameters(), { lr = 2e-3 }),
  steps = tonumber(arg[3] or 200),
})
