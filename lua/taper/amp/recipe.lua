-- amp.recipe: which format, rounding and scaling each operand of each layer's product gets.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local autograd = require "taper.tensor.autograd"
local core = require "taper.internal.core"
local linear = require "taper.amp.linear"
local modes = require "taper.tensor.modes"
local policy = require "taper.amp.policy"
local state = require "taper.amp.state"

local raise, OPTIONAL = core.raise, arguments.OPTIONAL

local recipe = {}

---@class taper.amp.RecipeOptions: taper.amp.OperandOptions
---@field base? string the built-in recipe that the other keys change
---@field input? taper.amp.OperandOptions|taper.Format|string|false an operand that is left out keeps the autocast dtype
---@field weight? taper.amp.OperandOptions|taper.Format|string|false
---@field grad? taper.amp.OperandOptions|taper.Format|string|false the gradient of the product's result
---@field layers? {[1]: string, [2]: taper.amp.RecipeOptions|string|boolean}[] by Lua pattern; the first match wins
---@field head? boolean cover the output head too
---@field save_codes? boolean keep what backward needs as one-byte codes
---@field fast_accumulation? boolean FP8 tensor cores may sum the forward product with fewer bits; true by default
---@field name? string

local OPTIONS = {
  base = OPTIONAL,
  input = OPTIONAL,
  weight = OPTIONAL,
  grad = OPTIONAL,
  layers = {},
  head = false,
  save_codes = false,
  fast_accumulation = true,
  name = "",
}
for key in pairs(policy.SHARED) do
  OPTIONS[key] = OPTIONAL
end

local function uniform(format, scaling) return { input = format, weight = format, grad = format, scaling = scaling } end
local function fp8(scaling) return { input = "e4m3", weight = "e4m3", grad = "e5m2", scaling = scaling } end

local BUILT_IN = {
  fp8 = fp8("current"),
  ["fp8-current"] = fp8("current"),
  ["fp8-delayed"] = fp8("delayed"),
  ["fp8-block"] = uniform("e4m3", "block"),
  hif8 = uniform("hif8", "none"),
  ["hif8-pow2"] = uniform("hif8", "power_of_two"),
  ["hif8-current"] = uniform("hif8", "current"),
  ["hif8-delayed"] = uniform("hif8", "delayed"),
  mxfp8 = uniform("mxfp8"),
  mxfp4 = uniform("mxfp4"),
}

---The names of the built-in recipes.
---@type string[]
recipe.names = arguments.sorted_keys(BUILT_IN)

-- ---- Options ----

local function built_in(name)
  return BUILT_IN[name]
    or raise("recipe: unknown recipe %s (known: %s)", arguments.describe(name), table.concat(recipe.names, ", "))
end

---`given` on top of its base, or else of `inherited`; each operand's keys are merged one by one.
local function merged(given, inherited)
  if type(given) == "string" then given = { base = given } end
  arguments.options("recipe", given, OPTIONS)
  local under = given.base and built_in(given.base) or inherited
  local result = arguments.merged(under, given)
  for _, role in ipairs(policy.ROLES) do
    local below, own = policy.spelled_out(role, under[role]), policy.spelled_out(role, given[role])
    result[role] = given[role] == nil and below or own and arguments.merged(below or {}, own)
  end
  return result
end

local function treatment(options)
  local policies = {}
  for _, role in ipairs(policy.ROLES) do
    policies[role] = policy.new(role, options[role], options)
  end
  local fast = options.fast_accumulation ~= false
  return { policies = policies, save_codes = options.save_codes, fast_accumulation = fast }
end

local function rules_of(options)
  local rules = {}
  for i, rule in ipairs(options.layers or {}) do
    if type(rule) ~= "table" or type(rule[1]) ~= "string" or rule[2] == nil then
      raise('recipe: entry %d of layers must be {pattern, options}, such as {"blocks%%.1%%.", false}', i)
    end
    if type(rule[2]) == "table" and (rule[2].layers or rule[2].head ~= nil) then
      raise("recipe: entry %d of layers cannot have layers or head of its own", i)
    end
    local own = rule[2] == true and options or rule[2] and merged(rule[2], options)
    rules[i] = { pattern = rule[1], treatment = own and treatment(own) }
  end
  return rules
end

-- ---- Sites ----

---One product of a model.
---@class taper.amp.Site
---@field name string the layer's path, and "#N" for its Nth product from the second on
---@field recipe taper.amp.Recipe
---@field covered boolean
---@field policies table<taper.amp.Role, taper.amp.Policy|false>
---@field save_codes? boolean
---@field fast_accumulation? boolean
local Site = {}
Site.__index = Site

---@param role taper.amp.Role
---@param device? string
---@return table<string, taper.Tensor>
function Site:state(role, device)
  local states, key = self.recipe.states, self.name .. "." .. role
  states[key] = states[key] or state.new(self.policies[role].fields, device)
  return device and state.follow(states[key], device) or states[key]
