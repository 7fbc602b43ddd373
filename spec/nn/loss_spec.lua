local testing = require "taper.testing"
local tp = require "taper"

local nn = tp.nn

local function labels(list) return tp.tensor(list, { dtype = "int64" }) end

local function with_gradient(logits, targets, options)
  logits = logits:detach():requires_grad_()
  local loss = nn.cross_entropy(logits, targets, options)
  return loss, tp.grad(loss:sum(), logits)[1]
end

testing.each_device(function()
  describe("cross_entropy", function()
    it("matches its definition for each reduction, with smoothing and ignored targets", function()
      local logits, targets = tp.randn({ 2, 2, 5 }, { requires_grad = true }), labels({ { 4, 1 }, { 0, 2 } })
      for _, smoothing in ipairs({ 0, 0.2 }) do
        local wanted = targets:one_hot(5):float() * (1 - smoothing) + smoothing / 5
        local rows = -(wanted * logits:log_softmax(-1)):sum(-1) * targets:ne(1)
        for reduction, expected in pairs({ none = rows, sum = rows:sum(), mean = rows:sum() / 3 }) do
          local options = { ignore_index = 1, reduction = reduction, label_smoothing = smoothing }
          assert.close(nn.CrossEntropyLoss(options)(logits, targets), expected)
          assert.gradients_match(function(x) return nn.cross_entropy(x, targets, options) end, { logits })
          assert.compiled_equals_eager(with_gradient, { logits:detach(), targets, options })
        end
      end
    end)

    it("gives a float32 loss for 16-bit logits, and copes with large and masked ones", function()
      local logits = tp.tensor({ { 30000, 30000, -math.huge } }, { dtype = "bfloat16" })
      local loss, grad = with_gradient(logits, labels({ 0 }))
      assert.same({ "float32", "bfloat16" }, { loss:dtype(), grad:dtype() })
      assert.close(loss, math.log(2))
      assert.close(grad, { { -0.5, 0.5, 0 } })
    end)

    for mode, run in pairs({ eager = with_gradient, compiled = tp.compile(with_gradient) }) do
      it("is 0, with zero gradients, when every target is ignored: " .. mode, function()
        local loss, grad = run(tp.tensor({ { 1, 2 }, { -math.huge, 1 } }), labels({ -100, -100 }))
        assert.equal(0, loss:item())
        assert.same({ { 0, 0 }, { 0, 0 } }, grad:abs():totable())
      end)

      it("reports a bad label, and the next call works: " .. mode, function()
        for _, label in ipairs({ -4, 2, 2 ^ 32 }) do
          local message = ("index %d"):format(label)
          assert.error_matches(function() run(tp.zeros({ 1, 2 }), labels({ label })):item() end, message, 1, true)
          assert.close(run(tp.zeros({ 1, 2 }), labels({ 1 })), math.log(2))
        end
      end)
    end

    it("refuses shapes and dtypes that do not fit", function()
      assert.error_matches(
        function() nn.cross_entropy(tp.ones({ 2, 3 }), labels({ 1 })) end,
        "%(2, 3%) do not fit targets %(1%)"
      )
      assert.error_matches(function() nn.cross_entropy(tp.ones({ 1, 3 }), tp.ones({ 1 })) end, "integer targets")
    end)
  end)

  it("mse_loss and l1_loss have their values and gradients, and do not broadcast", function()
    local x, target = tp.tensor({ 1, 4 }, { requires_grad = true }), tp.tensor({ 2, 1 })
    assert.close(nn.MSELoss()(x, target), 5)
    assert.close(nn.l1_loss(x, target, { reduction = "none" }), { 1, 3 })
    assert.gradients_match(nn.mse_loss, { x, target })
    assert.error_matches(function() nn.mse_loss(x, target:view({ 2, 1 })) end, "shapes differ, %(2%) and %(2, 1%)")
  end)
end)
