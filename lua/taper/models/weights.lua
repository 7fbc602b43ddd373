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

---Where a tensor of the file lies in a parameter.
---@class taper.Piece
---@field path string
---@field parameter taper.Tensor
---@field first? integer
---@field rows? integer
---@field transposed? boolean

---The pieces by their names without the family's prefix, and the parameters by path.
local function pieces_of(family, model, config)
  local parameters, pieces, filled = {}, {}, {}
  for _, named in ipairs(model:named_parameters()) do
    parameters[named[1]] = named[2]
  end
  for _, weight in ipairs(family.weights) do
    for layer = 1, weight[1]:find("%%d") and config.layers or 1 do
      for _, field in ipairs({ ".weight", ".bias" }) do
        local path, rows = weight[2]:format(layer) .. field, weight.rows and weight.rows(config)
        pieces[weight[1]:format(layer - 1) .. field] = parameters[path]
          and {
            path = path,
            parameter = parameters[path],
            first = (filled[path] or 0) + 1,
            rows = rows,
            transposed = weight.transposed and field == ".weight",
          }
        filled[path] = (filled[path] or 0) + (rows or 0)
      end
    end
  end
  pieces[HEAD] = parameters["head.weight"] and { path = "head.weight", parameter = parameters["head.weight"] }
  return pieces, parameters
end

---@param piece taper.Piece
local function view_of(piece)
  local x = piece.parameter:detach()
  if piece.rows then x = x:narrow(1, piece.first, piece.rows) end
  return piece.transposed and x:transpose(1, 2) or x
end

---Views of the parameters under the names that transformers gives them.
---@param family taper.Family
---@param model taper.nn.Module
---@param config table<string, any> as its layers now are
---@return table<string, taper.Tensor>
function weights.export(family, model, config)
  local pieces, left = pieces_of(family, model, config)
  local tensors = {}
  for name, piece in pairs(pieces) do
    tensors[name == HEAD and name or family.prefix .. name], left[piece.path] = view_of(piece), nil
    local bias = name:gsub("weight$", "bias")
    if family.biased and name:find(family.biased) and not pieces[bias] then
      local like = { dtype = piece.parameter:dtype(), device = "cpu" }
      tensors[family.prefix .. bias] = tp.zeros({ piece.parameter:size(1) }, like)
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

local function place(path, name, piece, x, hif8)
  local parameter = piece.parameter
  local wanted, given = table.concat(view_of(piece):shape(), ", "), table.concat(x:shape(), ", ")
  if wanted ~= given then file.refuse(path, "%s has shape (%s), but config.json asks for (%s)", name, given, wanted) end
  if not x:is_floating_point() then
    file.refuse(path, "%s is %s, and quantized weights are not supported", name, x:dtype())
  end
  if hif8[parameter] == nil and x:is_hif8() then
    local codes = tp.empty(parameter:shape(), { dtype = "uint8", device = x:device() })
    rebind(parameter, wrap_hif8(codes, parameter:dtype()))
  elseif hif8[parameter] == not x:is_hif8() then
    file.refuse(path, "of %s and the weights packed with it, only some are HiF8", name)
  end
  hif8[parameter] = x:is_hif8()
  if not piece.rows and not piece.transposed and x:dtype() == parameter:dtype() then return rebind(parameter, x) end
  view_of(piece):copy_(x)
end

local function is_ignored(family, name)
  for _, pattern in ipairs(family.ignored) do
    if name:find(pattern) then return true end
  end
  return false
end

---Fills every parameter from the safetensors at `path`, a tensor at a time.
---@param family taper.Family
---@param model taper.nn.Module
---@param path string
---@return table<string, string> metadata
function weights.import(family, model, path)
  local pieces, hif8, embedding = pieces_of(family, model, model.config), {}, family.weights[1][1] .. ".weight"
  local device, tied_head = model.embed.weight:device(), nil
  local metadata = shards.each(path, function(names, read)
    for _, full in ipairs(names) do
      local name = full:sub(1, #family.prefix) == family.prefix and full:sub(#family.prefix + 1) or full
      if pieces[name] then
        tp.scope(function() place(path, full, pieces[name], read(device), hif8) end)
        pieces[name] = nil
      elseif name == HEAD and model.config.tied then
        tied_head = read(device)
      elseif not is_ignored(family, name) then
        file.refuse(path, "the model that config.json describes has no place for %s", full)
      end
    end
  end)
  if tied_head and pieces[embedding] then -- some writers keep a tied weight under the head's name alone
    place(path, HEAD, pieces[embedding], tied_head, hif8)
    pieces[embedding] = nil
  elseif tied_head and not tied_head:to(model.embed.weight:dtype()):equal(model.embed.weight) then
    file.refuse(path, "%s differs from the embedding; set tie_word_embeddings to false in config.json", HEAD)
  end
  local missing = arguments.sorted_keys(pieces)
  if #missing > 0 then file.refuse(path, "%s is missing (%d in all)", missing[1], #missing) end
  return metadata
end

return weights
