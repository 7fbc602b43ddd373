-- What a tokenizer.json says, checked and handed to the core. Whatever would change the ids and is not done is refused.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local file = require "taper.io.file"
local json = require "taper.io.json"
local utf8 = require "taper.internal.utf8"

local C = core.C

local definition = {}

local function refuse(format, ...)
  local shown = {}
  for i = 1, select("#", ...) do
    shown[i] = file.printable((select(i, ...)))
  end
  error(format:format(unpack(shown)), 0)
end

local function check(status)
  if status ~= 0 then error(ffi.string(C.tp_last_error()), 0) end
end

local function object(what, value)
  if type(value) ~= "table" or json.is_array(value) then refuse("%s is not an object", what) end
  return value
end

local function list(what, value)
  if value ~= nil and not json.is_array(value) then refuse("%s is not a list", what) end
  return value or {}
end

local function id_of(token, id)
  if type(id) ~= "number" or id % 1 ~= 0 or id < 0 or id >= C.TP_MOST_TOKENS then
    refuse('the id of "%s" is %s, not a whole number below %s', token, arguments.describe(id), C.TP_MOST_TOKENS)
  end
  return id
end

-- ---- The vocabulary ----

---The byte that each character of a stored token stands for: visible Latin-1 for itself, the rest from U+0100 on.
---@type table<string, string>
definition.alphabet = {}
do
  local spare = 256
  for byte = 0, 255 do
    local code = byte
    if byte <= 32 or byte >= 127 and byte <= 160 or byte == 173 then
      code, spare = spare, spare + 1
    end
    definition.alphabet[utf8.char(code)] = string.char(byte)
  end
end

