local testing = require "taper.testing"
local tp = require "taper"

describe("a composite op", function()
  testing.each_device(function()
    for _, name in ipairs({ "softmax", "log_softmax", "logsumexp", "mean", "var", "std", "sum" }) do
      it(name .. " keeps a narrow dtype, but gives float32 under autocast", function()
        local x = tp.randn({ 3, 8 }, { dtype = "bfloat16", requires_grad = true })
        assert.equal("bfloat16", x[name](x, -1):dtype())
        local y = tp.amp.autocast({ dtype = "bfloat16" }, function() return x[name](x, -1) end)
        assert.equal("float32", y:dtype())
        assert.close(y, tp[name](x:double(), -1))
        assert.equal("bfloat16", tp.grad(y:sum(), x)[1]:dtype())
      end)
    end

    for _, name in ipairs({ "softmax", "logsumexp", "var", "argmax" }) do
      it(name .. " over rows is one kernel", function()
        assert.fuses_into(1, function(x) return x[name](x, -1) end, { tp.ones({ 64, 256 }, { dtype = "bfloat16" }) })
      end)
    end

    it("sums more bfloat16 ones than bfloat16 can count", function()
      assert.equal(1, tp.ones({ 5000 }, { dtype = "bfloat16" }):mean():item())
    end)

    it("keeps only its result for softmax's gradient", function()
      local x = tp.ones({ 64, 64 }, { dtype = "bfloat16", requires_grad = true })
      require("taper.internal.core").collect()
      local before, y = tp.memory().live, x:softmax(-1)
      assert.equal(y:numel() * 2, tp.memory().live - before)
    end)
  end)
end)
