-- Holding a user's number format to what any format must do.
local arguments = require "taper.internal.arguments"
local blocks = require "taper.precision.blocks"
local compare = require "taper.testing.compare"
local compile = require("taper.compile").compile
local compiled = require "taper.testing.compiled"
local core = require "taper.internal.core"
local formats = require "taper.precision.formats"
local pack = require("taper.precision.pack").pack
local quantize = require "taper.precision.quantize"
local tp = require "taper.tensor"

local OP = "format_is_sound"

-- By Hoeffding's inequality, the mean of unbiased draws is this many steps off with a chance below 1e-9.
local DRAWS = 4096
local MOST_STEPS = math.sqrt(math.log(2e9) / (2 * DRAWS))
local SCALE_ERROR = 2 ^ -8 -- a scale and its reciprocal may have been rounded apart, as HiFloat4's are to bfloat16

---Normal numbers for a few blocks, with rows of different sizes.
local function sample(cast)
  local function size(d, least) return cast.block and cast.block[d] < math.huge and cast.block[d] or least end
  local rows = math.max(size(1, 1), 4)
  return tp.randn({ rows, 2 * size(2, 32) }) * 2 ^ tp.linspace(-2, 2, rows):unsqueeze(-1)
end

local function in_blocks(cast, x)
  return blocks.tiling(x:shape(), cast.block or { math.huge, math.huge }):split(x):flatten(1, 2)
end

-- ---- Each result is one of its values ----

local function is_among(y, values, scale)
  for _, value in ipairs(values) do
    if math.abs(y - value * scale) <= 2 ^ -20 * math.abs(y) then return true end
  end
  return false
end

---Whether some scale makes the values cover a block. Its largest magnitude must be one of them.
local function is_multiple(block, values)
  local largest = 0
  for _, y in ipairs(block) do
    largest = math.max(largest, math.abs(y))
  end
  for _, value in ipairs(values) do
    local covered = value ~= 0
    for i = 1, #block do
      covered = covered and is_among(block[i], values, largest / math.abs(value))
    end
    if covered then return true end
  end
  return false
end

local function stray_value(cast, x, options, values)
  local stream = tp.random_state(x:device())
  local before, y = stream:clone(), quantize.quantize(x, cast.format, options)
  for i, block in ipairs(values and in_blocks(cast, y):totable() or {}) do
    if not is_multiple(block, values) then
      return ("block %d is not one scale times its values: %s"):format(i, table.concat(block, ", "))
    end
  end
  if not cast.format.bits then return nil end
  stream:copy_(before)
  local difference = compare.identical(pack(x, cast.format, options):dequantize(), y)
  return difference and "its codes and scales do not hold its results: " .. difference
end

-- ---- Stochastic rounding is unbiased ----

local function bias(cast, x, options)
  local function draw() return quantize.quantize(x, cast.format, options) end
  local sum, low = tp.zeros_like(x):double(), draw():clone()
  local high = low:clone()
  local add = compile(function()
    local y = draw()
    sum:add_(y)
    low:copy_(low:minimum(y))
    high:copy_(high:maximum(y))
  end)
  for _ = 1, DRAWS do
    add()
  end
  local step, wanted, mean = in_blocks(cast, high - low), in_blocks(cast, x), in_blocks(cast, sum / DRAWS)
  if not cast.format.bits and step:amax():item() == 0 then return nil end -- a function that draws nothing
  -- Clipped values are left out. A function names no ends, so its own extremes stand for them.
  local scaled, least, most = wanted, in_blocks(cast, low):amin(-1), in_blocks(cast, high):amax(-1)
  if cast.format.bits then
    local rounded = cast:round(x, {})
    scaled = in_blocks(cast, rounded.tiling and rounded.tiling:join(rounded.scaled()) or rounded.scaled())
    least, most = tp.full_like(least, cast.format.range[1]), tp.full_like(most, cast.format.range[2])
  end
  local inside = scaled:ge(least:unsqueeze(-1)):logical_and(scaled:le(most:unsqueeze(-1)))
  if inside:float():mean():item() < 0.5 then return "it clips most of its input, so its bias cannot be measured" end
  local limit = tp.where(step:eq(0), step:amax(), step) * MOST_STEPS + wanted:abs() * SCALE_ERROR
  local excess = tp.where(inside, (mean - wanted):abs() - limit, 0):flatten()
  if excess:amax():item() <= 0 then return nil end
  local worst = excess:argmax():item() + 1
  local text = "its stochastic rounding is biased: %d draws of %.6g have the mean %.6g"
  return text:format(DRAWS, wanted:flatten()[worst]:item(), mean:flatten()[worst]:item())
end

-- ---- All of it ----

---@class taper.FormatCheck: taper.QuantizeOptions
---@field values? number[] each block of a result must be one scale times these; a format that is a function needs them
---@field input? taper.Tensor a float32 matrix; normal numbers by default

---@param format taper.Format|string
---@param given? taper.FormatCheck
---@return string? fault
return function(format, given)
  format = formats.get(OP, format)
  if given ~= nil then arguments.typed(OP, "the options", given, "table") end
  local options = arguments.merged(given or {})
  local values, x = options.values, options.input
  options.values, options.input = nil, nil
  if options.dim then core.raise("%s: blocks run along the rows of its input, so it takes no dim", OP) end
  if not (format.bits or values) then core.raise("%s: %s is a function, so give its `values`", OP, format.name) end
  if values then arguments.list(OP, "values", values) end
  local cast = quantize.describe(OP, 2, format, options)
  x = x or sample(cast)
  if not (tp.is_tensor(x) and x:dim() == 2 and x:dtype() == "float32" and x:numel() > 0) then
    core.raise("%s: the input must be a float32 matrix with elements", OP)
  end
  local stochastic = arguments.merged(options, { rounding = format.bits and "stochastic" or nil })
  for _, each in ipairs(format.bits and { options, stochastic } or { options }) do
    local function round(input) return quantize.quantize(input, format, each) end
    local fault = compiled.equals_eager(round, { x }, { exact = false, rtol = 0 }) or stray_value(cast, x, each, values)
    if fault then return fault end
  end
  return bias(cast, x, stochastic)
end
