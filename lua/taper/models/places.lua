-- Where each tensor of a Hugging Face file lies in a model.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"

local places = {}

---@class taper.WeightPlace
---@field layer string the module's path
---@field module taper.nn.Module
---@field field "weight"|"bias"
---@field expert? integer from 1, in a stack of matrices
---@field first integer the first row
---@field rows? integer if it is one of several parts
---@field transposed? boolean

places.HEAD = "lm_head"

---A model's modules by path, itself under "".
---@param model taper.nn.Module
---@return table<string, taper.nn.Module>
function places.modules(model)
  local modules = {}
  for _, named in ipairs(model:named_modules()) do
    modules[named[1]] = named[2]
  end
  return modules
end

---The places by their tensors' names without the family's prefix. A packed layer's weight has one like any other.
---@param family taper.Family
---@param modules table<string, taper.nn.Module>
---@param config table<string, any>
---@return table<string, taper.WeightPlace>
function places.of(family, modules, config)
  local found, filled = {}, {}
  local function add(weight, layer)
    local path = weight[2]:format(layer)
    local module = modules[path]
    if not (module and (module.weight or module.stored)) then return end
    local groups = module.groups or module.weight and module.weight:dim() == 3 and module.weight:size(1) or nil
    local place = { layer = path, module = module, first = (filled[path] or 0) + 1 }
    place.rows = weight.rows and weight.rows(config)
    filled[path] = place.first - 1 + (place.rows or 0)
    for expert = 1, groups or 1 do
      local name = weight[1]:format(layer - 1, expert - 1)
      local own = { field = "weight", expert = groups and expert, transposed = weight.transposed }
      found[name .. ".weight"] = arguments.merged(place, own)
      found[name .. ".bias"] = module.bias and arguments.merged(place, { field = "bias" })
    end
  end
  for _, weight in ipairs(family.weights) do
    for layer = 1, weight[1]:find("%%d") and config.layers or 1 do
      add(weight, layer)
    end
  end
  if not config.tied then add({ places.HEAD, "head" }, 1) end
  return found
end

---A view of the parameter at a place, in the file's layout.
---@param place taper.WeightPlace
---@return taper.Tensor
function places.view(place)
  local x = place.module[place.field]:detach()
  if place.expert then x = x:select(1, place.expert) end
  if place.rows then x = x:narrow(1, place.first, place.rows) end
  return place.transposed and x:transpose(1, 2) or x
end

---Gives a tensor another's storage, shape and dtype.
---@param x taper.Tensor
---@param source taper.Tensor
function places.rebind(x, source)
  core.check(core.C.tp_rebind, handle.pointer("load", x), handle.pointer("load", source))
end

---The first row of a place among all the rows of its layer, expert after expert.
---@param place taper.WeightPlace
---@param rows_of_one integer the layer's outputs
---@return integer
function places.first_row(place, rows_of_one) return ((place.expert or 1) - 1) * rows_of_one + place.first end

---Whether a layer can be packed: any linear map but a router, whose choice rounding would upset.
---@param path string
---@param module taper.nn.Module
---@return boolean
function places.is_packable(path, module)
  return (module.class_name == "Linear" or module.class_name == "GroupedLinear") and not path:find("router$")
end

---Whether a place is the weight of such a layer.
---@param place taper.WeightPlace
---@return boolean
function places.can_pack(place) return place.field == "weight" and places.is_packable(place.layer, place.module) end

return places
