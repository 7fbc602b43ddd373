local json = require "taper.io.json"
local support = require "spec.support"
local tokenizers = require "spec.tokenizer.samples"
local tp = require "taper"

local TEXT = "abab the cat, the hat\n"

describe("taper", function()
  local model, tokenizer, folder, data

  setup(function()
    tp.seed(1)
    model = tp.models.GPT({ vocab = 264, context = 8, layers = 1, width = 16, heads = 2, std = 0.3, tied = false })
    tokenizer = tokenizers.load(tokenizers.definition({ { "a", "b" } }))
    folder, data = support.folder(), support.file("text.txt", TEXT)
    tp.models.save(folder, model, { tokenizer = tokenizer })
  end)

  local function taper(name, source, ...) return support.taper(name, source, "--device", "cpu", ...) end

  local function fails(cause, ...)
    local output, status = taper(...)
    assert.truthy(status ~= 0 and output:find(cause, 1, true), output)
  end

  describe("generate", function()
    it("prints the prompt and what follows it", function()
      local ids = tp.models.generate(model, tokenizer:encode("ab c"), { tokens = 5, temperature = 0, vocab = 257 })
      local output, status = taper("generate", folder, "--prompt", "ab c", "--tokens", "5", "--temperature", "0")
      assert.same({ "ab c" .. tokenizer:decode(ids) .. "\n", 0 }, { output, status })
    end)

    it("repeats with a seed, and takes bytes as tokens", function()
      local function sample(seed)
        return (taper("generate", folder, "--tokenizer", "bytes", "--tokens", "7", "--seed", seed))
      end
      local text = sample("1")
      assert.same({ 8, text }, { #text, sample("1") })
      assert.are_not.equal(text, sample("2"))
    end)

    it("says what is wrong", function()
      local bare = support.folder()
      tp.models.save(bare, model)
      fails("--tokenizer bytes", "generate", bare)
      fails("there is no such folder", "generate", bare .. "/absent")
      fails("expected a whole number", "generate", folder, "--tokens", "1.5")
      local large = tokenizers.definition()
      large.model.vocab.ab = 999
      fails(
        "1000 ids, but the model only 264",
        "generate",
        bare,
        "--tokenizer",
        support.file("t.json", json.encode(large))
      )
    end)
  end)

  describe("eval", function()
    local function eval(source, ...)
      local output, status = taper("eval", source, "--data", data, "--tokens", "17", ...)
      assert.equal(0, status, output)
      local found = {}
      for name, perplexity in output:gmatch("\n(%S+) +([%d.]+)") do
        found[name] = tonumber(perplexity)
      end
      return found
    end

    it("prints each precision's perplexity, and saves the calibrated weights", function()
      local saved = support.folder()
      local found = eval(folder, "--precision", "fp32,hif8,hif8-calibrated", "--calibration", data, "--save", saved)
      local exact = tp.models.perplexity(model, tokenizer:encode_tensor(TEXT):narrow(1, 1, 17))
      assert.near(exact, found.fp32, 1e-3)
      assert.are_not.equal(found.fp32, found.hif8)
      assert.are_not.equal(found.hif8, found["hif8-calibrated"])
      assert.near(exact, found.hif8, 0.1 * exact)
      assert.equal(found["hif8-calibrated"], eval(saved, "--precision", "bf16").bf16)
    end)

    it("says what is wrong", function()
      fails("unknown precision", "eval", folder, "--data", data, "--precision", "fp32,fp7")
      fails("needs --calibration", "eval", folder, "--data", data, "--precision", "hif8-calibrated")
      fails("context of 8, not 9", "eval", folder, "--data", data, "--length", "9")
    end)
  end)
end)
