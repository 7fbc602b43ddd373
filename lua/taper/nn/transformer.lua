-- The blocks of a transformer. They are plain compositions: a compiled step fuses them.
local Module = require "taper.nn.module"
local activation = require "taper.nn.activation"
local arguments = require "taper.internal.arguments"
local attention = require "taper.nn.attention"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local experts = require "taper.nn.experts"
local init = require "taper.nn.initializers"
local linear = require "taper.nn.linear"
local members = require "taper.nn.members"
local mlp_activation = require "taper.nn.mlp_activation"
local norm = require "taper.nn.norm"

local OPTIONAL, pass_on = arguments.OPTIONAL, arguments.pass_on

local nn = {}

local EPS = 1e-5

---nn.RMSNorm that multiplies by one plus its weight, as in Gemma. The weight starts at zero.
---@class taper.nn.OffsetRMSNorm: taper.nn.Module
---@overload fun(width: integer, options?: {eps?: number}): taper.nn.Module
nn.OffsetRMSNorm = Module:extend("OffsetRMSNorm")

---@param width integer
---@param options? {eps?: number}
function nn.OffsetRMSNorm:init(width, options)
  options = arguments.layer_options("OffsetRMSNorm", options, { eps = EPS })
  self.eps = options.eps
  self.weight = init.zeros_(init.parameter({ arguments.positive("OffsetRMSNorm", "the width", width) }, options))
end

---@param x taper.Tensor (..., width)
---@return taper.Tensor
function nn.OffsetRMSNorm:forward(x) return norm.rms_norm(x, composite.widen(self.weight) + 1, { eps = self.eps }) end

local NORMS = {
  layer = function(width, options) return norm.LayerNorm(width, pass_on(options, "eps", "bias")) end,
  none = function() return activation.Identity() end,
  offset_rms = function(width, options) return nn.OffsetRMSNorm(width, pass_on(options, "eps")) end,
  plain_rms = function(width, options)
    return norm.RMSNorm(width, { eps = options.eps, elementwise_affine = false })
  end,
  rms = function(width, options) return norm.RMSNorm(width, pass_on(options, "eps")) end,
}

---@class taper.nn.BlockOptions
---@field norm? "layer"|"rms"|"offset_rms"|"plain_rms"|"none"|fun(width: integer): taper.nn.Module plain has no weight
---@field eps? number
---@field bias? boolean
---@field std? number

local function options_of(op, given, defaults)
  defaults.norm, defaults.eps, defaults.bias, defaults.std = OPTIONAL, EPS, true, OPTIONAL
  return arguments.layer_options(op, given, defaults)
end

local function new_norm(op, width, options)
  local choice = options.norm or "layer"
  if type(choice) == "string" then return arguments.choice(op, "norm", choice, NORMS)(width, options) end
  if options.eps ~= EPS then core.raise("%s: eps is for the built-in norms; yours gets only the width", op) end
  local info = type(choice) == "table" and choice.init and debug.getinfo(arguments.original(choice.init), "u")
  local own = info and info.nparams == 1 and not info.isvararg and choice() or choice(width) -- such as nn.Tanh
  for _, target in pairs(members.is_module(own) and pass_on(options) or {}) do
    own:to(target)
  end
  return own
end

---The norm that a block's `norm` option names.
---@param width integer
---@param options taper.nn.BlockOptions
---@return taper.nn.Module
function nn.block_norm(width, options) return new_norm("norm", width, options_of("norm", options, {})) end

---A norm, then a linear map.
---@class taper.nn.LayerNormLinear: taper.nn.Module
---@overload fun(in_features: integer, out_features: integer, options?: table): taper.nn.Module
nn.LayerNormLinear = Module:extend("LayerNormLinear")

---@param in_features integer
---@param out_features integer
---@param options? taper.nn.BlockOptions
function nn.LayerNormLinear:init(in_features, out_features, options)
  options = options_of("LayerNormLinear", options, {})
  self.norm = new_norm("LayerNormLinear", in_features, options)
  self.linear = linear.Linear(in_features, out_features, pass_on(options, "bias", "std"))
end

---@param x taper.Tensor
---@return taper.Tensor
function nn.LayerNormLinear:forward(x) return self.linear(self.norm(x)) end

---A norm, a linear map `up` to the hidden width, an activation, and a linear map `down`. For a gated activation, `up`
---makes the gate and then the values.
---@class taper.nn.LayerNormMLP: taper.nn.Module
---@overload fun(width: integer, hidden: integer, options?: table): taper.nn.Module
nn.LayerNormMLP = Module:extend("LayerNormMLP")

---@class taper.nn.MLPOptions: taper.nn.BlockOptions
---@field activation? "gelu"|"gelu_tanh"|"relu"|"squared_relu"|"silu"|"swiglu"|"geglu"|"geglu_tanh"|function

