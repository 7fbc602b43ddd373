-- Checks on the fields of a tokenizer.json. Each raises the bare cause, for the caller to name the file.
local ffi = require "ffi"
local core = require "taper.internal.core"
local file = require "taper.io.file"
local json = require "taper.io.json"

local fields = {}

---@param format string with %s alone
---@param ... any
function fields.refuse(format, ...)
  local shown = {}
  for i = 1, select("#", ...) do
    shown[i] = file.printable((select(i, ...)))
  end
  error(format:format(unpack(shown)), 0)
end

---Raises the core's error for a status other than 0.
---@param status integer
function fields.check(status)
  if status ~= 0 then error(ffi.string(core.C.tp_last_error()), 0) end
end

---@param what string
---@param value any
---@return table
function fields.object(what, value)
  if type(value) ~= "table" or json.is_array(value) then fields.refuse("%s is not an object", what) end
  return value
end

---An absent list is empty.
---@param what string
---@param value any
---@return any[]
function fields.list(what, value)
  if value ~= nil and not json.is_array(value) then fields.refuse("%s is not a list", what) end
  return value or {}
end

---A string that C can hold.
---@param what string
---@param value any
---@return string
function fields.text(what, value)
  if type(value) ~= "string" then fields.refuse("%s is not a string", what) end
  if value:find("%z") then fields.refuse("%s has a zero byte, which is not supported", what) end
  return value
end

return fields
