-- Scale rules: how a block's scale follows from its elements. Each step here is one float32 operation of a published
-- definition, in its order, so a rearrangement that looks harmless changes bits.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local ops = require("taper.tensor.pointwise").ops
local scales = require "taper.precision.scales"

local where = ops.where

local rules = {}

---What a block keeps beside its elements, by name. Each is float32 (..., count), and `scale` is always among them.
---@alias taper.ScaleParts table<string, taper.Tensor>

---A scale rule of your own. Its functions are ordinary ops on float32 blocks (..., size).
---@class taper.RuleDefinition
---@field measure fun(blocks: taper.Tensor, amax: taper.Tensor, ...): taper.ScaleParts amax is (..., 1)
---@field normalize? fun(blocks: taper.Tensor, parts: taper.ScaleParts, ...): taper.Tensor, taper.Tensor? blocks / scale
---@field restore? fun(elements: taper.Tensor, parts: taper.ScaleParts): taper.Tensor elements * scale
---@field storage? table<string, taper.Format> the format that holds each part exactly; float32 if it has none

---"exact": amax becomes the target. "power_of_two": the smallest power of two that clips nothing. "mx": amax gets the
---target's exponent, as in OCP Microscaling, and may be clipped. "even": the same once amax is rounded to the format's
---precision. "deepseek": max(amax, 1e-4) / target. "absmax": amax / target.
---@alias taper.ScaleRule "exact"|"power_of_two"|"mx"|"even"|"deepseek"|"absmax"|taper.RuleDefinition

---@class taper.Rule: taper.RuleDefinition
---@field inverted? boolean `scale` holds what the block is multiplied by, not its elements
---@field whole? boolean it needs blocks of their full size
---@field halves? boolean its target is half a step beyond the highest value

local FLOAT32_MAX = (2 - 2 ^ -23) * 2 ^ 127

local function binade(number) return 2 ^ (select(2, math.frexp(number)) - 1) end

local function restore(elements, parts) return elements * parts.scale end

---Multiplies by the reciprocal, which is worked out once a block.
local function by_reciprocal(least)
  return function(blocks, parts) return blocks, 1 / (least and parts.scale:clamp_min(least) or parts.scale) end
end

-- ---- Powers of two ----

---The powers of two from 2^-127 to 2^127 as one byte each, with 255 for NaN. It stands in for a format.
rules.E8M0 = {
  name = "e8m0",
  bits = 8,
  precision = 1,
  to_codes = function(_, scale) return where(scale:isnan(), 255, ops.float_code(scale, 0, 127, 0)) end,
  from_codes = function(_, codes)
    return where(codes:eq(255), 0 / 0, ops.float_value(codes, 0, 127, 0):clamp_min(2 ^ -127))
  end,
}

---2^(k - emax) for amax = f 2^k, and twice that where `steps_up(amax, 2^k)`.
local function power_of_two(steps_up)
  local function measure(_, amax, cast)
    local below, unit = ops.binade(amax), 1 / binade(cast.target)
    local scale = below * (steps_up and where(steps_up(amax, below, cast), 2 * unit, unit) or unit)
    return { scale = scale:clamp(2 ^ -127, 2 ^ 127) }
  end
  local function normalize(blocks, parts) return blocks, ops.inverse_power(parts.scale) end
  return { measure = measure, normalize = normalize, restore = restore, storage = { scale = rules.E8M0 } }
end

local function would_clip(amax, below, cast) return amax:gt(below * (cast.target / binade(cast.target))) end
local function rounds_up(amax, below, cast) return amax:ge(below * (2 - 2 ^ -cast.format.precision)) end

-- ---- Named rules ----

---The scale as the cast's scale format holds it: to nearest, or up to a power of two.
local function stored(scale, cast)
  if cast.scale_format ~= rules.E8M0 then return cast.scale_format and cast.scale_format:nearest(scale) or scale end
  local below = ops.binade(scale)
  return where(scale:gt(below), 2 * below, below):clamp(2 ^ -127, 2 ^ 127)
end

local function quotient(least_amax, least_scale)
  local function measure(_, amax, cast)
    return { scale = stored((least_amax and amax:clamp_min(least_amax) or amax) / cast.target, cast) }
  end
  return { measure = measure, normalize = by_reciprocal(least_scale), restore = restore }
end

local NAMED = {
  mx = power_of_two(),
  power_of_two = power_of_two(would_clip),
  even = power_of_two(rounds_up),
  deepseek = quotient(1e-4, 1e-38),
  absmax = quotient(nil, 1e-38),
  exact = {
    measure = function(_, amax, cast) return { scale = scales.from_amax(amax, cast.target, "exact") } end,
    normalize = function(blocks, parts) return blocks, parts.scale end,
    restore = function(elements, parts) return elements / parts.scale end,
    inverted = true,
  },
}

-- ---- Integers, as in compressed-tensors ----

