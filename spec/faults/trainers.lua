-- Small training runs for the sweep of allocations. Each starts from the same seed.
local GPT = require "taper.models.gpt"
local tp = require "taper"

local nn, optim = tp.nn, tp.optim

local trainers = {}

---@class spec.Trainer
---@field step fun(): taper.Tensor gives the loss
---@field parts table<string, table> all that a step changes but the random stream, each with a state dict

---@return spec.Trainer
local function trainer(model, optimizer, precision, objective)
  precision = tp.precision.setup(precision)
  local scaler = precision.scaler
  local function step()
    local loss = tp.amp.autocast(precision.autocast or { enabled = false }, objective)
    if scaler then
      scaler:scale(loss):backward()
      scaler:step(optimizer)
      scaler:update()
    else
      loss:backward()
      nn.clip_grad_norm_(model:parameters(), 1)
      optimizer:step()
    end
    optimizer:zero_grad()
    return loss:detach()
  end
  return { step = step, parts = { model = model, optimizer = optimizer, precision = precision } }
end

---A linear map and SGD: few kernels, for a process that has to load each.
function trainers.linear()
  tp.seed(1)
  local model, x = nn.Linear(3, 2, { bias = false }), tp.randn({ 4, 3 })
  return trainer(model, optim.SGD(model:parameters(), { lr = 0.1 }), "fp32", function() return model(x):sum() end)
end

---A lookup, dropout, a recompute, a write in place, a custom gradient and a loss scaler.
function trainers.small()
  tp.seed(1)
  local model, ids = nn.Sequential(nn.Embedding(5, 4), nn.Dropout(0.25)), tp.randint(0, 5, { 3 })
  return trainer(model, optim.SGD(model:parameters(), { lr = 0.1, momentum = 0.5 }), "fp16", function()
    local hidden = tp.recompute(model, ids):clone()
    hidden[1] = hidden[2] + hidden[1]
    return nn.cross_entropy(tp.linear(hidden, model:parameters()[1]), ids) / 64
  end)
end

---A compiled forward pass whose backward starts outside it, a hook, and tensors large enough for eager kernels.
function trainers.mixed()
  tp.seed(1)
  local model, x = nn.Linear(1, 2), tp.randn({ 9000, 1 })
  local forward = tp.compile(function(input) return model(input):tanh() end)
  return trainer(model, optim.SGD(model:parameters(), { lr = 0.1 }), "fp32", function()
    local y = forward(x)
    y:register_hook(function(grad) return grad * 2 end)
    return y:square():mean()
  end)
end

---A step that must be skipped, because a saturating cast raised the overflow flag.
function trainers.skipped()
  tp.seed(1)
  local model, x = nn.Linear(3, 2, { bias = false }), tp.full({ 4, 3 }, math.huge)
  local function objective() return model(tp.quantize(x, "e4m3", { saturate = true })):sum() / 2 ^ 20 end
  return trainer(model, optim.SGD(model:parameters(), { lr = 0.1 }), "fp16", objective)
end

for name, precision in pairs({ gpt = "bf16", ["gpt-fp8"] = "fp8-delayed", ["gpt-hif8"] = "hif8" }) do
  trainers[name] = function()
    tp.seed(1)
    local model = GPT({ vocab = 11, context = 4, layers = 1, width = 8, heads = 2, hidden = 8 })
    local ids = tp.randint(0, 11, { 2, 4 })
    local function objective() return nn.cross_entropy(model(ids), ids:roll(-1, 2)) end
    return trainer(model, optim.AdamW(model:parameters()), precision, objective)
  end
end

return trainers
