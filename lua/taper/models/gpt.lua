-- GPT-2 (Radford et al., 2019): learned positions, layer norms, GELU and a head tied to the embedding.
local Decoder = require "taper.models.decoder"

---`GPT("tiny")`, `GPT("gpt2", {vocab = 50257})`, or a table of `vocab`, `context`, `layers`, `width` and `heads`.
---@class taper.models.GPT: taper.models.Decoder
---@overload fun(config: string|table, overrides?: table): taper.models.GPT
local GPT = Decoder:extend("GPT")

GPT.presets = {
  tiny = { vocab = 256, context = 128, layers = 4, width = 128, heads = 4 },
  small = { vocab = 256, context = 256, layers = 6, width = 384, heads = 6 },
  gpt2 = { vocab = 50304, context = 1024, layers = 12, width = 768, heads = 12 },
}

---The sequences in a training step of each preset.
GPT.batch_sizes = { tiny = 16, small = 64, gpt2 = 32 }

GPT.defaults = { norm = "layer", activation = "gelu_tanh", bias = true }

return GPT
