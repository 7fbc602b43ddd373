local json = require "taper.io.json"
local merged = require("taper.internal.arguments").merged
local refuses = require("spec.io.samples").refuses
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local models = tp.models

local SIZES = { vocab = 20, context = 8, layers = 1, width = 32, heads = 2, kv_heads = 1, hidden = 64, std = 0.2 }
local DOWN = "model.layers.0.mlp.down_proj."

local CASTS = {
  { "e4m3", { scale = "current" } },
  { "e4m3", { block = "row" } },
  { "e4m3", { block = { 24, 24 }, scale_rule = "deepseek" } },
  { "int8", { block = "row" } },
  { "mxfp4" },
  { "nvfp4" },
  { "int4", { block = 16 } },
  { "int4", { block = 16, zero_point = true } },
}

local function new(class, overrides)
  tp.seed(1)
  return (class or models.Qwen2)(SIZES, overrides)
end

local function logits(model) return tp.no_grad(model, tp.arange(0, 6):view({ 1, 6 })) end

local function saved(model)
  local folder = support.folder()
  models.save(folder, model)
  return folder
end

---Loads a model's folder after `change(quantization_config, tensors, config)`.
local function changed(model, change)
  local folder = saved(model)
  local config, tensors = json.load(folder .. "/config.json"), tp.load(folder .. "/model.safetensors")
  change(config.quantization_config, tensors, config)
  json.save(folder .. "/config.json", config)
  tp.save(folder .. "/model.safetensors", tensors)
  return models.load(folder)
end

---The same model with the packed layers' values as plain weights.
local function widened(packed, plain)
  local layers = {}
  for _, named in ipairs(plain:named_modules()) do
    layers[named[1]] = named[2]
  end
  packed:apply(function(module, path)
    if module.dequantize then layers[path].weight:detach():copy_(module:dequantize()) end
  end)
  return plain
end

