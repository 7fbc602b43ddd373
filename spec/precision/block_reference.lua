-- Block formats in plain Lua, one float32 step at a time, sharing nothing with taper.precision. A format here is a
-- function from a block's values, and the tensor's amax, to what they become.
local ffi = require "ffi"
local reference = require "spec.precision.reference"

local blocks = {}

local single = ffi.new("float[1]")
local FLOAT32_MAX = (2 - 2 ^ -23) * 2 ^ 127

local function f32(x)
  single[0] = x
  return single[0]
end

local function signed(size, like) return (like < 0 or 1 / like < 0) and -size or size end

local function element(exponent, mantissa, largest)
  local grid = reference.float_grid(exponent, mantissa, largest)
  local function round(x) return signed(reference.round(grid, math.abs(x), "even", largest), x) end
  return { round = round, largest = largest, mantissa = mantissa, emax = select(2, math.frexp(largest)) - 1 }
end

blocks.E4M3, blocks.E2M3, blocks.E2M1 = element(4, 3, 448), element(2, 3, 7.5), element(2, 1, 6)
local E4M3, E2M1 = blocks.E4M3.round, blocks.E2M1.round

local function rint(x)
  local below = math.floor(x)
  return (x - below > 0.5 or x - below == 0.5 and below % 2 == 1) and below + 1 or below
end

local function to_bits(x, bits)
  local fraction, exponent = math.frexp(x)
  return math.ldexp(rint(fraction * 2 ^ bits), exponent - bits)
end

local function clamp(x, low, high) return math.max(low, math.min(high, x)) end

local function amax(values, first, last)
  local largest = 0
  for i = first or 1, last or #values do
    largest = math.max(largest, math.abs(values[i] or 0))
  end
  return largest
end

local function map(values, fn)
  local results = {}
  for i, x in ipairs(values) do
    results[i] = fn(x, i)
  end
  return results
end

function blocks.mx(format, rule)
  return function(block)
    local half, k = math.frexp(amax(block))
    local up = rule == "power_of_two" and 2 * half > format.largest / 2 ^ format.emax
      or rule == "even" and 2 * half >= 2 - 2 ^ -(format.mantissa + 1)
    local e = half == 0 and -127 or clamp(k - 1 - format.emax + (up and 1 or 0), -127, 127)
    return map(block, function(x) return f32(format.round(f32(x * 2 ^ -e)) * 2 ^ e) end)
  end
end

-- Sums in order along each row of 16, and then folds the rows in halves.
local function tile_sum(values)
  local sums = {}
  for i, x in ipairs(values) do
    sums[math.ceil(i / 16)] = f32((sums[math.ceil(i / 16)] or 0) + x)
  end
  for _, half in ipairs({ 8, 4, 2, 1 }) do
    for i = 1, half do
      sums[i] = f32((sums[i] or 0) + (sums[i + half] or 0))
    end
  end
  return sums[1]
end

function blocks.nvfp4(four_over_six)
  local top = four_over_six and 1536 or 2688
  return function(block, whole)
    local gain = whole == 0 and 1 or math.min(f32(top / whole), FLOAT32_MAX)
    local function with_scale(s)
      local factor = math.min(f32(1 / f32(s * f32(1 / gain))), FLOAT32_MAX)
      return map(block, function(x) return E2M1(f32(x * factor)) * s end)
    end
    local function error_of(y)
      return tile_sum(map(y, function(qs, i) return f32(f32(f32(f32(qs * whole) / top) - block[i]) ^ 2) end))
    end
    local y = with_scale(E4M3(f32(amax(block) * f32(gain * f32(1 / 6)))))
    if four_over_six then
      local t = f32(f32(amax(block) / 6) * gain)
      local six, four = with_scale(E4M3(t)), with_scale(E4M3(f32(t * 1.5)))
      y = error_of(four) < error_of(six) and four or six
    end
    return map(y, function(qs) return f32(qs * f32(whole / top)) end)
  end
end

function blocks.hif4(block)
  local s = to_bits(clamp(to_bits(f32(amax(block) * 0.142578125), 8), 2 ^ -48, 49152), 3)
  local t = map(block, function(x) return f32(math.abs(x) * to_bits(f32(1 / s), 8)) end)
  local function peak(i, run) return amax(t, i - (i - 1) % run, i - (i - 1) % run + run - 1) end
  return map(block, function(x, i)
    local u = peak(i, 8) >= 4 and 2 or 1
    local v = peak(i, 4) / u >= 2 and 2 or 1
    return signed(math.min(7, math.floor(4 * t[i] / (u * v) + 0.5)) / 4 * u * v * s, x)
  end)
end

function blocks.deepseek(power_of_two)
  return function(block)
    local s = f32(math.max(amax(block), f32(1e-4)) / 448)
    local half, k = math.frexp(s)
    if power_of_two and half > 0.5 then s = 2 ^ k end
    return map(block, function(x) return f32(E4M3(f32(x * f32(1 / s))) * s) end)
  end
end

function blocks.integer(bits, zero_point)
  local lowest, highest = -2 ^ (bits - 1), 2 ^ (bits - 1) - 1
  return function(block)
    local s, z = f32(amax(block) / (highest + 0.5)), 0
    if zero_point then
      local low = math.min(0, unpack(block))
      s = f32(f32(math.max(0, unpack(block)) - low) / (highest - lowest))
      z = s == 0 and 0 or rint(clamp(f32(lowest - f32(low / s)), lowest, highest))
    end
    if s == 0 then s = 2 ^ -23 end
    return map(block, function(x) return f32((rint(clamp(f32(f32(x / s) + z), lowest, highest)) - z) * s) + 0 end)
  end
end

local NF4 = map({
  -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0,
  0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
}, f32)

function blocks.nf4(block)
  local a = amax(block)
  return map(block, function(x)
    local code, v = 1, f32(x * f32(1 / math.max(a, f32(1e-38))))
    while code < 16 and f32(NF4[code] + NF4[code + 1]) / 2 < v do
      code = code + 1
    end
    return f32(NF4[code] * a)
  end)
end

---A matrix, as a list of rows, with `format` applied to each tile. Ragged tiles are padded with zeros.
function blocks.apply(format, matrix, rows, columns)
  local whole, result = amax(map(matrix, function(row) return amax(row) end)), map(matrix, function() return {} end)
  for top = 0, #matrix - 1, rows do
    for left = 0, #matrix[1] - 1, columns do
      local function place(i) return top + math.floor((i - 1) / columns) + 1, left + (i - 1) % columns + 1 end
      local block = {}
      for i = 1, rows * columns do
        local row, column = place(i)
        block[i] = matrix[row] and matrix[row][column] or 0
      end
      for i, y in ipairs(format(block, whole)) do
        local row, column = place(i)
        if matrix[row] and matrix[row][column] then result[row][column] = y end
      end
    end
  end
  return result
end

---Each run of `#signs` times the signs and the orthonormal Hadamard matrix, padded with zeros.
function blocks.hadamard(row, signs)
  local size, result = #signs, {}
  for j = 0, math.ceil(#row / size) * size - 1 do
    local sum = 0
    for i = 0, size - 1 do
      local sign, shared = signs[i + 1], bit.band(i, j % size)
      while shared > 0 do
        sign, shared = -sign, bit.band(shared, shared - 1)
      end
      sum = sum + sign * (row[j - j % size + i + 1] or 0)
    end
    result[j + 1] = sum / math.sqrt(size)
  end
  return result
end

return blocks
