-- tp.lab.compare, which is `taper compare`: a sweep over precisions, options and seeds, and its reports.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local dist = require "taper.dist"
local files = require "taper.train.files"
local flags = require "taper.lab.flags"
local fs = require "taper.io.fs"
local json = require "taper.io.json"
local plan = require "taper.lab.plan"
local processes = require "taper.lab.processes"
local report = require "taper.lab.report"
local reuse = require "taper.lab.reuse"
local signals = require "taper.train.signals"
local summary = require "taper.lab.summary"
local text = require "taper.internal.text"
local tp = require "taper.tensor"
local utf8 = require "taper.internal.utf8"
local worker = require "taper.lab.worker"

local C, raise = core.C, core.raise

local compare = {}

local OWN = { "Comparing",
  { "precision A,B,...", "words or .lua recipes, the baseline first (default: bf16,fp16,fp8,hif8)", list = true },
  { "vary NAME=A,B", "an option of training and its values; may be given more than once", list = true,
    repeated = true },
  { "seeds N", "runs of each, with seeds counting up from --seed (default: 1)", flags.COUNT },
  { "jobs N", "runs at once, spread over the GPUs; by default one on each", flags.COUNT },
  { "out DIR", "keep each run's log and result here, and train only the runs that are missing" },
  { "save-every N", "steps between the checkpoints of an unfinished run there (default: 5000)", flags.COUNT },
  { "keep-models", "keep each run's last checkpoint there too" },
  { "monitor-every N", "steps between the first seed's layer statistics, or 0 for none; by default ten in all",
    flags.WHOLE },
  { "html FILE", "the page (default: compare.html, in --out if that is given)" },
  { "json FILE", "every run's settings, results and curves (default with --out: results.json there)" },
  { "csv FILE", "a row for each run (default with --out: results.csv there)" },
}
local LEFT_OUT = { Watching = true, Checkpoints = true, ["Several ranks"] = true }
local WATCHING = { eval_every = true, eval_batches = true, anomaly = true, quiet = true }

-- The options that go to each run, and those of them that can be varied.
local TRAINING, VARIABLE = {}, { precision = true }

---The command's options.
compare.groups = flags.groups(OWN, function(key, heading)
  TRAINING[key] = WATCHING[key] or not LEFT_OUT[heading] or nil
  VARIABLE[key] = key ~= "quiet" and key ~= "anomaly" and TRAINING[key] or nil
  return TRAINING[key]
end)

local function with_paths(given)
  local options, out = arguments.merged(given), given.out
  options.html = given.html or (out and out .. "/" or "") .. "compare.html"
  options.json, options.csv = given.json or out and out .. "/results.json", given.csv or out and out .. "/results.csv"
  for _, key in ipairs({ "html", "json", "csv" }) do
    if options[key] then files.check_writable(options[key], out) end
  end
  for _, key in ipairs({ "save_every", "keep_models" }) do
    if given[key] and not out then raise("%s does nothing without --out", flags.spelled(key)) end
  end
  if (given.jobs or 1) > 1 and dist.size() > 1 then
    raise("--jobs cannot go with a launcher, whose ranks share each run")
  end
  return options
end

-- ---- Training what is missing ----

---The device of each process.
local function devices_for(options, runs)
  local device, list = flags.device(options.device), {}
  local cards = device == "cuda" and dist.size() == 1 and tp.device_count("cuda") or 0
  for i = 1, math.min(options.jobs or math.max(cards, 1), runs) do
    list[i] = cards > 1 and "cuda:" .. (i - 1) % cards or device
  end
  return list
end

