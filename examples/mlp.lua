-- A two-layer perceptron on Fashion-MNIST.
-- usage: taper examples/mlp.lua [FOLDER]    FOLDER defaults to that of Debian's dataset-fashion-mnist
local tp = require "taper"
local nn, optim = tp.nn, tp.optim

if tp.device_count("cuda") > 0 then tp.set_default_device("cuda") end
tp.seed(1)

local MLP = nn.Module:extend("MLP")
function MLP:init() self.hidden, self.classes = nn.Linear(28 * 28, 256), nn.Linear(256, 10) end
function MLP:forward(images) return self.classes(self.hidden(images:flatten(2)):relu()) end

local train, test = tp.data.fashion_mnist(arg[1])
local model, loader = MLP(), tp.data.batches(train, { batch = 128 })
local steps = 10 * loader:count()

tp.train.fit({
  model = model,
  data = loader,
  optimizer = optim.AdamW(model:parameters(), { lr = 2e-3, schedule = optim.schedules.cosine({ steps = steps }) }),
  loss = nn.cross_entropy,
  steps = steps,
})

local images, labels = unpack(test)
local right = tp.no_grad(model, images):argmax(-1):eq(labels)
print(("test accuracy: %.2f%%"):format(100 * right:float():mean():item()))
