local fs = require "taper.io.fs"
local support = require "spec.support"
local text = require "taper.data.text"
local tp = require "taper"

---Gives a token for each word with the spaces before it, between a start and an end token. It fails at "poison".
local function words(size)
  local tokenizer = { size = size or 1000, eos = 0 }
  function tokenizer:encode_tensor(source, options)
    assert(not source:find("poison"), "poisoned")
    local ids = { not options and 1 or nil }
    for word in source:gmatch("%s*%S+") do
      ids[#ids + 1] = self.size - 1 - (#word * 31 + word:byte(-1)) % 900
    end
    if not options then ids[#ids + 1] = 2 end
    return tp.tensor(ids, { dtype = "int32" })
  end
  return tokenizer
end

local function lines(count)
  local made = {}
  for i = 1, count do
    made[i] = ('{"text":"row %d has   %s words é"}\n'):format(i, ("x"):rep(i % 70))
  end
  return table.concat(made)
end

local function ids(corpus) return corpus:tokens():tobytes() end

local function contents(folder)
  local files = {}
  for _, name in ipairs(fs.list(folder)) do
    files[name] = name:find("%.bin$") and fs.read(folder .. "/" .. name) or true
  end
  return files
end

describe("tokenize", function()
  it("gives the tokens of tp.data.open, also for a document that it cuts into parts", function()
    local data = support.folder({ ["a.jsonl"] = lines(500), ["b.txt"] = "long " .. lines(5000), ["c.txt"] = "" })
    for _, tokenizer in ipairs({ words(), words(70000), false }) do
      local out, options = support.folder(), { tokenizer = tokenizer or nil, shard_tokens = 20000, quiet = true }
      local expected = tp.data.open(data, { tokenizer = options.tokenizer })
      local result = tp.data.tokenize(data, out, options)
      assert.same({ expected:count(), math.ceil(expected:count() / 20000) }, { result.tokens, result.shards })
      assert.is_true(ids(expected) == ids(tp.data.open(out)))
    end
  end)

  it("goes on after a kill, with another number of workers, to the same shards", function()
    local data = support.folder({ ["a.jsonl"] = lines(900), ["b.jsonl"] = lines(9000) })
    local out, whole = support.folder(), support.folder()
    tp.data.tokenize(data, whole, { shard_tokens = 50000, quiet = true })
    local killed = support.file("killed.lua", [[
      local shards, left = require "taper.data.shards", 4
      local new_writer = shards.writer
      function shards.writer(...)
        local writer = new_writer(...)
        left = left - 1
        if left == 0 then writer.commit = function() os.execute("kill -9 $PPID") end end
        return writer
      end
      require("taper").data.tokenize(arg[1], arg[2], { shard_tokens = 50000, workers = tonumber(arg[3]) })]])
    for _, workers in ipairs({ 128, 1, 64 }) do
      assert.equal(137, select(2, support.taper(killed, data, out, workers)))
    end
    assert.error_matches(function() tp.data.open(out) end, "its shards are unfinished")
    local first = fs.stat(out .. "/train_000008.bin").id
    support.succeed({ support.command, "tokenize", "--data", data, "--tokenizer", "bytes", "--out", out,
      "--shard-tokens", "50000" })
    assert.equal(first, fs.stat(out .. "/train_000008.bin").id)
    assert.same(contents(whole), contents(out))
  end)

  it("raises a worker's error, and goes on once a file that it has not reached is mended", function()
    local data, out = support.folder({ ["a.jsonl"] = lines(3000), ["b.txt"] = "poison" }), support.folder()
    local options = { tokenizer = words(), shard_tokens = 5000, workers = 128, quiet = true }
    assert.error_matches(function() tp.data.tokenize(data, out, options) end, "poisoned")
    assert.equal("file", fs.kind(out .. "/train_000001.bin"))
    fs.write(data .. "/b.txt", "mended")
    tp.data.tokenize(data, out, options)
    assert.is_true(ids(tp.data.open(data, { tokenizer = words() })) == ids(tp.data.open(out)))
  end)

  it("refuses other data or settings than the shards were made with, and a folder that holds other files", function()
    local data = support.folder({ ["a.txt"] = "one" })
    local function run(out, options)
      return function() return tp.data.tokenize(data, out, options or { quiet = true }) end
    end
    assert.error_matches(run(data), "it holds other files, such as .*a.txt")
    local out = data .. "/shards"
    assert.same({ 4, 4 }, { run(out)().tokens, run(out)().tokens })
    assert.error_matches(run(out, { tokenizer = words() }), "made with other settings %(tokenizer%)")
    fs.write(data .. "/a.txt", "two")
    assert.error_matches(run(out), "made with other data")
    assert.error_matches(function() tp.data.tokenize(out, support.folder()) end, "holds token shards already")
  end)

  it("keeps a mixture's weights, and where documents end", function()
    local data, out = support.folder({ a = lines(50), b = lines(20):gsub("row", "other") }), support.folder()
    local mixture = ("%s/a=1,%s/b=3"):format(data, data)
    tp.data.tokenize(mixture, out, { tokenizer = words(), quiet = true })
    local function batch(corpus)
      return tp.cat({ tp.data.windows(corpus, { batch = 16, length = 12, documents = true }):next() }):totable()
    end
    assert.equal(1000, tp.data.open(out).vocab)
    assert.error_matches(function() tp.data.open(out, { tokenizer = words(2000) }) end, "two tokenizers are mixed")
    assert.same(batch(tp.data.open(mixture, { tokenizer = words() })), batch(tp.data.open(out)))
  end)
end)

describe("a file that is read in blocks", function()
  local function in_blocks(path, block)
    local documents, joining = {}, false
    text.each({ path = path, is_file = true }, { path }, { field = "text", block = block }, {}, function(part, more)
      documents[#documents + (joining and 0 or 1)], joining = (joining and documents[#documents] or "") .. part, more
    end)
    return documents
  end

  it("gives the documents of the whole file", function()
    local array = '[ {"text": "a \\" ], {b", "n": [1, {}]},\r\n' .. lines(9):gsub("\n", ",") .. '{"text": "\\\\"} ]\n'
    local plain = "\239\187\191" .. ("Ċ é ਊ line\r\n"):rep(40) .. ("no line end "):rep(30)
    for name, bytes in pairs({ ["a.jsonl"] = lines(70), ["a.json"] = array, ["a.txt"] = plain, ["b.txt"] = array }) do
      local path = support.file(name, bytes)
      local wide = support.file(name, support.succeed({ "iconv", "-f", "utf-8", "-t", "utf-16", path }))
      for block = 200, 260, 6 do
        assert.same(tp.data.documents(path), in_blocks(path, block))
        assert.same(tp.data.documents(wide), in_blocks(wide, block))
      end
    end
  end)

  it("is refused if its JSON is cut short", function()
    local records = lines(20)
    local cut = support.file("a.jsonl", records .. '{"te')
    assert.error_matches(function() in_blocks(cut, 200) end, "a.jsonl:21: invalid")
    local array = support.file("a.json", "[" .. records:gsub("\n", ","))
    assert.error_matches(function() in_blocks(array, 200) end, "a.json: invalid JSON after record 20")
  end)
end)
