-- The transformer of recent training speed records (Jordan et al., modded-nanogpt): rotary positions, RMS norms without
-- gains, also on queries and keys, squared ReLU, no biases, and logits that are capped softly.
local Decoder = require "taper.models.decoder"
local arguments = require "taper.internal.arguments"
local nn = require "taper.nn"

---`Modern("modern")`, or a table of `vocab`, `context`, `layers`, `width` and `heads`, and perhaps `softcap` (15).
---@class taper.models.Modern: taper.models.Decoder
---@overload fun(config: string|table, overrides?: table): taper.models.Modern
local Modern = Decoder:extend("Modern")

Modern.presets = { modern = { vocab = 50304, context = 2048, layers = 12, width = 768, heads = 6 } }

---The sequences in a training step of each preset.
Modern.batch_sizes = { modern = 16 }

Modern.defaults = {
  norm = "plain_rms", qk_norm = "head", rope_base = 10000, activation = "squared_relu", bias = false, tied = false,
  softcap = 15,
}

---@param preset string|table
---@param overrides? table
function Modern:init(preset, overrides)
  Decoder.init(self, preset, overrides)
  nn.init.normal_(self.embed.weight)
end

return arguments.strict(Modern, "Modern:")
