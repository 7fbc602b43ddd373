-- tp.train.fit: checks its options, and starts the run.
local Run = require "taper.train.run"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local dist = require "taper.dist"
local files = require "taper.train.files"
local modes = require "taper.tensor.modes"
local signals = require "taper.train.signals"
local sources = require "taper.train.sources"

local raise, OPTIONAL = core.raise, arguments.OPTIONAL

local KINDS = {
  model = "table", data = "table", optimizer = "table", validation = "table", notes = "table", compile = "table",
  loss = "function", objective = "function", count = "function", sample = "function", on_record = "function",
  log = "string", tensorboard = "string", out = "string", resume = "string", clip = "number", sources = "table",
  shard = "string", gradient_dtype = "string", balance_loss = "number", router_z_loss = "number", bias_rate = "number",
}
local COUNTS = {
  "steps", "accumulate", "eval_every", "eval_batches", "sample_every", "log_every", "save_every", "stop_at",
  "monitor_every",
}

local function parse(options)
  local defaults = { precision = OPTIONAL, monitor = false, anomaly = false, quiet = false, accumulate = 1 }
  defaults.allow_changes, defaults.allow_divergence, defaults.save_at_end = false, false, true
  for _, name in ipairs(COUNTS) do
    defaults[name] = defaults[name] or OPTIONAL
  end
  for name in pairs(KINDS) do
    defaults[name] = OPTIONAL
  end
  local settings = arguments.options("fit", options, defaults)
  for _, name in ipairs({ "model", "data", "optimizer", "steps" }) do
    if settings[name] == nil then raise("fit: the option %s is missing", name) end
  end
  for _, name in ipairs(COUNTS) do
    if arguments.integer("fit", name, settings[name] or 1) < 1 then raise("fit: %s must be at least 1", name) end
  end
  for name, kind in pairs(KINDS) do
    local value = settings[name]
    local callable = kind == "function" and type(value) == "table" and getmetatable(value)
    if value ~= nil and type(value) ~= kind and not callable then
      raise("fit: option %s must be a %s, not %s", name, kind, arguments.describe(value))
    end
  end
  return settings
end

local function need_method(settings, name, method, purpose)
  if settings[name] and type(settings[name][method]) ~= "function" then
    raise("fit: %s needs the method %s %s", name, method, purpose)
  end
end

-- An option, in words what it needs, and the options of which one must be set.
local NEEDS = {
  { "save_every", "a folder in out", "out" },
  { "notes", "a folder in out, or a log", "out", "log" },
  { "monitor_every", "monitor", "monitor" },
  { "allow_changes", "a folder in resume", "resume" },
  { "eval_every", "validation or monitor", "validation", "monitor" },
  { "eval_batches", "validation", "validation" },
  { "sample_every", "a function in sample", "sample" },
  { "log_every", "log or tensorboard", "log", "tensorboard" },
}

local function check(settings)
  need_method(settings, "model", "parameters", "of a module")
  need_method(settings, "optimizer", "applied_steps", "of an optimiser")
  need_method(settings, "data", "next", "of a loader")
  need_method(settings, "validation", "each", "of a loader")
  if settings.out then need_method(settings, "data", "state_dict", "for checkpoints") end
  if settings.resume then need_method(settings, "data", "load_state_dict", "for checkpoints") end
  if dist.size() > 1 then need_method(settings, "data", "split", "to run on several ranks") end
  for _, name in ipairs({ "balance_loss", "router_z_loss", "bias_rate" }) do
    if settings[name] then arguments.positive_number("fit", name, settings[name]) end
  end
  if settings.loss and settings.objective then raise("fit: give loss or objective, not both") end
  for _, need in ipairs(NEEDS) do
    local option, met = need[1], false
    for i = 3, #need do
      met = met or settings[need[i]]
    end
    if settings[option] and not met then raise("fit: %s needs %s", option, need[2]) end
  end
end

local function run(settings)
  files.spare_checkpoint(settings)
  local current = Run.new(settings)
  local result = core.finally(function() current.journal:close() end, current.train, current)
  result.write_error = current.journal.write_error
  return result
end

---train.fit, where `traces` keeps the compiled step for a later run of the same model, optimiser and precision.
---@param options taper.train.Options
---@param traces? table
---@return taper.train.Result
return function(options, traces)
  local settings = parse(options)
  settings.traces = traces
  check(settings)
  settings.sources = sources.paths(settings.sources, settings.precision)
  files.spare_inputs(settings)
  settings.log_every, settings.monitor_every = settings.log_every or 1, settings.monitor_every or settings.eval_every
  settings.device = settings.optimizer:parameters()[1]:device()
  settings.model:train()
  settings.optimizer:zero_grad()
  return signals.deferred(files.holding, settings, modes.with, "device", settings.device, run, settings)
end