---@param width integer
---@param hidden integer
---@param options? taper.nn.MLPOptions
function nn.LayerNormMLP:init(width, hidden, options)
  local op = "LayerNormMLP"
  options = options_of(op, options, { activation = OPTIONAL })
  local part, chosen, gated = pass_on(options, "bias", "std"), mlp_activation(op, options.activation or "gelu")
  self.activation = chosen
  self.norm = new_norm(op, width, options)
  arguments.positive(op, "the hidden width", hidden)
  local parts = gated and { { "gate", hidden }, { "up", hidden } } or nil
  self.up = linear.Linear(width, parts and 2 * hidden or hidden, arguments.merged(part, { parts = parts }))
  self.down = linear.Linear(hidden, width, part)
end

---@param x taper.Tensor
---@return taper.Tensor
function nn.LayerNormMLP:forward(x) return self.down(self.activation(self.up(self.norm(x)))) end

---@class taper.nn.TransformerOptions: taper.nn.MLPOptions
---@field hidden? integer of the MLP, or of each expert (4 * width)
---@field experts? table options of nn.Experts, which then takes the MLP's place
---@field norm_place? "before"|"after"|"both" where each branch has a norm ("before")
---@field qk_norm? "head"|"all" norms of the same kind for queries and keys, over each head or over all
---@field attention_bias? boolean if attention's products differ from the rest
---@field out_bias? boolean if its last one differs again
---@field dropout? number of each branch
---@field attention_dropout? number

---Self-attention and an MLP, each with a norm and added to the residual stream. It also takes MultiheadAttention's
---`causal` (true), `kv_heads`, `head_size`, `rotary`, `window`, `scale`, `softcap`, `sinks` and `attend`.
---@class taper.nn.TransformerLayer: taper.nn.Module
---@overload fun(width: integer, heads: integer, options?: taper.nn.TransformerOptions): taper.nn.Module
nn.TransformerLayer = Module:extend("TransformerLayer")

local NORM_PLACES = { before = { before = true }, after = { after = true }, both = { before = true, after = true } }

local function new_attention(op, width, heads, options)
  local own = pass_on(options, "causal", "kv_heads", "head_size", "rotary", "window", "scale", "softcap", "sinks",
    "attend", "bias", "std")
  own = arguments.merged(own, { bias = options.attention_bias, out_bias = options.out_bias })
  own.dropout = options.attention_dropout
  if options.qk_norm then
    own.qk_norm, own.qk_norm_span = function(size) return new_norm(op, size, options) end, options.qk_norm
  end
  return attention.MultiheadAttention(width, heads, own)
end

---@param width integer
---@param heads integer
---@param options? taper.nn.TransformerOptions
function nn.TransformerLayer:init(width, heads, options)
  local op = "TransformerLayer"
  options = options_of(op, options, {
    hidden = 4 * arguments.positive(op, "the width", width), activation = OPTIONAL,
    causal = true, kv_heads = OPTIONAL, head_size = OPTIONAL, rotary = OPTIONAL, window = OPTIONAL, scale = OPTIONAL,
    softcap = OPTIONAL, sinks = OPTIONAL, attend = OPTIONAL,
    norm_place = "before", qk_norm = arguments.optional("string"), attention_bias = OPTIONAL, out_bias = OPTIONAL,
    experts = arguments.optional("table"), dropout = 0, attention_dropout = 0,
  })
  local places = arguments.choice(op, "norm_place", options.norm_place, NORM_PLACES)
  local before = places.before and options or arguments.merged(options, { norm = "none" })
  self.norm = new_norm(op, width, before)
  self.attention = new_attention(op, width, heads, options)
  if options.experts then
    self.experts_norm = new_norm(op, width, before)
    local own = arguments.merged(pass_on(options, "activation", "std"), options.experts)
    self.experts = experts.Experts(width, options.hidden, own)
  else
    self.mlp = nn.LayerNormMLP(width, options.hidden, pass_on(before, "activation", "norm", "eps", "bias", "std"))
  end
  if places.after then
    self.attention_out_norm, self.mlp_out_norm = new_norm(op, width, options), new_norm(op, width, options)
  end
  self.dropout = activation.Dropout(options.dropout)
end

---@param x taper.Tensor (batch, length, width)
---@param context? taper.nn.AttentionContext
---@return taper.Tensor
function nn.TransformerLayer:forward(x, context)
  if type(context) == "table" and context.return_lse then
    core.raise("TransformerLayer: it has one result, so takes no return_lse; call its `attention` for that")
  end
  local function add(branch, out_norm) return x + self.dropout(out_norm and out_norm(branch) or branch) end
  x = add(self.attention(self.norm(x), context), self.attention_out_norm)
  return add(self.experts and self.experts(self.experts_norm(x)) or self.mlp(x), self.mlp_out_norm)
end

return nn
