local testing = require "taper.testing"
local tp = require "taper"

local nn = tp.nn

local function leaf(shape) return tp.randn(shape, { requires_grad = true }) end

local function image() return tp.arange(1, 13):float():view({ 1, 1, 3, 4 }) end

testing.each_device(function()
  before_each(function() tp.seed(4) end)

  describe("conv2d", function()
    it("correlates, with stride, padding and dilation", function()
      local weight = tp.tensor({ { { { 1, 10 }, { 100, 1000 } } } })
      assert.close(nn.conv2d(image(), weight, tp.ones({ 1 }))[1][1], { { 6522, 7633, 8744 }, { 10966, 12077, 13188 } })
      local strided = nn.conv2d(image()[1], weight, nil, { stride = { 2, 3 }, padding = { 1, 0 }, dilation = { 1, 2 } })
      assert.close(strided, { { { 3100 }, { 11975 } } })
    end)

    it("has its gradients", function()
      for _, options in ipairs({
        { padding = 1 },
        { stride = { 2, 1 }, dilation = { 1, 2 }, groups = 2 },
        { stride = 3 },
      }) do
        local inputs = { leaf({ 2, 2, 4, 5 }), leaf({ 2, 2 / (options.groups or 1), 3, 2 }), leaf({ 2 }) }
        assert.gradients_match(function(x, weight, bias) return nn.conv2d(x, weight, bias, options) end, inputs)
      end
    end)

    it("takes a recipe as a linear does", function()
      local conv, x = nn.Conv2d(2, 3, 3, { padding = "same", bias = false }), tp.randn({ 1, 2, 4, 4 })
      local recipe = tp.amp.recipe({ input = "hif8", weight = "hif8", scaling = "none" })
      local y = tp.amp.autocast({ dtype = "float32", recipe = recipe }, conv, x)
      assert.close(y, nn.conv2d(tp.quantize(x, "hif8"), tp.quantize(conv.weight, "hif8"), nil, { padding = 1 }))
      assert.is_not.close(y, conv(x))
    end)

    it("refuses inputs that do not fit", function()
      assert.error_matches(function() nn.Conv2d(2, 1, 1)(image()) end, "%(1, 1, 3, 4%) must have 2 channels")
      assert.error_matches(function() nn.Conv2d(1, 1, 4)(image()) end, "4 x 4 does not fit")
      assert.error_matches(function() nn.Conv2d(1, 1, 2, { padding = "same" }) end, "odd kernel")
    end)
  end)

  it("pooling has its values and gradients", function()
    assert.close(nn.MaxPool2d(2)(image())[1][1], { { 6, 8 } })
    assert.close(nn.max_pool2d(-image(), 3, { stride = 2, padding = 1 })[1][1], { { -1, -2 }, { -5, -6 } })
    assert.close(nn.AvgPool2d(2, { padding = { 1, 0 } })(image())[1][1], { { 0.75, 1.75 }, { 7.5, 9.5 } })
    assert.close(nn.AdaptiveAvgPool2d(2)(image())[1][1], { { 3.5, 5.5 }, { 7.5, 9.5 } })
    for _, pool in ipairs({ nn.MaxPool2d(2), nn.MaxPool2d(3, { stride = 2, padding = 1 }), nn.AvgPool2d(2) }) do
      assert.gradients_match(function(x) return pool(x) end, { leaf({ 1, 2, 4, 5 }) })
    end
  end)

  describe("BatchNorm", function()
    it("normalises by the batch in training and by its running averages in evaluation", function()
      local layer, x = nn.BatchNorm2d(2, { momentum = 0.5, eps = 0 }), tp.randn({ 3, 2, 2, 2 }) * 3 + 1
      local rows = x:transpose(1, 2):flatten(2)
      local mean, variance = rows:mean(2):view({ 2, 1, 1 }), rows:var(2):view({ 2, 1, 1 })
      assert.close(layer(x), (x - mean) / (variance * 11 / 12):sqrt())
      assert.close(layer:eval()(x), (x - mean / 2) / ((variance + 1) / 2):sqrt())
      assert.equal(1, layer.num_batches_tracked:item())
    end)

    it("has its gradient, and counts a recomputed batch once", function()
      local layer = nn.BatchNorm1d(3, { dtype = "float64" })
      assert.gradients_match(function(x, weight)
        layer.weight = nil
        layer.weight = weight
        return layer(x)
      end, { leaf({ 4, 3 }), leaf({ 3 }) })
      layer = nn.BatchNorm1d(3):set_recompute()
      layer(tp.randn({ 4, 3 })):sum():backward()
      assert.same({ 1, 4 }, { layer.num_batches_tracked:item(), layer.bias.grad[1]:item() })
    end)
  end)

  it("a small network gives the same loss, gradients and statistics compiled", function()
    local function results(wrap)
      tp.seed(1)
      local layers = { nn.Conv2d(2, 4, 3, { padding = 1 }), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Conv2d(4, 3, 2) }
      local model, x = nn.Sequential(layers), tp.randn({ 3, 2, 6, 6 })
      wrap(function() model(x):square():mean():backward() end)()
      return tp.cat({ layers[1].weight.grad:flatten(), layers[2].weight.grad, layers[2].running_var })
    end
    assert.close(results(tp.compile), results(function(fn) return fn end))
  end)
end)
