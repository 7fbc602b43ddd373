-- The monitor: what each cast does to each operand of each layer's products.
local create = require "taper.tensor.create"
local formats = require "taper.precision.formats"
local modes = require "taper.tensor.modes"
local recipes = require "taper.amp.recipe"
local scales = require "taper.precision.scales"
local state = require "taper.amp.state"
local text = require "taper.internal.text"
local views = require "taper.tensor.views"

local monitor = {}

-- The histogram has a bin for each exponent; the two at the ends take in what lies beyond them.
local LOWEST, HIGHEST, MOST_SAMPLES = -48, 23, 2 ^ 15
local FIGURES = { "count", "amax", "scale", "nonzero", "flushed", "clipped", "signal", "noise" }
local FLOAT32 = { name = "float32", smallest = 2 ^ -149, largest = (2 - 2 ^ -23) * 2 ^ 127 }
FLOAT32.range = { -FLOAT32.largest, FLOAT32.largest }
local FUNCTION = { name = "function" }

---Statistics of the operands of every linear and convolution, from the calls that it watches.
---@class taper.Monitor
---@field plain taper.amp.Recipe stands in where no recipe is in force
---@field package layers string[] in the order in which they were first met
---@field package records table<string, table<string, {format: table, products: string[], tensors: table}>>
local Monitor = {}
Monitor.__index = Monitor

---A monitor. Outside its `watch` it costs nothing.
---@return taper.Monitor
function monitor.new()
  return setmetatable({ plain = recipes.new({ layers = { { "", false } } }), layers = {}, records = {} }, Monitor)
end

---Calls `fn(...)`, a compiled step too, and keeps the statistics of its products in place of earlier ones.
---@param fn function|taper.Compiled
---@param ... any
---@return any ...
function Monitor:watch(fn, ...)
  self.plain:restart()
  return modes.with("monitor", self, fn --[[@as function]], ...)
end

-- ---- On the device ----

local function histogram(sizes)
  local count = sizes:numel()
  local step = math.ceil(count / MOST_SAMPLES / 2 - 0.5) * 2 + 1 -- odd, so as not to follow a column
  local sample = sizes:reshape({ count, 1 }):narrow(1, 1, math.ceil(count / step), step)
  local exponent = (sample:view("int32"):bitwise_right_shift(23) - 127):clamp(LOWEST, HIGHEST)
  local bins = create.arange(LOWEST, HIGHEST + 1, { dtype = "int32", device = sizes:device() })
  return exponent:eq(bins):logical_and(sample:gt(0)):sum(1, { dtype = "float32" })
end

---One rounding of an operand: by a cast, or by anything else that made `values` of `source`.
---@class taper.Observed
---@field cast? taper.Cast
---@field rounded? taper.Rounded
---@field count? integer of its elements, without padding
---@field source? taper.Tensor
---@field values? taper.Tensor
---@field format? taper.Dtype

---What was rounded and what it became, in the tensor's units; the first in the format's units; and the smallest scale.
local function view_of(seen)
  local cast, rounded = seen.cast, seen.rounded
  if not (cast and rounded) then return seen.source:float(), seen.values:float(), seen.source:float() end
  local source, multiplier = rounded.source:float(), cast:multiplier(rounded.parts)
  if rounded.stored then return source, rounded.elements:float(), source end
  local scale = not cast.block and rounded.parts.scale
    or multiplier and 1 / (multiplier:unsqueeze(-1) * (cast:tensor_multiplier(rounded.parts) or 1))
  return source, cast:restore(rounded, true), rounded.scaled and rounded.scaled() or source, scale and scale:amin()
end

---The values that lie beyond the format's ends. A function names none, so its own extremes stand for them.
local function clipped(format, scaled, values)
  if not format.range then return scaled:gt(values:amax()):logical_or(scaled:lt(values:amin())) end
  local function limit(edge) return math.min(math.abs(edge) * (1 + 2 ^ -20), FLOAT32.largest) end
  return scaled:gt(limit(format.range[2])):logical_or(scaled:lt(format.range[1] < 0 and -limit(format.range[1]) or 0))
end

local function measure(format, seen)
  local source, values, scaled, scale = view_of(seen)
  local function total(x) return x:sum(nil, { dtype = "float32" }) end
  local function scalar(value) return create.full({}, value, { device = source:device() }) end
  local amax, nonzero = scales.amax(source), source:ne(0)
  local unit = scales.from_amax(amax, 1, "power_of_two") -- keeps the squares within float32's range
  local figures = {
    count = scalar(seen.count or source:numel()),
    amax = amax,
    scale = scale or scalar(1),
    nonzero = total(nonzero),
    flushed = total(nonzero:logical_and(values:eq(0))),
    clipped = total(clipped(format, scaled, values)),
    signal = total((source * unit):square()),
    noise = total(((values - source) * unit):square()),
  }
  local parts = { histogram(scaled:abs()) }
  for i, name in ipairs(FIGURES) do
    parts[i + 1] = figures[name]:view({ 1 })
  end
  return views.cat(parts)
end

local function format_of(seen)
  if seen.cast then return seen.cast.format end
  return seen.format == "float32" and FLOAT32 or seen.format and formats.get("monitor", seen.format) or FUNCTION
end

