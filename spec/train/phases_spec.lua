local phases = require "taper.train.phases"
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local nn = tp.nn

describe("precision over time", function()
  it("switches after that share of the steps", function()
    local list = phases.new("hif8+fp16@0.29+bf16@.9", 100)
    assert.equal("hif8+fp16@0.29+bf16@0.9", list.name)
    assert.same({ 1, 1, 2, 2, 3 },
      { phases.at(list, 1), phases.at(list, 29), phases.at(list, 30), phases.at(list, 90), phases.at(list, 91) })
    assert.same({ "a+b@c/x.lua", "y.lua" }, phases.files("a+b@c/x.lua+y.lua@0.5"))
  end)

  it("is refused where it is not well formed", function()
    for _, word in ipairs({ "bf16@0.5", "fp8+bf16@90", "fp8+bf16@0", "fp8+bf16@0.9+fp32@0.5", "fp8+@0.5" }) do
      assert.error_matches(function() phases.new(word, 10) end, "a switch is written as nvfp4%+bf16@0.9")
    end
    assert.error_matches(function() phases.new("fp8+bf17@0.5", 10) end, 'unknown precision "bf17"')
  end)

  testing.each_device(function(device)
    local function fit(options)
      tp.seed(1)
      local x, model = tp.randn({ 32, 16 }, { device = device }), nn.Linear(16, 16, { device = device })
      options.model, options.optimizer = model, tp.optim.AdamW(model:parameters(), { lr = 0.01 })
      options.data, options.loss = tp.data.batches({ x, x }, { batch = 16 }), nn.mse_loss
      options.steps, options.quiet = options.steps or 6, true
      return tp.train.fit(options).history
    end

    it("trains in one precision and then in the other", function()
      local records = {}
      local mixed = fit({ precision = "fp16+fp32@0.5", on_record = function(record) records[record.step] = record end })
      local plain = fit({ precision = "fp16" })
      assert.same({ unpack(plain, 1, 3) }, { unpack(mixed, 1, 3) })
      assert.are_not.equal(plain[4].loss, mixed[4].loss)
      assert.same({ nil, "fp32", nil }, { records[3].precision, records[4].precision, records[5].precision })
      assert.same({ true, false }, { records[1].loss_scale ~= nil, records[6].loss_scale ~= nil })
    end)

    it("survives a resume before, at and after the switch", function()
      local word = "fp16+fp8-delayed@0.5"
      local whole = fit({ precision = word })
      for stop = 2, 4 do
        local out = support.folder()
        fit({ precision = word, out = out, stop_at = stop })
        assert.same({ unpack(whole, stop + 1) }, fit({ precision = word, resume = out }))
      end
    end)

    it("follows the steps when a run is made longer", function()
      local out = support.folder()
      fit({ precision = "fp16+fp32@0.5", out = out })
      assert.equal(14, #fit({ precision = "fp16+fp32@0.5", resume = out, steps = 20 }))
    end)
  end)
end)
