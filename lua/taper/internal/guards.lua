-- Lua state that a trace depends on, such as a module's `training` field. A replay is valid only while each field that
-- was read through here has the value it had, and it leaves each field as the trace did.
local guards = {}

---@class taper.Guard
---@field object table
---@field key any
---@field entry any
---@field exit any
---@field written? boolean through guards.set

---@type taper.Guard[]?
local open
local seen = {}

---`rawget(object, key)`, noted by the trace if there is one.
---@param object table
---@param key any
---@return any
function guards.get(object, key)
  local value = rawget(object, key)
  if open then
    seen[object] = seen[object] or {}
    if not seen[object][key] then
      open[#open + 1] = { object = object, key = key, entry = value }
      seen[object][key] = open[#open]
    end
  end
  return value
end

---`rawset(object, key, value)`, repeated by replays.
---@param object table
---@param key any
---@param value any
function guards.set(object, key, value)
  guards.get(object, key)
  if open then seen[object][key].written = true end
  rawset(object, key, value)
end

---Starts noting.
function guards.begin()
  open, seen = {}, {}
end

---Stops noting, and takes back what guards.set wrote, since nothing has run yet and perhaps nothing will.
---@return taper.Guard[]
function guards.finish()
  local list = open or {}
  open, seen = nil, {}
  for _, guard in ipairs(list) do
    guard.exit = rawget(guard.object, guard.key)
    if guard.written then rawset(guard.object, guard.key, guard.entry) end
  end
  return list
end

---@param list taper.Guard[]
---@return string? difference
function guards.mismatch(list)
  for i = 1, #list do
    local guard = list[i]
    if not rawequal(rawget(guard.object, guard.key), guard.entry) then
      return ("%q changed"):format(tostring(guard.key))
    end
  end
end

---@param list taper.Guard[]
function guards.apply(list)
  for i = 1, #list do
    local guard = list[i]
    if not rawequal(guard.entry, guard.exit) then rawset(guard.object, guard.key, guard.exit) end
  end
end

return guards
