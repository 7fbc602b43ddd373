-- A folder's generation_config.json, which gives models.generate its defaults.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local file = require "taper.io.file"
local json = require "taper.io.json"
local json_file = require "taper.io.json_file"

local generation_config = {}

generation_config.FILE = "generation_config.json"

---The keys that are honoured, with the type of each. eos_token_id, a number or a list, is checked apart.
local HONOURED = {
  do_sample = "boolean", temperature = "float", top_k = "number", top_p = "float", min_p = "float",
  repetition_penalty = "float", max_new_tokens = "number", max_length = "number", bos_token_id = "number",
  pad_token_id = "number",
}

---The keys that change what transformers generates and are not supported, with the value at which each does nothing.
local NEUTRAL = {
  num_beams = 1, num_beam_groups = 1, num_return_sequences = 1, min_length = 0, min_new_tokens = 0,
  no_repeat_ngram_size = 0, encoder_no_repeat_ngram_size = 0, encoder_repetition_penalty = json.float(1),
  typical_p = json.float(1), epsilon_cutoff = json.float(0), eta_cutoff = json.float(0), penalty_alpha = json.float(0),
  guidance_scale = json.float(1), top_h = false, max_time = false, token_healing = false, stop_strings = false,
  bad_words_ids = false, force_words_ids = false, suppress_tokens = false, begin_suppress_tokens = false,
  sequence_bias = false, forced_bos_token_id = false, forced_eos_token_id = false, constraints = false,
  exponential_decay_length_penalty = false, dola_layers = false, watermarking_config = false,
}

local function stop_ids(config)
  return type(config.eos_token_id) == "table" and config.eos_token_id or { config.eos_token_id }
end

local function check(path, config)
  for key, kind in pairs(HONOURED) do
    if config[key] ~= nil and type(config[key]) ~= (kind == "float" and "number" or kind) then
      file.refuse(path, "%s cannot be %s", key, arguments.describe(config[key]))
    end
  end
  for key, id in pairs(stop_ids(config)) do
    if type(key) ~= "number" or type(id) ~= "number" or id % 1 ~= 0 then
      file.refuse(path, "eos_token_id must be an id or a list of ids")
    end
  end
  return config
end

---The folder's settings. Older folders keep them in config.json, which also gives the ids that the file leaves out.
---@param folder taper.ModelFiles
---@param config_path string
---@param given table<string, any> what that file says
---@return table<string, any>
function generation_config.read(folder, config_path, given)
  local path, older = folder:find(generation_config.FILE), {}
  for key, value in pairs(given) do
    if key:find("^%a%a%a_token_id$") or not path and (HONOURED[key] or NEUTRAL[key] ~= nil) then older[key] = value end
  end
  check(config_path, older)
  return path and arguments.merged(older, check(path, (json_file.read(path)))) or older
end

---What to save of a model's settings, with the tokenizer's ids where they name none.
---@param model taper.models.Decoder
---@param tokenizer? taper.Tokenizer
---@return table<string, any>
function generation_config.describe(model, tokenizer)
  local ids = tokenizer and { bos_token_id = tokenizer.bos, eos_token_id = tokenizer.eos } or {}
  local config = check("generation_config", arguments.merged(ids, model.generation_config))
  for key, value in pairs(config) do
    local is_float = HONOURED[key] == "float" or type(NEUTRAL[key]) == "cdata" or key:find("_penalty$")
    if is_float and type(value) == "number" then config[key] = json.float(value) end
  end
  return config
end

local function is_neutral(key, value)
  local neutral = NEUTRAL[key]
  return value == (tonumber(neutral) or neutral) or type(value) == "table" and next(value) == nil
end

---The options of models.generate that a model's settings give.
---@param model taper.models.Decoder
---@param prompt_length integer
---@return taper.GenerateOptions
function generation_config.options(model, prompt_length)
  local config = check("generation_config", model.generation_config or {})
  for _, key in ipairs(arguments.sorted_keys(config)) do
    if NEUTRAL[key] ~= nil and not is_neutral(key, config[key]) then
      core.raise("generate: %s in the model's generation_config is not supported; remove it there", key)
    end
  end
  return {
    tokens = config.max_new_tokens or config.max_length and math.max(config.max_length - prompt_length, 1),
    temperature = config.do_sample == false and 0 or config.temperature,
    top_k = config.top_k,
    top_p = config.top_p,
    min_p = config.min_p,
    repetition_penalty = config.repetition_penalty,
    stop = stop_ids(config),
  }
end

return generation_config
