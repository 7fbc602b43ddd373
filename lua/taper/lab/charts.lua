-- Line charts and exponent histograms as inline SVG. Colours come from the page's style sheet.
local charts = {}

local WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 540, 300, 52, 18, 10, 42

---Round values that cover low to high.
local function ticks(low, high, finest)
  if high - low < 1e-9 then
    low, high = low - 1, high + 1
  end
  local step, list = 10 ^ math.floor(math.log10((high - low) / 6)), {}
  for _, factor in ipairs({ 1, 2, 5, 10 }) do
    if (high - low) / (step * factor) <= 6 or factor == 10 then
      step = math.max(step * factor, finest)
      break
    end
  end
  for i = math.floor(low / step), math.ceil(high / step) do
    list[#list + 1] = i * step + 0
  end
  return list
end

local function extent(series, axis)
  local low, high = math.huge, -math.huge
  for _, points in ipairs(series) do
    for _, point in ipairs(points) do
      low, high = math.min(low, point[axis]), math.max(high, point[axis])
    end
  end
  if low > high then return 0, 1 end
  return low, high
end

---One line for each list of {step, value}; line i has the class "si".
---@param series number[][][]
---@param unit string follows the labels of the vertical axis
---@return string
function charts.lines(series, unit)
  local low, high = extent(series, 2)
  local xs, ys = ticks(0, select(2, extent(series, 1)), 1), ticks(low, high, 0)
  local function x(step) return LEFT + (WIDTH - LEFT - RIGHT) * step / xs[#xs] end
  local function y(value) return HEIGHT - BOTTOM - (HEIGHT - TOP - BOTTOM) * (value - ys[1]) / (ys[#ys] - ys[1]) end
  local parts = { ('<svg viewBox="0 0 %d %d" role="img">'):format(WIDTH, HEIGHT) }
  local function add(format, ...) parts[#parts + 1] = format:format(...) end
  for _, value in ipairs(ys) do
    add('<path class="rule" d="M%d %.1fH%d"/>', LEFT, y(value), WIDTH - RIGHT)
    add('<text x="%d" y="%.1f" text-anchor="end">%.4g%s</text>', LEFT - 6, y(value) + 4, value, unit)
  end
  for _, step in ipairs(xs) do
    add('<text x="%.1f" y="%d" text-anchor="middle">%d</text>', x(step), HEIGHT - BOTTOM + 17, step)
  end
  add('<text x="%d" y="%d" text-anchor="middle">step</text>', (LEFT + WIDTH - RIGHT) / 2, HEIGHT - 6)
  for i, points in ipairs(series) do
    local path = {}
    for j, point in ipairs(points) do
      path[j] = ("%.1f,%.1f"):format(x(point[1]), y(point[2]))
      if #points <= 12 then add('<circle class="s%d" cx="%.1f" cy="%.1f" r="3"/>', i, x(point[1]), y(point[2])) end
    end
    add('<polyline class="s%d" points="%s"/>', i, table.concat(path, " "))
  end
  return table.concat(parts) .. "</svg>"
end

local FIRST, LAST, BIN, BARS, LABELS = -48, 24, 4, 34, 14

---A monitor row's histogram over the range of its format. Bars outside that range have the class "lost".
---@param row taper.MonitorRow
---@return string
function charts.histogram(row)
  local function x(exponent) return (math.max(FIRST, math.min(LAST, exponent)) - FIRST) * BIN end
  local low, high, counts = math.log(row.range[1], 2), math.log(row.range[2], 2), row.histogram.counts
  local parts = { ('<svg viewBox="0 0 %d %d" role="img">'):format(x(LAST), BARS + LABELS) }
  local most = math.max(1, unpack(counts))
  local function add(format, ...) parts[#parts + 1] = format:format(...) end
  add('<rect class="range" x="%.1f" width="%.1f" height="%d"/>', x(low), x(high) - x(low), BARS)
  for i, count in ipairs(counts) do
    local exponent, height = row.histogram.first + i - 1, count > 0 and 1 + (BARS - 2) * count / most or 0
    local class = (exponent + 1 <= low or exponent > high) and ' class="lost"' or ""
    if count > 0 then
      add('<rect%s x="%d" y="%.1f" width="%d" height="%.1f"/>', class, x(exponent), BARS - height, BIN - 1, height)
    end
  end
  add('<path class="rule" d="M0 %dH%d"/>', BARS, x(LAST))
  for exponent = FIRST + 8, LAST - 8, 8 do
    add('<text x="%d" y="%d" text-anchor="middle">%d</text>', x(exponent), BARS + LABELS - 3, exponent)
  end
  return table.concat(parts) .. "</svg>"
end

return charts
