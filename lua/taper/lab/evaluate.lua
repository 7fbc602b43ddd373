-- tp.lab.evaluate, which is `taper eval`: a trained model's loss, divergence and accuracy in several precisions.
local Experiment = require "taper.lab.experiment"
local Outputs = require "taper.io.outputs"
local Progress = require "taper.internal.progress"
local Step = require "taper.train.step"
local Subject = require "taper.lab.subject"
local amp = require "taper.amp"
local arguments = require "taper.internal.arguments"
local calibration = require "taper.amp.calibration"
local choices = require "taper.lab.choices"
local compare = require("taper.models.evaluate").compare
local compile = require("taper.compile").compile
local core = require "taper.internal.core"
local flags = require "taper.lab.flags"
local fs = require "taper.io.fs"
local hif8 = require "taper.models.hif8"
local models = require "taper.models"
local setup = require("taper.amp.setup").setup
local tp = require "taper.tensor"

local raise = core.raise

local evaluate = {}

local CALIBRATED = "hif8-calibrated"

---The command's options.
evaluate.groups = { Subject.OPTIONS, Subject.DATA, { "Measuring",
  { "precision A,B,...", "those of taper train, and " .. CALIBRATED .. " (default: fp32)", list = true },
  { "tokens N", "use only this many, from the start", flags.COUNT },
  { "reference NAME", "also give the divergence from the model in this precision, and how often both agree" },
  { "reference-model MODEL", "or from this model, such as the original of a quantised one; in fp32 by default" },
  { "choices FILE", "also give the accuracy on these questions: JSON Lines in HellaSwag's or ARC's shape" },
  { "calibration PATH", "the data to calibrate on, which " .. CALIBRATED .. " needs" },
  { "calibration-tokens N", "use only this many of it (default: 1024)", flags.COUNT },
  { "save DIR", "write the model there with one-byte HiF8 weights, and measure that; calibrated, with --calibration" },
} }

