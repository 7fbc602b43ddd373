local compare = require "spec.backends.cuda.tiled_attention.compare"

describe("tiled attention with no gradients", function()
  local widest = { size = 256, queries = 130, forward_only = true }
  local few = { queries = 3, keys = 1000, forward_only = true }
  compare.on_hopper(function() compare.rounds(it, { [4] = widest, [12] = widest, [7] = few, [15] = few }) end)
end)
