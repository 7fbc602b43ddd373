-- Language models: the classes, Hugging Face folders in and out, sampling and perplexity.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local cross_entropy = require "taper.models.cross_entropy"
local evaluate = require "taper.models.evaluate"
local families = require "taper.models.families"
local file = require "taper.io.file"
local fs = require "taper.io.fs"
local generate = require "taper.models.generate"
local generation_config = require "taper.models.generation_config"
local hif8 = require "taper.models.hif8"
local hub = require "taper.io.hub"
local json = require "taper.io.json"
local layout = require "taper.models.layout"
local lora = require "taper.models.lora"
local modes = require "taper.tensor.modes"
local nn = require "taper.nn"
local own_layout = require "taper.models.own_layout"
local packing = require "taper.models.packing"
local quantization_config = require "taper.models.quantization_config"
local save = require("taper.precision.files").save
local settings = require "taper.models.settings"
local shards = require "taper.io.shards"
local shares = require "taper.internal.shares"
local team = require "taper.dist.team"
local tp = require "taper.tensor"
local unpack_layers = require "taper.models.unpack"
local weights = require "taper.models.weights"

local raise, OPTIONAL = core.raise, arguments.OPTIONAL

local models = {}

---The class of the GPT-2 family.
models.GPT = require "taper.models.gpt"

---The class of the Llama family.
models.Llama = require "taper.models.llama"

---The class of the preset `modern`, which has no Hugging Face form.
models.Modern = require "taper.models.modern"

---The class of the Mistral family: Llama with other defaults.
models.Mistral = families.mistral.class

---The class of the Qwen2 family: Llama with other defaults.
models.Qwen2 = families.qwen2.class

---The class of the Qwen3 family: Llama with other defaults.
models.Qwen3 = families.qwen3.class

---The class of the OLMo 2 family: Llama with other defaults.
models.Olmo2 = families.olmo2.class

---The class of the Gemma 3 family: Llama with other defaults.
models.Gemma3 = families.gemma3_text.class

---The class of the Mixtral family: Llama with other defaults.
models.Mixtral = families.mixtral.class

---The class of the Qwen3-MoE family: Llama with other defaults.
models.Qwen3Moe = families.qwen3_moe.class

local WEIGHTS = "model.safetensors"

local function find_named(folder, name) return folder:find(name) or folder:find(name .. ".index.json") end

---The path of the weights or of their index, with every shard at hand; and their bytes.
local function find_weights(folder)
  local path = find_named(folder, WEIGHTS) or find_named(folder, hif8.WEIGHTS) or find_named(folder, own_layout.WEIGHTS)
  if not path and folder:find("pytorch_model.bin", true) then
    file.refuse(folder.name, "its weights are a pickle, which Taper never loads; save them again as safetensors")
  end
  path = path or folder:need(WEIGHTS)
  local bytes = 0
  for _, name in ipairs(path:find("%.json$") and shards.list(path) or { (select(2, file.split(path))) }) do
    bytes = bytes + assert(fs.stat(folder:need(name))).size
  end
  return path, bytes
end

---Refuses a config with more parameters than the weights have bytes, before any memory is taken for them.
local function check_size(path, config, bytes)
  local head_size = config.head_size or config.width / config.heads
  local least = config.width * (config.vocab + (config.rope_base and 0 or config.context))
  for layer = 1, config.layers do
    local hidden = config.experts and config.sparse[layer] and config.experts * config.expert_hidden or config.hidden
    least = least + config.width * (hidden + config.heads * head_size)
  end
  if least > bytes then
    file.refuse(path, "config.json describes %.0f parameters or more, but the weights have %d bytes", least, bytes)
  end
end

---Has the allocator take one block for all the weights and cut them from it. Apart, each would be rounded up to 2 MiB.
local function reserve(model)
  local like = { dtype = model.embed.weight:dtype(), device = model.embed.weight:device() }
  tp.scope(function() tp.empty({ model:num_parameters() }, like) end)
end

---@class taper.LoadOptions
---@field device? string
---@field dtype? taper.Dtype of the parameters, whatever the file holds ("float32")
---@field revision? string a branch, a tag or a commit on the hub ("main")
---@field dropout? number for fine-tuning (0)
---@field recompute? boolean for fine-tuning: see tp.recompute (false)

