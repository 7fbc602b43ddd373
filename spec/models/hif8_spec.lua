local fs = require "taper.io.fs"
local refuses = require("spec.io.samples").refuses
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local models = tp.models

-- Weights this small lose bits without a scale.
local SIZES = { vocab = 20, context = 8, layers = 1, width = 16, heads = 2, std = 0.01 }

describe("a model with HiF8 weights", function()
  testing.each_device(function()
    it("gives its calibrated recipe's logits, also after saving and loading", function()
      for _, model in ipairs({ models.GPT(SIZES), models.Llama(SIZES) }) do
        local ids, folder = tp.arange(0, 8):view({ 1, 8 }), support.folder()
        local scales = models.calibrate(model, ids[1])
        assert.is_true(scales["blocks.1.mlp.up"].weight > 1)
        local recipe = { dtype = "float32", recipe = tp.precision.calibrated(scales) }
        local expected = tp.no_grad(tp.amp.autocast, recipe, model, ids)
        assert.is_false(expected:equal(model(ids)))
        models.save(folder, models.to_hif8(model, scales))
        assert.same({ "config.json", "generation_config.json", "model.hif8.safetensors" }, fs.list(folder))
        for _, each in ipairs({ model, models.load(folder) }) do
          assert.equal(1, each.blocks[1].attention.qkv.weight:element_size())
          assert.close(tp.no_grad(each, ids), expected, { atol = 1e-7 })
        end
      end
    end)
  end)

  it("is never run or saved in a way that loses its scales", function()
    local model, ids, folder = models.GPT(SIZES), tp.arange(0, 8):view({ 1, 8 }), support.folder()
    models.save(folder, model)
    models.to_hif8(model)
    refuses("HiF8 already", models.to_hif8, model)
    refuses("bring their own recipe", tp.amp.autocast, { recipe = "hif8" }, model, ids)
    refuses("holds full weights", models.save, folder, model)
    model = models.GPT(SIZES)
    tp.hif8.store_weights(model, ids)
    refuses("its scale is unknown", models.save, folder, model)
  end)
end)
