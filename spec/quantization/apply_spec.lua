local fs = require "taper.io.fs"
local json = require "taper.io.json"
local merged = require("taper.internal.arguments").merged
local refuses = require("spec.io.samples").refuses
local samples = require "spec.lab.samples"
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local models, quantization = tp.models, tp.quantization

local SIZES = { vocab = 64, context = 16, layers = 2, width = 32, heads = 2, hidden = 64, std = 0.2 }
local INT4 = { weight = { format = "int4", block = 16 } }
local FINE = { weight = { format = tp.format({ integer = 16 }), block = 16 } }

---A seeded model whose norms and biases matter, and have a few channels far larger than the rest.
local function new(class, overrides)
  tp.seed(1)
  local model = (class or models.Llama)(SIZES, merged({ device = "cpu" }, overrides)):eval()
  for _, named in ipairs(model.blocks:named_parameters()) do
    local p = named[2]:detach()
    if p:dim() == 1 then p:add_(0.2 * tp.randn(p:shape(), { device = "cpu" })) end
    if p:dim() == 1 and named[1]:find("[%d.]norm.weight$") then p:narrow(1, 3, 2):mul_(6) end
  end
  return model
end

local function ids(count, seed)
  tp.seed(seed)
  return tp.randint(0, 64, { count }, { device = "cpu" })
end

local function apply(model, recipe, method, options)
  options = merged({ method = method, calibration = ids(256, 2), data = ids(65, 3) }, options)
  return quantization.apply(model, recipe, options)
end

local function divergence(...) return apply(new(), ...).comparison.divergence end

local function logits(model) return tp.no_grad(model, ids(16, 3):unsqueeze(1)) end

local function reloaded(model)
  local folder = support.folder()
  models.save(folder, model)
  return models.load(folder, { device = "cpu" }), folder
end