---Opens a Hugging Face folder of any of those families. A name such as "openai-community/gpt2" that is not a
---folder is downloaded into the Hugging Face cache first. The model is in evaluation mode.
---@param source string
---@param options? taper.LoadOptions
---@return taper.models.Decoder
function models.load(source, options)
  options = arguments.options("models.load", options, {
    device = tp.get_default_device(),
    dtype = "float32",
    revision = "main",
    dropout = 0,
    recompute = false,
  })
  arguments.device("models.load", options.device)
  arguments.dtype("models.load", options.dtype)
  local folder = hub.open(file.path("models.load", source), options.revision)
  local config_path = folder:need("config.json")
  local family, config, given = settings.read(config_path)
  local quantization = given.quantization_config
  local schemes = quantization and file.blame(config_path, quantization_config.read, quantization)
  if folder:find("adapter_config.json", true) then
    file.refuse(folder.name, "its adapter_config.json is not supported; merge the adapter into the weights first")
  end
  local path, bytes = find_weights(folder)
  local is_own = select(2, file.split(path)):find(own_layout.WEIGHTS, 1, true)
  check_size(path, config, is_own and 8 * bytes or bytes) -- a code there may have a single bit
  for _, key in ipairs({ "device", "dtype", "dropout", "recompute" }) do
    config[key] = options[key]
  end
  local model = file.blame(config_path, nn.init.shapes_only, family.class, config)
  if is_own then
    tp.scope(tp.no_grad, own_layout.import, model, path)
  else
    if not (schemes or path:find(hif8.WEIGHTS, 1, true) or modes.get("new_matrix")) then reserve(model) end
    hif8.restore(model, path, tp.no_grad(weights.import, family, model, path, schemes))
  end
  model.generation_config = generation_config.read(folder, config_path, given)
  return model:eval()
end

---If the model's weights are split over the ranks, those of its exported tensors that this rank writes.
local function held_here(model, tensors)
  local mine, own = {}, {}
  for _, p in ipairs(model:parameters()) do
    if shares.of[p] and shares.of[p].split then mine[p:storage_id()] = shares.of[p].mine end
  end
  if not next(mine) then return nil end
  for name, x in pairs(tensors) do
    local writes = tp.is_tensor(x) and mine[x:storage_id()]
    if writes or writes == nil and team.leads() then own[name] = x end
  end
  return own
end

local function write_folder(folder, model, options)
  options = arguments.options("models.save", options, { tokenizer = OPTIONAL, max_shard_size = 5e9 })
  file.path("models.save", folder)
  local family, tokenizer = settings.family_of("models.save", model), options.tokenizer
  if tokenizer ~= nil and not (type(tokenizer) == "table" and tokenizer.check_folder) then
    raise("models.save: the tokenizer must come from tp.tokenizer.load, not be %s", arguments.describe(tokenizer))
  end
  local current, generation = layout.current_config(model), generation_config.describe(model, tokenizer)
  local config = settings.describe(family, current)
  tp.scope(layout.check, model, family.class, current)
  if tokenizer then tokenizer:check_folder(folder) end
  local is_own = own_layout.is_needed(family, model)
  local tensors, quantization = (is_own and own_layout or weights).export(family, model, current)
  config.torch_dtype, config.quantization_config = model.embed.weight:dtype(), quantization
  for _, key in ipairs({ "bos_token_id", "eos_token_id", "pad_token_id" }) do
    config[key] = generation[key] or json.null
  end
  -- Where the tokenizer's files name no class, transformers would impose the family's own steps on it.
  if tokenizer and not tokenizer:names_class() and family.class ~= models.GPT then
    config.tokenizer_class = "PreTrainedTokenizerFast"
  end
  local metadata = hif8.metadata(model)
  fs.mkdir(folder)
  local name = metadata and hif8.WEIGHTS or is_own and own_layout.WEIGHTS or WEIGHTS
  local existing = hub.open(folder, "main")
  if name ~= WEIGHTS and find_named(existing, WEIGHTS) or is_own and find_named(existing, hif8.WEIGHTS) then
    local kind = is_own and "packed" or "HiF8"
    file.refuse(folder, "it holds full weights, which would hide the %s ones; choose another folder", kind)
  end
  local own = held_here(model, tensors)
  if own then
    if is_own or metadata then raise("models.save: a model with split weights cannot be saved as %s", name) end
    local limit = arguments.positive_number("models.save", "max_shard_size", math.min(2 ^ 53, options.max_shard_size))
    shards.write(folder .. "/" .. name, own, {}, limit, team)
    if not team.leads() then return end
  else
    save(folder .. "/" .. name, tensors, { metadata = metadata, max_shard_size = options.max_shard_size })
  end
  json.save(folder .. "/config.json", config)
  json.save(folder .. "/" .. generation_config.FILE, generation)
  if tokenizer then tokenizer:save(folder) end
