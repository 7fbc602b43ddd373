-- Packing a model's linear layers, and packed layers to and from a folder's tensors.
local PackedLinear = require "taper.models.packed_linear"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local file = require "taper.io.file"
local pack = require "taper.precision.pack"
local packed_tensors = require "taper.models.packed_tensors"
local places = require "taper.models.places"
local tp = require "taper.tensor"

local packing = {}

---The places of each layer that can be packed, in the order of their rows, by the layer's path. Each gets its `name`.
local function by_layer(all)
  local layers = {}
  for name, place in pairs(all) do
    if places.can_pack(place) then
      layers[place.layer] = layers[place.layer] or {}
      table.insert(layers[place.layer], arguments.merged(place, { name = name:gsub("%.weight$", "") }))
    end
  end
  for _, list in pairs(layers) do
    local rows = list[1].module.weight:size(-2)
    table.sort(list, function(a, b) return places.first_row(a, rows) < places.first_row(b, rows) end)
  end
  return layers
end

-- ---- Packing ----

---A layer's weight as one matrix, or one for each expert. Tiles must not span the parts that a folder stores apart, so
---for those it is one for each part.
local function matrices_of(list, has_tiles)
  local weight, matrices = list[1].module.weight:detach(), {}
  if not has_tiles then return weight:dim() == 3 and weight:unbind(1) or { weight } end
  for i, place in ipairs(list) do
    matrices[i] = places.view(arguments.merged(place, { transposed = false }))
  end
  return matrices
end

local function pack_matrix(matrix, path, format, options)
  if type(format) ~= "function" then return pack.pack(matrix, format, options) end
  if options then core.raise("models.pack: options are for a format; a function packs by itself") end
  local weight, shape = format(matrix, path), arguments.shape_text(matrix)
  if weight and not (pack.is_packed(weight) and arguments.shape_text(weight) == shape) then
    core.raise("models.pack: for %s the function must give a tp.pack of shape %s", path, shape)
  end
  return weight or nil
end

---Packs every linear layer of a model but its head.
---@param family taper.Family
---@param model taper.models.Decoder
---@param format any
---@param options? table
function packing.pack(family, model, format, options)
  local block = options and arguments.typed("models.pack", "the options", options, "table").block
  local modules = places.modules(model)
  local layers = by_layer(places.of(family, modules, model.config))
  layers.head = nil
  for _, path in ipairs(arguments.sorted_keys(layers)) do
    local parts, matrices = {}, matrices_of(layers[path], type(block) == "table" and block[1] ~= 1)
    for i, matrix in ipairs(matrices) do
      local weight = pack_matrix(matrix, path, format, options)
      if i > 1 and not weight ~= not parts[1] then core.raise("models.pack: only part of %s is packed", path) end
      parts[i] = weight and { weight = weight }
    end
    if parts[1] then PackedLinear.replace(modules, path, parts) end
  end
end

-- ---- Loading ----

local function read_layer(list, stored, schemes)
  local parts = {}
  for i, place in ipairs(list) do
    local own, view = stored[place.name], places.view(place)
    if not own then error(("%s is not packed like the weights fused with it"):format(place.name), 0) end
    parts[i] = packed_tensors.read(own.name, own.tensors, { shape = view:shape(), dtype = view:dtype() }, schemes)
    if place.expert and (parts[i].inputs ~= parts[1].inputs or parts[i].inputs and not parts[i].inputs.by_row) then
      error(("%s: experts' input_activations are supported only if they are dynamic and alike"):format(own.name), 0)
    end
  end
  return parts
end

---Replaces the layers whose packed tensors a folder holds, and takes their weights out of `waiting`.
---@param path string for messages
---@param modules table<string, taper.nn.Module>
---@param all table<string, taper.WeightPlace>
---@param waiting table<string, taper.WeightPlace>
---@param stored table<string, {name: string, tensors: table<string, taper.Tensor>}> by the layer's bare name
---@param schemes taper.models.Scheme[]
function packing.import(path, modules, all, waiting, stored, schemes)
  local layers = by_layer(all)
  for _, layer in ipairs(arguments.sorted_keys(layers)) do
    local is_packed = false
    for _, place in ipairs(layers[layer]) do
      is_packed = is_packed or stored[place.name] ~= nil
    end
    if is_packed then
      tp.scope(function()
        PackedLinear.replace(modules, layer, file.blame(path, read_layer, layers[layer], stored, schemes))
      end)
      for _, place in ipairs(layers[layer]) do
        waiting[place.name .. ".weight"] = nil
        for _, x in pairs(stored[place.name].tensors) do
          places.rebind(x, tp.empty({ 0 })) -- frees what was converted; the layer's views keep the rest
        end
      end
    end
  end
end

-- ---- Saving ----

---The tensors and the scheme for the place of a packed layer's weight.
---@param place taper.WeightPlace
---@param parts taper.models.PackedPart[] of its layer
---@return table<string, taper.Tensor>, taper.models.Scheme
function packing.export(place, parts)
  local outputs = place.module.out_features
  local first, rows, i = places.first_row(place, outputs), place.rows or outputs, 1
  while first > parts[i].weight:shape()[1] do
    first, i = first - parts[i].weight:shape()[1], i + 1
  end
  local scheme = not place.transposed and packed_tensors.scheme(parts[i].weight)
  if not scheme or scheme.block[1] < math.huge and (first - 1) % scheme.block[1] ~= 0 then
    core.raise("models.save: compressed-tensors has no layout for %s, which is %s with these blocks in this family; "
      .. "save the model's state_dict() with tp.save", place.layer, parts[i].weight.format.name)
  end
  scheme.inputs = parts[i].inputs
  return tp.no_grad(packed_tensors.write, parts[i], scheme, first, rows), scheme
end

return packing
