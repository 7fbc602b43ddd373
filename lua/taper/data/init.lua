-- Data for training: corpora of tokens, and loaders that cut them, or tensors, into batches.
local ffi = require "ffi"
local Corpus = require "taper.data.corpus"
local Loader = require "taper.data.loader"
local arguments = require "taper.internal.arguments"
local completions = require "taper.data.completions"
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local file = require "taper.io.file"
local handle = require "taper.tensor.handle"
local idx = require "taper.data.idx"
local modes = require "taper.tensor.modes"
local order = require "taper.data.order"
local scope = require "taper.tensor.scope"
local shards = require "taper.data.shards"
local sources = require "taper.data.sources"
local stream = require "taper.data.stream"
local text = require "taper.data.text"
local tokenize = require "taper.data.tokenize"

local raise, OPTIONAL = core.raise, arguments.OPTIONAL

local data = { documents = text.documents, fashion_mnist = idx.fashion_mnist, idx = idx.read, save_shard = shards.save }
data.tokenize, data.completions = tokenize.run, completions.open

local CHECKSUM_PART = 2 ^ 22 -- elements copied to the host at once

local Bytes, Words = ffi.typeof("const uint8_t *"), ffi.typeof("const int32_t *")

local function as_bytes(document)
  if document:byte(-1) ~= 10 then document = document .. "\n" end
  return { ids = ffi.cast(Bytes, document), count = #document, owner = document }
end

local LONG_DOCUMENT = 2 ^ 22 -- bytes

---A long document's ids stay in their tensor, since a copy would double the memory. Gives the end token apart then.
local function as_tokens(document, tokenizer)
  local is_long, ending = #document > LONG_DOCUMENT, ffi.new("int32_t[1]", tokenizer.eos or 0)
  if is_long then collectgarbage() end -- of what reading it left
  return scope.scope(function()
    local encoded = tokenizer:encode_tensor(document)
    if not is_long then
      local bytes = encoded:tobytes() .. (tokenizer.eos and ffi.string(ending, 4) or "")
      return { ids = ffi.cast(Words, bytes), count = #bytes / 4, owner = bytes }
    end
    local address = ffi.new("void *[1]")
    core.check(core.C.tp_data, handle.pointer("data.open", encoded), address)
    local piece = { ids = ffi.cast(Words, address[0]), count = encoded:numel(), owner = encoded:keep() }
    piece.continued = tokenizer.eos ~= nil
    return piece, tokenizer.eos and { ids = ffi.cast(Words, ending), count = 1, owner = ending }
  end)
end

---@class taper.CorpusOptions: taper.TextOptions
---@field tokenizer? table from tp.tokenizer.load; without one, the tokens of a text are its bytes
---@field token_type? "uint16"|"uint32"|"int64" of the ids in .bin files that have no header; uint16 by default
---@field eos? integer the id that ends a document in shards from other tools; by default the tokenizer's

local function read_text(source, files, settings, found)
  local pieces, tokenizer = {}, settings.tokenizer
  text.each(source, files, settings, found, function(document)
    if document == "" then return end
    for _, piece in ipairs({ (tokenizer and as_tokens or as_bytes)(document, tokenizer) }) do
      pieces[#pieces + 1] = piece
    end
  end)
  return Corpus.new_(tokenizer and "tokenized" or "bytes", pieces, source.files)
end

---The corpus at one path. Notes in `found` whether it held `shards` or `text`, beside what text.each notes.
local function open_source(path, settings, found)
  local manifest = shards.manifest(path)
  if manifest and not manifest.done then
    file.refuse(path, "its shards are unfinished; run the same taper tokenize again")
  elseif manifest and manifest.weights then
    local corpora = {}
    for i = 1, arguments.list(path, "the weights", manifest.weights) do
      corpora[i] = open_source(tokenize.source_folder(path, i), settings, found)
    end
    return data.mix(corpora, manifest.weights)
  end
  local source = sources.find(path, settings.exclude)
  local files = shards.among(source.files, settings.token_type)
  local corpus
  if files then
    corpus = shards.open(files, settings.token_type, settings.eos or settings.tokenizer and settings.tokenizer.eos)
  else
    corpus = read_text(source, source.train, settings, found)
    corpus.held_out = source.validation[1] and read_text(source, source.validation, settings, found)
  end
  corpus:claim_vocab_(settings.tokenizer and settings.tokenizer.size, path)
  found[files and "shards" or "text"] = true
  if corpus:count() == 0 then raise("%s: there is no text and no token in it", path) end
  return corpus
end

---The tokens at a path: text as tp.data.documents reads it, or token shards, which stay on the disk. Each document ends
---with a line end, or with the tokenizer's end-of-text token. A dataset's validation files are held out, and its test
---files left out. "PATH=WEIGHT,PATH=WEIGHT" is a mixture, as from tp.data.mix.
---@param path string
---@param options? taper.CorpusOptions
---@return taper.Corpus
function data.open(path, options)
  local op, optional = "data.open", arguments.optional
  local defaults = { tokenizer = optional("table"), token_type = optional("string"), eos = optional("number") }
  local settings = arguments.options(op, options, arguments.merged(text.DEFAULTS, defaults))
  if settings.eos then arguments.integer(op, "eos", settings.eos) end
  local corpora, found, paths, weights = {}, {}, sources.mixture(path)
  for i, each in ipairs(paths or { path }) do
    corpora[i] = open_source(each, settings, found)
  end
  if not found.text and (settings.field ~= "text" or settings.encoding) then
    raise("%s holds token shards, so it takes no %s", path, settings.encoding and "encoding" or "field")
  elseif not found.shards and (settings.token_type or settings.eos) then
    raise("%s holds no .bin file of token ids, so it takes no %s", path, settings.eos and "eos" or "token type")
  end
  text.check_used(path, settings, found)
  return weights and data.mix(corpora, weights) or corpora[1]
end

local function looks_like_bytes(corpus)
  if corpus.kind ~= "shards" then return corpus.kind == "bytes" end
  local count = math.min(corpus:count(), 2 ^ 16)
  return scope.scope(function() return corpus:tokens(1, count, { device = "cpu" }):max():item() < 256 end)
end

---A mixture: tp.data.windows takes its windows from the corpora in proportion to the weights, whatever their sizes.
---@param corpora taper.Corpus[]
---@param weights number[]
---@return taper.Corpus
function data.mix(corpora, weights)
  local op = "data.mix"
  local count, has_bytes = arguments.list(op, "the corpora", corpora), false
  if count == 0 or arguments.list(op, "the weights", weights) ~= count then
    raise("%s: expected one or more corpora and a weight for each, got %d and %d", op, count, #weights)
  end
  for i, corpus in ipairs(corpora) do
    if getmetatable(corpus) ~= Corpus then raise("%s: expected a corpus, got %s", op, arguments.describe(corpus)) end
    if corpus.sources then raise("%s: source %d is a mixture itself; mix its sources", op, i) end
    arguments.positive_number(op, "each weight", weights[i])
    has_bytes = has_bytes or corpus.kind == "bytes"
  end
  for _, corpus in ipairs(has_bytes and corpora or {}) do
    if not looks_like_bytes(corpus) then
      file.refuse(corpus.files[1], "its tokens cannot be mixed with bytes; give the tokenizer that made them")
    end
  end
  return Corpus.mixed_({ unpack(corpora) }, { unpack(weights) })
end

---@class taper.BatchOptions
---@field batch integer examples in a batch
---@field shuffle? boolean a new order for each epoch; true by default
---@field seed? integer picks the orders; 0 by default

---@class taper.WindowOptions: taper.BatchOptions
---@field length integer tokens in a window
---@field device? string
---@field documents? boolean also give each input's document within its window, and its position in that, from 0

---A loader of int32 `inputs` and `targets` of shape (batch, length) for next-token prediction. The corpus is cut into
---windows, and shuffling also moves the cuts from epoch to epoch.
---@param corpus taper.Corpus|string or a path for tp.data.open
---@param options taper.WindowOptions
---@return taper.Loader
function data.windows(corpus, options)
  local op = "data.windows"
  local defaults = { batch = OPTIONAL, length = OPTIONAL, shuffle = true, seed = 0, device = modes.get("device") }
  local settings = arguments.options(op, options, arguments.merged(defaults, { documents = false }))
  local source = type(corpus) == "string" and data.open(corpus) or corpus --[[@as taper.Corpus]]
  if getmetatable(source) ~= Corpus then
    raise("%s: expected a corpus or a path, got %s", op, arguments.describe(corpus))
  end
  local length = arguments.integer(op, "length", settings.length)
  if length < 1 then raise("%s: length must be at least 1", op) end
  if settings.documents and not source:has_documents_() then
    raise("%s: the shards do not say which id ends a document; open them with the option eos or tokenizer", op)
  end
  local examples = { count = 0, counts = {}, weights = source.weights, tokens = length, files = source.files }
  local parts = source.sources or { source }
  for i, part in ipairs(parts) do
    if part:count() <= length then
      local where = source.sources and (" in this split of %s"):format(file.printable(part.files[1])) or ""
      raise("%s: a window needs %d tokens, but there are %d%s", op, length + 1, part:count(), where)
    end
    examples.counts[i] = math.max(1, math.floor((part:count() - 1) / length) - (settings.shuffle and 1 or 0))
    examples.count = examples.count + examples.counts[i]
  end

  local function locate(pick)
    local part = parts[pick.source]
    local spare = part:count() - examples.counts[pick.source] * length
    return part, pick.index * length + (pick.key and order.hash(pick.key, 0) % spare or 0)
  end

  function examples.fetch(picks)
    local batch = {}
    for i = 1, settings.documents and 4 or 2 do
      batch[i] = ffi.new("int32_t[?]", #picks * length)
    end
    for i, pick in ipairs(picks) do
      local row, part, start = (i - 1) * length, locate(pick)
      part:read_(start, length, batch[1] + row)
      part:read_(start + 1, length, batch[2] + row)
      if settings.documents then part:read_documents_(start, length, batch[3] + row, batch[4] + row) end
    end
    for i, ids in ipairs(batch) do
      local bytes = ffi.string(ids, ffi.sizeof(ids))
      batch[i] = create.frombytes(bytes, "int32", { #picks, length }, { device = settings.device })
    end
    return unpack(batch)
  end

  function examples.checksum() return source:checksum_() end
  examples.prefetch = source.kind == "shards" and function(picks)
    for _, pick in ipairs(picks) do
      local part, start = locate(pick)
      part:prefetch_(start, length + 1)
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
        sum = stream.crc32(sum, bytes, #bytes)
      end
    end
    return sum
  end
  return Loader.new_(op, { count = #tensors[1], fetch = fetch, checksum = checksum }, settings)
end

return arguments.strict(data, "data.")
