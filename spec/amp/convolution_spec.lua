-- Recipes on convolutions of every kind.
local cases = require "spec.nn.window_cases"
local harness = require "spec.ops.harness"
local replicas = require("taper.testing.compiled").replicas
local testing = require "taper.testing"
local tp = require "taper"

local nn, amp = tp.nn, tp.amp

local function under(options, fn)
  local autocast = { dtype = "float32", recipe = amp.recipe(options) }
  return function(...) return amp.autocast(autocast, fn, ...) end
end

local function same(x) return x end

---`fn` with its first two operands and its result's gradient passed through `round`, which has no slope of its own.
local function on_rounded(round, fn)
  local forward = tp.custom_op({ forward = function(_, x) return round(x) end, backward = function(_, g) return g end })
  local backward = tp.custom_op({
    forward = function(_, x) return x:clone() end,
    backward = function(_, g) return round(g) end,
  })
  return function(x, w) return backward(fn(forward(x), forward(w))) end
end

local function check(fn, expected_fn, operands)
  local function results(of)
    return { harness.with_gradients(function(...) return of(...):sin() end)(unpack(operands)) }
  end
  local expected = results(expected_fn)
  for i, y in ipairs(results(fn)) do
    assert.close(y, expected[i], { rtol = 1e-4, atol = 1e-4 })
  end
end

testing.each_device(function(device)
  before_each(function() tp.seed(1) end)

  for _, case in ipairs(cases) do
    if not case.pools then
      it(case.call .. " is the same as a linear map over its windows", function()
        local operands = replicas(cases.operands(case, "float32"), device)
        local expected = { harness.with_gradients(case.fn)(unpack(operands)) }
        for i, y in ipairs({ harness.with_gradients(under({ input = same }, case.fn))(unpack(operands)) }) do
          assert.close(y, expected[i])
        end
      end)
    end
    if not case.pools and not case.large then
      it(case.call .. " rounds its input, weight and gradient", function()
        local operands = { tp.randn(case.shapes[1]), tp.randn(case.shapes[2]) }
        local function hif8(x) return tp.quantize(x, "hif8") end
        check(under("hif8", case.fn), on_rounded(hif8, case.fn), operands)
      end)
    end
  end

  describe("a recipe on a convolution", function()
    it("applies each tensor's scale to the float32 sums, before the bias", function()
      local recipe = { input = "e4m3", weight = "e4m3", grad = "e4m3", scaling = "current" }
      local function scaled(x) return tp.quantize(x, "e4m3", { scale = "current" }) end
      local bias = tp.randn({ 8 })
      for _, fn in ipairs({ nn.conv2d, nn.conv_transpose2d }) do
        local function biased(x, w) return fn(x, w, bias, { stride = 2 }) end
        check(under(recipe, biased), on_rounded(scaled, biased), { tp.randn({ 2, 8, 5, 5 }), tp.randn({ 8, 8, 3, 3 }) })
      end
    end)

    it("has its blocks along the channels, in groups and transposed too", function()
      local x, options = tp.randn({ 2, 64, 5 }), { groups = 2, padding = 1 }
      local function blocked(y, dim) return tp.quantize(y, "mxfp4", { dim = dim }) end
      for fn, dim in pairs({ [nn.conv1d] = 2, [nn.conv_transpose1d] = 1 }) do
        local weight = tp.randn({ 64, 32, 3 })
        local expected = fn(blocked(x, 2), blocked(weight, dim), nil, options)
        assert.close(under("mxfp4", fn)(x, weight, nil, options), expected, { rtol = 1e-4, atol = 1e-4 })
      end
    end)

    it("has its learned parameters trained with the layer's weight", function()
      local layer = nn.Conv2d(2, 2, 2)
      local recipe = amp.recipe({ weight = function(w, site) return w * site:parameter("gain", 1) end })
      amp.autocast({ dtype = "float32", recipe = recipe }, layer, tp.randn({ 1, 2, 3, 3 })):square():sum():backward()
      local slope = (layer.weight * layer.weight.grad):sum()
      tp.optim.SGD(layer:parameters(), { lr = 0.1 }):step()
      assert.close(recipe:parameters()[1], 1 - 0.1 * slope)
    end)

    it("leaves out the layers that its rules do", function()
      local model, x = nn.Sequential(nn.Conv1d(2, 2, 2)), tp.randn({ 1, 2, 5 })
      assert.identical(under({ base = "hif8", layers = { { "1", false } } }, model)(x), model(x))
      assert.is_not.close(under("hif8", model)(x), model(x))
    end)
  end)
end)
