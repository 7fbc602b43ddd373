-- The page that `taper compare` writes. It has no script, and refers to nothing outside itself.
local charts = require "taper.lab.charts"
local policy = require "taper.amp.policy"
local summary = require "taper.lab.summary"
local utf8 = require "taper.internal.utf8"

local report = {}

local POINTS = 100
local COLOURS = { "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#8c6d31", "#7f7f7f" }

local STYLE = [[
:root { color-scheme: light dark; --ink: #1c2128; --faint: #667080; --rule: #d9dde3; --range: #e3eefa; --page: #fff }
@media (prefers-color-scheme: dark) {
  :root { --ink: #e6e9ee; --faint: #9aa4b2; --rule: #39414d; --range: #1f3247; --page: #14181d }
}
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--page); max-width: 1120px;
  margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.6rem; margin: 0 } h2 { font-size: 1.15rem; margin: 2rem 0 .3rem }
p, small, figcaption { color: var(--faint) } p { margin: .2rem 0 .8rem } code { overflow-wrap: anywhere }
table { border-collapse: collapse; font-variant-numeric: tabular-nums } .scroll { overflow-x: auto }
th, td { padding: .3rem .8rem; border-bottom: 1px solid var(--rule); text-align: right }
tr > :first-child { text-align: left; padding-left: 0; white-space: nowrap }
i { display: inline-block; width: .8em; height: .8em; margin-right: .45em; border-radius: 2px; background: var(--c) }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)); gap: 1rem 2rem }
figure { margin: 0 } svg { display: block; width: 100% } text { fill: var(--faint); font-size: 12px }
.rule { stroke: var(--rule) } polyline { fill: none; stroke: var(--c); stroke-width: 1.6 } circle { fill: var(--c) }
summary { cursor: pointer; font-weight: 600; padding: .4rem 0 }
.layers { width: 100% } .layers th, .layers td { text-align: left; font-weight: normal } .layers td { min-width: 230px }
.layers text { font-size: 9px } .layers small { font-size: 11px; display: block }
rect { fill: var(--ink) } rect.range { fill: var(--range) } rect.lost { fill: #e5484d } b { color: #e5484d }
]]

local ESCAPES = { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;", ['"'] = "&quot;", ["'"] = "&#39;" }

local function escaped(text) return (utf8.repair(text):gsub("[&<>\"']", ESCAPES):gsub("%c", " ")) end

local function labelled(index, trial) return ('<i class="s%d"></i>%s'):format(index, escaped(trial.precision)) end

local function results(trials)
  local lines = {}
  for i, row in ipairs(summary.cells(trials)) do
    for column, cell in ipairs(row) do
      local text = i > 1 and column == 1 and labelled(i - 1, trials[i - 1]) or escaped(cell)
      row[column] = (i == 1 and "<th>%s</th>" or "<td>%s</td>"):format(text)
    end
    lines[i] = "<tr>" .. table.concat(row) .. "</tr>"
  end
  return '<div class="scroll"><table>' .. table.concat(lines, "\n") .. "</table></div>"
end

local function relative(curve, baseline)
  local losses, differences = {}, {}
  for _, point in ipairs(baseline) do
    losses[point[1]] = point[2]
  end
  for _, point in ipairs(curve) do
    local loss = losses[point[1]]
    if loss and loss > 0 then differences[#differences + 1] = { point[1], 100 * (point[2] / loss - 1) } end
  end
  return differences
end

local function curves(trials)
  local figures = {}
  for _, kind in ipairs({ { "history", "Training loss" }, { "validation", "Validation loss" } }) do
    local losses, differences = {}, {}
    for i, trial in ipairs(trials) do
      losses[i] = summary.curve(trial.runs, kind[1], POINTS)
      differences[i] = relative(losses[i], losses[1])
    end
    if losses[1][1] then
      local form = "<figure><figcaption>%s</figcaption>%s</figure>"
      local against = " against " .. escaped(trials[1].precision)
      figures[#figures + 1] = form:format(kind[2], charts.lines(losses, ""))
      figures[#figures + 1] = form:format(kind[2] .. against, charts.lines(differences, "%"))
    end
  end
  return '<div class="charts">' .. table.concat(figures, "\n") .. "</div>"
end

local function share(value, what)
  return (value >= 0.01 and "<b>%.1f%% %s</b>" or "%.2g%% %s"):format(100 * value, what)
end

local function operand(row)
  if not row then return "<td></td>" end
  local noise = row.snr == math.huge and "exact" or ("%.1f dB"):format(row.snr)
  return ("<td>%s<small>%s, amax %.3g, scale %.3g</small><small>%s, %s, %s</small></td>"):format(
    charts.histogram(row),
    escaped(row.format),
    row.amax,
    row.scale,
    share(row.flushed, "flushed"),
    share(row.clipped, "clipped"),
    noise
  )
end

local function layers(index, trial, open)
  local order, by_layer = {}, {}
  for _, row in ipairs(trial.runs[1].monitor or {}) do
    if not by_layer[row.layer] then
      by_layer[row.layer], order[#order + 1] = {}, row.layer
    end
    by_layer[row.layer][row.operand] = row
  end
  local lines = { "<tr><th>layer</th><th>input</th><th>weight</th><th>gradient</th></tr>" }
  for i, layer in ipairs(order) do
    local cells = {}
    for column, role in ipairs(policy.ROLES) do
      cells[column] = operand(by_layer[layer][role])
    end
    lines[i + 1] = ("<tr><th>%s</th>%s</tr>"):format(escaped(layer), table.concat(cells))
  end
  local form = '<details%s><summary>%s</summary><div class="scroll"><table class="layers">%s</table></div></details>'
  return form:format(
    open and " open" or "",
    labelled(index, trial),
    table.concat(lines, "\n")
  )
end

---The page as HTML.
---@param trials taper.Trial[]
---@param command string what was typed
---@param hardware string
---@return string
function report.page(trials, command, hardware)
  local colours, legend, sections = {}, {}, {}
  for i, trial in ipairs(trials) do
    colours[i] = (".s%d { --c: %s }"):format(i, COLOURS[(i - 1) % #COLOURS + 1])
    legend[i], sections[i] = labelled(i, trial), layers(i, trial, i == #trials)
  end
  return table.concat({
    '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">',
    '<meta name="viewport" content="width=device-width, initial-scale=1"><title>Precisions compared</title>',
    "<style>\n" .. STYLE .. table.concat(colours, " ") .. "\n</style></head><body>",
    "<h1>Precisions compared</h1>",
    ("<p><code>%s</code><br>on %s</p>"):format(escaped(command), escaped(hardware)),
    results(trials),
    "<h2>Loss</h2><p>" .. table.concat(legend, "&emsp;") .. "</p>",
    curves(trials),
    "<h2>Each layer against its format</h2>",
    "<p>The exponents of each operand after scaling, in the last step of the first seed. The shaded band is the",
    "format's range, and red bars lie outside it. Decibels are the signal over the rounding noise.</p>",
    table.concat(sections, "\n"),
    "</body></html>\n",
  }, "\n")
end

return report
