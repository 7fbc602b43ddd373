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

local function norm(width) return nn.RMSNorm(width, { elementwise_affine = false }) end

-- Attention gives its rotary embedding each head's queries and keys, so that is where they are normalised.
local NormedRotary = nn.RotaryEmbedding:extend("NormedRotary")
function NormedRotary:forward(x, positions) return nn.RotaryEmbedding.forward(self, nn.rms_norm(x), positions) end

local CappedHead = nn.Linear:extend("CappedHead")
function CappedHead:forward(x) return self.softcap * (nn.Linear.forward(self, x):float() / self.softcap):tanh() end

---@param config string|table
---@param overrides? table
function Modern:init(config, overrides)
  config = self:configure(config, overrides, { activation = "squared_relu", bias = false, softcap = 15 })
  config.hidden = config.hidden or 4 * config.width
  self:build({ norm = norm, rotary = true })
  for _, block in ipairs(self.blocks:children()) do
    block.attention.rotary = NormedRotary()
  end
  self.norm = norm(config.width)
  self.head = CappedHead(config.width, config.vocab, { head = true, bias = false, weight = self.head.weight })
  self.head.softcap = arguments.positive_number("Modern", "softcap", config.softcap)
  nn.init.normal_(self.embed.weight)
end

return arguments.strict(Modern, "Modern:")
