local testing = require "taper.testing"
local tp = require "taper"

local nn = tp.nn

testing.each_device(function()
  for mode, wrap in pairs({ eager = function(fn) return fn end, compiled = tp.compile }) do
    describe(mode, function()
      it("clip_grad_norm_ scales by the joint norm, counting a tensor once", function()
        local a, b, unused = nn.Parameter(tp.ones({ 1 })), nn.Parameter(tp.ones({ 2 })), nn.Parameter(tp.ones({ 1 }))
        a.grad, b.grad = tp.tensor({ 3 }), tp.tensor({ 0, -4 })
        local clip = wrap(function(limit) return nn.clip_grad_norm_({ a, unused, b, a }, limit) end)
        assert.close(clip(10), 5)
        assert.same({ 0, -4 }, b.grad:totable())
        assert.close(clip(1), 5)
        assert.close(tp.cat({ a.grad, b.grad }), { 0.6, 0, -0.8 })
        wrap(function() nn.clip_grad_value_({ a, b }, 0.7) end)()
        assert.close(nn.grad_norm({ a, b }), math.sqrt(0.85))
      end)

      it("accumulate gives the whole batch's loss and gradient", function()
        local model, x, y = nn.Linear(3, 2), tp.randn({ 6, 3 }), tp.randn({ 6, 2 })
        local function loss(inputs, targets) return nn.mse_loss(model(inputs), targets) end
        assert.close(wrap(function() return nn.accumulate(3, loss, x, y) end)(), loss(x, y))
        assert.close(model.weight.grad, tp.grad(loss(x, y), model.weight)[1])
        assert.error_matches(function() nn.accumulate(4, loss, x, y) end, "6 does not split into 4")
      end)

      it("accumulate counts every target the same when parts ignore some", function()
        local model, x = nn.Linear(3, 4), tp.randn({ 6, 3 })
        local y = tp.tensor({ 0, 0, 2, 0, 1, 3 }, { dtype = "int64" })
        local function loss(inputs, targets) return nn.cross_entropy(model(inputs), targets, { ignore_index = 0 }) end
        local compiled = tp.compile(loss)
        for _, loss_fn in ipairs({ loss, compiled }) do
          model:zero_grad()
          assert.close(wrap(function() return nn.accumulate(3, loss_fn, x, y) end)(), loss(x, y))
          assert.close(model.weight.grad, tp.grad(loss(x, y), model.weight)[1])
        end
      end)

      it("clip_grad_norm_ scales float16 gradients by a factor below that dtype's range", function()
        local p = nn.Parameter(tp.zeros({ 4 }, { dtype = "float16" }))
        p.grad = tp.full({ 4 }, 2 ^ 15, { dtype = "float16" })
        wrap(function() nn.clip_grad_norm_({ p }, 2 ^ -10) end)()
        assert.equal(2 ^ -11, p.grad[1]:item())
      end)
    end)
  end
end)
