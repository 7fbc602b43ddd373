local fs = require "taper.io.fs"
local json = require "taper.io.json"
local merged = require("taper.internal.arguments").merged
local refuses = require("spec.io.samples").refuses
local samples = require "spec.lab.samples"
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local models = tp.models

local SIZES = { vocab = 256, context = 16, layers = 1, width = 32, heads = 2, hidden = 64, std = 0.1 }
local PAIRS = ('{"prompt": "2+2=", "completion": "4"}\n{"prompt": "a", "completion": "bc"}\n'):rep(10)

local function new(class, format)
  tp.seed(1)
  local model = (class or models.Llama)(SIZES)
  return format and models.pack(model, format, { block = 16 }) or model
end

local function logits(model) return model(tp.arange(0, 16):view({ 1, 16 })) end

describe("fine-tuning", function()
  local warnings = samples.eagerly(before_each, after_each)

  local function options_for(model, changes)
    local folder = support.folder({ text = samples.TEXT, ["pairs.jsonl"] = PAIRS })
    models.save(folder .. "/model", model)
    local base = { init = folder .. "/model", data = folder .. "/text", out = folder .. "/out", device = "cpu" }
    base = merged(base, { steps = 4, warmup = 0, lr = 1e-2, batch = 2, eval_batches = 1, quiet = true })
    return merged(base, changes), folder
  end

  testing.each_device(function(device)
    for _, class in ipairs({ "Qwen2", "Mixtral" }) do
      it("gives a packed " .. class .. " adapters that start at zero, train alone, and merge", function()
        local model = models.add_lora(new(models[class], "int4"), { rank = 2, alpha = 4 })
        assert.close(logits(model), logits(new(models[class], "int4")))
        logits(model):square():mean():backward()
        for _, named in ipairs(model:named_parameters()) do
          assert.equal(named[1]:find("lora_") ~= nil, named[2].grad ~= nil, named[1])
          if named[1]:find("lora_up") then named[2]:detach():sub_(named[2].grad:sign() * 0.05) end
        end
        local wanted = logits(model)
        assert.is_true((wanted - logits(new(models[class], "int4"))):abs():max():item() > 0.01)
        refuses("no place for the parameter", models.save, support.folder(), model)
        assert.close(logits(models.merge_lora(model)), wanted, { atol = 1e-4 })
      end)
    end

    it("writes a model trained under a recipe as a compressed-tensors folder too", function()
      local options = options_for(new(nil, "int4"), { precision = "nvfp4", device = device })
      local trained = tp.lab.train(options).model.blocks[1].mlp.up.weight:detach()
      assert.is_false(trained:equal(new(nil, "int4").blocks[1].mlp.up:dequantize()))
      assert.close(models.load(options.out).blocks[1].mlp.up.weight, trained)
      local config = json.load(options.out .. "/quantized/config.json")
      assert.equal("nvfp4-pack-quantized", config.quantization_config.format)
      assert.close(models.load(options.out .. "/quantized").blocks[1].mlp.up:dequantize(),
        tp.quantize(trained, "nvfp4", { block = { 16, 16 } }))
    end)
  end)

  it("trains adapters over packed weights, resumes, and saves the merged model", function()
    local options, folder = options_for(new(nil, "nf4"), { lora = 2, steps = 8 })
    local whole = tp.lab.train(options)
    assert.is_true(whole.history[8].loss < whole.history[1].loss)
    assert.close(whole.model.embed.weight, new().embed.weight)
    for name in pairs(tp.load(options.out .. "/checkpoint.safetensors")) do
      assert.is_nil(name:find("^optim.*embed"))
    end
    tp.lab.train(merged(options, { out = folder .. "/parts", stop_at = 3 }))
    fs.remove(folder .. "/parts/config.json") -- as after a signal
    assert.is_number(tp.lab.evaluate(folder .. "/parts", { data = options.data, tokens = 17, device = "cpu" })[1].loss)
    tp.lab.train({ resume = folder .. "/parts", device = "cpu", quiet = true })
    assert.close(logits(models.load(folder .. "/parts")), logits(models.load(options.out)), { atol = 0, rtol = 0 })
    refuses("--lora does nothing without --init", tp.lab.train, { data = options.data, lora = 2 })
  end)

  it("exports the weights that a recipe's function has learned to round", function()
    local recipe = support.file("lsq.lua", [[return { weight = function(w, site)
      return require("taper").quantize(w, "int4", { scale = site:parameter("scale", 20) }) end }]])
    local options = options_for(new(), { precision = recipe })
    local scale = tp.lab.train(options).recipe:state_dict()["blocks.1.mlp.up.weight.scale"]
    assert.are_not.equal(20, scale:item())
    local units = models.load(options.out .. "/quantized").blocks[1].mlp.up.weight * scale
    assert.close(units, units:round(), { atol = 1e-5 })
  end)

  it("keeps the run, and warns, where no folder can hold its recipe", function()
    local recipe = support.file("head.lua", 'return { weight = "e4m3", head = true }')
    local options = options_for(new(), { precision = recipe })
    tp.lab.train(options)
    assert.matches("no packed ones: .*rounds the head", warnings.text)
    assert.same({ "file" }, { fs.kind(options.out .. "/config.json"), fs.kind(options.out .. "/quantized") })
  end)

  it("makes targets of completions alone", function()
    local path = support.file("pairs.json",
      '[{"prompt": "ab", "completion": "c"}, {"prompt": "abcde", "completion": "f"}]')
    local inputs, targets = tp.data.completions(path, { batch = 1, length = 4, shuffle = false }):next()
    assert.same({ { { 97, 98, 99, 0 } }, { { -100, 99, 10, -100 } } }, { inputs:totable(), targets:totable() })
    assert.matches("1 have no completion within it", warnings.text)
    refuses("record 21 needs the strings", tp.data.completions, support.file("p.jsonl", PAIRS .. '{"prompt": "a"}'),
      { batch = 1, length = 4 })
  end)

  it("trains on the completions of records that have them", function()
    local options, folder = options_for(new(), { lr = 0, steps = 1, val_fraction = 0.05 })
    options.data = folder .. "/pairs.jsonl"
    local each = new()(tp.tensor({ { 97, 98, 99 } }):long())[1]:log_softmax(2) -- the last record is held out
    local wanted = -(each[1][99] + each[2][100] + each[3][11]):item() / 3
    assert.near(wanted, tp.lab.train(options).val_loss, 1e-5)
    options.data, options.out = support.file("long.jsonl", '{"prompt": "abcabcabcabcabcabc", "completion": "d"}'), nil
    refuses("no record has any of its completion", tp.lab.train, options)
  end)
end)
