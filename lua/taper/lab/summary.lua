-- The figures that `taper compare` gives for each precision, over its seeds.
local text = require "taper.internal.text"

local summary = {}

---The runs of one precision.
---@class taper.Trial
---@field precision string
---@field runs taper.train.Result[] one for each seed

local function mean(runs, field)
  local sum = 0
  for _, run in ipairs(runs) do
    if not run[field] then return nil end
    sum = sum + run[field]
  end
  return sum / #runs
end

local function spread(runs)
  local low, high = math.huge, -math.huge
  for _, run in ipairs(runs) do
    low, high = math.min(low, run.val_loss), math.max(high, run.val_loss)
  end
  return ("%.4f to %.4f"):format(low, high)
end

local function shown(format, value) return value and format:format(value) or "-" end

---A heading, then a row of text for each trial. Losses are set against the first trial's.
---@param trials taper.Trial[]
---@return string[][]
function summary.cells(trials)
  local baseline, seeds = mean(trials[1].runs, "val_loss"), #trials[1].runs
  local rows =
    { { "precision", "validation loss", "against " .. trials[1].precision, "step, ms", "peak MiB", "skipped steps" } }
  if seeds > 1 then table.insert(rows[1], 3, ("range over %d seeds"):format(seeds)) end
  for i, trial in ipairs(trials) do
    local loss = mean(trial.runs, "val_loss")
    rows[i + 1] = {
      trial.precision,
      shown("%.4f", loss),
      shown("%+.2f%%", i > 1 and loss and 100 * (loss / baseline - 1)),
      shown("%.2f", mean(trial.runs, "step_ms")),
      shown("%.0f", mean(trial.runs, "peak_bytes") / 2 ^ 20),
      shown(seeds > 1 and "%.1f" or "%d", mean(trial.runs, "skipped")),
    }
    if seeds > 1 then table.insert(rows[i + 1], 3, loss and spread(trial.runs) or "-") end
  end
  return rows
end

---The same as a table for the terminal.
---@param trials taper.Trial[]
---@return string
function summary.tabulate(trials) return text.grid("lrrrrrr", summary.cells(trials)) end

---A list of {step, loss}: the mean over the runs of their `history` or `validation`, and over as many neighbouring
---steps as leaves at most `points` of them. Losses that are not finite are left out.
---@param runs taper.train.Result[]
---@param field string
---@param points integer
---@return number[][]
function summary.curve(runs, field, points)
  local curve, count = {}, #runs[1][field]
  local width = math.max(1, math.ceil(count / points))
  for first = 1, count, width do
    local last, sum, terms = math.min(first + width - 1, count), 0, 0
    for _, run in ipairs(runs) do
      for i = first, last do
        local loss = run[field][i].loss
        if loss - loss == 0 then
          sum, terms = sum + loss, terms + 1
        end
      end
    end
    if terms > 0 then
      curve[#curve + 1] = { (runs[1][field][first].step + runs[1][field][last].step) / 2, sum / terms }
    end
  end
  return curve
end

return summary
