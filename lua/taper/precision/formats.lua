-- tp.format: formats from their definitions, and the built-in ones.
local ffi = require "ffi"
local Format = require "taper.precision.format"
local Grid = require "taper.precision.grid"
local arguments = require "taper.internal.arguments"
local blocks = require "taper.precision.blocks"
local core = require "taper.internal.core"
local rules = require "taper.precision.rules"

local C, raise, OPTIONAL, optional = core.C, core.raise, arguments.OPTIONAL, arguments.optional

local formats = {}

-- ---- Kinds of element ----

local function within(what, value, low, high)
  if arguments.integer("format", what, value) < low or value > high then
    raise("format: %s must be from %d to %d, not %d", what, low, high, value)
  end
  return value
end

local OVERFLOW = { ieee = math.huge, nan = 0 / 0, none = false }

local function from_widths(definition)
  local exponent = within("exponent", definition.exponent, 1, 8)
  local mantissa = within("mantissa", definition.mantissa, 0, 22)
  local specials, step_count = definition.specials or "ieee", 2 ^ mantissa
  if OVERFLOW[specials] == nil then
    raise('format: specials must be "ieee", "nan" or "none", not %s', arguments.describe(specials))
  end
  local bias = within("bias", definition.bias or 2 ^ (exponent - 1) - 1, -100, 127)
  local function value_of(code)
    local field, fraction = math.floor(code / step_count), code % step_count / step_count
    return field == 0 and fraction * 2 ^ (1 - bias) or (1 + fraction) * 2 ^ (field - bias)
  end
  local last = 2 ^ exponent * step_count - 1 - (specials == "ieee" and step_count or specials == "nan" and 1 or 0)
  local largest = value_of(last)
  if last < 1 then raise("format: these widths leave no finite value but zero") end
  if largest >= 2 ^ 128 then raise("format: the largest value, %g, is beyond float32's range", largest) end
  return {
    name = ("e%dm%d"):format(exponent, mantissa),
    bits = 1 + exponent + mantissa,
    range = { -largest, largest },
    smallest = value_of(1),
    precision = mantissa + 1,
    layout = ffi.new("tp_number_format", -1, mantissa, 2 ^ (1 - bias), largest, OVERFLOW[specials] or largest),
  }
end

local function from_integer(definition)
  local bits = within("an integer's width", definition.integer, 2, 16)
  local half = 2 ^ (bits - 1)
  return {
    name = ("int%d"):format(bits),
    bits = bits,
    range = { -half, half - 1 },
    smallest = 1,
    precision = bits, -- one more than its values need, for their difference from a zero point
    layout = ffi.new("tp_number_format", -1, bits - 1, half, half, half),
  }
end

local function significant_bits(value)
  local bits, fraction = 1, math.frexp(value) * 2
  while fraction % 1 ~= 0 do
    bits, fraction = bits + 1, fraction * 2
  end
  return bits
end

