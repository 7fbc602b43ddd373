-- Small tokenizer.json files.
local definition = require "taper.tokenizer.definition"
local json = require "taper.io.json"
local steps = require "taper.tokenizer.steps"
local support = require "spec.support"
local tp = require "taper"

local samples = {}

local letters = {}
for character, byte in pairs(definition.alphabet) do
  letters[byte] = character
end

---Bytes as tokenizer.json spells them.
function samples.spell(bytes) return (bytes:gsub(".", letters)) end

samples.LLAMA3_WORDS = [[(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*]]
  .. [[|\s*[\r\n]+|\s+(?!\S)|\s+]]

---Ids 0 to 255 are the bytes, and each pair of `merges` adds a token.
function samples.definition(merges)
  local vocab, list, size = {}, json.array({}), 256
  for byte = 0, 255 do
    vocab[letters[string.char(byte)]] = byte
  end
  for i, pair in ipairs(merges or {}) do
    list[i] = { samples.spell(pair[1]), samples.spell(pair[2]) }
    local merged = table.concat(list[i])
    if not vocab[merged] then
      vocab[merged], size = size, size + 1
    end
  end
  return { model = { type = "BPE", vocab = vocab, merges = list }, pre_tokenizer = { type = "ByteLevel" } }
end

---A vocabulary of characters with Llama 2's steps. Ids 0 to 255 are the fallback bytes, and 256 is unknown.
function samples.sentencepiece()
  local vocab = {}
  for byte = 0, 255 do
    vocab[("<0x%02X>"):format(byte)] = byte
  end
  for i, token in ipairs({ "<unk>", "▁", "a", "é", "▁a", "aé", "▁▁" }) do
    vocab[token] = 255 + i
  end
  local model = { type = "BPE", vocab = vocab, merges = { "▁ a", "a é", "▁ ▁" }, unk_token = "<unk>" }
  model.byte_fallback, model.fuse_unk = true, true
  local spaces = { type = "Replace", pattern = { String = " " }, content = "▁" }
  return {
    model = model,
    added_tokens = { { id = 263, content = "<s>", special = true } },
    normalizer = { type = "Sequence", normalizers = { { type = "Prepend", prepend = "▁" }, spaces } },
    decoder = steps.llama("always").decoder,
  }
end

---A post-processor that puts one token before every text.
function samples.template(token, id)
  local single = { { SpecialToken = { id = token } }, { Sequence = { id = "A" } } }
  return { type = "TemplateProcessing", single = single, special_tokens = { [token] = { ids = { id } } } }
end

function samples.load(given) return tp.tokenizer.load(support.file("tokenizer.json", json.encode(given))) end

return samples
