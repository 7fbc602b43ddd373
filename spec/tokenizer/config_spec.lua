local json = require "taper.io.json"
local refuses = require("spec.io.samples").refuses
local samples = require "spec.tokenizer.samples"
local support = require "spec.support"
local tp = require "taper"

---A folder with a tokenizer of bytes and the token "ab", and these files beside it.
local function folder(files)
  local contents = { ["tokenizer.json"] = json.encode(samples.definition({ { "a", "b" } })) }
  for name, value in pairs(files) do
    contents[name .. ".json"] = json.encode(value)
  end
  return support.folder(contents)
end

---The tokenizer of such a folder, after a save.
local function load(files)
  local copy = support.folder()
  tp.tokenizer.load(folder(files)):save(copy)
  return tp.tokenizer.load(copy)
end

describe("the files beside a tokenizer.json", function()
  it("add tokens by id", function()
    for _, files in ipairs({
      { tokenizer_config = { added_tokens_decoder = { ["257"] = { content = "<end>", special = true } } } },
      { added_tokens = { ["<end>"] = 257 }, special_tokens_map = { eos_token = "<end>" } },
    }) do
      local tokenizer = load(files)
      assert.same({ 97, 257, 97 }, tokenizer:encode("a<end>a"))
      assert.equal("a<end>a", tokenizer:decode({ 97, 257, 97 }))
      assert.equal("a", tokenizer:decode({ 97, 257 }, { skip_special_tokens = true }))
    end
  end)

  it("number added tokens on from the vocabulary, and say so if they claim other ids", function()
    local path = folder({ tokenizer_config = { added_tokens_decoder = { ["300"] = { content = "<end>" } } } })
    local output = support.taper("-e", ("print(unpack(tp.tokenizer.load(%q):encode('<end>')))"):format(path))
    assert.matches("^taper: warning: .*claims the id 300.*\n257\n$", output)
  end)

  it("add the tokens that they only name, and make special those of the vocabulary", function()
    local settings = { pad_token = "<p>", eos_token = "<e>", bos_token = "b", additional_special_tokens = { "<x>" } }
    local tokenizer = load({ tokenizer_config = settings })
    assert.same({ 97, 98, 257, 258, 259 }, tokenizer:encode("ab<e><p><x>"))
    assert.same({ 98, 257, 260 }, { tokenizer.bos, tokenizer.eos, tokenizer.size })
  end)

  it("set the prefix space, unless the class takes tokenizer.json as it stands", function()
    for class, ids in pairs({ GPT2Tokenizer = { 32, 256 }, PreTrainedTokenizerFast = { 256 } }) do
      assert.same(ids, load({ tokenizer_config = { tokenizer_class = class, add_prefix_space = true } }):encode("ab"))
    end
  end)

  it("set whether special tokens are split", function()
    local tokenizer = load({ tokenizer_config = { eos_token = "<>", split_special_tokens = true } })
    assert.same({ 60, 62 }, tokenizer:encode("<>"))
    assert.same({ 257 }, tokenizer:encode("<>", { split_special_tokens = false }))
  end)

  it("are refused by name where they cannot be followed", function()
    for cause, settings in pairs({
      ["fix_mistral_regex is not supported"] = { fix_mistral_regex = true },
      ['add_prefix_space cannot be "yes"'] = { add_prefix_space = "yes" },
      ["eos_token is not a token"] = { eos_token = 7 },
    }) do
      refuses(cause, load, { tokenizer_config = settings })
    end
  end)

  it("are not left to change another tokenizer that is saved there", function()
    local other, target = samples.load(samples.definition()), folder({ tokenizer_config = { eos_token = "<e>" } })
    refuses("tokenizer_config.json belongs to another tokenizer", other.save, other, target)
    assert.equal(257, tp.tokenizer.load(target).eos)
  end)
end)
