-- The Format class: the values of a number format, rounding to them, and their codes.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local ops = require("taper.tensor.pointwise").ops

local C, raise, make, pointer, optional = core.C, core.raise, handle.make, handle.pointer, arguments.optional

---To nearest: "even" and "away" say where ties go, and "lower" takes the lower value at a table's float32 midpoints.
---@alias taper.Rounding "even"|"away"|"lower"|"zero"|"stochastic"|"hybrid"

---@class taper.CastOptions
---@field rounding? taper.Rounding to nearest by default: "away" for HiF8 and "even" for the rest
---@field saturate? boolean clamp to the largest value; a non-finite input then sets the sticky overflow status
---@field nan_to_zero? boolean
---@field report_clipping? boolean a finite input that is clamped sets the status too; for unscaled gradients

---A number format, made by tp.format.
---@class taper.Format
---@field name string
---@field bits? integer of one element; a format that is a function has none
---@field largest? number its largest magnitude
---@field smallest? number its smallest magnitude above zero
---@field block? integer[] the rows and columns that share a scale, unless a cast says otherwise
---@field scale_rule? taper.ScaleRule
---@field stored? integer the C dtype that holds its codes
---@field carrier? taper.Dtype the narrowest of bfloat16 and float32 that holds all its values
---@field range? number[] its lowest and its highest value
---@field precision? integer the most significant bits that a value has
---@field definition taper.FormatDefinition what it was made from
---@field layout? ffi.cdata* for the core; a table of values has none
---@field grid? taper.Grid a table's values
local Format = {}
Format.__index = Format

---@nodoc
Format.OPTIONS = {
  rounding = optional("string"),
  saturate = optional("boolean"),
  nan_to_zero = optional("boolean"),
  report_clipping = optional("boolean"),
}

function Format:__tostring()
  if not self.bits then return ("format %s: a function of blocks"):format(self.name) end
  return ("format %s: %d bits, magnitudes from %.6g to %.6g"):format(self.name, self.bits, self.smallest, self.largest)
end

-- ---- Rounding ----

-- A table's "lower" never reaches the core, so it borrows the number of a rounding that tables lack.
local ROUNDINGS = {
  even = C.TP_ROUND_EVEN,
  away = C.TP_ROUND_AWAY,
  zero = C.TP_ROUND_ZERO,
  stochastic = C.TP_ROUND_STOCHASTIC,
  hybrid = C.TP_ROUND_HYBRID,
  lower = C.TP_ROUND_HYBRID,
}
local GRID_ROUNDINGS = { [0] = "even", "away", "zero", "stochastic", "lower" }

local function roundings_of(format)
  if format.stored == C.TP_HIF8 then return { "away", "zero", "stochastic", "hybrid" } end
  return { "even", "away", "zero", "stochastic", format.grid and "lower" }
end

---Checks the options of a cast to this format, and gives them as the core takes them.
---@nodoc
---@param op string
---@param options taper.CastOptions
---@return ffi.cdata*
function Format:cast_options(op, options)
  local known = roundings_of(self)
  local rounding = options.rounding or self.definition.rounding or known[1]
  for _, name in ipairs(known) do
    if name == rounding then
      local saturate, nan_to_zero, report = options.saturate, options.nan_to_zero, options.report_clipping
      return ffi.new("tp_cast_options", ROUNDINGS[name], saturate or false, nan_to_zero or false, report or false)
    end
  end
  raise("%s: %s has no rounding %s (known: %s)", op, self.name, arguments.describe(rounding), table.concat(known, ", "))
end

local function operands(x, scale) return pointer("quantize", x), scale and handle.operand("quantize", scale) or nil end

---Integers round as the subnormals of a float do, but have one zero and one value fewer above it.
local function as_integer(format, y) return format.definition.integer and y:clamp_max(format.range[2]) + 0 or y end

---`x` times `scale`, rounded to the format, as float32 with no gradient.
---@nodoc
---@param x taper.Tensor
---@param scale? taper.Operand
---@param cast ffi.cdata* from cast_options
---@return taper.Tensor
function Format:round(x, scale, cast)
  if self.layout then
    local source, factor = operands(x, scale)
    return as_integer(self, make(C.tp_round_to, source, factor, self.layout, cast))
  end
  local limit = cast.report_clipping and self.largest * (1 + 2 ^ -23) or math.huge
  local y = self.grid:round(ops.watch_overflow(ops.as_float32(x) * (scale or 1), limit), GRID_ROUNDINGS[cast.rounding])
  return cast.nan_to_zero and ops.where(y:isnan(), 0, y) or y
end

local function dither(x, rounding)
  if rounding ~= C.TP_ROUND_STOCHASTIC then return rounding == C.TP_ROUND_AWAY and 0.5 or 0 end
  local rank, shape = arguments.sizes("quantize", x:shape())
  return make(C.tp_random_dither, rank, shape, arguments.device("quantize", x:device()))
end

local function is_narrow(format)
  local layout = format.layout
  return layout and format.stored ~= C.TP_HIF8 and layout.mantissa > 0 and layout.mantissa < 22
    and format.largest < 2 ^ 100
end

