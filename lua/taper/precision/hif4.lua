-- HiFloat4, in the terms that tp.format offers to anyone. A block of 64 has an E6M2 scale; each run of 8 in it can
-- double that, and each run of 4 can double it again.
local core = require "taper.internal.core"

---`x` (..., size) as runs (..., count, size / count).
local function runs(x, count) return x:unflatten(-1, { count, x:size(-1) / count }) end

---`x` (..., size) with each run multiplied by its entry of `factors` (..., count).
local function times(x, factors) return (runs(x, factors:size(-1)) * factors:unsqueeze(-1)):flatten(-2, -1) end

local function bfloat16(x) return x:bfloat16():float() end

---1 / x for an x of 1 or 2. It has no sum of a product, so an optimiser's kernel may take it: see docs/compile.md.
local function inverse(x) return (3 - x) * 0.5 end

local function measure(blocks, scale)
  local peaks = runs(blocks:abs(), 16):amax(-1) * bfloat16(1 / scale)
  local eights = 1 + runs(peaks, 8):amax(-1):ge(4):float()
  return { scale = scale, eights = eights, fours = 1 + times(peaks, inverse(eights)):ge(2):float() }
end

local function normalize(blocks, parts)
  return times(blocks, times(inverse(parts.fours), inverse(parts.eights)) * bfloat16(1 / parts.scale))
end

local function restore(elements, parts) return times(elements, times(parts.fours, parts.eights) * parts.scale) end

---@param format fun(definition: table): taper.Format
---@return taper.FormatDefinition
return function(format)
  local e6m2, doubling = {}, format({ values = { 1, 2 } })
  for code = 0, 254 do
    e6m2[code + 1] = (1 + code % 4 / 4) * 2 ^ (math.floor(code / 4) - 48)
  end
  local storage = { scale = format({ name = "e6m2", values = e6m2 }), eights = doubling, fours = doubling }
  local e7m2 = format({ exponent = 7, mantissa = 2 })
  local rule = { normalize = normalize, restore = restore, storage = storage }
  function rule.measure(blocks, amax)
    if blocks:size(-1) ~= 64 then core.raise("hif4: its blocks have 64 elements, and no other size") end
    return measure(blocks, e7m2:nearest(bfloat16(amax * 0.142578125):clamp(2 ^ -48, 49152)))
  end
  return { exponent = 1, mantissa = 2, bias = 1, specials = "none", rounding = "away", block = 64, scale_rule = rule }
end
