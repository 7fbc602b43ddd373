local json = require "taper.io.json"
local samples = require "spec.tokenizer.samples"
local support = require "spec.support"
local tp = require "taper"

local UNKNOWN, SPACE, A, E, SPACE_A, A_E, SPACES, START = 256, 257, 258, 259, 260, 261, 262, 263

describe("a tokenizer of characters", function()
  it("merges characters, falls back to bytes, and decodes to the text", function()
    local tokenizer, text = samples.load(samples.sentencepiece()), "aé  世aé"
    local ids = tokenizer:encode(text)
    assert.same({ SPACE_A, E, SPACES, 0xE4, 0xB8, 0x96, A_E }, ids)
    assert.equal(text, tokenizer:decode(ids))
    assert.equal(" " .. text, tokenizer:decode(ids, { continuation = true }))
  end)

  it("gives a long text the ids of its parts", function()
    local tokenizer, wanted = samples.load(samples.sentencepiece()), {}
    for i = 0, 599 do
      table.move({ SPACE_A, A, A_E, 10 }, 1, 4, 4 * i + 1, wanted)
    end
    assert.same(wanted, tokenizer:encode((" aaaé\n"):rep(600):sub(2)))
  end)

  it("has one unknown token for each character or for a run", function()
    local given = samples.sentencepiece()
    given.model.byte_fallback = false
    assert.same({ SPACE, UNKNOWN, A }, samples.load(given):encode("世界a"))
    given.model.fuse_unk = false
    assert.same({ SPACE, UNKNOWN, UNKNOWN, A }, samples.load(given):encode("世界a"))
  end)

  it("prepends Metaspace's space always, at first or never", function()
    for scheme, ids in pairs({
      always = { SPACE_A, START, SPACE_A, SPACE, SPACE_A },
      first = { SPACE_A, START, A, SPACE, SPACE_A },
      never = { A, START, A, SPACE, SPACE_A },
    }) do
      local given, step = samples.sentencepiece(), { type = "Metaspace", replacement = "▁", prepend_scheme = scheme }
      given.normalizer, given.pre_tokenizer, given.decoder = nil, step, step
      local tokenizer = samples.load(given)
      assert.same(ids, tokenizer:encode("a<s>a  a"))
      assert.equal("a  a", tokenizer:decode(tokenizer:encode("a  a")))
    end
  end)

  it("takes the steps of transformers' LlamaTokenizer if its folder names that class", function()
    for settings, ids in pairs({
      ['"legacy": false'] = { SPACE_A, START, A },
      ['"legacy": true'] = { SPACE_A, START, SPACE_A },
      ['"add_prefix_space": false'] = { A, START, A },
    }) do
      local folder = support.folder({
        ["tokenizer.json"] = json.encode(samples.sentencepiece()),
        ["tokenizer_config.json"] = ('{"tokenizer_class": "LlamaTokenizer", %s}'):format(settings),
      })
      assert.same(ids, tp.tokenizer.load(folder):encode("a<s>a"))
    end
  end)
end)
