local fs = require "taper.io.fs"
local support = require "spec.support"
local tp = require "taper"

local SIZES = { vocab = 100, context = 64, layers = 1, width = 256, heads = 2, kv_heads = 1, hidden = 384, std = 0.05 }

local OURS = {
  tensor = { "e4m3", { scale = "current" } },
  row = { "e4m3", { block = "row" } },
  tiles = { "e4m3", { block = { 128, 128 }, scale_rule = "deepseek" } },
  int8 = { "int8", { block = "row" } },
  mxfp4 = { "mxfp4" },
  nvfp4 = { "nvfp4" },
  int4 = { "int4", { block = 128 } },
  zero_point = { "int4", { block = 32, zero_point = true } },
  mixed = { function(x, path) return path:find("mlp") and tp.pack(x, path:find("up") and "nvfp4" or "mxfp4") end },
}

local THEIRS =
  { "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP4A16", "MXFP4", "NVFP4A16", "NVFP4", "W4A16", "W4A16_ASYM", "W8A8" }

describe("transformers with compressed-tensors", function()
  it("loads our packed folders, and we load its own, with the same perplexity", function()
    local folder, models = support.folder(), {}
    for name, cast in pairs(OURS) do
      tp.seed(1)
      models[name] = tp.models.pack(tp.models.Qwen2(SIZES), unpack(cast))
      tp.models.save(folder .. "/models/" .. name, models[name])
    end
    support.python(fs.read("spec/cross/compressed.py"), folder, unpack(THEIRS))
    local wanted = tp.load(folder .. "/logits.safetensors")
    local function perplexity(logits) return tp.nn.cross_entropy(logits, wanted.ids:roll(-1, 2)):exp():item() end
    for _, name in ipairs(fs.list(folder .. "/models")) do
      local logits = tp.no_grad(models[name] or tp.models.load(folder .. "/models/" .. name), wanted.ids)
      local ratio = perplexity(logits) / perplexity(wanted[name])
      print(("  %s: logits differ by at most %.1e, perplexity by %.4f%%"):format(
        name, (logits - wanted[name]):abs():max():item(), 100 * math.abs(ratio - 1)))
      assert.near(1, ratio, 0.005)
    end
  end)
end)
