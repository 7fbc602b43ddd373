local core = require "taper.internal.core"
local testing = require "taper.testing"
local tp = require "taper"

local MIB = 2 ^ 20

describe("memory", function()
  local function live()
    core.collect()
    return tp.memory().live
  end

  ---A step of gradient descent on a small network, and its weights.
  local function training_step()
    tp.seed(3)
    local x, labels = tp.randn({ 8, 6 }), tp.randint(0, 5, { 8, 1 })
    local weights = { tp.randn({ 7, 6 }, { requires_grad = true }), tp.randn({ 5, 7 }, { requires_grad = true }) }
    return function()
      weights[1].grad, weights[2].grad = nil, nil
      local hidden = tp.recompute(function(input) return tp.linear(input, weights[1]):gelu() end, x)
      local loss = -tp.linear(hidden, weights[2]):log_softmax(-1):gather(2, labels):mean()
      loss:backward()
      for _, weight in ipairs(weights) do
        weight:detach():sub_(0.01 * weight.grad)
      end
      return loss:detach()
    end,
      weights
  end

  testing.each_device(function(device)
    after_each(function()
      tp.set_memory_limit(device, nil)
      core.C.tp_memory_fail_after(-1)
    end)

    for name, wrap in pairs({
      eager = function(fn)
        return function() return tp.scope(fn) end
      end,
      compiled = tp.compile,
    }) do
      it("is flat over 1,000 " .. name .. " steps #nosanitize", function()
        local step = wrap((training_step()))
        local function measure(count)
          for _ = 1, count do
            tp.scope(function() step() end)
          end
          return live(), tp.memory().reserved, collectgarbage("count")
        end
        local tensors, reserved, lua = measure(200)
        local tensors_after, reserved_after, lua_after = measure(1000)
        assert.same({ tensors, reserved }, { tensors_after, reserved_after })
        assert.is_true(lua_after - lua < 500, "KiB of Lua memory: " .. lua_after - lua)
      end)

      it("survives the failure of each allocation in turn in a " .. name .. " step", function()
        local function first_two_losses(fail_after)
          local step = wrap((training_step()))
          local collect = spy.on(core, "collect")
          core.C.tp_memory_fail_after(fail_after)
          local losses = { step():item(), step():item() }
          core.C.tp_memory_fail_after(-1)
          collect:revert()
          return losses, #collect.calls > 0
        end
        local expected, before, count = first_two_losses(-1), live(), 0
        repeat
          local losses, failed = first_two_losses(count) -- the call collects, and tries again
          assert.same(expected, losses)
          count = count + 1
        until not failed
        assert.is_true(count > 3)
        assert.equal(before, live())
      end)

      it("raises when each allocation in turn fails for good in a " .. name .. " step, and goes on", function()
        local collect, count, before = core.collect, 0, nil
        finally(function() core.collect = collect end)
        repeat
          local ok = tp.scope(function()
            local step = wrap((training_step()))
            core.collect = function() core.C.tp_memory_fail_after(0) end
            core.C.tp_memory_fail_after(count)
            local passed, why = pcall(step)
            core.collect = collect
            core.C.tp_memory_fail_after(-1)
            if not passed then assert.matches("out of memory", why) end
            assert.is_true(step():isfinite():item())
            return passed
          end)
          before, count = before or live(), count + 1
          assert.is_true(live() <= before)
        until ok
        assert.is_true(count > 2)
      end)

      it("raises at each limit too low for a " .. name .. " step, leaks nothing, and goes on", function()
        local room = 0
        tp.scope(wrap((training_step())))
        repeat
          local before = live()
          local ok = tp.scope(function()
            local step = wrap((training_step()))
            tp.set_memory_limit(device, tp.memory(device).live + room)
            local passed, why = pcall(step)
            tp.set_memory_limit(device, nil)
            if not passed then assert.matches("out of memory on " .. device .. ".* asked for.* a limit of", why) end
            assert.is_true(step():isfinite():item())
            return passed
          end)
          assert.is_true(live() <= before)
          room = room + 512
        until ok
        assert.is_true(room > 1024)
      end)
    end

    it("frees what a scope made, but for what is returned, kept or a gradient", function()
      local leaf, before, dropped, kept = tp.ones({ MIB }, { requires_grad = true }), live(), nil, nil
      local returned = tp.scope(function()
        dropped, kept = leaf * 2, tp.ones({ MIB }):keep()
        dropped:sum():backward()
        return { nested = { tp.ones({ MIB }) } }
      end)
      assert.near(before + 12 * MIB, tp.memory().live, 3 * MIB)
      assert.equal(4, (leaf.grad[1] + kept[1] + returned.nested[1][1]):item())
      assert.error_matches(function() return dropped + 1 end, "freed when its tp.scope ended")
    end)

    it("frees at a scope's end what the collector took inside it, and keeps nested scopes apart", function()
      local before = live()
      local outside = tp.full({ 4 }, 1)
      local returned = tp.scope(function()
        for _ = 1, 3000 do
          tp.ones({ 4 })
        end
        local outer = tp.full({ 4 }, 2)
        local inner = tp.scope(function()
          tp.ones({ MIB })
          collectgarbage()
          assert.is_true(tp.memory().live < before + MIB)
          return tp.full({ 4 }, 4)
        end)
        local total = outer + inner
        tp.ones({ MIB })
        collectgarbage()
        return total
      end)
      local stats = require("ffi").new("tp_memory_stats") -- tp.memory would sweep first
      core.C.tp_memory(require("taper.internal.arguments").device("memory", device), stats)
      assert.is_true(stats.live < before + MIB)
      assert.same({ 7, 7, 7, 7 }, (outside + returned):totable())
    end)

    it("frees a scope's tensors when it raises", function()
      local before, held = live(), nil
      assert.has_error(function()
        tp.scope(function()
          held = tp.ones({ MIB })
          error("stop")
        end)
      end)
      assert.same({ before, "tensor(<freed>)" }, { tp.memory().live, tostring(held) })
    end)

    it("collects and tries again before it gives up", function()
      tp.set_memory_limit(device, tp.memory(device).live + 20 * MIB)
      for _ = 1, 20 do
        tp.empty({ 2 * MIB })
      end
      assert.error_matches(function() tp.empty({ 2 ^ 30 }) end, "4.00 GiB asked for")
    end)

    for how, wrap in pairs({ eager = function(fn) return fn end, compiled = tp.compile }) do
      it("stays bounded when 1 GiB is dropped a thousand times, " .. how .. " #nosanitize", function()
        local before = live()
        local make = wrap(function() return tp.empty({ 2 ^ 28 }) end) -- never touched, so the system lends no pages
        tp.reset_peak_memory()
        for _ = 1, 1000 do
          make()
        end
        local peak = tp.memory().peak - before
        assert.is_true(peak >= 2 ^ 30 and peak <= 4 * 2 ^ 30)
        tp.empty_cache()
        assert.is_true(tp.memory().reserved - before < 2 ^ 30)
      end)

      it("keeps a storage for its last view, and then frees it, " .. how, function()
        local before = live()
        local view = wrap(function() return tp.arange(0, MIB)[{ { 5, 7 } }] end)()
        live()
        live()
        tp.zeros({ 2 * MIB })
        assert.same({ 4, 5, 6 }, view:totable())
        view = nil -- luacheck: ignore 311
        assert.equal(before, live())
      end)
    end

    it("frees a tape that no backward pass used, however deep", function()
      local x = tp.ones({ 1 }, { requires_grad = true })
      assert.leaks_nothing(function()
        local y = x
        for _ = 1, 20000 do
          y = y:view({ 1 })
        end
        return y:exp()
      end, { repeats = 1 })
    end)
  end)
end)
