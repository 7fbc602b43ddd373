-- Number formats: the built-in ones, and those defined by field widths or by a table of values.
local ffi = require "ffi"
local Grid = require "taper.precision.grid"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local ops = require("taper.tensor.pointwise").ops
local scales = require "taper.precision.scales"

local C, raise, make, pointer, OPTIONAL = core.C, core.raise, handle.make, handle.pointer, arguments.OPTIONAL

local formats = {}

---@alias taper.Rounding "even"|"away"|"zero"|"stochastic"|"hybrid"

---@class taper.CastOptions
---@field rounding? taper.Rounding to nearest by default: "away" for HiF8 and "even" for the rest
---@field saturate? boolean clamp to the largest value; a non-finite input then sets the sticky overflow status
---@field nan_to_zero? boolean
---@field report_clipping? boolean a finite input that is clamped sets the status too; for unscaled gradients

---@nodoc
formats.CAST_OPTIONS = { rounding = OPTIONAL, saturate = OPTIONAL, nan_to_zero = OPTIONAL, report_clipping = OPTIONAL }

---A number format, made by tp.format.
---@class taper.Format
---@field name string
---@field bits integer
---@field largest number its largest magnitude
---@field smallest number its smallest magnitude above zero
---@field block? integer[] the rows and columns that share a scale, unless a cast says otherwise
---@field scale_rule? taper.ScaleRule
---@field stored? integer the C dtype that holds its codes
---@field carrier taper.Dtype the narrowest of bfloat16 and float32 that holds all its values
---@field private layout? ffi.cdata* for the core; a table of values has none
---@field private grid? taper.Grid
local Format = {}
Format.__index = Format

function Format:__tostring()
  return ("format %s: %d bits, magnitudes from %.6g to %.6g"):format(self.name, self.bits, self.smallest, self.largest)
end

-- ---- Casting ----

local ROUNDINGS = { [0] = "even", "away", "zero", "stochastic", "hybrid" }

