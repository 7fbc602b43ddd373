-- Companions: the parameters that a recipe's functions learn. No module holds them and they appear in the first forward
-- pass, so whatever trains, clips, averages or zeroes a layer's weight finds them here, by that weight's storage.
local core = require "taper.internal.core"
local guards = require "taper.internal.guards"

local companions = {}

---@class taper.amp.Companion
---@field name string "LAYER.OPERAND.NAME"
---@field tensor taper.Tensor
---@field serial integer the order in which they were made
---@field storage? integer its weight's

-- A set is replaced and never changed, so that one guard covers it. It is weak: the recipe owns its companions.
local WEAK = { __mode = "k" }
local sets, status, made = {}, {}, 0
local unchecked = setmetatable({}, WEAK)

local function replace_set(storage, companion, member)
  local set = setmetatable({}, WEAK)
  for other in pairs(sets[storage] or {}) do
    set[other] = true
  end
  set[companion] = member or nil
  sets[storage] = next(set) and set
end

---@param name string
---@param tensor taper.Tensor
---@return taper.amp.Companion
function companions.new(name, tensor)
  made = made + 1
  local companion = { name = name, tensor = tensor, serial = made }
  unchecked[companion] = true
  return companion
end

---Makes a companion belong with the weight that has this storage.
---@param companion taper.amp.Companion
---@param storage integer
function companions.attach(companion, storage)
  if companion.storage == storage then return end
  if companion.storage then replace_set(companion.storage, companion, false) end
  replace_set(storage, companion, true)
  companion.storage, status.in_use = storage, true
end

local function in_order(a, b) return a.name < b.name or a.name == b.name and a.serial < b.serial end

---The companions of a weight, in the order of their names.
---@param weight taper.Tensor
---@return taper.amp.Companion[]
function companions.of(weight)
  local list = {}
  for companion in pairs(guards.get(status, "in_use") and guards.get(sets, weight:storage_id()) or {}) do
    list[#list + 1] = companion
  end
  table.sort(list, in_order)
  return list
end

---The parameters, and after them their companions.
---@param parameters taper.Tensor[]
---@param without? table<taper.Tensor, boolean> companions to leave out
---@return taper.Tensor[]
function companions.with(parameters, without)
  if not guards.get(status, "in_use") then return parameters end
  local list, seen = {}, {}
  for i, p in ipairs(parameters) do
    list[i], seen[p] = p, true
  end
  for _, p in ipairs(parameters) do
    for _, companion in ipairs(companions.of(p)) do
      local x = companion.tensor
      if not (seen[x] or without and guards.get(without, x)) then list[#list + 1] = x end
      seen[x] = true
    end
  end
  return list
end

---Warns of companions with a gradient that nothing leads to, because their layer computes its weight.
---@param ... table<taper.Tensor, any> sets of all the tensors that may be trained
function companions.warn_of_strays(...)
  if not next(unchecked) then return end
  local known = {}
  for _, set in ipairs({ ... }) do
    for x in pairs(set) do
      known[x:storage_id()] = true
    end
  end
  for companion in pairs(unchecked) do
    local x = companion.tensor
    if x.grad then unchecked[companion] = nil end
    if x.grad and not (known[companion.storage] or known[x:storage_id()]) then
      local text = "%s is not trained, as its weight is no parameter; give recipe:parameters() to an optimiser"
      core.warn(text, companion.name)
    end
  end
end

return companions
