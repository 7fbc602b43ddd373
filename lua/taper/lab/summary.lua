-- The figures of a sweep: each trial's loss over its seeds, its paired difference from the baseline, and the tables.
local arguments = require "taper.internal.arguments"
local fs = require "taper.io.fs"
local json = require "taper.io.json"
local stats = require "taper.internal.stats"
local text = require "taper.internal.text"
local utf8 = require "taper.internal.utf8"

local summary = {}

-- Runs of one seed on a GPU differ by about this share, since sums are taken in no fixed order.
local GPU_NOISE = 0.004

---The runs of one precision with one value of each varied option.
---@class taper.Trial
---@field precision string
---@field given? string the precision as it was typed
---@field varied? string[] the options that the sweep varies
---@field vary? table<string, any> their values here
---@field runs table[] one for each seed: a train.Result with the run's curves and provenance
---@field loss? number the mean over the seeds that ended well
---@field against? integer the position of the trial that it is paired with
---@field difference? taper.lab.Difference

---A trial's loss over its baseline's, less 1, seed by seed.
---@class taper.lab.Difference
---@field mean number
---@field pairs integer seeds that ended well in both
---@field interval? number half the width of the mean's 95% confidence interval, from two pairs on
---@field within_noise? boolean nil where that cannot be told

-- ---- Runs ----

