-- The Lua state that a trace depends on, such as a module's `training` field. A replay is valid only while each field
-- that was read through here has the value that it had, and it leaves each field as the trace did.
local core = require "taper.internal.core"

local guards = {}

---One field of one table.
---@class taper.Guard
---@field object table
---@field key any
---@field entry any its value when the trace began
---@field exit any and when it ended
---@field written? boolean through guards.set
---@field implied? boolean only guards.watch asked for it, so the trace may never have read it

---All that one trace depends on.
---@class taper.Guards
---@field [integer] taper.Guard
---@field changed taper.Guard[] those whose exit is not their entry
---@field sizes {object: table, size: integer}[] tables that must not gain a key
---@field updates function[] see guards.before_replay

---The guards of the trace that is open, and what it has noted: guards by object and key, and sets of objects.
---@type taper.Guards?
local open
local fields, keys_of, watched, updated = {}, {}, {}, {}

local function guard_of(object, key, entry)
  fields[object] = fields[object] or {}
  local guard = fields[object][key]
  if not guard then
    guard = { object = object, key = key, entry = entry, implied = true }
    fields[object][key] = guard
    table.insert(open --[[@as table]], guard)
  end
  return guard
end

---`rawget(object, key)`, which the open trace then depends on.
---@param object table
---@param key any
---@return any
function guards.get(object, key)
  local value = rawget(object, key)
  if open then guard_of(object, key, value).implied = nil end
  return value
end

---`rawset(object, key, value)`, which replays repeat.
---@param object table
---@param key any
---@param value any
function guards.set(object, key, value)
  guards.get(object, key)
  if open then fields[object][key].written = true end
  rawset(object, key, value)
end

---Makes the open trace depend on which keys a table has.
---@param object table
function guards.keys(object)
  if not open or keys_of[object] then return end
  keys_of[object] = {}
  for key in next, object do
    keys_of[object][key] = true
  end
  table.insert(open.sizes, { object = object })
end

---Makes the open trace depend on every field of a table or an object, on what they hold, and on its class.
---@param object table
function guards.contents(object)
  if not open or watched[object] then return end
  watched[object] = true
  guards.keys(object)
  for key, value in next, object do
    guard_of(object, key, value)
    guards.watch(value)
  end
  local meta = getmetatable(object)
  local class = type(meta) == "table" and rawget(meta, "__index")
  if type(class) == "table" then guards.contents(class) end
end

local function is_own_class(meta)
  for _, value in next, type(meta) == "table" and meta or {} do
    if type(value) == "function" and core.is_own(value) then return true end
  end
  return false
end

---guards.contents for a value of the user's. Taper's own objects guard themselves as they are used, or in the
---metamethod `__watch`.
---@generic T
---@param value T
---@return T value
function guards.watch(value)
  if not open or type(value) ~= "table" or watched[value] then return value end
  local meta = getmetatable(value)
  if not is_own_class(meta) then
    guards.contents(value)
  elseif rawget(meta, "__watch") then
    watched[value] = true
    meta.__watch(value)
  end
  return value
end

---Calls `update(object)` before each replay of the open trace, to bring the device in line with Lua state. It may
---return why the trace no longer serves.
---@param object table
---@param update fun(object: table): string?
function guards.before_replay(object, update)
  if not open or updated[object] then return end
  updated[object] = true
  table.insert(open.updates, function() return update(object) end)
end

---Opens a trace.
function guards.begin() open = { changed = {}, sizes = {}, updates = {} } end

local function same(a, b) return rawequal(a, b) or type(a) == "number" and a ~= a and type(b) == "number" and b ~= b end

local function size_of(object)
  local size = 0
  for _ in next, object do
    size = size + 1
  end
  return size
end

-- A table or a tensor that the trace put under a new key is state made on first use, and counts as if it had been
-- there. Any other new value, such as a count or a flag, may send the next call another way.
local function guard_new_keys(object)
  for key, value in next, object do
    if not keys_of[object][key] then
      local is_state = type(value) == "table" or type(value) == "cdata"
      guard_of(object, key, is_state and value or nil)
      if watched[object] then guards.watch(value) end
    end
  end
end

local function is_expired(value)
  return type(value) == "cdata" and select(2, pcall(function() return value.traced_ end)) == true
end

---Closes the trace, and takes back what guards.set wrote, since nothing has run yet and perhaps nothing will.
---@return taper.Guards
function guards.finish()
  local noted = assert(open)
  for _, sized in ipairs(noted.sizes) do
    guard_new_keys(sized.object)
  end
  open, fields, keys_of, watched, updated = nil, {}, {}, {}, {}
  local list = { changed = {}, sizes = noted.sizes, updates = noted.updates }
  for _, guard in ipairs(noted) do
    guard.exit = rawget(guard.object, guard.key)
    if guard.written then rawset(guard.object, guard.key, guard.entry) end
    -- A tensor from a finished trace cannot be used, so a field that holds one is only ever written.
    if not (guard.implied and is_expired(guard.entry)) then
      list[#list + 1] = guard
      if not same(guard.entry, guard.exit) then table.insert(list.changed, guard) end
    end
  end
  for _, sized in ipairs(list.sizes) do
    sized.size = size_of(sized.object)
  end
  return list
end

---Why the trace cannot be replayed now, or nil if it can.
---@param list taper.Guards
---@return string? difference
function guards.mismatch(list)
  for i = 1, #list do
    local guard = list[i]
    if not same(rawget(guard.object, guard.key), guard.entry) then
      return ("%q changed"):format(tostring(guard.key))
    end
  end
  for _, sized in ipairs(list.sizes) do
    if size_of(sized.object) ~= sized.size then return "a table that it reads gained or lost a key" end
  end
  for _, update in ipairs(list.updates) do
    local why = update()
    if why then return why end
  end
end

---Leaves each field as the trace did, after a replay.
---@param list taper.Guards
function guards.apply(list)
  for _, guard in ipairs(list.changed) do
    rawset(guard.object, guard.key, guard.exit)
  end
end

return guards
