-- taper eval: measures a language model's perplexity on a text, in any precision.
local Outputs = require "taper.io.outputs"
local command = require "taper.cli.model_options"
local core = require "taper.internal.core"
local hif8 = require "taper.models.hif8"
local hub = require "taper.io.hub"
local text = require "taper.internal.text"
local tp = require "taper"

local CALIBRATED = "hif8-calibrated"

local function parse(args)
  local parser = command.parser("taper eval", "Measures a language model's perplexity on a text, in any precision.")
  parser:option("--data", "Text or token shards, as taper train takes them."):count(1)
  parser:option("--field", "The field of JSON records that holds the text.", "text")
  parser:option("--encoding", "Of text that is not UTF-8, such as latin1.")
  parser:option("--token-type", "Of the ids in .bin files without a header."):choices({ "uint16", "uint32", "int64" })
  parser:option("--precision", "One or more, by commas: those of taper train, and " .. CALIBRATED .. ".", "fp32")
  parser:option("--tokens", "Use only this many, from the start.", nil, command.count(2))
  parser:option("--length", "Tokens in a window. By default the model's context, up to 1024.", nil, command.count(1))
  parser:option("--calibration", "The data to calibrate on, which " .. CALIBRATED .. " needs.")
  parser:option("--calibration-tokens", "Use only this many of it. (default: 1024)", nil, command.count(1))
  parser:option("--save", "Write the model with one-byte HiF8 weights to this folder; calibrated, with --calibration.")
  return parser:parse(args)
end

local function read_ids(given, option, most, model, tokenizer)
  local path, reading = given[option], { field = given.field, encoding = given.encoding, token_type = given.token_type }
  reading.tokenizer, reading.exclude = tokenizer, given.outputs:own()
  local corpus = tp.data.open(path, reading)
  if corpus.sources then core.raise("--%s takes no mixture; give one of its sources", option) end
  given.outputs:spare("--" .. option, corpus.files)
  local ids = corpus:tokens(1, math.min(corpus:count(), most or math.huge), { device = "cpu" })
  local largest = ids:max():item()
  if largest >= model.config.vocab then
    core.raise("%s has the token %d, but the model has only %d", path, largest, model.config.vocab)
  end
  return ids
end

---Checks every name before the model is loaded. The calibrated one is filled in later.
local function precisions_of(given)
  local list, calibrated = {}, false
  for name in (given.precision .. ","):gmatch("([^,]*),") do
    if name == CALIBRATED and not given.calibration then
      core.raise("%s needs --calibration with some other text", name)
    end
    calibrated = calibrated or name == CALIBRATED
    if name:find("%.lua$") then given.outputs:spare("--precision", name) end
    list[#list + 1] = name == CALIBRATED and { name = name } or tp.precision.setup(name)
  end
  if given.calibration_tokens and not given.calibration then core.raise("--calibration-tokens needs --calibration") end
  if given.calibration and not (given.save or calibrated) then
    core.raise("--calibration does nothing without --save or the precision %s", CALIBRATED)
  end
  return list
end

return function(args)
  local given = parse(args)
  local function has_model() return tp.fs.kind(given.save .. "/" .. hif8.WEIGHTS) ~= nil end
  local saved = { option = "--save", path = given.save, names = Outputs.MODEL, is_earlier = has_model }
  given.outputs = Outputs.new({ saved })
  local precisions, window = precisions_of(given), { length = given.length }
  local model, tokenizer = command.open(given)
  given.outputs:spare("the model", hub.open(given.model, given.revision):need("config.json"))
  local ids = read_ids(given, "data", given.tokens, model, tokenizer)
  local sample = given.calibration
    and read_ids(given, "calibration", given.calibration_tokens or 1024, model, tokenizer)
  local scales = sample and tp.models.calibrate(model, sample, window)
  print(("%d tokens on %s"):format(ids:numel(), model.embed.weight:device()))
  local rows = { { "precision", "perplexity", "loss" } }
  for _, precision in ipairs(precisions) do
    if precision.name == CALIBRATED then precision = tp.precision.setup(tp.precision.calibrated(scales)) end
    local perplexity = command.within(precision, tp.models.perplexity, model, ids, window)
    rows[#rows + 1] = { precision.name, ("%.3f"):format(perplexity), ("%.4f"):format(math.log(perplexity)) }
  end
  print(text.grid("lrr", rows))
  if given.save then
    tp.fs.mkdir(given.save)
    tp.fs.holding(given.save, tp.models.save, given.save, tp.models.to_hif8(model, scales), { tokenizer = tokenizer })
  end
  return 0
end
