local compare = require "spec.backends.cuda.tiled_attention.compare"

describe("tiled attention on views of one tensor", function()
  local narrow, wide = { packed = true }, { packed = true, size = 128 }
  compare.on_hopper(function() compare.rounds(it, { [1] = narrow, [9] = narrow, [18] = wide }) end)
end)
