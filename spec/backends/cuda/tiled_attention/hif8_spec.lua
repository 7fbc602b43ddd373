local compare = require "spec.backends.cuda.tiled_attention.compare"

describe("tiled attention rounded to HiF8", function()
  local n = { rounded = require("spec.nn.attention_cases").all_in("hif8") }
  compare.on_hopper(function() compare.rounds(it, { [6] = n, [14] = n }) end)
end)
