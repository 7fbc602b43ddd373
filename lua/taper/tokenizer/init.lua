-- BPE tokenizers, from Hugging Face's tokenizer.json.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local config = require "taper.tokenizer.config"
local core = require "taper.internal.core"
local definition = require "taper.tokenizer.definition"
local file = require "taper.io.file"
local fs = require "taper.io.fs"
local handle = require "taper.tensor.handle"
local hub = require "taper.io.hub"
local json_file = require "taper.io.json_file"

local raise, describe = core.raise, arguments.describe

local tokenizer = {}

local DEFINITION = "tokenizer.json"

---Turns text into token ids, which count from 0, and back.
---@class taper.Tokenizer
---@field size integer one more than the largest id
---@field eos? integer the id that ends a text
---@field bos? integer the id that starts one
---@field package tables taper.TokenizerTables
---@field package files table<string, string> the contents of the files that define it
local Tokenizer = {}
Tokenizer.__index = Tokenizer

function Tokenizer:__tostring()
  return ("Tokenizer(%sBPE, %d ids)"):format(self.tables.byte_level and "byte-level " or "", self.size)
end

---@class taper.EncodeOptions
---@field add_special_tokens? boolean add the tokens that the file puts around every text (true)
---@field split_special_tokens? boolean treat "<|endoftext|>" and its like as ordinary text (as the files say, or false)

---The ids of a text as an int32 tensor on the CPU.
---@param text string
---@param options? taper.EncodeOptions
---@return taper.Tensor
function Tokenizer:encode_tensor(text, options)
  if type(text) ~= "string" then raise("encode: expected a string, got %s", describe(text)) end
  local defaults = { add_special_tokens = true, split_special_tokens = self.tables.config.split_special_tokens }
  options = arguments.options("encode", options, defaults)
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

---@class taper.DecodeOptions
---@field skip_special_tokens? boolean (false)
---@field continuation? boolean the ids follow others, so a space that starts them is kept (false)

---The bytes that the ids stand for. They may end in the middle of a character.
---@param ids integer[]|taper.Tensor
---@param options? taper.DecodeOptions
---@return string
function Tokenizer:decode(ids, options)
  options = arguments.options("decode", options, { skip_special_tokens = false, continuation = false })
  if handle.is_tensor(ids) then ids = ids:totable() end
  if type(ids) ~= "table" then raise("decode: expected a list of ids, got %s", describe(ids)) end
  local parts = {}
  for i = 1, arguments.list("decode", "the ids", ids) do
    local id = ids[i]
    local bytes = self.tables.bytes[id] or raise("decode: %s is not one of the %d ids", describe(id), self.size)
    if not (options.skip_special_tokens and self.tables.special[id]) then parts[#parts + 1] = bytes end
  end
  for _, decoder in ipairs(self.tables.decoders) do
    parts = decoder(parts, options.continuation)
  end
  return table.concat(parts)
end

---The id of a token as tokenizer.json spells it, or nil.
---@param token string
---@return integer?
function Tokenizer:token_to_id(token)
  return self.tables.ids[arguments.typed("token_to_id", "the token", token, "string")]
end

---Whether its files name a class of transformers.
---@nodoc
---@return boolean
function Tokenizer:names_class() return self.tables.config.class ~= nil end

---Refuses a folder that holds files of another tokenizer which saving would not replace, as they would change the ids.
---@nodoc
---@param folder string
function Tokenizer:check_folder(folder)
  local path = folder .. "/" .. DEFINITION
  if fs.kind(path) == "file" and file.read(path) == self.files[DEFINITION] then return end
  for _, name in ipairs(config.FILES) do
    if not self.files[name] and fs.kind(folder .. "/" .. name) then
      file.refuse(folder, "its %s belongs to another tokenizer; remove it, or choose another folder", name)
    end
  end
end

---Writes the tokenizer's files, as they were read, into a folder.
---@param folder string
function Tokenizer:save(folder)
  self:check_folder(file.path("save", folder))
  fs.mkdir(folder)
  for name, contents in pairs(self.files) do
    fs.write(folder .. "/" .. name, contents)
  end
end

---Sets `bos` or `eos`. Where the files name no such token, GPT-2's serves as both ends of a text.
local function set_end(self, path, role)
  local tables, key = self.tables, "add_" .. role .. "_token"
  self[role] = tables.ids[tables.config.roles[role .. "_token"] or "<|endoftext|>"]
  if tables.config[key] and not tables.frames[role] then
    core.warn("%s: its post-processor adds no %s token, and overrules %s as it does in transformers", path, role, key)
  end
end

---Reads a tokenizer.json alone, or with the files beside it in a model's folder or on the Hugging Face hub.
---@param source string
---@param options? {revision?: string}
---@return taper.Tokenizer
function tokenizer.load(source, options)
  local revision = arguments.options("tokenizer.load", options, { revision = "main" }).revision
  local is_file = fs.kind(file.path("tokenizer.load", source)) == "file"
  if is_file and revision ~= "main" then file.refuse(source, "it is a file, and a revision is for the hub") end
  local folder = not is_file and hub.open(source, revision)
  local path = folder and folder:need(DEFINITION) or source
  local given, text = json_file.read(path)
  local self = { files = { [DEFINITION] = text }, size = 0 }
  for _, name in ipairs({ "chat_template.jinja", unpack(config.FILES) }) do
    local found = folder and folder:find(name)
    self.files[name] = found and file.read(found) or nil
  end
  self.tables = file.blame(path, definition.build, given, config.read(source, self.files))
  for id in pairs(self.tables.bytes) do
    self.size = math.max(self.size, id + 1)
  end
  set_end(self, path, "bos")
  set_end(self, path, "eos")
  return setmetatable(self, Tokenizer)
end

arguments.strict(Tokenizer)
return arguments.strict(tokenizer, "tokenizer.")
