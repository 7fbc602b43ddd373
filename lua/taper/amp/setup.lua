-- One word, such as "hif8", as all that a training loop needs: autocast's options, a recipe and a loss scaler.
local GradScaler = require "taper.amp.scaler"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local recipes = require "taper.amp.recipe"

local raise = core.raise

local setup = {}

---What tp.precision.setup gives.
---@class taper.Precision
---@field name string
---@field autocast? {dtype: taper.Dtype, recipe?: taper.amp.Recipe} for amp.autocast; nil for fp32
---@field recipe? taper.amp.Recipe
---@field scaler? taper.amp.GradScaler
local Precision = {}
Precision.__index = Precision

local PARTS = { "recipe", "scaler" }

---The state of the recipe and the scaler, as a flat table of tensors: "recipe.NAME" and "scaler.NAME".
---@return table<string, taper.Tensor>
function Precision:state_dict()
  local dict = {}
  for _, part in ipairs(PARTS) do
    for name, x in pairs(self[part] and self[part]:state_dict() or {}) do
      dict[part .. "." .. name] = x
    end
  end
  return dict
end

---Takes the state from such a table, also before the first step.
---@param dict table<string, taper.Tensor>
function Precision:load_state_dict(dict)
  local dicts = { recipe = {}, scaler = {} }
  for key, x in pairs(dict) do
    local part, name = tostring(key):match("^(%a+)%.(.+)$")
    if not (dicts[part] and self[part]) then
      raise("load_state_dict: precision %s has no state %s", self.name, tostring(key))
    end
    dicts[part][name] = x
  end
  for _, part in ipairs(PARTS) do
    if self[part] then self[part]:load_state_dict(dicts[part]) end
  end
end

local PLAIN = {
  fp32 = function() return {} end,
  bf16 = function() return { autocast = { dtype = "bfloat16" } } end,
  fp16 = function() return { autocast = { dtype = "float16" }, scaler = GradScaler() } end,
}

---A gradient with a scale of its own needs no loss scale, but a step must still be skipped after a NaN.
local function with_recipe(recipe, scaler)
  local unscaled = false
  for _, product in pairs(recipe.default.products) do
    unscaled = unscaled or product.grad and product.grad.cast and product.grad.scaling == "none"
  end
  scaler = scaler or GradScaler(not unscaled and { max_scale = 2 ^ 16 } or nil)
  return { autocast = { dtype = "bfloat16", recipe = recipe }, recipe = recipe, scaler = scaler }
end

---The words that tp.precision.setup knows.
---@type string[]
setup.names = { "fp32", "bf16", "fp16", "hif8-adaptive", unpack(recipes.names) }
table.sort(setup.names)

local function from_file(path)
  local chunk, why = loadfile(path)
  if not chunk then raise("precision: %s", why) end
  local recipe = chunk()
  if type(recipe) ~= "table" then
    raise("precision: %s must return a recipe, not %s", path, arguments.describe(recipe))
  end
  recipe = recipes.is_recipe(recipe) and recipe or recipes.new(recipe)
  recipe.name = recipe.options.name or path:match("([^/]*)%.lua$")
  return recipe
end

local function parts_for(name)
  if PLAIN[name] then return PLAIN[name]() end
  if name == "hif8-adaptive" then
    return with_recipe(recipes.new("hif8"), GradScaler({ growth_interval = "adaptive" }))
  end
  for _, known in ipairs(recipes.names) do
    if name == known then return with_recipe(recipes.new(name)) end
  end
  raise(
    "unknown precision %s (known: %s, or a .lua file that returns a recipe)",
    arguments.describe(name),
    table.concat(setup.names, ", ")
  )
end

---A fresh set of autocast options, recipe and loss scaler, for one of tp.precision.names, a recipe, or the path of a
---.lua file that returns one.
---@param precision string|taper.amp.Recipe
---@return taper.Precision
function setup.setup(precision)
  if getmetatable(precision) == Precision then
    return precision --[[@as taper.Precision]]
  end
  if type(precision) == "string" and precision:find("%.lua$") then precision = from_file(precision) end
  local is_recipe = recipes.is_recipe(precision)
  local parts = is_recipe and with_recipe(precision) or parts_for(precision)
  parts.name = is_recipe and precision.name or precision
  return setmetatable(parts, Precision)
end

arguments.strict(Precision)
return setup