local function from_values(definition)
  local values, single = {}, ffi.new("float[1]")
  for i = 1, arguments.list("format", "values", definition.values) do
    local value = definition.values[i]
    single[0] = type(value) == "number" and value or 0 / 0
    if single[0] - single[0] ~= 0 then
      raise("format: value %d is %s, not a finite number", i, arguments.describe(value))
    end
    values[#values + 1] = single[0]
    values[#values + 1] = definition.symmetric and single[0] ~= 0 and -single[0] or nil
  end
  table.sort(values)
  within("the number of values", #values, 2, 65536)
  local smallest, precision = math.huge, 1
  for i, value in ipairs(values) do
    if value == values[i - 1] then raise("format: the value %g is there twice", value) end
    if value ~= 0 then smallest = math.min(smallest, math.abs(value)) end
    precision = math.max(precision, significant_bits(value))
  end
  return {
    name = ("table%d"):format(#values),
    bits = select(2, math.frexp(#values - 1)),
    range = { values[1], values[#values] },
    smallest = smallest,
    precision = precision,
    grid = Grid.new(values),
  }
end

local function from_function(definition)
  if not definition.block then raise("format: a quantize function needs a block") end
  for _, key in ipairs({ "rounding", "scale_rule", "scale_format", "tensor_scale", "zero_point", "four_over_six" }) do
    if definition[key] then raise("format: a quantize function rounds and scales by itself, so has no %s", key) end
  end
  return { name = "function" }
end

local KINDS = {
  { "exponent and mantissa widths", from_widths, "exponent", "mantissa", "bias", "specials" },
  { "values", from_values, "values", "symmetric" },
  { "an integer's width", from_integer, "integer" },
  { "a quantize function", from_function, "quantize" },
}

local function kind_of(definition)
  local found
  for _, kind in ipairs(KINDS) do
    for i = 3, #kind do
      if definition[kind[i]] and found and found ~= kind then
        raise("format: give either %s or %s, not both", found[1], kind[1])
      end
      found = definition[kind[i]] and kind or found
    end
  end
  return (found or KINDS[1])[2]
end

-- ---- Defining ----

---@class taper.ScalingOptions
---@field block? integer|integer[]|"row"|"tensor"|false what shares a scale: a run of this length, or {rows, columns}
---@field scale_rule? taper.ScaleRule "exact" for one scale and "power_of_two" for blocks, unless the format has its own
---@field scale_format? taper.Format|string what the blocks' scales are rounded to
---@field tensor_scale? boolean a float32 scale for the whole tensor brings the blocks' scales into that format's range
---@field four_over_six? boolean each block also tries a scale 1.5 times as large, and keeps the one with less error
---@field zero_point? boolean an integer format covers each block from its minimum to its maximum

---@nodoc
formats.SCALING_OPTIONS = {
  block = OPTIONAL,
  scale_rule = OPTIONAL,
  scale_format = OPTIONAL,
  tensor_scale = optional("boolean"),
  four_over_six = optional("boolean"),
  zero_point = optional("boolean"),
}

---@class taper.FormatDefinition: taper.ScalingOptions
---@field exponent? integer its width, 1 to 8
---@field mantissa? integer its stored width, 0 to 22
---@field bias? integer 2^(exponent - 1) - 1 by default
---@field specials? "ieee"|"nan"|"none" the top exponent is inf and NaN (default), the last code is NaN, or neither
---@field integer? integer the width of a signed integer, 2 to 16, in place of those widths
---@field values? number[] all the format's values, in place of the widths
---@field symmetric? boolean the negatives of `values` belong to it too
---@field quantize? fun(blocks: taper.Tensor): taper.Tensor in place of all that: rounds float32 blocks (..., size)
---@field rounding? taper.Rounding its default
---@field name? string

local DEFINITION = arguments.merged(formats.SCALING_OPTIONS, {
  exponent = OPTIONAL,
  mantissa = OPTIONAL,
  bias = OPTIONAL,
  specials = OPTIONAL,
  integer = OPTIONAL,
  values = OPTIONAL,
  symmetric = optional("boolean"),
  quantize = optional("function"),
  rounding = optional("string"),
  name = optional("string"),
})

---A format from the widths of its fields, from its values or from a function; or by name: "hif8", "e4m3", "e5m2",
---"bfloat16", "float16", "mxfp8", "mxfp6", "mxfp4", "nvfp4", "hif4", "int8", "int4" or "nf4".
---@param definition taper.FormatDefinition|string
---@return taper.Format
function formats.format(definition)
  if type(definition) ~= "table" or getmetatable(definition) then return formats.get("format", definition) end
  definition = arguments.options("format", definition, DEFINITION)
  local format = setmetatable(kind_of(definition)(definition), Format)
  format.name, format.definition = definition.name ~= "" and definition.name or format.name, definition
  format.block = definition.block and blocks.check("format", definition.block) or nil
  format.scale_rule = definition.scale_rule and rules.check("format", definition.scale_rule)
  if definition.quantize then return format end
  format.largest = math.max(-format.range[1], format.range[2])
  format.carrier = format.precision <= 8 and "bfloat16" or "float32"
  format:cast_options("format", {})
  if definition.scale_format then formats.scale_format("format", definition.scale_format) end
  return format
end

-- ---- Built in ----

local function with(element, scaling) return arguments.merged(element, scaling) end

local E4M3 = { exponent = 4, mantissa = 3, specials = "nan" }
local E2M3 = { exponent = 2, mantissa = 3, specials = "none" }
local E2M1 = { exponent = 2, mantissa = 1, specials = "none" }
local MX = { block = 32, scale_rule = "mx" }
-- The quantiles of a normal distribution, from "QLoRA" (Dettmers et al., arXiv 2305.14314).
local NF4 = {
  -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0,
  0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
}

local BUILT_IN = {
  e4m3 = E4M3,
  e5m2 = { exponent = 5, mantissa = 2 },
  bfloat16 = { exponent = 8, mantissa = 7 },
  float16 = { exponent = 5, mantissa = 10 },
  mxfp8 = with(E4M3, MX),
  mxfp6 = with(E2M3, MX),
  mxfp4 = with(E2M1, MX),
  nvfp4 = with(E2M1, { block = 16, scale_format = "e4m3", tensor_scale = true }),
  int8 = { integer = 8, block = "tensor" },
  int4 = { integer = 4, block = "tensor" },
  nf4 = { values = NF4, rounding = "lower", block = 64, scale_rule = "absmax" },
}

local named = {}

---@nodoc
---@param value any
---@return boolean
function formats.is_format(value) return getmetatable(value) == Format end

---@nodoc
---@param op string
---@param value any a format or the name of one
---@return taper.Format
function formats.get(op, value)
  if formats.is_format(value) then return value end
  if not named[value] then
    raise(
      "%s: unknown format %s (known: %s; or define one with tp.format)",
      op,
      arguments.describe(value),
      table.concat(arguments.sorted_keys(named), ", ")
    )
  end
  return named[value]
end

---The name by which formats.get finds this format, if it is built in.
---@nodoc
---@param format taper.Format
---@return string?
function formats.built_in_name(format) return named[format.name] == format and format.name or nil end

---What scales can be rounded to: a format with no scales of its own, or "e8m0", the powers of two.
---@nodoc
---@param op string
---@param value any
---@return taper.Format|"e8m0"
function formats.scale_format(op, value)
  if value == "e8m0" or value == "ue8m0" then return "e8m0" end
  local format = formats.get(op, value)
  if format.block then raise("%s: %s has scales of its own, so it cannot be a scale format", op, format.name) end
  return format
end

local function define(name, definition) named[name] = formats.format(with(definition, { name = name })) end

define("e4m3", E4M3) -- ahead of the formats whose scales it holds
for name, definition in pairs(BUILT_IN) do
  if not named[name] then define(name, definition) end
end
define("hif4", require("taper.precision.hif4")(formats.format))
named.hif8 = setmetatable({
  name = "hif8",
  bits = 8,
  largest = 2 ^ 15,
  smallest = 2 ^ -22,
  range = { -2 ^ 15, 2 ^ 15 },
  precision = 4,
  carrier = "bfloat16",
  definition = {},
}, Format)
for name, stored in pairs({ hif8 = C.TP_HIF8, e4m3 = C.TP_E4M3, e5m2 = C.TP_E5M2 }) do
  named[name].stored, named[name].layout = stored, C.tp_number_format_of(stored)
end
named.bf16, named.fp16 = named.bfloat16, named.float16

return formats
