local choices = require "taper.lab.choices"
local fs = require "taper.io.fs"
local json = require "taper.io.json"
local merged = require("taper.internal.arguments").merged
local refuses = require("spec.io.samples").refuses
local samples = require "spec.lab.samples"
local support = require "spec.support"
local tp = require "taper"

local function lines(records)
  local encoded = {}
  for i, record in ipairs(records) do
    encoded[i] = json.encode(record):gsub("\n", " ")
  end
  return support.file("questions.jsonl", table.concat(encoded, "\n") .. "\n")
end

describe("taper eval", function()
  samples.eagerly(before_each, after_each)
  local model, source, text

  setup(function()
    tp.seed(1)
    model = tp.models.Llama({ vocab = 256, context = 16, layers = 1, width = 32, heads = 2, hidden = 64, std = 0.2 })
    source, text = support.folder(), support.file("text", samples.TEXT)
    tp.models.save(source, model)
  end)

  local function evaluate(options) return tp.lab.evaluate(source, merged({ device = "cpu" }, options)) end

  local function log_probabilities(bytes)
    return model(tp.tensor({ { bytes:byte(1, -1) } }):long())[1]:float():log_softmax(2)
  end

  it("gives the divergence from a reference precision, and how often both agree", function()
    local found = evaluate({ data = text, tokens = 17, precision = "fp32,mxfp4", reference = "fp32" })
    local p = log_probabilities(samples.TEXT:sub(1, 16))
    local q = tp.amp.autocast({ recipe = "mxfp4" }, log_probabilities, samples.TEXT:sub(1, 16))
    assert.same({ 0, 1 }, { found[1].divergence, found[1].agreement })
    assert.near((p:exp() * (p - q)):sum():item() / 16, found[2].divergence, 1e-5)
    assert.equal(p:argmax(2):eq(q:argmax(2)):sum():item() / 16, found[2].agreement)
    assert.near(evaluate({ data = text, tokens = 17 })[1].perplexity, found[1].perplexity, 1e-2)
  end)

  it("measures a mixture on the start of each source, in the shares of the weights", function()
    local other = support.file("other", "0123456789abcde\n")
    local mixture, joined = ("%s=3,%s=1"):format(text, other), samples.TEXT:sub(1, 24) .. "01234567\n"
    local expected = evaluate({ data = support.file("joined", joined), tokens = 32 })[1].loss
    assert.equal(expected, evaluate({ data = mixture, tokens = 32 })[1].loss)
    assert.equal(64, evaluate({ data = mixture }).tokens)
  end)

  it("opens the checkpoint of a script, given a file that makes its model", function()
    local folder = samples.folder()
    local own, run = dofile(folder .. "/model.lua")({ vocab = 256 }), folder .. "/run"
    tp.train.fit({ model = own, optimizer = tp.optim.SGD(own:parameters(), { lr = 0.5 }), steps = 2, out = run,
      data = tp.data.windows(text, { batch = 2, length = 4 }), loss = tp.nn.cross_entropy, quiet = true })
    local options = { data = text, tokens = 9, device = "cpu" }
    refuses("made by a script; give --model FILE.lua", tp.lab.evaluate, run, options)
    local ids = tp.tensor({ { samples.TEXT:byte(1, 9) } }):long()
    local expected = tp.nn.cross_entropy(own(ids:narrow(2, 1, 8)), ids:narrow(2, 2, 8)):item()
    assert.near(expected, tp.lab.evaluate(run, merged(options, { model = folder .. "/model.lua" }))[1].loss, 1e-5)
  end)

  it("words questions in each of their shapes as the evaluation harness does", function()
    local arc = { context = "Question: Why?\nAnswer:", choices = { "so", "no" }, answer = 2 }
    local hellaswag = { context = "Tea: Boil. Then pour", choices = { "it out", "in" }, answer = 2 }
    local listed = { { text = "so", label = "1" }, { text = "no", label = "2" } }
    assert.same({ hellaswag, arc, arc }, choices.read(lines({
      { activity_label = "Tea", ctx_a = "[header] Boil [title]", ctx_b = "then pour", endings = { "it [x] out", " in" },
        label = "1" },
      { question = "Why?", choices = { text = { "so", "no" }, label = { "A", "B" } }, answerKey = "B" },
      { question = { stem = "Why?", choices = listed }, answerKey = "2" },
    })))
    refuses("record 2 has neither", choices.read, lines({ { ctx = "a", endings = { "b" }, label = 0 }, { x = 1 } }))
    refuses("a test split may have no labels", choices.read, lines({ { ctx = "a", endings = { "b" }, label = "" } }))
  end)

  it("takes the likeliest choice for the answer, and gives the accuracy's standard error", function()
    local records, endings, by_length = {}, { "a", "over", "lazy dog" }, 0
    for i, context in ipairs({ "the", "quick", "brown fox jumps over", "dog" }) do
      local scores, normalized = {}, {}
      for j, ending in ipairs(endings) do
        local whole = (context .. " " .. ending):sub(-17)
        local each = log_probabilities(whole:sub(1, -2))
        scores[j] = 0
        for at = #whole - #ending, #whole do
          scores[j] = scores[j] + each[at - 1][whole:byte(at) + 1]:item()
        end
        normalized[j] = scores[j] / #ending
      end
      local label = (tp.tensor(scores):argmax():item() + (i == 4 and 1 or 0)) % 3
      records[i] = { ctx = context, endings = endings, label = label }
      by_length = by_length + (tp.tensor(normalized):argmax():item() == label and 1 or 0)
    end
    refuses("--length is for the text", evaluate, { choices = lines(records), length = 8 })
    local found = evaluate({ choices = lines(records) })[1]
    assert.same({ 0.75, 0.25, by_length / 4 }, { found.accuracy, found.accuracy_error, found.normalized })
    assert.matches("4 questions on cpu.*fp32 +75.00%% %+%- 25.00",
      (support.taper("eval", source, "--device", "cpu", "--choices", lines(records))))
  end)

  it("saves a model that it has measured, or refuses", function()
    local out = support.folder() .. "/out"
    local recipe = support.file("w4.lua", 'return { weight = "mxfp4" }')
    refuses("use taper quantize --precision", evaluate, { data = text, precision = recipe, save = out })
    assert.is_nil(fs.kind(out))
    local found = evaluate({ data = text, tokens = 17, save = out })
    assert.same({ "fp32", "hif8", "hif8" }, { found[1].precision, found[2].precision, found.saved })
    assert.equal(found[2].perplexity,
      tp.lab.evaluate(out, { data = text, tokens = 17, precision = "bf16", device = "cpu" })[1].perplexity)
  end)
end)
