-- Between a model's parameters and the tensors in Hugging Face's files.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local file = require "taper.io.file"
local packing = require "taper.models.packing"
local places = require "taper.models.places"
local quantization_config = require "taper.models.quantization_config"
local shards = require "taper.io.shards"
local shares = require "taper.internal.shares"
local tp = require "taper.tensor"
local wrap_hif8 = require("taper.precision.hif8").wrap

local weights = {}

local HEAD = places.HEAD .. ".weight"

---A tensor that needs converting is read in parts of about this many elements, so that it never exists twice.
local PART_ELEMENTS = 2 ^ 20

---The model's tensors under the names that transformers gives them; and if any are packed, the quantization_config.
---@param family taper.Family
---@param model taper.nn.Module
---@param config table<string, any> as its layers now are
---@return table<string, taper.Tensor>, table?
function weights.export(family, model, config)
  local all, tensors, placed = places.of(family, places.modules(model), config), {}, {}
  local parts, schemes, plain = {}, {}, { config.tied and places.HEAD or nil }
  for _, name in ipairs(arguments.sorted_keys(all)) do
    local place, module = all[name], all[name].module
    local layer = (name == HEAD and "" or family.prefix) .. name:gsub("%.%a+$", "")
    if place.field == "weight" and module.stored then
      parts[module] = parts[module] or module:parts()
      local stored, scheme = packing.export(place, parts[module])
      for suffix, x in pairs(stored) do
        tensors[layer .. "." .. suffix], schemes[layer] = x, scheme
      end
    else
      tensors[layer .. "." .. place.field], placed[place.layer .. "." .. place.field] = places.view(place), true
      if place.field == "weight" and module.class_name:find("Linear$") then plain[#plain + 1] = layer end
      if family.biased and name:find(family.biased) and not module.bias then
        local like = { dtype = module.weight:dtype(), device = "cpu" }
        tensors[layer .. ".bias"] = tp.zeros({ module.weight:size(1) }, like)
      end
    end
  end
  for _, named in ipairs(model:named_parameters()) do
    if not (placed[named[1]] or config.tied and named[1] == "head.weight") then
      core.raise("models.save: transformers has no place for the parameter %s", named[1])
    end
  end
  return tensors, next(schemes) and quantization_config.describe(schemes, plain)
end

-- ---- Loading ----

---Calls `fn(rows of the view, the same rows of the file's tensor)` for each part of a tensor.
local function each_part(path, stored, place, fn)
  local view = places.view(place)
  local wanted, given = table.concat(view:shape(), ", "), table.concat(stored.shape, ", ")
  if wanted ~= given then
    file.refuse(path, "%s has shape (%s), but config.json asks for (%s)", stored.names[1], given, wanted)
  end
  if shares.is_absent(place.module[place.field]) then return end
  local rows = view:size(1)
  local step = math.ceil(PART_ELEMENTS / (view:numel() / rows))
  for first = 1, rows, step do
    local count = math.min(step, rows - first + 1)
    tp.scope(function() fn(view:narrow(1, first, count), stored.read(view:device(), first, count)) end)
  end
end

---Gives a parameter its memory when its first tensor comes. `hif8` notes for each whether that was HiF8.
local function fill(path, stored, place, hif8)
  local parameter, name = place.module[place.field], stored.names[1]
  if not stored.is_hif8 and (stored.dtype:find("int") or stored.dtype == "bool") then
    file.refuse(path, "%s is %s, but config.json has no quantization_config for it", name, stored.dtype)
  end
  if shares.is_absent(parameter) then return each_part(path, stored, place) end
  if hif8[parameter] == nil then
    local dtype, device = parameter:dtype(), parameter:device()
    local memory = tp.empty(parameter:shape(), { dtype = stored.is_hif8 and "uint8" or dtype, device = device })
    places.rebind(parameter, stored.is_hif8 and wrap_hif8(memory, dtype) or memory)
  elseif hif8[parameter] ~= stored.is_hif8 then
    file.refuse(path, "of %s and the weights fused with it, only some are HiF8", name)
  end
  hif8[parameter] = stored.is_hif8
  each_part(path, stored, place, function(view, x) view:copy_(x) end)
end

local function is_ignored(family, name)
  for _, pattern in ipairs(family.ignored) do
    if name:find(pattern) then return true end
  end
  return false
end

---A tensor's name without the prefixes that a file may give it.
local function bare_name(family, name)
  for _, prefix in ipairs({ family.prefix, "language_model.", family.prefix }) do
    if name:sub(1, #prefix) == prefix then name = name:sub(#prefix + 1) end
  end
  return name
end

---Some writers keep a tied weight twice, or under the head's name alone.
local function read_tied_head(path, embedding, is_filled, hif8)
  shards.each(path, function(stored)
    if not table.concat(stored.names, " "):find(HEAD, 1, true) then return end
    if not is_filled then return fill(path, stored, embedding, hif8) end
    each_part(path, stored, embedding, function(view, x)
      if x:to(view:dtype()):equal(view) then return end
      file.refuse(path, "%s differs from the embedding; set tie_word_embeddings to false in config.json", HEAD)
    end)
  end)
end

---Whether a tensor belongs to the packed weight at `place`.
local function is_packed(place, suffix, stored)
  if not (place and places.can_pack(place)) or place.transposed then return false end
  return suffix ~= "bias" and (suffix ~= "weight" or stored.dtype == "e4m3" or stored.dtype:find("^int") ~= nil)
end

---Other writers' int8 is read as int32, so a weight is narrowed again at once.
local function read_packed(stored, suffix, device)
  local x = stored.read(device)
  if suffix ~= "weight" or x:dtype() ~= "int32" then return x end
  local narrow = x:to("int8")
  return narrow:int():equal(x) and narrow or x
end

---Fills a model that has only shapes (nn.init.shapes_only) from the safetensors at `path`.
---@param family taper.Family
---@param model taper.nn.Module
---@param path string
---@param schemes? taper.models.Scheme[] of the layers that are packed
---@return table<string, string> metadata
function weights.import(family, model, path, schemes)
  local modules, device = places.modules(model), model.embed.weight:device()
  local all, embedding = places.of(family, modules, model.config), family.weights[1][1] .. ".weight"
  local waiting, hif8, packed, has_tied_head = arguments.merged(all), {}, {}, false
  local metadata = shards.each(path, function(stored)
    for _, full in ipairs(stored.names) do
      local name = bare_name(family, full)
      local layer, suffix = name:match("^(.-)%.?([^.]*)$")
      if schemes and is_packed(all[layer .. ".weight"], suffix, stored) then
        packed[layer] = packed[layer] or { name = full:sub(1, -#suffix - 2), tensors = {} }
        packed[layer].tensors[suffix] = tp.scope(read_packed, stored, suffix, device)
      elseif waiting[name] then
        tp.scope(fill, path, stored, waiting[name], hif8)
        waiting[name] = nil
      elseif name == HEAD and model.config.tied then
        has_tied_head = true
      elseif not is_ignored(family, name) then
        file.refuse(path, "the model that config.json describes has no place for %s", full)
      end
    end
  end)
  if has_tied_head then
    read_tied_head(path, all[embedding], not waiting[embedding], hif8)
    waiting[embedding] = nil
  end
  if schemes then packing.import(path, modules, all, waiting, packed, schemes) end
  local missing = arguments.sorted_keys(waiting)
  if #missing > 0 then file.refuse(path, "%s is missing (%d in all)", missing[1], #missing) end
  return metadata
end

return weights
