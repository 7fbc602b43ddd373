-- What fine-tuning adds to `taper train`: adapters, records with a prompt and a completion, and the packed folder of a
-- model that was trained under a recipe.
local completions = require "taper.data.completions"
local core = require "taper.internal.core"
local dist = require "taper.dist"
local fs = require "taper.io.fs"
local models = require "taper.models"
local quantization = require "taper.quantization"
local sources = require "taper.data.sources"
local storage = require "taper.quantization.storage"
local tp = require "taper.tensor"
local utf8 = require "taper.internal.utf8"
local whole_folder = require "taper.io.whole_folder"

local tuning = {}

---The folder inside a run's that holds its packed model.
tuning.PACKED = "quantized"

local CALIBRATION_BATCHES = 4
local ROW_MULTIPLE = 16

---Makes a published model ready to train: with --lora it is frozen and gets adapters, and otherwise all of it trains.
---@param model taper.nn.Module a decoder
---@param options {lora?: integer, lora_alpha?: number}
---@return taper.models.Decoder model
function tuning.prepare(model, options)
  ---@cast model taper.models.Decoder
  for _, module in ipairs(model:modules()) do
    if module.lora_up then models.merge_lora(model) end -- of an earlier run that did not finish
  end
  if not options.lora then return models.unpack(model) end
  return models.add_lora(model, { rank = options.lora, alpha = options.lora_alpha })
end

-- ---- Prompts and completions ----

local function split(source, reading, options, given)
  local train = completions.read(source.train, reading)
  if source.validation[1] then
    if (given.val_fraction or 0) > 0 then
      core.raise("--val-fraction cannot go with %s, which has validation files of its own", options.data)
    end
    return train, options.val_fraction > 0 and completions.read(source.validation, reading) or {}
  end
  local kept, held_out = #train - math.floor(options.val_fraction * #train), {}
  for i = kept + 1, #train do
    held_out[i - kept], train[i] = train[i], nil
  end
  return train, held_out
end

---The loaders for records with a prompt and a completion. Unless --length is given, rows are as long as records need.
---@param options table<string, any>
---@param given table<string, any>
---@param reading {tokenizer?: taper.Tokenizer, encoding?: string, exclude: function}
---@return taper.Loader train, taper.Loader? validation
function tuning.loaders(options, given, reading)
  if options.token_type then core.raise("%s holds records, so it takes no token type", options.data) end
  local source, longest = sources.find(options.data, reading.exclude), 1
  local train, held_out = split(source, reading, options, given)
  for _, list in ipairs({ train, held_out }) do
    for _, record in ipairs(list) do
      longest = math.max(longest, record.count - 1)
    end
  end
  local needed = given.length or math.ceil(longest / ROW_MULTIPLE) * ROW_MULTIPLE
  local shape = { batch = options.batch, length = math.min(options.length, needed), seed = options.seed }
  shape.shuffle, shape.device = true, tp.get_default_device()
  local function loader(list) return completions.loader("--data", list, shape, source.files) end
  if options.val_fraction > 0 and not held_out[1] then core.warn("there is no validation: no record is held out") end
  return loader(train), held_out[1] and loader(held_out)
end

-- ---- The packed folder ----

local function calibration_ids(loader)
  local batches = {}
  for inputs in loader:each(CALIBRATION_BATCHES) do
    batches[#batches + 1] = inputs:cpu()
  end
  return tp.cat(batches, 1):flatten(), batches[1]:size(2)
end

local function write_packed(experiment, recipe, folder)
  local options = experiment.options
  local model = models.load(options.out, { device = "cpu" })
  local calibration, length = calibration_ids(experiment.parts.data)
  local result = quantization.apply(model, recipe, { calibration = calibration, length = length })
  models.save(folder, model, { tokenizer = experiment.tokenizer })
  return result
end

---Writes the model in a run's folder once more, rounded as the forward products of its recipe were. The run is whole
---without it, so a recipe that no folder can hold is only warned of.
---@param experiment taper.lab.Experiment
---@param recipe? taper.amp.Recipe that of the last step
function tuning.export(experiment, recipe)
  local options = experiment.options
  local folder = options.out:gsub("/+$", "") .. "/" .. tuning.PACKED
  if options.resume and fs.kind(folder .. "/config.json") then fs.remove(folder) end -- of an earlier step
  if not recipe or options.lora then return end
  if options.shard == "weights" and dist.size() > 1 then
    return core.warn("%s has no packed weights, since one rank would need the whole model to make them", options.out)
  end
  local written, result = pcall(whole_folder, folder, function(partial)
    return write_packed(experiment, recipe, partial)
  end)
  if not written then return core.warn("%s has the full weights, but no packed ones: %s", options.out, result) end
  if options.quiet then return end
  print(utf8.printable(("saved the rounded model in %s, %s"):format(folder, storage.describe(result))))
end

return tuning
