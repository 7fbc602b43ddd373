-- Data for training: corpora of tokens, and loaders that cut them, or tensors, into batches.
local ffi = require "ffi"
local Corpus = require "taper.data.corpus"
local Loader = require "taper.data.loader"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local gzip = require "taper.data.gzip"
local handle = require "taper.tensor.handle"
local idx = require "taper.data.idx"
local modes = require "taper.tensor.modes"
local order = require "taper.data.order"
local scope = require "taper.tensor.scope"
local shards = require "taper.data.shards"
local text = require "taper.data.text"

local raise, OPTIONAL = core.raise, arguments.OPTIONAL

local data = { documents = text.documents, fashion_mnist = idx.fashion_mnist, idx = idx.read, save_shard = shards.save }

local CHECKSUM_PART = 2 ^ 22 -- elements copied to the host at once

local Bytes, Words = ffi.typeof("const uint8_t *"), ffi.typeof("const int32_t *")

local function as_bytes(document)
  if document:byte(-1) ~= 10 then document = document .. "\n" end
  return { ids = ffi.cast(Bytes, document), count = #document, owner = document }
end

local function as_tokens(document, tokenizer)
  local bytes = scope.scope(function() return tokenizer:encode_tensor(document):tobytes() end)
  if tokenizer.eos then bytes = bytes .. ffi.string(ffi.new("int32_t[1]", tokenizer.eos), 4) end
  return { ids = ffi.cast(Words, bytes), count = #bytes / 4, owner = bytes }
end

---@class taper.CorpusOptions: taper.TextOptions
---@field tokenizer? table from tp.tokenizer.load; without one, the tokens of a text are its bytes
---@field token_type? "uint16"|"uint32"|"int64" of the ids in .bin files that have no header; uint16 by default

---The tokens at a path: text as tp.data.documents reads it, or token shards, which stay on the disk. Each document ends
---with a line end, or with the tokenizer's end-of-text token.
---@param path string
---@param options? taper.CorpusOptions
---@return taper.Corpus
function data.open(path, options)
  local defaults = { tokenizer = arguments.optional("table"), token_type = arguments.optional("string") }
  local settings = arguments.options("data.open", options, arguments.merged(text.DEFAULTS, defaults))
  local files = text.files(path, settings.exclude)
  local corpus = shards.open(files, settings.token_type)
  if corpus and (settings.field ~= "text" or settings.encoding) then
    raise("%s holds token shards, so it takes no %s", path, settings.encoding and "encoding" or "field")
  elseif not corpus and settings.token_type then
    raise("%s holds no .bin file of token ids, so it takes no token type", path)
  elseif not corpus then
    local pieces, tokenizer = {}, settings.tokenizer
    for _, document in ipairs(text.read(path, files, settings)) do
      if document ~= "" then pieces[#pieces + 1] = (tokenizer and as_tokens or as_bytes)(document, tokenizer) end
    end
    corpus = Corpus.new_(tokenizer and "tokenized" or "bytes", pieces, files)
  end
  if corpus:count() == 0 then raise("%s: there is no text and no token in it", path) end
  return corpus
end

---@class taper.BatchOptions
---@field batch integer examples in a batch
---@field shuffle? boolean a new order for each epoch; true by default
---@field seed? integer picks the orders; 0 by default

---@class taper.WindowOptions: taper.BatchOptions
---@field length integer tokens in a window
---@field device? string

---A loader of int32 `inputs` and `targets` of shape (batch, length) for next-token prediction. The corpus is cut into
---windows, and shuffling also moves the cuts from epoch to epoch.
---@param corpus taper.Corpus|string or a path for tp.data.open
---@param options taper.WindowOptions
---@return taper.Loader
function data.windows(corpus, options)
  local op = "data.windows"
  local defaults = { batch = OPTIONAL, length = OPTIONAL, shuffle = true, seed = 0, device = modes.get("device") }
  local settings = arguments.options(op, options, defaults)
  local source = type(corpus) == "string" and data.open(corpus) or corpus --[[@as taper.Corpus]]
  if getmetatable(source) ~= Corpus then
    raise("%s: expected a corpus or a path, got %s", op, arguments.describe(corpus))
  end
  local length, total = arguments.integer(op, "length", settings.length), source:count()
  if length < 1 then raise("%s: length must be at least 1", op) end
  if total <= length then raise("%s: a window needs %d tokens, but there are %d", op, length + 1, total) end
  local count = math.max(1, math.floor((total - 1) / length) - (settings.shuffle and 1 or 0))
  local spare = total - count * length

  local function start(pick) return pick.index * length + (pick.key and order.hash(pick.key, 0) % spare or 0) end

  local function gather(picks, shift)
    local ids = ffi.new("int32_t[?]", #picks * length)
    for i, pick in ipairs(picks) do
      source:read_(start(pick) + shift, length, ids + (i - 1) * length)
    end
    return create.frombytes(ffi.string(ids, ffi.sizeof(ids)), "int32", { #picks, length }, { device = settings.device })
  end

  local examples = { count = count, tokens = length, files = source.files }
  function examples.checksum() return source:checksum_() end
  function examples.fetch(picks) return gather(picks, 0), gather(picks, 1) end
  examples.prefetch = source.kind == "shards" and function(picks)
    for _, pick in ipairs(picks) do
      source:prefetch_(start(pick), length + 1)
    end
  end or nil
  return Loader.new_(op, examples, settings)
end

---A loader of matching rows from a list of tensors on one device, such as {images, labels}.
---@param tensors taper.Tensor[]
---@param options taper.BatchOptions
---@return taper.Loader
function data.batches(tensors, options)
  local op = "data.batches"
  local settings = arguments.options(op, options, { batch = OPTIONAL, shuffle = true, seed = 0 })
  if type(tensors) ~= "table" or arguments.list(op, "the tensors", tensors) == 0 then
    raise("%s: expected a list of tensors", op)
  end
  for i, x in ipairs(tensors) do
    handle.peek(op, x)
    if #x ~= #tensors[1] then raise("%s: tensor %d has %d rows, but the first has %d", op, i, #x, #tensors[1]) end
  end
  if #tensors[1] == 0 then raise("%s: the tensors have no rows", op) end

  local function fetch(picks)
    local indices, batch = {}, {}
    for i, pick in ipairs(picks) do
      indices[i] = pick.index
    end
    local rows = create.tensor(indices, { dtype = "int64", device = tensors[1]:device() })
    for i, x in ipairs(tensors) do
      batch[i] = x[rows]
    end
    return unpack(batch)
  end

  local function checksum()
    local sum, count = 0, #tensors[1]
    for _, x in ipairs(tensors) do
      local rows = math.max(1, math.floor(CHECKSUM_PART * count / math.max(x:numel(), 1)))
      for first = 1, count, rows do
        local bytes = scope.scope(function() return x:narrow(1, first, math.min(rows, count - first + 1)):tobytes() end)
        sum = gzip.crc32(sum, bytes, #bytes)
      end
    end
    return sum
  end
  return Loader.new_(op, { count = #tensors[1], fetch = fetch, checksum = checksum }, settings)
end

return arguments.strict(data, "data.")
