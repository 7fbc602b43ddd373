-- A trained model that a command measures or samples, with its tokenizer and the text to try it on.
local Outputs = require "taper.io.outputs"
local checkpoint = require "taper.train.checkpoint"
local core = require "taper.internal.core"
local data = require "taper.data"
local file = require "taper.io.file"
local flags = require "taper.lab.flags"
local sampling = require "taper.lab.sampling"
local saved = require "taper.lab.saved"

local raise = core.raise

local LONGEST_DEFAULT = 1024

---@class taper.lab.Subject
---@field source string
---@field model taper.nn.Module in evaluation mode
---@field parts taper.lab.Parts
---@field tokenizer? taper.Tokenizer nil if its tokens are bytes
---@field context integer
---@field vocab integer
---@field private options table<string, any>
---@field private outputs taper.Outputs
---@field private run? table<string, any> the options that it was trained with
local Subject = {}
Subject.__index = Subject

---The options that say which model.
Subject.OPTIONS = { "Model",
  { "model FILE", "the .lua file that the run was trained with, if any" },
  { "revision NAME", "a branch, a tag or a commit on the hub (default: main)" },
  { "tokenizer MODEL", "another model's tokenizer, a tokenizer.json, or bytes; by default the model's own" },
  { "device D", "cpu, cuda or cuda:N; by default the GPU if there is one" },
}

local READING = { field = true, encoding = true, token_type = true }

---The options that say which text.
Subject.DATA = { "Data",
  { "data PATH", "text or token shards, as taper train takes them" },
  { "length N", "tokens in a window; by default the model's context, up to 1024", flags.COUNT },
  unpack(flags.groups({}, function(key) return READING[key] end)[2], 2),
}

---Opens a model on the default device.
---@param source string a folder, a run's folder or checkpoint, or a name on the hub
---@param options table<string, any>
---@param outputs? taper.Outputs what the command will write
---@return taper.lab.Subject
function Subject.open(source, options, outputs)
  source = file.path("the model", source):gsub("(.)/checkpoint%.safetensors$", "%1")
  local parts, run = saved.model(source, options)
  local self = setmetatable({ parts = parts, model = parts.model:eval(), options = options, run = run }, Subject)
  local config = saved.limits(parts, run)
  self.source = source
  self.context, self.vocab, self.outputs = config.context, config.vocab, outputs or Outputs.new({})
  self.tokenizer = saved.tokenizer(source, options.tokenizer, options.revision)
  if run and not (self.tokenizer or options.tokenizer) then
    self.tokenizer = saved.tokenizer(run.init, run.tokenizer)
  end
  if not (self.tokenizer or options.tokenizer or parts.data) and self.vocab > 256 then
    raise("%s has no tokenizer.json; name one with --tokenizer, or say --tokenizer bytes", source)
  end
  if self.tokenizer and self.tokenizer.size > self.vocab then
    raise("%s: the tokenizer has %d ids, but the model only %d", source, self.tokenizer.size, self.vocab)
  end
  self.outputs:spare("the model", saved.files(source, options.revision))
  self.outputs:spare("--model", options.model)
  self.outputs:spare("--tokenizer", options.tokenizer ~= "bytes" and options.tokenizer or nil)
  return self
end

---The model as tp.models.generate and tp.models.perplexity take it.
---@return taper.models.Decoder
function Subject:decoder() return sampling.decoder(self.model, self.context, self.vocab) end

---@private
function Subject:open_corpus(key)
  local reading = { tokenizer = self.tokenizer, exclude = self.outputs:own() }
  for option in pairs(READING) do
    reading[option] = self.options[option]
  end
  local corpus = data.open(self.options[key] or raise("there is nothing to measure on; give --%s PATH", key), reading)
  self.outputs:spare("--" .. key, corpus.files)
  return corpus
end

---All the tokens of the text that an option names, for a caller that takes any range of them.
---@param key "data"|"calibration"
---@return taper.Corpus
function Subject:corpus(key)
  local corpus = self:open_corpus(key)
  if corpus.sources then raise("--%s takes no mixture here; give one of its sources", key) end
  return corpus
end

---The first ids of that text, on the CPU. The sources of a mixture give theirs in the shares of its weights.
---@param key "data"|"calibration"
---@param most? integer
---@return taper.Tensor
function Subject:first_ids(key, most)
  return self:check_ids(self:open_corpus(key):head_(most):tokens(1, nil, { device = "cpu" }), key)
end

---Refuses ids that the model does not have.
---@param ids taper.Tensor
---@param key string the option that they come from
---@return taper.Tensor ids
function Subject:check_ids(ids, key)
  local largest = ids:max():item()
  if largest >= self.vocab then
    raise("%s has the token %d, but the model has only %d", self.options[key], largest, self.vocab)
  end
  return ids
end

---Batches to measure on: a model file's own held-out ones, or else windows of the text, in order.
---@param tokens? integer use only this many
---@param batch? integer
---@param usual? integer the batch by default, unless a file was trained with its own
---@return taper.Loader
function Subject:loader(tokens, batch, usual)
  local options, parts = self.options, self.parts
  if parts.data then
    for _, key in ipairs({ "length", "tokenizer", "field", "encoding", "token_type", "data", "batch" }) do
      if options[key] and not parts.read[key] then
        raise("%s cannot go with %s, which has data of its own", flags.spelled(key), options.model)
      end
    end
    local loader = parts.validation or parts.data --[[@as table]]
    return loader.each and loader or raise("the data of %s needs the method each of a loader", options.model)
  end
  local length = options.length or math.min(self.context, LONGEST_DEFAULT)
  if length > self.context then raise("--length %d is beyond the model's context of %d", length, self.context) end
  batch = batch or parts.read and parts.read.batch and assert(self.run).batch or usual or 1
  return data.windows(self:open_corpus("data"):head_(tokens), { batch = batch, length = length, shuffle = false })
end

---Gives a precision's recipe the parameters that it learned in the run that made this model.
---@param precision taper.Precision
function Subject:restore_learned(precision) checkpoint.restore_learned(self.source, precision.recipe) end

return Subject
