-- An eager op that is like a recent one goes straight to its launch, and a fused region reuses its plan. They have
-- separate keys, so each is the reference for the other.
local testing = require "taper.testing"
local tp = require "taper"

local N = 96 -- its square is too much for the CPU's evaluator, which launches nothing

local function matrix(dtype) return (tp.randn({ N, N }) * 50):to(dtype or "float32") end
local function strip(rows) return tp.randn({ rows, N }) end

testing.each_device(function()
  describe("a repeated eager op", function()
    it("is not taken for one whose operands differ in a single thing", function()
      local calls = {
        function() return matrix(), matrix() end,
        function() return matrix(), matrix():t() end,
        function() return matrix():view({ N / 2, 2 * N }), matrix():view({ N / 2, 2 * N }) end,
        function() return matrix():unsqueeze(1), matrix() end,
        function() return matrix(), strip(1) end,
        function() return matrix(), strip(N + 1):narrow(1, 2, N) end,
        function() return matrix(), matrix("int32") end,
        function() return matrix("bfloat16"), matrix("bfloat16") end,
        function() return matrix("bfloat16"), tp.hif8.cast(matrix("bfloat16")) end,
        function() return matrix("bfloat16"), tp.hif8.cast(matrix()) end,
        function() return matrix("int32"), 1 end,
        function() return matrix("int32"), 2 end,
        function() return matrix("int64"), 2 ^ 40 end,
        function() return matrix("int32"), 5e-324 end, -- the bits of the integer 1
        function() return 1, matrix("int32") end,
        function() return matrix("bool"), 1 end,
        function() return matrix("bool"), true end,
      }
      for _ = 1, 2 do
        for _, operands in ipairs(calls) do
          for _, op in ipairs({ tp.add, tp.maximum, tp.gt }) do
            local a, b = operands()
            assert.identical(op(a, b), tp.fuse(op, a, b))
          end
        end
      end
    end)

    it("keeps its gradient", function()
      for _ = 1, 2 do
        local x, y = matrix(), matrix()
        x.requires_grad = true
        assert.identical(tp.grad((x * y):sum(), { x })[1], y)
      end
    end)

    it("is still seen by a trace, a profile and the anomaly mode", function()
      local x, negative = matrix():abs(), -matrix():abs()
      local root = x:sqrt()
      assert.identical(x:sqrt(), root)
      assert.equal(1, #tp.profile(tp.sqrt, x, { repeats = 1 }).calls[1])
      assert.error_matches(function() tp.precision.detect_anomaly(tp.sqrt, negative) end, "sqrt made the first NaN")
      local compiled = tp.compile(function() return x:sqrt() end, { exact = true })
      assert.identical(compiled(), root)
      x:mul_(4)
      assert.identical(compiled(), root * 2)
    end)

    it("refuses a tensor that a failed region never computed", function()
      local x, escaped = matrix(), nil
      assert.identical(x:neg(), x:neg())
      pcall(tp.fuse, function()
        escaped = (x + 1):keep()
        error("stop")
      end)
      assert.error_matches(function() escaped:neg() end, "in a tp.fuse that failed, and has no values")
    end)
  end)

  describe("a repeated fused region", function()
    local function check(fn, ...) assert.identical(tp.fuse(fn, ...), fn(...)) end

    it("takes each call's numbers, also when some of them were equal before", function()
      local function step(x, rate, decay) return (x * rate + x * decay):to("bfloat16") - rate end
      for _, x in ipairs({ matrix(), tp.randn({ 3 }), matrix("int64") }) do
        for _, numbers in ipairs({ { 0.5, 0.5 }, { 0.1, 0.3 }, { 0.7, 0.2 }, { 3, 4 }, { 5, 2 ^ 40 }, { 6, 7 } }) do
          check(step, x, unpack(numbers))
        end
        assert.identical(tp.full(x:shape(), 2.5), x:abs():clamp_max(0):to("float32") + 2.5)
        assert.identical(tp.full(x:shape(), 3.5), x:abs():clamp_max(0):to("float32") + 3.5)
      end
    end)

    it("tells operands that share memory from those that do not", function()
      local function update(a, b) return a:add_(1) * b end
      for _ = 1, 2 do
        local a, b = matrix(), matrix()
        local apart, shared = (a + 1) * b, (b + 1) * (b + 1)
        assert.identical(tp.fuse(update, a, b), apart)
        assert.identical(tp.fuse(update, b, b), shared)
      end
    end)

    it("tells offsets and strides apart, and which results are wanted", function()
      local function both(x)
        local half = x / 2
        return half + 1, half
      end
      local long = tp.randn({ N * N + 4 })
      for _, first in ipairs({ 1, 2, 5, 1 }) do
        local x = long:narrow(1, first, N * N):view({ N, N })
        for _, view in ipairs({ x, x:t() }) do
          check(function(y) return (both(y)) end, view)
          assert.identical(select(2, tp.fuse(both, view)), view / 2)
        end
      end
    end)

    it("runs its calls with their own settings", function()
      local x = matrix()
      for _, descending in ipairs({ false, true, false }) do
        check(function() return (x + 1):argsort(2, { descending = descending }) end)
        check(function(y) return (y + 1):matmul(x) * 2 end, matrix())
      end
    end)

    it("stays right while the cache overflows", function()
      local x = tp.arange(1200)
      for _ = 1, 2 do
        for length = 1, 1200 do
          assert.equal(2 * length, tp.fuse(function() return tp.ones_like(x:narrow(1, 1, length)):sum() * 2 end):item())
        end
      end
    end)
  end)
end)
