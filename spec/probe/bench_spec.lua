local stats = require "taper.internal.stats"
local testing = require "taper.testing"
local tp = require "taper"

describe("tp.bench", function()
  it("interpolates quantiles", function()
    assert.same({ 1, 3, 5.5, 7 }, { stats.quantile({ 1, 2, 4, 7 }, 0), stats.quantile({ 1, 2, 4, 7 }, 0.5),
      stats.quantile({ 4, 7 }, 0.5), stats.quantile({ 7 }, 0.9) })
  end)

  testing.each_device(function(device)
    local QUICK = { repeats = 5, ceilings = false }

    it("counts the traffic that fusion saves", function()
      local function chain(x) return (x + 1):relu() end
      local x = tp.ones({ 1e5 })
      local eager, compiled = tp.bench(chain, x, QUICK), tp.bench(tp.compile(chain), x, QUICK)
      assert.same({ 2, 16e5, 1, 8e5 }, { eager.launches, eager.bytes, compiled.launches, compiled.bytes })
      assert.matches("^" .. device, compiled.device)
      assert.equal(5, #compiled.samples)
      assert.is_true(0 < compiled.low and compiled.low <= compiled.median and compiled.median <= compiled.high)
      assert.near(8e5 / 1e9, compiled.gb_per_s * compiled.median, 1e-12)
    end)

    it("gives shares of the measured ceilings #nosanitize", function()
      local a = tp.ones({ 64, 64 })
      local timing = tp.bench(tp.matmul, a, a, { seconds = 0.01 })
      assert.equal(2 * 64 ^ 3, timing.flops)
      assert.near(timing.flops / timing.median, timing.flops_share * tp.probe.flops("float32"), 1)
      assert.near(timing.bytes / timing.median, timing.bandwidth_share * tp.probe.bandwidth(), 1)
      assert.matches("GB/s %(%d+%% of a copy%), [%d.]+ TFLOP/s %(%d+%% of a large product%)", tostring(timing))
    end)

    it("takes the caller's own counts, runs cold, and leaks nothing", function()
      local x, count = tp.ones({ 16 }), 0
      local function run()
        return tp.bench(function()
          count = count + 1
          return x * 2
        end, { cold = true, warmup = 1, repeats = 2, bytes = 10, flops = 20, ceilings = false })
      end
      local timing = run()
      assert.same({ 3, 10, 20, true }, { count, timing.bytes, timing.flops, timing.cold })
      assert.leaks_nothing(run, { repeats = 1 })
    end)
  end)

  it("refuses bad options", function()
    assert.error_matches(function() tp.bench(function() end, { repeats = 0 }) end, "repeats must be positive")
    assert.error_matches(function() tp.bench(print, { repeats = 2, seconds = 1 }) end, "repeats or seconds, not both")
    assert.error_matches(function() tp.bench(function() end, { bytes = "many" }) end, "bytes must be a positive number")
    assert.error_matches(function() tp.bench(function() end, { warm = true }) end, 'unknown option "warm"')
  end)
end)
