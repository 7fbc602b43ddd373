-- taper eval: measures a language model's perplexity on a text, in any precision.
local command = require "taper.cli.model_options"
local core = require "taper.internal.core"
local text = require "taper.internal.text"
local tp = require "taper"

local CALIBRATED = "hif8-calibrated"

local function parse(args)
  local parser = command.parser("taper eval", "Measures a language model's perplexity on a text, in any precision.")
  parser:option("--data", "Text or token shards, as taper train takes them."):count(1)
  parser:option("--precision", "One or more, by commas: those of taper train, and " .. CALIBRATED .. ".", "fp32")
  parser:option("--tokens", "Use only this many, from the start.", nil, command.count(2))
  parser:option("--length", "Tokens in a window. By default the model's context, up to 1024.", nil, command.count(1))
  parser:option("--calibration", "The data to calibrate on, which " .. CALIBRATED .. " needs.")
  parser:option("--calibration-tokens", "Use only this many of it.", "1024", command.count(1))
  parser:option("--save", "Write the model with one-byte HiF8 weights to this folder; calibrated, with --calibration.")
  return parser:parse(args)
end

local function read_ids(path, most, model, tokenizer)
  local corpus = tp.data.open(path, { tokenizer = tokenizer })
  local ids = corpus:tokens(1, math.min(corpus:count(), most or math.huge), { device = "cpu" })
  local largest = ids:max():item()
  if largest >= model.config.vocab then
    core.raise("%s has the token %d, but the model has only %d", path, largest, model.config.vocab)
  end
  return ids
end

---Checks every name before the model is loaded. The calibrated one is filled in later.
local function precisions_of(given)
  local list = {}
  for name in (given.precision .. ","):gmatch("([^,]*),") do
    if name == CALIBRATED and not given.calibration then
      core.raise("%s needs --calibration with some other text", name)
    end
    list[#list + 1] = name == CALIBRATED and { name = name } or tp.precision.setup(name)
  end
  return list
end

return function(args)
  local given = parse(args)
  local precisions, window = precisions_of(given), { length = given.length }
  local model, tokenizer = command.open(given)
  local ids = read_ids(given.data, given.tokens, model, tokenizer)
  local scales = given.calibration
    and tp.models.calibrate(model, read_ids(given.calibration, given.calibration_tokens, model, tokenizer), window)
  print(("%d tokens on %s"):format(ids:numel(), model.embed.weight:device()))
  local rows = { { "precision", "perplexity", "loss" } }
  for _, precision in ipairs(precisions) do
    if precision.name == CALIBRATED then precision = tp.precision.setup(tp.precision.calibrated(scales)) end
    local perplexity = command.within(precision, tp.models.perplexity, model, ids, window)
    rows[#rows + 1] = { precision.name, ("%.3f"):format(perplexity), ("%.4f"):format(math.log(perplexity)) }
  end
  print(text.grid("lrr", rows))
  if given.save then tp.models.save(given.save, tp.models.to_hif8(model, scales), { tokenizer = tokenizer }) end
  return 0
end
