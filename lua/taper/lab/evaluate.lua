-- tp.lab.evaluate, which is `taper eval`: a trained model's loss in each of several precisions.
local Experiment = require "taper.lab.experiment"
local Outputs = require "taper.io.outputs"
local Step = require "taper.train.step"
local Subject = require "taper.lab.subject"
local amp = require "taper.amp"
local calibration = require "taper.amp.calibration"
local core = require "taper.internal.core"
local flags = require "taper.lab.flags"
local fs = require "taper.io.fs"
local hif8 = require "taper.models.hif8"
local models = require "taper.models"
local setup = require("taper.amp.setup").setup

local raise = core.raise

local evaluate = {}

local CALIBRATED = "hif8-calibrated"

---The command's options.
evaluate.groups = { Subject.OPTIONS, Subject.DATA, { "Measuring",
  { "precision A,B,...", "those of taper train, and " .. CALIBRATED .. " (default: fp32)", list = true },
  { "tokens N", "use only this many, from the start", flags.COUNT },
  { "calibration PATH", "the data to calibrate on, which " .. CALIBRATED .. " needs" },
  { "calibration-tokens N", "use only this many of it (default: 1024)", flags.COUNT },
  { "save DIR", "write the model there with one-byte HiF8 weights; calibrated, with --calibration" },
} }

---Checks every name before the model is loaded. The calibrated one is filled in later.
local function precisions_of(options, outputs)
  local list, calibrated = {}, false
  for i, name in ipairs(flags.list(options.precision or "fp32")) do
    if name == CALIBRATED and not options.calibration then
      raise("%s needs --calibration with some other text", name)
    end
    if flags.is_file(name) then outputs:spare("--precision", name) end
    list[i] = name == CALIBRATED and { name = name } or setup(name)
    calibrated = calibrated or name == CALIBRATED
  end
  if options.calibration_tokens and not options.calibration then raise("--calibration-tokens needs --calibration") end
  if options.calibration and not (options.save or calibrated) then
    raise("--calibration does nothing without --save or the precision %s", CALIBRATED)
  end
  return list
end

local function first_ids(corpus, most)
  return corpus:tokens(1, math.min(corpus:count(), most or math.huge), { device = "cpu" })
end

---A language model's loss on every token of the text but the first.
local function on_text(subject, options)
  local ids, decoder = subject:check_ids(first_ids(subject:corpus("data"), options.tokens), "data"), subject:decoder()
  return function(precision)
    local perplexity = amp.autocast(precision.autocast or { enabled = false }, models.perplexity, decoder, ids,
      { length = options.length })
    return math.log(perplexity), perplexity
  end, ids:numel()
end

---The mean of a model file's own objective over one epoch.
local function on_batches(subject, options)
  if options.tokens and subject.parts.data then
    raise("--tokens cannot go with %s, which has data of its own", options.model)
  end
  local settings = { model = subject.model, objective = Experiment.objective(subject.parts),
    count = subject.parts.count }
  settings.validation, settings.device, settings.accumulate = subject:loader(options.tokens), options.device, 1
  return function(precision)
    local step = Step.new(settings, precision)
    return step:aside(step.validate, step)
  end
end

---@class taper.lab.Evaluation
---@field tokens? integer
---@field device string
---@field [integer] {precision: string, loss: number, perplexity?: number}

local function run(source, options)
  local function has_model() return fs.kind(options.save .. "/" .. hif8.WEIGHTS) ~= nil end
  local folder = { option = "--save", path = options.save, names = Outputs.MODEL, is_earlier = has_model }
  local outputs = Outputs.new({ folder })
  local list, subject = precisions_of(options, outputs), Subject.open(source, options, outputs)
  local parts, model = subject.parts, subject.model --[[@as taper.models.Decoder]]
  if parts.read and (options.save or options.calibration) then
    raise("--save and --calibration are for the built-in models; for yours, see tp.precision.calibrate")
  end
  local measure, tokens = ((parts.data or parts.objective or parts.loss) and on_batches or on_text)(subject, options)
  local sample = options.calibration and first_ids(subject:corpus("calibration"), options.calibration_tokens or 1024)
  local scales = sample and models.calibrate(model, subject:check_ids(sample, "calibration"),
    { length = options.length })
  local results = { tokens = tokens, device = model:parameters()[1]:device() }
  for i, precision in ipairs(list) do
    if precision.name == CALIBRATED then precision = setup(calibration.calibrated(scales)) end
    local loss, perplexity = measure(precision)
    results[i] = { precision = precision.name, loss = loss, perplexity = perplexity }
  end
  if options.save then
    fs.mkdir(options.save)
    fs.holding(options.save, models.save, options.save, models.to_hif8(model, scales),
      { tokenizer = subject.tokenizer })
  end
  return results
end

---@param source string
---@param given table<string, any>
---@return taper.lab.Evaluation
function evaluate.run(source, given)
  local options = flags.check("lab.evaluate", given, evaluate.groups)
  options.device = flags.device(options.device)
  return Experiment.within(options, run, source, options)
end

return evaluate
