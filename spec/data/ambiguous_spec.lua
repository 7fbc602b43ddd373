-- Data that could be mistaken for other data.
local ffi = require "ffi"
local support = require "spec.support"
local tp = require "taper"

local function ids_below(vocab)
  local ids = {}
  for i = 1, 512 do
    ids[i] = (i * 7919 + 11) % vocab
  end
  return ids
end

local function bare(ctype, ids)
  local array = ffi.new(ctype .. "_t[?]", #ids, ids)
  return support.file("ids.bin", ffi.string(array, ffi.sizeof(array)))
end

describe("a .bin file without a header", function()
  it("is uint16 where nothing speaks against it", function()
    for _, vocab in ipairs({ 4, 65, 256, 50257 }) do
      assert.same(ids_below(vocab), tp.data.open(bare("uint16", ids_below(vocab))):tokens():totable())
    end
  end)

  it("needs its type stated where the ids look wider", function()
    for _, case in ipairs({ { "uint32", 65 }, { "uint32", 50000 }, { "uint32", 128256 }, { "int64", 262144 } }) do
      local ids = ids_below(case[2])
      local path = bare(case[1], ids)
      assert.error_matches(function() tp.data.open(path) end, "look like uint32 or wider.*%-%-token%-type")
      assert.same(ids, tp.data.open(path, { token_type = case[1] }):tokens():totable())
    end
  end)
end)

describe("a shard of 2^31 tokens", function()
  it("is counted rightly, whole or cut short", function()
    local path = support.file("big.bin", ffi.string(ffi.new("uint32_t[256]", 20240520, 1, 2 ^ 31), 1024))
    assert.error_matches(function() tp.data.open(path) end, "promises 2147483648 tokens")
    tp.fs.truncate(path, 1024 + 2 ^ 32) -- a sparse file
    local corpus = tp.data.open(path)
    assert.same({ 2 ^ 31, 0 }, { corpus:count(), corpus:tokens(2 ^ 31, 1):item() })
  end)
end)

describe("a dataset's folder", function()
  local CARD = "# Harbour logs\n\nEach row is one day's entry.\n"

  it("is refused when its data cannot be read, and not taken for its README", function()
    for name, case in pairs({
      ["data/train.parquet"] = { "PAR1\0\0\0\1PAR1", "train.parquet" },
      ["data/train.7z"] = { "7z\188\175\39\28" .. ("\0\1\2"):rep(30), "train.7z" },
      ["data/train.jsonl"] = { "version https://git-lfs.github.com/spec/v1\nsize 9\n", "Git LFS pointer" },
      ["data/train.txt"] = { "version https://git-lfs.github.com/spec/v1\nsize 9\n", "Git LFS pointer" },
    }) do
      local folder = support.folder({ ["README.md"] = CARD, LICENSE = "Free.", [name] = case[1] })
      assert.error_matches(function() tp.data.open(folder) end, case[2])
    end
  end)

  it("leaves out what the option exclude picks", function()
    local folder = support.folder({ a = "one", b = "two" })
    assert.same({ "two" }, tp.data.documents(folder, { exclude = function(path) return path:find("a$") end }))
  end)
end)

describe("a field that holds no string", function()
  it("is not advised again", function()
    local function fault(line) return select(2, pcall(tp.data.documents, support.file("a.jsonl", line))) end
    assert.matches('"text", which holds an object; save the data as one record a line', fault('{"text": {"0": "one"}}'))
    assert.matches("which holds a number; set the field to one of body$", fault('{"text": 1, "body": "a"}'))
  end)
end)

describe("a loader", function()
  local function loader(first) return tp.data.batches({ tp.arange(first, first + 4) }, { batch = 2 }) end

  it("refuses a position in other data of the same size, but takes one that was saved without a checksum", function()
    local state = loader(0):state_dict()
    assert.error_matches(function() loader(1):load_state_dict(state) end, "the data has changed.*other contents")
    loader(0):load_state_dict(state)
    loader(1):load_state_dict(state, { allow_changes = true })
    loader(1):load_state_dict({ position = 2, examples = 4, seed = 0 })
  end)

  it("refuses to give a compiled function the batch that it would repeat", function()
    local stream = loader(0)
    assert.error_matches(tp.compile(function() return stream:next():sum() end), "next: a compiled function would")
    local epoch = stream:each()
    assert.error_matches(tp.compile(function() return epoch():sum() end), "each: a compiled function would repeat")
    assert.equal(0, stream:state_dict().position)
  end)
end)
