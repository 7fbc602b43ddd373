-- Nested plain tables with tensors in them, as arguments and results come.
local arguments = require "taper.internal.arguments"
local handle = require "taper.tensor.handle"

local is_tensor = handle.is_tensor

local tree = {}

---@param ... any
---@return table packed with its length in `n`
function tree.pack(...) return { n = select("#", ...), ... } end

---@param packed table
---@return any ...
function tree.unpack(packed) return unpack(packed, 1, packed.n) end

local function map(value, fn, copies)
  if is_tensor(value) then return fn(value) end
  if type(value) ~= "table" or getmetatable(value) then return value end
  if not copies[value] then
    local copy = {}
    copies[value] = copy
    for _, key in ipairs(arguments.sorted_keys(value)) do
      copy[key] = map(value[key], fn, copies)
    end
  end
  return copies[value]
end

---A copy with each tensor replaced by `fn(tensor)`, called in a fixed order. Objects with metatables are not entered.
---@generic T
---@param value T
---@param fn fun(x: taper.Tensor): any
---@return T
function tree.map(value, fn) return map(value, fn, {}) end

---The tensors in tree.map's order.
---@param value any
---@return taper.Tensor[]
function tree.tensors(value)
  local list = {}
  tree.map(value, function(x) list[#list + 1] = x end)
  return list
end

local function list_tables(value, list, seen)
  if type(value) ~= "table" or getmetatable(value) or seen[value] then return list end
  list[#list + 1], seen[value] = value, true
  for _, key in ipairs(arguments.sorted_keys(value)) do
    list_tables(value[key], list, seen)
  end
  return list
end

---The plain tables in tree.map's order, starting with `value` itself.
---@param value any
---@return table[]
function tree.tables(value) return list_tables(value, {}, {}) end

---The structure alone, which holds no memory. tree.fill puts tensors back.
---@generic T
---@param value T
---@return T
function tree.structure(value)
  return tree.map(value, function() return handle.placeholder end)
end

---A copy with its tensors replaced, in that order, by those of `list`.
---@generic T
---@param value T
---@param list any[]
---@return T
function tree.fill(value, list)
  local used = 0
  return tree.map(value, function()
    used = used + 1
    return list[used]
  end)
end

return tree
