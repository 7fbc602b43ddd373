local fs = require "taper.io.fs"
local support = require "spec.support"
local tp = require "taper"
require "taper.testing"

local nn = tp.nn

describe("against PyTorch", function()
  local given, expected, recurrent

  setup(function()
    tp.seed(1)
    local folder = support.folder()
    given = { images = tp.randn({ 2, 4, 7, 6 }), kernel = tp.randn({ 6, 2, 3, 2 }), vector = tp.randn({ 6 }) }
    given.matrix = tp.randn({ 12, 5 })
    recurrent = {
      lstm = nn.LSTM(6, 3, { num_layers = 2, bidirectional = true }),
      gru = nn.GRU(6, 5, { num_layers = 2, batch_first = true }),
    }
    for name, module in pairs(recurrent) do
      for key, x in pairs(module:state_dict()) do
        given[name .. "." .. key] = x
      end
    end
    tp.save(folder .. "/in.safetensors", given)
    support.python(fs.read("spec/cross/layers.py"), folder .. "/in.safetensors", folder .. "/out.safetensors")
    expected = tp.load(folder .. "/out.safetensors")
  end)

  local labels = tp.tensor({ { 1, -100, 0, 3 }, { 3, 2, -100, 5 } }, { dtype = "int64" }):keep()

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
    cross_entropy = function(x) return nn.cross_entropy(x:select(3, 1), labels, { label_smoothing = 0.1 }) end,
    capped_loss = function(x)
      local weight = (given.vector:unsqueeze(2) * given.vector):cos()
      return nn.linear_cross_entropy(x:select(3, 1), weight, labels, { softcap = 2, chunks = 3 })
    end,
    soft_labels = function(x) return nn.cross_entropy(x[1], x[2]:softmax(-1), { label_smoothing = 0.1 }) end,
    huber = function(x) return nn.HuberLoss({ delta = 0.7 })(x[1], x[2]) end,
    binary = function(x)
      local options = { reduction = "none", weight = given.vector:abs(), pos_weight = given.vector:exp() }
      return nn.BCEWithLogitsLoss(options)(30 * x[1], x[2]:sigmoid()) / 100
    end,
    kl_div = function(x) return nn.KLDivLoss({ reduction = "batchmean" })(x[1]:log_softmax(-1), x[2]:softmax(-1)) end,
    kl_div_of_logs = function(x) return nn.kl_div(x[1], x[2], { reduction = "none", log_target = true }) end,
    group_norm = function(x) return nn.group_norm(x:transpose(2, 4), 3, given.vector, given.vector) end,
    normalize = function(x) return nn.normalize(x) + nn.normalize(x, { p = 1, dim = -1 }) end,
    cosine_similarity = function(x) return nn.cosine_similarity(x, x[{ { 1, 1 }, {}, { 1, 1 } }]) end,
    nearest = function(x) return nn.interpolate(nn.interpolate(x, { scale_factor = 1.7 }), { size = { 5, 23 } }) end,
    linear = function(x) return nn.interpolate(x[1], { size = 11, mode = "linear", align_corners = true }) end,
    bilinear = function(x) return nn.interpolate(x, { scale_factor = { 1.5, 0.6 }, mode = "bilinear" }) end,
    trilinear = function(x) return nn.interpolate(x:unsqueeze(1), { size = 3, mode = "trilinear" }) end,
    lstm = function(x)
      local output, state = recurrent.lstm(x[1], x[2]:chunk(2, -1))
      return tp.cat({ output:flatten(), state[1]:flatten(), state[2]:flatten() })
    end,
    gru = function(x)
      local output, state = recurrent.gru(x[1])
      return tp.cat({ output:flatten(), state:flatten() })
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

  it("trunc_normal_ has the same quantiles", function()
    local draws = nn.init.trunc_normal_(tp.empty({ 1e6 }), 1, 2, -1, 2.5):sort()
    assert.close(draws:view({ 10, 1e5 }):select(2, 50001), expected.trunc_normal, { atol = 0.01, rtol = 0 })
  end)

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
