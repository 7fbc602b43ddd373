-- The decoder-only language model. Every family is this one class with other settings.
local arguments = require "taper.internal.arguments"
local attention_options = require "taper.nn.attention_options"
local complete = require "taper.models.config"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local layout = require "taper.models.layout"
local nn = require "taper.nn"
local tp = require "taper.tensor"

local pass_on = arguments.pass_on

---Maps ids (batch, length) to logits (batch, length, vocab). A subclass has `presets` and `defaults`.
---@class taper.models.Decoder: taper.nn.Module
---@field config table<string, any>
---@field built_with_ table<string, any> the config as it was when the layers were made
---@field generation_config? table<string, any> as in generation_config.json
local Decoder = nn.Module:extend("Decoder")

Decoder.presets, Decoder.defaults = {}, {}

local function new_block(config, layer)
  local options = pass_on(config, "hidden", "kv_heads", "head_size", "activation", "norm", "norm_place", "qk_norm",
    "eps", "bias", "attention_bias", "out_bias", "std", "dropout", "attention_dropout")
  options.scale = config.attention_scale
  options.rotary = config.rope_base and { base = config.rope_base, scaling = config.rope_scaling }
  if config.window and config.windowed[layer] then
    options.window = config.window
    if config.window_rope_base then options.rotary = { base = config.window_rope_base } end
  end
  if config.experts and config.sparse[layer] then
    options.hidden = config.expert_hidden
    options.experts = { experts = config.experts, active = config.active, normalize = config.normalize_experts }
  end
  return nn.TransformerLayer(config.width, config.heads, options):set_recompute(config.recompute)
end

---Builds the layers that the settings describe.
---@param preset string|taper.models.Config a preset's name, or the settings
---@param overrides? table settings on top
function Decoder:init(preset, overrides)
  local op = self.class_name
  local given = type(preset) == "table" and preset or arguments.choice(op, "preset", preset, self.presets)
  given = arguments.merged(given, overrides and arguments.typed(op, "the overrides", overrides, "table"))
  local config = complete(op, arguments.merged(self.defaults, given))
  self.config, self.built_with_ = config, arguments.merged(config)
  if not config.rope_base then self.positions = nn.Embedding(config.context, config.width, pass_on(config, "std")) end
  self.embed = nn.Embedding(config.vocab, config.width, pass_on(config, "std"))
  self.dropout = nn.Dropout(config.dropout)
  self.blocks = nn.Sequential()
  for layer = 1, config.layers do
    self.blocks:append(new_block(config, layer))
  end
  local head = { head = true, bias = false, weight = config.tied and self.embed.weight or nil }
  self.head = nn.Linear(config.width, config.vocab, arguments.merged(pass_on(config, "std"), head))
  self.norm = nn.block_norm(config.width, pass_on(config, "norm", "eps", "bias"))
end

---Every option of attention but `return_lse`, which goes to all the layers in place of their own.
---@class taper.models.Inputs: taper.nn.DotProductOptions
---@field cache? taper.nn.KVCache the ids continue the text that it holds; the keys are then all its positions
---@field mask? taper.Tensor|taper.nn.MaskFunction (batch, keys), false or 0 for tokens to hide; or as attention's
---@field positions? taper.Tensor (length) or (batch, length), from 0; by default the tokens' places

local INPUTS = arguments.merged(attention_options.NAMES, {
  cache = arguments.optional("table"),
  positions = arguments.optional("tensor"),
  causal = arguments.optional("boolean"),
  dropout = arguments.optional("number"),
})
INPUTS.return_lse = nil

local function check_input(op, name, x, batch, length)
  if not x then return end
  local fits = x:dim() == 2 and x:size(1) == batch or x:dim() == 1 and name == "positions"
  if x:is_floating_point() or not fits or x:size(-1) ~= length then
    core.raise("%s: the %s must be bool or integer of shape (%d, %d), not %s %s",
      op, name, batch, length, x:dtype(), arguments.shape_text(x))
  end
end

---The second argument of a model as the context of its blocks.
local function context_of(op, ids, inputs)
  if tp.is_tensor(inputs) then core.raise("%s: the second argument is a table, such as {mask = padding}", op) end
  local context = arguments.options(op, getmetatable(inputs) and { cache = inputs } or inputs or nil, INPUTS)
  local batch, keys = ids:size(1), context.cache and context.cache.length or ids:size(2)
  check_input(op, "documents", context.documents, batch, keys)
  check_input(op, "positions", context.positions, batch, ids:size(2))
  if tp.is_tensor(context.mask) and context.mask:dim() ~= 4 then
    check_input(op, "mask", context.mask, batch, keys)
    context.mask = context.mask:bool():unsqueeze(2):unsqueeze(2)
  end
  return context
end

local function add_learned_positions(self, x, positions, cache)
  local length, context = x:size(2), self.config.context
  if not positions and length > context then
    core.raise("%s: %d tokens do not fit the context of %d", self.class_name, length, context)
  end
  positions = positions or cache and cache:positions(length, x:device())
  return x + (positions and self.positions(positions) or self.positions.weight:narrow(1, 1, length):to(x:dtype()))
end

---The input of the head: (batch, length, width).
---@param ids taper.Tensor
---@param inputs? taper.models.Inputs|taper.nn.KVCache
---@param ... nil
---@return taper.Tensor
function Decoder:features(ids, inputs, ...)
  local op = self.class_name
  arguments.no_more(op, "ids and a table such as {mask =, cache =} as its arguments", ...)
  if not tp.is_tensor(ids) or ids:dim() ~= 2 then
    local given = tp.is_tensor(ids) and arguments.shape_text(ids) or arguments.describe(ids)
    core.raise("%s: expected ids of shape (batch, length), got %s", op, given)
  end
  layout.warn_of_edits(self)
  local context, x = context_of(op, ids, inputs), self.embed(ids)
  if self.config.scale_embedding then x = x * math.sqrt(self.config.width) end
  if self.positions then
    x, context.positions = add_learned_positions(self, x, context.positions, context.cache), nil
  end
  x = self.blocks(self.dropout(x), context)
  if context.cache then context.cache:advance(ids:size(2)) end
  return self.norm(x)
end

---The logits for the result of `features`: the head's output, or with a `softcap` that capped in float32.
---@param features taper.Tensor
---@return taper.Tensor
function Decoder:logits(features)
  local logits, cap = self.head(features), self.config.softcap
  return cap and tp.fuse(function() return (composite.widen(logits) / cap):tanh() * cap end) or logits
end

---The logits (batch, length, vocab) of the token after each of `ids`.
---@param ids taper.Tensor
---@param inputs? taper.models.Inputs|taper.nn.KVCache
---@param ... nil
---@return taper.Tensor logits
function Decoder:forward(ids, inputs, ...) return self:logits(self:features(ids, inputs, ...)) end

return arguments.strict(Decoder, "Decoder:")
