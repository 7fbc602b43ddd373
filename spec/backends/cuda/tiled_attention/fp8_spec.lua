local cases = require "spec.nn.attention_cases"
local compare = require "spec.backends.cuda.tiled_attention.compare"

describe("tiled attention on FP8 tensor cores", function()
  compare.on_hopper(function()
    for i, round in ipairs({
      { { size = 128, keys = 333 }, { "causal", "lse" } },
      { { packed = true }, { "prefix", "softcap" } },
      { { size = 48, value_size = 72, keys = 512 }, { "documents", "window" } },
    }) do
      local n, names = compare.sizes(round[1]), round[2]
      it("errs at most twice as much as cuDNN with " .. table.concat(names, " and ") .. " #nosanitize", function()
        n.rounded = cases.FP8
        compare.assert_within(2 * compare.cudnn_error(n), compare.errors("tiled", n, names, i % 2 == 0), names)
      end)
    end
  end)
end)