describe("quantization.apply", function()
  testing.each_device(function(device)
    it("loses less with GPTQ and AWQ than by rounding to nearest, and reports what the model gives", function()
      local model, nearest = new(), divergence(INT4, "rtn")
      local found = apply(model, INT4, "gptq").comparison
      assert.is_true(found.divergence < 0.9 * nearest)
      assert.is_true(divergence(INT4, "awq") < 0.9 * nearest)
      assert.equal("cpu", model.blocks[1].mlp.up:dequantize():device())
      assert.near(models.perplexity(model:to(device), ids(65, 3)), found.perplexity, 1e-4 * found.perplexity)
      assert.near(models.perplexity(new():to(device), ids(65, 3)), found.reference_perplexity, 1e-4 * found.perplexity)
    end)
  end)

  testing.on_device("cuda", function()
    it("needs room for one block, not for the model", function()
      local function peak(layers)
        collectgarbage() -- or what earlier specs left would be freed in mid-run, and lower the first peak
        tp.empty_cache()
        local model, before = new(nil, { layers = layers }), tp.memory("cuda").live
        tp.reset_peak_memory()
        apply(model, INT4, "gptq")
        return tp.memory("cuda").peak - before
      end
      local few = peak(2)
      assert.is_true(peak(40) < 1.1 * few)
    end)
  end)

  it("rounds by GPTQ as the paper's recurrence on the inverse does", function()
    tp.seed(1)
    local x, weight = tp.randn({ 200, 80 }):matmul(tp.randn({ 80, 80 }) + 1), tp.randn({ 6, 80 })
    local gram, format = x:t():matmul(x), tp.format("int4")
    local matrix = require("taper.quantization.matrix").new({ weight = weight, seen = { gram = gram } })
    matrix.weights = { format = format, options = { block = "row" } }
    local step, w = matrix:pack(weight):scales():squeeze(2):double(), weight:double()
    local inverse = tp.linalg.inv((gram + 0.01 * gram:diagonal():mean() * tp.eye(80)):double())
    for _, index in ipairs(gram:diagonal():argsort():flip(1):totable()) do
      local i, row = index + 1, inverse[index + 1]:clone()
      local rounded = (w:select(2, i) / step):round():clamp(-8, 7) * step
      w = w - ((w:select(2, i) - rounded) / row[i]):unsqueeze(2) * row
      inverse = inverse - row:unsqueeze(2) * row / row[i]
    end
    assert.close(quantization.methods.gptq.round(matrix):dequantize(), w:float(), { atol = 1e-4 })
  end)

  for class, method in pairs({
    GPT = { "awq", "smoothquant" }, Gemma3 = { "smoothquant" }, Olmo2 = { "smoothquant" },
    Qwen2 = { "hadamard", "smoothquant" }, Mixtral = { "hadamard", "smoothquant", "gptq" },
  }) do
    it("scales and rotates " .. class .. " without changing what it computes", function()
      local model = new(models[class])
      local before = model.blocks[1].attention.out.weight:detach():clone()
      assert.is_true(apply(model, FINE, method).comparison.divergence < 1e-5)
      assert.is_true((model.blocks[1].attention.out:dequantize() - before):abs():max():item() > 0.05)
      assert.close(logits(reloaded(model)), logits(new(models[class])), { atol = 0.05 })
    end)
  end

  it("makes rounded inputs cheaper by smoothing and by rotation", function()
    local recipe = { weight = { format = "int8", block = "row" }, input = { format = "int8", block = "row" } }
    local nearest = divergence(recipe, "rtn")
    assert.is_true(divergence(recipe, "smoothquant") < 0.7 * nearest)
    assert.is_true(divergence(recipe, "hadamard") < 0.7 * nearest)
  end)

  for name, layout in pairs({ fp8 = "compressed-tensors", hif4 = "taper" }) do
    it("gives the model that runs under the recipe " .. name .. ", and saves it", function()
      local model = new()
      assert.equal(layout, quantization.apply(model, name).layout)
      local wanted = tp.amp.autocast({ dtype = "float32", recipe = name }, logits, new())
      local loaded, folder = reloaded(model)
      assert.close(logits(loaded), wanted, { atol = 1e-3 })
      assert.equal(layout == "taper", fs.kind(folder .. "/model.safetensors") == nil)
    end)
  end

  it("follows a recipe's layer rules, stores NVFP4's tiles by rows, and calibrates its inputs' scale", function()
    local model, weight = new(), new().blocks[1].mlp.up.weight:detach()
    apply(model, { base = "nvfp4", layers = { { "down", false } } })
    local loaded, folder = reloaded(model)
    assert.close(loaded.blocks[1].mlp.up:dequantize(), tp.quantize(weight, "nvfp4", { block = { 16, 16 } }))
    assert.is_not_nil(loaded.blocks[1].mlp.down.weight)
    local config = json.load(folder .. "/config.json").quantization_config
    assert.equal("nvfp4-pack-quantized", config.format)
    assert.equal("local", config.config_groups.group_0.input_activations.dynamic)
    for _, layer in ipairs({ "q", "k", "v" }) do -- each under its own name, not as an alias
      local name = ("model.layers.0.self_attn.%s_proj.input_global_scale"):format(layer)
      assert.truthy(fs.read(folder .. "/model.safetensors"):find('"' .. name .. '": ?{'))
    end
    local peak = model.blocks[1].norm(model.embed(ids(256, 2))):abs():max():item()
    assert.near(2688 / peak, loaded.blocks[1].attention.qkv:parts()[1].input_scale:item(), 1e-2)
  end)

  it("calibrates HiF8 as the whole model's calibration does in its first block", function()
    local model, wanted = new(), models.calibrate(new(), ids(16, 2))["blocks.1.mlp.down"]
    assert.equal("taper", apply(model, "hif8", "hif8", { calibration = ids(16, 2) }).layout)
    local part = reloaded(model).blocks[1].mlp.down:parts()[1]
    assert.same(wanted, { input = part.inputs.options.scale, weight = part.weight.options.scale })
  end)

  it("stores the values of a format that is a function", function()
    local model = new()
    local format = tp.format({ block = 16, quantize = function(blocks) return blocks:sign() end })
    assert.equal("values", quantization.apply(model, { weight = format }).layout)
    assert.close(reloaded(model).blocks[2].mlp.up.weight, new().blocks[2].mlp.up.weight:sign())
  end)

  it("shows a method of your own each matrix's inputs, after the rounded blocks before it", function()
    local model, seen = new(), {}
    apply(model, INT4, {
      observe = function(x) return { sum = x:sum(1) } end,
      round = function(matrix)
        seen[matrix.path] = { matrix.tokens, matrix.seen.sum:clone():keep() }
        return matrix:pack(matrix.weight)
      end,
    })
    local x = model.blocks[2].norm(model.blocks[1](model.embed(ids(256, 2):view({ 16, 16 }))))
    assert.equal(256, seen["blocks.2.attention.qkv"][1])
    assert.close(seen["blocks.2.attention.qkv"][2], x:sum({ 1, 2 }), { atol = 1e-2 })
  end)

  describe("on too short a text", function()
    local warnings = samples.eagerly(before_each, after_each)

    it("rounds the experts that no token chose to nearest, and warns", function()
      local model = new(models.Mixtral)
      apply(model, INT4, "gptq", { calibration = ids(1, 2) })
      assert.matches("no calibration token reached 24 of", warnings.text)
      local nearest = tp.quantize(new(models.Mixtral).blocks[1].experts.up.weight, "int4", { block = 16 })
      assert.equal(6, model.blocks[1].experts.up:dequantize():eq(nearest):flatten(2):all(2):sum():item())
    end)
  end)

  it("refuses what it cannot do, by name", function()
    refuses("must be the last", apply, new(), INT4, { "gptq", "awq" })
    refuses("unknown method", apply, new(), INT4, "best")
    refuses("needs the option calibration", quantization.apply, new(), INT4, { method = "awq" })
    refuses("cannot pass the norms of GPT", apply, new(models.GPT), INT4, "hadamard")
    refuses("rounds the head", apply, new(), merged(INT4, { head = true }))
    refuses("rounds no weight", apply, new(), { grad = "e5m2" })
    refuses("quantised already", apply, models.pack(new(), "int4", { block = 16 }), INT4)
    refuses("must give a packed matrix", apply, new(), INT4, { round = function(matrix) return matrix.weight end })
    local broken = new()
    broken.blocks[1].mlp.up.weight:detach():fill_(0 / 0)
    refuses("blocks.1.mlp.up has a weight that is not finite", apply, broken, INT4)
  end)

  it("refuses a file in its own layout that does not fit config.json", function()
    local _, folder = reloaded(models.pack(new(), "nf4"))
    local config = json.load(folder .. "/config.json")
    for cause, change in pairs({ ["do not make the shape"] = { intermediate_size = 32 },
      ["has no place for blocks.2"] = { num_hidden_layers = 1 }, ["it has no embed.weight"] = { vocab_size = 32 } }) do
      json.save(folder .. "/config.json", merged(config, change))
      refuses(cause, models.load, folder)
    end
  end)
end)
