-- The settings of a decoder: what they are, their defaults and their checks.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"

local OPTIONAL = arguments.OPTIONAL
local NUMBER, BOOLEAN = arguments.optional("number"), arguments.optional("boolean")

---@alias taper.models.PerLayer boolean[]|fun(layer: integer): boolean

---@class taper.models.Config
---@field vocab integer
---@field context integer
---@field layers integer
---@field width integer
---@field heads integer
---@field hidden? integer|fun(width: integer): integer of the MLP (4 * width; for Llama 8/3 of it, rounded up to 64)
---@field kv_heads? integer fewer than the heads for grouped-query attention
---@field head_size? integer (width / heads)
---@field activation? string|function as for nn.LayerNormMLP
---@field norm? "layer"|"rms"|"offset_rms"|"plain_rms"
---@field norm_place? "before"|"after"|"both" where each branch has a norm ("before")
---@field qk_norm? "head"|"all" norms of queries and keys, over each head or over all
---@field eps? number of the norms (1e-5)
---@field bias? boolean of the blocks' linears and of layer norms
---@field attention_bias? boolean if attention's linears differ from that
---@field out_bias? boolean if its last one differs again
---@field tied? boolean the head shares the embedding's weight (true)
---@field rope_base? number positions are rotary with this base; without it they are learned
---@field rope_scaling? table as for nn.rotary
---@field window? integer a token sees only those less than this far behind it
---@field windowed? taper.models.PerLayer the layers that have the window (all)
---@field window_rope_base? number those layers' own rotary base, which is not scaled
---@field attention_scale? number of the scores (1 / sqrt(head_size))
---@field scale_embedding? boolean by sqrt(width) (false)
---@field softcap? number the logits become softcap * tanh(logits / softcap)
---@field experts? integer a mixture of this many takes the MLP's place
---@field active? integer experts for each token
---@field expert_hidden? integer (hidden)
---@field normalize_experts? boolean the chosen experts' scores sum to 1 (true)
---@field sparse? taper.models.PerLayer the layers that have experts (all)
---@field std? number of the first weights (0.02)
---@field dropout? number (0)
---@field attention_dropout? number (0)
---@field recompute? boolean see tp.recompute (false)

local DEFAULTS = {
  vocab = OPTIONAL, context = OPTIONAL, layers = OPTIONAL, width = OPTIONAL, heads = OPTIONAL, hidden = OPTIONAL,
  kv_heads = NUMBER, head_size = NUMBER, activation = OPTIONAL, norm = "layer", norm_place = "before",
  qk_norm = arguments.optional("string"), eps = 1e-5, bias = true, attention_bias = BOOLEAN, out_bias = BOOLEAN,
  tied = true, rope_base = NUMBER, rope_scaling = arguments.optional("table"), window = NUMBER, windowed = OPTIONAL,
  window_rope_base = NUMBER, attention_scale = NUMBER, scale_embedding = false, softcap = NUMBER, experts = NUMBER,
  active = NUMBER, expert_hidden = NUMBER, normalize_experts = BOOLEAN, sparse = OPTIONAL, std = 0.02, dropout = 0,
  attention_dropout = 0, recompute = false,
}

local COUNTS = { "hidden", "kv_heads", "head_size", "window", "experts", "active", "expert_hidden" }
local POSITIVE = { "rope_base", "window_rope_base", "attention_scale", "softcap" }

---Settings that mean nothing without another.
local NEEDS = {
  rope_scaling = "rope_base", window_rope_base = "rope_base", windowed = "window", active = "experts",
  expert_hidden = "experts", normalize_experts = "experts", sparse = "experts",
}

local function per_layer(op, key, choice, layers)
  if choice ~= nil and type(choice) ~= "function" and arguments.list(op, key, choice) ~= layers then
    core.raise("%s: %s needs an entry for each of the %d layers, not %d", op, key, layers, #choice)
  end
  local list = {}
  for layer = 1, layers do
    local on = choice == nil or type(choice) == "table" and choice[layer]
    if type(choice) == "function" then on = choice(layer) end
    list[layer] = arguments.typed(op, "each entry of " .. key, on, "boolean")
  end
  return list
end

---Checks settings, and fills in those that are left out. Equal models get equal configs.
---@param op string
---@param given table<string, any>
---@return table<string, any>
return function(op, given)
  local config = arguments.layer_options(op, given, arguments.merged(DEFAULTS))
  for _, key in ipairs({ "vocab", "context", "layers", "width", "heads" }) do
    arguments.positive(op, key, config[key])
  end
  if type(config.hidden) == "function" then config.hidden = config.hidden(config.width) end
  for _, key in ipairs(COUNTS) do
    if config[key] then arguments.positive(op, key, config[key]) end
  end
  for _, key in ipairs(POSITIVE) do
    if config[key] then arguments.positive_number(op, key, config[key]) end
  end
  for _, key in ipairs(arguments.sorted_keys(NEEDS)) do
    if config[key] ~= nil and not config[NEEDS[key]] then core.raise("%s: %s needs %s", op, key, NEEDS[key]) end
  end
  config.hidden, config.kv_heads = config.hidden or 4 * config.width, config.kv_heads or config.heads
  config.windowed = config.window and per_layer(op, "windowed", config.windowed, config.layers)
  if config.experts then
    config.expert_hidden = config.expert_hidden or config.hidden
    config.normalize_experts = config.normalize_experts ~= false
    config.sparse = per_layer(op, "sparse", config.sparse, config.layers)
  end
  return config
end
