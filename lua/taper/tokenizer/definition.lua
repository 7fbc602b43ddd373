-- Builds a tokenizer in the core from a tokenizer.json. Whatever would change the ids and is not supported is refused.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local fields = require "taper.tokenizer.fields"
local steps = require "taper.tokenizer.steps"
local utf8 = require "taper.internal.utf8"

local C = core.C
local refuse, check, object, list = fields.refuse, fields.check, fields.object, fields.list

local definition = {}

local function id_of(token, id)
  if type(id) ~= "number" or id % 1 ~= 0 or id < 0 or id >= C.TP_MOST_TOKENS then
    refuse('the id of "%s" is %s, not a whole number below %s', token, arguments.describe(id), C.TP_MOST_TOKENS)
  end
  return id
end

-- ---- The vocabulary ----

---The byte that each character of a byte-level token stands for: visible Latin-1 for itself, the rest from U+0100 on.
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

---The bytes of a byte-level token. Nil if it has a character outside the alphabet, since no word can contain it.
local function bytes_of(token)
  if not token:find("[^!-~]") then return token end
  local bytes = {}
  for character in utf8.characters(token) do
    if not definition.alphabet[character] then return nil end
    bytes[#bytes + 1] = definition.alphabet[character]
  end
  return table.concat(bytes)
end

---Gives the place in the core of each token that a word can contain, and how many of them are single bytes.
local function add_vocabulary(built, vocabulary)
  local places, single_bytes = {}, 0
  for token, id in pairs(vocabulary) do
    if built.bytes[id_of(token, id)] then refuse("two tokens have the id %s", id) end
    local bytes = token
    if built.byte_level then bytes = bytes_of(token) end
    built.bytes[id], built.ids[token], built.count = bytes or token, id, built.count + 1
    if bytes and bytes ~= "" then
      places[token] = C.tp_tokenizer_add_token(built.pointer, bytes, #bytes, id)
      check(math.min(places[token], 0))
      single_bytes = single_bytes + (#bytes == 1 and 1 or 0)
    end
  end
  return places, single_bytes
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

local function set_alphabet(built, model, places)
  if built.byte_level and model.byte_fallback then refuse("byte-level BPE with byte_fallback is not supported") end
  local unknown = model.unk_token
  if unknown and not places[unknown] then refuse('the unk_token "%s" is not in the vocabulary', unknown) end
  local alphabet = ffi.new("tp_alphabet", not built.byte_level)
  alphabet.unknown, alphabet.fuse_unknown = places[unknown] or -1, model.fuse_unk == true
  for byte = 0, 255 do
    alphabet.fallback[byte] = model.byte_fallback and places[("<0x%02X>"):format(byte)] or -1
  end
  check(C.tp_tokenizer_set_alphabet(built.pointer, alphabet))
end

local function add_model(built, model)
  local places, single_bytes = add_vocabulary(built, object("model.vocab", model.vocab))
  if not built.byte_level or single_bytes < 256 then set_alphabet(built, model, places) end
  add_merges(built, list("model.merges", model.merges), places)
end

-- ---- Added tokens ----

---The file's added tokens and then the config's, each text once and with its id. The tokenizers library ignores the ids
---that added tokens claim and counts on from the vocabulary, and so does this.
local function numbered(built, own, config)
  local tokens, place, next_id = {}, {}, built.count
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

local function add_added_tokens(built, tokens)
  for _, token in ipairs(tokens) do
    local text, flags = token.content, ffi.new("tp_added_token", token.id)
    for _, flag in ipairs({ "special", "normalized", "single_word", "lstrip", "rstrip" }) do
      flags[flag] = token[flag] == true
    end
    check(C.tp_tokenizer_add_added_token(built.pointer, text, #text, flags))
    built.bytes[token.id], built.special[token.id] = text, flags.special
  end
end

-- ---- The whole ----

---@class taper.TokenizerTables
---@field pointer ffi.cdata*
---@field byte_level? boolean tokens spell bytes, not characters
---@field count integer of the tokens in the vocabulary, without the added ones
---@field bytes table<integer, string> by id
---@field ids table<string, integer> by the stored token
---@field special table<integer, boolean> by id
---@field config taper.TokenizerConfig
---@field frames {bos?: boolean, eos?: boolean} whether tokens go before and after every text
---@field decoders (fun(parts: string[], continuation: boolean): string[])[]

---Raises the bare cause, for the caller to name the file.
---@param given table a decoded tokenizer.json
---@param config taper.TokenizerConfig
---@return taper.TokenizerTables
function definition.build(given, config)
  local model = object("model", given.model)
  -- Older files, such as GPT-2's and BERT's, state no type.
  local kind = model.type or model.merges and "BPE" or model.max_input_chars_per_word and "WordPiece"
    or "with no merges"
  if kind ~= "BPE" then refuse("the model %s is not supported, only BPE", kind) end
  for _, key in ipairs({ "continuing_subword_prefix", "dropout", "end_of_word_suffix" }) do
    if model[key] and model[key] ~= "" and model[key] ~= 0 then refuse("BPE with %s is not supported", key) end
  end
  if config.llama_scheme and model.byte_fallback then
    given = arguments.merged(given, steps.llama(config.llama_scheme))
  end
  local pointer = ffi.gc(core.pointer(C.tp_tokenizer_new, model.ignore_merges == true), C.tp_tokenizer_free)
  local built = { pointer = pointer, count = 0, bytes = {}, ids = {}, special = {}, config = config, frames = {} }
  steps.add_before_model(built, given)
  add_model(built, model)
  add_added_tokens(built, numbered(built, list("added_tokens", given.added_tokens), config))
  steps.add_after_model(built, given)
  return built
end

return definition
