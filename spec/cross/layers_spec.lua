local fs = require "taper.io.fs"
local support = require "spec.support"
local tp = require "taper"
require "taper.testing"

local nn = tp.nn

describe("against PyTorch", function()
  local given, expected

  setup(function()
    tp.seed(1)
    local folder = support.folder()
    given = { images = tp.randn({ 2, 4, 7, 6 }), kernel = tp.randn({ 6, 2, 3, 2 }), vector = tp.randn({ 6 }) }
    given.matrix = tp.randn({ 12, 5 })
    tp.save(folder .. "/in.safetensors", given)
    support.python(fs.read("spec/cross/layers.py"), folder .. "/in.safetensors", folder .. "/out.safetensors")
    expected = tp.load(folder .. "/out.safetensors")
  end)

  local LAYERS = {
    conv = function(x)
      local options = { stride = { 2, 1 }, padding = { 1, 2 }, dilation = { 1, 2 }, groups = 2 }
      return nn.conv2d(x, given.kernel, given.vector, options)
    end,
    max_pool = nn.MaxPool2d(3, { stride = 2, padding = 1 }),
    avg_pool = nn.AvgPool2d({ 2, 3 }, { stride = 1, padding = 1 }),
    adaptive_pool = nn.AdaptiveAvgPool2d({ 3, 2 }),
    batch_norm = nn.BatchNorm2d(4),
    layer_norm = function(x) return nn.layer_norm(x, given.vector, given.vector) end,
    rms_norm = function(x) return nn.rms_norm(x, given.vector) end,
    attention = function(x)
      return nn.scaled_dot_product_attention(x, x:narrow(2, 1, 2), x:narrow(2, 3, 2), { causal = true })
    end,
    cross_entropy = function(x)
      local labels = tp.tensor({ { 1, -100, 0, 3 }, { 3, 2, -100, 5 } }, { dtype = "int64" })
      return nn.cross_entropy(x:select(3, 1), labels, { label_smoothing = 0.1 })
    end,
  }

  for name, layer in pairs(LAYERS) do
    it(name .. " has the same values and gradient", function()
      local images = given.images:clone():requires_grad_()
      local output = layer(images)
      output:sin():sum():backward()
      assert.close(output, expected[name])
      assert.close(images.grad, expected[name .. ".grad"])
    end)
  end

  local OPTIMISERS = {
    SGD = { lr = 0.05, momentum = 0.9, nesterov = true, weight_decay = 0.1 },
    Adam = { lr = 0.05, weight_decay = 0.1 },
    AdamW = { lr = 0.05 },
    Muon = { lr = 0.05 },
  }

  for name, options in pairs(OPTIMISERS) do
    it(name .. " takes the same ten steps", function()
      local weight = nn.Parameter(given.matrix:clone())
      local opt = tp.optim[name]({ weight }, options)
      for _ = 1, 10 do
        opt:zero_grad()
        weight:sin():sum():backward()
        opt:step()
      end
      assert.close(weight, expected[name], name == "Muon" and { atol = 1e-2 } or nil) -- Muon iterates in bfloat16
    end)
  end
end)
