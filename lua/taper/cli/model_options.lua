-- What taper generate and taper eval share: the model, the device and the tokenizer that their arguments name.
local argparse = require "argparse"
local core = require "taper.internal.core"
local fs = require "taper.io.fs"
local hub = require "taper.io.hub"
local tp = require "taper"

local command = {}

---An argparse converter for whole numbers from `least` up.
---@param least integer
---@return fun(text: string): integer?, string?
function command.count(least)
  return function(text)
    local count = tonumber(text:match("^%d+$") or "")
    if count and count >= least then return count end
    return nil, ("expected a whole number of at least %d, not '%s'"):format(least, text)
  end
end

---A parser with the arguments that name a model.
---@param name string
---@param description string
---@return any
function command.parser(name, description)
  local parser = argparse(name, description)
  parser:argument("model", "A model's folder, or a name on the Hugging Face hub such as openai-community/gpt2.")
  parser:option("--revision", "A branch, a tag or a commit on the hub.", "main")
  parser:option("--device", "cpu, cuda or cuda:N. By default a GPU if there is one.")
  parser:option("--tokenizer", "Another model's tokenizer, a tokenizer.json, or 'bytes'. By default the model's own.")
  return parser
end

---The model, and its tokenizer; nil for a model whose tokens are bytes.
---@param given {model: string, revision: string, device?: string, tokenizer?: string}
---@return taper.models.Decoder, taper.Tokenizer?
function command.open(given)
  local device = given.device or tp.device_count("cuda") > 0 and "cuda" or "cpu"
  if given.revision ~= "main" and fs.kind(given.model) then
    core.raise("--revision picks a version on the hub, but %s is a folder here", given.model)
  end
  local model = tp.models.load(given.model, { device = device, revision = given.revision })
  if given.tokenizer == "bytes" then return model end
  if not given.tokenizer and not hub.open(given.model, given.revision):find("tokenizer.json") then
    if model.config.vocab <= 256 then return model end
    core.raise("%s has no tokenizer.json; name one with --tokenizer, or say --tokenizer bytes", given.model)
  end
  local tokenizer = given.tokenizer and tp.tokenizer.load(given.tokenizer)
    or tp.tokenizer.load(given.model, { revision = given.revision })
  if tokenizer.size > model.config.vocab then
    core.raise("%s: the tokenizer has %d ids, but the model only %d", given.model, tokenizer.size, model.config.vocab)
  end
  return model, tokenizer
end

---Calls `fn(...)` in a precision that tp.precision.setup gave.
---@param precision {autocast?: table}
---@param fn function
---@param ... any
---@return any ...
function command.within(precision, fn, ...)
  if not precision.autocast then return fn(...) end
  return tp.amp.autocast(precision.autocast, fn, ...)
end

return command
