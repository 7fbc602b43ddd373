-- Opening a trained model: a Hugging Face folder or name, or the checkpoint of a run whose model has no such form.
local Outputs = require "taper.io.outputs"
local architectures = require "taper.lab.architectures"
local arguments = require "taper.internal.arguments"
local checkpoint = require "taper.train.checkpoint"
local core = require "taper.internal.core"
local file = require "taper.io.file"
local flags = require "taper.lab.flags"
local fs = require "taper.io.fs"
local hub = require "taper.io.hub"
local models = require "taper.models"
local sources = require "taper.train.sources"
local tokenizers = require "taper.tokenizer"
local tp = require "taper.tensor"
local tuning = require "taper.lab.tuning"

local raise = core.raise

local saved = {}

---Whether a folder's model must be made anew and filled from its checkpoint.
local function is_run(source) return fs.kind(checkpoint.path(source)) and not fs.kind(source .. "/config.json") end

---The options that a run was trained with. A script's checkpoint has none, so its model's file gets those given now.
local function run_options(source, options)
  local notes = checkpoint.header(source).notes
  if type(notes) == "table" and notes.options then return flags.recall(source) end
  if not flags.is_file(options.model) then
    raise("the checkpoint in %s was made by a script; give --model FILE.lua, a file that returns its model", source)
  end
  local usual, tokenizer = architectures.preset(options.model), saved.tokenizer(source, options.tokenizer)
  local length, vocab = options.length or usual.config.context, tokenizer and tokenizer.size
  return { model = options.model, length = length, batch = usual.batch, vocab = vocab }
end

local function check_model_file(source, run, options)
  if not flags.is_file(run and run.model) then
    if options.model and options.model ~= (run and run.model) then
      raise("--model cannot go with %s, which has a model of its own", source)
    end
    return
  end
  if not flags.is_file(options.model) then
    raise("a checkpoint never runs code by itself, so give --model %s again", file.printable(run.model))
  end
  local paths, texts = sources.paths({ model = options.model }), checkpoint.header(source).sources or {}
  for role, now in pairs(sources.read(paths)) do
    if type(texts[role]) == "string" and texts[role] ~= now then
      core.warn("%s has changed since %s was trained: %s", paths[role], source, sources.difference(texts[role], now))
    end
  end
end

---The model in a folder or on the hub, on the default device.
---@param source string
---@param options {model?: string, revision?: string, dropout?: number, recompute?: boolean, [string]: any}
---@return taper.lab.Parts, table<string, any>? run the options that it was trained with, if it came from a checkpoint
function saved.model(source, options)
  if options.revision and options.revision ~= "main" and fs.kind(source) then
    raise("--revision picks a version on the hub, but %s is a folder here", source)
  end
  local run = is_run(source) and run_options(source, options) or nil
  local changes = { dropout = options.dropout, recompute = options.recompute }
  check_model_file(source, run, options)
  if not run then
    changes.revision, changes.dtype = options.revision, options.dtype
    return { model = models.load(source, changes) }
  end
  run = arguments.merged(arguments.merged(run, changes),
    { model = options.model, data = options.data, batch = options.batch })
  tp.seed(run.seed or 0) -- a file may draw more than its weights, such as its data
  local parts = run.init and not run.model and { model = models.load(run.init, changes) }
    or architectures.build(run, function() return run.vocab or 256 end)
  if run.init and not parts.read then tuning.prepare(parts.model, run) end
  checkpoint.restore_model(source, parts.model)
  return parts, run
end

---The longest text and the most ids that such a model takes.
---@param parts taper.lab.Parts
---@param run? table<string, any>
---@return {context: integer, vocab: integer}
function saved.limits(parts, run)
  if run and parts.read then return { context = run.length, vocab = run.vocab or 256 } end
  return parts.model.config
end

---The tokenizer that goes with a model: the one that `name` gives, or else its own. Nil stands for bytes.
---@param source? string
---@param name? string
---@param revision? string
---@return taper.Tokenizer?
function saved.tokenizer(source, name, revision)
  if name then return name ~= "bytes" and tokenizers.load(name) or nil end
  if not (source and hub.open(source, revision or "main"):find("tokenizer.json")) then return nil end
  return tokenizers.load(source, { revision = revision })
end

---The files of a model that are read when it is opened.
---@param source string
---@param revision? string
---@return string[]
function saved.files(source, revision)
  local folder = fs.kind(source) and source or file.split(hub.open(source, revision or "main"):need("config.json"))
  local paths = { is_run(folder) and checkpoint.path(folder) or nil }
  for _, name in ipairs(fs.list(folder)) do
    if Outputs.is_named(Outputs.MODEL, name) then paths[#paths + 1] = folder:gsub("/+$", "") .. "/" .. name end
  end
  return paths
end

return saved
