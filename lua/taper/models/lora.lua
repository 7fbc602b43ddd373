-- LoRA (Hu et al., arXiv 2106.09685): a frozen linear layer learns a change of low rank, lora_up x lora_down. The layer
-- may be packed, and keeps its path.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local modes = require "taper.tensor.modes"
local nn = require "taper.nn"
local places = require "taper.models.places"
local shares = require "taper.internal.shares"
local tp = require "taper.tensor"
local unpack_layers = require "taper.models.unpack"

local lora = {}

local function change(layer, x, counts)
  local function product(input, weight)
    return counts and tp.grouped_matmul(input, weight:transpose(2, 3), counts) or tp.linear(input, weight)
  end
  return product(product(x, layer.lora_down) * layer.lora_scale, layer.lora_up)
end

---A recipe rounds the frozen product, but not the adapter's.
local function adapted(layer, x, counts, ...)
  return getmetatable(layer).class.forward(layer, x, counts, ...) + modes.with("recipe", nil, change, layer, x, counts)
end

local function adapt(layer, rank, scale, like)
  local shape = layer.weight and layer.weight:shape() or { layer.out_features, layer.in_features }
  local groups, outputs, inputs = layer.groups or shape[3] and shape[1], shape[#shape - 1], shape[#shape]
  local function parameter(rows, columns)
    return nn.Parameter(tp.zeros(groups and { groups, rows, columns } or { rows, columns }, like))
  end
  layer.lora_down = nn.init.uniform_(parameter(rank, inputs), -inputs ^ -0.5, inputs ^ -0.5)
  layer.lora_up, layer.lora_scale, layer.forward = parameter(outputs, rank), scale, adapted
end

---@param model taper.models.Decoder
---@param given table
function lora.add(model, given)
  local op = "models.add_lora"
  local options = arguments.options(op, given, { rank = arguments.OPTIONAL, alpha = arguments.optional("number") })
  local rank = arguments.positive(op, "the rank", options.rank)
  local scale = arguments.positive_number(op, "alpha", options.alpha or rank) / rank
  local layers, embedding = {}, model.embed.weight
  for _, named in ipairs(model.blocks:named_modules()) do
    local path, module = named[1], named[2]
    if module.lora_up then core.raise("%s: the model has adapters already; merge those first", op) end
    if module.weight and module.weight:is_hif8() then core.raise("%s: weights from to_hif8 take no adapters", op) end
    if module.stored or places.is_packable(path, module) then
      layers[#layers + 1] = module
    end
  end
  model:requires_grad_(false)
  for _, layer in ipairs(layers) do
    adapt(layer, rank, scale, { dtype = embedding:dtype(), device = embedding:device() })
  end
end

---@param model taper.models.Decoder
function lora.merge(model)
  local adapted_layers = places.modules(model)
  unpack_layers(model)
  for _, named in ipairs(model:named_modules()) do -- in one order on all ranks
    local before, layer = adapted_layers[named[1]], named[2]
    if before.lora_up then
      tp.scope(function()
        local weight, up, down = layer.fields_.weight, before.lora_up, before.lora_down
        if not shares.is_absent(weight) then weight:add_(up:matmul(down) * before.lora_scale) end
      end)
      layer.lora_up, layer.lora_down, layer.lora_scale, layer.forward = nil, nil, nil, nil
    end
  end
  model:requires_grad_(true)
end

return lora
