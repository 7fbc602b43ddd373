local json = require "taper.io.json"
local testing = require "taper.testing"
local tp = require "taper"

local amp, nn, precision = tp.amp, tp.nn, tp.precision

testing.each_device(function()
  describe("calibration", function()
    local model, x

    before_each(function()
      tp.seed(1)
      model = nn.Sequential(nn.Linear(32, 32, { std = 0.02 }), nn.Linear(32, 4, { std = 0.02, head = true }))
      x = tp.randn({ 64, 32 }) * 40
    end)

    local function output(recipe) return tp.no_grad(amp.autocast, { dtype = "float32", recipe = recipe }, model, x) end

    it("finds scales that beat a direct cast", function()
      local found, exact = precision.calibrate(model, x), output()
      assert.same({ "1" }, require("taper.internal.arguments").sorted_keys(found))
      assert.is_true(found["1"].input <= 1 / 8 and found["1"].weight >= 16 and model.training)
      local direct, calibrated = (output("hif8") - exact):norm(), (output(precision.calibrated(found)) - exact):norm()
      assert.is_true(calibrated:item() < 0.6 * direct:item())
    end)

    it("stores weights in one byte, with the same results", function()
      local found = precision.calibrate(model, function() model(x) end)
      local before = output(precision.calibrated(found))
      tp.hif8.store_weights(model, x, found)
      assert.same(
        { 1, 4 },
        { model:state_dict()["1.weight"]:element_size(), model:state_dict()["2.weight"]:element_size() }
      )
      assert.identical(output(precision.calibrated(json.decode(json.encode(found)))), before)
      assert.error_matches(function() tp.hif8.store_weights(model, x, found) end, "stored already")
    end)

    it("says when no product ran", function()
      assert.error_matches(function()
        precision.calibrate(model, function() end)
      end, "no product ran")
    end)
  end)
end)
