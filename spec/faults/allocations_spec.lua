local ffi = require "ffi"
local core = require "taper.internal.core"
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local C = core.C

testing.each_device(function(device)
  describe("a host allocation that fails #nosanitize", function()
    -- A trial on a GPU loads its kernels anew, and one under ASan is slow.
    local sparse = (device ~= "cpu" or os.getenv("ASAN_OPTIONS")) and 7 or 1

    local function sweep(stride, ...)
      local output, status = support.taper("spec/faults/allocations.lua", "--device", device, "--stride", stride, ...)
      assert.equal(0, status, output)
      local failed, all, errors = output:match("(%d+) of (%d+) allocations failed, in two ways each: (%d+) errors")
      assert.is_true(tonumber(errors) > 0, output)
      if device == "cpu" then assert.equal(math.ceil(all / stride), tonumber(failed)) end
    end

    for step, name in pairs({ eager = "an eager step", trace = "the first compiled step" }) do
      it("does no harm in " .. name, function() sweep(sparse, "linear", step) end)
      it("does no harm in " .. name .. " with a loss scaler", function() sweep(5 * sparse, "small", step) end)
    end
    it("does no harm when only the forward pass is compiled", function() sweep(3 * sparse, "mixed", "eager") end)
    it("does no harm in a replay", function() sweep(1, "small", "replay") end)
    if device == "cpu" then
      it("does no harm while kernels are loaded", function() sweep(sparse, "linear", "trace", "--fork") end)
    end

    ---Calls `fn` on what `setup` gives, and then `check`, with each allocation of `fn` failing in turn.
    local function each_failure(setup, fn, check)
      finally(function() C.tp_heap_watch(false) end)
      local stats, after = ffi.new("tp_heap_stats"), 0
      repeat
        local subject = setup()
        C.tp_heap_watch(true)
        C.tp_heap_fail(after, 1)
        local ok, why = pcall(fn, subject)
        C.tp_heap_counts(stats)
        C.tp_heap_watch(false)
        if not ok then assert.matches("out of [host ]*memory", why) end
        check(subject, ok)
        after = after + 1
      until stats.refused == 0
      assert.is_true(after > 3)
    end

    it("never makes a write with history happen twice, or without its history", function()
      local function setup()
        local leaf = tp.ones({ 2 }, { requires_grad = true })
        return { leaf = leaf, x = leaf * 1 }
      end
      each_failure(setup, function(subject) subject.x:mul_(3) end, function(subject, ok)
        subject.x:sum():backward()
        assert.same(ok and { 3, 3 } or { 1, 1 }, { subject.x[1]:item(), subject.leaf.grad[1]:item() })
      end)
    end)

    it("never makes a write in a fused region happen twice", function()
      local function setup() return { tp.full({ 2 }, 8), tp.full({ 2 }, 8) } end
      local function unscale(grads) tp.fuse(tp.amp.unscale_, grads, tp.zeros({ 1 }), tp.full({ 1 }, 0.5)) end
      each_failure(setup, function(grads) tp.when(tp.tensor(true), unscale, grads) end, function(grads, ok)
        assert.same(ok and { 4, 4 } or { 8, 8 }, { grads[1][1]:item(), grads[2][1]:item() })
      end)
    end)
  end)

  describe("an error in the middle of a step", function()
    for how, wrap in pairs({ eager = function(fn) return fn end, compiled = tp.compile }) do
      it("leaves the optimiser its state, and the scaler ready for the next, " .. how, function()
        local p, scaler, failing = tp.zeros({ 1 }, { requires_grad = true }), tp.amp.GradScaler(), true
        local Summing = tp.optim.Optimizer:extend("Summing", { lr = 1 })
        function Summing.update(_, weight, grad, state)
          state.sum = state.sum or tp.state(tp.zeros, { 1 })
          if failing then error("on purpose") end
          weight:sub_(state.sum:add_(grad))
        end
        local optimizer = Summing({ p })
        local step = wrap(function()
          optimizer:zero_grad()
          scaler:scale(p:sum()):backward()
          scaler:step(optimizer)
          scaler:update()
        end)
        assert.error_matches(function() step() end, "on purpose")
        failing = false
        step()
        assert.equal(-1, p:item())
      end)
    end
  end)
end)