---The jobs in their order, but with those that can share a compiled step side by side.
local function side_by_side(jobs)
  local groups, by_key, list = {}, {}, {}
  for _, job in ipairs(jobs) do
    local key = reuse.key(job.given)
    if not by_key[key] then by_key[key], groups[#groups + 1] = {}, key end
    table.insert(by_key[key], job)
  end
  for _, key in ipairs(groups) do
    for _, job in ipairs(by_key[key]) do
      list[#list + 1] = job
    end
  end
  return list
end

local function train_missing(sweep, shared, devices)
  sweep.jobs = side_by_side(sweep.jobs)
  local pids, path = {}, sweep.folder .. "/.plan.json"
  if devices[2] then fs.write(path, json.encode(sweep)) end
  core.finally(function(ok)
    processes.wait(pids, not ok)
    if devices[2] then fs.remove(path) end
  end, function()
    local threads = math.max(1, math.floor(C.tp_thread_count() / #devices))
    for i = 2, #devices do
      local code = ('require("taper.lab.worker").main(%q, %q, %.6f)'):format(path, devices[i], (i - 1) / #devices)
      pids[i - 1] = processes.start(code, threads)
    end
    worker.run(sweep, shared, devices[1], 0)
  end)
  if devices[2] then worker.run(sweep, shared, devices[1], 0) end -- the run of any process that died
end

---Lists the runs that are missing, and warns of those that an earlier sweep made from other files.
local function find_missing(sweep, trials)
  local seen, earlier, outdated, total = {}, {}, 0, 0
  for _, name in ipairs(fs.list(sweep.folder)) do
    earlier[name:gsub("%-%x+$", "")] = true
  end
  for _, trial in ipairs(trials) do
    for _, job in ipairs(trial.jobs) do
      if not seen[job.name] and worker.prepare(sweep, job) then
        sweep.jobs[#sweep.jobs + 1] = job
        local is_outdated = earlier[job.name:gsub("%-%x+$", "")] and not fs.kind(sweep.folder .. "/" .. job.name)
        outdated = outdated + (is_outdated and 1 or 0)
      end
      seen[job.name], total = true, total + 1
    end
  end
  if outdated > 0 then
    core.warn("the data or a file has changed, so %s in %s will be trained anew",
      text.count(outdated, "run"), sweep.folder)
  end
  return total
end

-- ---- Reports ----

---Gives each trial its runs. Returns the first that failed, and the seconds in the steps that were trained just now.
local function gather(sweep, trials)
  local fresh, first_fault, seconds = {}, nil, 0
  for _, job in ipairs(sweep.jobs) do
    fresh[job.name] = true
  end
  for _, trial in ipairs(trials) do
    trial.runs = {}
    for i, job in ipairs(trial.jobs) do
      local run = worker.result(sweep, job) or raise("%s: another process is still training it", job.title)
      if fresh[job.name] then seconds, fresh[job.name] = seconds + (run.step_seconds or 0), nil end
      first_fault = first_fault or run.failed and ("%s failed: %s"):format(job.title, run.failed)
      run.folder, trial.runs[i] = sweep.options.out and sweep.folder .. "/" .. job.name, run
    end
    trial.jobs = nil
  end
  return first_fault, seconds
end

local function write_reports(options, trials, command)
  if options.json then fs.write(options.json, json.encode(trials) .. "\n") end
  if options.csv then fs.write(options.csv, summary.csv(trials)) end
  fs.write(options.html, report.page(trials, command, summary.hardware(trials)))
end

local function sweep_in(folder, trials, shared, options, started, command)
  local sweep = { folder = folder, jobs = {}, options = options }
  local total = find_missing(sweep, trials)
  dist.barrier()
  local devices = devices_for(options, #sweep.jobs)
  if #sweep.jobs < total and not options.quiet and dist.rank() == 0 then
    io.stderr:write(("%d of %s are done already\n"):format(total - #sweep.jobs, text.count(total, "run")))
  end
  if devices[1] then train_missing(sweep, shared, devices) end
  if signals.pending() ~= 0 or dist.rank() > 0 then return { trials = {} } end
  local fault, step_seconds = gather(sweep, trials)
  summary.pair(trials)
  write_reports(options, trials, command)
  local seconds = C.tp_clock() - started
  local share = devices[1] and step_seconds / (seconds * #devices)
  return { trials = trials, page = options.html, seconds = seconds, trained = #sweep.jobs, step_share = share,
    fault = fault }
end

local function in_folder(out, ...)
  if out then
    fs.mkdir(out .. "/runs")
    if dist.rank() > 0 then return sweep_in(out .. "/runs", ...) end
    return fs.holding(out, sweep_in, out .. "/runs", ...)
  end
  local scratch = fs.scratch_folder()
  return core.finally(function() fs.remove(scratch) end, sweep_in, scratch, ...)
end

---@class taper.lab.Comparison
---@field trials taper.Trial[]
---@field page string the path of the page
---@field seconds number of wall time
---@field trained integer the runs that were missing
---@field step_share? number of that time in their training steps: each run's steps times its median step
---@field fault? string the error of the first run that failed

---@param given table<string, any>
---@param command? string what was typed, for the page
---@return taper.lab.Comparison
function compare.run(given, command)
  local started = C.tp_clock()
  given = flags.check("lab.compare", given, compare.groups)
  local grid, options, base = plan.grid(given, VARIABLE), with_paths(given), {}
  for key in pairs(TRAINING) do
    base[key] = given[key]
  end
  local shared = worker.shared(options)
  local trials = plan.trials(grid, base, shared)
  options.vary, options.precision = nil, nil
  return signals.deferred(in_folder, options.out, trials, shared, options, started, command or "tp.lab.compare")
end

---The table and the lines under it that the command prints.
---@param comparison taper.lab.Comparison
---@return string table, string notes
function compare.text(comparison)
  local notes = { summary.legend(comparison.trials) }
  if comparison.step_share then
    notes[2] = ("%s in %s, %.0f%% of it in training steps."):format(text.count(comparison.trained, "run"),
      text.time(comparison.seconds), 100 * comparison.step_share)
  end
  notes[#notes + 1] = "The curves and each layer's statistics are in " .. utf8.printable(comparison.page)
  return summary.tabulate(comparison.trials), table.concat(notes, "\n")
end

return compare
