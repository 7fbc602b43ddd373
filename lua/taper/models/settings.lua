-- Between a model's config and Hugging Face's config.json.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local families = require "taper.models.families"
local file = require "taper.io.file"
local json = require "taper.io.json"
local json_file = require "taper.io.json_file"

local settings = {}

local MOST_LAYERS = 1024

---Keys that transformers reads for any family, and that must be absent or empty.
local UNSUPPORTED =
  { "quantization_config", "pruned_heads", "transformers_weights", "attention_chunk_size", "is_encoder_decoder" }

local function read_setting(path, setting, value)
  local key, default = setting[1], setting.default
  if value == nil then value = default end
  if value ~= nil and type(value) ~= (default == nil and "number" or type(default)) then
    file.refuse(path, "%s cannot be %s", key, arguments.describe(value))
  end
  if not setting[2] and value ~= default or setting.values and not setting.values[value] then
    file.refuse(path, "%s = %s is not supported", key, arguments.describe(value))
  end
  return setting.values and setting.values[value] or value
end

---The family of a config.json, and the config for its class.
---@param path string
---@return taper.Family, table<string, any>
function settings.read(path)
  local given, config = json_file.read(path), {}
  local family = families[given.model_type]
  if not family then
    local known = table.concat(arguments.sorted_keys(families), ", ")
    file.refuse(path, "the model_type %s is not supported (supported: %s)", arguments.describe(given.model_type), known)
  end
  for _, key in ipairs(UNSUPPORTED) do
    local is_empty = key == "pruned_heads" and type(given[key]) == "table" and not next(given[key])
    if given[key] and not is_empty then file.refuse(path, "%s is not supported", key) end
  end
  if given.is_causal == false then file.refuse(path, "is_causal = false is not supported") end
  if given.auto_map then core.warn("%s: auto_map names Python code, which is not run", path) end
  for _, setting in ipairs(family.settings) do
    local value = read_setting(path, setting, given[setting.alias] or given[setting[1]])
    if setting[2] then config[setting[2]] = value end
  end
  if config.layers > MOST_LAYERS then
    file.refuse(path, "it has %s layers, and the limit is %d", config.layers, MOST_LAYERS)
  end
  local unsupported = family.read and family.read(given, config)
  if unsupported then file.refuse(path, "%s is not supported", unsupported) end
  return family, config
end

local function spelling(setting, value)
  for _, name in ipairs(arguments.sorted_keys(setting.values)) do
    if setting.values[name] == value then return name end
  end
  core.raise("models.save: transformers has no %s for %s in this family", setting[1], arguments.describe(value))
end

---The family of a model.
---@param model any
---@return taper.Family
function settings.family_of(model)
  for _, family in pairs(families) do
    if type(model) == "table" and (getmetatable(model) or {}).class == family.class then return family end
  end
  error(core.raise("models.save: expected a GPT or a Llama; save another module's state_dict() with tp.save"))
end

---The keys that transformers refuses unless they are written as floats.
local FLOATS = { "_eps$", "_epsilon$", "_theta$", "factor$", "drop$", "dropout$" }

local function with_floats(written)
  local result = {}
  for key, value in pairs(written) do
    result[key] = type(value) == "table" and not json.is_array(value) and with_floats(value) or value
    for _, pattern in ipairs(type(value) == "number" and FLOATS or {}) do
      if key:find(pattern) then result[key] = json.float(value) end
    end
  end
  return result
end

---The contents of config.json for a model's config.
---@param family taper.Family
---@param config table<string, any>
---@return table<string, any>
function settings.describe(family, config)
  local written = { model_type = family.model_type, architectures = { family.architecture } }
  for _, setting in ipairs(family.settings) do
    local value = setting[2] and config[setting[2]]
    written[setting[1]] = setting.values and spelling(setting, value) or value
  end
  family.write(config, written)
  return with_floats(written)
end

return settings
