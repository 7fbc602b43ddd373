-- GPT-2 (Radford et al., 2019): learned positions, layer norms, GELU and a head tied to the embedding.
local Decoder = require "taper.models.decoder"
local arguments = require "taper.internal.arguments"
local nn = require "taper.nn"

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

---@param config string|table
---@param overrides? table
function GPT:init(config, overrides)
  config = self:configure(config, overrides, { activation = "gelu_tanh", eps = 1e-5, bias = true, tied = true })
  config.hidden = config.hidden or 4 * config.width
  self.positions = nn.Embedding(config.context, config.width, arguments.pass_on(config, "std"))
  self:build({ norm = "layer" })
  self.norm = nn.LayerNorm(config.width, arguments.pass_on(config, "eps", "bias"))
end

return arguments.strict(GPT, "GPT:")
