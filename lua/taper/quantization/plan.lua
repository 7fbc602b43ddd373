-- Which matrices of a model are rounded and how, as a recipe's forward products say.
local Matrix = require "taper.quantization.matrix"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local modes = require "taper.tensor.modes"
local places = require "taper.models.places"
local tp = require "taper.tensor"

local raise = core.raise

local plan = {}

---A policy as the arguments of tp.quantize. Delayed scaling has no earlier steps to look back on, so it is current.
local function rounding_of(policy, site, role, weight)
  if not policy then return nil end
  if policy.fn then
    local own = site:for_operand(role, "forward", -1, { storage = weight:storage_id(), device = weight:device() })
    return { round = function(x) return modes.with("exact", true, policy.fn, x, own) end }
  end
  local options = arguments.merged(policy.options, { scale = policy.scaling == "delayed" and "current" or nil })
  options.report_clipping, options.block = nil, options.block or options.scale and nil
  if policy.scaling == "none" then options.target, options.scale_rule = nil, nil end
  return { format = policy.cast.format, options = options }
end

---The sites of each layer by its path. Layers must be running to be told apart, so one token goes through the model.
local function sites_of(model, recipe, covers_experts)
  local sites, hooks = {}, {}
  for path, module in pairs(places.modules(model)) do
    local is_experts = module.class_name == "GroupedLinear"
    if places.is_packable(path, module) and (covers_experts or not is_experts) then
      hooks[#hooks + 1] = module:register_forward_pre_hook(function()
        sites[path] = modes.with("product_role", module.head and "head" or nil, recipe.sites, recipe, module.weight)
      end)
    end
  end
  recipe:restart()
  core.finally(function()
    for _, hook in ipairs(hooks) do
      hook.remove()
    end
  end, tp.scope, function() model(tp.zeros({ 1, 1 }, { dtype = "int64", device = "cpu" })) end)
  recipe:finish()
  return sites
end

---Tiles must not span the parts of a fused weight, which a folder stores apart. Those of FP4 are stored row by row.
local function has_tiles(rounding)
  local block = rounding.options and rounding.options.block
  return type(block) == "table" and block[1] > 1 and block[1] < math.huge and rounding.format.bits ~= 4
end

---The rows of each part of a layer's weight.
local function part_sizes(path, layer, modules)
  local rows, sizes = layer.weight:size(-2), {}
  for i, part in ipairs(layer.inner_.link.parts or {}) do
    sizes[i] = part[2]
  end
  local down = path:find("experts%.up$") and modules[path:gsub("up$", "down")]
  return sizes[1] and sizes or down and down.weight:size(3) < rows and { rows / 2, rows / 2 } or { rows }
end

local function matrices_of(path, modules, sites)
  local layer, pieces, rounded = modules[path], {}, 0
  for _, site in ipairs(sites) do
    local forward = site.products.forward
    local weights = rounding_of(forward.weight, site, "weight", layer.weight)
    if forward.hadamard then raise("%s: a folder cannot hold the forward product's Hadamard transform", path) end
    if forward.input and not weights then raise("%s: a folder cannot round its input but not its weight", path) end
    local is_split = weights and not site.rows and has_tiles(weights)
    for _, rows in ipairs(is_split and part_sizes(path, layer, modules) or { site.rows or layer.weight:size(-2) }) do
      local inputs = rounding_of(forward.input, site, "input", layer.weight)
      pieces[#pieces + 1] = weights and { first = rounded + 1, rows = rows, weights = weights, inputs = inputs }
      rounded = rounded + (weights and rows or 0)
    end
  end
  if rounded > 0 and rounded < layer.weight:size(-2) then raise("%s: a folder cannot round only some parts", path) end
  if rounded > 0 and layer.head then raise("the recipe rounds the head, but a folder keeps that wide") end
  local matrices, experts = {}, layer.weight:dim() == 3 and layer.weight:size(1) or nil
  for expert = 1, experts or 1 do
    for _, piece in ipairs(pieces) do
      local fields = { path = path, layer = layer, expert = experts and expert }
      matrices[#matrices + 1] = Matrix.new(arguments.merged(piece, fields))
    end
  end
  return matrices
end

---The matrices that a recipe rounds, layer after layer in the order of their rows.
---@param model taper.models.Decoder on the host
---@param recipe taper.amp.Recipe
---@param covers_experts boolean
---@return taper.quantization.Matrix[]
function plan.matrices(model, recipe, covers_experts)
  local modules, sites, all = places.modules(model), sites_of(model, recipe, covers_experts), {}
  for _, path in ipairs(arguments.sorted_keys(sites)) do
    local own = matrices_of(path, modules, sites[path])
    table.move(own, 1, #own, #all + 1, all)
  end
  return all
end

return plan