---Nil for a token with a character outside the alphabet, which no word can contain.
local function bytes_of(token)
  if not token:find("[^!-~]") then return token ~= "" and token or nil end
  local bytes = {}
  for character in utf8.characters(token) do
    if not definition.alphabet[character] then return nil end
    bytes[#bytes + 1] = definition.alphabet[character]
  end
  return table.concat(bytes)
end

local function add_vocabulary(built, vocabulary)
  local places, bytes_known = {}, 0
  for token, id in pairs(vocabulary) do
    if built.bytes[id_of(token, id)] then refuse("two tokens have the id %s", id) end
    local bytes = bytes_of(token)
    built.bytes[id], built.ids[token] = bytes or token, id
    if bytes then
      places[token] = C.tp_tokenizer_add_token(built.pointer, bytes, #bytes, id)
      check(math.min(places[token], 0))
      bytes_known = bytes_known + (#bytes == 1 and 1 or 0)
    end
  end
  return places, bytes_known
end

local function add_merges(built, merges, places)
  for rank, merge in ipairs(merges) do
    local left, right
    if type(merge) == "string" then
      left, right = merge:match("^([^ ]+) ([^ ]+)$")
    end
    if type(merge) == "table" and #merge == 2 then
      left, right = merge[1], merge[2]
    end
    if type(left) ~= "string" or type(right) ~= "string" then refuse("merge %s is not a pair of tokens", rank) end
    local merged = left .. right
    local absent = not built.ids[left] and left or not built.ids[right] and right or not built.ids[merged] and merged
    if absent then refuse('merge %s needs "%s", which is not in the vocabulary', rank, absent) end
    if places[left] and places[right] then
      check(C.tp_tokenizer_add_merge(built.pointer, places[left], places[right], places[merged]))
    end
  end
end

local function add_model(built, model)
  local places, bytes_known = add_vocabulary(built, object("model.vocab", model.vocab))
  if bytes_known < 256 and model.unk_token then refuse("an unk_token for missing bytes is not supported") end
  add_merges(built, list("model.merges", model.merges), places)
end

---The file's added tokens and then the config's, each text once and with its id. The tokenizers library ignores the ids
---that added tokens claim and counts on from the vocabulary, and so does this.
local function numbered(built, own, config)
  local tokens, place, next_id = {}, {}, #arguments.sorted_keys(built.bytes)
  for _, token in ipairs(table.move(config.added, 1, #config.added, #own + 1, arguments.merged(own))) do
    local text = object("an added token", token).content
    if type(text) ~= "string" then refuse("an added token has no content") end
    local id = built.ids[text] or next_id
    if token.id ~= nil and id_of(text, token.id) ~= id then
      core.warn('the added token "%s" claims the id %d, but gets %d as in the tokenizers library', text, token.id, id)
    end
    if not built.ids[text] and built.bytes[id] then refuse("two tokens have the id %s", id) end
    if not (place[text] and token.named) then
      place[text] = place[text] or #tokens + 1
      tokens[place[text]] = arguments.merged(token, { id = id })
    end
    built.ids[text], next_id = id, math.max(next_id, id + 1)
  end
  return tokens
end

local function add_literals(built, added)
  for _, token in ipairs(added) do
    local text, id, special = token.content, token.id, token.special == true
    for _, flag in ipairs({ "lstrip", "rstrip", "single_word" }) do
      if token[flag] then refuse('the added token "%s" has %s, which is not supported', text, flag) end
    end
    check(C.tp_tokenizer_add_literal(built.pointer, text, #text, id, special, token.normalized == true))
    built.bytes[id], built.special[id] = text, special
  end
end

-- ---- The steps around it ----

local function flatten(what, step, key, steps)
  if step == nil then return steps end
  if object("the " .. what, step).type ~= "Sequence" then
    steps[#steps + 1] = step
    return steps
  end
  for _, inner in ipairs(list(key, step[key])) do
    flatten(what, inner, key, steps)
  end
  return steps
end

---Calls `handlers[step.type](built, step)` for each step of a part that may be a sequence, and gives the steps.
local function add_steps(built, what, part, key, handlers)
  local steps = flatten(what, part, key, {})
  for _, step in ipairs(steps) do
    if not handlers[step.type] then
      local known = table.concat(arguments.sorted_keys(handlers), ", ")
      refuse("the %s %s is not supported (supported: %s)", what, step.type, known ~= "" and known or "none")
    end
    handlers[step.type](built, step)
  end
  return steps
end

local function add_pattern(built, pattern, prefix_space)
  if pattern and pattern:find("%z") then refuse("a pattern with a zero byte is not supported") end
  check(C.tp_tokenizer_add_pattern(built.pointer, pattern, prefix_space == true))
end

local GPT2_WORDS = [['s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+]]

local PRE_TOKENIZERS = {
  ByteLevel = function(built, step)
    local prefix_space = built.config.prefix_space
    if prefix_space == nil then prefix_space = step.add_prefix_space end
    add_pattern(built, step.use_regex ~= false and GPT2_WORDS or nil, prefix_space)
  end,
  Digits = function(built, step) add_pattern(built, step.individual_digits and [[\p{N}]] or [[\p{N}+]]) end,
  Split = function(built, step)
    if step.behavior ~= "Isolated" then refuse("Split with the behavior %s is not supported", step.behavior) end
    local pattern = object("the pattern of Split", step.pattern)
    if type(pattern.Regex or pattern.String) ~= "string" then refuse("Split has neither a Regex nor a String") end
    add_pattern(built, pattern.Regex or pattern.String:gsub("%p", "\\%0"))
  end,
}

local function ignore() end

local function add_template(built, step)
  if built.framed then refuse("a second TemplateProcessing is not supported") end
  local texts = 0
  for _, piece in ipairs(list("the template", step.single)) do
    if object("a piece of the template", piece).Sequence then
      texts = texts + 1
    else
      local name = object("a piece of the template", piece.SpecialToken).id
      local token = object("the template's token", object("special_tokens", step.special_tokens)[name])
      for _, id in ipairs(list("the template's ids", token.ids)) do
        if not built.bytes[id] then refuse("the template's id %s is not in the vocabulary", id) end
        check(C.tp_tokenizer_add_frame(built.pointer, id, texts > 0))
        built.frames[texts > 0 and "eos" or "bos"] = true
      end
    end
  end
  if texts ~= 1 then refuse("the template holds the text %s times, not once", texts) end
  built.framed = true
end

---@class taper.TokenizerTables
---@field pointer ffi.cdata*
---@field bytes table<integer, string> by id
---@field ids table<string, integer> by the stored token
---@field special table<integer, boolean> by id
---@field config taper.TokenizerConfig
---@field frames {bos?: boolean, eos?: boolean} whether tokens go before and after every text

---Raises the bare cause, for the caller to name the file.
---@param given table a decoded tokenizer.json
---@param config taper.TokenizerConfig
---@return taper.TokenizerTables
function definition.build(given, config)
  local model = object("model", given.model)
  if (model.type or model.merges and "BPE") ~= "BPE" then
    refuse("the model %s is not supported, only byte-level BPE", model.type)
  end
  for _, key in ipairs({ "byte_fallback", "continuing_subword_prefix", "dropout", "end_of_word_suffix" }) do
    if model[key] and model[key] ~= "" and model[key] ~= 0 then refuse("BPE with %s is not supported", key) end
  end
  local pointer = ffi.gc(core.pointer(C.tp_tokenizer_new, model.ignore_merges == true), C.tp_tokenizer_free)
  local built = { pointer = pointer, bytes = {}, ids = {}, special = {}, config = config, frames = {} }
  add_steps(built, "normalizer", given.normalizer, "normalizers", {})
  add_steps(built, "decoder", given.decoder, "decoders", { ByteLevel = ignore })
  local steps = add_steps(built, "pre-tokenizer", given.pre_tokenizer, "pretokenizers", PRE_TOKENIZERS)
  for i = 1, math.max(#steps, 1) do
    if (steps[i] ~= nil and steps[i].type == "ByteLevel") ~= (i >= #steps) then
      refuse("only byte-level BPE is supported: the last pre-tokenizer, and no other, must be ByteLevel")
    end
  end
  add_model(built, model)
  add_literals(built, numbered(built, list("added_tokens", given.added_tokens), config))
  add_steps(
    built,
    "post-processor",
    given.post_processor,
    "processors",
    { ByteLevel = ignore, TemplateProcessing = add_template }
  )
  return built
end

return definition
