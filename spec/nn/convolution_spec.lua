local cases = require "spec.nn.window_cases"
local harness = require "spec.ops.harness"
local replicas = require("taper.testing.compiled").replicas
local testing = require "taper.testing"
local tp = require "taper"

local nn, amp = tp.nn, tp.amp

local function image() return tp.arange(1, 13):float():view({ 1, 1, 3, 4 }) end

describe("on the CPU", function()
  for _, case in ipairs(cases) do
    if not case.large and not case.empty then
      it(case.call .. " has the first and second derivatives of finite differences", function()
        local operands = cases.operands(case, "float64", true)
        assert.gradients_match(case.fn, operands, { samples = 12 })
        assert.gradients_match(harness.recorded_gradients(case.fn), operands, { samples = 4 })
      end)
    end
  end
end)

testing.on_device("cuda", function()
  for _, dtype in ipairs({ "float64", "float32", "bfloat16", "float16" }) do
    for _, case in ipairs(cases) do
      it(("%s gives what the CPU does in %s"):format(case.call, dtype), function()
        local fn, operands = harness.with_gradients(case.fn), cases.operands(case, dtype, dtype == "float32")
        local expected = { fn(unpack(operands)) }
        for i, y in ipairs({ fn(unpack(replicas(operands, "cuda"))) }) do
          assert.close(y:cpu(), expected[i])
        end
      end)
    end
  end
end)

testing.each_device(function()
  before_each(function() tp.seed(4) end)

  describe("a convolution", function()
    it("correlates, with stride, padding and dilation", function()
      local weight = tp.tensor({ { { { 1, 10 }, { 100, 1000 } } } })
      assert.close(nn.conv2d(image(), weight, tp.ones({ 1 }))[1][1], { { 6522, 7633, 8744 }, { 10966, 12077, 13188 } })
      local strided = nn.conv2d(image()[1], weight, nil, { stride = { 2, 3 }, padding = { 1, 0 }, dilation = { 1, 2 } })
      assert.close(strided, { { { 3100 }, { 11975 } } })
    end)

    it("spreads each input over a window when transposed", function()
      local x, weight = tp.tensor({ { 1.0, 2 } }), tp.tensor({ { { 1.0, 10, 100 } } })
      local y = nn.conv_transpose1d(x, weight, nil, { stride = 2, output_padding = 1 })
      assert.close(y, { { 1, 10, 102, 20, 200, 0 } })
    end)

    it("has layers with PyTorch's shapes", function()
      local up = nn.ConvTranspose2d(4, 6, { 3, 2 }, { stride = 2, groups = 2, output_padding = { 1, 0 } })
      assert.same({ { 4, 3, 3, 2 }, { 6 } }, { up.weight:shape(), up.bias:shape() })
      assert.same({ 1, 6, 8, 6 }, up(tp.ones({ 1, 4, 3, 3 })):shape())
      assert.matches("4, 6, {3, 2}, stride = {2, 2}", tostring(up))
      assert.same({ 2, 5, 7 }, nn.Conv1d(3, 5, 3, { padding = "same" })(tp.ones({ 2, 3, 7 })):shape())
      assert.same({ 2, 5, 5 }, nn.Conv1d(3, 5, 3, { padding = "valid" })(tp.ones({ 2, 3, 7 })):shape())
      assert.same({ 1, 2, 3, 4 }, nn.Conv3d(2, 1, 2)(tp.ones({ 2, 3, 4, 5 })):shape())
    end)

    it("sums in float32 under autocast, and rounds once", function()
      local x, weight = tp.ones({ 1, 8, 1033 }), tp.ones({ 8, 8, 1 }, { requires_grad = true })
      local y = amp.autocast({ dtype = "bfloat16" }, nn.conv1d, x, weight)
      y:sum():backward()
      assert.equal("bfloat16", y:dtype())
      assert.identical(weight.grad, tp.full_like(weight, 1032))
    end)

    it("refuses operands that do not fit", function()
      local weight = tp.ones({ 1, 1, 2, 2 })
      for message, call in pairs({
        ["%(1, 1, 3, 4%) must have 2 channels"] = { nn.Conv2d(2, 1, 1), image() },
        ["4 x 4 does not fit"] = { nn.Conv2d(1, 1, 4), image() },
        ["odd kernel"] = { nn.Conv2d, 1, 1, 2, { padding = "same" } },
        ["conv1d: expected floating %(batch, channels, length%)"] = { nn.Conv1d(1, 1, 1), image() },
        ["conv3d: the weight must be"] = { nn.conv3d, image(), weight },
        ["the bias %(2%) does not fit 1 output"] = { nn.conv2d, image(), weight, tp.ones({ 2 }) },
        ["the dtypes differ, float32 and float64"] = { nn.conv2d, image(), weight:double() },
        ["the stride is one number or three, not 2"] = { nn.Conv3d, 1, 1, 1, { stride = { 1, 1 } } },
        ["output padding must be less than"] = { nn.ConvTranspose1d, 1, 1, 1, { output_padding = 1 } },
        ["unknown option .*output_padding"] = { nn.Conv1d, 1, 1, 1, { output_padding = 0 } },
        ["leaves no result"] = { nn.conv_transpose2d, image(), weight, false, { padding = 2 } },
      }) do
        assert.error_matches(function() call[1](call[2], call[3], call[4], call[5]) end, message)
      end
    end)
  end)

  describe("a compiled step", function()
    local function residual_block()
      tp.seed(1)
      local first, norm = nn.Conv2d(8, 8, 3, { padding = 1 }), nn.BatchNorm2d(8)
      local second, gain = nn.ConvTranspose2d(8, 8, 3, { padding = 1, groups = 2 }), tp.randn({ 8, 1, 1 })
      return function(x)
        local start = first(x):tanh()
        local y = (second(norm(first(start)):relu()) * gain + start):relu()
        local pooled = nn.max_pool2d(nn.dropout(y, 0.25), 3, { stride = 2, padding = 1 })
        local loss = pooled:square():mean() + y:flip(-1)[{ {}, { 2, 5 } }]:sum(3):sin():mean()
        loss = loss + y:flatten(2):softmax(2)[1][7]
        return y, unpack(tp.grad(loss, { first.weight, norm.weight, second.weight, second.bias }))
      end
    end

    it("gives the eager results, whatever reads the values that it keeps channels-last", function()
      local x = tp.randn({ 3, 8, 20, 18 })
      local expected = { residual_block()(x) }
      for i, y in ipairs({ tp.compile(residual_block())(x) }) do
        assert.same(expected[i]:stride(), y:stride())
        assert.close(y, expected[i], { rtol = 1e-4, atol = 1e-5 })
      end
    end)

    it("transposes nothing between two convolutions", function()
      local weight = tp.randn({ 8, 3, 3, 8 }):movedim(-1, 2)
      local function conv(x) return nn.conv2d(x, weight, nil, { padding = 1 }) end
      local found = tp.explain(function(x)
        local start = conv(x):relu()
        return conv((conv(start) + start):relu())
      end, tp.randn({ 2, 32, 32, 8 }):movedim(-1, 2))
      local names = {}
      for i, step in ipairs(found.steps) do
        names[i] = step.name
      end
      assert.same({ "conv", "pointwise_relu", "conv", "pointwise_add_relu", "conv" }, names)
    end)
  end)
end)
