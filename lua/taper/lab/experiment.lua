-- From the options of `taper train` to what tp.train.fit needs: a model, loaders and an optimiser.
local Step = require "taper.train.step"
local architectures = require "taper.lab.architectures"
local completions = require "taper.data.completions"
local core = require "taper.internal.core"
local data = require "taper.data"
local dist = require "taper.dist"
local flags = require "taper.lab.flags"
local json = require "taper.io.json"
local models = require "taper.models"
local modes = require "taper.tensor.modes"
local optimizers = require "taper.lab.optimizers"
local sampling = require "taper.lab.sampling"
local saved = require "taper.lab.saved"
local shares = require "taper.internal.shares"
local tp = require "taper.tensor"
local tuning = require "taper.lab.tuning"

local raise = core.raise

local TUNING = { lr = 5e-5, warmup = 20, batch = 4 }
local LORA = { lr = 2e-4, warmup = 20 }
local LONGEST_DEFAULT = 1024
local SIZES = { "layers", "width", "heads", "vocab" }
local READING = { "field", "encoding", "token_type" }

---One training run, ready to start.
---@class taper.lab.Experiment
---@field options table<string, any> all of them, with the defaults that depend on the model
---@field given table<string, any> those that the user set
---@field parts taper.lab.Parts
---@field tokenizer? taper.Tokenizer
---@field corpus? taper.Corpus nil for completions, or if a model's file brings its own data
---@field optimizer taper.optim.Optimizer
---@field private shared taper.lab.Shared
local Experiment = {}
Experiment.__index = Experiment

---What the runs of one command share.
---@class taper.lab.Shared
---@field outputs taper.Outputs the command's files
---@field exclude fun(path: string): boolean picks those of them that a data folder holds
---@field kept? table the last run's compiled step
---@field [string] any tokenizers and corpora, so that a sweep reads each once

-- ---- Data ----

---@private
function Experiment:once(key, make)
  key = json.encode(key)
  self.shared[key] = self.shared[key] or { make() }
  return self.shared[key][1]
end

---@private
function Experiment:open_corpus()
  local options, reading = self.options, {}
  if not options.data then raise("there is nothing to train on; give --data PATH") end
  for _, key in ipairs(READING) do
    reading[key] = options[key]
  end
  self.corpus = self:once({ options.data, reading, options.tokenizer or options.init or false }, function()
    reading.tokenizer, reading.exclude = self.tokenizer, self.shared.exclude
    return data.open(options.data, reading)
  end)
  return self.corpus
end

---Whether the data is records with a prompt and a completion.
---@private
function Experiment:has_completions()
  local options = self.options
  local reading = { field = options.field, encoding = options.encoding, exclude = self.shared.exclude }
  return options.data ~= nil and completions.are_at(options.data, reading)
end

local function padded(vocab) return math.ceil(vocab / 128) * 128 end

-- Other tools' shards state no vocabulary, and are too large to scan. The sizes are of bytes, GPT-2, uint16, Llama 3.
local function vocab_of_shards(corpus)
  if corpus.vocab then return padded(corpus.vocab) end
  local largest = tp.scope(function()
    return corpus:tokens(1, math.min(corpus:count(), 2 ^ 20), { device = "cpu" }):max():item()
  end)
  for _, size in ipairs({ 256, 50304, 65536, 128256 }) do
    if largest < size then return size end
  end
  raise("the shards hold the token %d, from a vocabulary that is not known; give its size with --vocab", largest)
end

---@private
function Experiment:vocab_of_data()
  if self.tokenizer then return padded(self.tokenizer.size) end
  local corpus = self.options.data and not self:has_completions() and self:open_corpus()
  return corpus and corpus.kind == "shards" and vocab_of_shards(corpus) or 256
end

---@private
function Experiment:check_vocab()
  local options, tokenizer, corpus, vocab = self.options, self.tokenizer, self.corpus, self.options.vocab or 0
  corpus = corpus or { kind = "bytes" } -- completions are text
  if options.init and not (options.tokenizer or tokenizer) and corpus.kind == "bytes" and vocab > 256 then
    raise("%s has no tokenizer.json; name one with --tokenizer, or say --tokenizer bytes", options.init)
  end
  if tokenizer and options.vocab and tokenizer.size > vocab then
    raise("the tokenizer has %d ids, but the model only %d", tokenizer.size, vocab)
  end
  if options.sample > 0 and not tokenizer and corpus.kind == "shards" and vocab > 256 then
    raise("--sample needs the --tokenizer that made the shards")
  end
