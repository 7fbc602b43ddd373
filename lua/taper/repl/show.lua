-- Values as the REPL prints them.
local arguments = require "taper.internal.arguments"

local WIDTH, DEEPEST, MOST_ITEMS = 100, 4, 200

local function quoted(text) return (("%q"):format(text):gsub("\\\n", "\\n")) end

---The fewest digits that give the number back.
local function number_text(number)
  for digits = 15, 17 do
    local text = ("%." .. digits .. "g"):format(number)
    if tonumber(text) == number then return text end
  end
  return tostring(number)
end

---The keys of the list part, then the others sorted; and the length of that part.
local function ordered_keys(map)
  local keys = {}
  while type(rawget(map, #keys + 1)) ~= "nil" do
    keys[#keys + 1] = #keys + 1
  end
  local length = #keys
  for _, key in ipairs(arguments.sorted_keys(map)) do
    if not (type(key) == "number" and key <= length and keys[key]) then keys[#keys + 1] = key end
  end
  return keys, length
end

local function show(value, depth, open)
  if type(value) == "string" then return depth == 0 and value or quoted(value) end
  if type(value) == "number" then return number_text(value) end
  local meta = type(value) == "table" and debug.getmetatable(value)
  if type(value) ~= "table" or meta and rawget(meta, "__tostring") then return tostring(value) end
  if open[value] then return "<cycle>" end
  if depth == DEEPEST then return next(value) == nil and "{}" or "{...}" end

  open[value] = true
  local keys, length = ordered_keys(value)
  local items = {}
  for i, key in ipairs(keys) do
    if i > MOST_ITEMS then
      items[i] = ("... %d more"):format(#keys - MOST_ITEMS)
      break
    end
    items[i] = show(rawget(value, key), depth + 1, open)
    if i > length then
      local bare = type(key) == "string" and key:match("^[%a_][%w_]*$")
      items[i] = (bare or "[" .. show(key, DEEPEST, open) .. "]") .. " = " .. items[i]
    end
  end
  open[value] = nil

  local flat = table.concat(items, ", ")
  local plain_list = length == #keys and not flat:find("[{\n]")
  if plain_list or #flat + 2 * depth <= WIDTH and not flat:find("\n") then return "{" .. flat .. "}" end
  return "{\n  " .. table.concat(items, ",\n"):gsub("\n", "\n  ") .. "\n}"
end

---@param value any
---@return string
return function(value) return show(value, 0, {}) end
