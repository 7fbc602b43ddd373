-- Taper's own layout, for packed models that compressed-tensors has none for. It is one file of tp.save: each parameter
-- under its path, and part N of a packed layer as "PATH:N". If the part rounds its input, "PATH:N:input" is a packed
-- zero, which carries that format and its options.
local PackedLinear = require "taper.models.packed_linear"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local file = require "taper.io.file"
local files = require "taper.precision.files"
local pack = require "taper.precision.pack"
local packed_tensors = require "taper.models.packed_tensors"
local places = require "taper.models.places"
local quantize = require("taper.precision.quantize").quantize
local tp = require "taper.tensor"

local own_layout = {}

---Under this name transformers finds no weights, where it would make up those that it misses.
own_layout.WEIGHTS = "model.taper.safetensors"

---The scheme for inputs that are rounded as tp.quantize does with this format and these options.
---@param rounding {format: taper.Format, options: taper.QuantizeOptions}
---@return taper.models.InputScheme
function own_layout.input_scheme(rounding)
  local format, options = rounding.format, rounding.options
  return { round = function(x) return quantize(x, format, options) end, format = format, options = options }
end

---Whether any of a model's packed layers needs this layout.
---@param family taper.Family
---@param model taper.models.Decoder
---@return boolean
function own_layout.is_needed(family, model)
  for _, module in ipairs(model:modules()) do
    for _, part in ipairs(module.stored and module:parts() or {}) do
      local has_scheme = family.model_type ~= "gpt2" and packed_tensors.scheme(part.weight)
      if not has_scheme or part.inputs and not part.inputs.settings then return true end
    end
  end
  return false
end

---What to give tp.save.
---@param family taper.Family
---@param model taper.models.Decoder
---@param config table<string, any> as its layers now are
---@return table<string, taper.Tensor|taper.Packed>
function own_layout.export(family, model, config)
  local modules, tensors, placed = places.modules(model), {}, {}
  for _, place in pairs(places.of(family, modules, config)) do
    placed[place.layer .. "." .. place.field] = true
  end
  for _, named in ipairs(model:named_parameters()) do
    if not placed[named[1]] then core.raise("models.save: a folder has no place for the parameter %s", named[1]) end
    tensors[named[1]] = named[2]:detach()
  end
  local zero = tp.zeros({ 1, 1 }, { device = "cpu" })
  for path, module in pairs(modules) do
    for i, part in ipairs(module.stored and module:parts() or {}) do
      local name, inputs = ("%s:%d"):format(path, i), part.inputs
      if inputs and not inputs.format then
        core.raise("models.save: %s rounds its input as compressed-tensors does, which cannot hold the rest", path)
      end
      tensors[name] = part.weight
      tensors[name .. ":input"] = inputs and pack.pack(zero, inputs.format, inputs.options)
    end
  end
  return tensors
end

local function take_parts(path, stored, layer, module)
  local parts, rows = {}, 0
  while pack.is_packed(stored[("%s:%d"):format(layer, #parts + 1)]) do
    local name = ("%s:%d"):format(layer, #parts + 1)
    local weight, inputs = stored[name], stored[name .. ":input"]
    parts[#parts + 1] = { weight = weight, inputs = pack.is_packed(inputs) and own_layout.input_scheme(inputs) or nil }
    rows = rows + (weight:shape()[2] == module.weight:size(-1) and weight:shape()[1] or math.huge)
    stored[name], stored[name .. ":input"] = nil, nil
  end
  if parts[1] and rows ~= module.weight:numel() / module.weight:size(-1) then
    file.refuse(path, "the parts of %s do not make the shape that config.json asks for", layer)
  end
  return parts
end

---Fills a model that has only shapes from the file at `path`.
---@param model taper.models.Decoder
---@param path string
function own_layout.import(model, path)
  local modules, stored = places.modules(model), files.load(path, { device = model.embed.weight:device() })
  for _, layer in ipairs(arguments.sorted_keys(modules)) do
    local module = modules[layer]
    local parts = places.is_packable(layer, module) and take_parts(path, stored, layer, module) or {}
    if parts[1] then PackedLinear.replace(modules, layer, parts) end
  end
  for _, named in ipairs(model:named_parameters()) do
    local name, parameter = named[1], named[2]
    local x, shape = stored[name], arguments.shape_text(parameter)
    if not (tp.is_tensor(x) and arguments.shape_text(x) == shape) then
      file.refuse(path, "it has no %s of the shape %s that config.json asks for", name, shape)
    end
    places.rebind(parameter, x:to(parameter:dtype()))
    stored[name] = nil
  end
  if next(stored) then
    file.refuse(path, "the model that config.json describes has no place for %s", arguments.sorted_keys(stored)[1])
  end
end

return own_layout
