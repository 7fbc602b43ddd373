local testing = require "taper.testing"
local tp = require "taper"

local nn = tp.nn

local function leaf(shape) return tp.randn(shape, { requires_grad = true }) end

local function check(fn, inputs)
  assert.gradients_match(fn, inputs)
  assert.compiled_equals_eager(function(...)
    local y = fn(...)
    y:sin():sum():backward()
    return y
  end, inputs)
end

testing.each_device(function()
  before_each(function() tp.seed(3) end)

  describe("norms", function()
    it("match their definitions", function()
      local x, weight, bias = leaf({ 2, 3, 7 }), leaf({ 7 }), leaf({ 7 })
      local deviations = x - x:mean(-1, { keepdim = true })
      local function scaled(y) return y / (y:square():mean(-1, { keepdim = true }) + 0.1):sqrt() end
      assert.close(nn.layer_norm(x, weight, bias, { eps = 0.1 }), scaled(deviations) * weight + bias)
      assert.close(nn.rms_norm(x, weight, { eps = 0.1 }), scaled(x) * weight)
      check(nn.layer_norm, { x, weight, bias })
      check(nn.layer_norm, { x:detach():transpose(1, 3):requires_grad_() })
      check(nn.rms_norm, { x, weight })
    end)

    it("compute in float32 and round once", function()
      local x, layer = (tp.randn({ 4, 64 }) + 100):bfloat16(), nn.LayerNorm(64)
      local y = tp.amp.autocast({ dtype = "bfloat16" }, layer, x)
      assert.equal("bfloat16", y:dtype())
      assert.close(y, layer(x:float()), { rtol = 2 ^ -8, atol = 1e-5 })
    end)

    it("refuse a weight of another width", function()
      assert.error_matches(
        function() nn.RMSNorm(1)(tp.ones({ 2, 3 })) end,
        "weight %(1%) does not fit the input %(2, 3%)"
      )
    end)
  end)

  describe("Embedding", function()
    it("looks up rows, and adds the gradients of repeated ids", function()
      local layer = nn.Embedding(4, 3)
      local y = layer(tp.tensor({ { 3, 0, 3 } }, { dtype = "uint8" }))
      assert.identical(y[1][3], layer.weight[4])
      y:sum():backward()
      assert.same({ 1, 0, 0, 2 }, layer.weight.grad[{ {}, 1 }]:totable())
    end)

    it(
      "gives the autocast dtype",
      function()
        assert.equal("float16", tp.amp.autocast({ dtype = "float16" }, nn.Embedding(4, 3), tp.arange(0, 2)):dtype())
      end
    )

    it("reports a bad id, and the next op works", function()
      local layer = nn.Embedding(4, 3)
      for _, run in ipairs({ layer, tp.compile(layer) }) do
        for _, id in ipairs({ -1, 4 }) do
          assert.error_matches(
            function() run(tp.tensor({ 1, id }, { dtype = "int64" })):totable() end,
            "index " .. id,
            1,
            true
          )
          assert.identical(run(tp.arange(0, 4)), layer.weight)
        end
      end
    end)
  end)

  describe("Linear", function()
    it("starts within 1 / sqrt(in_features), or normal with std", function()
      assert.near(1 / 8, nn.Linear(64, 64).weight:abs():amax():item(), 1e-3)
      assert.near(0.02, nn.Linear(64, 64, { std = 0.02 }).weight:std():item(), 1e-3)
    end)

    it("as a head with an odd size, shows no padding", function()
      local head, x = nn.Linear(8, 13, { head = true }), leaf({ 70, 8 })
      local y, expected = head(x), tp.linear(x, head.weight, head.bias)
      assert.close(y, expected)
      assert.close(
        tp.grad(y:square():sum(), head.weight)[1],
        tp.grad(expected:square():sum(), head.weight)[1],
        { atol = 1e-3 }
      )
    end)

    it("refuses bad sizes and options", function()
      assert.error_matches(function() nn.Linear(0, 2) end, "in_features must be positive")
      assert.error_matches(function() nn.Linear(2, 2, { biased = true }) end, 'unknown option "biased"')
    end)
  end)

  describe("dropout", function()
    it("drops its share and keeps the mean", function()
      local y = nn.dropout(tp.ones({ 4000 }), 0.25)
      assert.near(0.25, y:eq(0):float():mean():item(), 0.03)
      assert.near(4 / 3, y:amax():item(), 1e-6)
      assert.equal(0, nn.dropout(y, 1):amax():item())
      check(function(x) return nn.dropout(x, 0.3) end, { leaf({ 9 }) })
    end)

    it("draws a new mask in each compiled call, the same as eager calls draw", function()
      local function masks(run)
        tp.seed(5)
        return { run(tp.ones({ 64 })):totable(), run(tp.ones({ 64 })):totable(), run(tp.ones({ 64 })):totable() }
      end
      local compiled = masks(tp.compile(nn.Dropout()))
      assert.same(masks(nn.Dropout()), compiled)
      assert.is_not.same(compiled[1], compiled[2])
      assert.is_not.same(compiled[2], compiled[3])
    end)
  end)

  it("activations have their values and gradients", function()
    local x = tp.tensor({ -2, 1, 100, 3 })
    assert.close(nn.LeakyReLU(0.1)(x), { -0.2, 1, 100, 3 })
    assert.close(nn.ELU()(x), { math.exp(-2) - 1, 1, 100, 3 })
    assert.close(nn.Softplus()(x), { 0.126928, 1.313262, 100, 3.048587 })
    assert.close(nn.SwiGLU()(x), x[{ { 1, 2 } }]:silu() * x[{ { 3, 4 } }])
    assert.identical(nn.GELU({ approximate = "tanh" })(x), x:gelu({ approximate = "tanh" }))
    assert.identical(nn.Softmax()(x), x:softmax(-1))
    for _, name in ipairs({ "leaky_relu", "elu", "softplus", "swiglu", "geglu" }) do
      check(nn[name], { leaf({ 2, 6 }) })
    end
  end)

  describe("rotary", function()
    it("turns feature i with feature i + size / 2", function()
      local y = nn.rotary(tp.tensor({ { 1, 2, 0, 0 } }), tp.tensor({ 3 }), { base = 100 })
      assert.close(y, { { math.cos(3), 2 * math.cos(0.3), math.sin(3), 2 * math.sin(0.3) } })
      check(nn.rotary, { leaf({ 2, 3, 6 }) })
    end)

    it("stretches positions", function()
      local x = tp.randn({ 3, 8 })
      local options = { scaling = { rope_type = "linear", factor = 4 } }
      assert.close(nn.RotaryEmbedding(options)(x, tp.arange(0, 12, 4)), nn.rotary(x))
    end)
  end)

  it("the transformer's blocks are their parts in order", function()
    local x = tp.randn({ 2, 3, 8 })
    local first, mlp = nn.LayerNormLinear(8, 5, { norm = "rms" }), nn.LayerNormMLP(8, 6, { activation = "swiglu" })
    assert.close(first(x), first.linear(nn.rms_norm(x)))
    assert.close(mlp(x), mlp.down(nn.swiglu(mlp.up(nn.layer_norm(x)))))
    local layer = nn.TransformerLayer(8, 2, { norm = nn.Identity, activation = tp.tanh })
    local middle = x + layer.attention(x)
    assert.close(layer(x), middle + layer.mlp.down(layer.mlp.up(middle):tanh()))
  end)
end)
