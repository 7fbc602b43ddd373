-- The monitor: what rounding does to each operand of each layer's product.
local create = require "taper.tensor.create"
local formats = require "taper.precision.formats"
local handle = require "taper.tensor.handle"
local modes = require "taper.tensor.modes"
local policy = require "taper.amp.policy"
local recipes = require "taper.amp.recipe"
local scales = require "taper.precision.scales"
local state = require "taper.amp.state"
local utf8 = require "taper.internal.utf8"
local views = require "taper.tensor.views"

local monitor = {}

-- The histogram has a bin for each exponent; the two at the ends take in what lies beyond them.
local LOWEST, HIGHEST, MOST_SAMPLES = -48, 23, 2 ^ 15
local FIGURES = { "count", "amax", "scale", "nonzero", "flushed", "clipped", "signal", "noise" }
local FLOAT32 = { name = "float32", smallest = 2 ^ -149, largest = (2 - 2 ^ -23) * 2 ^ 127 }

---Statistics of the operands of every linear and convolution, from the calls that it watches.
---@class taper.Monitor
---@field plain taper.amp.Recipe stands in where no recipe is in force
---@field package layers string[] in the order in which they were first met
---@field package records table<string, table<string, {format: table, tensors: table<string, taper.Tensor>}>>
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

local function measure(format, source, scale, rounded)
  local function total(x) return x:sum(nil, { dtype = "float32" }) end
  local function scalar(value) return create.full({}, value, { device = source:device() }) end
  local scaled, amax = source:float() * (scale or 1), scales.amax(source)
  local sizes, nonzero = scaled:abs(), source:ne(0)
  local unit = scales.from_amax(amax, 1, "power_of_two") -- keeps the squares within float32's range
  local figures = {
    count = scalar(source:numel()),
    amax = amax,
    scale = handle.is_tensor(scale) and scale:amin() or scalar(scale or 1),
    nonzero = total(nonzero),
    flushed = total(nonzero:logical_and(rounded:eq(0))),
    clipped = total(sizes:gt(math.min(format.largest * (1 + 2 ^ -20), FLOAT32.largest))),
    signal = total((source:float() * unit):square()),
    noise = total(((rounded:float() - scaled) / (scale or 1) * unit):square()),
  }
  local parts = { histogram(sizes) }
  for i, name in ipairs(FIGURES) do
    parts[i + 1] = figures[name]:view({ 1 })
  end
  return views.cat(parts)
end

---@nodoc
---@param site taper.amp.Site
---@param role taper.amp.Role
---@param format taper.Format|taper.Dtype
---@return taper.amp.Observer
function Monitor:observer(site, role, format)
  return function(source, scale, rounded)
    if source:numel() == 0 then return end
    if not self.records[site.name] then
      self.records[site.name], self.layers[#self.layers + 1] = {}, site.name
    end
    local records, size = self.records[site.name], HIGHEST - LOWEST + 1 + #FIGURES
    records[role] = records[role] or { tensors = state.new({ all = { value = 0, shape = { size } } }, source:device()) }
    records[role].format = format == "float32" and FLOAT32 or formats.get("monitor", format)
    local figures = measure(records[role].format, source, scale, rounded)
    state.follow(records[role].tensors, source:device()).all:copy_(figures)
  end
end

-- ---- On the host ----

---One operand of one layer. Where blocks have scales, `scale` is the smallest.
---@class taper.MonitorRow
---@field layer string
---@field operand taper.amp.Role
---@field format string
---@field range number[] the format's smallest and largest magnitude
---@field amax number before scaling
---@field scale number
---@field flushed number the share of non-zero values that became zero
---@field clipped number the share of values beyond the format's largest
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
    format = record.format.name,
    range = { record.format.smallest, record.format.largest },
    amax = figures.amax,
    scale = figures.scale,
    flushed = figures.flushed / math.max(figures.nonzero, 1),
    clipped = figures.clipped / figures.count,
    snr = figures.noise == 0 and math.huge or 10 * math.log10(figures.signal / figures.noise),
    histogram = { first = first or 0, counts = counts },
  } or nil
end

---The latest statistics, layer by layer. It waits for the device.
---@return taper.MonitorRow[]
function Monitor:rows()
  local rows = {}
  for _, layer in ipairs(self.layers) do
    for _, role in ipairs(policy.ROLES) do
      local record = self.records[layer][role]
      rows[#rows + 1] = record and row_of(layer, role, record)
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
  local width, lines = #"layer", {}
  for _, row in ipairs(rows) do
    width = math.max(width, #utf8.printable(row.layer))
  end
  local function line(layer, rest)
    lines[#lines + 1] = utf8.printable(layer .. (" "):rep(width - #utf8.printable(layer)) .. rest)
  end
  line("layer", ("  operand format        amax     scale flushed clipped SNR dB |2^%d%s2^%d|"):format(SPARK_FROM,
    (" "):rep(SPARK_WIDTH - 9), SPARK_FROM + 2 * SPARK_WIDTH))
  for _, row in ipairs(rows) do
    line(row.layer, ("  %-7s %-8s %9.3g %9.3g %6.2f%% %6.2f%% %6.1f |%s|"):format(row.operand, row.format, row.amax,
      row.scale, 100 * row.flushed, 100 * row.clipped, row.snr, sparkline(row.histogram)))
  end
  return table.concat(lines, "\n")
end

---The latest statistics as a table for the terminal.
---@return string
function Monitor:table() return monitor.tabulate(self:rows()) end

return monitor
