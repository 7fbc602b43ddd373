local fs = require "taper.io.fs"
local support = require "spec.support"
local tp = require "taper"

local SIZES = { vocab = 256, context = 64, layers = 1, width = 128, heads = 2, kv_heads = 1, hidden = 256, std = 0.05 }

describe("tp.quantization", function()
  local probe = "import importlib.util; print(importlib.util.find_spec('llmcompressor') is not None)"
  if not support.python(probe):find("True") then
    return pending("GPTQ against llm-compressor: PYTHON lacks spec/cross/requirements-gptq.txt")
  end

  it("rounds by GPTQ to the values that llm-compressor does", function()
    tp.seed(1)
    local model, ids = tp.models.Llama(SIZES), tp.randint(0, 256, { 1024 })
    local source, out = support.folder(), support.folder()
    tp.models.save(source, model)
    tp.save(out .. "/ids.npy", ids)
    support.python(fs.read("spec/cross/gptq.py"), source, out .. "/ids.npy", "64", "32", out .. "/theirs")
    local theirs, nearest = tp.models.load(out .. "/theirs"), tp.models.pack(model:clone(), "int4", { block = 32 })
    tp.quantization.apply(model, { weight = { format = "int4", block = 32 } }, { method = "gptq", calibration = ids })
    local function share(ours)
      local a, b = ours.blocks[1].mlp.down:dequantize(), theirs.blocks[1].mlp.down:dequantize()
      return (a - b):abs():lt(1e-5):float():mean():item()
    end
    print(("  equal weights: %.2f%%; by rounding to nearest %.2f%%"):format(100 * share(model), 100 * share(nearest)))
    assert.is_true(share(model) > 0.95 and share(nearest) < 0.9)
  end)
end)