end

---Formats, rounding and scaling for the products of a model, with the state of its delayed scales.
---@class taper.amp.Recipe
---@field name string
---@field options taper.amp.RecipeOptions as given, over their base
---@field package default table
---@field package rules {pattern: string, treatment: table|false}[]
---@field package sites table<string, taper.amp.Site>
---@field package met table<string, table> by layer path: the order in which weights were met since the last restart
---@field package states table<string, table<string, taper.Tensor>>
local Recipe = {}
Recipe.__index = Recipe

function Recipe:__tostring() return "recipe " .. self.name end

local UNCOVERED = treatment({})

local function site_named(self, name, is_head)
  local chosen = (not is_head or self.options.head) and self.default
  for _, rule in ipairs(self.rules) do
    local ok, matches = pcall(string.find, name, rule.pattern)
    if not ok then raise("recipe: the pattern %q is broken: %s", rule.pattern, matches) end
    if matches then
      chosen = rule.treatment
      break
    end
  end
  local site = arguments.merged(chosen or UNCOVERED, { name = name, recipe = self, covered = chosen and true })
  return setmetatable(site, Site)
end

---A weight that comes again, as in a loop, is the same site.
local function find_site(self, weight)
  local name = ffi.string(core.C.tp_place_label(core.modes.place))
  local met, identity = self.met[name] or { count = 0 }, weight:storage_id() .. "+" .. weight:storage_offset()
  if not met[identity] then
    met[identity], met.count = met.count + 1, met.count + 1
  end
  self.met[name] = met
  if met[identity] > 1 then name = name .. "#" .. met[identity] end
  self.sites[name] = self.sites[name] or site_named(self, name, modes.get("product_role") == "head")
  return self.sites[name]
end

---Starts the count of each layer's products afresh. Entering autocast and running backward both do.
---@nodoc
function Recipe:restart() self.met = {} end

---The site of the product that is about to use `weight`.
---@nodoc
---@param weight taper.Tensor
---@return taper.amp.Site
function Recipe:site(weight)
  return autograd.remember(function() return find_site(self, weight) end)
end

---The product of the running layer; nil if the recipe leaves it alone and no monitor is watching.
---@nodoc
---@param x taper.Tensor
---@param weight taper.Tensor
---@param bias? taper.Tensor
---@return taper.Tensor?
function Recipe:linear(x, weight, bias)
  local site = self:site(weight)
  if site.covered or modes.get("monitor") then return linear.apply(site, x, weight, bias) end
end

-- ---- State ----

---The histories of delayed scaling, as a flat table of tensors that share their storage: "LAYER.OPERAND.FIELD".
---@return table<string, taper.Tensor>
function Recipe:state_dict()
  local dict = {}
  for key, tensors in pairs(self.states) do
    for field, x in pairs(tensors) do
      dict[key .. "." .. field] = x:detach()
    end
  end
  return dict
end

---Takes the state from such a table, also before the first step. After an error nothing has changed.
---@param dict table<string, taper.Tensor>
function Recipe:load_state_dict(dict)
  if type(dict) ~= "table" then raise("load_state_dict: expected a table, got %s", arguments.describe(dict)) end
  local loaded = {}
  for _, key in ipairs(arguments.sorted_keys(dict)) do
    local name, role, field = tostring(key):match("^(.*)%.(%a+)%.(%a+)$")
    local site = name and site_named(self, name, false)
    local fields = site and site.policies[role] and site.policies[role].fields
    if not (fields and fields[field]) then
      raise("load_state_dict: %s has no state %s", tostring(self), tostring(key))
    end
    state.check(fields, dict, name .. "." .. role .. ".")
    loaded[key] = { site, role, field }
  end
  for _, tensors in pairs(self.states) do
    for _, x in pairs(tensors) do
      x:zero_()
    end
  end
  for key, place in pairs(loaded) do
    place[1]:state(place[2])[place[3]]:copy_(dict[key])
  end
end

-- ---- Making ----

---A recipe for amp.autocast, from options or from the name of a built-in one: "fp8", "fp8-delayed", "fp8-block",
---"hif8", "hif8-pow2", "hif8-current", "hif8-delayed", "mxfp8" or "mxfp4". It holds the scales of one model.
---@param options taper.amp.RecipeOptions|string
---@return taper.amp.Recipe
function recipe.new(options)
  if type(options) ~= "string" and type(options) ~= "table" then
    raise("recipe: expected a name or a table of options, got %s", arguments.describe(options))
  end
  options = merged(options, {})
  return setmetatable(
    {
      name = options.name or options.base or "custom",
      options = options,
      default = treatment(options),
      rules = rules_of(options),
      sites = {},
      met = {},
      states = {},
    },
    Recipe
  )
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

return recipe