---Checks the options of a cast to this format, and gives them as the core takes them.
---@nodoc
---@param op string
---@param options taper.CastOptions
---@return ffi.cdata*
function Format:cast_options(op, options)
  local is_hif8, cast, known = self.stored == C.TP_HIF8, ffi.new("tp_cast_options", -1), {}
  for code = is_hif8 and C.TP_ROUND_AWAY or 0, is_hif8 and C.TP_ROUND_HYBRID or C.TP_ROUND_STOCHASTIC do
    known[#known + 1] = ROUNDINGS[code]
    if known[#known] == (options.rounding or known[1]) then cast.rounding = code end
  end
  if cast.rounding < 0 then
    raise(
      "%s: %s has no rounding %s (known: %s)",
      op,
      self.name,
      arguments.describe(options.rounding),
      table.concat(known, ", ")
    )
  end
  for _, key in ipairs({ "saturate", "nan_to_zero", "report_clipping" }) do
    if options[key] ~= nil and type(options[key]) ~= "boolean" then
      raise("%s: option %s must be a boolean, not %s", op, key, arguments.describe(options[key]))
    end
    cast[key] = options[key] or false
  end
  return cast
end

local function operands(x, scale) return pointer("quantize", x), scale and handle.operand("quantize", scale) or nil end

---`x` times `scale`, rounded to the format, as float32 with no gradient.
---@nodoc
---@param x taper.Tensor
---@param scale? taper.Operand
---@param cast ffi.cdata* from cast_options
---@return taper.Tensor
function Format:round(x, scale, cast)
  if self.layout then
    local source, factor = operands(x, scale)
    return make(C.tp_round_to, source, factor, self.layout, cast)
  end
  local limit = cast.report_clipping and self.largest * (1 + 2 ^ -23) or math.huge
  local y = self.grid:round(ops.watch_overflow(ops.as_float32(x) * (scale or 1), limit), ROUNDINGS[cast.rounding])
  return cast.nan_to_zero and ops.where(y:isnan(), 0, y) or y
end

---The same as codes of one byte, for a format of at most 8 bits.
---@nodoc
---@param x taper.Tensor
---@param scale? taper.Operand
---@param cast ffi.cdata*
---@return taper.Tensor
function Format:encode(x, scale, cast)
  if not self.stored then return self.grid:encode(self:round(x, scale, cast)) end
  local source, factor = operands(x, scale)
  return make(C.tp_encode_as, source, factor, self.stored, cast)
end

---@nodoc
---@param codes taper.Tensor from encode
---@return taper.Tensor float32
function Format:decode(codes) return self.stored and codes:to("float32") or self.grid:decode(codes) end

---Whether encode can serve.
---@nodoc
---@return boolean
function Format:has_codes() return self.stored ~= nil or self.grid ~= nil and #self.grid.values < 256 end

-- ---- Defining ----

local function within(what, value, low, high)
  if arguments.integer("format", what, value) < low or value > high then
    raise("format: %s must be from %d to %d, not %d", what, low, high, value)
  end
  return value
end

local function mirrored(values)
  local both = {}
  for _, value in ipairs(values) do
    both[#both + 1] = value
    if value ~= 0 then both[#both + 1] = -value end
  end
  return both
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
  local largest, values = value_of(last), {}
  if last < 1 then raise("format: these widths leave no finite value but zero") end
  if largest >= 2 ^ 128 then raise("format: the largest value, %g, is beyond float32's range", largest) end
  for code = 0, last < 128 and last or -1 do
    values[code + 1] = value_of(code)
  end
  values = mirrored(values)
  table.sort(values)
  return {
    name = ("e%dm%d"):format(exponent, mantissa),
    bits = 1 + exponent + mantissa,
    largest = largest,
    smallest = value_of(1),
    carrier = mantissa <= 7 and "bfloat16" or "float32",
    layout = ffi.new("tp_number_format", -1, mantissa, 2 ^ (1 - bias), largest, OVERFLOW[specials] or largest),
    grid = #values > 0 and Grid.new(values) or nil,
  }
end

local function from_values(definition)
  local values, single = {}, ffi.new("float[1]")
  if type(definition.values) ~= "table" then raise("format: values must be a list of numbers") end
  for i, value in ipairs(definition.values) do
    single[0] = type(value) == "number" and value or 0 / 0
    values[i] = single[0]
    if values[i] - values[i] ~= 0 then
      raise("format: value %d is %s, not a finite number", i, arguments.describe(value))
    end
  end
  if definition.symmetric then values = mirrored(values) end
  table.sort(values)
  within("the number of values", #values, 2, 65536)
  local smallest, carrier = math.huge, "bfloat16"
  for i, value in ipairs(values) do
    if value == values[i - 1] then raise("format: the value %g is there twice", value) end
    if value ~= 0 then smallest = math.min(smallest, math.abs(value)) end
    if math.frexp(value) * 256 % 1 ~= 0 then carrier = "float32" end
  end
  return {
    name = ("table%d"):format(#values),
    bits = select(2, math.frexp(#values - 1)),
    largest = math.max(-values[1], values[#values]),
    smallest = smallest,
    carrier = carrier,
    grid = Grid.new(values),
  }
end

---@class taper.FormatDefinition
---@field exponent? integer its width, 1 to 8
---@field mantissa? integer its stored width, 0 to 22
---@field bias? integer 2^(exponent - 1) - 1 by default
---@field specials? "ieee"|"nan"|"none" the top exponent is inf and NaN (default), the last code is NaN, or neither
---@field values? number[] all the format's values, in place of the widths
---@field symmetric? boolean the negatives of `values` belong to it too
---@field block? integer|integer[] this many neighbours along the last dimension, or {rows, columns}, share a scale
---@field scale_rule? taper.ScaleRule
---@field name? string

local DEFINITION = {
  exponent = OPTIONAL,
  mantissa = OPTIONAL,
  bias = OPTIONAL,
  specials = OPTIONAL,
  values = OPTIONAL,
  symmetric = false,
  block = OPTIONAL,
  scale_rule = OPTIONAL,
  name = "",
}

local BUILT_IN = {
  e4m3 = { exponent = 4, mantissa = 3, specials = "nan" },
  e5m2 = { exponent = 5, mantissa = 2 },
  bfloat16 = { exponent = 8, mantissa = 7 },
  float16 = { exponent = 5, mantissa = 10 },
  mxfp8 = { exponent = 4, mantissa = 3, specials = "nan", block = 32, scale_rule = "mx" },
  mxfp4 = { exponent = 2, mantissa = 1, specials = "none", block = 32, scale_rule = "mx" },
}

local named = {}

---A format from the widths of its fields or from its values; or by name: "hif8", "e4m3", "e5m2", "bfloat16", "float16",
---"mxfp8" or "mxfp4".
---@param definition taper.FormatDefinition|string
---@return taper.Format
function formats.format(definition)
  if type(definition) ~= "table" or getmetatable(definition) then return formats.get("format", definition) end
  definition = arguments.options("format", definition, DEFINITION)
  if definition.values and (definition.exponent or definition.mantissa or definition.bias or definition.specials) then
    raise("format: give either exponent and mantissa widths or values, not both")
  end
  local format = (definition.values and from_values or from_widths)(definition)
  format.name = definition.name ~= "" and definition.name or format.name
  format.block = definition.block and scales.check_block("format", definition.block)
  format.scale_rule = definition.scale_rule and scales.check_rule("format", definition.scale_rule)
  return setmetatable(format, Format)
end

for name, definition in pairs(BUILT_IN) do
  definition.name = name
  named[name] = formats.format(definition)
end
named.hif8 =
  setmetatable({ name = "hif8", bits = 8, largest = 2 ^ 15, smallest = 2 ^ -22, carrier = "bfloat16" }, Format)
for name, stored in pairs({ hif8 = C.TP_HIF8, e4m3 = C.TP_E4M3, e5m2 = C.TP_E5M2 }) do
  named[name].stored, named[name].layout = stored, C.tp_number_format_of(stored)
end
named.bf16, named.fp16 = named.bfloat16, named.float16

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

return formats
