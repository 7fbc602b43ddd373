-- Number formats by search among their values, sharing nothing with the kernels.
local ffi = require "ffi"
local tp = require "taper"

local reference = {}

local EXPONENT_WIDTHS = { { "11", 4 }, { "10", 3 }, { "01", 2 }, { "001", 1 }, { "0001", 0 } }

---The magnitude of seven HiF8 bits, with the code of infinity read as 49152.
local function hif8_magnitude(code)
  local bits = ""
  for i = 6, 0, -1 do
    bits = bits .. math.floor(code / 2 ^ i) % 2
  end
  for _, entry in ipairs(EXPONENT_WIDTHS) do
    local prefix, width = entry[1], entry[2]
    if bits:sub(1, #prefix) == prefix then
      local field, mantissa = bits:sub(#prefix + 1, #prefix + width), bits:sub(#prefix + width + 1)
      local exponent = width == 0 and 0 or tonumber("1" .. field:sub(2), 2) * (field:sub(1, 1) == "1" and -1 or 1)
      return tonumber("1" .. mantissa, 2) * 2 ^ (exponent - #mantissa)
    end
  end
  return code == 0 and 0 or 2 ^ (code - 23)
end

function reference.hif8_value(code)
  if code == 0x80 then return 0 / 0 end
  return (code >= 0x80 and -1 or 1) * (code % 0x80 == 0x6F and math.huge or hif8_magnitude(code % 0x80))
end

---A grid is a rising list of magnitudes whose last entry stands for overflow.
reference.hif8 = {}
for code = 0, 127 do
  reference.hif8[code + 1] = hif8_magnitude(code)
end
table.sort(reference.hif8)

function reference.float_grid(exponent, mantissa, largest)
  local grid, step = { 0 }, 2 ^ (2 - 2 ^ (exponent - 1) - mantissa)
  while grid[#grid] <= largest do
    if grid[#grid] >= step * 2 ^ (mantissa + 1) then step = step * 2 end
    grid[#grid + 1] = grid[#grid] + step
  end
  return grid
end

local single = ffi.new("union { float real; uint32_t bits; }")

local RULES = {
  zero = function() return false end,
  away = function(fraction) return fraction >= 0.5 end,
  even = function(fraction, _, position) return fraction > 0.5 or fraction == 0.5 and position % 2 == 0 end,
  hybrid = function(fraction, size, _, source)
    if size < 2 ^ -23 then return false end
    if size >= 0.125 and size < 16 then return fraction >= 0.5 end
    single.real = size
    if source == "float32" then return math.floor(fraction * 2 ^ 14) >= single.bits % 2 ^ 14 end
    local last = math.floor(single.bits / (source == "float16" and 2 ^ 13 or 2 ^ 16)) % 2
    return math.floor(fraction * 4) >= 2 * last + 1
  end,
}

---`x` on the grid; a magnitude that overflows becomes `beyond`.
function reference.round(grid, x, rounding, beyond, source)
  if x ~= x then return x end
  local size, low, high = math.abs(x), 1, #grid + 1
  while high - low > 1 do
    local middle = math.floor((low + high) / 2)
    if grid[middle] <= size then
      low = middle
    else
      high = middle
    end
  end
  if low < #grid and RULES[rounding]((size - grid[low]) / (grid[low + 1] - grid[low]), size, low, source) then
    low = low + 1
  end
  return (x < 0 and -1 or 1) * (low == #grid and beyond or grid[low])
end

local function from_words(ctype, dtype, words)
  local array = ffi.new(ctype .. "[?]", #words, words)
  return tp.frombytes(ffi.string(array, ffi.sizeof(array)), dtype)
end

---Every value of a 16-bit dtype. For float32: each pattern of the top 14 bits, with low bits at and beside the ties.
function reference.inputs(dtype)
  local words = {}
  for i = 0, 65535 do
    local low = ({ 0, 1, 2 ^ 18 - 1, i * 40503 % 2 ^ 18 })[i % 4 + 1]
    words[i + 1] = dtype == "float32" and math.floor(i / 4) * 2 ^ 18 + low or i
  end
  return from_words(dtype == "float32" and "uint32_t" or "uint16_t", dtype, words)
end

---Fails at the first element of `y` that is not `expected(element of x)`.
function reference.check(x, y, expected)
  local outputs = y:totable()
  for i, input in ipairs(x:totable()) do
    local wanted, got = expected(input), outputs[i]
    if wanted ~= got and (wanted == wanted or got == got) then
      error(("%a gave %a, not %a"):format(input, got, wanted), 2)
    end
  end
end

---Reads and resets the sticky overflow status, as amp.unscale_ does.
function reference.overflowed()
  local found = tp.zeros({ 1 })
  tp.amp.unscale_({ tp.zeros({ 1 }) }, found, tp.ones({ 1 }), { mode = "saturating" })
  return found:item() == 1
end

return reference
