local testing = require "taper.testing"
local tp = require "taper"

local nn = tp.nn

testing.each_device(function()
  for _, Class in ipairs({ nn.LSTM, nn.GRU }) do
    describe(Class.class_name, function()
      it("goes on from its state as if the sequence were whole, eager and compiled", function()
        local layer, x = Class(3, 2, { num_layers = 2 }), tp.randn({ 3, 2, 3 })
        local _, state = layer(x:narrow(1, 1, 2))
        for _, run in ipairs({ layer, tp.compile(layer) }) do
          assert.close((tp.no_grad(run, x:narrow(1, 3, 1), state)), layer(x):narrow(1, 3, 1))
        end
      end)

      it("has its gradients in both directions", function()
        local layer = Class(2, 2, { bidirectional = true, batch_first = true, dtype = "float64" })
        local x = tp.randn({ 1, 2, 2 }, { dtype = "float64", requires_grad = true })
        assert.gradients_match(function(input) return (layer(input)) end, { x })
      end)

      it("follows autocast, and takes an empty batch", function()
        local output = tp.amp.autocast({}, Class(3, 2), tp.zeros({ 2, 0, 3 }))
        assert.same({ "bfloat16", { 2, 0, 2 } }, { output:dtype(), output:shape() })
      end)
    end)
  end
end)

describe("a recurrent layer", function()
  it("refuses what does not fit", function()
    local x = tp.zeros({ 4, 1, 3 })
    assert.error_matches(function() nn.GRU(2, 2)(x) end, "expected %(length, batch, 2%)")
    assert.error_matches(function() nn.GRU(3, 2)(x, x) end, "the state must be %(1, 1, 2%)")
    assert.error_matches(function() nn.LSTM(3, 2)(x, { x }) end, "the state is {h, c}")
    assert.error_matches(function() nn.LSTM(3, 2, { dropout = 0.1 }) end, "more than one layer")
  end)
end)
