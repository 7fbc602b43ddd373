local autograd = require "taper.tensor.autograd"
local testing = require "taper.testing"
local tp = require "taper"

local function leaf(values) return tp.tensor(values, { requires_grad = true }) end

testing.each_device(function()
  describe("tp.custom_op", function()
    local needed
    local scale_both = tp.custom_op({
      forward = function(saved, x, factor, y)
        saved.x, saved.y, saved.factor = x, y, factor
        return x * y, x * factor
      end,
      backward = function(saved, first, second)
        needed = saved.needs_grad
        return first * saved.y + second * saved.factor, nil, first * saved.x
      end,
    })

    it("has several arguments and results, of which some are unused", function()
      local inputs = { tp.randn({ 3 }), 2, tp.randn({ 3 }) }
      assert.gradients_match(scale_both, inputs)
      assert.gradients_match(function(...) return select(2, scale_both(...)) end, inputs)
      assert.compiled_equals_eager(
        function(x, y) scale_both(x, 2, y):sum():backward() end,
        { leaf({ 1, 2 }), tp.ones({ 2 }) }
      )
      assert.same({ true, false, false }, needed)
    end)

    it("keeps what it saved past a scope, and sees it change", function()
      local x = leaf({ 3 })
      tp.scope(function() return (scale_both(x, 1, x * 2)) end):backward()
      assert.same({ 12 }, x.grad:totable())
      local y = tp.ones({ 1 })
      local z = scale_both(x, 1, y)
      y:zero_()
      assert.error_matches(function() z:backward() end, "changed in place")
    end)

    it("refuses a gradient of another shape, and passes on an error, leaving no mode changed", function()
      for message, backward in pairs({
        ["gradient is %(3%)"] = function() return tp.ones({ 3 }) end,
        boom = function() error("boom") end,
      }) do
        local op = tp.custom_op({ forward = function(_, x) return x * 2 end, backward = backward })
        assert.error_matches(function() op(leaf({ 1 })):backward() end, message)
        assert.is_true(tp.is_grad_enabled())
      end
    end)

    it("leaks nothing, whether or not backward runs", function()
      local x = leaf({ 1, 2 })
      assert.leaks_nothing(function() return x:softmax(1) end)
      assert.leaks_nothing(function() x:softmax(1)[1]:backward() end)
    end)
  end)

  describe("a hook", function()
    it("sees the whole gradient once, may replace it, and can be removed", function()
      local x, seen = leaf(1), {}
      local y = x * 2
      y:register_hook(function(grad) seen[#seen + 1] = grad:item() end)
      local doubling = x:register_hook(function(grad) return grad * 100 end)
      local loss = y + y * 3
      loss:backward({ retain_graph = true })
      doubling.remove()
      loss:backward()
      assert.same({ { 4, 4 }, 808 }, { seen, x.grad:item() })
    end)

    it("is part of a compiled step", function()
      assert.compiled_equals_eager(function(x)
        local y = x:exp()
        y:register_hook(function(grad) return grad:clamp(-1, 1) end)
        y:square():sum():backward()
      end, { leaf({ -3, 0, 2 }) })
    end)
  end)

  describe("tp.recompute", function()
    local function direct(fn, ...) return fn(...) end

    local function gradients(wrap, call)
      tp.seed(2)
      local x, weight = tp.randn({ 4, 3 }, { requires_grad = true }), tp.randn({ 3, 3 }, { requires_grad = true })
      local function inner(h) return (h:matmul(weight) * tp.rand_like(h)):tanh() end
      wrap(function()
        local y = tp.amp.autocast({ dtype = "bfloat16" }, function()
          return call(function(h) return call(inner, inner(h)) end, x * 2)
        end)
        tp.sum(y * tp.rand_like(y)):backward()
      end)()
      return { x.grad, weight.grad, tp.rand({ 2 }) }
    end

    it("gives the same gradients and random stream, nested, under autocast, eager and compiled", function()
      for _, wrap in ipairs({ function(fn) return fn end, function(fn) return tp.compile(fn, { exact = true }) end }) do
        local expected = gradients(wrap, direct)
        for i, actual in ipairs(gradients(wrap, tp.recompute)) do
          assert.identical(actual, expected[i])
        end
      end
    end)

    it("keeps none of the inner results", function()
      local x = tp.ones({ 1024 }, { requires_grad = true })
      local before = tp.memory().live
      local y = tp.scope(tp.recompute, function(h) return h:sin():sin():sin():sin() end, x)
      assert.is_true(tp.memory().live - before < 2 * 4096)
      assert.is_true(y.requires_grad)
    end)

    it("gets remembered values back in its second run", function()
      local x, count = leaf(1), 0
      local function next_count()
        count = count + 1
        return count
      end
      local function scaled(h) return h * autograd.remember(next_count) end
      tp.recompute(function(h) return tp.recompute(scaled, scaled(scaled(h))) end, x):backward()
      assert.same({ 3, 6 }, { count, x.grad:item() })
    end)
  end)
end)
