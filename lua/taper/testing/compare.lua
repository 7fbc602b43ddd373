-- Comparing tensors on the host, element by element, with a report of the worst one.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local handle = require "taper.tensor.handle"

local compare = {}

---For each floating dtype: significant bits, the exponent of its smallest step, and the default tolerances.
---@type table<string, {bits: integer, least: integer, rtol: number, atol: number}>
compare.FLOATS = {
  float64 = { bits = 53, least = -1074, rtol = 1e-7, atol = 1e-7 },
  float32 = { bits = 24, least = -149, rtol = 1.3e-6, atol = 1e-5 },
  float16 = { bits = 11, least = -24, rtol = 1e-3, atol = 1e-5 },
  bfloat16 = { bits = 8, least = -133, rtol = 1.6e-2, atol = 1e-5 },
  e4m3 = { bits = 4, least = -9, rtol = 0, atol = 0 },
  e5m2 = { bits = 3, least = -16, rtol = 0, atol = 0 },
}
local WHOLE = { bits = 0, least = 0, rtol = 0, atol = 0 }

---The elements in row-major order, as a C array of doubles that counts from 0.
---@param x taper.Tensor
---@return ffi.cdata*
function compare.numbers(x)
  local numbers = ffi.new("double[?]", x:numel())
  core.check(core.C.tp_to_numbers, handle.pointer("read", x), numbers)
  return numbers
end

---The distance from `value` to the next larger one in size that `dtype` holds.
---@param value number
---@param dtype taper.Dtype
---@return number
function compare.ulp(value, dtype)
  local format = compare.FLOATS[dtype]
  if not format then return 1 end
  return 2 ^ math.max(format.least, value == 0 and -math.huge or select(2, math.frexp(value)) - format.bits)
end

local function as_tensor(value)
  return handle.is_tensor(value) and value or create.tensor(value, { dtype = "float64", device = "cpu" })
end

local function place(shape, offset)
  local positions = {}
  for d = #shape, 1, -1 do
    positions[d], offset = offset % shape[d] + 1, math.floor(offset / shape[d])
  end
  return "{" .. table.concat(positions, ", ") .. "}"
end

---Judges each pair with `excess(got, wanted, offset)`, which is above 1 for a pair that is too far apart.
---@param actual taper.Tensor
---@param expected taper.Tensor
---@param rule string what was allowed, for the report
---@param excess fun(got: number, wanted: number, offset: integer): number
---@return string? difference
function compare.elements(actual, expected, rule, excess)
  if arguments.shape_text(actual) ~= arguments.shape_text(expected) then
    return ("the shape is %s, but %s was expected"):format(arguments.shape_text(actual), arguments.shape_text(expected))
  end
  local got, wanted, failures, worst, worst_at = compare.numbers(actual), compare.numbers(expected), 0, 1, 0
  for i = 0, actual:numel() - 1 do
    local ratio = excess(got[i], wanted[i], i)
    if ratio ~= ratio then ratio = math.huge end
    if ratio > 1 then failures = failures + 1 end
    if ratio > worst then
      worst, worst_at = ratio, i
    end
  end
  if failures == 0 then return nil end
  local a, b, digits = got[worst_at], wanted[worst_at], actual:element_size() == 8 and "%.17g" or "%.9g"
  local gap, dtype = math.abs(a - b), actual:dtype()
  return ("%d of %d elements differ (%s); "):format(failures, actual:numel(), rule)
    .. ("the worst, at %s, is "):format(place(actual:shape(), worst_at))
    .. (digits .. " where " .. digits .. " was expected: "):format(a, b)
    .. ("off by %.3g, or %.3g ULPs of %s"):format(gap, gap / compare.ulp(b, dtype), dtype)
end

---@class taper.Tolerance
---@field rtol? number allowed error as a share of the expected value
---@field atol? number allowed error on top of that
---@field ulps? number allowed error on top of those, in steps of the actual dtype at the expected value

local NUMBER = arguments.optional("number")
local TOLERANCE = { rtol = NUMBER, atol = NUMBER, ulps = NUMBER }

---@param actual taper.Tensor|number|table
---@param expected taper.Tensor|number|boolean|table
---@param tolerance? taper.Tolerance
---@return string? difference
function compare.close(actual, expected, tolerance)
  actual, expected = as_tensor(actual), as_tensor(expected)
  local dtype = actual:dtype()
  tolerance = arguments.options("close", tolerance, TOLERANCE)
  if not next(tolerance) then tolerance = compare.FLOATS[dtype] or WHOLE end
  local rtol, atol, ulps = tolerance.rtol or 0, tolerance.atol or 0, tolerance.ulps or 0
  if dtype == "int64" and expected:dtype() == dtype and rtol + atol + ulps == 0 then
    return compare.identical(actual, expected)
  end
  local rule = ("rtol %g, atol %g"):format(rtol, atol) .. (ulps > 0 and (", %g ULPs"):format(ulps) or "")
  return compare.elements(actual, expected, rule, function(got, wanted)
    if got == wanted or got ~= got and wanted ~= wanted then return 0 end
    return math.abs(got - wanted)
      / (atol + rtol * math.abs(wanted) + (ulps > 0 and ulps * compare.ulp(wanted, dtype) or 0))
  end)
end

---@param actual taper.Tensor
---@param expected taper.Tensor
---@return string? difference
function compare.identical(actual, expected)
  handle.peek("identical", actual)
  handle.peek("identical", expected)
  if actual:dtype() ~= expected:dtype() then
    return ("the dtype is %s, but %s was expected"):format(actual:dtype(), expected:dtype())
  end
  local difference = compare.elements(actual, expected, "the same bits were expected", function(got, wanted)
    if got == wanted and 1 / got == 1 / wanted or got ~= got and wanted ~= wanted then return 0 end
    return 2 + math.abs(got - wanted)
  end)
  if difference or actual:dtype() ~= "int64" or actual:tobytes() == expected:tobytes() then return difference end
  return "values above 2^53 differ in their low bits"
end

return compare
