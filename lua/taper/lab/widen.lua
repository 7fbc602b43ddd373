-- A recipe with some products kept in bfloat16, and the file that `taper sensitivity` writes for one.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local flags = require "taper.lab.flags"
local fs = require "taper.io.fs"
local policy = require "taper.amp.policy"
local recipes = require "taper.amp.recipe"
local setup = require "taper.amp.setup"

local merged = arguments.merged

local widen = {}

local MARK = "-- Written by taper sensitivity"

local function without_products(value, off)
  if value == false then return false end
  value = value == true and {} or type(value) == "string" and { base = value } or value
  return merged(value, { products = merged(value.products or {}, off) })
end

---Rules for one layer. The first rule that matches wins, so they repeat those of the base that could apply to it.
local function add_rules(rules, layer, products, base_rules)
  local off, path, part = {}, layer:match("^(.*):([^:]*)$")
  for i = 1, arguments.list("widen", "each layer's products", products) do
    arguments.choice("widen", "product", products[i], policy.OPERANDS)
    off[products[i]] = false
  end
  path = path or layer
  local pattern = "^" .. path:gsub("%p", "%%%0") .. "$"
  for _, rule in ipairs(base_rules) do
    if path:find(rule[1]) and (not rule.part or rule.part == part) then
      rules[#rules + 1] = merged(rule, { pattern, without_products(rule[2], off), part = part })
    end
  end
  rules[#rules + 1] = { pattern, { products = off }, part = part }
end

---@param base string|table a precision's word, a recipe, or its options
---@param kept table<string, taper.amp.Product[]> by layer
---@return taper.amp.RecipeOptions
function widen.options(base, kept)
  local recipe = type(base) == "table" and not recipes.is_recipe(base) and recipes.new(base) or setup.setup(base).recipe
  if not recipe then core.raise("widen: %s has no recipe", arguments.describe(base)) end
  local options, rules = merged(recipe.options), {}
  for _, layer in ipairs(arguments.sorted_keys(arguments.typed("widen", "the layers", kept, "table"))) do
    add_rules(rules, arguments.typed("widen", "each layer's path", layer, "string"), kept[layer], options.layers or {})
  end
  for _, rule in ipairs(options.layers or {}) do
    rules[#rules + 1] = rule
  end
  options.layers, options.name = rules, nil
  return options
end

---The text of a recipe's file. A base that is a file is copied in, so that the result stands alone.
---@param base string a precision's word or a file's path
---@param kept table<string, taper.amp.Product[]>
---@param share number of the rounded arithmetic that those products are
---@return string
function widen.source(base, kept, share)
  local lines = { MARK .. ", which may write it again. If you edit it, delete this line." }
  lines[2] = ("-- The products below, %.1f%% of the rounded arithmetic, stay in bfloat16."):format(100 * share)
  local made = ("%q"):format(base)
  if flags.is_file(base) then
    local code = fs.read(base):gsub("^\239\187\191", ""):gsub("^#[^\n]*", ""):gsub("%s+$", "")
    lines[3], made = "local function base(...)\n" .. code .. "\nend\n", "base()"
  end
  lines[#lines + 1] = ("return require(%q).lab.widen(%s, {"):format("taper", made)
  for _, layer in ipairs(arguments.sorted_keys(kept)) do
    lines[#lines + 1] = ('  [%q] = { "%s" },'):format(layer, table.concat(kept[layer], '", "'))
  end
  return table.concat(lines, "\n") .. "\n})\n"
end

---Whether widen.source wrote a file.
---@param path string
---@return boolean
function widen.is_source(path) return fs.read(path, #MARK) == MARK end

return widen
