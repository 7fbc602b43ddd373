-- amp.recipe: which treatment each layer's products get, and the state that goes with them.
local ffi = require "ffi"
local Site = require "taper.amp.site"
local Store = require "taper.amp.store"
local arguments = require "taper.internal.arguments"
local autograd = require "taper.tensor.autograd"
local core = require "taper.internal.core"
local delayed_fields = require("taper.amp.delayed").fields_for
local grouped = require "taper.amp.grouped"
local linear = require "taper.amp.linear"
local modes = require "taper.tensor.modes"
local policy = require "taper.amp.policy"
local presets = require "taper.amp.presets"
local product = require "taper.tensor.product"
local selectors = require "taper.amp.selectors"
local shares = require "taper.internal.shares"
local state = require "taper.amp.state"
local treatment = require "taper.amp.treatment"
local views = require "taper.tensor.views"

local raise, OPTIONAL = core.raise, arguments.OPTIONAL

local recipe = {}

---@class taper.amp.RecipeOptions: taper.amp.OperandOptions
---@field base? string the built-in recipe that the other keys change
---@field input? taper.amp.Operand an operand that is left out keeps the autocast dtype
---@field weight? taper.amp.Operand
---@field grad? taper.amp.Operand the gradient of the product's result
---@field products? table<taper.amp.Product, taper.amp.ProductOptions|boolean> false leaves one in the autocast dtype
---@field layers? taper.amp.LayerRule[] the first that matches wins
---@field head? boolean cover the output head too
---@field batched? boolean cover products of two batches too; false leaves out grouped products as well
---@field save_codes? boolean keep what backward needs packed
---@field delay_weights? boolean weights take delayed scales too, so that the optimiser's kernel can round them
---@field fast_accumulation? boolean FP8 tensor cores may sum the forward product with fewer bits; true by default
---@field fp8_products? boolean multiply block formats of few bits on FP8 tensor cores; see Recipe:misfits
---@field attention? taper.amp.AttentionOptions|false
---@field cache? taper.amp.Operand the format of an nn.KVCache; blocks run along the head
---@field name? string

local OPTIONS = arguments.merged(policy.SHARED, {
  base = OPTIONAL,
  input = OPTIONAL,
  weight = OPTIONAL,
  grad = OPTIONAL,
  products = {},
  layers = {},
  head = false,
  batched = false,
  save_codes = false,
  delay_weights = false,
  fast_accumulation = true,
  fp8_products = false,
  attention = OPTIONAL,
  cache = OPTIONAL,
  name = "",
})

---The names of the built-in recipes.
---@type string[]
recipe.names = arguments.sorted_keys(presets)

-- ---- Options ----

---`given` on top of its base, or else of `inherited`.
local function merged(given, inherited)
  if type(given) == "string" then given = { base = given } end
  arguments.options("recipe", given, OPTIONS)
  if not given.base then return treatment.merge(inherited, given) end
  return treatment.merge(treatment.merge({}, arguments.choice("recipe", "recipe", given.base, presets)), given)
end

local function rules_of(options)
  local rules = {}
  for i = 1, arguments.list("recipe", "layers", options.layers or {}) do
    local rule = selectors.new(i, options.layers[i])
    local value = options.layers[i][2]
    if type(value) == "table" and (value.layers or value.head ~= nil or value.batched ~= nil) then
      raise("recipe: entry %d of layers cannot have layers, head or batched of its own", i)
    end
    local own = value == true and options or value and merged(value, options)
    rule.treatment, rules[i] = own and treatment.new(own), rule
  end
  return rules
end

---Formats, rounding and scaling for the products of a model, with its delayed scales and learned parameters.
---@class taper.amp.Recipe
---@field name string
---@field options taper.amp.RecipeOptions as given, over their base
---@field default taper.amp.Treatment
---@field package rules taper.amp.Selector[]
---@field package seen table<string, boolean> the names of the sites so far
---@field package met table<string, table> by layer path: the order in which weights were met since the last restart
---@field store taper.amp.Store
---@field product? function if set, it runs in place of linear.apply; taper sensitivity sets it
local Recipe = {}
Recipe.__index = Recipe

function Recipe:__tostring() return "recipe " .. self.name end

