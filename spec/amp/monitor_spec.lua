local reference = require "spec.precision.reference"
local testing = require "taper.testing"
local tp = require "taper"

local amp, nn = tp.amp, tp.nn

testing.each_device(function()
  after_each(reference.overflowed)

  describe("the monitor", function()
    local function stepper(options)
      local model = nn.Sequential(nn.Linear(4, 1))
      return function(x)
        local y = amp.autocast(options, model, x)
        return y:detach(), tp.grad(y:sum(), model:parameters())[1]
      end
    end

    it("measures what rounding does, in a compiled step too", function()
      local step, x = stepper({ recipe = amp.recipe({ base = "hif8", input = { scale = 2 } }) }), { 0, 1e-9, 1.03, 2e4 }
      for _, run in ipairs({ step, tp.compile(step) }) do
        local monitor = tp.precision.monitor()
        monitor:watch(run, tp.tensor({ x }))
        local rows = monitor:rows()
        local row, histogram = rows[1], rows[1].histogram
        assert.same({ "input", "weight", "grad" }, { row.operand, rows[2].operand, rows[3].operand })
        assert.same(
          { "1", "hif8", 2e4, 2, 1 / 3, 1 / 4 },
          { row.layer, row.format, row.amax, row.scale, row.flushed, row.clipped }
        )
        assert.close(row.snr, 20 * math.log10(2e4 / (2e4 - 16384)), { rtol = 1e-5 })
        assert.same(
          { -29, 45, 1, 1, 1 },
          { histogram.first, #histogram.counts, histogram.counts[1], histogram.counts[31], histogram.counts[45] }
        )
        assert.matches("1 +input +hif8 +2e%+04 +2 +33.33%% +25.00%% +14.9 |", monitor:table())
      end
    end)

    it("changes no result, and leaves the unwatched step as it was", function()
      for _, options in ipairs({ { dtype = "float16" }, { recipe = "fp8" }, { enabled = false } }) do
        local step, x, monitor =
          tp.compile(stepper(options), { fuse = false }), tp.randn({ 3, 4 }), tp.precision.monitor()
        local y, grad = step(x)
        local kernels = step:stats().kernels
        local watched, watched_grad = monitor:watch(step, x)
        assert.identical(watched, y)
        assert.identical(watched_grad, grad)
        step(x * 1000)
        assert.same({ kernels, 2 }, { step:stats().kernels, step:stats().traces })
        assert.equal(x:abs():amax():item(), monitor:rows()[1].amax)
      end
    end)
  end)
end)
