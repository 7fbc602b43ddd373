-- The cases' models: a preset of a family, or one of the shapes below.
local arguments = require "taper.internal.arguments"
local tp = require "taper"

local nn = tp.nn

local models = {}

---Embeddings as large as PyTorch's keep the tokens apart, so that the routers spread them over the experts.
local function spread(model) nn.init.normal_(model.embed.weight) end

---Every token goes to the first two experts and to two more of its choice. A token takes an expert only once, so half
---of the routed rows is the most that two experts can get.
local function skew(model)
  spread(model)
  for _, layer in ipairs(model:modules()) do
    if layer:is_a(nn.Experts) then layer.balance_bias = nn.Buffer(2 * tp.arange(0, layer.experts):lt(2):float()) end
  end
end

local function llama(batch, config, finish)
  return { batch = batch, config = arguments.merged({ norm = "plain_rms", tied = false }, config), finish = finish }
end

local PACKED = { vocab = 50304, context = 2048, layers = 12, width = 768, heads = 6, window = 512 }
local EXPERTS =
  { vocab = 50304, context = 2048, layers = 8, width = 1024, heads = 8, hidden = 512, experts = 32, active = 4 }
local OTHER_EXPERTS =
  { vocab = 32000, context = 1024, layers = 4, width = 768, heads = 12, hidden = 384, experts = 64, active = 6 }

---By the name that a case gives as its preset. A model with a window trains on packed documents.
models.shapes = {
  packed = { batch = 16, config = PACKED },
  experts = llama(16, EXPERTS, spread),
  skewed = llama(16, EXPERTS, skew),
  billion =
    llama(4, { vocab = 32768, context = 4096, layers = 16, width = 2048, heads = 16, kv_heads = 4, hidden = 8192 }),
  other =
    llama(16, { vocab = 32000, context = 1024, layers = 4, width = 1536, heads = 12, kv_heads = 4, hidden = 4352 }),
  other_experts = llama(16, OTHER_EXPERTS, spread),
  other_skewed = llama(16, OTHER_EXPERTS, skew),
}

---@param family string
---@param preset string
---@return taper.nn.Module model
---@return integer batch
function models.new(family, preset)
  local Model, shape = require((family == "resnet" and "bench." or "taper.models.") .. family), models.shapes[preset]
  if not shape then return Model(preset), Model.batch_sizes[preset] end
  local model = Model(shape.config)
  if shape.finish then shape.finish(model) end
  return model, shape.batch
end

return models
