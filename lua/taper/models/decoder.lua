-- What the decoder-only language models share: presets, the stack of blocks, the head and the cache's position.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local nn = require "taper.nn"
local tp = require "taper.tensor"

---Maps ids (batch, length) to logits (batch, length, vocab). A subclass has `presets`, and an `init` that calls
---`configure` and `build`.
---@class taper.models.Decoder: taper.nn.Module
---@field config table<string, any>
local Decoder = nn.Module:extend("Decoder")

---Sets `config` from a preset's name or a table, with `overrides` on top.
---@nodoc
---@param config string|table
---@param overrides? table
---@param defaults table<string, any> the class's own settings
---@return table<string, any>
function Decoder:configure(config, overrides, defaults)
  local op = self.class_name
  if type(config) ~= "table" then config = arguments.choice(op, "preset", config, self.presets) end
  local given = arguments.merged(config, overrides)
  for _, key in ipairs({ "vocab", "context", "layers", "width", "heads" }) do
    defaults[key] = arguments.positive(op, key, given[key])
  end
  defaults.std, defaults.dropout, defaults.attention_dropout, defaults.recompute = 0.02, 0, 0, false
  defaults.hidden = arguments.OPTIONAL
  self.config = arguments.layer_options(op, given, defaults)
  return self.config
end

---Makes the embedding, the blocks and the head.
---@nodoc
---@param block table<string, any> options of nn.TransformerLayer besides those that `config` gives
function Decoder:build(block)
  local config = self.config
  local shared = { "hidden", "activation", "eps", "bias", "std", "dropout", "attention_dropout" }
  block = arguments.merged(arguments.pass_on(config, unpack(shared)), block)
  self.embed = nn.Embedding(config.vocab, config.width, arguments.pass_on(config, "std"))
  self.dropout = nn.Dropout(config.dropout)
  self.blocks = nn.Sequential()
  for _ = 1, config.layers do
    self.blocks:append(nn.TransformerLayer(config.width, config.heads, block):set_recompute(config.recompute))
  end
  local head = arguments.pass_on(config, "std")
  head.head, head.bias, head.weight = true, false, config.tied and self.embed.weight or nil
  self.head = nn.Linear(config.width, config.vocab, head)
end

---The input of the head: (batch, length, width). With a cache, `ids` continue the text that it holds.
---@param ids taper.Tensor
---@param cache? taper.nn.KVCache
---@return taper.Tensor
function Decoder:features(ids, cache)
  if not tp.is_tensor(ids) or ids:dim() ~= 2 then
    local given = tp.is_tensor(ids) and arguments.shape_text(ids) or arguments.describe(ids)
    core.raise("%s: expected ids of shape (batch, length), got %s", self.class_name, given)
  end
  local x, length, device = self.embed(ids), ids:size(2), ids:device()
  if self.positions then
    if length > self.config.context then
      core.raise("%s: %d tokens do not fit the context of %d", self.class_name, length, self.config.context)
    end
    local learned = self.positions
    x = x + (cache and learned(cache:positions(length, device)) or learned.weight:narrow(1, 1, length):to(x:dtype()))
  end
  x = self.blocks(self.dropout(x), { cache = cache })
  if cache then cache:advance(length) end
  return self.norm(x)
end

---The logits (batch, length, vocab) of the token after each of `ids`.
---@param ids taper.Tensor
---@param cache? taper.nn.KVCache
---@return taper.Tensor logits
function Decoder:forward(ids, cache) return self.head(self:features(ids, cache)) end

return Decoder
