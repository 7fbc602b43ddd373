-- Training the runs of a sweep. Each process goes through the whole list and takes the runs whose folder it can lock,
-- so several share the work without messages, and each reads the data and loads a kernel only once.
local Curves = require "taper.lab.curves"
local Experiment = require "taper.lab.experiment"
local Outputs = require "taper.io.outputs"
local arguments = require "taper.internal.arguments"
local checkpoint = require "taper.train.checkpoint"
local core = require "taper.internal.core"
local digest = require "taper.io.digest"
local dist = require "taper.dist"
local file = require "taper.io.file"
local fit = require "taper.train.fit"
local flags = require "taper.lab.flags"
local fs = require "taper.io.fs"
local json = require "taper.io.json"
local provenance = require "taper.lab.provenance"
local report = require "taper.lab.report"
local reuse = require "taper.lab.reuse"
local signals = require "taper.train.signals"
local summary = require "taper.lab.summary"
local tp = require "taper.tensor"
local utf8 = require "taper.internal.utf8"

local C, merged = core.C, arguments.merged

local worker = {}

local LOG, RESULT, FAULT = "/log.jsonl", "/result.json", "/error.txt"
local RUN_FILES = { ["log.jsonl"] = true, ["result.json"] = true, ["error.txt"] = true,
  ["checkpoint.safetensors"] = true }
local FIGURES = { "step", "val_loss", "skipped", "step_ms", "peak_bytes", "diverged" } -- of fit's result
local MONITORED_STEPS = 10

---What the processes of a sweep are told.
---@class taper.lab.Sweep
---@field folder string holds a folder for each run
---@field jobs taper.lab.Job[] those that are missing
---@field options table<string, any> of tp.lab.compare, with the paths of its outputs

---The outputs of a sweep, and the test for what its data folder holds of them.
---@param options {html?: string, json?: string, csv?: string, out?: string}
---@return taper.lab.Shared
function worker.shared(options)
  local outputs = Outputs.new({
    { option = "--html", path = options.html, is_earlier = report.is_page },
    { option = "--json", path = options.json, is_earlier = summary.is_json },
    { option = "--csv", path = options.csv, is_earlier = summary.is_csv },
  })
  local own = outputs:own()
  local function exclude(path)
    local folder, name = file.split(path)
    return own(path) or options.out and RUN_FILES[name] and fs.same(folder .. "..", options.out .. "/runs")
  end
  return { outputs = outputs, exclude = exclude }
end

-- ---- A run's folder ----

---The stored result of a run, or the error that it ended with as `failed`; nil if it is still to do.
---@param sweep taper.lab.Sweep
---@param job taper.lab.Job
---@return table?
function worker.result(sweep, job)
  local folder = sweep.folder .. "/" .. job.name
  if fs.kind(folder .. FAULT) then
    return merged(merged(Curves.new(), job.record), { seed = job.given.seed, failed = fs.read(folder .. FAULT) })
  end
  if not fs.kind(folder .. RESULT) then return nil end
  local result = json.load(folder .. RESULT)
  if type(result) ~= "table" or type(result.history) ~= "table" or type(result.options) ~= "table" then
    file.refuse(folder .. RESULT, "it is not the result of a run; remove it to train that run again")
  end
  return result
end

---Whether a run is still to do. One that failed is tried again, and so is one whose weights are wanted but gone.
---@param sweep taper.lab.Sweep
---@param job taper.lab.Job
---@return boolean
function worker.prepare(sweep, job)
  local folder = sweep.folder .. "/" .. job.name
  if dist.rank() == 0 then fs.remove(folder .. FAULT) end
  local result = not fs.kind(folder .. FAULT) and worker.result(sweep, job)
  if result and (result.diverged or not sweep.options.keep_models or fs.kind(checkpoint.path(folder))) then
    return false
  end
  if dist.rank() == 0 then fs.remove(folder .. RESULT) end
  return true
end

-- ---- Training ----

local function refuse_edits(record)
  for _, each in pairs(record.files) do
    if flags.is_file(each.path) and digest.file(each.path) ~= each.xxh128 then
      file.refuse(each.path, "it was edited after the sweep began")
    end
  end
end

