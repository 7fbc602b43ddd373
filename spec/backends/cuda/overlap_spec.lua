-- A kernel may start before the one ahead of it ends. One that read too early would see what the last call left.
local testing = require "taper.testing"
local tp = require "taper"

describe("overlapped launches", function()
  testing.on_device("cuda", function()
    for _, recipe in ipairs({ false, "fp8-current" }) do
      it("read nothing that the call before left, in " .. (recipe or "bfloat16") .. " #nosanitize", function()
        tp.seed(1)
        local layer, x = tp.nn.TransformerLayer(256, 4), tp.randn({ 2, 256, 256 })
        local precision = { dtype = "bfloat16", recipe = recipe and tp.amp.recipe(recipe) or nil }
        local function forward(input) return tp.amp.autocast(precision, tp.no_grad, layer, input) end
        local inputs = { x, x:exp() }
        for _, step in ipairs({ forward, tp.compile(forward) }) do
          local wanted, differences = {}, tp.zeros({}, { dtype = "int64" })
          for i, input in ipairs(inputs) do
            step(input)
            wanted[i] = step(input)
          end
          for i = 1, 50 do
            differences:add_(step(inputs[i % 2 + 1]):ne(wanted[i % 2 + 1]):sum())
          end
          assert.equal(0, differences:item())
        end
      end)
    end
  end)
end)
