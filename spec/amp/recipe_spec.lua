local reference = require "spec.precision.reference"
local testing = require "taper.testing"
local tp = require "taper"

local amp, nn, inf = tp.amp, tp.nn, math.huge

local function under(recipe, fn, ...) return amp.autocast({ dtype = "float32", recipe = recipe }, fn, ...) end

testing.each_device(function()
  before_each(function()
    tp.seed(1)
    reference.overflowed()
  end)

  for how, wrap in pairs({ eager = function(fn) return fn end, compiled = tp.compile }) do
    for _, name in ipairs({ "hif8", "fp8" }) do
      it(("a step with an infinity or a NaN in an 8-bit linear's output gradient is skipped: %s, %s"):format(name, how),
        function()
          local precision, layer = tp.precision.setup(name), nn.Linear(2, 2, { bias = false })
          local scaler, optimizer = assert(precision.scaler), tp.optim.SGD(layer:parameters())
          local step = wrap(function(grad)
            amp.autocast(precision.autocast, layer, tp.ones({ 1, 2 })):backward(grad:bfloat16())
            scaler:step(optimizer)
            scaler:update()
            optimizer:zero_grad()
          end)
          for _, case in ipairs({ { 1, 1, 0 }, { inf, 1, 1 }, { 0 / 0, 1, 2 }, { 1, 2, 2 } }) do
            step(tp.tensor({ { 1, case[1] } }))
            assert.same({ case[2], case[3] }, { optimizer:applied_steps():item(), scaler:skipped_steps() })
          end
        end)
    end
  end

  describe("a recipe", function()
    local Own = nn.Module:extend("Own")
    function Own:init()
      self.right, self.left = nn.Parameter(tp.full({ 1, 1 }, 1.06)), nn.Parameter(tp.full({ 1, 1 }, 2.1))
    end
    function Own:forward(x) return self.left:matmul(x:matmul(self.right)) end

    local function line(head)
      local model = nn.Sequential(nn.Linear(1, 1, { bias = false }), nn.Linear(1, 1, { bias = false, head = head }))
      for _, p in ipairs(model:parameters()) do
        p:detach():fill_(1.3)
      end
      return function(options) return under(amp.recipe(options), model, tp.ones({ 1, 1 })):item() end
    end

    it("reaches a layer written by a user, but not a product of batches", function()
      local x = tp.full({ 1, 1, 1 }, 1.06)
      assert.equal(2, under("hif8", Own(), x[1]):item())
      assert.equal(2, under("hif8", Own(), x):item())
      assert.close(under("hif8", x.matmul, x, x):item(), 1.06 ^ 2, { rtol = 1e-6 })
    end)

    it("treats each operand and layer as told, and the head only if told", function()
      local coarse = tp.format({ values = { 0, 1, 2 } })
      local function gives(expected, run, options) assert.close(run(options), expected, { rtol = 1e-6 }) end
      gives(1.25 * 1.25, line(), { weight = "hif8" })
      gives(1 * 1.3, line(), { input = coarse })
      gives(1.3 * 1.25, line(), { weight = "hif8", layers = { { "^1", false }, { ".", true } } })
      gives(1.25 * 1, line(), { weight = "hif8", layers = { { "2", { weight = coarse } }, { "2", false } } })
      gives(1.25 * 1.3, line(true), { weight = "hif8" })
      gives(1.25 * 1.25, line(true), { weight = "hif8", head = true })
    end)

    it("says what is wrong with its options", function()
      for message, options in pairs({
        ["unknown recipe"] = "fp9",
        ["unknown option"] = { inputs = "hif8" },
        ["grad: e5m2 has no rounding"] = { grad = { format = "e5m2", rounding = "hybrid" } },
        ["unknown scaling"] = { input = "e4m3", scaling = "late" },
        ["cannot go with current"] = { base = "fp8", scale = 2 },
        ["a block needs"] = { base = "fp8", block = 128 },
        ["entry 1 of layers"] = { layers = { "head" } },
      }) do
        assert.error_matches(function() amp.recipe(options) end, message)
      end
    end)
  end)
end)
