-- Byte-level BPE tokenizers, from Hugging Face's tokenizer.json.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local definition = require "taper.tokenizer.definition"
local file = require "taper.io.file"
local fs = require "taper.io.fs"
local handle = require "taper.tensor.handle"
local hub = require "taper.io.hub"
local json_file = require "taper.io.json_file"

local raise, describe = core.raise, arguments.describe

local tokenizer = {}

---Turns text into token ids, which count from 0, and back.
---@class taper.Tokenizer
---@field size integer one more than the largest id
---@field eos? integer the id that ends a text
---@field bos? integer the id that starts one
---@field package tables taper.TokenizerTables
---@field package files table<string, string> the contents of the files that define it
local Tokenizer = {}
Tokenizer.__index = Tokenizer

function Tokenizer:__tostring() return ("Tokenizer(byte-level BPE, %d ids)"):format(self.size) end

---@class taper.EncodeOptions
---@field add_special_tokens? boolean add the tokens that the file puts around every text (true)
---@field split_special_tokens? boolean treat "<|endoftext|>" and its like as ordinary text (false)

---The ids of a text as an int32 tensor on the CPU.
---@param text string
---@param options? taper.EncodeOptions
---@return taper.Tensor
function Tokenizer:encode_tensor(text, options)
  if type(text) ~= "string" then raise("encode: expected a string, got %s", describe(text)) end
  options = arguments.options("encode", options, { add_special_tokens = true, split_special_tokens = false })
  local settings = ffi.new("tp_encode_options", not options.add_special_tokens, options.split_special_tokens)
  core.anchor(self)
  local ids = handle.make(core.C.tp_tokenizer_encode, self.tables.pointer, text, #text, settings)
  if settings.dropped > 0 then
    core.warn("the text has bytes that the tokenizer has no token for; they are left out")
  end
  return ids
end

---The ids of a text as a list.
---@param text string
---@param options? taper.EncodeOptions
---@return integer[]
function Tokenizer:encode(text, options) return self:encode_tensor(text, options):totable() end

---The bytes that the ids stand for. They may end in the middle of a character.
---@param ids integer[]|taper.Tensor
---@param options? {skip_special_tokens?: boolean}
---@return string
function Tokenizer:decode(ids, options)
  local skip = arguments.options("decode", options, { skip_special_tokens = false }).skip_special_tokens
  if handle.is_tensor(ids) then ids = ids:totable() end
  if type(ids) ~= "table" then raise("decode: expected a list of ids, got %s", describe(ids)) end
  local parts = {}
  for i, id in ipairs(ids) do
    local bytes = self.tables.bytes[id] or raise("decode: %s is not one of the %d ids", describe(id), self.size)
    parts[i] = skip and self.tables.special[id] and "" or bytes
  end
  return table.concat(parts)
end

---The id of a token as tokenizer.json spells it, or nil.
---@param token string
---@return integer?
function Tokenizer:token_to_id(token) return self.tables.ids[token] end

---Writes the tokenizer's files, as they were read, into a folder.
---@param folder string
function Tokenizer:save(folder)
  fs.mkdir(file.path("save", folder))
  for name, contents in pairs(self.files) do
    file.write(folder .. "/" .. name, contents)
  end
end

local COMPANIONS = { "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja" }

---Where the files name no such token, GPT-2's serves as both ends of a text.
local function named_id(self, settings, key)
  local token = settings[key] or "<|endoftext|>"
  return self.tables.ids[type(token) == "table" and token.content or token]
end

---Reads a tokenizer.json, the one in a model's folder, or that of a model on the Hugging Face hub.
---@param source string
---@param options? {revision?: string}
---@return taper.Tokenizer
function tokenizer.load(source, options)
  local revision = arguments.options("tokenizer.load", options, { revision = "main" }).revision
  local is_file = fs.kind(file.path("tokenizer.load", source)) == "file"
  local folder = not is_file and hub.open(source, revision)
  local path = folder and folder:need("tokenizer.json") or source
  local given, text = json_file.read(path)
  local self = { tables = file.blame(path, definition.build, given), files = { ["tokenizer.json"] = text }, size = 0 }
  for id in pairs(self.tables.bytes) do
    self.size = math.max(self.size, id + 1)
  end
  local settings = {}
  for _, name in ipairs(COMPANIONS) do
    local found = folder and folder:find(name)
    if found then self.files[name] = file.read(found) end
    for key, value in pairs(found and name:find("%.json$") and json_file.decode(found, self.files[name]) or {}) do
      settings[key] = settings[key] or value
    end
  end
  self.eos, self.bos = named_id(self, settings, "eos_token"), named_id(self, settings, "bos_token")
  return setmetatable(self, Tokenizer)
end

return tokenizer
