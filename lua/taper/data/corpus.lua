-- A long sequence of token ids that lies in pieces: strings, buffers or mapped files.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local stream = require "taper.data.stream"

local raise = core.raise

---@class taper.Piece
---@field ids ffi.cdata* a pointer to unsigned integers of any width
---@field count integer
---@field owner any keeps the memory alive
---@field mapped? integer the bytes of one id, if they lie in a mapped file
---@field eos? integer the id that ends a document in a shard. Any other piece is one document
---@field continued? boolean its document goes on in the next piece

---Token ids to train on, from tp.data.open.
---@class taper.Corpus
---@field package pieces taper.Piece[]
---@field package starts integer[] where each piece starts, from 0; then the total
---@field held_out? taper.Corpus the files that are named for validation
---@field kind "bytes"|"tokenized"|"shards"
---@field files string[] the paths that it was read from
---@field vocab? integer the size of the vocabulary, where the tokenizer or the shards' manifest gives it
---@field sources? taper.Corpus[] of a mixture, whose own tokens are theirs one after another
---@field weights? number[] of those
local Corpus = {}
Corpus.__index = Corpus

---@param kind "bytes"|"tokenized"|"shards"
---@param pieces taper.Piece[]
---@param files string[]
---@param held_out? taper.Corpus files that were set aside for validation
---@return taper.Corpus
function Corpus.new_(kind, pieces, files, held_out)
  local starts = { 0 }
  for i, piece in ipairs(pieces) do
    starts[i + 1] = starts[i] + piece.count
  end
  return setmetatable({ kind = kind, pieces = pieces, starts = starts, files = files, held_out = held_out }, Corpus)
end