---The same in a few instructions, for a caller that has itself looked for infinities and NaNs.
---@nodoc
---@param x taper.Tensor
---@param scale? taper.Operand
---@param cast ffi.cdata*
---@return taper.Tensor
function Format:round_checked(x, scale, cast)
  local layout = self.layout
  if not (layout and is_narrow(self) and cast.saturate) or cast.report_clipping then
    return self:round(x, scale, cast)
  end
  x = ops.saturate(scale and ops.as_float32(x) * scale or ops.as_float32(x), self.largest)
  if cast.rounding == C.TP_ROUND_EVEN then
    return as_integer(self, ops.narrow_nearest(x, layout.mantissa, layout.normal))
  end
  return as_integer(self, ops.narrow_dithered(x, layout.mantissa, layout.normal, dither(x, cast.rounding)))
end

---The float32 `x` rounded stochastically by these numbers, which are uniform in [0, 1). It saturates, and sets no
---status.
---@nodoc
---@param x taper.Tensor
---@param uniform taper.Tensor
---@return taper.Tensor
function Format:round_dithered(x, uniform)
  local layout = self.layout
  if not layout then return self.grid:round(x, "stochastic", uniform) end
  x = ops.saturate(x, self.largest)
  if self.stored == C.TP_HIF8 then return ops.hif8_dithered(x, uniform) end
  local round = is_narrow(self) and ops.narrow_dithered or ops.float_dithered
  return as_integer(self, round(x, layout.mantissa, layout.normal, uniform))
end

---The nearest value of the format to each element, as float32: it saturates, applies no scale and has no gradient.
---@param x taper.Tensor
---@return taper.Tensor
function Format:nearest(x)
  handle.peek("nearest", x)
  if not self.bits then raise("nearest: %s is a function, with no values of its own", self.name) end
  return self:round_checked(x, nil, self:cast_options("nearest", { saturate = true }))
end

---Format:round as a tensor of the format's own dtype, which it must have.
---@nodoc
---@param x taper.Tensor
---@param scale? taper.Operand
---@param cast ffi.cdata*
---@return taper.Tensor
function Format:encode(x, scale, cast)
  local source, factor = operands(x, scale)
  return make(C.tp_encode_as, source, factor, self.stored, cast)
end

---Format:encode for such a caller as Format:round_checked has.
---@nodoc
---@param x taper.Tensor
---@param scale? taper.Operand
---@param cast ffi.cdata*
---@return taper.Tensor
function Format:encode_checked(x, scale, cast)
  local plain = cast.rounding == C.TP_ROUND_EVEN and cast.saturate and not cast.report_clipping
  if not plain then return self:encode(x, scale, cast) end
  local dtype = arguments.dtype_names[self.stored]
  return ops["saturate_" .. dtype](scale and ops.as_float32(x) * scale or ops.as_float32(x)):view(dtype)
end

-- ---- Codes: sign, exponent and mantissa for a float, and the position from the lowest value for the rest ----

local function float_fields(format)
  return format.layout.mantissa, 2 - select(2, math.frexp(format.layout.normal)), 2 ^ (format.bits - 1)
end

---Whether a code is the first bits of a float32, infinities included, as in bfloat16.
local function is_cut_float32(format)
  return format.layout.normal == 2 ^ -126 and format.layout.overflow == math.huge and format.largest >= 2 ^ 127
end

---The code of each of the format's values in `y`.
---@nodoc
---@param y taper.Tensor
---@param finite? boolean there is no infinity or NaN among them
---@return taper.Tensor int32
function Format:to_codes(y, finite)
  if self.grid then return self.grid:encode(y) end
  if self.definition.integer then return (y - self.range[1]):to("int32") end
  if self.stored then return self:encode(y, nil, self:cast_options("pack", {})):view("uint8"):to("int32") end
  local mantissa, bias, sign = float_fields(self)
  local codes = ops.float_code(y, mantissa, bias, sign)
  if finite then return codes end
  if not is_cut_float32(self) then
    codes = ops.where(y:isinf(), ops.float_code(y:sign() * self.largest, mantissa, bias, sign) + 1, codes)
  end
  return ops.where(y:isnan(), sign - 1, codes)
end

---The inverse of Format:to_codes.
---@nodoc
---@param codes taper.Tensor int32
---@param finite? boolean
---@return taper.Tensor float32
function Format:from_codes(codes, finite)
  if self.grid then return self.grid:decode(codes) end
  if self.definition.integer then return codes:float() + self.range[1] end
  if self.stored then
    local nominal = self.stored == C.TP_HIF8 and C.TP_FLOAT32 or self.stored
    return make(C.tp_reinterpret, pointer("pack", codes:to("uint8")), self.stored, nominal):float()
  end
  local mantissa, bias, sign = float_fields(self)
  local y, overflow = ops.float_value(codes, mantissa, bias, sign), self.layout.overflow
  if finite or overflow == self.largest or is_cut_float32(self) then return y end
  local infinite = codes:bitwise_and(2 ^ mantissa - 1):eq(0):logical_and(overflow == math.huge)
  return ops.where(y:abs():le(self.largest), y, ops.where(infinite, y * math.huge, 0 / 0))
end

return arguments.strict(Format, "Format:")
