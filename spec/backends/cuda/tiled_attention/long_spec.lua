local compare = require "spec.backends.cuda.tiled_attention.compare"

describe("tiled attention with so many keys that backward is one pass", function()
  local long = { batch = 1, heads = 2, key_heads = 1, queries = 1400, keys = 1400, constants = true }
  local function with(changes) return require("taper.internal.arguments").merged(long, changes) end
  local odd = with({ size = 72, value_size = 40, queries = 333, keys = 1500, dtype = "float16" })
  compare.on_hopper(function()
    compare.rounds(it, { [25] = long, [26] = with({ size = 128, packed = true }), [27] = odd, [28] = long })
  end)
end)
