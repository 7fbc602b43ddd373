local tp = require "taper"

describe("the way through", function()
  local function train(wrap)
    tp.seed(1)
    local x, target = tp.randn({ 16, 4 }), tp.randn({ 16, 2 })
    local weight, bias = tp.randn({ 2, 4 }, { requires_grad = true }), tp.zeros({ 2 }, { requires_grad = true })
    local step = wrap(function(inputs, targets)
      local loss = (tp.linear(inputs, weight, bias):tanh() - targets):square():sum() / 32
      loss:backward()
      tp.no_grad(function()
        weight:sub_(0.1 * weight.grad)
        bias:sub_(0.1 * bias.grad)
      end)
      weight.grad, bias.grad = nil, nil
      return loss
    end)
    local losses = {}
    for i = 1, 20 do
      losses[i] = step(x, target):item()
    end
    return losses
  end

  it("trains a layer to the same losses eager and compiled", function()
    local eager, compiled = train(function(fn) return fn end), train(tp.compile)
    assert.is_true(eager[20] < 0.9 * eager[1])
    for i = 1, 20 do
      assert.near(eager[i], compiled[i], 1e-5)
    end
  end)
end)
