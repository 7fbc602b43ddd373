-- tp.train.fit: its options and their checks.
local Run = require "taper.train.run"
local arguments = require "taper.internal.arguments"
local checkpoint = require "taper.train.checkpoint"
local core = require "taper.internal.core"
local dist = require "taper.dist"
local files = require "taper.train.files"
local modes = require "taper.tensor.modes"
local signals = require "taper.train.signals"
local sources = require "taper.train.sources"

local raise, OPTIONAL = core.raise, arguments.OPTIONAL

local train = { checkpoint_header = checkpoint.header }

---@class taper.train.Options
---@field model taper.nn.Module
---@field data taper.Loader or any object whose `next` method gives a batch: inputs, then targets
---@field optimizer taper.optim.Optimizer
---@field steps integer
---@field loss? fun(output: taper.Tensor, ...): taper.Tensor gets the rest of the batch too; nn.cross_entropy by default
---@field objective? fun(model: table, ...): taper.Tensor instead of `loss`: from the model and a batch to the loss
---@field precision? string|table a name such as "bf16" or "hif8", or a recipe; "fp32" by default.
---"nvfp4+bf16@0.9" switches at that share of the steps
---@field clip? number the most that the gradients' joint norm may be
---@field balance_loss? number the weight of the balancing loss of each nn.Experts, which the logged loss leaves out
---@field router_z_loss? number likewise of its z loss
---@field bias_rate? number how far each step moves the bias of an nn.Experts that has `balance_bias`
---@field accumulate? integer batches in a step
---@field count? fun(...): number|taper.Tensor how many targets of a batch the loss averages over, if it masks any
---@field shard? "optimizer"|"weights" this and the next are as in tp.dist.parallel
---@field gradient_dtype? "float32"|"bfloat16"
---@field compile? table options of tp.compile for the step
---@field validation? taper.Loader measured every `eval_every` steps and at the end
---@field eval_every? integer
---@field eval_batches? integer the most batches of `validation` to measure
---@field sample? fun(model: table, step: integer): string called every `sample_every` steps and at the end
---@field sample_every? integer
---@field monitor? boolean gathers each layer's statistics every `monitor_every` steps and at the end
---@field monitor_every? integer `eval_every` by default
---@field allow_divergence? boolean a run that diverges ends with `diverged` in its result, not with an error
---@field anomaly? boolean stops at the first op that gives inf or NaN, and names it; slow
---@field log? string the path of a JSON Lines file
---@field log_every? integer steps between its lines; 1 by default
---@field tensorboard? string a folder for event files
---@field on_record? fun(record: taper.train.Record) called for each step, a few steps late on a GPU
---@field quiet? boolean prints nothing
---@field out? string a folder for the checkpoint, which is saved at the end, and before a signal ends the run
---@field save_every? integer
---@field save_at_end? boolean with false, only a run that is cut short leaves a checkpoint
---@field resume? string a folder whose checkpoint to go on from
---@field allow_changes? boolean resumes even with other data, another precision or an edited file
---@field sources? table<string, string> paths of Lua files by role, such as {model = "net.lua"}, that a resume checks
---@field stop_at? integer ends early at this step, as an interruption would
---@field notes? table stored as JSON in the checkpoint, and on the log's first line

---@class taper.train.Result
---@field step integer the last one
---@field history {step: integer, loss: number}[]
---@field validation {step: integer, loss: number}[]
---@field val_loss? number the latest
---@field skipped integer
---@field step_ms? number the median
---@field peak_bytes integer
---@field monitor? table[] the latest statistics
---@field recipe? taper.amp.Recipe that of the last step, with what it has learned
---@field diverged? string why the run was given up
---@field write_error? string why the log or TensorBoard lacks some records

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
---@nodoc
---@param options taper.train.Options
---@param traces? table
---@return taper.train.Result
function train.fit_(options, traces)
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

---Trains a model. Each step is one compiled function that never waits for the host, and a step whose loss or gradient
---is not finite changes nothing. Under mpirun or srun the ranks share the work. Ctrl-C, SIGTERM, SIGHUP and a closed
---pipe take effect after the step, once the checkpoint is saved.
---@param options taper.train.Options
---@return taper.train.Result
function train.fit(options) return train.fit_(options) end

return arguments.strict(train)
