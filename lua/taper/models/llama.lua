-- Llama (Touvron et al., 2023): rotary positions, RMS norms, SwiGLU and grouped-query attention.
local Decoder = require "taper.models.decoder"

---`Llama("tiny")`, or a table of `vocab`, `context`, `layers`, `width` and `heads`.
---@class taper.models.Llama: taper.models.Decoder
---@overload fun(config: string|table, overrides?: table): taper.models.Llama
local Llama = Decoder:extend("Llama")

Llama.presets = {
  tiny = { vocab = 256, context = 128, layers = 4, width = 128, heads = 4, kv_heads = 2 },
  small = { vocab = 256, context = 256, layers = 6, width = 384, heads = 6, kv_heads = 2 },
  ["124m"] = { vocab = 50304, context = 1024, layers = 12, width = 768, heads = 12, kv_heads = 4, hidden = 2304 },
}

---The sequences in a training step of each preset.
Llama.batch_sizes = { tiny = 16, small = 64, ["124m"] = 32 }

local function hidden(width) return math.ceil(width * 8 / 3 / 64) * 64 end

Llama.defaults = { norm = "rms", activation = "swiglu", hidden = hidden, bias = false, rope_base = 10000 }

return Llama
