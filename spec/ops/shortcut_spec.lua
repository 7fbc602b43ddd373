-- An eager op that is like a recent one goes straight to its launch. A fused region never does, so it is the reference.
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
        function() return matrix("int32"), 5e-324 end, -- the bits of the integer 1
        function() return 1, matrix("int32") end,
        function() return matrix("bool"), 1 end,
        function() return matrix("bool"), true end,
      }
      for _ = 1, 2 do
        for _, operands in ipairs(calls) do
          for _, op in ipairs({ tp.add, tp.maximum }) do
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
end)
