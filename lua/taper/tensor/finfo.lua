-- The limits of the floating dtypes.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"

-- Stored mantissa bits, and the least and greatest exponents of normal numbers. e4m3 has no infinity, and gives its
-- last code to NaN.
local FLOATS = {
  float64 = { 52, -1022, 1023 },
  float32 = { 23, -126, 127 },
  bfloat16 = { 7, -126, 127 },
  float16 = { 10, -14, 15 },
  e5m2 = { 2, -14, 15 },
  e4m3 = { 3, -6, 8, max = 448 },
}

---@class taper.FloatInfo
---@field bits integer
---@field eps number the step from 1 to the next value
---@field max number the largest finite value
---@field min number its negative
---@field smallest_normal number
---@field tiny number the same
---@field resolution number the least power of ten that is not below `eps`

---The range and precision of a floating dtype; float32 by default.
---@param dtype? taper.Dtype
---@return taper.FloatInfo
local function finfo(dtype)
  local code = arguments.dtype("finfo", dtype or "float32")
  local float = FLOATS[arguments.dtype_names[code]] or core.raise("finfo: %s is not a floating dtype", dtype)
  local eps, tiny = 2 ^ -float[1], 2 ^ float[2]
  local max = float.max or (2 - eps) * 2 ^ float[3]
  return { bits = 8 * core.C.tp_dtype_size(code), eps = eps, max = max, min = -max, smallest_normal = tiny, tiny = tiny,
    resolution = 1 / 10 ^ math.floor(-math.log10(eps)) }
end

return finfo