end

---Writes a model as a folder that models.load and transformers open. One with HiF8 weights, or packed in a format
---that compressed-tensors has no layout for, is for Taper alone. If its weights are split over the ranks, all must
---call this, and each writes its own.
---@param folder string
---@param model taper.models.Decoder
---@param options? {tokenizer?: taper.Tokenizer, max_shard_size?: integer}
function models.save(folder, model, options) shares.without_gathering(write_folder, folder, model, options) end

---Packs the weights of the blocks' linear layers in place, by rounding to nearest: see tp.pack. They are then frozen.
---In place of a format, a function may pack each matrix in its own way, or give nil to leave the layer as it is.
---@param model taper.models.Decoder
---@param format taper.Format|string|fun(weight: taper.Tensor, path: string): taper.Packed?
---@param options? taper.QuantizeOptions
---@return taper.models.Decoder model
function models.pack(model, format, options)
  tp.no_grad(packing.pack, settings.family_of("models.pack", model), model, format, options)
  return model
end

local function decoder(op, model)
  if type(model) == "table" and model.features then return model end
  error(raise("%s: expected a GPT or a Llama, got %s", op, arguments.describe(model)))
end

---Turns a model's packed layers into plain ones with the same values, in place. They no longer round their inputs.
---@param model taper.models.Decoder
---@return taper.models.Decoder model
function models.unpack(model)
  tp.no_grad(unpack_layers, decoder("models.unpack", model))
  return model
end

---Freezes a model, and gives each linear layer of its blocks, packed or not, an adapter that starts at zero: the
---parameters `lora_down` and `lora_up`, whose product times alpha / rank is added to its weight.
---@param model taper.models.Decoder
---@param options {rank: integer, alpha?: number} alpha is the rank by default
---@return taper.models.Decoder model
function models.add_lora(model, options)
  lora.add(decoder("models.add_lora", model), options)
  return model
end

---Adds the adapters into the weights, which are unpacked for that, and unfreezes the model.
---@param model taper.models.Decoder
---@return taper.models.Decoder model
function models.merge_lora(model)
  tp.no_grad(lora.merge, decoder("models.merge_lora", model))
  return model
end

---Calls `fn(model, ...)` without gradients or dropout.
local function evaluating(op, fn, model, ...)
  local training = decoder(op, model).training
  return core.finally(function() model:train(training) end, tp.no_grad, fn, model:eval(), ...)
end

---Continues a list of ids, with a KV cache, and gives the new ones. A full context loses its older half. The model's
---`generation_config`, which comes from its folder, changes the defaults of the options.
---@param model taper.models.Decoder
---@param prompt integer[]|integer[][] a list of prompts is one batch, and gives a list of results
---@param options? taper.GenerateOptions
---@return integer[]|integer[][]
function models.generate(model, prompt, options) return evaluating("generate", generate, model, prompt, options) end

---`nn.cross_entropy(model(x, inputs), targets)`. For a decoder it is nn.linear_cross_entropy where that is faster.
---@param model taper.nn.Module|function
---@param x any
---@param targets taper.Tensor
---@param inputs? taper.models.Inputs
---@return taper.Tensor
function models.cross_entropy(model, x, targets, inputs) return cross_entropy(model, x, targets, inputs) end

---The exponential of the mean loss over a vector of ids. Each but the first is predicted once, in windows of `length`
---(the model's context, up to 1,024) that do not overlap.
---@param model taper.models.Decoder
---@param ids taper.Tensor
---@param options? {length?: integer}
---@return number
function models.perplexity(model, ids, options)
  return evaluating("perplexity", evaluate.perplexity, model, ids, options)
end

---Each layer's HiF8 scales, from a vector of ids in such windows: see tp.precision.calibrate.
---@param model taper.models.Decoder
---@param ids taper.Tensor
---@param options? {length?: integer}
---@return taper.Calibration
function models.calibrate(model, ids, options)
  return evaluating("calibrate", evaluate.calibrate, model, ids, options)
end

---Turns the weights of the blocks' linears into one-byte HiF8, in place. From then on, also after saving and loading,
---the model runs those layers in HiF8 with the scales that models.calibrate gave, or with none.
---@param model taper.models.Decoder
---@param scales? taper.Calibration
---@return taper.models.Decoder model
function models.to_hif8(model, scales)
  if scales ~= nil then arguments.typed("to_hif8", "the scales", scales, "table") end
  evaluating("to_hif8", hif8.convert, model, scales or {})
  return model
end

return arguments.strict(models, "models.")
