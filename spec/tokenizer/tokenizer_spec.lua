local fs = require "taper.io.fs"
local json = require "taper.io.json"
local refuses = require("spec.io.samples").refuses
local samples = require "spec.tokenizer.samples"
local support = require "spec.support"
local tp = require "taper"

local function pieces(tokenizer, text, options)
  local list = {}
  for i, id in ipairs(tokenizer:encode(text, options)) do
    list[i] = tokenizer:decode({ id })
  end
  return list
end

---The definition of BPE: merge the leftmost pair of the lowest rank until there is none.
local function merged_slowly(word, merges)
  local ranks, list = {}, {}
  for rank, pair in ipairs(merges) do
    ranks[pair[1] .. " " .. pair[2]] = rank
  end
  word:gsub(".", function(byte) list[#list + 1] = byte end)
  while true do
    local best, at = math.huge, nil
    for i = 1, #list - 1 do
      local rank = ranks[list[i] .. " " .. list[i + 1]] or math.huge
      if rank < best then
        best, at = rank, i
      end
    end
    if not at then return list end
    list[at] = list[at] .. table.remove(list, at + 1)
  end
end

---Checks the words that a pre-tokenizer cuts, with a vocabulary that has every stretch of the text as a whole word.
local function assert_words(pre_tokenizer, words, text)
  local given, all, size = samples.definition(), table.concat(words), 256
  for first = 1, #all do
    for last = first + 1, #all do
      local token = samples.spell(all:sub(first, last))
      given.model.vocab[token], size = given.model.vocab[token] or size, size + 1
    end
  end
  given.model.ignore_merges, given.pre_tokenizer = true, pre_tokenizer
  assert.same(words, pieces(samples.load(given), text or all))
end

local function sequence(...) return { type = "Sequence", pretokenizers = { ... } } end

describe("the tokenizer", function()
  it("merges by rank, and the leftmost first", function()
    local tokenizer = samples.load(samples.definition({ { "b", "c" }, { "a", "b" }, { "a", "a" }, { " ", "bc" } }))
    assert.same({ "a", "bc", " bc", " ", "aa", "a" }, pieces(tokenizer, "abc bc aaa"))
    assert.same({ 97, 256, 259 }, tokenizer:encode("abc bc"))
    assert.same({ {}, 260, 259 }, { tokenizer:encode(""), tokenizer.size, tokenizer:token_to_id("Ġbc") })
    assert.equal("abc", tokenizer:decode(tokenizer:encode_tensor("abc")))
  end)

  it("gives long words the tokens of the definition, with ranks in any order", function()
    for seed = 1, 6 do
      math.randomseed(seed)
      local tokens, merges, word = { "a", "b" }, {}, {}
      for i = 1, 40 do
        local pair = { tokens[math.random(math.min(#tokens, 12))], tokens[math.random(math.min(#tokens, 6))] }
        table.insert(merges, seed % 2 == 0 and math.random(i) or i, pair)
        tokens[#tokens + 1] = pair[1] .. pair[2]
      end
      for i = 1, 1200 do
        word[i] = math.random() < 0.15 * seed and "a" or "b"
      end
      word = table.concat(word)
      assert.same(merged_slowly(word, merges), pieces(samples.load(samples.definition(merges)), word))
    end
  end)

  it("lets the end of a long word decide tokens far before it", function()
    local merges, word = {}, ""
    for byte = 200, 1, -1 do
      merges[#merges + 1], word = { string.char(byte), string.char(byte + 1) }, string.char(byte + 1) .. word
    end
    local given = samples.definition(merges)
    given.pre_tokenizer.use_regex = false
    word = word:sub(1, 126)
    for _, start in ipairs({ 420, 421 }) do
      local text = ("\0"):rep(start) .. word
      assert.equal(start + 63, #samples.load(given):encode(text))
      assert.equal(word:sub(1, 2), pieces(samples.load(given), text)[start + 1])
    end
  end)

  it("cuts words as GPT-2, SmolLM2 and Llama 3 do", function()
    local gpt2, bytes = { type = "ByteLevel" }, { type = "ByteLevel", use_regex = false }
    assert_words(gpt2, { "It", "'s", " ", " 1234", " naïve", "!?", "\n", "\n", "世界", " \225\160\142", "  " })
    assert_words({ type = "ByteLevel", add_prefix_space = true }, { " a", " b" }, "a b")
    assert_words(sequence({ type = "Digits", individual_digits = true }, gpt2), { "x", " ", "1", "2", "½", " y" })
    assert_words(sequence({ type = "Digits" }, bytes), { "x ", "12", " y" })
    local split = { type = "Split", behavior = "Isolated", pattern = { Regex = samples.LLAMA3_WORDS } }
    assert_words(sequence(split, bytes), { "IT", "'S", " ", "123", "45", ".x", " ?\n", " \n\n", " ", " y" })
    split.pattern = { String = "." }
    assert_words(sequence(split, bytes), { "a b", ".", "c" })
  end)

  it("reads a pattern as Oniguruma does, and cuts at its empty matches", function()
    for pattern, words in pairs({
      ["\\p{N}{1,3}+"] = { "12345", "a" }, -- repeated, not possessive
      ["\\h+"] = { "x ", "c0de", "s" },
      ["a{,2}"] = { "aa", "a", "é", "b" },
      ["(?m)a.b"] = { "a\nb", "c" },
      ["[a-z&&[^b]]+"] = { "ac", "b", "d" },
      ["\\b"] = { "aé", ", ", "b" },
    }) do
      local split = { type = "Split", behavior = "Isolated", pattern = { Regex = pattern } }
      assert_words(sequence(split, { type = "ByteLevel", use_regex = false }), words)
    end
  end)

  it("puts a split's matches where its behavior says", function()
    for behavior, words in pairs({
      Removed = { "a", "b" },
      MergedWithPrevious = { "-", "a-", "-", "b" },
      MergedWithNext = { "-a", "-", "-b" },
      Contiguous = { "-", "a", "--", "b" },
    }) do
      local split = { type = "Split", behavior = behavior, pattern = { String = "-" } }
      assert_words(sequence(split, { type = "ByteLevel", use_regex = false }), words, "-a--b")
    end
    local inverted = { type = "Split", behavior = "Removed", pattern = { Regex = "-+" }, invert = true }
    assert_words(sequence(inverted, { type = "ByteLevel", use_regex = false }), { "-", "--" }, "-a--b")
  end)

  it("normalizes Unicode", function()
    local apart = "e\u{301} e\u{301} "
    for form, wanted in pairs({ NFC = "é é ﬁ", NFD = apart .. "ﬁ", NFKC = "é é fi", NFKD = apart .. "fi" }) do
      local given = samples.definition()
      given.normalizer = { type = form }
      local tokenizer = samples.load(given)
      assert.equal(wanted .. "\255", tokenizer:decode(tokenizer:encode("é e\u{301} ﬁ\255")))
    end
  end)

  it("gives back any bytes, valid UTF-8 or not", function()
    local tokenizer, text =
      samples.load(samples.definition({ { "a", "b" } })), "ab\255\0é\237\160\128 😀\240\159ab\195"
    assert.equal(text, tokenizer:decode(tokenizer:encode(text)))
    assert.equal(#text - 2, #tokenizer:encode(text))
  end)

  it("leaves out a byte that has no token, as the reference does, and says so", function()
    local given = samples.definition({ { "!", "?" } })
    given.model.vocab["#"] = nil
    local path = support.file("tokenizer.json", json.encode(given))
    local output = support.taper("-e", ("print(unpack(tp.tokenizer.load(%q):encode('!#?')))"):format(path))
    assert.truthy(output:find("^taper: warning: .*no token.*\n256\n$"), output)
  end)

  describe("with added tokens", function()
    local given = samples.definition()
    given.added_tokens = {
      { id = 256, content = "<s>", special = true },
      { id = 257, content = "<s>>", special = false },
      { id = 258, content = "é<", normalized = true },
    }
    given.post_processor = samples.template("<s>", 256)

    it("cuts out the longest, those that are not normalized first, and frames the text", function()
      local tokenizer = samples.load(given)
      assert.same({ "<s>", "<s>>", "\195", "\169", "<s>", "é<", "s" }, pieces(tokenizer, "<s>>é<s>é<s"))
      local plain = { add_special_tokens = false, split_special_tokens = true }
      assert.same({ "<", "s", ">", "<s>>" }, pieces(tokenizer, "<s><s>>", plain))
      assert.equal("a<s>>", tokenizer:decode({ 256, 97, 257 }, { skip_special_tokens = true }))
    end)

    it("lets them strip white space or stand only as whole words, inside RoBERTa's frame", function()
      local stripping = samples.definition()
      stripping.added_tokens = {
        { id = 256, content = "<l>", lstrip = true },
        { id = 257, content = "<r>", rstrip = true },
        { id = 258, content = "ab", single_word = true },
      }
      stripping.post_processor = { type = "RobertaProcessing", cls = { "[", 91 }, sep = { "]", 93 } }
      local tokenizer = samples.load(stripping)
      assert.same({ "[", "x", "<l>", " ", "<r>", "y", "]" }, pieces(tokenizer, "x\n\u{3000}<l> <r> \ty"))
      assert.same({ "[", "ab", ".", "a", "b", "_", "\195", "\169", "a", "b", "]" }, pieces(tokenizer, "ab.ab_éab"))
    end)

    it("learns the end of a text from its folder, and saves that folder as it was", function()
      local config = '\239\187\191{"eos_token": {"content": "<s>"},\r\n "bos_token": "<s>>"}'
      local source = support.folder({ ["tokenizer.json"] = json.encode(given), ["tokenizer_config.json"] = config })
      local copy = support.folder() .. "/new"
      tp.tokenizer.load(source):save(copy)
      assert.same({ 256, 257 }, { tp.tokenizer.load(copy).eos, tp.tokenizer.load(copy).bos })
      assert.equal(config, fs.read(copy .. "/tokenizer_config.json"))
    end)
  end)

  it("refuses a file of its folder that is past the limit", function()
    for _, name in ipairs({ "tokenizer.json", "tokenizer_config.json" }) do
      local folder = support.folder({ ["tokenizer.json"] = tp.json.encode(samples.definition()) })
      support.run({ "truncate", "--size=100000001", folder .. "/" .. name })
      refuses(name .. ": it has 100000001 bytes, and the limit is 100000000", tp.tokenizer.load, folder)
    end
  end)

  it("refuses by name what it does not do, and what is damaged", function()
    local function split(regex, behavior)
      local step = { type = "Split", behavior = behavior or "Isolated", pattern = { Regex = regex } }
      return function(given) given.pre_tokenizer = sequence(step, given.pre_tokenizer) end
    end
    for cause, change in pairs({
      ["the model WordPiece"] = function(given) given.model.type = "WordPiece" end,
      ["byte_fallback"] = function(given) given.model.byte_fallback, given.model.vocab.a = true, nil end,
      ["dropout"] = function(given) given.model.dropout = 0.1 end,
      ["the normalizer Precompiled"] = function(given) given.normalizer = { type = "Precompiled" } end,
      ["the pre-tokenizer Whitespace"] = function(given) given.pre_tokenizer.type = "Whitespace" end,
      ["after ByteLevel"] = function(given) given.pre_tokenizer = sequence(given.pre_tokenizer, {}) end,
      ["the decoder Fuse"] = function(given) given.decoder = { type = "Fuse" } end,
      ["the post-processor Other"] = function(given) given.post_processor = { type = "Other" } end,
      ["behavior Dropped"] = split("a", "Dropped"),
      ["unmatched parenthesis"] = split("(a"),
      ['needs "ab"'] = function(given) given.model.merges = { "a b" } end,
      ["merge 1 is not a pair"] = function(given) given.model.merges = { "a" } end,
      ["two tokens have the id 7"] = function(given) given.model.vocab.ab = 7 end,
      ["not a whole number below 16777216"] = function(given) given.model.vocab.ab = 2 ^ 31 end,
      ["not 1 to 4096"] = function(given) given.model.vocab[("a"):rep(5000)] = 300 end,
      ["at most 16 pre-tokenizers"] = function(given)
        for _ = 1, 16 do
          split("a")(given)
        end
      end,
      ["model.vocab is not an object"] = function(given) given.model.vocab = nil end,
    }) do
      local given = samples.definition()
      change(given)
      assert.truthy(refuses(cause, samples.load, given):find("tokenizer.json: ", 1, true))
    end
    refuses("it has no tokenizer.json", tp.tokenizer.load, support.folder())

    local given = samples.definition()
    split("(a+)+b")(given)
    local tokenizer = samples.load(given)
    refuses("match limit", tokenizer.encode, tokenizer, ("a"):rep(60) .. "cb")
    refuses("256 is not one of the 256 ids", tokenizer.decode, tokenizer, { 256 })
    refuses("expected a string", tokenizer.encode, tokenizer, 5)
  end)

  it("is not opened by require 'taper', nor are its libraries", function()
    local maps = support.taper("-e", 'require "taper"; io.write(io.open("/proc/self/maps"):read("*a"))')
    assert.truthy(maps:find("libtaper"))
    assert.falsy(maps:find("libonig") or maps:find("libcurl"))
  end)
end)
