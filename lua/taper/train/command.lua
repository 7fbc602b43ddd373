-- A language model's training run from command-line options: what `taper train` and `taper compare` share.
local GPT = require "taper.models.gpt"
local core = require "taper.internal.core"
local data = require "taper.data"
local dist = require "taper.dist"
local file = require "taper.io.file"
local files = require "taper.train.files"
local fit = require("taper.train").fit
local flags = require "taper.train.flags"
local fs = require "taper.io.fs"
local hub = require "taper.io.hub"
local models = require "taper.models"
local modes = require "taper.tensor.modes"
local optim = require "taper.optim"
local signals = require "taper.train.signals"
local text = require "taper.internal.text"
local tokenizers = require "taper.tokenizer"
local tp = require "taper.tensor"
local utf8 = require "taper.internal.utf8"

local raise = core.raise

local command = { options = flags.declare }

local RATES = {
  tiny = { lr = 2e-3, warmup = 20 },
  small = { lr = 1e-3, warmup = 100 },
  gpt2 = { lr = 6e-4, warmup = 100 },
  tuning = { lr = 5e-5, warmup = 20, batch = 4 },
}
local LONGEST_DEFAULT = 1024
local SHAPE = { "layers", "width", "heads", "vocab" }

-- ---- The model ----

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

local function new_model(options, corpus, tokenizer)
  local overrides = { context = options.length, dropout = options.dropout, recompute = options.recompute }
  for _, key in ipairs(SHAPE) do
    overrides[key] = options[key]
  end
  if not options.vocab then
    local needed = tokenizer and padded(tokenizer.size) or corpus.kind == "shards" and vocab_of_shards(corpus) or 256
    overrides.vocab = math.max(needed, GPT.presets[options.model].vocab)
  end
  return GPT(options.model, overrides)
end

local function loaded_model(options)
  for _, key in ipairs({ "model", unpack(SHAPE) }) do
    if options[key] then raise("--%s cannot go with --init, whose model has its own", key) end
  end
  return models.load(options.init, { dtype = "float32", dropout = options.dropout, recompute = options.recompute })
end

local function tokenizer_for(options)
  local source = options.tokenizer or options.init
  if not source or source == "bytes" then return nil end
  if options.tokenizer or hub.open(source, "main"):find("tokenizer.json") then return tokenizers.load(source) end
end

local function check_vocab(options, model, corpus, tokenizer)
  local vocab = model.config.vocab
  if options.init and not (options.tokenizer or tokenizer) and corpus.kind == "bytes" and vocab > 256 then
    raise("%s has no tokenizer.json; name one with --tokenizer, or say --tokenizer bytes", options.init)
  end
  if tokenizer and tokenizer.size > vocab then
    raise("the tokenizer has %d ids, but the model only %d", tokenizer.size, vocab)
  end
  if options.sample > 0 and not tokenizer and corpus.kind == "shards" and vocab > 256 then
    raise("--sample needs the --tokenizer that made the shards")
  end
end

-- ---- What surrounds it ----

local function sampler(options, tokenizer)
  local prompt = options.prompt ~= "" and options.prompt or "\n"
  local ids = tokenizer and tokenizer:encode(prompt) or { prompt:byte(1, -1) }
  local settings = { tokens = options.sample, temperature = 0.8, top_k = 40 }
  settings.vocab = tokenizer and tokenizer.size or 256
  return function(model)
    local drawn = models.generate(model, ids, settings)
    if tokenizer then return (options.prompt or "") .. tokenizer:decode(drawn, { continuation = true }) end
    local bytes = {}
    for i, id in ipairs(drawn) do
      bytes[i] = string.char(id)
    end
    return (options.prompt or "") .. table.concat(bytes)
  end
end

local function optimizer_for(model, options)
  local shape = { warmup = options.warmup }
  if options.schedule ~= "constant" then shape.steps, shape.floor = options.steps, 0.1 end
  return optim.AdamW(optim.decay_groups(model:parameters()), {
    lr = options.lr,
    betas = { 0.9, 0.95 },
    weight_decay = options.weight_decay,
    schedule = optim.schedules[options.schedule](shape),
  })
end

local function loaders(options, corpus)
  local train, held_out = corpus:split(options.val_fraction)
  local shape = { batch = options.batch, length = options.length, seed = options.seed }
  if train:count() <= options.length then
    raise("%s has %d tokens to train on, too few for --length %d", options.data, train:count(), options.length)
  end
  if options.val_fraction > 0 and held_out:count() <= options.length then
    core.warn("there is no validation: the %d tokens held out do not fill one sequence", held_out:count())
  end
  local validating = options.val_fraction > 0 and held_out:count() > options.length
  return data.windows(train, shape), validating and data.windows(held_out, shape) or nil
end

