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

  describe("linear_cross_entropy", function()
    local function whole(x, weight, targets, options)
      local rest = { ignore_index = 1, reduction = options.reduction, label_smoothing = options.label_smoothing }
      local logits, cap = tp.linear(x, weight, options.bias), options.softcap
      return nn.cross_entropy(cap and (logits / cap):tanh() * cap or logits, targets, rest)
    end

    local function results(loss_of, x, weight, bias, targets, options)
      local loss = loss_of(x, weight, targets, require("taper.internal.arguments").merged(options, { bias = bias }))
      return loss:detach(), unpack(tp.grad(3 * loss, weight.requires_grad and { x, weight, bias } or { x }))
    end

    local function operands(rows, trained)
      local weight, bias = tp.randn({ 7, 4 }, { requires_grad = trained }), tp.randn({ 7 }, { requires_grad = trained })
      return tp.randn({ 2, rows, 4 }, { requires_grad = true }), weight, bias, tp.randint(0, 7, { 2, rows })
    end

    it("has the value and gradients of the two ops, eager and compiled", function()
      for _, case in ipairs({
        { 5, true, { chunks = 3 } },
        { 1, true, { reduction = "sum", label_smoothing = 0.1 } },
        { 5, false, { chunks = 1 } },
        { 5, true, { softcap = 1.5, label_smoothing = 0.1 } },
        { 0, true, {} },
      }) do
        local x, weight, bias, targets = operands(case[1], case[2])
        case[3].ignore_index = 1
        local expected = { results(whole, x, weight, bias, targets, case[3]) }
        for _, run in ipairs({ results, tp.compile(results) }) do
          local actual = { run(nn.linear_cross_entropy, x, weight, bias, targets, case[3]) }
          for i, y in ipairs(expected) do
            assert.close(actual[i], y)
          end
        end
      end
    end)

    it("follows autocast, and gives each gradient its operand's dtype", function()
      local x, weight, _, targets = operands(5, true)
      x = x:detach():to("bfloat16"):requires_grad_()
      local function run(loss_of)
        local loss = tp.amp.autocast({}, loss_of, x, weight, targets, { ignore_index = 1 })
        return loss, unpack(tp.grad(loss, { x, weight }))
      end
      local expected = { run(whole) }
      for i, y in ipairs({ run(nn.linear_cross_entropy) }) do
        assert.equal(expected[i]:dtype(), y:dtype())
        assert.close(y, expected[i], { atol = i == 1 and 1e-5 or 2 ^ -7, rtol = i == 1 and 0 or 2 ^ -6 })
      end
    end)

    for name, mode in pairs({
      float16 = { dtype = "float16" },
      ["a recipe with no scales"] = {
        recipe = tp.amp.recipe({ grad = { format = "e5m2", scaling = "none" }, head = true }),
      },
    }) do
      it("keeps the gradients of unlikely classes under a loss scale, in " .. name, function()
        local x, targets = tp.ones({ 4, 1 }), labels({ 0, 0, 0, 0 })
        local function gradient(loss_of, weight)
          return tp.grad(tp.amp.autocast(mode, loss_of, x, weight, targets, {}) * 2 ^ 15, weight)[1] / 2 ^ 15
        end
        local weight = tp.tensor({ { 0 }, { -18 }, { -16 } }, { requires_grad = true })
        local expected = gradient(whole, weight)
        assert.close(expected[2], { math.exp(-18) }, { rtol = 0.15, atol = 0 })
        for _, run in ipairs({ gradient, tp.compile(gradient) }) do
          assert.close(run(nn.linear_cross_entropy, weight), expected, { rtol = 2 ^ -10, atol = 0 })
        end
      end)
    end

    it("holds one chunk's logits and gradients at a time when compiled", function()
      local rows, classes = 256, 512
      local step = tp.compile(function(x, weight, targets, mode)
        return tp.grad(tp.amp.autocast(mode, nn.linear_cross_entropy, x, weight, targets), { x, weight })
      end)
      local leaf = { requires_grad = true }
      for _, mode in ipairs({ { enabled = false }, { dtype = "float16" } }) do
        step(tp.randn({ rows, 32 }, leaf), tp.randn({ classes, 32 }, leaf), tp.randint(0, classes, { rows }), mode)
        assert.is_true(step:stats().arena_bytes < rows * classes * 4 * 0.6, step:stats().arena_bytes)
      end
    end)

    it("refuses what does not fit", function()
      local x, weight, _, targets = operands(5, true)
      for message, call in pairs({
        ["%(2, 5, 4%) does not fit targets %(10%)"] = { x, weight, targets:flatten() },
        ["inner sizes differ"] = { x, weight:t(), targets },
        ["chunks"] = { x, weight, targets, { chunks = 0 } },
        ["reduction"] = { x, weight, targets, { reduction = "none" } },
      }) do
        assert.error_matches(function() nn.linear_cross_entropy(unpack(call)) end, message)
      end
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
