-- The entries of a recipe's `layers`: which products each one picks.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"

local raise = core.raise

local selectors = {}

---@class taper.amp.LayerRule
---@field [1] string a Lua pattern over the layer's path
---@field [2] taper.amp.RecipeOptions|string|boolean what those layers get; false leaves them out
---@field first? number only in so many of the first entries of the list that holds the layer; below 1, that share
---@field last? number the same from the end
---@field part? string only that part of a fused weight, such as "value" or "gate"

---@class taper.amp.Selector
---@field pattern string
---@field first? number
---@field last? number
---@field part? string
---@field matched? boolean
---@field treatment taper.amp.Treatment|false

local NUMBER = arguments.optional("number")
local ENTRY = { "", arguments.OPTIONAL, first = NUMBER, last = NUMBER, part = arguments.optional("string") }

---@param index integer
---@param entry any
---@return taper.amp.Selector
function selectors.new(index, entry)
  local op = ("recipe: entry %d of layers"):format(index)
  if type(entry) ~= "table" or type(entry[1]) ~= "string" or entry[2] == nil then
    raise('%s must be {pattern, options}, such as {"blocks%%.1%%.", false}', op)
  end
  arguments.options(op, entry, ENTRY)
  for _, key in ipairs({ "first", "last" }) do
    if entry[key] and arguments.positive_number(op, key, entry[key]) > 1 then arguments.integer(op, key, entry[key]) end
  end
  return { pattern = entry[1], first = entry.first, last = entry.last, part = entry.part, treatment = false }
end

local function matches_path(rule, name)
  local ok, found = pcall(string.find, name, rule.pattern)
  if not ok then raise("recipe: the pattern %q is broken: %s", rule.pattern, found) end
  return found ~= nil
end

---A name such as "blocks.3" as its list and its position there.
local function split_position(name)
  local list, position = ("." .. name .. "."):match("^(.-)%.(%d+)%.")
  return list, tonumber(position)
end

---The layer's position in the outermost list that holds it, and the length of that list.
local function list_position(link)
  if not (link and link.parent) then return nil end
  local outer, outer_length = list_position(link.parent)
  local list, position = split_position(link.name)
  if outer or not position then return outer, outer_length end
  local length = 0
  for sibling in pairs(link.parent.children) do
    local its_list, its_position = split_position(sibling.parent == link.parent and sibling.name or "")
    if its_list == list then length = math.max(length, its_position) end
  end
  return position, length
end

local function matches_position(rule, layer)
  if not (rule.first or rule.last) then return true end
  local position, length = list_position(layer)
  local function count(given) return not given and 0 or given < 1 and math.floor(given * length + 0.5) or given end
  return position ~= nil and (position <= count(rule.first) or position > length - count(rule.last))
end

---The first rule that picks this product. It also notes every rule that fits.
---@param rules taper.amp.Selector[]
---@param name string
---@param part? string
---@param layer? taper.nn.Link
---@return taper.amp.Selector?
function selectors.first_match(rules, name, part, layer)
  local found
  for _, rule in ipairs(rules) do
    if (not rule.part or rule.part == part) and matches_path(rule, name) then
      local placed = matches_position(rule, layer)
      rule.matched = rule.matched or placed or math.max(rule.first or 0, rule.last or 0) < 1 -- a share may be none
      found = found or placed and rule or nil
    end
  end
  return found
end

---Whether a rule asks for a part of this weight, which must then be multiplied part by part.
---@param rules taper.amp.Selector[]
---@param name string
---@param layer? taper.nn.Link
---@param weight taper.Tensor
---@return boolean
function selectors.names_a_part(rules, name, layer, weight)
  for _, rule in ipairs(rules) do
    local rows, named = 0, false
    for _, part in ipairs(rule.part and layer and layer.parts or {}) do
      rows, named = rows + part[2], named or part[1] == rule.part
    end
    if named and rows == weight:size(1) and matches_path(rule, name) then return true end
  end
  return false
end

---The treatments that a site of this name may have, whatever its place in a list.
---@param rules taper.amp.Selector[]
---@param name string with its part, if it has one
---@param default taper.amp.Treatment
---@return taper.amp.Treatment[]
function selectors.candidates(rules, name, default)
  local found, path, part = {}, name:match("^(.*):([^:]*)$")
  for _, rule in ipairs(rules) do
    if (not rule.part or rule.part == part) and matches_path(rule, path or name) then
      found[#found + 1] = rule.treatment or nil
      if not (rule.first or rule.last) then return found end
    end
  end
  found[#found + 1] = default
  return found
end

local MOST_LISTED = 24

---@param rules taper.amp.Selector[]
---@param names string[] of the products that there are
function selectors.warn_of_unmatched(rules, names)
  local listed = table.concat(names, ", ", 1, math.min(#names, MOST_LISTED))
  if #names > MOST_LISTED then listed = ("%s and %d more"):format(listed, #names - MOST_LISTED) end
  for _, rule in ipairs(rules) do
    local part = rule.part and (" with a part %q"):format(rule.part) or ""
    local place = (rule.first or rule.last) and " at that end of a list" or ""
    if not rule.matched then
      core.warn('recipe: the pattern "%s" matches no layer%s%s. The paths are: %s', rule.pattern, part, place, listed)
    end
  end
end

return selectors
