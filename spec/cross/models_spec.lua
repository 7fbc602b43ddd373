local fs = require "taper.io.fs"
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local function python(...) return support.python(fs.read("spec/cross/models.py"), ...) end

-- "The quick brown fox jumps over the lazy dog. In 1969, people first walked on the" to GPT-2.
local IDS = { 464, 2068, 7586, 21831, 18045, 625, 262, 16931, 3290, 13, 554, 16450, 11, 661, 717, 6807, 319, 262 }

local function new_folder()
  local folder = support.folder()
  tp.save(folder .. "/ids.safetensors", { ids = tp.tensor({ IDS }, { dtype = "int64" }) })
  return folder
end

local function assert_matches(model, folder, name)
  local wanted = tp.load(("%s/%s.safetensors"):format(folder, name))
  local logits = tp.no_grad(model, wanted.ids)
  print(
    ("  %s on %s: logits differ by at most %.1e"):format(
      name,
      logits:device(),
      (logits - wanted.logits):abs():max():item()
    )
  )
  assert.close(logits, wanted.logits, { atol = 1e-3 })
  assert.near(wanted.loss:item(), math.log(tp.models.perplexity(model, wanted.ids[1])), 1e-4)
  assert.same(
    wanted.greedy:totable(),
    tp.models.generate(model, wanted.ids[1]:totable(), { tokens = 8, temperature = 0, stop = {} })
  )
  return wanted
end

describe("transformers", function()
  testing.each_device(function(device)
    it("saves seeded models of each family that we load, and loads our copies of them", function()
      local folder, copies, models = new_folder(), {}, {}
      python("make", device, folder)
      for i, name in ipairs(fs.list(folder .. "/seeded")) do
        copies[i], models[name] = ("%s/%s-copy"):format(folder, name), tp.models.load(folder .. "/seeded/" .. name)
        local wanted = assert_matches(models[name], folder, name)
        local padded = tp.no_grad(models[name], wanted.ids, { mask = wanted.mask, positions = wanted.positions })
        assert.close(padded:narrow(2, 4, #IDS - 3), wanted.padded, { atol = 1e-3 })
        tp.models.save(copies[i], models[name])
      end
      assert.equal(13, #copies)
      python("run", device, folder, unpack(copies))
      for name, model in pairs(models) do
        assert_matches(model, folder, name .. "-copy")
      end
    end)

    it("loads the seeded models that we save", function()
      local folder, sizes, paths = new_folder(), { vocab = 1001, layers = 1, std = 0.1 }, {}
      tp.seed(1)
      local rope = { rope_type = "linear", factor = 4 }
      local models = {
        gpt2 = tp.models.GPT("tiny", sizes),
        ["gpt2-unbiased"] = tp.models.GPT(
          "tiny",
          { bias = false, activation = "squared_relu", tied = false, layers = 1, std = 0.1 }
        ),
        llama = tp.models.Llama(
          "tiny",
          { rope_base = 500, rope_scaling = rope, head_size = 16, layers = 1, std = 0.1 }
        ),
      }
      for _, class in ipairs({ "Mistral", "Qwen2", "Qwen3", "Olmo2", "Gemma3", "Mixtral", "Qwen3Moe" }) do
        models[class] = tp.models[class]("tiny", sizes)
      end
      for name, model in pairs(models) do
        paths[#paths + 1] = folder .. "/" .. name
        tp.models.save(paths[#paths], model, { max_shard_size = name == "llama" and 4e5 or nil })
      end
      python("run", device, folder, unpack(paths))
      for name, model in pairs(models) do
        assert_matches(model, folder, name)
      end
    end)
  end)

  it("keeps a tokenizer's own steps beside a model of another family #published", function()
    local folder, tokenizer = new_folder(), tp.tokenizer.load("openai-community/gpt2")
    local sizes = { vocab = tokenizer.size, layers = 1, width = 8 }
    for _, class in ipairs({ "Qwen3", "Llama" }) do
      tp.models.save(folder .. "/" .. class, tp.models[class]("tiny", sizes), { tokenizer = tokenizer })
    end
    local ids = table.concat(tokenizer:encode("Hello, wörld 42"), " ") .. "\n"
    assert.equal(ids:rep(2), python("run", "cpu", folder, folder .. "/Qwen3", folder .. "/Llama"))
  end)

  for _, source in ipairs({ "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct" }) do
    it("agrees on " .. source .. ", and on our copy of it #published", function()
      local folder, model, tokenizer = new_folder(), tp.models.load(source), tp.tokenizer.load(source)
      tp.models.save(folder .. "/copy", model, { tokenizer = tokenizer })
      local ids = python("run", "cpu", folder, source, folder .. "/copy")
      assert_matches(model, folder, source:match("[^/]*$"))
      assert_matches(model, folder, "copy")
      assert.equal(table.concat(tokenizer:encode("Hello, wörld 42"), " ") .. "\n", ids)
      fs.remove(folder)
    end)
  end
end)