---The precision whose model --save writes, which is always among those measured.
local function saved_precision(options, names)
  local wanted, other = options.calibration and CALIBRATED or "hif8", nil
  for _, name in ipairs(names) do
    if name == wanted then return wanted end
    other = other or name ~= CALIBRATED and name ~= "hif8" and setup(name).recipe and name
  end
  if other then
    raise("--save writes HiF8 weights, which is not what %s measures; use taper quantize --precision %s --out DIR",
      other, other)
  end
  names[#names + 1] = wanted
  return wanted
end

---Checks every name before the model is loaded. The calibrated one is filled in later.
local function precisions_of(options, outputs)
  local names, list, calibrated = flags.list(options.precision or "fp32"), {}, false
  local saved = options.save and saved_precision(options, names)
  for i, name in ipairs(names) do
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
  return list, saved
end

local function under(precision, fn, ...) return amp.autocast(precision.autocast or { enabled = false }, fn, ...) end

local function logits_of(decoder, precision)
  local forward = compile(function(ids) return decoder(ids) end)
  return function(ids) return tp.no_grad(under, precision, forward, ids) end
end

---The function from ids to the reference's logits.
local function reference_of(subject, options)
  local precision, other = setup(options.reference or "fp32"), subject
  if options.reference_model then
    other = Subject.open(options.reference_model, { tokenizer = options.tokenizer }, subject.outputs)
    if other.vocab ~= subject.vocab then
      raise("%s has %d ids, but the model has %d", options.reference_model, other.vocab, subject.vocab)
    end
  end
  local name = options.reference_model and ("%s in %s"):format(options.reference_model, precision.name)
  return logits_of(other:decoder(), precision), name or precision.name
end

---A language model's loss on every token of the text but the first.
local function on_text(subject, options, results)
  local ids, decoder = subject:first_ids("data", options.tokens), subject:decoder()
  local windows, reference = { length = options.length }, nil
  if options.reference or options.reference_model then reference, results.reference = reference_of(subject, options) end
  results.tokens = ids:numel()
  return function(precision)
    local found = reference and compare(decoder, ids, windows, logits_of(decoder, precision), reference)
      or { perplexity = under(precision, models.perplexity, decoder, ids, windows) }
    local loss = math.log(found.perplexity)
    return { loss = loss, perplexity = found.perplexity, divergence = found.divergence, agreement = found.agreement }
  end
end

---The mean of a model file's own objective over one epoch.
local function on_batches(subject, options)
  if options.reference or options.reference_model then
    raise("a reference is for language models, but %s has a loss or data of its own", options.model)
  end
  if options.tokens and subject.parts.data then
    raise("--tokens cannot go with %s, which has data of its own", options.model)
  end
  local settings = { model = subject.model, objective = Experiment.objective(subject.parts),
    count = subject.parts.count }
  settings.validation, settings.device, settings.accumulate = subject:loader(options.tokens), options.device, 1
  return function(precision)
    local step = Step.new(settings, precision)
    return { loss = step:aside(step.validate, step) }
  end
end

---The accuracy on multiple-choice questions.
local function on_questions(subject, questions, precisions)
  local progress, done = Progress.new(io.stderr, #questions * precisions), 0
  local function describe(name)
    return ("%s: question %d of %d"):format(name, (done - 1) % #questions + 1, #questions)
  end
  return function(precision)
    return core.finally(function() progress:close() end, under, precision, choices.score, subject, questions, function()
      done = done + 1
      progress:show(done, describe, precision.name)
    end)
  end
end

---@class taper.lab.Measurement: taper.lab.Accuracy
---@field precision string
---@field loss? number
---@field perplexity? number
---@field divergence? number from the reference: KL(reference || model), in nats a token
---@field agreement? number the share of tokens at which both find the same one likeliest

---@class taper.lab.Evaluation
---@field tokens? integer
---@field questions? integer
---@field device string
---@field reference? string
---@field saved? string the precision whose model was saved
---@field [integer] taper.lab.Measurement

---The options that questions do not use, and whether calibration does.
local TEXT_ONLY =
  { tokens = false, reference = false, reference_model = false, length = true, field = true, token_type = true }

---The functions from a precision to some of its figures.
local function measures_of(subject, options, results, questions, precisions)
  local parts, measures = subject.parts, {}
  if options.data or parts.data or not questions then
    local has_own = parts.data or parts.objective or parts.loss
    measures[1] = has_own and on_batches(subject, options) or on_text(subject, options, results)
  end
  for key, calibrates in pairs(not measures[1] and TEXT_ONLY or {}) do
    if options[key] and not (calibrates and options.calibration) then
      raise("%s is for the text of --data", flags.spelled(key))
    end
  end
  measures[#measures + 1] = questions and on_questions(subject, questions, precisions)
  return measures
end

local function run(source, options)
  local function has_model() return fs.kind(options.save .. "/" .. hif8.WEIGHTS) ~= nil end
  local folder = { option = "--save", path = options.save, names = Outputs.MODEL, is_earlier = has_model }
  local outputs = Outputs.new({ folder })
  local list, saved = precisions_of(options, outputs)
  local questions = options.choices and choices.read(options.choices, options.encoding)
  outputs:spare("--choices", options.choices)
  local subject = Subject.open(source, options, outputs)
  local parts, model = subject.parts, subject.model --[[@as taper.models.Decoder]]
  if parts.read and (options.save or options.calibration) then
    raise("--save and --calibration are for the built-in models; for yours, see tp.precision.calibrate")
  end
  local results = { device = model:parameters()[1]:device(), questions = questions and #questions, saved = saved }
  local measures = measures_of(subject, options, results, questions, #list)
  local sample = options.calibration and subject:first_ids("calibration", options.calibration_tokens or 1024)
  local scales = sample and models.calibrate(model, sample, { length = options.length })
  for i, precision in ipairs(list) do
    if precision.name == CALIBRATED then precision = setup(calibration.calibrated(scales)) end
    subject:restore_learned(precision)
    results[i] = { precision = precision.name }
    for _, measure in ipairs(measures) do
      results[i] = arguments.merged(results[i], measure(precision))
    end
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