---@nodoc
---@param layer string
---@param role string
---@param products string[] that take the result
---@param seen taper.Observed
function Monitor:record(layer, role, products, seen)
  local source = assert(seen.source or seen.rounded.source)
  if source:numel() == 0 then return end
  if not self.records[layer] then
    self.records[layer], self.layers[#self.layers + 1] = {}, layer
  end
  local records, key, size = self.records[layer], products[1] .. " " .. role, HIGHEST - LOWEST + 1 + #FIGURES
  records[key] = records[key] or { tensors = state.new({ all = { value = 0, shape = { size } } }, source:device()) }
  records[key].format, records[key].products = format_of(seen), { unpack(products) }
  state.follow(records[key].tensors, source:device()).all:copy_(measure(records[key].format, seen))
end

-- ---- On the host ----

---One cast of one operand of one layer. Where blocks or groups have scales, `scale` is the smallest.
---@class taper.MonitorRow
---@field layer string
---@field operand taper.amp.Role|string for attention, a key of the recipe's `attention`, or "cache"
---@field product taper.amp.Product|"attention" the first that takes it
---@field products taper.amp.Product[] all that take it: both of the operand's, if one rounding serves both
---@field format string
---@field range number[] the format's smallest and largest magnitude; for a function, float32's
---@field amax number before scaling
---@field scale number
---@field flushed number the share of non-zero values that became zero
---@field clipped number the share of values beyond the format's ends
---@field snr number signal to rounding noise, in decibels; infinite if nothing changed
---@field histogram {first: integer, counts: integer[]} of the scaled values' exponents, over a sample of up to 32,768

local function row_of(layer, role, record)
  local numbers, figures, counts, first = record.tensors.all:totable(), {}, {}, nil
  local bins = HIGHEST - LOWEST + 1
  for i, name in ipairs(FIGURES) do
    figures[name] = numbers[bins + i]
  end
  while bins > 0 and numbers[bins] == 0 do
    bins = bins - 1
  end
  for bin = 1, bins do
    first = first or numbers[bin] > 0 and LOWEST + bin - 1 or nil
    counts[#counts + 1] = first and numbers[bin]
  end
  return figures.count > 0 and {
    layer = layer,
    operand = role,
    product = record.products[1],
    products = record.products,
    format = record.format.name,
    range = { record.format.smallest or FLOAT32.smallest, record.format.largest or FLOAT32.largest },
    amax = figures.amax,
    scale = figures.scale,
    flushed = figures.flushed / math.max(figures.nonzero, 1),
    clipped = figures.clipped / figures.count,
    snr = figures.noise == 0 and math.huge or 10 * math.log10(figures.signal / figures.noise),
    histogram = { first = first or 0, counts = counts },
  } or nil
end

local ORDER = {
  "forward input",
  "forward weight",
  "input_grad grad",
  "weight_grad grad",
  "input_grad weight",
  "weight_grad input",
  "attention query",
  "attention key",
  "attention value",
  "attention probabilities",
  "attention grad",
  "attention cache",
}

---The latest statistics, layer by layer. It waits for the device.
---@return taper.MonitorRow[]
function Monitor:rows()
  local rows = {}
  for _, layer in ipairs(self.layers) do
    for _, cast in ipairs(ORDER) do
      local record = self.records[layer][cast]
      rows[#rows + 1] = record and row_of(layer, cast:match("%a+$"), record)
    end
  end
  return rows
end

local BARS, SPARK_FROM, SPARK_WIDTH = { [0] = " ", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█" }, -32, 26

---Two exponents to a character.
local function sparkline(histogram_of_row)
  local sums, most, cells = {}, 1, {}
  for i, count in ipairs(histogram_of_row.counts) do
    local cell = math.floor((histogram_of_row.first + i - 1 - SPARK_FROM) / 2) + 1
    cell = math.max(1, math.min(SPARK_WIDTH, cell))
    sums[cell] = (sums[cell] or 0) + count
    most = math.max(most, sums[cell])
  end
  for cell = 1, SPARK_WIDTH do
    cells[cell] = BARS[math.ceil(8 * (sums[cell] or 0) / most)]
  end
  return table.concat(cells)
end

---Rows as a table for the terminal.
---@param rows taper.MonitorRow[]
---@return string
function monitor.tabulate(rows)
  local ruler = ("|2^%d%s2^%d|"):format(SPARK_FROM, (" "):rep(SPARK_WIDTH - 9), SPARK_FROM + 2 * SPARK_WIDTH)
  local lines = {
    { "layer", "operand", "format", "amax", "scale", "flushed", "clipped", "SNR dB " .. ruler, "products" },
  }
  for _, row in ipairs(rows) do
    local function share(value) return ("%.2f%%"):format(100 * value) end
    lines[#lines + 1] = {
      row.layer,
      row.operand,
      row.format,
      ("%.3g"):format(row.amax),
      ("%.3g"):format(row.scale),
      share(row.flushed),
      share(row.clipped),
      ("%.1f |%s|"):format(row.snr, sparkline(row.histogram)),
      table.concat(row.products or {}, ", "),
    }
  end
  return text.grid("lllrrrrrl", lines)
end

---The latest statistics as a table for the terminal.
---@return string
function Monitor:table() return monitor.tabulate(self:rows()) end

return monitor
