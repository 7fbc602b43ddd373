local refuses = require("spec.io.samples").refuses
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local models = tp.models

local SIZES = { vocab = 20, context = 12, layers = 1, width = 16, heads = 2, std = 0.5, tied = false, dropout = 0.5 }

---The likeliest continuation, from the whole text at each step.
local function continued(model, prompt, count)
  local text = { unpack(prompt) }
  for _ = 1, count do
    text[#text + 1] = tp.no_grad(model, tp.tensor({ text }, { dtype = "int64" }))[1][-1]:argmax():item()
  end
  return { unpack(text, #prompt + 1) }
end

---A model that gives these chances whatever it reads.
local function fixed(chances)
  local model = models.GPT(SIZES, { vocab = #chances, context = 64 })
  model.head = tp.nn.Linear(16, #chances)
  tp.no_grad(function()
    model.head.weight:zero_()
    model.head.bias:copy_(tp.tensor(chances):log())
  end)
  return model
end

local CHANCES = { 0.1, 0.5, 0.15, 0.25 }
local DRAWS = {
  { {}, CHANCES },
  { { temperature = 0.5 }, { 0.029, 0.725, 0.065, 0.181 } },
  { { top_k = 2 }, { 0, 2 / 3, 0, 1 / 3 } },
  { { top_p = 0.8 }, { 0, 5 / 9, 1.5 / 9, 2.5 / 9 } },
  { { vocab = 2 }, { 1 / 6, 5 / 6, 0, 0 } },
}

---How often each id comes up among `tokens` drawn from CHANCES.
local function shares(options, tokens)
  local model = fixed(CHANCES)
  tp.seed(1)
  options.tokens = tokens
  return tp.tensor(models.generate(model, { 0 }, options), { dtype = "int64" }):one_hot(4):float():mean(1)
end

-- Prints what each prompt length costs. The compiler leaves a file for each kernel in a cache that starts empty.
local LENGTHS = [[
local core, tp = require "taper.internal.core", require "taper"
tp.set_default_device(arg[1])
local sizes = { vocab = 20, context = 4096, layers = 1, width = 64, heads = 2, kv_heads = 1, dtype = "bfloat16" }
local model, traces, before = tp.models.Llama(sizes), 0, 0
function model:logits(features)
  traces = traces + (core.C.tp_tracing() and 1 or 0)
  return self.head(features)
end
for _, length in ipairs({ 300, 1, 77, 1025, 1500 }) do
  tp.models.generate(model, tp.zeros({ length }, { device = "cpu" }):totable(), { tokens = 4 })
  local files = tonumber(io.popen('find "$TAPER_CACHE_DIR" -type f | wc -l'):read("*a"))
  print(("compiled %d, traced %d"):format(files - before, traces))
  traces, before = 0, files
end
]]

testing.each_device(function()
  describe("generate", function()
    it("continues a batch of prompts as it would each alone, to its own stop", function()
      tp.seed(1)
      local prompts = { { 3 }, { 1, 2, 3, 4, 5 }, { 7, 7 } }
      for _, model in ipairs({ models.GPT(SIZES), models.Llama(SIZES, { kv_heads = 1, window = 3 }) }) do
        local alone, reported = {}, { {}, {}, {} }
        local stop = continued(model:eval(), prompts[2], 2)[2]
        for row, prompt in ipairs(prompts) do
          alone[row] = {}
          for _, id in ipairs(continued(model, prompt, 6)) do
            if id == stop then break end
            table.insert(alone[row], id)
          end
        end
        local function note(id, row) table.insert(reported[row], id) end
        local options = { tokens = 6, temperature = 0, stop = stop, on_token = note }
        assert.same(alone, models.generate(model, prompts, options))
        assert.same(alone, reported)
        assert.is_true(#alone[2] < math.max(#alone[1], #alone[3]))
      end
    end)

    it("gives with its cache what the whole text gives, and slides when the context is full", function()
      tp.seed(1)
      for _, model in ipairs({ models.GPT(SIZES), models.Llama(SIZES, { kv_heads = 1 }) }) do
        local made = models.generate(model, { 3, 1, 4 }, { tokens = 13, temperature = 0 })
        assert.is_true(model.training)
        assert.same(continued(model:eval(), { 3, 1, 4 }, 10), { unpack(made, 1, 10) })
        assert.same(continued(model, { unpack(made, 5, 10) }, 3), { unpack(made, 11) })
      end
    end)

    it("reads a long prompt in chunks, alone and in a batch #noracecheck", function()
      tp.seed(1)
      local length = tp.get_default_device() == "cpu" and 150 or 1100
      local model = models.Llama(SIZES, { kv_heads = 1, context = length + 3 }):eval()
      local prompts = { tp.randint(0, 20, { length }):totable(), tp.randint(0, 20, { 40 }):totable() }
      local wanted, options = { continued(model, prompts[1], 3), continued(model, prompts[2], 3) }, { tokens = 3 }
      options.temperature = 0
      assert.same(wanted[1], models.generate(model, prompts[1], options))
      assert.same(wanted, models.generate(model, prompts, options))
    end)

    it("compiles nothing for a new prompt length, and traces once a call #noracecheck", function()
      local cache, script = "TAPER_CACHE_DIR=" .. support.folder(), support.file("lengths.lua", LENGTHS)
      local output = support.succeed({ "env", cache, support.command, script, tp.get_default_device() })
      local first, rest = output:match("^compiled (%d+), traced 1\n(.*)")
      assert.is_true(tonumber(first) > 0, output)
      assert.equal(("compiled 0, traced 1\n"):rep(4), rest)
    end)

    it("draws from the chances that temperature, top_k, top_p and vocab leave #noracecheck", function()
      for _, case in ipairs(DRAWS) do
        local drawn = shares(case[1], 400)
        assert.close(drawn, case[2], { atol = 0.07 })
        assert.same(tp.tensor(case[2]):eq(0):totable(), drawn:eq(0):totable())
      end
    end)

    it("draws nothing that they leave out", function() -- the same kernels, few enough times for racecheck
      for _, case in ipairs(DRAWS) do
        assert.equal(0, (shares(case[1], 10) * tp.tensor(case[2]):eq(0)):sum():item())
      end
    end)

    it("repeats with a seed, reports each id, and ends at the stop id", function()
      local model, seen = fixed({ 0.1, 0.9 }), {}
      tp.seed(2)
      local made = models.generate(model, { 0 }, { stop = 0, on_token = function(id) seen[#seen + 1] = id end })
      tp.seed(2)
      local longer = models.generate(model, { 0 })
      assert.same(made, seen)
      assert.same(made, { unpack(longer, 1, #made) })
      assert.same({ 0, 100 }, { longer[#made + 1], #longer })
    end)
  end)

  describe("perplexity", function()
    it("scores each id but the first once, across windows", function()
      local ids = tp.tensor({ 1, 0, 1, 1, 2, 0, 1, 1 }, { dtype = "int32", device = "cpu" })
      local expected = (0.25 ^ 3 * 0.5 ^ 4) ^ (-1 / 7)
      assert.near(expected, models.perplexity(fixed({ 0.25, 0.5, 0.25 }), ids, { length = 3 }), 1e-5)
    end)
  end)
end)

describe("generate and perplexity", function()
  it("refuse bad arguments", function()
    local model = models.GPT(SIZES)
    refuses("at least one id", models.generate, model, {})
    refuses("id 20 is not among the model's 20", models.generate, model, { 20 })
    refuses("top_p", models.generate, model, { 1 }, { top_p = 0 })
    refuses("temperature", models.generate, model, { 1 }, { temperature = -1 })
    refuses("temperature", models.generate, model, { 1 }, { temperature = 0 / 0 })
    refuses("top_p", models.generate, model, { 1 }, { top_p = 0 / 0 })
    refuses("expected a GPT or a Llama", models.generate, "gpt2", { 1 })
    refuses("context of 12, not 13", models.perplexity, model, tp.arange(0, 5), { length = 13 })
    refuses("2 or more ids", models.perplexity, model, tp.arange(0, 1))
  end)
end)
