local reference = require "spec.precision.reference"
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local hif8, inf, nan = tp.hif8, math.huge, 0 / 0

testing.each_device(function(device)
  after_each(reference.overflowed)

  describe("HiF8 casts", function()
    it("decode all 256 codes, and encode their values back", function()
      local codes = tp.arange(0, 256, { dtype = "uint8" })
      for _, dtype in ipairs({ "float32", "float16", "bfloat16" }) do
        local values = hif8.wrap(codes, dtype):dequantize()
        reference.check(codes, values, reference.hif8_value)
        assert.identical(hif8.cast(values):codes(), codes)
      end
    end)

    for _, dtype in ipairs({ "float32", "float16", "bfloat16" }) do
      for _, rounding in ipairs({ "away", "hybrid" }) do
        it(("round %s inputs by the %s rule, as codes and as values"):format(dtype, rounding), function()
          local x = reference.inputs(dtype)
          for saturate, beyond in pairs({ [false] = inf, [true] = 32768 }) do
            local options = { rounding = rounding, saturate = saturate, nan_to_zero = false }
            local values = hif8.cast(x, options):dequantize()
            reference.check(
              x,
              values,
              function(v) return reference.round(reference.hif8, v, rounding, beyond, dtype) end
            )
            assert.identical(tp.quantize(x, "hif8", options), values)
            assert.identical(tp.compile(function(v) return hif8.cast(v, options):dequantize() end)(x), values)
          end
        end)
      end
    end

    it("turn NaN to zero when they saturate, unless told otherwise", function()
      local x = tp.tensor({ nan, -inf, -0.0 })
      assert.same({ 0x80, 0xEF, 0 }, hif8.cast(x):codes():totable())
      assert.same({ 0, 0xEE, 0 }, hif8.cast(x, { saturate = true }):codes():totable())
      assert.same({ 0x80, 0xEE, 0 }, hif8.cast(x, { saturate = true, nan_to_zero = false }):codes():totable())
      assert.same({ 0, 0xEF, 0 }, hif8.cast(x, { nan_to_zero = true }):codes():totable())
    end)

    it("use the 16-bit hybrid rule on bfloat16 values made inside a fused kernel", function()
      local x = (tp.randn({ 20000 }) * 0.001):bfloat16()
      local function cast(v) return hif8.cast(v * 1.7, { rounding = "hybrid" }):float() end
      local y = tp.compile(cast)(x)
      assert.identical(y, cast(x))
      assert.close(y:abs():mean(), x:float():abs():mean() * 1.7, { rtol = 0.01 })
    end)

    it("round stochastically without bias, below the smallest value too", function()
      for _, case in ipairs({ { 1.03, 1, 1.125 }, { -300, -384, -256 }, { 2 ^ -25, 0, 2 ^ -22 }, { 16, 16, 16 } }) do
        local y = hif8.cast(tp.full({ 20000 }, case[1]), { rounding = "stochastic" }):float()
        assert.same({ case[2], case[3] }, { y:amin():item(), y:amax():item() })
        assert.close(y:mean(), case[1], { atol = (case[3] - case[2]) * 0.015 })
      end
    end)

    it("take other dtypes through float32", function()
      local h = hif8.cast(tp.tensor({ 1.0625 - 2 ^ -40 }, { dtype = "float64" }))
      assert.same({ "float32", 1.125 }, { h:dtype(), h:item() })
      assert.same({ 20 }, hif8.cast(tp.tensor({ 18 }, { dtype = "int64" })):totable())
    end)

    it("fuse with their neighbours", function()
      assert.fuses_into(
        1,
        function(x) return hif8.cast(x * 2, { saturate = true }):float() + 1 end,
        { tp.randn({ 99 }) }
      )
    end)

    it("refuse unknown options", function()
      assert.error_matches(function() hif8.cast(tp.ones({ 1 }), { rounding = "even" }) end, 'no rounding "even"')
      assert.error_matches(function() hif8.cast(tp.ones({ 1 }), { saturate = 1 }) end, "must be a boolean")
    end)
  end)

  describe("a HiF8 tensor", function()
    local function sample() return hif8.cast(tp.tensor({ { 1, 2, 3 }, { 4, 5, 17 } }, { dtype = "bfloat16" })) end

    it("has one byte an element, and gives plain tensors", function()
      local h = sample()
      assert.same({ 1, "bfloat16", "uint8" }, { h:element_size(), h:dtype(), h:codes():dtype() })
      for _, plain in ipairs({ h:dequantize(), h:float(), h:half(), h:bfloat16(), h:cpu(), h + 0 }) do
        assert.is_false(plain:is_hif8())
        assert.same({ { 1, 2, 3 }, { 4, 5, 16 } }, plain:totable())
      end
      assert.is_true(h:to("cpu"):to(device):is_hif8())
      assert.matches("16.*hif8", tostring(h))
      assert.error_matches(function() h:float():codes() end, "expected a HiF8 tensor")
    end)

    it("passes gradients straight through, in full precision", function()
      local x, g = tp.tensor({ 1.01, 1e6 }, { requires_grad = true }), tp.tensor({ 1.2345, 1e-9 })
      hif8.cast(x):dequantize():backward(g)
      assert.identical(x.grad, g)
      x.grad = nil
      hif8.cast(x):to_dtype("bfloat16"):float():backward(g)
      assert.identical(x.grad, g:bfloat16():float())
    end)

    it("adopts codes, and lends its attributes", function()
      local codes = tp.tensor({ 8, 16 }, { dtype = "uint8" })
      local h = hif8.wrap(codes, "float16", { requires_grad = true })
      codes:fill_(24)
      assert.same({ 0.5, 0.5 }, h:totable())
      local like = hif8.make_like(h, tp.tensor({ 8 }, { dtype = "uint8" }))
      assert.same({ "float16", true, 1 }, { like:dtype(), like.requires_grad, like:item() })
      assert.equal(h:storage_id(), h:to_dtype("float32"):storage_id())
      assert.error_matches(function() hif8.wrap(tp.ones({ 1 })) end, "8%-bit tensor")
      assert.error_matches(function() hif8.wrap(h) end, "must not require gradients")
      assert.error_matches(function() hif8.wrap(codes, "float64") end, "nominal dtype")
    end)

    local VIEWS = {
      view = { true, function(x) return x:view({ 3, 2 }) end },
      reshape = { false, function(x) return x:t():reshape({ 6 }) end },
      transpose = { true, function(x) return x:transpose(1, 2) end },
      slicing = { true, function(x) return x[{ {}, { 1, 3, 2 } }] end },
      contiguous = { false, function(x) return x:t():contiguous() end },
      clone = { false, function(x) return x:clone() end },
    }
    for name, case in pairs(VIEWS) do
      it("stays HiF8 and differentiable through " .. name, function()
        local h, plain = sample():requires_grad_(), sample():dequantize():requires_grad_()
        local y, expected = case[2](h), case[2](plain)
        assert.same({ true, case[1] }, { y:is_hif8(), y:storage_id() == h:storage_id() })
        assert.same(expected:totable(), y:totable())
        local g = tp.randn(y:shape(), { dtype = "bfloat16" })
        y:backward(g)
        expected:backward(g)
        assert.identical(h.grad, plain.grad)
        assert.is_true(h:detach():is_hif8())
      end)
    end

    it("copies in every direction", function()
      local all = hif8.wrap(tp.arange(0, 256, { dtype = "uint8" }))
      assert.identical(hif8.cast(tp.zeros({ 256 }, { dtype = "float16" })):copy_(all):codes(), all:codes())
      local h = sample()
      assert.same({ 4, 5, 16 }, tp.zeros({ 3 }):copy_(h[2]):totable())
      h[{ {}, { 1, 3, 2 } }]:copy_(tp.tensor({ 1.0625, 1.0624 }, { device = "cpu" }))
      assert.same({ { 1.125, 2, 1 }, { 1.125, 5, 1 } }, h:totable())
    end)

    it("casts into its codes on assignment and in place", function()
      local h = sample():requires_grad_()
      local codes = h:codes()
      h.data = tp.full({ 2, 3 }, 1.07, { requires_grad = true })
      assert.same({ 9, true }, { codes:amax():item(), h:is_leaf() })
      tp.compile(function(x) x:add_(0.0625) end)(h:detach())
      h:detach():mul_(2)
      assert.same({ 2.5, 0x12 }, { h:amin():item(), codes:amax():item() })
    end)

    it("saves and loads with its nominal dtype", function()
      local path = support.folder() .. "/h.safetensors"
      tp.save(path, { h = sample() })
      local h = tp.load(path).h
      assert.same({ true, "bfloat16", sample():totable() }, { h:is_hif8(), h:dtype(), h:totable() })
    end)

    it("can be a module's parameter", function()
      local layer = tp.nn.Linear(2, 1, { bias = false })
      layer.weight = tp.nn.Parameter(hif8.cast(tp.ones({ 1, 2 })))
      local optimizer = tp.optim.SGD(layer:parameters(), { lr = 0.03125 })
      for _ = 1, 8 do
        layer(tp.tensor({ { 1, -1 } })):sum():backward()
        optimizer:step()
        optimizer:zero_grad()
      end
      assert.same({ true, { { 0.75, 1.25 } } }, { layer.weight:is_hif8(), layer.weight:totable() })
    end)
  end)
end)

testing.on_device("cuda", function()
  after_each(reference.overflowed)

  it("HiF8 rounds all 2^32 float32 inputs as a search among its values does #nosanitize", function()
    local searched = tp.format({ values = reference.hif8, symmetric = true })
    local function differ(a, b) return a:ne(b):logical_and(a:eq(a):logical_or(b:eq(b))):sum() end
    local count_faults = tp.compile(function(first)
      local x = (tp.arange(0, 2 ^ 26) + first):int():view("float32")
      local nearest = tp.quantize(x, searched, { rounding = "away" })
      local expected = tp.where(nearest:abs():gt(32768), nearest * inf, nearest)
      return differ(hif8.cast(x), expected)
        + differ(tp.quantize(x, "hif8"), expected)
        + differ(tp.quantize(x, "hif8", { saturate = true }), nearest:clamp(-32768, 32768))
    end)
    for first = -2 ^ 31, 2 ^ 31 - 1, 2 ^ 26 do
      assert.equal(0, tp.scope(function() return count_faults(tp.tensor(first, { dtype = "int64" })):item() end), first)
    end
  end)
end)
