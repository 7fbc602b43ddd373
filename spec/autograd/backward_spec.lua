local testing = require "taper.testing"
local tp = require "taper"

local function leaf(values) return tp.tensor(values, { requires_grad = true }) end

describe("backward", function()
  testing.each_device(function()
    it("adds up over paths and over passes", function()
      local x = leaf({ 1, 2 })
      for _ = 1, 2 do
        (x * x + x):sum():backward()
      end
      assert.same({ 6, 10 }, x.grad:totable())
    end)

    it("gives each leaf a gradient of its own shape, dtype and storage", function()
      local a, b, c = leaf({ 1, 2 }), leaf({ 1, 2 }), tp.ones({ 3, 1 }, { dtype = "bfloat16", requires_grad = true })
      local seed = tp.ones({ 2 })
      local y = a + b
      y:backward(seed, { retain_graph = true })
      a.grad:zero_()
      assert.same({ { 1, 1 }, { 1, 1 } }, { b.grad:totable(), seed:totable() })
      tp.sum(y * c):backward()
      assert.identical(c.grad, tp.full({ 3, 1 }, 6, { dtype = "bfloat16" }))
    end)

    it("leaves .grad alone in tp.grad, which also serves inner results", function()
      local x, unused = leaf(3), leaf(1)
      local inner = x * 2
      local grads = tp.grad(inner * inner, { x, unused, inner }, { allow_unused = true })
      assert.same({ 24, 12 }, { grads[1]:item(), grads[3]:item() })
      assert.is_nil(grads[2] or x.grad)
      assert.error_matches(function() tp.grad(x * 2, unused) end, "do not depend on input 1")
    end)

    it("goes no further back than tp.grad's inputs", function()
      local x = leaf(0)
      local inner = x:exp():exp()
      assert.equal(3, tp.grad(inner * 3, inner)[1]:item())
      inner:backward()
      assert.close(x.grad, math.exp(1))
    end)

    it("knows a leaf that a compiled function both is given and captures", function()
      local x = leaf(3)
      assert.equal(6, tp.compile(function(given) return tp.grad(given * given, x)[1] end)(x):item())
    end)

    it("records nothing in tp.no_grad, after detach or for integers", function()
      local x = leaf({ 1 })
      for _, y in ipairs({ tp.no_grad(tp.exp, x), x:detach(), x.data, x:long(), x:gt(0) }) do
        assert.same({ false, true }, { y.requires_grad, y:is_leaf() })
      end
      assert.is_true(tp.no_grad(tp.enable_grad, tp.exp, x).requires_grad)
    end)

    it("needs retain_graph for a second pass", function()
      local x = leaf(0)
      local y = x:exp()
      y:backward({ retain_graph = true })
      y:backward()
      assert.equal(2, x.grad:item())
      assert.error_matches(function() y:backward() end, "retain_graph")
    end)

    it("refuses a start that it cannot use", function()
      assert.error_matches(function() leaf({ 1, 2 }):exp():backward() end, "shape %(2%) needs its gradient")
      assert.error_matches(function() leaf({ 1, 2 }):exp():backward(tp.ones({ 3 })) end, "gradient is %(3%)")
      assert.error_matches(function() tp.ones({}):backward() end, "does not depend on any")
    end)

    it("shares a gradient among ties, and sees through zeros in a product", function()
      local x = leaf({ 2, 0, 2 })
      assert.same({ 0.5, 0, 0.5 }, tp.grad(x:amax(), x)[1]:totable())
      assert.same({ 1, 0, 0 }, tp.grad(x:max(1), x)[1]:totable())
      assert.same({ 0, 4, 0 }, tp.grad(x:prod(), x)[1]:totable())
    end)

    it("gives a zero gradient at a zero norm or spread", function()
      local x = leaf({ 0, 0 })
      assert.same({ 0, 0 }, tp.grad(x:norm() + x:norm(3) + x:std(), x)[1]:totable())
    end)

    describe("through writes", function()
      local WRITES = {
        ["an op in place"] = function(x, y) return x:mul_(y):mul_(x):tanh_() end,
        ["a view of the target"] = function(x, y)
          x[{ {}, 2 }]:mul_(y[1])
          return x * 2
        end,
        ["a view made before the write"] = function(x, y)
          local row, spread = x[2], x[1]:expand({ 2, 3 })
          x:t():add_(y:exp())
          return row * 3, spread * 2
        end,
        ["an overlapping source"] = function(x)
          x[{ { 2, 3 } }] = x[{ { 1, 2 } }]
          return x:add_(x:t())
        end,
        ["one part of a split"] = function(x, y)
          local parts = x:unbind(2)
          parts[1]:mul_(y[3])
          return parts[1] + parts[2], x
        end,
        ["a target that needed no gradient"] = function(x, y)
          local z = tp.zeros_like(x)
          z[1], z[3] = x[2] * y[2], y[1]
          return z
        end,
        ["tp.when"] = function(x, y)
          tp.when(tp.tensor(true), x.mul_, x, y)
          tp.when(tp.tensor(false), x.add_, x, y)
          return x
        end,
      }
      for _, name in ipairs(require("taper.internal.arguments").sorted_keys(WRITES)) do
        it("is right for " .. name, function()
          local inputs = { tp.randn({ 3, 3 }), tp.randn({ 3, 3 }) }
          assert.gradients_match(WRITES[name], inputs)
          assert.compiled_equals_eager(
            function(x, y) tp.sum((WRITES[name](x * 1, y * 1))):backward() end,
            { inputs[1]:requires_grad_(), inputs[2]:requires_grad_() }
          )
        end)
      end

      it("is an error if a saved tensor has changed, also through a view or compiled code", function()
        for _, change in ipairs({ function(y) y[1]:add_(1) end, tp.compile(function(y) y:add_(1) end) }) do
          local y = leaf({ 1, 2 }):exp()
          change(y:detach())
          assert.error_matches(
            function() y:sum():backward() end,
            "exp needs a tensor of shape %(2%) that was since changed"
          )
        end
      end)

      it("is refused for a leaf, except in tp.no_grad", function()
        local x = leaf({ 1, 2 })
        assert.error_matches(function() x[1] = 0 end, "cannot change a leaf")
        tp.no_grad(x.add_, x, 1)
        assert.same({ 2, 3 }, x:totable())
      end)
    end)
  end)
end)
