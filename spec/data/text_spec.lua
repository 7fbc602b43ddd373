local core = require "taper.internal.core"
local fs = require "taper.io.fs"
local support = require "spec.support"
local tp = require "taper"

local CLEAN = "Café crème\nnaïve “quotes”\n\nlast line\n"

local function text_at(path, options) return tp.data.open(path, options):tokens():to("uint8"):tobytes() end
local function text_of(name, bytes, options) return text_at(support.file(name, bytes), options) end

local function piped(command, bytes)
  local path = support.file("input", bytes)
  assert.equal(0, select(2, support.run(("%s < %s > %s.out"):format(command, path, path))))
  return fs.read(path .. ".out")
end

describe("reading text", function()
  local warnings
  before_each(function()
    warnings = {}
    stub(core, "warn", function(format, ...) warnings[#warnings + 1] = format:format(...) end)
  end)
  after_each(function() core.warn:revert() end)

  for _, case in ipairs({
    { "as it is", CLEAN },
    { "with Windows line ends", (CLEAN:gsub("\n", "\r\n")) },
    { "with line ends converted twice", (CLEAN:gsub("\n", "\r\r\n")) },
    { "with old Mac line ends", (CLEAN:gsub("\n", "\r")) },
    { "without the last line end", CLEAN:sub(1, -2) },
    { "with a byte order mark", "\239\187\191" .. CLEAN },
    { "joined from files with marks", (CLEAN:gsub("last", "\239\187\191last")) },
    { "with a stray zero byte", (CLEAN:gsub("crème", "%0\0")) },
    { "with DOS's end mark", CLEAN .. "\26" },
    { "in UTF-16", CLEAN, "iconv -f utf-8 -t utf-16" },
    { "in big-endian UTF-16", "\239\187\191" .. CLEAN, "iconv -f utf-8 -t utf-16be" },
    { "in UTF-32", CLEAN, "iconv -f utf-8 -t utf-32" },
    { "gzipped, whatever its name", CLEAN, "gzip" },
    { "as JSON Lines", '{"id":1,"text":"Caf\\u00e9 crème\\r\\nnaïve “quotes”\\n\\n"}\r\n\r\n{"text":"last line"}' },
    { "as a JSON array", '[\n {"text": "Café crème\\nnaïve “quotes”\\n\\n"},\n {"text": "last line"}\n]' },
  }) do
    it("gives the clean text from a file " .. case[1], function()
      assert.equal(CLEAN, text_of("a.txt", case[3] and piped(case[3], case[2]) or case[2]))
      assert.same({}, warnings)
    end)
  end

  it("reads every member of a gzip file, and refuses one that is cut short", function()
    local member = piped("gzip", CLEAN)
    assert.equal(CLEAN .. CLEAN, text_of("a.gz", member .. member))
    assert.error_matches(function() text_of("a.gz", member:sub(1, -12)) end, "a.gz: cannot read it: unexpected end")
  end)

  it("reads a legacy encoding as Windows-1252 and says so, unless told the encoding", function()
    assert.equal(CLEAN, text_of("a.txt", piped("iconv -f utf-8 -t windows-1252", CLEAN)))
    assert.matches("a.txt:1: byte 0xE9 is not UTF%-8; reading the file as Windows%-1252", warnings[1])
    assert.equal("日本語\n", text_of("b.txt", "\147\250\150\123\140\234\n", { encoding = "shift_jis" }))
    assert.equal(1, #warnings)
    assert.error_matches(function() text_of("b.txt", "a", { encoding = "runic" }) end, 'unknown encoding "runic"')
    assert.error_matches(function() text_of("b.txt", "ab\255", { encoding = "utf-8" }) end, "offset 2 are not utf%-8")
  end)

  it("replaces damaged UTF-8 and says where it is", function()
    local damaged = "é\nok \226\130 \237\160\128 \192\175\n"
    assert.equal(("é\nok ? ??? ??\n"):gsub("%?", "\239\191\189"), text_of("a.txt", damaged))
    assert.matches("a.txt:2: byte 0xE2 is not UTF%-8; such bytes become U%+FFFD", warnings[1])
    assert.equal(("\239\191\189"):rep(4) .. "\n", text_of("b.txt", "\246\159\152\128", { encoding = "utf-8" }))
  end)

  it("names the line and the cause for bad JSON Lines", function()
    assert.error_matches(function() text_of("a.jsonl", '{"text":"a"}\n{"text":') end, "a.jsonl:2: invalid JSON")
    assert.error_matches(function() text_of("a.json", '[{"text":"a"},\n\n]') end, "a.json:3: invalid JSON")
    local other = '{"body":"a","id":1}\n{"body":"b"}\n'
    assert.error_matches(function() text_of("a.jsonl", other) end, 'a.jsonl: .* field "text"; .* one of body, id')
    assert.equal("a\nb\n", text_of("a.jsonl", other, { field = "body" }))
  end)

  it("reads scraped records: half a character is replaced, and one without text is left out", function()
    local scraped = [[{"text":"\ud83d\ude00 \\ud83d \ud83d"}]] .. '\n{"text":null}\n'
    assert.equal("😀 \\ud83d \239\191\189\n", text_of("a.jsonl", scraped))
    assert.matches("left out 1 records .* such as number 2", warnings[1])
  end)

  it("reads records in which Python wrote NaN and infinities, and keeps those words in the text", function()
    local record = [[{"p":NaN,"text":"\"NaN\" -Infinity \\","range":[-Infinity, Infinity]}]]
    assert.equal('"NaN" -Infinity \\\n', text_of("a.jsonl", record))
    assert.equal('"NaN" -Infinity \\\n', text_of("a.json", "[" .. record .. "]"))
    assert.error_matches(function() text_of("a.jsonl", '{"text":"a","p":None}') end, "invalid token near 'None'")
  end)

  it("shows a file's control codes as numbers in a message", function()
    assert.error_matches(function() text_of("a.jsonl", '{"text":"a"}\27') end, "near '\\027'")
    assert.error_matches(function() text_of("a.jsonl", [[{"a\nb":1}]]) end, "one of a\\010b")
  end)

  it("reads a folder in sorted order, without hidden and binary files or loops", function()
    local folder = support.folder({
      ["b.txt"] = "2", ["a/z.jsonl.gz"] = piped("gzip", '{"text":"1"}'), ["c.json"] = "[3]", ["empty"] = "",
      [".git/config"] = "hidden", ["logo.png"] = "\137PNG\0\0\0\13", ["weights.bin"] = "\1\0\2\0",
    })
    support.run({ "ln", "-s", folder, folder .. "/loop" })
    assert.equal("1\n2\n[3]\n", text_at(folder))
    assert.matches("left out 2 of the files in .* such as .*logo.png", warnings[1])
  end)

  it("says why a path gives no text", function()
    assert.error_matches(function() text_at("/no/such/path") end, "cannot open /no/such/path: No such file")
    assert.error_matches(function() text_at(support.folder()) end, "there is no text")
    assert.error_matches(function() text_of("a.txt", "") end, "a.txt: there is no text")
    assert.error_matches(function() text_of("a.txt", "h\0i\0") end, "UTF%-16 without a byte order mark")
    assert.error_matches(function() text_of("a.zip", "PK\3\4...") end, "a.zip: it is a zip archive")
  end)

  it("ends each document with the tokenizer's end-of-text token", function()
    local tokenizer = { eos = 70000 }
    function tokenizer:encode_tensor(text) return tp.tensor({ #text }, { dtype = "int32" }) end
    local corpus = tp.data.open(support.folder({ a = "abc", b = "de\n\n" }), { tokenizer = tokenizer })
    assert.same({ 3, 70000, 4, 70000 }, corpus:tokens():totable())
  end)
end)
