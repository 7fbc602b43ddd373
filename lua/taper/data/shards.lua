-- Token shards: llm.c's and modded-nanogpt's, with a header of 256 int32, and nanoGPT's bare uint16.
local ffi = require "ffi"
local Corpus = require "taper.data.corpus"
local core = require "taper.internal.core"
local fs = require "taper.io.fs"

local C, raise = core.C, core.raise

local shards = {}

local HEADER = 1024
local FORMATS = {
  { magic = 20240520, version = 1, width = 2, pointer = ffi.typeof("uint16_t *") },
  { magic = 20240801, version = 7, width = 4, pointer = ffi.typeof("uint32_t *") },
}

local function header_of(path)
  local words, head = ffi.new("int32_t[3]"), fs.read(path, 12)
  ffi.copy(words, head, #head)
  for _, format in ipairs(FORMATS) do
    if words[0] == format.magic then return format, words[1], words[2] end
  end
end

local function map(path)
  local size, format, version, count = assert(fs.stat(path)).size, header_of(path)
  local skip = format and HEADER or 0
  if not format then
    if fs.read(path, 3) == "\31\139\8" then raise("%s: a token shard cannot be compressed; gunzip it", path) end
    if size % 2 == 1 then raise("%s: it has no shard header, and %d bytes are not bare uint16 tokens", path, size) end
    format, count = FORMATS[1], size / 2
  elseif version ~= format.version then
    raise("%s: the shard has version %d, but only %d is known", path, version, format.version)
  elseif count < 0 or size ~= HEADER + count * format.width then
    raise("%s: the header promises %d tokens of %d bytes, but the file has %d bytes", path, count, format.width, size)
  end
  if count == 0 then return nil end
  local start = ffi.gc(core.pointer(C.tp_file_map, path, size), function(at) C.tp_file_unmap(at, size) end)
  local ids = ffi.cast(format.pointer, start) + skip / format.width
  return { ids = ids, count = count, owner = start, mapped = format.width }
end

local function role(path)
  for word in path:match("[^/]*$"):lower():gmatch("%a+") do
    if word == "val" or word == "valid" or word == "validation" then return "validation" end
    if word == "train" or word == "test" then return word end
  end
end

---The shards at a path, or nil if it holds text. A .bin file among other files counts if it has a header, or is named
---for training or validation.
---@param path string
---@return taper.Corpus?
function shards.open(path)
  local files, found, certain = fs.files(path), {}, false
  for _, file in ipairs(files) do
    local is_bin = file:find("%.bin$")
    local has_header = (is_bin or #files == 1) and header_of(file)
    if is_bin or has_header then found[#found + 1] = file end
    if has_header or is_bin and role(file) then certain = true end
  end
  if #found == 0 or not certain and #found < #files then return nil end
  local groups = { train = {}, validation = {}, test = {} }
  for _, file in ipairs(found) do
    local group = groups[role(file) or "train"]
    group[#group + 1] = map(file)
  end
  local held_out = #groups.validation > 0 and Corpus.new_("shards", groups.validation) or nil
  if #groups.train > 0 then return Corpus.new_("shards", groups.train, held_out) end
  return held_out or Corpus.new_("shards", groups.test)
end

---Writes a corpus as a token shard in llm.c's format, so that a large text is tokenized only once.
---@param path string
---@param corpus taper.Corpus
function shards.save(path, corpus)
  if getmetatable(corpus) ~= Corpus then raise("save_shard: expected a corpus from tp.data.open") end
  local count, largest = corpus:count(), 0
  if count >= 2 ^ 28 then raise("save_shard: %d tokens are too many for one shard; save parts with narrow", count) end
  local ids = ffi.new("int32_t[?]", count)
  corpus:read_(0, count, ids)
  for i = 0, count - 1 do
    largest = math.max(largest, ids[i])
  end
  local format = FORMATS[largest < 2 ^ 16 and 1 or 2]
  local header = ffi.new("int32_t[256]", format.magic, format.version, count)
  local bytes = ffi.new("char[?]", HEADER + count * format.width)
  ffi.copy(bytes, header, HEADER)
  local packed = ffi.cast(format.pointer, bytes + HEADER)
  for i = 0, count - 1 do
    packed[i] = ids[i]
  end
  fs.write(path, ffi.string(bytes, ffi.sizeof(bytes)))
end

return shards
