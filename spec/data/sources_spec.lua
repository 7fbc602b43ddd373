local fs = require "taper.io.fs"
local support = require "spec.support"
local tp = require "taper"

local function text_of(corpus) return corpus:tokens():to("uint8"):tobytes() end

---A zstd frame that holds the bytes in one raw block.
local function frame(bytes) return "\40\181\47\253\32" .. string.char(#bytes, #bytes * 8 + 1, 0, 0) .. bytes end

describe("zstd", function()
  it("is unpacked whatever the name, over several frames", function()
    local repeated = "\40\181\47\253\0\88" .. "\2\0\16a" .. "\2\0\16b" .. "\3\0\16c" -- three blocks of 2^17 equal bytes
    local skipped = "\80\42\77\24\1\0\0\0x"
    local expected = "one " .. ("a"):rep(2 ^ 17) .. ("b"):rep(2 ^ 17) .. ("c"):rep(2 ^ 17)
    assert.same({ expected }, tp.data.documents(support.file("a", skipped .. frame("one ") .. repeated)))
    assert.same({ "a", "b" }, tp.data.documents(support.file("a.jsonl.zst", frame('{"text":"a"}\n{"text":"b"}'))))
  end)

  it("is refused when cut short or damaged", function()
    local function fault(bytes) return select(2, pcall(tp.data.documents, support.file("a.zst", bytes))) end
    assert.matches("a.zst: cannot read it: unexpected end", fault(frame("some text"):sub(1, -2)))
    assert.matches("a.zst: cannot read it as zstd", fault(frame("some text") .. "and then rubbish"))
  end)
end)

describe("a glob", function()
  it("gives its matches in order and once each, and a name that exists stands for itself", function()
    local folder = support.folder({
      ["a.txt"] = "1", ["b.txt"] = "2", ["c.md"] = "3", [".d.txt"] = "4", ["x/y/e.txt"] = "5", ["[ab]/f.txt"] = "6",
    })
    support.run({ "ln", "-s", folder, folder .. "/x/loop" })
    assert.same({ "1", "2" }, tp.data.documents(folder .. "/*.txt"))
    assert.same({ "2", "3" }, tp.data.documents(folder .. "/[b-c].*"))
    assert.same({ "6", "1", "2", "5" }, tp.data.documents(folder .. "/**/?.txt"))
    assert.same({ "6" }, tp.data.documents(folder .. "/[ab]/*"))
    assert.error_matches(function() tp.data.open(folder .. "/*.csv") end, "%*%.csv: no file matches it")
  end)
end)

describe("a dataset's folder", function()
  local function record(text) return ('{"text":"%s"}'):format(text) end

  it("holds out its validation files, and leaves out its test files and its card", function()
    for _, files in ipairs({
      { ["train.jsonl"] = record("t"), ["dev.jsonl"] = record("v"), ["test.jsonl"] = record("x") },
      { ["train/0.jsonl"] = record("t"), ["validation/0.jsonl"] = record("v"), ["test/0.jsonl"] = record("x") },
      { ["wiki.train.raw"] = "t", ["wiki.valid.raw"] = "v", ["wiki.test.raw"] = "x" },
    }) do
      files["README.md"] = "# Card"
      local train, validation = tp.data.open(support.folder(files)):split()
      assert.same({ "t\n", "v\n" }, { text_of(train), text_of(validation) })
    end
  end)

  it("is told from a folder of other text, and a glob picks one split", function()
    local code = support.folder({ ["README.md"] = "r", ["main.c"] = "m", ["test.c"] = "x", ["train.c"] = "t" })
    assert.equal("r\nm\nx\nt\n", text_of(tp.data.open(code)))
    local folder = support.folder({ ["train.jsonl"] = record("t"), ["test.jsonl"] = record("x") })
    assert.equal("x\n", text_of(tp.data.open(folder .. "/test*")))
    local topics = support.folder({ ["news.jsonl"] = record("n"), ["unit_test.jsonl"] = record("u") })
    assert.equal("n\nu\n", text_of(tp.data.open(topics)))
  end)

  it("is refused if it has several subsets", function()
    local card = "---\nconfigs:\n- config_name: raw\n- config_name: 'clean'\n---\n"
    local folder = support.folder({
      ["README.md"] = card, ["raw/a.jsonl"] = record("r"), ["clean/a.jsonl"] = record("c"),
    })
    assert.error_matches(function() tp.data.open(folder) end, "has 2 subsets.*: raw, clean")
    assert.equal("c\n", text_of(tp.data.open(folder .. "/clean")))
  end)
end)

describe("a mixture", function()
  local folder, mixture
  setup(function()
    folder = support.folder({ a = ("abcdefgh"):rep(50), b = ("01234567"):rep(500), ["c,d"] = ("ABCDEFGH"):rep(90) })
    mixture = ("%s/a=6,%s/b=1,%s/c,d=3"):format(folder, folder, folder)
  end)

  it("gives each source its share of the windows, whatever its size, in training and in validation", function()
    for _, corpus in ipairs({ tp.data.open(mixture):split(0.1) }) do
      local counts = { 0, 0, 0 }
      for _, row in ipairs(tp.data.windows(corpus, { batch = 200, length = 4 }):next():totable()) do
        local text = string.char(unpack(row))
        local source = text:find("^%l+$") and 1 or text:find("^%d+$") and 2 or text:find("^%u+$") and 3
        counts[source] = counts[source] + 1
      end
      assert.same({ 120, 20, 60 }, counts)
    end
  end)

  it("is the same on any number of ranks, and after a resume on another number", function()
    local function loader(batch) return tp.data.windows(mixture, { batch = batch, length = 4, seed = 3 }) end
    local whole = loader(12)
    for _, ranks in ipairs({ 1, 2, 3, 4, 6, 12, 3, 2 }) do
      local rows = {}
      for rank = 0, ranks - 1 do
        local part = loader(12 / ranks):split(rank, ranks)
        part:load_state_dict(whole:state_dict())
        rows[rank + 1] = part:next()
      end
      assert.same(whole:next():totable(), tp.cat(rows):totable())
    end
    local other = tp.data.windows((mixture:gsub("=6", "=5")), { batch = 12, length = 4 })
    assert.error_matches(function() other:load_state_dict(whole:state_dict()) end, "the data has changed")
  end)

  it("refuses bad weights, and bytes beside other tokens", function()
    assert.error_matches(function() tp.data.open((mixture:gsub("=6", "=0"))) end, "a: its weight must be a positive")
    local bytes, shard = tp.data.open(folder .. "/a"), tp.data.open(support.file("a.bin", ("\1\2"):rep(9)))
    assert.error_matches(function() tp.data.mix({ bytes, bytes }, { 1 }) end, "a weight for each")
    assert.error_matches(function() tp.data.mix({ bytes, shard }, { 1, 1 }) end, "a.bin: its tokens cannot be mixed")
  end)

  it("trains, and resumes from another folder", function()
    local train = { support.command, "train", "--steps", "2", "--layers", "1", "--length", "8", "--out", "run" }
    support.succeed(("cd %s && %s --data a=1,b=2 --stop-at 1"):format(folder, support.join(train)))
    support.succeed({ support.command, "train", "--resume", folder .. "/run" })
    assert.equal("file", fs.kind(folder .. "/run/config.json"))
  end)
end)

describe("documents in a window", function()
  local function batch(corpus)
    local _, _, documents, positions =
      tp.data.windows(corpus, { batch = 2, length = 4, shuffle = false, documents = true }):next()
    return { documents:totable(), positions:totable() }
  end
  local EXPECTED = { { { 0, 0, 0, 1 }, { 0, 0, 0, 1 } }, { { 0, 1, 2, 0 }, { 0, 1, 2, 0 } } }

  it("end at the end token of a text that is too long to copy", function()
    local tokenizer = { eos = 9, size = 10 }
    function tokenizer.encode_tensor(_, text) return tp.ones({ #text > 9 and 2 or 3 }, { dtype = "int32" }) end
    local folder = support.folder({ a = ("a"):rep(2 ^ 22 + 1), b = "b", c = "c" })
    local corpus = tp.scope(tp.data.open, folder, { tokenizer = tokenizer })
    assert.same(EXPECTED, batch(corpus))
    local inputs = tp.data.windows(corpus, { batch = 1, length = 4, shuffle = false }):next()
    assert.same({ { 1, 1, 9, 1 } }, inputs:totable())
  end)

  it("are the files or records of a text", function()
    assert.same(EXPECTED, batch(tp.data.open(support.folder({ a = "ab", b = "c\nd", c = "efg" }))))
  end)

  it("end at the end-of-text token in shards, which must be known", function()
    local path = support.file("a.bin", ("\1\2\9\3\4\5\9\6\7\8"):gsub(".", "%0\0"))
    assert.same(EXPECTED, batch(tp.data.open(path, { eos = 9 })))
    assert.error_matches(function() batch(tp.data.open(path)) end, "do not say which id ends a document")
  end)
end)
