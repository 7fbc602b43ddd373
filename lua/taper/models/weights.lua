-- Between a model's parameters and the tensors in Hugging Face's files.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local file = require "taper.io.file"
local handle = require "taper.tensor.handle"
local shards = require "taper.io.shards"
local tp = require "taper.tensor"
local wrap_hif8 = require("taper.precision.hif8").wrap

local weights = {}

local HEAD = "lm_head.weight"

---A tensor that needs converting is read in parts of about this many elements, so that it never exists twice.
local PART_ELEMENTS = 2 ^ 20

---Where a tensor of the file lies in a parameter.
---@class taper.WeightPlace
---@field path string
---@field parameter taper.Tensor
---@field expert? integer from 1, in a stack of matrices
---@field first? integer
---@field rows? integer
---@field transposed? boolean

---The places by their names without the family's prefix, and the parameters by path.
local function places_of(family, model, config)
  local parameters, places, filled = {}, {}, {}
  for _, named in ipairs(model:named_parameters()) do
    parameters[named[1]] = named[2]
  end
  local function add(weight, layer, field)
    local path = weight[2]:format(layer) .. field
    local parameter = parameters[path]
    if not parameter then return end
    local rows, first = weight.rows and weight.rows(config), (filled[path] or 0) + 1
    filled[path] = first - 1 + (rows or 0)
    for expert = 1, parameter:dim() == 3 and parameter:size(1) or 1 do
      places[weight[1]:format(layer - 1, expert - 1) .. field] = {
        path = path, parameter = parameter, expert = parameter:dim() == 3 and expert or nil, first = first, rows = rows,
        transposed = weight.transposed and field == ".weight",
      }
    end
  end
  for _, weight in ipairs(family.weights) do
    for layer = 1, weight[1]:find("%%d") and config.layers or 1 do
      add(weight, layer, ".weight")
      add(weight, layer, ".bias")
    end
  end
  add({ "lm_head", "head" }, 1, ".weight")
  return places, parameters
end

---@param place taper.WeightPlace
local function view_of(place)
  local x = place.parameter:detach()
  if place.expert then x = x:select(1, place.expert) end
  if place.rows then x = x:narrow(1, place.first, place.rows) end
  return place.transposed and x:transpose(1, 2) or x
end

---Views of the parameters under the names that transformers gives them.
---@param family taper.Family
---@param model taper.nn.Module
---@param config table<string, any> as its layers now are
---@return table<string, taper.Tensor>
function weights.export(family, model, config)
  local places, left = places_of(family, model, config)
  local tensors = {}
  for name, place in pairs(places) do
    tensors[name == HEAD and name or family.prefix .. name], left[place.path] = view_of(place), nil
    local bias = name:gsub("weight$", "bias")
    if family.biased and name:find(family.biased) and not places[bias] then
      local like = { dtype = place.parameter:dtype(), device = "cpu" }
      tensors[family.prefix .. bias] = tp.zeros({ place.parameter:size(1) }, like)
    end
  end
  if next(left) then
    core.raise("models.save: transformers has no place for the parameter %s", arguments.sorted_keys(left)[1])
  end
  return tensors
end

-- ---- Loading ----

local function rebind(parameter, x)
  core.check(core.C.tp_rebind, handle.pointer("load", parameter), handle.pointer("load", x))
end

---Calls `fn(rows of the view, the same rows of the file's tensor)` for each part of a tensor.
local function each_part(path, stored, place, fn)
  local view = view_of(place)
  local wanted, given = table.concat(view:shape(), ", "), table.concat(stored.shape, ", ")
  if wanted ~= given then
    file.refuse(path, "%s has shape (%s), but config.json asks for (%s)", stored.names[1], given, wanted)
  end
  local rows = view:size(1)
  local step = math.ceil(PART_ELEMENTS / (view:numel() / rows))
  for first = 1, rows, step do
    local count = math.min(step, rows - first + 1)
    tp.scope(function() fn(view:narrow(1, first, count), stored.read(view:device(), first, count)) end)
  end
end

---`hif8` notes for each parameter whether its tensors so far were HiF8.
local function fill(path, stored, place, hif8)
  local parameter, name = place.parameter, stored.names[1]
  if not stored.is_hif8 and not stored.dtype:find("float") then
    file.refuse(path, "%s is %s, but config.json has no quantization_config for it", name, stored.dtype)
  end
  if hif8[parameter] == nil and stored.is_hif8 then
    local codes = tp.empty(parameter:shape(), { dtype = "uint8", device = parameter:device() })
    rebind(parameter, wrap_hif8(codes, parameter:dtype()))
  elseif hif8[parameter] == not stored.is_hif8 then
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

---Fills every parameter from the safetensors at `path`.
---@param family taper.Family
---@param model taper.nn.Module
---@param path string
---@return table<string, string> metadata
function weights.import(family, model, path)
  local places, hif8, has_tied_head = places_of(family, model, model.config), {}, false
  local embedding_name = family.weights[1][1] .. ".weight"
  local embedding = places[embedding_name]
  local metadata = shards.each(path, function(stored)
    for _, full in ipairs(stored.names) do
      local name = bare_name(family, full)
      if places[name] then
        tp.scope(fill, path, stored, places[name], hif8)
        places[name] = nil
      elseif name == HEAD and model.config.tied then
        has_tied_head = true
      elseif not is_ignored(family, name) then
        file.refuse(path, "the model that config.json describes has no place for %s", full)
      end
    end
  end)
  if has_tied_head then
    read_tied_head(path, embedding, not places[embedding_name], hif8)
    places[embedding_name] = nil
  end
  local missing = arguments.sorted_keys(places)
  if #missing > 0 then file.refuse(path, "%s is missing (%d in all)", missing[1], #missing) end
  return metadata
end

return weights