local function settings_for(experiment, sweep, job, folder)
  local settings, options = experiment:settings(), sweep.options
  settings.quiet, settings.allow_divergence, settings.log = true, true, folder .. LOG
  local every = options.monitor_every or math.max(2, math.ceil(settings.steps / MONITORED_STEPS))
  if job.watched and every > 0 then settings.monitor, settings.monitor_every = true, every end
  if options.out and settings.data.state_dict then
    settings.out, settings.save_at_end = folder, options.keep_models or false
    settings.save_every, settings.resume = options.save_every or 5000, fs.kind(checkpoint.path(folder)) and folder
  end
  return settings
end

local function train(sweep, job, given, shared)
  local started, folder, options = C.tp_clock(), sweep.folder .. "/" .. job.name, flags.resolve(given)
  refuse_edits(job.record)
  local key = reuse.key(given)
  local kept = shared.kept and shared.kept.key == key and shared.kept or nil
  shared.kept = nil
  core.collect()
  tp.reset_peak_memory()
  local settings = settings_for(Experiment.new(options, given, shared), sweep, job, folder)
  kept = reuse.apply(kept, settings, options)
  settings.notes = merged(job.record, { hardware = provenance.hardware(options.device) })
  local outcome = fit(settings, kept)
  if kept and not outcome.diverged then
    kept.key, kept.peak_bytes = key, kept.peak_bytes or outcome.peak_bytes -- later ones also hold the monitor's memory
    shared.kept, outcome.peak_bytes = kept, kept.peak_bytes
  end
  if outcome.write_error then core.raise("%s", outcome.write_error) end
  if dist.rank() > 0 or outcome.step < settings.steps and not outcome.diverged then return end
  local result = merged(Curves.read(settings.log), settings.notes)
  for _, name in ipairs(FIGURES) do
    result[name] = outcome[name]
  end
  result.seed, result.device, result.seconds = given.seed, options.device, C.tp_clock() - started
  result.step_seconds = #outcome.history * (outcome.step_ms or 0) / 1000
  summary.conclude(result)
  fs.write(folder .. RESULT, json.encode(result) .. "\n")
  if not sweep.options.keep_models then fs.remove(checkpoint.path(folder)) end
  return result
end

---An error in one run, such as a lack of memory, leaves the others to go on.
local function attempt(sweep, job, shared, device)
  local folder = sweep.folder .. "/" .. job.name
  if dist.size() == 1 and (fs.kind(folder .. RESULT) or fs.kind(folder .. FAULT)) then return end
  local given = merged({ device = device }, job.given)
  local trained, result = pcall(Experiment.within, given, train, sweep, job, given, shared)
  if not trained then
    if dist.size() > 1 then error(result, 0) end
    result = { failed = tostring(result):gsub("^[^\n]-taper/cli/main%.lua:%d+: ", "") }
    fs.write(folder .. FAULT, result.failed)
  end
  if result and not sweep.options.quiet then
    io.stderr:write(utf8.printable(("%s: %s"):format(job.title, summary.outcome(result))) .. "\n")
  end
end

local function claim(sweep, job, ...)
  if dist.rank() > 0 then return attempt(sweep, job, ...) end
  local folder, entered = sweep.folder .. "/" .. job.name, false
  fs.mkdir(folder)
  local done, why = pcall(fs.holding, folder, function(...)
    entered = true
    attempt(sweep, job, ...)
  end, ...)
  if not done and (entered or dist.size() > 1) then error(why, 0) end
end

---Trains the runs that no other process takes, until a signal comes. Processes start at different places in the list,
---so that they do not all compile the same kernels at once.
---@param sweep taper.lab.Sweep
---@param shared taper.lab.Shared
---@param device string
---@param start number from 0 up to 1
function worker.run(sweep, shared, device, start)
  local count = #sweep.jobs
  for i = 0, count - 1 do
    if signals.pending() ~= 0 then return end
    claim(sweep, sweep.jobs[(math.floor(start * count) + i) % count + 1], shared, device)
  end
end

---The work of a further process.
---@param path string of the sweep as JSON
---@param device string
---@param start number
function worker.main(path, device, start)
  local sweep = json.load(path)
  signals.deferred(worker.run, sweep, worker.shared(sweep.options), device, start)
end

return worker
