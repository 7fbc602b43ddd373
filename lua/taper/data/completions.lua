-- Records with a prompt and a completion, as batches whose targets are the completions alone.
local ffi = require "ffi"
local Loader = require "taper.data.loader"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local encoding = require "taper.data.encoding"
local file = require "taper.io.file"
local fs = require "taper.io.fs"
local modes = require "taper.tensor.modes"
local objects = require "taper.data.objects"
local scope = require "taper.tensor.scope"
local sources = require "taper.data.sources"
local stream = require "taper.data.stream"

local raise, OPTIONAL, optional = core.raise, arguments.OPTIONAL, arguments.optional

local completions = {}

local IGNORED = -100 -- nn.cross_entropy's ignore_index
local NEWLINE = 10

---One record's ids. The first `prompt` of them are only read, not predicted.
---@alias taper.Completion {ids: ffi.cdata*, count: integer, prompt: integer}

local function is_pair(record) return type(record.prompt) == "string" and type(record.completion) == "string" end

---Whether the data at a path starts with a record that has a prompt and a completion, and no text in `field`.
---@param path string
---@param options {field: string, encoding?: string, exclude?: function}
---@return boolean
function completions.are_at(path, options)
  local first = not sources.mixture(path) and sources.find(path, options.exclude).train[1]
  local record = first and fs.kind(first) == "file" and objects.first(first, options.encoding)
  return record and is_pair(record) and type(record[options.field]) ~= "string" or false
end

---The two are tokenized as one text, as the model would meet them, and a token that spans both is the completion's.
local function tokenized(prompt, completion, tokenizer)
  local function encode(text)
    if tokenizer then return scope.scope(tokenizer.encode, tokenizer, text) end
    local ids = {}
    for i = 1, #text do
      ids[i] = text:byte(i)
    end
    return ids
  end
  local head, ids, shared = encode(prompt), encode(prompt .. completion), 0
  local ending = tokenizer and tokenizer.eos or not tokenizer and NEWLINE
  if ending and ids[#ids] ~= ending then ids[#ids + 1] = ending end
  while head[shared + 1] and head[shared + 1] == ids[shared + 1] do
    shared = shared + 1
  end
  return { ids = ffi.new("int32_t[?]", #ids, ids), count = #ids, prompt = math.max(shared, 1) }
end

---The records of some files.
---@param files string[]
---@param options {tokenizer?: taper.Tokenizer, encoding?: string}
---@return taper.Completion[]
function completions.read(files, options)
  local list = {}
  for _, path in ipairs(files) do
    objects.each(path, options.encoding, function(record, place)
      if not is_pair(record) then file.refuse(path, "record %d needs the strings prompt and completion", place) end
      local prompt, completion = encoding.unify_lines(record.prompt), encoding.unify_lines(record.completion)
      list[#list + 1] = tokenized(prompt, completion, options.tokenizer)
    end)
  end
  return list
end

---Those that have something to predict within `length` inputs.
local function fitting(list, length)
  local kept, cut = {}, 0
  for _, record in ipairs(list) do
    kept[#kept + 1] = record.prompt <= length and record.prompt < record.count and record or nil
    cut = cut + (record.prompt <= length and record.count > length + 1 and 1 or 0)
  end
  if not kept[1] then raise("no record has any of its completion within the length of %d tokens", length) end
  if cut > 0 or #kept < #list then
    core.warn("of %d records, %d are cut short at the length of %d tokens, and %d have no completion within it and are "
      .. "left out", #list, cut, length, #list - #kept)
  end
  return kept
end

---A loader with one record in each row.
---@param op string
---@param list taper.Completion[]
---@param settings {batch: integer, length: integer, shuffle: boolean, seed: integer, device?: string}
---@param files string[]
---@return taper.Loader
function completions.loader(op, list, settings, files)
  local length = arguments.positive(op, "length", settings.length)
  list = fitting(list, length)
  local examples = { count = #list, tokens = length, files = files }

  function examples.fetch(picks)
    ---@type any[] buffers, and then their tensors
    local batch = { ffi.new("int32_t[?]", #picks * length), ffi.new("int32_t[?]", #picks * length, IGNORED) }
    for i, pick in ipairs(picks) do
      local record, row = list[pick.index + 1], (i - 1) * length
      for at = 0, math.min(record.count - 1, length) - 1 do
        batch[1][row + at] = record.ids[at]
        if at + 1 >= record.prompt then batch[2][row + at] = record.ids[at + 1] end
      end
    end
    local function tensor(ids)
      local bytes = ffi.string(ids, ffi.sizeof(ids))
      return create.frombytes(bytes, "int32", { #picks, length }, { device = settings.device })
    end
    return tensor(batch[1]), tensor(batch[2])
  end

  function examples.checksum()
    local sum = 0
    for _, record in ipairs(list) do
      local bytes = record.prompt .. ffi.string(record.ids, 4 * record.count)
      sum = stream.crc32(sum, bytes, #bytes)
    end
    return sum
  end
  return Loader.new_(op, examples, settings)
end

---@class taper.CompletionOptions: taper.BatchOptions
---@field length integer tokens in a row; a record is padded or cut to it
---@field tokenizer? taper.Tokenizer without one, the tokens are bytes
---@field encoding? string
---@field device? string

---A loader of int32 `inputs` and `targets` (batch, length) from records with the strings `prompt` and `completion`.
---Only the completion and an end-of-text token after it are targets; the rest is -100, which nn.cross_entropy ignores.
---@param path string a file, a folder or a glob
---@param options taper.CompletionOptions
---@return taper.Loader
function completions.open(path, options)
  local op = "data.completions"
  local settings = arguments.options(op, options, {
    batch = OPTIONAL, length = OPTIONAL, shuffle = true, seed = 0, device = modes.get("device"),
    tokenizer = optional("table"), encoding = optional("string"),
  })
  local source = sources.find(file.path(op, path))
  return completions.loader(op, completions.read(source.train, settings), settings, source.files)
end

return completions
