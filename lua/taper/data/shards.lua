-- Token shards: llm.c's and modded-nanogpt's, with a header of 256 int32, and bare ids such as nanoGPT's.
local ffi = require "ffi"
local Corpus = require "taper.data.corpus"
local Outputs = require "taper.io.outputs"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local file_io = require "taper.io.file"
local fs = require "taper.io.fs"
local json_file = require "taper.io.json_file"

local C, raise = core.C, core.raise

local shards = {}

---The name of the file in which tp.data.tokenize describes a folder of shards.
shards.MANIFEST = "tokenize.json"

local HEADER = 1024
local FORMATS = {
  { magic = 20240520, version = 1, width = 2, pointer = ffi.typeof("uint16_t *") },
  { magic = 20240801, version = 7, width = 4, pointer = ffi.typeof("uint32_t *") },
}

local BARE = { uint16 = FORMATS[1], uint32 = FORMATS[2], int64 = { width = 8, pointer = ffi.typeof("int64_t *") } }

---Whether bare ids look wider than 16 bits: read as uint16, every second one is the high half of an id, and so is
---zero, or is tiny beside ids that are not.
local function looks_wide(path, size)
  local head = fs.read(path, 2 ^ 16)
  local halves, low, high = ffi.cast("const uint16_t *", head), 0, 0
  for i = 0, math.floor(#head / 4) - 1 do
    low, high = math.max(low, halves[2 * i]), math.max(high, halves[2 * i + 1])
  end
  return size % 4 == 0 and #head >= 64 and (high == 0 and low > 0 or high < 16 and low >= 2 ^ 15)
end

local function bare_format(path, size, token_type)
  if fs.read(path, 3) == "\31\139\8" then raise("%s: a token shard cannot be compressed; gunzip it", path) end
  if not token_type and looks_wide(path, size) then
    raise("%s: it has no shard header, and its ids look like uint32 or wider, not uint16; say which with "
      .. "--token-type (the option token_type)", path)
  end
  token_type = token_type or "uint16"
  local format = arguments.choice("data.open", "token type", token_type, BARE)
  if size % format.width ~= 0 then
    raise("%s: it has no shard header, and %d bytes are not bare %s tokens", path, size, token_type)
  end
  return format
end

local function header_of(path)
  local words, head = ffi.new("uint32_t[3]"), fs.read(path, 12)
  ffi.copy(words, head, #head)
  for _, format in ipairs(FORMATS) do
    if words[0] == format.magic then return format, words[1], words[2] end
  end
end

local function map(path, token_type, eos)
  local size, format, version, count = assert(fs.stat(path)).size, header_of(path)
  local skip = format and HEADER or 0
  if not format then
    format = bare_format(path, size, token_type)
    count = size / format.width
  elseif token_type and BARE[token_type] ~= format then
    raise("%s: its header says that the ids are uint%d, not %s", path, 8 * format.width, token_type)
  elseif version ~= format.version then
    raise("%s: the shard has version %d, but only %d is known", path, version, format.version)
  elseif size ~= HEADER + count * format.width then
    raise("%s: the header promises %d tokens of %d bytes, but the file has %d bytes", path, count, format.width, size)
  end
  if count == 0 then return nil end
  local start = ffi.gc(core.pointer(C.tp_file_map, path, size), function(at) C.tp_file_unmap(at, size) end)
  local ids = ffi.cast(format.pointer, start) + skip / format.width
  return { ids = ids, count = count, owner = start, mapped = format.width, eos = eos }
end

local function role(path)
  for word in path:match("[^/]*$"):lower():gmatch("%a+") do
    if word == "val" or word == "valid" or word == "validation" then return "validation" end
    if word == "train" or word == "test" then return word end
  end
end

---What tp.data.tokenize recorded in a folder, if anything.
---@param folder string
---@return table?
function shards.manifest(folder)
  local path = folder:gsub("/$", "") .. "/" .. shards.MANIFEST
  local manifest = fs.kind(path) == "file" and json_file.read(path)
  if not (manifest and manifest.format == "taper shards") then return nil end
  if manifest.version ~= 1 then file_io.refuse(path, "it is from a later version of Taper") end
  return manifest
end

---The shards among some files, or nil if those are text. A .bin file among other files counts if it has a header, is
---named for training or validation, or has a stated token type.
---@param files string[]
---@param token_type? string
---@return string[]?
function shards.among(files, token_type)
  local found, certain = {}, token_type ~= nil
  for _, file in ipairs(files) do
    local is_file = fs.kind(file) == "file" -- looking into a pipe would use up its start
    local is_bin = is_file and file:find("%.bin$")
    local has_header = (is_bin or is_file and #files == 1) and header_of(file)
    if is_bin or has_header then found[#found + 1] = file end
    if has_header or is_bin and role(file) then certain = true end
  end
  return #found > 0 and (certain or #found == #files) and found or nil
end

---@param found string[] from shards.among
---@param token_type? string
---@param eos? integer the id that ends a document, where no manifest gives it
---@return taper.Corpus
function shards.open(found, token_type, eos)
  local groups, manifests = { train = {}, validation = {}, test = {} }, {}
  for _, file in ipairs(found) do
    local group, folder = groups[role(file) or "train"], file_io.split(file)
    manifests[folder] = manifests[folder] or shards.manifest(folder .. ".") or {}
    group[#group + 1] = map(file, token_type, tonumber(manifests[folder].eos) or eos)
  end
  local held_out = #groups.validation > 0 and Corpus.new_("shards", groups.validation, found) or nil
  local corpus = #groups.train > 0 and Corpus.new_("shards", groups.train, found, held_out)
    or held_out or Corpus.new_("shards", groups.test, found)
  for _, file in ipairs(found) do
    corpus:claim_vocab_(tonumber(manifests[file_io.split(file)].vocab), file)
  end
  return corpus
end

local function header(format, count)
  return ffi.string(ffi.new("int32_t[256]", format.magic, format.version, count), HEADER)
end

local function packed(format, ids, count)
  local bytes = ffi.new("char[?]", count * format.width)
  local target = ffi.cast(format.pointer, bytes)
  for i = 0, count - 1 do
    target[i] = ids[i]
  end
  return ffi.string(bytes, count * format.width)
end

---A shard that is written a little at a time, and appears once it is whole.
---@class taper.ShardWriter
---@field count integer tokens so far
---@field package format table
---@field package file taper.File
local Writer = {}
Writer.__index = Writer

---@param path string
---@param vocab integer
---@return taper.ShardWriter
function shards.writer(path, vocab)
  os.remove(path) -- it could be a link to another file
  return setmetatable({ file = file_io.create(path), format = FORMATS[vocab <= 2 ^ 16 and 1 or 2], count = 0 }, Writer)
end

---@param ids ffi.cdata* a pointer to int32
---@param count integer at least 1
function Writer:append(ids, count)
  if self.count == 0 then self.file:write(header(self.format, 0)) end
  self.file:write(packed(self.format, ids, count))
  self.count = self.count + count
end

---Puts the count in the header, and gives the shard its name.
function Writer:commit()
  self.file:rewind()
  self.file:write(header(self.format, self.count))
  self.file:commit()
  self.file:close()
end

---Drops what was not committed.
function Writer:discard() self.file:close() end

---Writes a corpus as a token shard in llm.c's format, so that a large text is tokenized only once.
---@param path string
---@param corpus taper.Corpus
function shards.save(path, corpus)
  if getmetatable(corpus) ~= Corpus then raise("save_shard: expected a corpus from tp.data.open") end
  if corpus.sources then raise("save_shard: a shard cannot hold the weights of a mixture; use tp.data.tokenize") end
  Outputs.new({ { option = "save_shard", path = path } }):spare("the corpus", corpus.files)
  local count, largest = corpus:count(), 0
  if count >= 2 ^ 28 then raise("save_shard: %d tokens are too many for one shard; save parts with narrow", count) end
  local ids = ffi.new("int32_t[?]", count)
  corpus:read_(0, count, ids)
  for i = 0, count - 1 do
    largest = math.max(largest, ids[i])
  end
  local format = FORMATS[largest < 2 ^ 16 and 1 or 2]
  fs.write(path, header(format, count) .. packed(format, ids, count))
end

return shards
