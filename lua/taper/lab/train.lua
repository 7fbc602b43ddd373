-- tp.lab.train, which is `taper train`: one experiment, with its checkpoint, its model and its page.
local Curves = require "taper.lab.curves"
local Experiment = require "taper.lab.experiment"
local Outputs = require "taper.io.outputs"
local arguments = require "taper.internal.arguments"
local checkpoint = require "taper.train.checkpoint"
local core = require "taper.internal.core"
local dist = require "taper.dist"
local file = require "taper.io.file"
local files = require "taper.train.files"
local fit = require("taper.train").fit
local flags = require "taper.lab.flags"
local fs = require "taper.io.fs"
local json = require "taper.io.json"
local models = require "taper.models"
local provenance = require "taper.lab.provenance"
local report = require "taper.lab.report"
local signals = require "taper.train.signals"
local team = require "taper.dist.team"
local text = require "taper.internal.text"
local tp = require "taper.tensor"
local tuning = require "taper.lab.tuning"
local utf8 = require "taper.internal.utf8"

local C = core.C

local REFRESH_SECONDS, REFRESH_SHARE = 5, 0.01 -- the page takes at most that share of the time

local function outputs_of(options)
  local page = { option = "--html", path = options.html, is_earlier = report.is_page }
  local packed = { option = "--out", path = options.out and options.out .. "/" .. tuning.PACKED, names = Outputs.MODEL }
  function packed.is_earlier() return fs.kind(checkpoint.path(options.out)) ~= nil end
  return files.outputs(options, { page, packed })
end

local function spare_inputs(experiment, outputs)
  local options = experiment.options
  outputs:spare("--data", experiment.corpus and experiment.corpus.files or experiment.given.data)
  local beside, inputs = outputs_of({ log = options.log, html = options.html }), provenance.inputs(options)
  beside:spare("--resume", options.resume and checkpoint.path(options.resume))
  beside:spare("--tokenizer", inputs.tokenizer)
  -- The tokenizer may come from the run's own folder, since saving it there again changes nothing.
  if inputs.tokenizer and fs.same(file.split(inputs.tokenizer) .. ".", options.out) then inputs.tokenizer = nil end
  provenance.spare(outputs, inputs)
end

local function announce(experiment)
  local options, corpus = experiment.options, experiment.corpus
  local line = ("%s (%s parameters) in %s on %s"):format(options.init or options.model,
    text.short(experiment.parts.model:num_parameters()), options.precision, tp.get_default_device())
  if dist.size() > 1 then line = ("%s x %d ranks"):format(line, dist.size()) end
  if corpus then
    local sequences = options.batch * options.accumulate * dist.size()
    line = ("%s; %s tokens of data, %d x %d a step"):format(line, text.short(corpus:count()), sequences, options.length)
  elseif not experiment.own_data then
    line = line .. "; the loss is of the records' completions"
  end
  print(utf8.printable(line))
  io.stdout:flush()
end

---Makes the run write its page now and then. Gives the function that writes it for the last time.
local function keep_page(options, settings, notes)
  local curves, due = nil, 0
  local function write(running)
    local run = arguments.merged(curves or Curves.new(), { seed = options.seed })
    local trials = { { precision = options.precision, runs = { run } } }
    local subject = ("%s in %s"):format(options.init or options.model, options.precision)
    local page = { title = "Training", refresh = running, table = false }
    fs.write(options.html, report.page(trials, subject, notes.hardware, page))
  end
  function settings.on_record(record)
    -- The log of a resumed run has been cut back to its checkpoint by now, and may have this record already.
    curves = curves or options.resume and options.log and Curves.read(options.log, record.step - 1) or Curves.new()
    Curves.add(curves, record)
    local started = C.tp_clock()
    if started < due then return end
    local written, why = pcall(write, REFRESH_SECONDS)
    if not written then core.warn("the page was not refreshed: %s", why) end
    due = C.tp_clock() + math.max(REFRESH_SECONDS, (C.tp_clock() - started) / REFRESH_SHARE)
  end
  return function()
    if curves then write(nil) end
  end
end

---Merges the adapters. Packed layers become plain ones for that, which a run with split weights splits too.
local function merge_adapters(model, shard)
  if shard ~= "weights" then return models.merge_lora(model) end
  dist.parallel(dist.build(models.merge_lora, model), { shard = shard })
end

---Writes the families that transformers knows as a Hugging Face folder. Other models are opened from the checkpoint.
local function export(experiment, recipe)
  local options, model, tokenizer = experiment.options, experiment.parts.model, experiment.tokenizer
  if not (flags.is_file(options.model) or model:is_a(models.Modern)) then
    if options.lora then merge_adapters(model, options.shard) end
    models.save(options.out, model, { tokenizer = tokenizer })
    if team.leads() then tuning.export(experiment, recipe) end
  elseif tokenizer and team.leads() then
    tokenizer:save(options.out)
  end
end

local function train_and_save(experiment)
  local options, settings, leads = experiment.options, experiment:settings(), dist.rank() == 0
  local notes = (options.out or options.log or options.html) and provenance.of(experiment)
  settings.notes = (options.out or options.log) and notes
  local finish_page = options.html and leads and keep_page(options, settings, notes)
  if not options.quiet and leads then announce(experiment) end
  local trained, result = pcall(fit, settings)
  if not trained then
    if finish_page then pcall(finish_page) end
    error(result, 0)
  end
  if options.out and leads then json.save(options.out .. "/run.json", notes) end
  local signalled = result.step < options.steps and select(2, team.sum(signals.pending())) > 0 -- on any rank
  if options.out and not signalled and (leads or options.shard == "weights") then export(experiment, result.recipe) end
  if finish_page then finish_page() end
  return arguments.merged(result, { model = settings.model })
end

local function run(options, given)
  local outputs = outputs_of(options)
  local experiment = Experiment.new(options, given, { outputs = outputs, exclude = outputs:own() })
  spare_inputs(experiment, outputs)
  if options.html then files.check_writable(options.html, options.out) end
  return signals.deferred(files.holding, options, train_and_save, experiment)
end

---@param given table<string, any>
---@return taper.train.Result
return function(given)
  given = flags.check("lab.train", given)
  local options = flags.resolve(given)
  if options.out and not fs.same(options.out, options.resume) and fs.kind(options.out .. "/config.json") then
    core.raise("%s holds a model already; resume it, remove it, or choose another folder", options.out)
  end
  return Experiment.within(options, run, options, given)
end