local function announce(options, model, corpus)
  local ranks = dist.size() > 1 and (" x %d ranks"):format(dist.size()) or ""
  local size, sequences = text.short(model:num_parameters()), options.batch * options.accumulate * dist.size()
  local form = "%s (%s parameters) in %s on %s%s; %s tokens of data, %d x %d a step"
  print(utf8.printable(form:format(options.init or options.model, size, options.precision, modes.get("device"), ranks,
    text.short(corpus:count()), sequences, options.length)))
  io.stdout:flush()
end

local function fill_defaults(options, model)
  local rates, context = RATES[options.model or "tuning"], model.config.context
  options.lr, options.warmup = options.lr or rates.lr, options.warmup or rates.warmup
  options.batch = options.batch or rates.batch or GPT.batch_sizes[options.model]
  options.length = options.length or math.min(context, LONGEST_DEFAULT)
  if options.length > context then raise("--length %d is beyond the model's context of %d", options.length, context) end
end

local PASSED_ON = {
  "steps", "precision", "accumulate", "monitor", "anomaly", "log", "tensorboard", "quiet", "out", "resume",
  "allow_changes", "stop_at",
}

local function is_same(a, b) return a and b and fs.kind(a) and fs.kind(b) and fs.stat(a).id == fs.stat(b).id end

local function spare_inputs(options, outputs, corpus)
  outputs:spare("--data", corpus.files)
  outputs:spare("--init", options.init and (file.split(hub.open(options.init, "main"):need("config.json"))))
  if options.precision:find("%.lua$") then outputs:spare("--precision", options.precision) end
  -- The tokenizer may come from the run's own folder, since saving it there again changes nothing.
  local tokenizer = options.tokenizer and options.tokenizer ~= "bytes" and options.tokenizer
  if tokenizer and fs.kind(tokenizer) ~= "file" then tokenizer = hub.open(tokenizer, "main"):need("tokenizer.json") end
  local folder = tokenizer and file.split(tokenizer) .. "."
  if is_same(folder, options.out) then outputs = files.outputs({ log = options.log }, true) end
  outputs:spare("--tokenizer", tokenizer and (tokenizer == options.tokenizer and tokenizer or folder) or nil)
end

local function train_and_save(options, settings, tokenizer)
  local result = fit(settings)
  local stopped_early = signals.pending() ~= 0 and result.step < options.steps
  if options.out and dist.rank() == 0 and not stopped_early then
    models.save(options.out, settings.model, { tokenizer = tokenizer })
  end
  return result
end

local function run(options, given, device)
  tp.set_default_device(device)
  tp.seed(options.seed)
  local tokenizer = tokenizer_for(options)
  local outputs = given.outputs or files.outputs(options, true)
  local reading = { tokenizer = tokenizer, field = options.field, encoding = options.encoding }
  reading.token_type, reading.exclude = options.token_type, outputs:own()
  local corpus = data.open(options.data, reading)
  if corpus.held_out and (given.val_fraction or 0) > 0 then
    raise("--val-fraction cannot go with %s, which has validation shards of its own", options.data)
  end
  local model = options.init and loaded_model(options) or new_model(options, corpus, tokenizer)
  check_vocab(options, model, corpus, tokenizer)
  fill_defaults(options, model)
  spare_inputs(options, outputs, corpus)

  local settings = { model = model, optimizer = optimizer_for(model, options) }
  settings.notes = options.out and { options = flags.remembered(options) }
  for _, key in ipairs(PASSED_ON) do
    settings[key] = options[key]
  end
  settings.data, settings.validation = loaders(options, corpus)
  settings.clip = options.clip > 0 and options.clip or nil
  settings.sample = options.sample > 0 and sampler(options, tokenizer) or nil
  settings.sample_every = settings.sample and options.sample_every
  settings.eval_every = (settings.validation or options.monitor) and options.eval_every
  settings.eval_batches = settings.validation and options.eval_batches
  settings.log_every = (options.log or options.tensorboard) and options.log_every
  settings.save_every = options.out and options.save_every
  if not options.quiet and dist.rank() == 0 then announce(options, model, corpus) end
  return signals.deferred(files.holding, options, train_and_save, options, settings, tokenizer)
end

---Trains as `taper train` does, from the table that its parser gives.
---@param given table<string, any>
---@return taper.train.Result
function command.run(given)
  local options = flags.resolve(given)
  if not options.data then raise("there is nothing to train on; give --data PATH") end
  if options.out and not is_same(options.out, options.resume) and fs.kind(options.out .. "/config.json") then
    raise("%s holds a model already; resume it, remove it, or choose another folder", options.out)
  end
  if not options.init then options.model = options.model or "tiny" end
  local device = options.device or tp.device_count("cuda") > 0 and "cuda" or "cpu"
  options.precision = options.precision or device == "cpu" and "fp32" or "bf16"
  local repeatable = options.deterministic or tp.deterministic()
  return modes.with("repeatable", repeatable, modes.with, "device", modes.get("device"), run, options, given, device)
end

return command
