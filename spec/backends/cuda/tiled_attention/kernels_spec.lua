-- Every kernel of kernels/attention, at sizes that compute-sanitizer gets through quickly.
local cases = require "spec.nn.attention_cases"
local compare = require "spec.backends.cuda.tiled_attention.compare"
local merged = require("taper.internal.arguments").merged
local tp = require "taper"

local SMALL = { batch = 1, heads = 2, key_heads = 1, queries = 260, keys = 260 }

-- Its sizes, its options, and the kernels that it must launch.
local CASES = {
  { { size = 128, keys = 650 }, { "prefix" }, "tiles forward gradients" },
  { { size = 40, keys = 650 }, {}, "forward gradients" },
  { { size = 64 }, { "causal", "documents" }, "tiles forward query_gradient key_gradient" },
  { { size = 128 }, { "alibi" }, "forward delta query_gradient key_gradient" },
  { { size = 128, rounded = cases.FP8, forward_only = true }, { "causal" }, "fp8_forward" },
}

describe("tiled attention's kernels", function()
  for _, case in ipairs(CASES) do
    local n, names, kernels = compare.sizes(merged(SMALL, case[1])), case[2], case[3]

    local compiles = tp.cuda.version("nvrtc") and it or pending
    compiles(("compile with no serialised products: %s, heads of %d"):format(kernels, n.size), function()
      local run, launched = cases.step(compare.form("tiled"), n, names, { device = "cpu", dtype = n.dtype }), {}
      for _, step in ipairs(tp.explain(run, { target = "sm_90" }).steps) do
        if step.name:find("^attention") then
          launched[#launched + 1] = step.name:match("_(.*)")
          assert.equal(0, step.spill_bytes)
          assert.is_nil(step.log:find("(C75", 1, true))
        end
      end
      assert.equal(kernels, table.concat(launched, " "))
    end)

    compare.on_hopper(function()
      it(("agree with the composed form: %s, heads of %d"):format(kernels, n.size), function()
        compare.assert_within(tp.finfo(n.dtype).eps, compare.errors("tiled", n, names, true), names)
      end)
    end)
  end
end)