describe("a packed model", function()
  testing.each_device(function()
    for _, cast in ipairs(CASTS) do
      it(("in %s %s is saved, and loads packed"):format(cast[1], json.encode(cast[2] or {})), function()
        local wanted = tp.quantize(new().blocks[1].mlp.down.weight:detach(), cast[1], cast[2])
        local model = models.pack(new(), cast[1], cast[2])
        local loaded = models.load(saved(models.load(saved(model))))
        assert.close(loaded.blocks[1].mlp.down:dequantize(), wanted, { rtol = 1e-6 })
        assert.close(logits(loaded), logits(widened(model, new())), { atol = 1e-4 })
        assert.equal("uint8", loaded:state_dict()["blocks.1.attention.qkv.stored.3.codes"]:dtype())
        assert.is_nil(loaded.blocks[1].mlp.up.weight)
      end)
    end

    it("keeps experts packed", function()
      local settings = { experts = 3, expert_hidden = 32 }
      local model = models.pack(new(models.Qwen3Moe, settings), "int4", { block = 16 })
      local loaded = models.load(saved(model))
      assert.close(logits(loaded), logits(widened(model, new(models.Qwen3Moe, settings))))
      assert.is_nil(loaded.blocks[1].experts.up.weight)
    end)

    it("passes gradients on, compiles, and keeps its values through a cast", function()
      local model, ids = models.pack(new(), "nvfp4"), tp.arange(0, 6):view({ 1, 6 })
      local function gradient(each) return tp.grad(each(ids):sin():sum(), { each.embed.weight })[1] end
      assert.close(tp.compile(gradient)(model), gradient(widened(model, new())), { atol = 1e-3 })
      local before = model.blocks[1].mlp.up:dequantize()
      assert.identical(model:to("bfloat16").blocks[1].mlp.up:dequantize(), before)
      assert.equal("bfloat16", logits(model):dtype())
    end)
  end)

  it("is laid out as compressed-tensors says", function()
    local model = new()
    local weight = model.blocks[1].mlp.down.weight:detach():zero_()
    weight[{ 1, { 1, 3 } }] = tp.tensor({ 7.5, -2, 1 })
    local folder = saved(models.pack(model, "int4", { block = 16 }))
    local tensors = tp.load(folder .. "/model.safetensors")
    assert.equal(bit.tobit(0x8888896F), tensors[DOWN .. "weight_packed"][{ 1, 1 }]:item())
    assert.same({ 32, 64 }, tensors[DOWN .. "weight_shape"]:totable())
    assert.equal(1, tensors[DOWN .. "weight_scale"][{ 1, 1 }]:item())
    local weights =
      { type = "int", num_bits = 4, strategy = "group", group_size = 16, symmetric = true, dynamic = false }
    assert.same({
      quant_method = "compressed-tensors", quantization_status = "compressed", format = "pack-quantized",
      config_groups = { group_0 = { targets = { "Linear" }, format = "pack-quantized", weights = weights } },
      ignore = { "lm_head" },
    }, json.load(folder .. "/config.json").quantization_config)
  end)

  it("loads from DeepSeek's layout", function()
    local model = models.pack(new(), "e4m3", { block = { 16, 16 }, scale_rule = "power_of_two" })
    for _, as_bytes in ipairs({ false, true }) do
      local loaded = changed(model, function(_, tensors, config)
        config.quantization_config = { quant_method = "fp8", weight_block_size = { 16, 16 } }
        for name, x in pairs(merged(tensors)) do
          if name:find("_scale$") then
            tensors[name], tensors[name .. "_inv"] = nil, as_bytes and (x:log2():round() + 127):to("uint8") or x
          end
        end
      end)
      assert.identical(logits(loaded), logits(model))
    end
  end)

  it("rounds its inputs if its folder says so, also after a save", function()
    local loaded = changed(models.pack(new(), "e4m3", { block = "row" }), function(config, tensors)
      config.config_groups.group_0.input_activations = { type = "float", num_bits = 8, strategy = "tensor" }
      for name in pairs(merged(tensors)) do
        if name:find("_scale$") then tensors[name:gsub("weight", "input")] = tp.tensor({ 0.005 }) end
      end
    end)
    local layer, x = models.load(saved(loaded)).blocks[1].mlp.down, tp.randn({ 3, 64 })
    assert.close(layer(x), tp.linear((x / 0.005):clamp(-448, 448):to("e4m3"):float() * 0.005, layer:dequantize()))
  end)

  it("takes a function that packs each layer in its own way", function()
    local model = models.pack(new(), function(weight, path)
      return path:find("mlp") and tp.pack(weight, path:find("up") and "mxfp4" or "nvfp4") or nil
    end)
    local loaded = models.load(saved(model))
    assert.close(logits(loaded), logits(model), { atol = 1e-4 })
    assert.is_not_nil(loaded.blocks[1].attention.qkv.weight)
  end)

  it("opens INT8 weights that are read as int32, as other writers' are", function()
    local model = models.pack(new(), "int8", { block = "row" })
    local loaded = changed(model, function(_, tensors) tensors[DOWN .. "weight"] = tensors[DOWN .. "weight"]:int() end)
    assert.close(logits(loaded), logits(model), { atol = 1e-4 })
  end)

  it("can be cloned", function()
    local model = models.pack(new(), "nvfp4")
    assert.close(logits(model:clone()), logits(model))
  end)

  it("is refused by name where a folder cannot hold it or we cannot follow one", function()
    refuses("in this family", saved, models.pack(new(), function(x)
      return tp.pack(x, "e4m3", { block = { 24, 24 } })
    end))
    local model = models.pack(new(), "int4", { block = 16 })
    for cause, change in pairs({
      ["kv_cache_scheme"] = function(config) config.kv_cache_scheme = { num_bits = 8 } end,
      ["num_bits = 3"] = function(config) config.config_groups.group_0.weights.num_bits = 3 end,
      ["fit no group"] = function(config) config.config_groups.group_0.weights.group_size = 8 end,
      ["down_proj.weight_g_idx is not"] = function(_, tensors) tensors[DOWN .. "weight_g_idx"] = tp.ones({ 64 }) end,
      ["weight_scale is missing"] = function(_, tensors) tensors[DOWN .. "weight_scale"] = nil end,
      ["but config.json asks for"] = function(_, tensors) tensors[DOWN .. "weight_packed"] = tp.ones({ 2 }):int() end,
      ["has no place for"] = function(_, _, config) config.quantization_config = nil end,
    }) do
      refuses(cause, changed, model, change)
    end
  end)
end)
