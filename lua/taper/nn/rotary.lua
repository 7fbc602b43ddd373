-- Rotary position embeddings (Su et al., 2021). Feature i turns with feature i + size / 2, as in Llama's weights.
local Module = require "taper.nn.module"
local arguments = require "taper.internal.arguments"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local tp = require "taper.tensor"

local nn = {}

local OPTIONS = { base = 10000, scaling = arguments.OPTIONAL }

-- The ways in which published models stretch their frequencies to longer texts, with Hugging Face's field names.
local SCALINGS = {
  default = function(frequencies) return frequencies end,
  linear = function(frequencies, scaling) return frequencies / scaling.factor end,
  llama3 = function(frequencies, scaling)
    local turns = frequencies * (scaling.original_max_position_embeddings / (2 * math.pi))
    local kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    return (frequencies / scaling.factor):lerp(frequencies, kept:clamp(0, 1))
  end,
}

local FIELDS = {
  default = {},
  linear = { "factor" },
  llama3 = { "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings" },
}

local function scaling_of(scaling)
  if not scaling then return SCALINGS.default end
  local kind = arguments.typed("rotary", "the scaling", scaling, "table").rope_type or scaling.type or "default"
  local op, known = "rotary: the scaling", { rope_type = "", type = "", original_max_position_embeddings = 0 }
  for _, field in ipairs(arguments.choice("rotary", "scaling", kind, FIELDS)) do
    known[field] = arguments.positive_number(op, field, scaling[field])
  end
  arguments.options(("%s %q"):format(op, kind), scaling, known)
  return SCALINGS[kind]
end

---The cosines (..., 1, size / 2) and the sines (..., 2, size / 2), negated for the first half.
local function tables(x, positions, options)
  local size, like = x:size(-1), { dtype = x:dtype() == "float64" and "float64" or "float32", device = x:device() }
  local frequencies = tp.pow(options.base, tp.arange(0, size, 2, like) / size):reciprocal()
  frequencies = scaling_of(options.scaling)(frequencies, options.scaling)
  local angles = positions:to(like.dtype):unsqueeze(-1):unsqueeze(-1) * frequencies
  return angles:cos(), angles:sin() * tp.arange(-1, 2, 2, like):view({ 2, 1 })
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
