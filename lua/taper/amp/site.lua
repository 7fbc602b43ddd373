-- A site: one linear map of a model under a recipe.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local treatments = require "taper.amp.treatment"

---@class taper.amp.Site: taper.amp.Treatment
---@field name string the layer's path; "#N" follows for its Nth product from the second on, and ":PART" for a part
---@field recipe taper.amp.Recipe
---@field covered boolean
---@field rows? integer a part's
---@field new_call? function stands for Call.new, in a grouped product
---@field remote? function makes a rounded weight one that comes from the rank that holds it: see dist/weights.lua
local Site = {}
Site.__index = Site

---@param recipe taper.amp.Recipe
---@param name string
---@param treatment taper.amp.Treatment
---@param covered boolean
---@return taper.amp.Site
function Site.new(recipe, name, treatment, covered)
  return setmetatable(arguments.merged(treatment, { name = name, recipe = recipe, covered = covered }), Site)
end

---Whether every element is rounded by itself, so that it does not matter which rows the products have.
---@return boolean
function Site:rounds_by_element()
  if self.recipe.product then return false end
  for _, product in pairs(self.products) do
    if product.hadamard or product.folds then return false end
  end
  for _, policy in ipairs(treatments.policies(self)) do
    if not policy.cast or policy.cast.block then return false end
  end
  return true
end

---What an operand's function is told.
---@class taper.amp.OperandSite
---@field path string the layer's
---@field operand taper.amp.Role
---@field product taper.amp.Product
---@field dim integer the dimension of the operand that this product sums along: -1 or -2
---@field package store taper.amp.Store
---@field package owner {storage: integer, device: string}
local OperandSite = {}
OperandSite.__index = OperandSite

---A learned parameter of this operand of this layer, made on first use. The optimiser that updates the layer's weight
---takes it on, and the recipe's state_dict holds it.
---@param name string letters, digits and underscores
---@param init number|taper.Tensor|fun(): taper.Tensor its first value
---@return taper.Tensor float32
function OperandSite:parameter(name, init)
  if type(name) ~= "string" or not name:find("^[%w_]+$") then
    core.raise("parameter: the name must be letters, digits and underscores, not %s", arguments.describe(name))
  end
  return self.store:parameter(("%s.%s.%s"):format(self.path, self.operand, name), init, self.owner)
end

---@param role taper.amp.Role
---@param product taper.amp.Product
---@param dim integer
---@param owner {storage: integer, device: string} the layer's weight
---@return taper.amp.OperandSite
function Site:for_operand(role, product, dim, owner)
  local fields = { path = self.name, operand = role, product = product, dim = dim }
  fields.store, fields.owner = self.recipe.store, owner
  return setmetatable(fields, OperandSite)
end

arguments.strict(OperandSite)
return Site
