-- The files beside a tokenizer.json. transformers applies them on top of it, and so do we.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local file = require "taper.io.file"
local json = require "taper.io.json"
local json_file = require "taper.io.json_file"

local config = {}

local SETTINGS, SPECIAL_TOKENS, ADDED_TOKENS = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"

---Those that can change ids.
config.FILES = { SETTINGS, SPECIAL_TOKENS, ADDED_TOKENS }

---In the order in which transformers gives ids to those that are new.
local ROLES = { "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token" }

local UNSUPPORTED = { "fix_mistral_regex", "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output" }

---With these classes transformers takes tokenizer.json's steps as they stand.
local PLAIN_CLASSES = { PreTrainedTokenizerFast = true, TokenizersBackend = true }

---@class taper.TokenizerConfig
---@field added table[] added tokens as tokenizer.json lists them. One that is only `named` has no id
---@field roles table<string, string> the text of bos_token, eos_token and their like
---@field class? string in transformers
---@field prefix_space? boolean
---@field llama_scheme? string the prepend_scheme of the Metaspace with which Llama's class replaces the file's steps
---@field split_special_tokens boolean
---@field add_bos_token? boolean
---@field add_eos_token? boolean

local function token_of(path, key, token)
  token = type(token) == "string" and { content = token, normalized = false } or token
  if type(token) ~= "table" or type(token.content) ~= "string" then file.refuse(path, "%s is not a token", key) end
  return token
end

local function typed(path, key, value, kind)
  if value ~= nil and type(value) ~= kind then file.refuse(path, "%s cannot be %s", key, arguments.describe(value)) end
  return value
end

local function table_of(path, key, value) return typed(path, key, value, "table") or {} end

---The tokens that the settings call special, and the text of those that have a role.
local function named_tokens(path, settings)
  local tokens, roles, keys = {}, {}, { unpack(ROLES) }
  local function add(key, token)
    tokens[#tokens + 1] = arguments.merged(token_of(path, key, token), { special = true, named = true })
    return tokens[#tokens].content
  end
  for _, key in ipairs(arguments.sorted_keys(settings)) do
    keys[#keys + 1] = key:find("_token$") and type(settings[key]) == "string" and key or nil
  end
  for _, key in ipairs(keys) do
    if settings[key] and settings[key] ~= "" and not roles[key] then roles[key] = add(key, settings[key]) end
  end
  for _, key in ipairs({ "extra_special_tokens", "additional_special_tokens" }) do
    for _, place in ipairs(arguments.sorted_keys(table_of(path, key, settings[key]))) do
      add(key, settings[key][place])
    end
  end
  return tokens, roles
end

---The tokens that come with ids, in the order of those.
local function numbered_tokens(path, decoder, older, named)
  local by_id, special, tokens = {}, {}, {}
  for _, token in ipairs(named) do
    special[token.content] = true
  end
  for text, id in pairs(older) do
    by_id[id] = { content = text, id = id, special = special[text], normalized = not special[text], named = true }
  end
  for key, token in pairs(table_of(path, "added_tokens_decoder", decoder)) do
    local id = tonumber(key) or key
    token = token_of(path, "an entry of added_tokens_decoder", token)
    by_id[id] = arguments.merged(token, { id = id, special = token.special or special[token.content] })
    if token.normalized == nil then by_id[id].normalized = not token.special end
  end
  for i, id in ipairs(arguments.sorted_keys(by_id)) do
    tokens[i] = by_id[id]
  end
  return tokens
end

local function llama_scheme(settings)
  return settings.add_prefix_space == false and "never" or settings.legacy and "always" or "first"
end

---Reads what a tokenizer's other files say.
---@param folder string for messages
---@param files table<string, string> their contents by name
---@return taper.TokenizerConfig
function config.read(folder, files)
  local function decoded(name) return files[name] and json_file.decode(folder .. "/" .. name, files[name]) or {} end
  local path, settings, older = folder .. "/" .. SETTINGS, decoded(SETTINGS), {}
  for _, key in ipairs(UNSUPPORTED) do
    if settings[key] then file.refuse(path, "%s is not supported", key) end
  end
  for _, key in ipairs({ "add_prefix_space", "legacy", "split_special_tokens", "add_bos_token", "add_eos_token" }) do
    typed(path, key, settings[key], "boolean")
  end
  if settings.auto_map then core.warn("%s: auto_map names Python code, which is not run", path) end
  if not settings.added_tokens_decoder then -- which has replaced the two older files
    settings, older = arguments.merged(settings, decoded(SPECIAL_TOKENS)), decoded(ADDED_TOKENS)
  end
  local named, roles = named_tokens(path, settings)
  local added = numbered_tokens(path, settings.added_tokens_decoder, older, named)
  table.move(named, 1, #named, #added + 1, added)
  local steps = PLAIN_CLASSES[settings.tokenizer_class] and {} or settings
  return {
    added = json.array(added),
    roles = roles,
    class = settings.tokenizer_class,
    prefix_space = steps.add_prefix_space,
    llama_scheme = tostring(settings.tokenizer_class):find("^LlamaTokenizer") and llama_scheme(settings) or nil,
    split_special_tokens = settings.split_special_tokens == true,
    add_bos_token = settings.add_bos_token,
    add_eos_token = settings.add_eos_token,
  }
end

return config