---Adds `train_loss`, the mean of the last tenth of the steps. A run whose loss ends as NaN, or at over twice where it
---began, has diverged too.
---@param run table
function summary.conclude(run)
  local history, losses = run.history, {}
  for i = #history - math.ceil(#history / 10) + 1, #history do
    losses[#losses + 1] = history[i].loss
  end
  run.train_loss = losses[1] and stats.mean(losses)
  local first, last = history[1] and history[1].loss, run.val_loss or run.train_loss
  if not (last and math.abs(last) < math.huge) then
    run.val_loss, run.diverged = nil, run.diverged or "the last loss is not finite"
  elseif first and first > 0 and last > 2 * first then
    run.diverged = run.diverged or ("the loss rose from %.3g to %.3g"):format(first, last)
  end
end

---How a run ended, in a few words.
---@param run table
---@return string
function summary.outcome(run)
  if run.failed then return "failed: " .. run.failed end
  if run.diverged then return ("diverged by step %d"):format(run.step) end
  return run.val_loss and ("validation loss %.4f"):format(run.val_loss) or ("training loss %.4f"):format(run.train_loss)
end

---The loss that a run is judged by; nil if it did not end well.
---@param run table
---@return number?
function summary.loss(run) return not (run.failed or run.diverged) and (run.val_loss or run.train_loss) or nil end

local function collect(runs, read)
  local values = {}
  for _, run in ipairs(runs) do
    values[#values + 1] = read(run)
  end
  return values
end

local function mean_of(runs, read)
  local values = collect(runs, read)
  return values[1] and stats.mean(values)
end

local function field(name)
  return function(run) return run[name] end
end

-- ---- Pairing ----

local function is_noisy(run) return run.device and run.device ~= "cpu" and not run.options.deterministic end

local function difference(trial, baseline)
  local shares, noisy = {}, false
  for i, run in ipairs(trial.runs) do
    local own, base = summary.loss(run), summary.loss(baseline.runs[i])
    if own and base and base ~= 0 then shares[#shares + 1] = (own - base) / math.abs(base) end
    noisy = noisy or is_noisy(run)
  end
  if not shares[1] then return nil end
  local found = { mean = stats.mean(shares), pairs = #shares, interval = shares[2] and stats.interval(shares) }
  if found.interval then found.within_noise = math.abs(found.mean) <= found.interval end
  if noisy and math.abs(found.mean) <= GPU_NOISE / math.sqrt(#shares) then found.within_noise = true end
  return found
end

local function has_one_precision(trials)
  for _, trial in ipairs(trials) do
    if trial.precision ~= trials[1].precision then return false end
  end
  return true
end

---Fills in each trial's loss and difference. The baseline is the first precision with the same varied options; in a
---sweep of one precision, it is the first trial.
---@param trials taper.Trial[]
function summary.pair(trials)
  local alone, baseline = has_one_precision(trials), 1
  for i, trial in ipairs(trials) do
    if not alone and trial.precision == trials[1].precision then baseline = i end
    trial.loss, trial.against = mean_of(trial.runs, summary.loss), baseline ~= i and baseline or nil
    trial.difference = trial.against and difference(trial, trials[baseline])
  end
end

-- ---- Tables ----

---What the loss of a sweep is called.
---@param trials taper.Trial[]
---@return string
function summary.measure(trials)
  for _, trial in ipairs(trials) do
    for _, run in ipairs(trial.runs) do
      if summary.loss(run) then return run.val_loss and "validation loss" or "training loss" end
    end
  end
  return "loss"
end

---What the differences are taken against.
---@param trials taper.Trial[]
---@return string
function summary.baseline(trials)
  return trials[2] and has_one_precision(trials) and "the first" or trials[1].precision
end

---The cards or processors that the runs were made on.
---@param trials taper.Trial[]
---@return string
function summary.hardware(trials)
  local names = {}
  for _, trial in ipairs(trials) do
    for _, name in ipairs(collect(trial.runs, field("hardware"))) do
      names[name] = true
    end
  end
  return table.concat(arguments.sorted_keys(names), " and ")
end

local function shown(format, value) return value and format:format(value) or "-" end

local function note(trial)
  local parts, count = {}, #trial.runs
  for _, ending in ipairs({ "diverged", "failed" }) do
    local ended = #collect(trial.runs, field(ending))
    if ended > 0 then parts[#parts + 1] = ended == count and ending or ("%d of %d %s"):format(ended, count, ending) end
  end
  if trial.difference and trial.difference.within_noise then parts[#parts + 1] = "within noise" end
  return table.concat(parts, ", ")
end

local function range(trial)
  local losses = collect(trial.runs, summary.loss)
  return losses[1] and ("%.4f to %.4f"):format(math.min(unpack(losses)), math.max(unpack(losses))) or "-"
end

local function paired(trial)
  local found = trial.difference
  if not found then return "-" end
  return ("%+.2f%%"):format(100 * found.mean) .. (found.interval and (" ± %.2f"):format(100 * found.interval) or "")
end

---The columns of the table, each a heading, an alignment and a function from a trial to its cell.
local function columns_of(trials)
  local columns, seeds = { { "precision", "l", field("precision") } }, #trials[1].runs
  local function add(...) columns[#columns + 1] = { ... } end
  local function add_mean(heading, name, format, unit)
    add(heading, "r", function(trial)
      local mean = mean_of(trial.runs, field(name))
      return shown(format, mean and mean / unit)
    end)
  end
  for _, key in ipairs(trials[1].varied or {}) do
    add(key:gsub("_", "-"), "l", function(trial) return tostring(trial.vary[key]) end)
  end
  add(summary.measure(trials), "r", function(trial) return shown("%.4f", trial.loss) end)
  if seeds > 1 then add(("range over %d seeds"):format(seeds), "r", range) end
  add("against " .. summary.baseline(trials), "r", paired)
  add_mean("step, ms", "step_ms", "%.2f", 1)
  add_mean("peak MiB", "peak_bytes", "%.0f", 2 ^ 20)
  add_mean("skipped steps", "skipped", seeds > 1 and "%.1f" or "%d", 1)
  if table.concat(collect(trials, note)) ~= "" then add("note", "l", note) end
  return columns
end

---A heading, then a row of text for each trial; and each column's alignment, as text.grid takes it.
---@param trials taper.Trial[]
---@return string[][], string
function summary.cells(trials)
  summary.pair(trials)
  local columns = columns_of(trials)
  local rows = { collect(columns, field(1)) }
  for i, trial in ipairs(trials) do
    rows[i + 1] = collect(columns, function(column) return column[3](trial) end)
  end
  return rows, table.concat(collect(columns, field(2)))
end

---The same as a table for the terminal.
---@param trials taper.Trial[]
---@return string
function summary.tabulate(trials)
  local rows, alignment = summary.cells(trials)
  return text.grid(alignment, rows)
end

---How to read the differences.
---@param trials taper.Trial[]
---@return string
function summary.legend(trials)
  if #trials[1].runs > 1 then return "Differences are paired by seed; ± is the 95% interval of their mean." end
  return "With one seed a difference has no interval, and may be noise; --seeds 3 gives one."
end

-- ---- Files ----

---A spreadsheet would run a text that starts with one of these signs as a formula, so an apostrophe goes first.
local function csv_cell(value)
  if type(value) == "number" then return math.abs(value) < math.huge and json.encode(value) or "" end
  local cell = value == nil and "" or utf8.repair(tostring(value)):gsub("^%s*[=+%-@\t\r]", "'%0")
  return cell:find('[",;\t\r\n]') and '"' .. cell:gsub('"', '""') .. '"' or cell
end

local RESULTS = { "val_loss", "train_loss", "diverged", "failed", "step", "skipped", "step_ms", "peak_bytes", "seconds",
  "parameters", "ranks", "device", "hardware", "folder" }

local function csv_row(trials, trial, index)
  local run, found = trial.runs[index], trial.difference or {}
  local row = arguments.merged(run.options or {}, { precision = trial.precision, precision_given = trial.given })
  for _, name in ipairs(RESULTS) do
    row[name] = run[name]
  end
  local own, base = summary.loss(run), trial.against and summary.loss(trials[trial.against].runs[index])
  row.difference = own and base and base ~= 0 and (own - base) / math.abs(base) or nil
  row.mean_loss, row.mean_difference = trial.loss, found.mean
  row.interval, row.within_noise, row.data_checksum = found.interval, found.within_noise, (run.data or {}).checksum
  for name, version in pairs(run.versions or {}) do
    row[name .. "_version"] = version
  end
  for role, each in pairs(run.files or {}) do
    row[role .. " xxh128"] = each.xxh128
  end
  return row
end

---A row for each run, with its results and all its settings.
---@param trials taper.Trial[]
---@return string
function summary.csv(trials)
  local names, rows, rest = { "precision", unpack(trials[1].varied or {}) }, {}, {}
  for _, name in ipairs({ "seed", "difference", "mean_loss", "mean_difference", "interval", "within_noise" }) do
    names[#names + 1] = name
  end
  for _, trial in ipairs(trials) do
    for index in ipairs(trial.runs) do
      rows[#rows + 1] = arguments.merged(csv_row(trials, trial, index), trial.vary)
      rest = arguments.merged(rest, rows[#rows])
    end
  end
  for _, name in ipairs(RESULTS) do
    if not (trials[1].vary and trials[1].vary[name]) then names[#names + 1] = name end
  end
  for _, name in ipairs(names) do
    rest[name] = nil
  end
  for _, name in ipairs(arguments.sorted_keys(rest)) do
    names[#names + 1] = name
  end
  local lines = { table.concat(collect(names, csv_cell), ",") }
  for i, row in ipairs(rows) do
    lines[i + 1] = table.concat(collect(names, function(name) return csv_cell(row[name]) end), ",")
  end
  return table.concat(lines, "\r\n") .. "\r\n"
end

---Whether a file is the JSON that a sweep writes.
---@param path string
---@return boolean
function summary.is_json(path) return fs.read(path, 512):find('^%[%s*{%s*"given": ?"[^\n]*",%s*"%a+":') ~= nil end

---Whether a file is the CSV that a sweep writes.
---@param path string
---@return boolean
function summary.is_csv(path) return fs.read(path, 1024):find("^precision,.*mean_difference,interval") ~= nil end

return summary
