local testing = require "taper.testing"
local tp = require "taper"

describe("a compiled function", function()
  testing.each_device(function()
    local function doubled(grad) return grad * 2 end

    it("repeats its assignments to the tables among its arguments", function()
      local step = tp.compile(function(state)
        state.last, state.inner.h, state.fresh = state.inner.h, state.inner.h * 2, nil
      end)
      local state = { inner = { h = tp.ones({ 1 }) }, fresh = true }
      for _ = 1, 4 do
        step(state)
      end
      assert.same({ 8, 16 }, { state.last:item(), state.inner.h:item() })
      assert.is_nil(state.fresh)
      assert.equal(2, step:stats().traces)
    end)

    it("passes gradients through what it assigned", function()
      local w = tp.full({ 1 }, 3, { requires_grad = true })
      local state, step = { h = w }, tp.compile(function(s) s.h = s.h * w end)
      step(state)
      step(state)
      state.h:backward()
      assert.close(w.grad, { 27 })
    end)

    for _, how in ipairs({ "captures", "is given" }) do
      it("runs the hooks that a leaf which it " .. how .. " has now", function()
        local w = tp.ones({ 1 }, { requires_grad = true })
        local step = tp.compile(function(given) return tp.grad((given or w) * 3, given or w)[1] end)
        local function slope() return step(how == "is given" and w or nil):item() end
        assert.equal(3, slope())
        local hook = w:register_hook(doubled)
        assert.same({ 6, 6 }, { slope(), slope() })
        hook.remove()
        assert.equal(3, slope())
      end)
    end

    it("is not traced again for hooks that an eager backward pass runs", function()
      local forward = tp.compile(function(x) return x * 3 end)
      for _ = 1, 2 do
        local x = tp.ones({ 1 }, { requires_grad = true })
        x:register_hook(doubled)
        forward(x):backward()
        assert.close(x.grad, { 6 })
      end
      assert.equal(1, forward:stats().traces)
    end)
  end)
end)
