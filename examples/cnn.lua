-- A convolutional network on Fashion-MNIST.
-- usage: taper examples/cnn.lua [PRECISION [FOLDER]]    PRECISION is bf16 by default; try hif8
local tp = require "taper"
local nn, optim = tp.nn, tp.optim

if tp.device_count("cuda") > 0 then tp.set_default_device("cuda") end
tp.seed(1)

local function stage(inputs, outputs)
  local conv = nn.Conv2d(inputs, outputs, 3, { padding = 1, bias = false })
  return nn.Sequential(conv, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU())
end

local model = nn.Sequential({
  function(images) return images:view({ -1, 1, 28, 28 }) end,
  stage(1, 32),
  stage(32, 64),
  nn.Flatten(),
  nn.Dropout(0.25),
  nn.Linear(64 * 7 * 7, 128),
  nn.ReLU(),
  nn.Linear(128, 10, { head = true }),
})

local precision, train, test = arg[1] or "bf16", tp.data.fashion_mnist(arg[2])
local loader = tp.data.batches(train, { batch = 128 })
local steps = 6 * loader:count()
local schedule = optim.schedules.cosine({ warmup = 100, steps = steps })

tp.train.fit({
  model = model,
  data = loader,
  optimizer = optim.AdamW(model:parameters(), { lr = 2e-3, schedule = schedule }),
  loss = nn.cross_entropy,
  steps = steps,
  precision = precision,
})

model:eval()
local autocast = tp.precision.setup(precision).autocast or { enabled = false }
local count_right = tp.compile(function(images, labels)
  local logits = tp.no_grad(tp.amp.autocast, autocast, model, images)
  return logits:argmax(-1):eq(labels):sum()
end)
local right = 0
for images, labels in tp.data.batches(test, { batch = 500, shuffle = false }):each() do
  right = right + count_right(images, labels):item()
end
print(("test accuracy in %s: %.2f%%"):format(precision, 100 * right / test[2]:numel()))