end

---@private
function Experiment:make_loaders()
  if self:has_completions() then
    self:check_vocab()
    local reading = { tokenizer = self.tokenizer, encoding = self.options.encoding, exclude = self.shared.exclude }
    local train, validation = tuning.loaders(self.options, self.given, reading)
    self.parts.data, self.parts.validation = train, self.parts.validation or validation
    return
  end
  local options, corpus = self.options, self:open_corpus()
  if corpus.held_out and (self.given.val_fraction or 0) > 0 then
    raise("--val-fraction cannot go with %s, which has validation shards of its own", options.data)
  end
  self:check_vocab()
  local train, held_out = corpus:split(options.val_fraction)
  local shape = { batch = options.batch, length = options.length, seed = options.seed, documents = options.documents }
  if train:count() <= options.length then
    raise("%s has %d tokens to train on, too few for --length %d", options.data, train:count(), options.length)
  end
  self.parts.data = data.windows(train, shape)
  if options.val_fraction == 0 or self.parts.validation then return end
  if held_out:count() <= options.length then
    return core.warn("there is no validation: the %d tokens held out do not fill one sequence", held_out:count())
  end
  self.parts.validation = data.windows(held_out, shape)
end

-- ---- The model ----

---@private
function Experiment:load_model()
  local options, given = self.options, self.given
  for _, key in ipairs(SIZES) do
    if given[key] and not given.resume then raise("--%s cannot go with --init, whose model has its own", key) end
  end
  local parts, run = saved.model(options.init, options)
  if run then tp.seed(options.seed) end
  if parts.read and options.lora then raise("--lora is for the built-in models and the published ones") end
  if not parts.read then tuning.prepare(parts.model, options) end
  local config = saved.limits(parts, run)
  for _, key in ipairs({ "model", unpack(SIZES) }) do
    options[key] = run and run[key] -- so that this run's checkpoint can be opened without the earlier one
  end
  options.length, options.vocab = options.length or math.min(config.context, LONGEST_DEFAULT), config.vocab
  options.batch = options.batch or TUNING.batch
  if options.length > config.context then
    raise("--length %d is beyond the model's context of %d", options.length, config.context)
  end
  return parts, options.lora and LORA or TUNING
end

---@private
function Experiment:new_model()
  local options = self.options
  local preset = architectures.preset(options.model)
  options.length, options.batch = options.length or preset.config.context, options.batch or preset.batch
  local parts = architectures.build(options, function()
    options.vocab = self:vocab_of_data()
    return options.vocab
  end)
  for key, weight in pairs(preset.losses or {}) do
    options[key] = options[key] or weight
  end
  if not parts.read then options.vocab = parts.model.config.vocab end
  return parts, preset
end

local function is_split(model)
  for _, p in ipairs(model:parameters()) do
    if shares.of[p] then return true end
  end
  return false
end

---@private
function Experiment:make_model()
  local options = self.options
  local make = options.init and self.load_model or self.new_model
  if options.shard ~= "weights" or dist.size() == 1 then return make(self) end
  if not flags.is_file(options.model) then return dist.build(make, self) end
  -- A model's file may read its own weights as it makes them, so it decides for itself whether to call tp.dist.build.
  local parts, suited = make(self)
  if dist.rank() == 0 and not is_split(parts.model) then
    core.warn("every rank has built the whole model; to avoid that, make it in %s with tp.dist.build", options.model)
  end
  return parts, suited
end

