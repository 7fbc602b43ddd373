local testing = require "taper.testing"
local tp = require "taper"

local STEPS, WIDTH = 48, 256

-- Each gives row t of x, by another chain of views.
local ROWS = {
  ["x[t]"] = function(x, t) return x[t] end,
  ["a column of the transpose"] = function(x, t) return x:t()[{ {}, t }] end,
  ["a stretch of the flattened tensor"] = function(x, t) return x:flatten():narrow(1, (t - 1) * WIDTH + 1, WIDTH) end,
  ["as_strided"] = function(x, t) return x:as_strided({ WIDTH }, { 1 }, (t - 1) * WIDTH) end,
  ["a row of an expansion"] = function(x, t) return x:expand({ 2, STEPS, WIDTH })[{ 2, t }] end,
}

---The most memory in use while `fn(x)` runs, in copies of x.
local function peak_of(fn, x)
  tp.empty_cache()
  tp.reset_peak_memory()
  local before = tp.memory().live
  fn(x)
  return (tp.memory().peak - before) / (x:numel() * x:element_size())
end

describe("backward through views in a loop", function()
  testing.each_device(function()
    for name, row in pairs(ROWS) do
      it("needs memory in proportion to the tensor, for " .. name, function()
        local function step(x)
          local state = tp.zeros({ WIDTH })
          for t = 1, STEPS do
            state = state + row(x, t):square()
          end
          state:sum():backward()
        end
        for _, run in ipairs({ step, tp.compile(step) }) do
          local x = tp.randn({ STEPS, WIDTH }, { requires_grad = true })
          assert.is_true(peak_of(run, x) < 12)
          assert.close(x.grad, 2 * x:detach())
        end
      end)
    end

    it("adds up overlapping views, whole uses and writes, in tensors with any strides", function()
      local function mixed(x)
        local y, total = x * 1, x:sum()
        for t = 1, 5 do
          total = total + (x[{ { t, t + 1 }, t }] * y[{ t, { 1, 2 } }]):sum() + x:diagonal(t - 3):sum()
          y = y:clone()
          y[{ {}, t }] = x[{ {}, t + 1 }]:sin()
          y[t + 1] = x[t]
        end
        return total + y:square():sum()
      end
      local function strided(x) return mixed(x[{ { 1, -1, 2 } }]:t()) end
      assert.gradients_match(mixed, { tp.randn({ 6, 7 }) })
      assert.gradients_match(strided, { tp.randn({ 14, 6 }) })
      local leaf = tp.randn({ 14, 6 })[{ { 1, -1, 2 } }]:t():requires_grad_()
      local dense = leaf:detach():clone():requires_grad_()
      assert.close(tp.grad(mixed(leaf), leaf)[1], tp.grad(mixed(dense), dense)[1])
      assert.compiled_equals_eager(function(x) mixed(x):backward() end, { leaf })
    end)

    it("still shows a view its gradient when a hook or tp.grad asks for it", function()
      local x = tp.ones({ 8, 8 }, { requires_grad = true })
      local hooked, asked = x:t(), x:view({ 64 })
      hooked:register_hook(function(grad) return grad * 2 end)
      local grads = tp.grad(hooked[1]:sum() + asked[3], { x, asked })
      assert.same({ 17, 1 }, { grads[1]:sum():item(), grads[2]:sum():item() })
    end)

    it("never writes into a gradient that someone else holds", function()
      local x, seen = tp.ones({ 8, 2 }, { requires_grad = true }), nil
      local first, y = x[1] * 1, x * 1
      y[2] = 0
      y:register_hook(function(grad) seen = grad:keep() end)
      local given = tp.ones({ 8, 2 })
      tp.grad({ first, y, x }, x, { grad_outputs = { given[1], given, given } })
      assert.same({ 16, 16 }, { given:sum():item(), seen:sum():item() })
    end)
  end)
end)
