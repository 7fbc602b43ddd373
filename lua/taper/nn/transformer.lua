-- The blocks of a transformer. They are plain compositions: a compiled step fuses them.
local Module = require "taper.nn.module"
local activation = require "taper.nn.activation"
local arguments = require "taper.internal.arguments"
local attention = require "taper.nn.attention"
local core = require "taper.internal.core"
local linear = require "taper.nn.linear"
local members = require "taper.nn.members"
local norm = require "taper.nn.norm"

local OPTIONAL, pass_on = arguments.OPTIONAL, arguments.pass_on

local nn = {}

local EPS = 1e-5

local NORMS = {
  layer = function(width, options) return norm.LayerNorm(width, pass_on(options, "eps", "bias")) end,
  rms = function(width, options) return norm.RMSNorm(width, pass_on(options, "eps")) end,
}

local ACTIVATIONS = {
  geglu = activation.geglu,
  gelu = activation.gelu,
  gelu_tanh = function(x) return x:gelu({ approximate = "tanh" }) end,
  relu = activation.relu,
  silu = activation.silu,
  squared_relu = function(x) return x:relu():square() end,
  swiglu = activation.swiglu,
}
local GATED = { geglu = true, swiglu = true }

---@class taper.nn.BlockOptions
---@field norm? "layer"|"rms"|fun(width: integer): taper.nn.Module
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
  local init = type(choice) == "table" and choice.init and debug.getinfo(arguments.original(choice.init), "u")
  local own = init and init.nparams == 1 and not init.isvararg and choice() or choice(width) -- such as nn.Tanh
  for _, target in pairs(members.is_module(own) and pass_on(options) or {}) do
    own:to(target)
  end
  return own
end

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
---@field activation? "gelu"|"gelu_tanh"|"relu"|"squared_relu"|"silu"|"swiglu"|"geglu"|function

---@param width integer
---@param hidden integer
---@param options? taper.nn.MLPOptions
function nn.LayerNormMLP:init(width, hidden, options)
  local op = "LayerNormMLP"
  options = options_of(op, options, { activation = OPTIONAL })
  local choice, part = options.activation or "gelu", pass_on(options, "bias", "std")
  self.activation = type(choice) == "string" and arguments.choice(op, "activation", choice, ACTIVATIONS) or choice
  self.norm = new_norm(op, width, options)
  self.up = linear.Linear(width, arguments.positive(op, "the hidden width", hidden) * (GATED[choice] and 2 or 1), part)
  self.down = linear.Linear(hidden, width, part)
end

---@param x taper.Tensor
---@return taper.Tensor
function nn.LayerNormMLP:forward(x) return self.down(self.activation(self.up(self.norm(x)))) end

---Self-attention and an MLP, each after a norm and added to the residual stream. It takes the options of
---MultiheadAttention and LayerNormMLP, and `hidden` (4 * width), `dropout` (of each branch) and `attention_dropout`.
---@class taper.nn.TransformerLayer: taper.nn.Module
---@overload fun(width: integer, heads: integer, options?: table): taper.nn.Module
nn.TransformerLayer = Module:extend("TransformerLayer")

---@param width integer
---@param heads integer
---@param options? table
function nn.TransformerLayer:init(width, heads, options)
  local op = "TransformerLayer"
  options = options_of(op, options, {
    hidden = 4 * arguments.positive(op, "the width", width),
    activation = OPTIONAL,
    causal = true,
    kv_heads = OPTIONAL,
    head_size = OPTIONAL,
    rotary = OPTIONAL,
    dropout = 0,
    attention_dropout = 0,
  })
  local attending = pass_on(options, "causal", "kv_heads", "head_size", "rotary", "bias", "std")
  attending.dropout = options.attention_dropout
  self.norm = new_norm(op, width, options)
  self.attention = attention.MultiheadAttention(width, heads, attending)
  self.mlp = nn.LayerNormMLP(width, options.hidden, pass_on(options, "activation", "norm", "eps", "bias", "std"))
  self.dropout = activation.Dropout(options.dropout)
end

---@param x taper.Tensor (batch, length, width)
---@param context? {mask?: taper.Tensor, cache?: taper.nn.KVCache}
---@return taper.Tensor
function nn.TransformerLayer:forward(x, context)
  x = x + self.dropout(self.attention(self.norm(x), context))
  return x + self.dropout(self.mlp(x))
end

return nn
