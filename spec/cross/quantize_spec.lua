local fs = require "taper.io.fs"
local merged = require("taper.internal.arguments").merged
local support = require "spec.support"
local tp = require "taper"

local SIZES = { vocab = 256, context = 64, layers = 2, width = 128, heads = 2, hidden = 256, std = 0.05 }

local RUNS = {
  int4 = { format = "int4", method = "awq,gptq" },
  rotated = { format = "int4", block = "32", zero_point = true, method = "hadamard,gptq" },
  w8a8 = { format = "int8", inputs = "int8", method = "smoothquant" },
  fp8 = { format = "e4m3", inputs = "e4m3", method = "gptq" },
  ["fp8-current"] = { precision = "fp8" },
  ["fp8-block"] = { precision = "fp8-block" },
  nvfp4 = { precision = "nvfp4", method = "gptq" },
  mxfp4 = { precision = "mxfp4" },
}

describe("taper quantize", function()
  it("writes folders in which transformers finds our perplexity", function()
    local source, folder = support.folder(), support.folder()
    tp.seed(1)
    tp.models.save(source, tp.models.Llama(SIZES))
    for name, options in pairs(RUNS) do
      local texts = { calibration = "README.md", calibration_tokens = 512, tokens = 65, quiet = true }
      local result = tp.lab.quantize(source, merged(merged(texts, options), { out = folder .. "/models/" .. name }))
      assert.equal("compressed-tensors", result.layout)
    end
    support.python(fs.read("spec/cross/compressed.py"), folder)
    local wanted = tp.load(folder .. "/logits.safetensors")
    local function perplexity(logits) return tp.nn.cross_entropy(logits, wanted.ids:roll(-1, 2)):exp():item() end
    for name in pairs(RUNS) do
      local logits = tp.no_grad(tp.models.load(folder .. "/models/" .. name), wanted.ids)
      local ratio = perplexity(logits) / perplexity(wanted[name])
      print(("  %s: perplexity differs by %.4f%%"):format(name, 100 * math.abs(ratio - 1)))
      assert.near(1, ratio, 0.005)
    end
  end)
end)
