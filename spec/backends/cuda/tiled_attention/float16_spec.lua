local compare = require "spec.backends.cuda.tiled_attention.compare"

describe("tiled attention in float16", function()
  local one_query = { dtype = "float16", size = 128, queries = 1, keys = 520, key_heads = 4 }
  local many = { dtype = "float16" }
  compare.on_hopper(function() compare.rounds(it, { [3] = one_query, [11] = one_query, [20] = many }) end)
end)