local function treatments_of(self)
  local all = { self.default }
  for _, rule in ipairs(self.rules) do
    all[#all + 1] = rule.treatment or nil
  end
  return all
end

local function is_scaled(own) return own.scaling ~= "none" end
local function is_delayed(own) return own.scaling == "delayed" end
local function is_delayed_weight(own) return is_delayed(own) and own.key:find("weight$") ~= nil end

-- The keys that only some policies use.
local USED_BY = {
  delay_weights = is_delayed_weight,
  history = is_delayed,
  interval = is_delayed,
  margin = is_scaled,
  scale_rule = is_scaled,
  target = is_scaled,
}

local function refuse_unused(self, given)
  for _, key in ipairs(arguments.sorted_keys(USED_BY)) do
    local used = type(given) ~= "table" or given[key] == nil or given[key] == OPTIONS[key] -- as by default
    for _, one in ipairs(used and {} or treatments_of(self)) do
      for _, own in ipairs(treatment.policies(one)) do
        used = used or USED_BY[key](own)
      end
    end
    if not used then raise("recipe: no operand has the scaling that %s is for", key) end
  end
end

-- ---- Sites ----

local UNCOVERED = treatment.new({})

local function site_named(self, name, part)
  local key = part and name .. ":" .. part or name
  local rule = selectors.first_match(self.rules, name, part, core.layer)
  local chosen = (modes.get("product_role") ~= "head" or self.options.head) and self.default
  if rule then chosen = rule.treatment end
  self.seen[key] = true
  return Site.new(self, key, chosen or UNCOVERED, chosen and true or false)
end

---A weight that comes again, as in a loop, is the same site.
local function name_for(self, weight)
  local name = ffi.string(core.C.tp_place_label(core.modes.place))
  local met, identity = self.met[name] or { count = 0 }, shares.storage_id(weight) .. "+" .. weight:storage_offset()
  if not met[identity] then
    met[identity], met.count = met.count + 1, met.count + 1
  end
  self.met[name] = met
  return met[identity] > 1 and name .. "#" .. met[identity] or name
end

---Starts the count of each layer's products afresh. Entering autocast and running backward both do.
---@nodoc
function Recipe:restart() self.met = {} end

---Warns of layer rules that no product has matched. Leaving autocast does.
---@nodoc
function Recipe:finish()
  if self.checked or not next(self.seen) then return end
  self.checked = true
  selectors.warn_of_unmatched(self.rules, arguments.sorted_keys(self.seen))
end

---The site of the product that is about to use `weight`.
---@nodoc
---@param weight taper.Tensor
---@return taper.amp.Site
function Recipe:site(weight)
  local site = autograd.remember(function() return site_named(self, name_for(self, weight)) end)
  site.remote = shares.remote(weight, site)
  return site
end

---The site of the running layer's attention; nil if no layer has its attention rounded.
---@nodoc
---@return taper.amp.Site?
function Recipe:attention_site()
  local name = ffi.string(core.C.tp_place_label(core.modes.place))
  for _, one in ipairs(treatments_of(self)) do
    if one.attention then return autograd.remember(function() return site_named(self, name) end) end
  end
end

local function apply(site, x, weight, bias)
  if site.covered or modes.get("monitor") then return linear.apply(site, x, weight, bias) end
end

---One site, or one for each part of a fused weight if a rule names one of them.
local function sites_for(self, weight)
  local name, sites = name_for(self, weight), {}
  if not selectors.names_a_part(self.rules, name, core.layer, weight) then return { site_named(self, name) } end
  for i, part in ipairs(core.layer.parts) do
    sites[i] = site_named(self, name, part[1])
    sites[i].rows = part[2]
  end
  return sites
end

---The sites of the running layer's product with `weight`: one, or one for each part.
---@nodoc
---@param weight taper.Tensor
---@return taper.amp.Site[]
function Recipe:sites(weight) return sites_for(self, weight) end

---The product of the running layer; nil if the recipe leaves it alone and no monitor is watching.
---@nodoc
---@param x taper.Tensor
---@param weight taper.Tensor
---@param bias? taper.Tensor
---@return taper.Tensor?
function Recipe:linear(x, weight, bias)
  local sites = autograd.remember(function() return sites_for(self, weight) end)
  if not sites[2] then return apply(sites[1], x, weight, bias) end
  local results, first = {}, 1
  for i, site in ipairs(sites) do
    results[i] = linear.apply(site, x, weight:narrow(1, first, site.rows), bias and bias:narrow(1, first, site.rows))
    first = first + site.rows
  end
  return views.cat(results, -1)
end

---The same for `x` (batch, m, k) and `weight` (batch, n, k), which `operands` gives.
---@nodoc
---@param weight taper.Tensor as the layer has it
---@param operands fun(): taper.Tensor, taper.Tensor
---@return taper.Tensor?
function Recipe:batched(weight, operands)
  if self.options.batched then return apply(self:site(weight), operands()) end
  if self.warned or self.options.batched == false or not treatment.policies(self.default)[1] then return nil end
  if not product.is_weight(weight) then return nil end
  local place = ffi.string(core.C.tp_place_label(core.modes.place))
  local format = "%s leaves out the product with a stacked weight %s%s; set batched = true to cover that, or false"
  core.warn(format, tostring(self), arguments.shape_text(weight), place ~= "" and " in " .. place or "")
  self.warned = true
end

---The same for tp.grouped_matmul, with `weight` (groups, n, k). The arguments are those of grouped.apply.
---@nodoc
---@return taper.Tensor?
function Recipe:grouped(x, weight, ends, aligned)
  if self.options.batched == false then return nil end
  local site = self:site(weight)
  if site.covered or modes.get("monitor") then return grouped.apply(site, x, weight, ends, aligned) end
end

---What groups of rows are best padded to multiples of, since the recipe would otherwise pad them for each product.
---@nodoc
---@return integer?
function Recipe:group_multiple()
  return self.options.batched ~= false and grouped.tile_height(treatments_of(self)) or nil
end

-- ---- State ----

---The parameters that operand functions have made, in the order of their names. They exist after a forward pass.
---@return taper.Tensor[]
function Recipe:parameters() return self.store:parameters() end

---With `fp8_products`: how many values so far were changed on their way to the FP8 tensor cores, and out of how many.
---It waits for the device.
---@return integer changed
---@return integer total
function Recipe:misfits() return self.store:misfits() end

---The histories of delayed scaling and the learned parameters, as a flat table of tensors that share their storage:
---"LAYER.OPERAND.FIELD".
---@return table<string, taper.Tensor>
function Recipe:state_dict() return self.store:state_dict() end

---The policy that the state "LAYER.OPERAND.FIELD" may belong to, and that key without its field.
local function policy_of_key(self, key)
  local prefix, name, operand, field = tostring(key):match("^((.*)%.([%a_/]+)%.)([%w_]+)$")
  for _, one in ipairs(name and selectors.candidates(self.rules, name, self.default) or {}) do
    for _, own in ipairs(treatment.policies(one)) do
      local delayed = own.fields and own.key == operand and own.fields[field]
      if delayed or own.fn and own.key:match("%a+$") == operand then return own, prefix end
    end
  end
end

---Whether a key of a state dict would be a learned parameter of this recipe.
---@nodoc
---@param key string
---@return boolean
function Recipe:learns(key)
  local own = policy_of_key(self, key)
  return own ~= nil and own.fn ~= nil
end

---Takes the state from such a table, also before the first step. After an error nothing has changed.
---@param dict table<string, taper.Tensor>
function Recipe:load_state_dict(dict)
  if type(dict) ~= "table" then raise("load_state_dict: expected a table, got %s", arguments.describe(dict)) end
  local fields = {}
  for _, key in ipairs(arguments.sorted_keys(dict)) do
    local own, prefix = policy_of_key(self, key)
    own = own or raise("load_state_dict: %s has no state %s", tostring(self), tostring(key))
    fields[key] = own.fields and delayed_fields(own, dict[prefix .. "latest"]) or false
    if fields[key] then state.check(fields[key], dict, prefix) end
  end
  self.store:load(dict, fields)
end

-- ---- Making ----

---A recipe for amp.autocast, from options or from the name of a built-in one, such as "fp8", "hif8", "mxfp8" or
---"nvfp4". It holds the scales and learned parameters of one model.
---@param options taper.amp.RecipeOptions|string
---@return taper.amp.Recipe
function recipe.new(options)
  if type(options) ~= "string" and type(options) ~= "table" then
    raise("recipe: expected a name or a table of options, got %s", arguments.describe(options))
  end
  local all = merged(options, {})
  local self = { name = all.name or all.base or "custom", options = all, seen = {}, met = {} }
  self.default, self.rules, self.store = treatment.new(all), rules_of(all), Store.new()
  refuse_unused(self, options)
  return setmetatable(self, Recipe)
end

---@nodoc
---@param value any
---@return boolean
function recipe.is_recipe(value) return getmetatable(value) == Recipe end

local by_name = {}

---The recipe that autocast's option means, ready for a new forward pass. A name always means the same object.
---@nodoc
---@param value any
---@return taper.amp.Recipe
function recipe.resolve(value)
  if type(value) == "string" then
    by_name[value] = by_name[value] or recipe.new(value)
    value = by_name[value]
  elseif not recipe.is_recipe(value) then
    raise("autocast: the recipe must be a name or the result of amp.recipe, not %s", arguments.describe(value))
  end
  value:restart()
  return value
end

arguments.strict(Recipe)
return arguments.strict(recipe, "recipe.")
