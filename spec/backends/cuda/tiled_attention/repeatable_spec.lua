local compare = require "spec.backends.cuda.tiled_attention.compare"

describe("tiled attention under tp.deterministic", function()
  local narrow = { repeatable = true, constants = true }
  local wide = { repeatable = true, constants = true, size = 128, keys = 420 }
  compare.on_hopper(function() compare.rounds(it, { [21] = narrow, [22] = wide, [24] = narrow }) end)
end)