---A mixture, whose weights only loaders heed.
---@param sources taper.Corpus[]
---@param weights number[]
---@return taper.Corpus
function Corpus.mixed_(sources, weights)
  local pieces, files, held_out, kind = {}, {}, {}, sources[1].kind
  for _, source in ipairs(sources) do
    table.move(source.pieces, 1, #source.pieces, #pieces + 1, pieces)
    table.move(source.files, 1, #source.files, #files + 1, files)
    held_out[#held_out + 1] = source.held_out
    if source.kind == "shards" then kind = "shards" end
  end
  local self = Corpus.new_(kind, pieces, files, #held_out == #sources and Corpus.mixed_(held_out, weights) or nil)
  self.sources, self.weights = sources, weights
  for _, source in ipairs(sources) do
    self:claim_vocab_(source.vocab, source.files[1])
  end
  return self
end

---Notes the size of the vocabulary that the tokens of `path` come from, if known, and refuses a second one.
---@param vocab? integer
---@param path string
function Corpus:claim_vocab_(vocab, path)
  if vocab and self.vocab and vocab ~= self.vocab then
    raise("%s: two tokenizers are mixed, one of %d ids and one of %d; use the same for all", path, vocab, self.vocab)
  end
  self.vocab = self.vocab or vocab
end

---How many tokens there are.
---@return integer
function Corpus:count() return self.starts[#self.starts] end

---Calls `visit(piece, offset in it, length, tokens so far)` for each part of a range that counts from 0.
---@package
function Corpus:each_part(at, count, visit)
  local starts, low, high = self.starts, 1, #self.pieces
  while low < high do
    local middle = math.ceil((low + high) / 2)
    if starts[middle] <= at then low = middle else high = middle - 1 end
  end
  local done = 0
  while done < count do
    local offset = at + done - starts[low]
    local length = math.min(count - done, self.pieces[low].count - offset)
    visit(self.pieces[low], offset, length, done)
    done, low = done + length, low + 1
  end
end

local function copy(target, source, count)
  for i = 0, count - 1 do
    target[i] = source[i]
  end
end

---Writes `count` ids from `at`, which counts from 0, to an int32 pointer.
function Corpus:read_(at, count, target)
  self:each_part(at, count, function(piece, offset, length, done) copy(target + done, piece.ids + offset, length) end)
end

---Writes the number of each token's document within a range, and its position in that, both from 0.
function Corpus:read_documents_(at, count, documents, positions)
  local document, position = 0, 0
  self:each_part(at, count, function(piece, offset, length, done)
    for i = 0, length - 1 do
      documents[done + i], positions[done + i], position = document, position, position + 1
      local is_last = i == length - 1 and not piece.mapped and not piece.continued
      local ends = is_last or piece.eos and piece.ids[offset + i] == piece.eos
      if ends then document, position = document + 1, 0 end
    end
  end)
end

---Whether it is known where documents end.
---@return boolean
function Corpus:has_documents_()
  for _, piece in ipairs(self.pieces) do
    if piece.mapped and not piece.eos then return false end
  end
  return true
end

---Has the system fetch a range from the disk in the background.
function Corpus:prefetch_(at, count)
  self:each_part(at, count, function(piece, offset, length)
    if piece.mapped then core.C.tp_file_prefetch(piece.ids + offset, length * piece.mapped) end
  end)
end

local BLOCK, SAMPLED_BLOCKS = 2 ^ 12, 2 ^ 12

---A checksum of the ids. Shards may be larger than memory, so of a long one it reads 2^24 ids, evenly spread.
---@return integer
function Corpus:checksum_()
  local total, ids, sum = self:count(), ffi.new("int32_t[?]", BLOCK), 0
  if self.sources then
    for i, source in ipairs(self.sources) do
      sum = stream.crc32(sum, ffi.new("double[2]", source:checksum_(), self.weights[i]), 16)
    end
    return sum
  end
  local stride = self.kind == "shards" and math.max(BLOCK, math.ceil(total / SAMPLED_BLOCKS)) or BLOCK
  for at = 0, total - 1, stride do
    local count = math.min(BLOCK, total - at)
    self:read_(at, count, ids)
    sum = stream.crc32(sum, ids, 4 * count)
  end
  return sum
end

local function range(op, corpus, first, count)
  first = arguments.integer(op, "the first position", first or 1)
  count = arguments.integer(op, "the count", count or corpus:count() - first + 1)
  if first < 1 or count < 0 or first - 1 + count > corpus:count() then
    raise("%s: %d tokens from position %d do not lie within %d", op, count, first, corpus:count())
  end
  return first - 1, count
end

---`count` tokens from position `first`, by default all, as an int32 tensor.
---@param first? integer
---@param count? integer
---@param options? taper.TensorOptions
---@return taper.Tensor
function Corpus:tokens(first, count, options)
  local at, length = range("tokens", self, first, count)
  local ids = ffi.new("int32_t[?]", length)
  self:read_(at, length, ids)
  return create.frombytes(ffi.string(ids, 4 * length), "int32", { length }, options)
end

---`count` tokens from position `first` as a corpus, without a copy.
---@param first integer
---@param count? integer
---@return taper.Corpus
function Corpus:narrow(first, count)
  if self.sources then raise("narrow: a part of a mixture would lose its weights; narrow its sources") end
  local pieces, at, length = {}, range("narrow", self, first, count)
  self:each_part(at, length, function(piece, offset, part)
    pieces[#pieces + 1] = arguments.merged(piece, { ids = piece.ids + offset, count = part })
  end)
  return Corpus.new_(self.kind, pieces, self.files)
end

---The first tokens, up to `most`. A mixture takes the first of each source in the shares of its weights, so it ends
---where one of them does.
---@param most? number
---@return taper.Corpus
function Corpus:head_(most)
  local count, total, heads = math.min(most or math.huge, self:count()), 0, {}
  if not self.sources then return self:narrow(1, count) end
  for _, weight in ipairs(self.weights) do
    total = total + weight
  end
  for i, source in ipairs(self.sources) do
    count = math.min(count, source:head_():count() * total / self.weights[i])
  end
  for i, source in ipairs(self.sources) do
    heads[i] = source:head_(math.floor(count * self.weights[i] / total + 0.5))
  end
  return Corpus.mixed_(heads, self.weights)
end

---A part to train on and a part to validate on: the files whose names say so if there are any, else the last
---`fraction` (0.05 by default) of the tokens. A mixture splits each of its sources.
---@param fraction? number
---@return taper.Corpus train, taper.Corpus validation
function Corpus:split(fraction)
  fraction = fraction or 0.05
  if type(fraction) ~= "number" or not (fraction >= 0 and fraction < 1) then
    raise("split: the fraction must be from 0 up to 1, not %s", arguments.describe(fraction))
  end
  if self.sources then
    local train, validation = {}, {}
    for i, source in ipairs(self.sources) do
      train[i], validation[i] = source:split(fraction)
    end
    return Corpus.mixed_(train, self.weights), Corpus.mixed_(validation, self.weights)
  end
  if self.held_out then return self:narrow(1), self.held_out end
  local kept = self:count() - math.floor(fraction * self:count())
  return self:narrow(1, kept), self:narrow(kept + 1)
end

return arguments.strict(Corpus)
