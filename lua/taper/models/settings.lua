-- Between a model's config and Hugging Face's config.json.
local arguments = require "taper.internal.arguments"
local complete = require "taper.models.config"
local core = require "taper.internal.core"
local families = require "taper.models.families"
local file = require "taper.io.file"
local json = require "taper.io.json"
local json_file = require "taper.io.json_file"
local layout = require "taper.models.layout"
local nn = require "taper.nn"

local settings = {}

local MOST_LAYERS = 1024

---Keys that transformers reads for any family, and that must be absent or empty.
local UNSUPPORTED =
  { "pruned_heads", "transformers_weights", "attention_chunk_size", "is_encoder_decoder", "per_layer_config" }

local function refuse(format, ...) error(format:format(...), 0) end

local function is_empty(value) return not value or type(value) == "table" and not next(value) end

-- ---- Reading ----

---Takes the nulls out of an object and those in it, and gives the set of its keys that held one.
local function drop_nulls(object)
  local nulls = {}
  for key, value in pairs(object) do
    if value == json.null and type(key) == "string" then
      object[key], nulls[key] = nil, true
    elseif type(value) == "table" then
      drop_nulls(value)
    end
  end
  return nulls
end

---For these, null means none, and not the default.
local NULLABLE = { sliding_window = true, num_key_value_heads = true }

local function read_setting(setting, value, is_null)
  local key, default = setting[1], setting.default
  if value == nil and not (is_null and NULLABLE[key]) then value = default end
  if value ~= nil and type(value) ~= (default == nil and "number" or type(default)) then
    refuse("%s cannot be %s", key, arguments.describe(value))
  end
  if not setting[2] and value ~= default or setting.values and not setting.values[value] then
    refuse("%s = %s is not supported", key, arguments.describe(value))
  end
  return setting.values and setting.values[value] or value
end

---The base, if it is given, and the scaling, if there is any, of one set of rotary settings.
local function read_rope_parameters(rope, original_context)
  if type(rope) ~= "table" then refuse("rope settings that are no object are not supported") end
  local name = rope.rope_type or rope.type or "default"
  local kind = nn.RotaryEmbedding.SCALINGS[name]
  if not kind then refuse("the rope type %s is not supported", file.printable(name)) end
  if (rope.partial_rotary_factor or 1) ~= 1 then refuse("partial_rotary_factor is not supported") end
  rope = arguments.merged(rope, { original_max_position_embeddings = original_context(rope) })
  local scaling = { rope_type = name }
  for _, field in ipairs(kind.needs) do
    scaling[field] = rope[field] or refuse("%s rope without a %s is not supported", name, field)
  end
  for field in pairs(kind.takes or {}) do
    scaling[field] = rope[field]
  end
  return rope.rope_theta, name ~= "default" and scaling or nil
end

---transformers 4 has rope_theta and rope_scaling. Version 5 has both in rope_parameters, and for Gemma one such set for
---each type of layer.
local function read_rope(given, config)
  local function original_context(rope)
    return given.original_max_position_embeddings or rope.original_max_position_embeddings or config.context
  end
  local rope = is_empty(given.rope_scaling) and given.rope_parameters or given.rope_scaling or {}
  if config.window_rope_base then
    local by_layer = arguments.typed("rope_parameters", "it", given.rope_parameters or {}, "table")
    local base, scaling = read_rope_parameters(by_layer.sliding_attention or {}, original_context)
    if scaling then refuse("rope scaling for sliding_attention is not supported") end
    config.window_rope_base = base or config.window_rope_base
    local full = arguments.typed("rope_parameters", "full_attention", by_layer.full_attention or {}, "table")
    rope = arguments.merged(full, arguments.typed("rope_scaling", "it", given.rope_scaling or {}, "table"))
  elseif type(rope) == "table" and (rope.full_attention or rope.sliding_attention) then
    refuse("rope_parameters for each type of layer are not supported in this family")
  end
  local base, scaling = read_rope_parameters(rope, original_context)
  config.rope_base, config.rope_scaling = base or config.rope_base, scaling
end

local function family_named(model_type)
  if families[model_type] then return families[model_type] end
  local known = table.concat(arguments.sorted_keys(families), ", ")
  refuse("the model_type %s is not supported (supported: %s)", arguments.describe(model_type), known)
end

