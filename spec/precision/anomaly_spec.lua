local testing = require "taper.testing"
local tp = require "taper"

local nn, detect = tp.nn, tp.precision.detect_anomaly

local Root = nn.Module:extend("Root")
function Root.forward(_, x) return x:sqrt() * 2 end
local LINE = debug.getinfo(Root.forward, "S").linedefined

testing.each_device(function()
  for _, how in ipairs({ "eager", "compiled" }) do
    local function prepared(fn) return how == "compiled" and tp.compile(fn) or fn end

    describe("anomaly mode, " .. how, function()
      it("names the first op that makes a NaN, with its layer and line", function()
        local model = prepared(nn.Sequential(nn.Identity(), Root(), Root()))
        assert.same({ 2 }, { model(tp.tensor({ 0.25 })):item() })
        assert.same({ 2 }, { detect(model, tp.tensor({ 0.25 })):item() })
        local _, message = pcall(detect, model, tp.tensor({ -1 }))
        assert.matches("anomaly_spec.lua:" .. LINE .. ": 2: sqrt made the first NaN$", message)
        assert.same({ 2 }, { detect(model, tp.tensor({ 0.25 })):item() })
      end)

      it("sees the backward pass, casts and products", function()
        local model, big = nn.Sequential(Root()), tp.full({ 2, 2 }, 1e30)
        local function fails(message, fn, x)
          assert.error_matches(function() detect(prepared(fn), x) end, message)
        end
        fails(
          "1: div made the first infinity",
          function(x) model(x):sum():backward() end,
          tp.zeros({ 1 }, { requires_grad = true })
        )
        fails("cast made the first infinity", function(x) return x:half() end, big)
        fails("matmul made the first infinity", function(x) return x:matmul(x) end, big)
      end)

      it("lets masks of -infinity and scales of empty ranges pass", function()
        local masked = prepared(
          function(x)
            return tp.quantize(x * 0, "e4m3", { scale = "current" }):masked_fill(x:lt(0), -math.huge):softmax(-1)
          end
        )
        assert.same({ 0, 1 }, detect(masked, tp.tensor({ -1, 1 })):totable())
      end)
    end)
  end
end)
