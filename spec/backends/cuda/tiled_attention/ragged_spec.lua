local compare = require "spec.backends.cuda.tiled_attention.compare"

describe("tiled attention with odd sizes", function()
  local n = { size = 72, value_size = 40, queries = 333, keys = 150, key_heads = 1 }
  local wider_values = { size = 24, value_size = 96, queries = 129, keys = 257 }
  compare.on_hopper(function() compare.rounds(it, { [2] = n, [10] = n, [19] = wider_values }) end)
end)
