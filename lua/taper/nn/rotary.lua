-- Rotary position embeddings (Su et al., 2021). Feature i turns with feature i + size / 2, as in Llama's weights.
local Module = require "taper.nn.module"
local arguments = require "taper.internal.arguments"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local tp = require "taper.tensor"

local nn = {}

local OPTIONS = { base = 10000, scaling = arguments.OPTIONAL }

---YaRN (Peng et al., 2023) keeps the features that turn more than beta_fast times in the original context, stretches
---those that turn less than beta_slow times, and blends the ones between.
local function yarn(frequencies, scaling, base)
  local half = frequencies:numel()
  local function feature(turns)
    return half * math.log(scaling.original_max_position_embeddings / (2 * math.pi * turns), base)
  end
  local low, high = feature(scaling.beta_fast or 32), feature(scaling.beta_slow or 1)
  if scaling.truncate ~= false then
    low, high = math.floor(low), math.ceil(high)
  end
  low, high = math.max(low, 0), math.min(high, 2 * half - 1)
  local features = tp.arange(0, half, { dtype = frequencies:dtype(), device = frequencies:device() })
  local stretched = ((features - low) / (high == low and 0.001 or high - low)):clamp(0, 1)
  local function gain(weight) return 1 + 0.1 * weight * math.log(math.max(scaling.factor, 1)) end
  local amplitude = scaling.mscale and scaling.mscale_all_dim and gain(scaling.mscale) / gain(scaling.mscale_all_dim)
  return frequencies:lerp(frequencies / scaling.factor, stretched), scaling.attention_factor or amplitude or gain(1)
end

local function llama3(frequencies, scaling)
  local turns = frequencies * (scaling.original_max_position_embeddings / (2 * math.pi))
  local kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
  return (frequencies / scaling.factor):lerp(frequencies, kept:clamp(0, 1))
end

-- The ways in which published models stretch their frequencies to longer texts, with Hugging Face's field names. Each
-- function gives the frequencies, and may give a factor for the turned features.
local SCALINGS = {
  default = { function(frequencies) return frequencies end, needs = {} },
  linear = { function(frequencies, scaling) return frequencies / scaling.factor end, needs = { "factor" } },
  llama3 = { llama3, needs = { "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings" } },
  yarn = {
    yarn,
    needs = { "factor", "original_max_position_embeddings" },
    takes = { beta_fast = 32, beta_slow = 1, attention_factor = 1, mscale = 1, mscale_all_dim = 1, truncate = true },
  },
}

---@return fun(frequencies: taper.Tensor, scaling: table, base: number): taper.Tensor, number?
local function scaling_of(scaling)
  if not scaling then return SCALINGS.default[1] end
  local name = arguments.typed("rotary", "the scaling", scaling, "table").rope_type or scaling.type or "default"
  local op, kind = "rotary: the scaling", arguments.choice("rotary", "scaling", name, SCALINGS)
  local known = arguments.merged({ rope_type = "", type = "", original_max_position_embeddings = 0 }, kind.takes)
  for _, field in ipairs(kind.needs) do
    known[field] = arguments.positive_number(op, field, scaling[field])
  end
  for field, value in pairs(arguments.options(("%s %q"):format(op, name), scaling, known)) do
    if kind.takes and type(kind.takes[field]) == "number" then arguments.positive_number(op, field, value) end
  end
  return kind[1]
end

---The cosines (..., 1, size / 2) and the sines (..., 2, size / 2), negated for the first half.
local function tables(x, positions, options)
  local size, like = x:size(-1), { dtype = x:dtype() == "float64" and "float64" or "float32", device = x:device() }
  local unscaled = tp.pow(options.base, tp.arange(0, size, 2, like) / size):reciprocal()
  local frequencies, amplitude = scaling_of(options.scaling)(unscaled, options.scaling, options.base)
  local angles = positions:to(like.dtype):unsqueeze(-1):unsqueeze(-1) * frequencies
  local cos, sin = angles:cos(), angles:sin() * tp.arange(-1, 2, 2, like):view({ 2, 1 })
  if amplitude then return cos * amplitude, sin * amplitude end
  return cos, sin
end

local function turn(x, cos, sin, combine)
  local shape = x:shape()
  shape[#shape], shape[#shape + 1] = 2, shape[#shape] / 2
  local halves = composite.widen(x:reshape(shape))
  return combine(halves * cos, halves:flip(-2) * sin):to(x:dtype()):reshape(x:shape())
end

local rotate = tp.custom_op({
  forward = function(saved, x, positions, options)
    saved.cos, saved.sin = tp.fuse(tables, x, positions, options)
    return tp.fuse(turn, x, saved.cos, saved.sin, tp.add)
  end,
  backward = function(saved, grad) return tp.fuse(turn, grad, saved.cos:detach(), saved.sin:detach(), tp.sub) end,
})

---Turns the features of `x` (..., length, size) by their positions: 0, 1, ... along the length, or `positions`, which
---broadcast over all but the last dimension.
---@param x taper.Tensor
---@param positions? taper.Tensor
---@param options? {base?: number, scaling?: table}
---@return taper.Tensor
function nn.rotary(x, positions, options)
  handle.peek("rotary", x)
  if x:dim() < 2 or x:size(-1) % 2 ~= 0 then
    core.raise("rotary: expected (..., length, size) with an even size, got %s", arguments.shape_text(x))
  end
  positions = positions or tp.arange(0, x:size(-2), { device = x:device() })
  handle.peek("rotary", positions)
  return rotate(x, positions, arguments.options("rotary", options, OPTIONS))
end

---nn.rotary with fixed options.
---@class taper.nn.RotaryEmbedding: taper.nn.Module
---@overload fun(options?: table): taper.nn.Module
nn.RotaryEmbedding = Module:extend("RotaryEmbedding")

---The fields that each kind of scaling needs and takes, for readers of config.json.
---@nodoc
nn.RotaryEmbedding.SCALINGS = SCALINGS

---@param options? {base?: number, scaling?: table}
function nn.RotaryEmbedding:init(options)
  options = arguments.options("RotaryEmbedding", options, OPTIONS)
  scaling_of(options.scaling)
  self.base, self.scaling = options.base, options.scaling
end

---@param x taper.Tensor
---@param positions? taper.Tensor
---@return taper.Tensor
function nn.RotaryEmbedding:forward(x, positions)
  return nn.rotary(x, positions, { base = self.base, scaling = self.scaling })
end

function nn.RotaryEmbedding:extra_repr() return ("base = %g"):format(self.base) end

return nn
