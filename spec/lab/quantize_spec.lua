local fs = require "taper.io.fs"
local json = require "taper.io.json"
local merged = require("taper.internal.arguments").merged
local refuses = require("spec.io.samples").refuses
local samples = require "spec.lab.samples"
local support = require "spec.support"
local tp = require "taper"

local SIZES = { vocab = 256, context = 16, layers = 1, width = 32, heads = 2, hidden = 64, std = 0.2 }

describe("taper quantize", function()
  samples.eagerly(before_each, after_each)
  local folder, source, text

  before_each(function()
    folder = support.folder({ text = samples.TEXT })
    source, text = folder .. "/model", folder .. "/text"
    tp.seed(1)
    tp.models.save(source, tp.models.Llama(SIZES):to("bfloat16"))
  end)

  local function quantize(options)
    return tp.lab.quantize(source, merged({ device = "cpu", quiet = true, out = folder .. "/out" }, options))
  end

  it("prints its progress, the perplexity that eval finds in its folder, and the layout", function()
    local output, status = support.taper("quantize", source, "--device", "cpu", "--format", "int4",
      "--method", "awq,gptq", "--calibration", text, "--calibration-tokens", "256", "--data", text, "--tokens", "65",
      "--out", folder .. "/out")
    assert.equal(0, status, output)
    assert.matches("quantising: block 1 of 1.*in compressed%-tensors' layout", output)
    local options = { data = text, tokens = 65, reference_model = source, device = "cpu" }
    local found = tp.lab.evaluate(folder .. "/out", options)[1]
    local perplexity, divergence = output:match("quantised +([%d.]+) +([%d.]+)")
    assert.near(found.perplexity, tonumber(perplexity), 1e-2)
    assert.near(found.divergence, tonumber(divergence), 1e-4)
    local group = json.load(folder .. "/out/config.json").quantization_config.config_groups.group_0
    local tensors = tp.load(folder .. "/out/model.safetensors")
    assert.same({ 32, "bfloat16", "bfloat16" }, { group.weights.group_size, tensors["model.norm.weight"]:dtype(),
      tensors["model.layers.0.mlp.up_proj.weight_scale"]:dtype() })
  end)

  it("says when the layout is its own", function()
    local output = support.taper("quantize", source, "--device", "cpu", "--format", "nf4", "--out", folder .. "/out")
    assert.matches("Taper's own layout.*none for nf4", output)
    assert.matches("in groups of 24", quantize({ format = "int4", block = "24", out = folder .. "/b" }).reason)
  end)

  it("measures on what is left of the calibration text", function()
    local result = quantize({ format = "e4m3", inputs = "e4m3", method = "smoothquant", calibration = text })
    assert.same({ 792, 87 }, { result.calibration_tokens, result.comparison.tokens })
    assert.equal("compressed-tensors", result.layout)
  end)

  it("leaves no folder after a failure, and takes over from a run that was killed", function()
    local method = support.file("method.lua", 'return { round = function() error("no luck") end }')
    refuses("no luck", quantize, { format = "int4", method = method })
    assert.same({ "model", "text" }, fs.list(folder))
    fs.mkdir(folder .. "/.out.partial/left")
    quantize({ format = "int4" })
    assert.same({ "model", "out", "text" }, fs.list(folder))
    assert.same({ "config.json", "generation_config.json", "model.safetensors" }, fs.list(folder .. "/out"))
  end)

  it("keeps its result if the folder's name is taken meanwhile", function()
    local code = "return { adjust = function() require('taper').fs.mkdir(%q) end }"
    local method = support.file("method.lua", code:format(folder .. "/out/other"))
    refuses("the result is in", quantize, { format = "int4", method = method })
    assert.is_not_nil(tp.models.load(folder .. "/.out.partial"))
  end)

  it("says what is wrong", function()
    refuses("exists already", quantize, { format = "int4", out = source })
    refuses("give --format or --precision", quantize, {})
    refuses("unknown format", quantize, { format = "int5" })
    refuses("--block cannot go with --precision", quantize, { precision = "fp8", block = "32" })
    refuses("bf16 has no recipe", quantize, { precision = "bf16" })
    refuses("needs --calibration", quantize, { format = "int4", method = "gptq" })
    refuses("--calibration does nothing", quantize, { format = "int4", calibration = text, data = text })
    refuses("a block is a positive length", quantize, { format = "int4", block = "column" })
    refuses("zero_point needs an integer format", quantize, { format = "nvfp4", zero_point = true })
    refuses("context of 16, not 17", quantize, { format = "int4", data = text, length = 17 })
  end)
end)
