local reference = require "spec.precision.reference"
local testing = require "taper.testing"
local tp = require "taper"

local amp, inf, nan = tp.amp, math.huge, 0 / 0

local function with_gradient(value, dtype)
  local layer = tp.nn.Linear(1, 1, { bias = false, dtype = dtype })
  layer.weight.grad = tp.full({ 1, 1 }, value, { dtype = dtype })
  return tp.optim.SGD(layer:parameters(), { lr = 1 }), layer.weight
end

testing.each_device(function()
  before_each(reference.overflowed)

  for _, how in ipairs({ "eager", "compiled" }) do
    local function wrap(fn) return how == "compiled" and tp.compile(fn) or fn end

    ---A step whose unscaled gradient is its argument.
    local function trainer(options, optimizer_options)
      local p, scaler = tp.ones({ 2 }, { requires_grad = true }), amp.GradScaler(options)
      local optimizer = tp.optim.AdamW({ p }, optimizer_options)
      local function step(grad)
        scaler:scale((p * grad):sum()):backward()
        scaler:step(optimizer)
        scaler:update()
        optimizer:zero_grad()
      end
      step = wrap(step)
      return function(value) step(tp.tensor({ 0, value })) end, scaler, p, optimizer
    end

    local function scales_after(values, step, scaler)
      local scales = {}
      for i, value in ipairs(values) do
        step(value)
        scales[i] = scaler:get_scale()
      end
      return scales
    end

    describe("amp.GradScaler, " .. how, function()
      it("grows after clean steps and backs off after an overflow", function()
        local step, scaler = trainer({ init_scale = 8, growth_interval = 3 })
        assert.same({ 8, 8, 16, 8, 8, 8, 4 }, scales_after({ 1, 1, 1, inf, 1, 1, inf }, step, scaler))
        assert.equal(2, scaler:skipped_steps())
      end)

      it("stops growing at 2^127", function()
        local step, scaler = trainer({ growth_interval = 1 })
        for _ = 1, 200 do
          step(0)
        end
        assert.same({ 2 ^ 127, 0 }, { scaler:get_scale(), scaler:skipped_steps() })
      end)

      it("stops at the floor under a NaN loss, and then says why", function()
        local step, scaler, p = trainer({ init_scale = 4, min_scale = 1, patience = 3 })
        assert.same({ 2, 1, 1, 1 }, scales_after({ nan, nan, nan, nan }, step, scaler))
        scaler:check()
        step(nan)
        assert.error_matches(
          function() scaler:check() end,
          "each of the last 3 steps, with the loss scale at its floor"
        )
        assert.same({ 1, 1 }, p:totable())
      end)

      it("changes nothing in a step that the last element of the last gradient spoils", function()
        local a, b = tp.ones({ 3 }, { requires_grad = true }), tp.ones({ 9001 }, { requires_grad = true })
        local schedule, scaler = tp.optim.schedules.cosine({ warmup = 2, steps = 9 }), amp.GradScaler()
        local optimizer, grad = tp.optim.AdamW({ a, b }, { weight_decay = 0.1, schedule = schedule }), tp.ones({ 9001 })
        local step = wrap(function()
          scaler:scale(a:sum() + (b * grad):sum()):backward()
          scaler:step(optimizer)
          scaler:update()
          optimizer:zero_grad()
        end)
        local function after(last)
          grad[-1] = last
          step()
          local values = { a = a:tobytes(), b = b:tobytes(), lr = optimizer:get_lr() }
          for name, x in pairs(optimizer:state_dict()) do
            values[name] = x:tobytes()
          end
          return values
        end
        local before = after(1)
        assert.same(before, after(inf))
        assert.equal(1, scaler:skipped_steps())
        assert.are_not.equal(before.a, after(1).a)
      end)

      it("skips a gradient that is finite until it is unscaled", function()
        local scaler, optimizer = amp.GradScaler({ init_scale = 0.5 }), with_gradient(3e38)
        wrap(function()
          scaler:step(optimizer)
          scaler:update()
        end)()
        assert.same({ 1, 0 }, { scaler:skipped_steps(), optimizer:applied_steps():item() })
      end)

      it("refuses to unscale twice, and divides once", function()
        local scaler, optimizer, p = amp.GradScaler({ init_scale = 4 }), with_gradient(8)
        local unscale_ = wrap(function() scaler:unscale_(optimizer) end)
        unscale_()
        assert.error_matches(function() unscale_() end, "already unscaled")
        wrap(function()
          scaler:step(optimizer)
          scaler:update()
        end)()
        assert.same({ 2, 1 }, { p.grad:item(), optimizer:applied_steps():item() })
        unscale_()
        assert.equal(0.5, p.grad:item())
      end)

      it("names a float16 parameter, whose gradient would vanish", function()
        local scaler, optimizer = amp.GradScaler({ init_scale = 65536 }), with_gradient(6.55e-4, "float16")
        local unscale_ = wrap(function() scaler:unscale_(optimizer) end)
        assert.error_matches(function() unscale_() end, "weight has a float16 gradient")
      end)

      it("moves the adaptive window", function()
        local step, scaler = trainer({ growth_interval = "adaptive" })
        local function after(count, value)
          for _ = 1, count do
            step(value)
          end
          return { math.log(scaler:get_scale(), 2), scaler:get_growth_interval() }
        end
        assert.same({ 34, 20 }, after(59, 0))
        assert.same({ 35, 50 }, after(1, 0))
        assert.same({ 33, 50 }, after(2, inf))
        assert.same({ 34, 50 }, after(50, 0))
        assert.same({ 32, 50 }, after(2, inf))
        assert.same({ 31, 20 }, after(1, inf))
        assert.same({ 25, 1 }, after(6, inf))
      end)

      it("resumes from a state dict", function()
        local step, scaler = trainer({ init_scale = 8, growth_interval = 3 })
        scales_after({ inf, 1, 1 }, step, scaler)
        local resumed_step, resumed = trainer({ growth_interval = 3 })
        resumed_step(1)
        resumed:load_state_dict(scaler:state_dict())
        assert.same({ 8, 8 }, scales_after({ 1, 1 }, resumed_step, resumed))
        assert.equal(1, resumed:skipped_steps())
        assert.error_matches(function() resumed:load_state_dict({}) end, "growth_tracker is missing")
      end)
    end)
  end

  describe("amp.GradScaler", function()
    it("refuses calls out of order, and stays usable", function()
      local scaler, optimizer, p = amp.GradScaler({ init_scale = 4 }), with_gradient(8)
      assert.error_matches(function() scaler:update() end, "no gradients were checked")
      scaler:unscale_(optimizer)
      assert.error_matches(function() scaler:unscale_(optimizer) end, "already unscaled")
      scaler:step(optimizer)
      assert.error_matches(function() scaler:unscale_(optimizer) end, "already stepped")
      assert.error_matches(function() scaler:step(optimizer) end, "already stepped")
      scaler:update(2)
      assert.same({ 2, 1 }, { p.grad:item(), optimizer:applied_steps():item() })
      scaler:unscale_(optimizer)
      assert.equal(1, p.grad:item())
    end)

    it("keeps a flag for each optimiser, but a saturated cast stops all", function()
      local scaler, good, bad = amp.GradScaler(), with_gradient(1), with_gradient(inf)
      local function step_both(other)
        scaler:step(other)
        scaler:step(good)
        scaler:update()
        return { other:applied_steps():item(), good:applied_steps():item(), scaler:get_scale() }
      end
      assert.same({ 0, 1, 2 ^ 15 }, step_both(bad))
      tp.hif8.cast(tp.tensor({ inf }), { saturate = true })
      assert.same({ 0, 1, 2 ^ 14 }, step_both((with_gradient(1))))
      assert.same({ 1, 2, 2 ^ 14 }, step_both((with_gradient(1))))
    end)

    it("checks its options", function()
      assert.error_matches(function() amp.GradScaler({ growth_factor = 1 }) end, "must be above 1")
      assert.error_matches(function() amp.GradScaler({ init_scale = 0 }) end, "must be a positive number")
      assert.error_matches(function() amp.GradScaler({ growth_interval = "often" }) end, "whole number")
    end)
  end)
end)

describe("a GradScaler", function()
  it("refuses a setting once it is made, and the state of another kind of scaler", function()
    local scaler = tp.amp.GradScaler()
    assert.error_matches(function() scaler.enabled = false end, "enabled is fixed when the scaler is made")
    local adaptive = tp.amp.GradScaler({ growth_interval = "adaptive" })
    assert.error_matches(function() scaler:load_state_dict(adaptive:state_dict()) end, "has no decreases")
  end)
end)
