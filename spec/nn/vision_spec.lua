local testing = require "taper.testing"
local tp = require "taper"

local nn = tp.nn

local function leaf(shape) return tp.randn(shape, { requires_grad = true }) end

local function image() return tp.arange(1, 13):float():view({ 1, 1, 3, 4 }) end

testing.each_device(function()
  before_each(function() tp.seed(4) end)

  it("pooling has its values and gradients", function()
    assert.close(nn.MaxPool2d(2)(image())[1][1], { { 6, 8 } })
    assert.close(nn.max_pool2d(-image(), 3, { stride = 2, padding = 1 })[1][1], { { -1, -2 }, { -5, -6 } })
    assert.close(nn.AvgPool2d(2, { padding = { 1, 0 } })(image())[1][1], { { 0.75, 1.75 }, { 7.5, 9.5 } })
    assert.close(nn.AdaptiveAvgPool2d(2)(image())[1][1], { { 3.5, 5.5 }, { 7.5, 9.5 } })
    for _, pool in ipairs({ nn.MaxPool2d(2), nn.MaxPool2d(3, { stride = 2, padding = 1 }), nn.AvgPool2d(2) }) do
      assert.gradients_match(function(x) return pool(x) end, { leaf({ 1, 2, 4, 5 }) })
    end
  end)

  it("maxima that tie share the gradient, and the padding gets none", function()
    local x = tp.tensor({ { { 1.0, 1, 0, -1 }, { 1, 0, -2, -1 } } }, { requires_grad = true })
    nn.max_pool2d(x, { 2, 3 }, { stride = { 2, 3 }, padding = { 0, 1 } }):sum():backward()
    assert.close(x.grad[1], { { 1 / 3, 1 / 3, 1, 0 }, { 1 / 3, 0, 0, 0 } })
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
