local compare = require "spec.backends.cuda.tiled_attention.compare"

describe("tiled attention with heads of 128", function()
  local n = { size = 128, queries = 256, keys = 384 }
  compare.on_hopper(function() compare.rounds(it, { [8] = n, [16] = n, [17] = n }) end)
end)