local INTEGER = {
  measure = function(blocks, amax, cast)
    local lowest, highest = unpack(cast.format.range)
    local function usable(scale) return where(scale:eq(0), math.max(2 ^ -23, cast.least_scale), scale) end
    if not cast.zero_point then return { scale = usable(stored(amax / cast.target, cast)) } end
    local low = blocks:amin(-1, { keepdim = true }):clamp_max(0)
    local scale = stored((blocks:amax(-1, { keepdim = true }):clamp_min(0) - low) / (highest - lowest), cast)
    local zero = (lowest - low / scale):clamp(lowest, highest):round()
    return { scale = usable(scale), zero = where(zero:isnan(), 0, zero) + 0 }
  end,
  normalize = function(blocks, parts)
    local scaled = blocks / parts.scale
    return parts.zero and scaled + parts.zero or scaled
  end,
  restore = function(elements, parts) return (parts.zero and elements - parts.zero or elements) * parts.scale end,
}

-- ---- Scales in a narrow format, perhaps under a tensor scale, as in TransformerEngine's NVFP4 ----

---What the tensor's amax is scaled to. Four over six leaves room for its larger scale.
---@param cast taper.Cast
---@return number
function rules.tensor_target(cast)
  local largest = cast.scale_format.largest
  return cast.target * (cast.four_over_six and binade(largest / 1.5) or largest)
end

local function gain_of(parts, cast)
  if not parts.amax then return 1 end
  return where(parts.amax:eq(0), 1, (rules.tensor_target(cast) / parts.amax):clamp_max(FLOAT32_MAX))
end

local function by_both_scales(blocks, parts, cast)
  local scale = parts.amax and parts.scale * (1 / gain_of(parts, cast)) or parts.scale
  return blocks, (1 / scale):clamp_max(FLOAT32_MAX)
end

---Along each row in order; then the later half of the rows is added to the earlier, until one is left.
local function ordered_sum(x, tiling)
  x = x:unflatten(-1, { tiling.rows, tiling.columns })
  local sum = x:select(-1, 1)
  for column = 2, tiling.columns do
    sum = sum + x:select(-1, column)
  end
  while sum:size(-1) > 1 do
    local half = math.ceil(sum:size(-1) / 2)
    sum = sum:narrow(-1, 1, half) + sum:narrow(-1, half + 1, sum:size(-1) - half):pad({ 0, sum:size(-1) % 2 })
  end
  return sum
end

local function squared_error(blocks, parts, cast, tiling)
  local x, factor = by_both_scales(blocks, parts, cast)
  local y = cast.format:nearest(x * factor) * parts.scale
  if parts.amax then y = y * parts.amax / rules.tensor_target(cast) end
  return ordered_sum((y - blocks):square(), tiling)
end

local TWO_LEVEL = {
  measure = function(blocks, amax, cast, context)
    local parts = { amax = context.amax }
    local gain = gain_of(parts, cast)
    if not cast.four_over_six then
      parts.scale = stored(amax * (gain * (1 / cast.target)), cast)
      return parts
    end
    local wanted = amax / cast.target * gain
    local six, four = stored(wanted, cast), stored(wanted * 1.5, cast)
    local function error_with(scale)
      return squared_error(blocks, { amax = parts.amax, scale = scale }, cast, context.tiling)
    end
    parts.scale = where(error_with(four):lt(error_with(six)), four, six)
    return parts
  end,
  normalize = by_both_scales,
  restore = restore,
}

-- ---- Choosing ----

local DEFINITION = {
  measure = arguments.optional("function"),
  normalize = function(blocks, parts) return blocks / parts.scale end,
  restore = restore,
  storage = {},
}

---@param op string
---@param rule any
---@return taper.ScaleRule
function rules.check(op, rule)
  if type(rule) ~= "table" then
    arguments.choice(op, "scale_rule", rule, NAMED)
  elseif not arguments.options(op .. ": scale_rule", rule, DEFINITION).measure then
    core.raise("%s: a scale_rule of your own needs a measure function", op)
  end
  return rule
end

---The rule for a cast with blocks, given what its options name.
---@param op string
---@param cast taper.Cast
---@param named? taper.ScaleRule
---@return taper.Rule
function rules.choose(op, cast, named)
  local function refuse(what, why) core.raise("%s: %s %s", op, what, why) end
  local rule = named and NAMED[rules.check(op, named)] --[[@as table]]
  if type(named) == "table" then rule = arguments.merged(arguments.options(op, named, DEFINITION), { whole = true }) end
  if not named then
    local two_level = cast.scale_format and cast.scale_format ~= rules.E8M0
    rule = cast.format.definition.integer and not cast.tensor_scale and INTEGER
      or two_level and TWO_LEVEL
      or NAMED.power_of_two
  end
  local rounds_scales = rule == INTEGER or rule == TWO_LEVEL or rule == NAMED.deepseek or rule == NAMED.absmax
  if cast.scale_format and not rounds_scales and cast.scale_format ~= (rule.storage or {}).scale then
    refuse("a scale_format", 'goes with no scale_rule, "deepseek" or "absmax"')
  end
  for _, key in ipairs({ "tensor_scale", "four_over_six" }) do
    if cast[key] and rule ~= TWO_LEVEL then refuse(key, "needs a scale_format with a mantissa, and no scale_rule") end
  end
  if cast.zero_point and rule ~= INTEGER then refuse("zero_point", "needs an integer format, and no other rule") end
  if cast.four_over_six and cast.block[2] > 64 then refuse("four_over_six", "takes blocks of up to 64 columns") end
  if not rounds_scales then return rule end
  local storage = { scale = cast.scale_format, zero = cast.zero_point and cast.format or nil }
  return arguments.merged(rule, { storage = storage, whole = cast.four_over_six, halves = rule == INTEGER })
end

return rules
