local fs = require "taper.io.fs"
local json = require "taper.io.json"
local refuses = require("spec.io.samples").refuses
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local models = tp.models

local SIZES = { vocab = 20, context = 8, layers = 2, width = 16, heads = 4, std = 0.2 }
local ROPE =
  { rope_type = "llama3", factor = 4, low_freq_factor = 1, high_freq_factor = 2, original_max_position_embeddings = 8 }
local YARN = { rope_type = "yarn", factor = 4, original_max_position_embeddings = 4, beta_slow = 0.5 }

local function saved(model, options)
  local folder = support.folder() .. "/model"
  models.save(folder, model, options)
  return folder
end

local function logits(model) return tp.no_grad(model, tp.arange(0, 6):view({ 1, 6 })) end

---Loads a model's folder after `change(config, tensors)`.
local function changed(model, change)
  local folder = saved(model)
  local config, tensors = json.load(folder .. "/config.json"), tp.load(folder .. "/model.safetensors")
  tensors = change(config, tensors) or tensors
  json.save(folder .. "/config.json", config)
  tp.save(folder .. "/model.safetensors", tensors)
  return models.load(folder)
end

describe("model folders", function()
  testing.each_device(function()
    it("give back each family with its settings", function()
      for _, model in ipairs({
        models.GPT(SIZES),
        models.GPT(SIZES, { bias = false, tied = false, activation = "relu", hidden = 24, eps = 0.1 }),
        models.Llama(SIZES, { kv_heads = 2, head_size = 8, rope_base = 50, rope_scaling = ROPE }),
        models.Llama(SIZES, { bias = true, tied = false }),
        models.Llama(SIZES, { attention_bias = true, rope_scaling = YARN }),
        models.Mistral(SIZES),
        models.Mistral(SIZES, { window = 3 }),
        models.Qwen2(SIZES, { window = 3, windowed = { false, true } }),
        models.Qwen3(SIZES, { head_size = 8 }),
        models.Olmo2(SIZES, { kv_heads = 2 }),
        models.Gemma3(SIZES, { window = 3, windowed = { true, false }, softcap = 2, attention_scale = 3 ^ -0.5 }),
        models.Mixtral(SIZES, { experts = 3, hidden = 8 }),
        models.Qwen3Moe(SIZES, { expert_hidden = 8, sparse = { false, true }, normalize_experts = false }),
      }) do
        local loaded = models.load(saved(model, { max_shard_size = 8000 }))
        assert.close(logits(loaded), logits(model))
        assert.equal(model.config.tied, loaded.head.weight == loaded.embed.weight)
        assert.equal(model.class_name, loaded.class_name)
        assert.is_false(loaded.training)
        assert.is_true(loaded.embed.weight.requires_grad)
      end
    end)

    it("load in the dtype asked for, whatever the file holds", function()
      local model = models.Llama(SIZES):to("bfloat16")
      local folder, weight = saved(model), model.blocks[2].mlp.up.weight:detach()
      assert.identical(models.load(folder).blocks[2].mlp.up.weight:detach(), weight:float())
      assert.identical(models.load(folder, { dtype = "bf16" }).blocks[2].mlp.up.weight:detach(), weight)
    end)
  end)

  it("use the names and layouts of transformers", function()
    local gpt, llama = models.GPT(SIZES), models.Llama(SIZES, { kv_heads = 2 })
    local tensors = tp.load(saved(gpt) .. "/model.safetensors")
    assert.identical(tensors["transformer.h.1.attn.c_attn.weight"], gpt.blocks[2].attention.qkv.weight:detach():t())
    assert.is_nil(tensors["lm_head.weight"])
    tensors = tp.load(saved(llama) .. "/model.safetensors")
    local packed = llama.blocks[1].attention.qkv.weight:detach()
    assert.identical(tensors["model.layers.0.self_attn.v_proj.weight"], packed:narrow(1, 25, 8))
  end)

  it("load as older and newer tools write them", function()
    local gpt, llama = models.GPT(SIZES), models.Llama(SIZES, { rope_base = 50 })
    for _, change in ipairs({
      function(_, tensors)
        local bare = { ["h.0.attn.bias"] = tp.ones({ 1, 1, 8, 8 }), ["h.0.attn.masked_bias"] = tp.tensor(-1e4) }
        for name, x in pairs(tensors) do
          bare[name:gsub("^transformer%.", "")] = x
        end
        return bare
      end,
      function(_, tensors) tensors["lm_head.weight"] = tensors["transformer.wte.weight"]:clone() end,
      function(_, tensors)
        tensors["lm_head.weight"], tensors["transformer.wte.weight"] = tensors["transformer.wte.weight"], nil
      end,
    }) do
      assert.identical(logits(changed(gpt, change)), logits(gpt))
    end
    local function modern(config)
      config.rope_theta, config.rope_parameters = nil, { rope_type = "default", rope_theta = 50 }
    end
    assert.identical(logits(changed(llama, modern)), logits(llama))
  end)

  it("read rope_parameters whether rope_scaling is absent, null or empty", function()
    local llama = models.Llama(SIZES, { rope_base = 50, rope_scaling = { rope_type = "linear", factor = 4 } })
    for _, spelling in ipairs({ false, json.null, {} }) do
      local function respell(config)
        config.rope_theta, config.rope_scaling = nil, spelling or nil
        config.rope_parameters = { rope_type = "linear", factor = 4, rope_theta = 50 }
      end
      assert.identical(logits(changed(llama, respell)), logits(llama))
    end
  end)

  it("tell a window that is null from one that is absent", function()
    local mistral = models.Mistral(SIZES)
    assert.is_nil(changed(mistral, function(config) config.sliding_window = json.null end).config.window)
    assert.equal(4096, changed(mistral, function(config) config.sliding_window = nil end).config.window)
  end)

  it("load in little more memory than the model takes", function()
    local folder = saved(models.Llama(SIZES, { vocab = 2 ^ 19 }):to("bfloat16"))
    tp.empty_cache()
    tp.reset_peak_memory()
    local before = tp.memory().peak
    local model = models.load(folder)
    assert.is_true(tp.memory().peak - before < 1.2 * 4 * model:num_parameters())
  end)

  it("keep whole floats as floats", function()
    local text = fs.read(saved(models.Llama(SIZES, { rope_scaling = ROPE })) .. "/config.json")
    for _, entry in ipairs({ '"rope_theta": 10000.0', '"factor": 4.0', '"attention_dropout": 0.0', 'size": 20\n' }) do
      assert.truthy(text:find(entry, 1, true), entry)
    end
  end)

  it("hold a model as it is now: untied, tied, with more tokens or with fewer layers", function()
    for _, class in ipairs({ models.GPT, models.Llama }) do
      for change, tied in pairs({
        [function(model) model.head.weight = tp.nn.Parameter(tp.randn({ 20, 16 })) end] = true,
        [function(model) model.head.weight = model.embed.weight end] = false,
        [function(model) model.blocks = tp.nn.Sequential(model.blocks[2]) end] = true,
        [function(model)
          model.embed = tp.nn.Embedding(30, 16)
          model.head = tp.nn.Linear(16, 30, { bias = false })
        end] = true,
      }) do
        local model = class(SIZES, { tied = tied })
        change(model)
        local loaded = models.load(saved(model))
        assert.identical(logits(loaded), logits(model))
        assert.equal(model.head.weight == model.embed.weight, loaded.head.weight == loaded.embed.weight)
      end
    end
  end)

  it("refuse by name a setting that would change the result", function()
    local gpt, llama = models.GPT(SIZES), models.Llama(SIZES)
    for cause, case in pairs({
      ['the model_type "bert" is not supported'] = { gpt, "model_type", "bert" },
      ["scale_attn_weights = false"] = { gpt, "scale_attn_weights", false },
      ['activation_function = "mish"'] = { gpt, "activation_function", "mish" },
      ['n_head cannot be "4"'] = { gpt, "n_head", "4" },
      ["5 heads do not divide"] = { gpt, "n_head", 5 },
      ["the limit is 1024"] = { gpt, "n_layer", 1e9 },
      ['quant_method = "gptq"'] = { llama, "quantization_config", { quant_method = "gptq" } },
      ["the rope type longrope"] = { llama, "rope_scaling", { type = "longrope" } },
      ["linear rope without a factor"] = { llama, "rope_scaling", { type = "linear" } },
      ["is_causal = false"] = { llama, "is_causal", false },
      ["pruned_heads"] = { gpt, "pruned_heads", { ["0"] = { 1 } } },
      ["attn_logit_softcapping = 50"] = { models.Gemma3(SIZES), "attn_logit_softcapping", 50 },
      ['"linear_attention" in layer_types'] = { models.Qwen3(SIZES), "layer_types", { "linear_attention", "" } },
    }) do
      local message = refuses(cause, changed, case[1], function(config) config[case[2]] = case[3] end)
      assert.truthy(message:find("config.json: ", 1, true))
    end
  end)

  it("refuse weights that do not fit", function()
    local gpt, name = models.GPT(SIZES), "transformer.ln_f.bias"
    for cause, change in pairs({
      ["ln_f.bias is missing"] = function(_, tensors) tensors[name] = nil end,
      ["has shape (1), but config.json asks for (16)"] = function(_, tensors) tensors[name] = tp.ones({ 1 }) end,
      ["is int32"] = function(_, tensors) tensors[name] = tensors[name]:int() end,
      ["no place for transformer.h.1."] = function(config) config.n_layer = 1 end,
      ["config.json describes 16000002688 parameters"] = function(config) config.vocab_size = 1e9 end,
      ["differs from the embedding"] = function(_, tensors) tensors["lm_head.weight"] = tp.ones({ 20, 16 }) end,
    }) do
      refuses(cause, changed, gpt, change)
    end
    local folder = saved(gpt)
    fs.rename(folder .. "/model.safetensors", folder .. "/pytorch_model.bin")
    refuses("a pickle", models.load, folder)
    refuses("it has no config.json", models.load, support.folder())
  end)

  it("are not written for a model that transformers would compute differently", function()
    refuses("expected a GPT or a Llama", saved, tp.nn.Linear(1, 1))
    refuses('no hidden_act for "geglu"', saved, models.Llama(SIZES, { activation = "geglu" }))
    refuses("LlamaForCausalLM cannot have this model's window", saved, models.Llama(SIZES, { window = 3 }))
    refuses("cannot have this model's qk_norm", saved, models.Qwen2(SIZES, { qk_norm = "head" }))
    refuses("cannot have this model's attention_scale", saved, models.Gemma3(SIZES, { attention_scale = 0.3 }))
    local model = models.GPT(SIZES)
    model.extra = tp.nn.Linear(1, 1)
    refuses("no place for the parameter extra.bias", saved, model)
    for cause, change in pairs({
      ["blocks.2.norm.eps differs"] = function(block) block.norm.eps = 0.5 end,
      ["blocks.2.attention.rotary.base differs"] = function(block) block.attention.rotary.base = 7 end,
      ["rotary.scaling differs"] = function(block) block.attention.rotary.scaling = ROPE end,
      ["blocks.2.mlp.activation differs"] = function(block) block.mlp.activation = tp.nn.geglu end,
      ["down.weight must have the shape"] = function(block) block.mlp.down.weight = block.norm.weight end,
      ["down.bias"] = function(block) block.mlp.down.bias = tp.nn.Parameter(tp.ones({ 16 })) end,
    }) do
      model = models.Llama(SIZES)
      change(model.blocks[2])
      refuses(cause, saved, model)
    end
  end)
end)
