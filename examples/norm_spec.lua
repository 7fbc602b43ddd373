-- A user's specs for an op of their own, a root-mean-square norm with a hand-written gradient.
-- Run them with: make test SPEC=examples/norm_spec.lua
-- luacheck: std +busted
local testing = require "taper.testing"
local tp = require "taper"

local KEEP = { keepdim = true }

local rms_norm = tp.custom_op({
  forward = function(saved, x)
    saved.scale = (x:square():mean(-1, KEEP) + 1e-6):rsqrt()
    saved.y = x * saved.scale
    return saved.y
  end,
  backward = function(saved, grad) return saved.scale * (grad - saved.y * (grad * saved.y):mean(-1, KEEP)) end,
})

describe("rms_norm", function()
  testing.each_device(function()
    local x
    before_each(function()
      tp.seed(1)
      x = tp.randn({ 8, 64 }, { requires_grad = true })
    end)

    local function step(input)
      local y = rms_norm(input)
      y:sin():sum():backward()
      return y:detach()
    end

    it("scales a row to a mean square of 1", function()
      assert.close(rms_norm(tp.tensor({ 1, 7 })), { 0.2, 1.4 })
    end)

    it("stays within a few bfloat16 steps of float64", function()
      local narrow = x:bfloat16()
      assert.close(rms_norm(narrow), rms_norm(narrow:double()), { ulps = 3 })
    end)

    it("has the right gradient", function() assert.gradients_match(rms_norm, { x }) end)

    it("compiles to the same results", function() assert.compiled_equals_eager(step, { x }) end)

    it("is one kernel", function() assert.fuses_into(1, rms_norm, { x:detach() }) end)

    it("leaks no memory", function()
      assert.leaks_nothing(function() step(x) end)
    end)
  end)
end)