---Refuses an option that only the model's file could use, and that it has not read.
---@private
function Experiment:refuse_unread()
  local keys = { "dropout", "recompute", unpack(SIZES) }
  for _, key in ipairs(self.own_data and { "data", "batch", "length" } or {}) do
    keys[#keys + 1] = key
  end
  for _, key in ipairs(keys) do
    if self.given[key] and not self.parts.read[key] then
      raise("--%s does nothing: %s does not read options.%s", key, self.options.model, key)
    end
  end
end

---@private
function Experiment:check_own_data()
  self.own_data = true
  for _, key in ipairs({ "val_fraction", "tokenizer", "sample", "documents", unpack(READING) }) do
    if self.given[key] then
      raise("%s cannot go with %s, which has data of its own", flags.spelled(key), self.options.model)
    end
  end
end

-- ---- The whole ----

---Seeds the random streams, and makes the parts on the default device.
---@param options table<string, any> from flags.resolve
---@param given table<string, any>
---@param shared taper.lab.Shared
---@return taper.lab.Experiment
function Experiment.new(options, given, shared)
  local self = setmetatable({ options = options, given = given, shared = shared }, Experiment)
  tp.seed(options.seed)
  self.tokenizer = self:once({ options.init or false, options.tokenizer or false }, function()
    return saved.tokenizer(options.init, options.tokenizer)
  end)
  local parts, suited = self:make_model()
  self.parts = parts
  if parts.data then self:check_own_data() else self:make_loaders() end
  options.warmup = options.warmup or suited.warmup
  optimizers.fill_defaults(options, suited.lr)
  self.optimizer = optimizers.build(parts.model, options, given)
  return self
end

---Calls `fn(...)` with the options' device as the default, and in their deterministic mode.
---@param options {device?: string, deterministic?: boolean}
---@param fn function
---@param ... any
---@return any ...
function Experiment.within(options, fn, ...)
  local function on_device(...)
    tp.set_default_device(flags.device(options.device))
    return fn(...)
  end
  local repeatable = options.deterministic or tp.deterministic()
  return modes.with("repeatable", repeatable, modes.with, "device", modes.get("device"), on_device, ...)
end

---The function from a model and a batch to the loss.
---@param parts taper.lab.Parts
---@return fun(model: table, ...): taper.Tensor
function Experiment.objective(parts)
  if parts.objective and parts.loss then raise("a model's file gives loss or objective, not both") end
  return Step.objective(parts)
end

---The same for batches with documents and positions, which the model gets as tp.models' decoders take them.
local function within_documents(parts)
  if parts.objective then return Experiment.objective(parts) end
  return function(model, ids, targets, documents, positions)
    local inputs = { documents = documents, positions = positions }
    if parts.loss then return parts.loss(model(ids, inputs), targets) end
    return models.cross_entropy(model, ids, targets, inputs)
  end
end

---The Lua files that the options name, besides recipes.
---@param options table<string, any>
---@return table<string, string>
function Experiment.sources(options)
  local model, optimizer = flags.is_file(options.model), flags.is_file(options.optimizer)
  return { model = model and options.model or nil, optimizer = optimizer and options.optimizer or nil }
end

local PASSED_ON = {
  "steps", "precision", "accumulate", "monitor", "anomaly", "log", "tensorboard", "quiet", "out", "resume",
  "allow_changes", "stop_at", "gradient_dtype",
}

---The options for tp.train.fit.
---@return taper.train.Options
function Experiment:settings()
  local options, parts = self.options, self.parts
  local settings = { model = parts.model, data = parts.data, validation = parts.validation, count = parts.count }
  settings.optimizer, settings.sources = self.optimizer, Experiment.sources(options)
  for _, key in ipairs(PASSED_ON) do
    settings[key] = options[key]
  end
  local objective = options.documents and within_documents(parts) or Experiment.objective(parts)
  -- A file may read an option as late as its forward pass, which is traced before the first step runs.
  settings.objective = not parts.read and objective or function(...)
    local loss = objective(...)
    self:refuse_unread()
    return loss
  end
  settings.shard = options.shard ~= "none" and options.shard or nil
  for _, key in ipairs({ "clip", "balance_loss", "router_z_loss", "bias_rate" }) do
    settings[key] = options[key] ~= 0 and options[key] or nil
  end
  settings.sample = options.sample > 0 and sampling.for_training(options, self.tokenizer) or nil
  settings.sample_every = settings.sample and options.sample_every
  settings.eval_every = (settings.validation or options.monitor) and options.eval_every
  settings.eval_batches = settings.validation and options.eval_batches
  settings.monitor_every = options.monitor and options.monitor_every
  settings.log_every = (options.log or options.tensorboard) and options.log_every
  settings.save_every = options.out and options.save_every
  return settings
end

return Experiment
