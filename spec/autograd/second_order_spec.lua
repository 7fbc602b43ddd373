-- tp.grad with create_graph. spec/ops holds every op's second derivative to finite differences.
local testing = require "taper.testing"
local tp = require "taper"

local CREATE = { create_graph = true }

local function slope_of(y, x) return tp.grad(y:sum(), x, CREATE)[1] end

---The second derivative of a pointwise `fn` at 2.
local function curvature(fn)
  local x = tp.tensor({ 2 }, { requires_grad = true })
  return tp.grad(slope_of(fn(x), x):sum(), x)[1]:item()
end

local function cube(keep, slope, once)
  return tp.custom_op({
    forward = function(saved, x)
      local y = x * x * x
      saved.kept = keep(x, y)
      return y
    end,
    backward = function(saved, grad) return grad * slope(saved.kept) end,
    once_differentiable = once,
  })
end

local function argument(x) return x end
local function thrice_squared(x) return 3 * x * x end

describe("a second derivative", function()
  testing.each_device(function()
    it("reaches the weights from a gradient penalty, eager and compiled", function()
      local function step(w)
        local y = (w * w * w):sum()
        local loss = y + slope_of(y, w):square():sum()
        loss:backward()
      end
      for _, run in ipairs({ step, tp.compile(step) }) do
        local w = tp.tensor({ 2 }, { requires_grad = true })
        run(w)
        assert.close(w.grad, { 300 })
      end
    end)

    it("leaves a compiled function with its history", function()
      local compiled, w = tp.compile(function(x) return slope_of(x ^ 3, x) end), tp.tensor({ 2 }):requires_grad_()
      compiled(w):backward()
      assert.close(w.grad, { 12 })
    end)

    it("can be differentiated again", function()
      assert.near(-math.cos(2), curvature(function(x) return slope_of(x:sin(), x) end), 1e-6)
    end)

    it("goes through grad_outputs, hooks and recomputes", function()
      local x, seed = tp.tensor({ 2 }, { requires_grad = true }), tp.tensor({ 5 }, { requires_grad = true })
      local slope = tp.grad(x:square(), x, { grad_outputs = seed, create_graph = true })[1]
      assert.close(tp.grad(slope, seed)[1], { 4 })
      assert.equal(12, curvature(function(a) return tp.recompute(tp.pow, a, 3) end))
      local y = x * 1
      local hook = y:register_hook(function(grad) return grad * x end)
      slope = slope_of(y:square(), x)
      hook.remove()
      assert.close(tp.grad(slope, x)[1], { 8 })
    end)

    it("of a product under autocast is close to float32's, in the weight's dtype", function()
      local x, w = tp.randn({ 4, 8 }, { requires_grad = true }), tp.randn({ 3, 8 }, { requires_grad = true })
      local function penalty() return tp.grad(slope_of(tp.linear(x, w):square(), x):square():sum(), w)[1] end
      local exact, lowered = penalty(), tp.amp.autocast({ dtype = "bfloat16" }, penalty)
      assert.equal("float32", lowered:dtype())
      assert.is_true(((lowered - exact):norm() / exact:norm()):item() < 0.02)
    end)

    it("of prod is right at zeros", function()
      local rows = tp.tensor({ { 2, 3, 4 }, { 0, 3, 4 }, { 0, 0, 4 }, { 0, 0, 0 } })
      assert.gradients_match(function(x) return tp.enable_grad(function()
        x = x.requires_grad and x or x:detach():requires_grad_()
        return slope_of(x:prod(2), x)
      end) end, { rows })
    end)

    it("goes through a custom op that saves its argument or its result", function()
      assert.equal(12, curvature(cube(argument, thrice_squared)))
      assert.near(12, curvature(cube(function(_, y) return y end, function(y) return 3 * y ^ (2 / 3) end)), 1e-5)
    end)

    it("is an error where it would be lost, and only there", function()
      local lossy = {
        ["neither its argument nor its result"] = cube(thrice_squared, argument),
        ["a custom op or"] = cube(argument, thrice_squared, true),
        ["a compiled function"] = tp.compile(thrice_squared),
      }
      for cause, fn in pairs(lossy) do
        assert.error_matches(function() curvature(fn) end, "no second derivative through .*" .. cause)
        local w = tp.ones({ 1 }, { requires_grad = true })
        local x, weight = tp.ones({ 1 }, { requires_grad = true }), fn(w)
        assert.close(tp.grad(slope_of(x * weight, x), w)[1], tp.grad(fn(w), w)[1])
      end
    end)

    it("leaks nothing", function()
      assert.leaks_nothing(function() curvature(function(x) return x:exp():softmax(1) * x end) end)
    end)
  end)
end)
