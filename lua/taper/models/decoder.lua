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
  local given = arguments.merged(config, overrides and arguments.typed(op, "the overrides", overrides, "table"))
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

---@class taper.models.Inputs
---@field cache? taper.nn.KVCache the ids continue the text that it holds
---@field mask? taper.Tensor (batch, length), or with a cache (batch, its length): false or 0 for tokens to hide

local INPUTS = { cache = arguments.optional("table"), mask = arguments.optional("tensor") }

---The second argument of a model as the context of its blocks.
local function context_of(op, ids, inputs)
  if tp.is_tensor(inputs) then core.raise("%s: the second argument is a table, such as {mask = padding}", op) end
  local context = arguments.options(op, getmetatable(inputs) and { cache = inputs } or inputs or nil, INPUTS)
  local mask, keys = context.mask, context.cache and context.cache.length or ids:size(2)
  if not mask then return context end
  if mask:is_floating_point() or mask:dim() ~= 2 or mask:size(1) ~= ids:size(1) or mask:size(2) ~= keys then
    core.raise("%s: the mask must be bool or integer of shape (%d, %d), not %s %s",
      op, ids:size(1), keys, mask:dtype(), arguments.shape_text(mask))
  end
  context.mask = mask:bool():unsqueeze(2):unsqueeze(2)
  return context
end

---The input of the head: (batch, length, width).
---@param ids taper.Tensor
---@param inputs? taper.models.Inputs|taper.nn.KVCache
---@param ... nil
---@return taper.Tensor
function Decoder:features(ids, inputs, ...)
  local op = self.class_name
  arguments.no_more(op, "ids and a table {mask =, cache =} as its arguments", ...)
  if not tp.is_tensor(ids) or ids:dim() ~= 2 then
    local given = tp.is_tensor(ids) and arguments.shape_text(ids) or arguments.describe(ids)
    core.raise("%s: expected ids of shape (batch, length), got %s", op, given)
  end
  local context = context_of(op, ids, inputs)
  local x, length, cache = self.embed(ids), ids:size(2), context.cache
  local learned = self.positions
  if learned then
    if length > self.config.context then
      core.raise("%s: %d tokens do not fit the context of %d", op, length, self.config.context)
    end
    local positions = cache and cache:positions(length, ids:device())
    x = x + (positions and learned(positions) or learned.weight:narrow(1, 1, length):to(x:dtype()))
  end
  x = self.blocks(self.dropout(x), context)
  if cache then cache:advance(length) end
  return self.norm(x)
end

---The logits (batch, length, vocab) of the token after each of `ids`.
---@param ids taper.Tensor
---@param inputs? taper.models.Inputs|taper.nn.KVCache
---@param ... nil
---@return taper.Tensor logits
function Decoder:forward(ids, inputs, ...) return self.head(self:features(ids, inputs, ...)) end

return Decoder
