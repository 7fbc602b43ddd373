local compare = require "spec.backends.cuda.tiled_attention.compare"

describe("tiled attention rounded to MXFP4", function()
  local n = { size = 128, rounded = require("spec.nn.attention_cases").all_in("mxfp4") }
  compare.on_hopper(function() compare.rounds(it, { [5] = n, [13] = n }) end)
end)
