-- The page of a run, a sweep or a sensitivity ranking: one file, with its figures as JSON and D3 to plot them.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local fs = require "taper.io.fs"
local json = require "taper.io.json"
local stats = require "taper.internal.stats"
local summary = require "taper.lab.summary"
local utf8 = require "taper.internal.utf8"

local report = {}

local PARTS = debug.getinfo(1, "S").source:match("^@(.*)report%.lua$") .. "page/"
local MOST_POINTS, MOST_COLUMNS = 250, 60
local MARK = '<meta name="generator" content="Taper">'

local ESCAPES = { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;", ['"'] = "&quot;", ["'"] = "&#39;" }

local function escaped(text) return (utf8.repair(text):gsub("[&<>\"']", ESCAPES):gsub("%c", " ")) end

-- ---- The figures ----

local function rounded(number)
  return number and math.abs(number) < math.huge and tonumber(("%.6g"):format(number)) or json.null
end

---A list of {step, loss}, as means over spans of `width` steps. A span with no finite loss has null.
local function curve(entries, width)
  local points, losses = json.array({}), {}
  for i, entry in ipairs(entries) do
    if entry.loss and math.abs(entry.loss) < math.huge then losses[#losses + 1] = entry.loss end
    if i == #entries or entry.step % width == 0 then
      points[#points + 1], losses = { entry.step, rounded(losses[1] and stats.mean(losses)) }, {}
    end
  end
  return points
end

---One series for each operand of each product, with a value of each figure at each step.
local function heat(history)
  local steps, series, by_name = {}, {}, {}
  for i = #history, 1, -math.ceil(#history / MOST_COLUMNS) do
    table.insert(steps, 1, history[i])
  end
  for column, entry in ipairs(steps) do
    steps[column] = entry.step
    for _, row in ipairs(entry.rows) do
      local name = json.encode({ row.layer, row.product or "", row.operand })
      if not by_name[name] then
        by_name[name] = { layer = row.layer, product = row.product, products = row.products, cells = {} }
        by_name[name].operand = row.operand
        series[#series + 1] = by_name[name]
      end
      table.insert(by_name[name].cells, { entry.step, rounded(row.snr), rounded(row.flushed), rounded(row.clipped) })
    end
  end
  return { steps = steps, series = series }
end

local function plotted(trial, width)
  local runs, watched = {}, nil
  for i, run in ipairs(trial.runs) do
    runs[i] = { training = curve(run.history, width), validation = curve(run.validation, 1) }
    runs[i].loss, runs[i].diverged = rounded(summary.loss(run)), run.diverged ~= nil
    watched = watched or run.monitor and run
  end
  local history = watched and watched.monitor_history
  return {
    precision = trial.precision,
    vary = trial.vary,
    against = trial.against and trial.against - 1,
    runs = runs,
    layers = watched and watched.monitor,
    heat = history and history[1] and heat(history),
  }
end

local function figures(trials, sensitivity)
  local list, longest = json.array({}), 1
  for _, trial in ipairs(trials) do
    for _, run in ipairs(trial.runs) do
      longest = math.max(longest, run.history[1] and run.history[#run.history].step or 0)
    end
  end
  for i, trial in ipairs(trials) do
    list[i] = plotted(trial, math.ceil(longest / MOST_POINTS))
  end
  local all = { trials = list, sensitivity = sensitivity }
  if trials[1] then
    all.varied = json.array(arguments.merged(trials[1].varied or {}))
    all.measure, all.baseline = summary.measure(trials), summary.baseline(trials)
  end
  return (json.encode(all):gsub("[<>]", { ["<"] = "\\u003c", [">"] = "\\u003e" })) -- so that no name ends the script
end

-- ---- The page ----

local function html_table(rows, alignment)
  local lines = {}
  for i, row in ipairs(rows) do
    local cells, tag = {}, i == 1 and "th" or "td"
    for column, cell in ipairs(row) do
      cells[column] = ('<%s class="%s">%s</%s>'):format(tag, alignment:sub(column, column), escaped(cell), tag)
    end
    lines[i] = "<tr>" .. table.concat(cells) .. "</tr>"
  end
  return '<div class="scroll"><table>' .. table.concat(lines, "\n") .. "</table></div>"
end

local function scripts(data)
  local d3 = require "taper.lab.d3" -- the build writes it, from Debian's node-d3
  if d3 == "" then
    core.warn("the page has no plots: Taper was built without D3, which Debian calls node-d3")
    return "<p>There are no plots, since Taper was built without D3.</p>"
  end
  local form = '<script id="figures" type="application/json">%s</script>\n<script>%s</script>\n<script>\n%s%s</script>'
  return form:format(data, d3, fs.read(PARTS .. "plots.js"), fs.read(PARTS .. "sections.js"))
end

---@class taper.lab.PageOptions
---@field title? string
---@field refresh? integer seconds after which a browser loads the page again
---@field table? {rows: string[][], alignment: string, note?: string}|false in place of the sweep's
---@field sensitivity? table the rows of tp.lab.sensitivity

---The page as HTML.
---@param trials taper.Trial[]
---@param command string what was typed
---@param hardware string
---@param options? taper.lab.PageOptions
---@return string
function report.page(trials, command, hardware, options)
  options = options or {}
  local title, results = options.title or "Precisions compared", options.table
  if results == nil then
    results = { note = summary.legend(trials) }
    results.rows, results.alignment = summary.cells(trials)
  end
  return table.concat({
    '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">' .. MARK,
    ("<title>%s</title>"):format(escaped(title)),
    '<meta name="viewport" content="width=device-width, initial-scale=1">',
    options.refresh and ('<meta name="refresh-after" content="%d">'):format(options.refresh) or "",
    "<style>\n" .. fs.read(PARTS .. "style.css") .. "</style></head><body>",
    ("<h1>%s</h1>\n<p><code>%s</code><br>on %s</p>"):format(escaped(title), escaped(command), escaped(hardware)),
    results and html_table(results.rows, results.alignment) .. "<p>" .. escaped(results.note or "") .. "</p>" or "",
    '<main></main><div id="tip" hidden></div>',
    scripts(figures(trials, options.sensitivity)),
    "</body></html>\n",
  }, "\n")
end

---Whether a file is such a page, of this release or of the first.
---@param path string
---@return boolean
function report.is_page(path)
  local head = fs.kind(path) == "file" and fs.read(path, 512) or ""
  return (head:find(MARK, 1, true) or head:find("<title>Precisions compared", 1, true)) ~= nil
end

return report
