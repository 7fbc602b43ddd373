local testing = require "taper.testing"
local tp = require "taper"

describe("random tensors", function()
  local N = 20000
  local MARGIN = 5 / math.sqrt(N) -- five standard errors for a unit variance

  local function shares(ids, classes) return ids:flatten():one_hot(classes):float():mean(1) end

  testing.each_device(function(device)
    before_each(function() tp.seed(11) end)

    it("gives Philox's published first block for a zero seed", function()
      tp.seed(0)
      local words = { 0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8 }
      assert.close(tp.rand({ 4 }) * 2 ^ 24, tp.tensor(words, { dtype = "int64" }):floor_divide(256), { atol = 0 })
    end)

    it("repeats for a seed or a saved state, on every device, and differs between calls", function()
      local first, saved = tp.rand({ 3, N }), tp.random_state():clone()
      local second = tp.rand_like(first)
      assert.is_not.close(first, second)
      tp.random_state():copy_(saved)
      assert.identical(tp.rand({ 3, N }), second)
      tp.seed(11)
      assert.identical(tp.rand({ 3, N }, { device = "cpu" }), first)
    end)

    it("has the moments of its distribution", function()
      local function moments(x) return tp.stack({ x:mean(), x:std() }) end
      assert.close(moments(tp.rand({ N })), { 0.5, 12 ^ -0.5 }, { atol = MARGIN / 3 })
      assert.close(moments(tp.randn_like(tp.empty({ N }))), { 0, 1 }, { atol = MARGIN })
      assert.close(moments(tp.empty({ N }):normal_(3, 0.5)), { 3, 0.5 }, { atol = MARGIN / 2 })
      assert.close(moments(tp.empty({ N }):uniform_(-1, 5)), { 2, 3 ^ 0.5 }, { atol = 2 * MARGIN })
      assert.close(tp.randn({ N }):abs():gt(2):float():mean(), 0.0455, { atol = MARGIN / 4 })
      assert.close(tp.empty({ N }):bernoulli_(0.2):mean(), 0.2, { atol = MARGIN / 2 })
      assert.close(tp.tensor({ 0, 0.7, 1 }):expand({ N, 3 }):bernoulli():mean(1), { 0, 0.7, 1 }, { atol = MARGIN / 2 })
      assert.close(shares(tp.randint(-1, 3, { N }) + 1, 4), tp.full({ 4 }, 0.25), { atol = MARGIN / 2 })
    end)

    it("stays below 1 in narrow floats", function()
      assert.is_true(tp.rand({ N }, { dtype = "bfloat16" }):max():item() < 1)
      assert.is_true(tp.empty({ N }, { dtype = "bfloat16" }):uniform_():max():item() < 1)
    end)

    it("stays within its bounds in every dtype, and reaches the values next to them", function()
      local function ends(x) return { x:float():min():item(), x:float():max():item() } end
      local function uniform(dtype, ...) return ends(tp.empty({ N }, { dtype = dtype }):uniform_(...)) end
      assert.same({ 1, 2 - 2 ^ -7 }, uniform("bfloat16", 1, 2))
      assert.same({ -2, -1 - 2 ^ -10 }, uniform("float16", -2, -1))
      assert.same({ -0.09375, 0.09375 }, uniform("e4m3", -0.1, 0.1))
      assert.same({ 0.3125, 0.875 }, uniform("e5m2", 0.26, 1))
      assert.same({ 2 ^ 24, 2 ^ 24 + 2 }, uniform("float32", 2 ^ 24, 2 ^ 24 + 4))
      assert.is_true(tp.empty({ N }):uniform_(-3e38, 3e38):abs():max():item() <= 3e38)
      assert.same({ 1, 1.875 }, ends(tp.hif8.cast(tp.ones({ N })):uniform_(1, 2)))
      assert.same({ 260, 996 }, ends(tp.randint(259, 1000, { N }, { dtype = "bfloat16" })))
      assert.same({ 0, 255 }, ends(tp.randint(0, 256, { N }, { dtype = "uint8" })))
    end)

    it("permutes", function()
      local order = tp.randperm(1000)
      assert.identical(order:sort(), tp.arange(0, 1000))
      assert.is_not.identical(order, tp.arange(0, 1000))
    end)

    it("draws classes by their weights", function()
      local weights, wanted = tp.tensor({ 0, 2, 6, 0, 2 }), { 0, 0.2, 0.6, 0, 0.2 }
      assert.close(shares(weights:multinomial(N, { replacement = true }), 5), wanted, { atol = MARGIN / 2 })
      assert.close(shares(weights:expand({ N, 5 }):multinomial(1), 5), wanted, { atol = MARGIN / 2 })
      assert.same({ 1, 2, 4 }, weights:multinomial(3):sort():totable())
    end)

    it("reports weights that cannot be drawn from", function()
      for _, weights in ipairs({ { 0, 0 }, { 1, -1 }, { 1, 0 / 0 } }) do
        assert.error_matches(function() tp.tensor(weights):multinomial(1):item() end, "%-1")
      end
      assert.error_matches(function() tp.ones({ 2 }, { device = device }):multinomial(3) end, "cannot draw 3 from 2")
    end)
  end)
end)