local function read_config(given)
  if given.model_type == "gemma3" then -- the model that also takes images, of which we open the part for text
    local text = arguments.typed("text_config", "it", given.text_config, "table")
    given = arguments.merged(arguments.merged(given, text), { model_type = "gemma3_text" })
  end
  local nulls, family, config = drop_nulls(given), family_named(given.model_type), {}
  for _, key in ipairs(UNSUPPORTED) do
    if not is_empty(given[key]) then refuse("%s is not supported", key) end
  end
  if given.is_causal == false then refuse("is_causal = false is not supported") end
  for _, setting in ipairs(family.settings) do
    local value = read_setting(setting, given[setting.alias] or given[setting[1]], nulls[setting[1]])
    if setting[2] then config[setting[2]] = value end
  end
  if config.layers > MOST_LAYERS then refuse("it has %s layers, and the limit is %d", config.layers, MOST_LAYERS) end
  if config.rope_base then read_rope(given, config) end
  if family.read then family.read(given, config) end
  config = complete(family.class.class_name, arguments.merged(family.class.defaults, config))
  return { family = family, config = config, given = given }
end

---The family of a config.json, the config for its class, and all that the file says.
---@param path string
---@return taper.Family, table<string, any>, table<string, any>
function settings.read(path)
  local found = file.blame(path, read_config, (json_file.read(path, { keep_nulls = true })))
  if found.given.auto_map then core.warn("%s: auto_map names Python code, which is not run", path) end
  return found.family, found.config, found.given
end

-- ---- Writing ----

---The family of a model.
---@param op string
---@param model any
---@return taper.Family
function settings.family_of(op, model)
  for _, family in pairs(families) do
    if type(model) == "table" and (getmetatable(model) or {}).class == family.class then return family end
  end
  local hint = op == "models.save" and "; save any other module's state_dict() with tp.save" or ""
  error(core.raise("%s: expected a GPT or a Llama, or a model of another published family%s", op, hint))
end

local function spelling(setting, value)
  for _, name in ipairs(arguments.sorted_keys(setting.values)) do
    if setting.values[name] == value then return name end
  end
  core.raise("models.save: transformers has no %s for %s in this family", setting[1], arguments.describe(value))
end

---The keys that transformers refuses unless they are written as floats.
local FLOATS =
  { "_eps$", "_epsilon$", "_theta$", "_freq$", "factor$", "drop$", "dropout$", "capping$", "^beta_", "^mscale" }

local function with_floats(written)
  local result = {}
  for key, value in pairs(written) do
    result[key] = key == "rope_scaling" and with_floats(value) or value
    for _, pattern in ipairs(type(value) == "number" and FLOATS or {}) do
      if key:find(pattern) then result[key] = json.float(value) end
    end
  end
  return result
end

---A config with every setting spelled out that could be left to follow another.
local function explicit(config)
  config = arguments.merged({ attention_bias = config.bias, head_size = config.width / config.heads }, config)
  config = arguments.merged({ out_bias = config.attention_bias, attention_scale = config.head_size ^ -0.5 }, config)
  local scaling = config.rope_scaling
  local kind = scaling and (scaling.rope_type or scaling.type) or "default"
  config.rope_scaling = kind ~= "default" and arguments.merged(scaling, { rope_type = kind }) or nil
  if config.rope_scaling then config.rope_scaling.type = nil end
  if kind == "linear" then config.rope_scaling.original_max_position_embeddings = nil end
  return config
end

---Settings that do not change what a saved model computes.
local NOT_SAVED =
  { std = true, dropout = true, attention_dropout = true, recompute = true, dtype = true, device = true }

---Reads config.json back, and refuses a setting that did not survive.
local function check_round_trip(family, config, written)
  local read = explicit(read_config(json.parse(json.encode(written), { keep_nulls = true })).config)
  for _, key in ipairs(arguments.sorted_keys(arguments.merged(config, read))) do
    local is_zero_bias = family.biased and key:find("bias$")
    if not (NOT_SAVED[key] or is_zero_bias or layout.same(config[key], read[key])) then
      core.raise("models.save: transformers' %s cannot have this model's %s", family.architecture, key)
    end
  end
end

---The contents of config.json for a model's config.
---@param family taper.Family
---@param config table<string, any>
---@return table<string, any>
function settings.describe(family, config)
  config = explicit(config)
  local written = { model_type = family.model_type, architectures = { family.architecture } }
  for _, setting in ipairs(family.settings) do
    local value = setting[2] and config[setting[2]]
    if value == nil and setting[2] then value = json.null end
    written[setting[1]] = setting.values and spelling(setting, value) or value
  end
  written.rope_scaling, written.attention_dropout = config.rope_scaling, config.attention_dropout
  if family.write then family.write(config, written) end
  check_round_trip(family, config, written)
  return with_floats(written)
end

return settings
