-- Checks on what users pass: option tables, whole numbers, shapes, dtypes and devices.
local ffi = require "ffi"
local core = require "taper.internal.core"

local C, raise = core.C, core.raise

local arguments = {}

---The keys of a table, sorted, since `pairs` differs from process to process.
---@param map table
---@return any[]
function arguments.sorted_keys(map)
  local keys = {}
  for key in pairs(map) do
    keys[#keys + 1] = key
  end
  table.sort(keys, function(a, b)
    if type(a) ~= type(b) then return type(a) < type(b) end
    if type(a) == "number" then return a < b end
    return tostring(a) < tostring(b)
  end)
  return keys
end

---A value as an error message shows it.
---@param value any
---@return string
function arguments.describe(value)
  if type(value) == "string" then return ("%q"):format(value) end
  if type(value) == "number" or type(value) == "boolean" or type(value) == "nil" then return tostring(value) end
  return type(value) == "cdata" and "a tensor" or "a " .. type(value)
end

---As a default in arguments.options: the option may be left out, and may have any type.
arguments.OPTIONAL = {}

---Fills in defaults, and refuses an unknown key or a value whose type is not its default's.
---@param op string
---@param given? table
---@param defaults table<string, any>
---@return table<string, any>
function arguments.options(op, given, defaults)
  if given ~= nil and type(given) ~= "table" then
    raise("%s: options must be a table, not %s", op, arguments.describe(given))
  end
  local options = {}
  for key, value in pairs(given or options) do
    local default = defaults[key]
    if default == nil then
      local known = table.concat(arguments.sorted_keys(defaults), ", ")
      raise("%s: unknown option %s (known: %s)", op, arguments.describe(key), known)
    elseif default ~= arguments.OPTIONAL and type(value) ~= type(default) then
      raise("%s: option %s must be a %s, not %s", op, key, type(default), arguments.describe(value))
    end
    options[key] = value
  end
  for key, default in pairs(defaults) do
    if type(options[key]) == "nil" and default ~= arguments.OPTIONAL then options[key] = default end
  end
  return options
end

---The FFI would truncate a fraction silently.
---@param op string
---@param what string
---@param value any
---@return integer
function arguments.integer(op, what, value)
  if type(value) ~= "number" or value % 1 ~= 0 or math.abs(value) > 2 ^ 53 then
    raise("%s: %s must be a whole number, not %s", op, what, arguments.describe(value))
  end
  return value
end

---A position that counts from 1, or back from -1, among `size`.
---@param op string
---@param what string "dimension" or "index"
---@param value any
---@param size integer
---@return integer position from 1
function arguments.position(op, what, value, size)
  arguments.integer(op, "the " .. what, value)
  if value == 0 or math.abs(value) > size then
    raise("%s: %s %d is out of range for %d (positions count from 1, or back from -1)", op, what, value, size)
  end
  return value < 0 and value + size + 1 or value
end

local Sizes = ffi.typeof("int64_t[?]")

---A list of whole numbers as a count and a C array.
---@param op string
---@param shape any
---@return integer, ffi.cdata*
function arguments.sizes(op, shape)
  if type(shape) ~= "table" then
    raise("%s: a shape is a list such as {2, 3}, not %s", op, arguments.describe(shape))
  end
  local sizes = Sizes(#shape)
  for i = 1, #shape do
    sizes[i - 1] = arguments.integer(op, "each size", shape[i])
  end
  return #shape, sizes
end

---@alias taper.Dtype "float64"|"float32"|"float16"|"bfloat16"|"int64"|"int32"|"uint8"|"bool"|"e4m3"|"e5m2"|string

---The name of each dtype by its C code.
---@type table<integer, string>
arguments.dtype_names = {}
local dtype_codes = { fp32 = C.TP_FLOAT32, fp16 = C.TP_FLOAT16, bf16 = C.TP_BFLOAT16 }
for code = 0, C.TP_DTYPE_COUNT - 1 do
  arguments.dtype_names[code] = ffi.string(C.tp_dtype_name(code))
  if code ~= C.TP_HIF8 then dtype_codes[arguments.dtype_names[code]] = code end
end

---@param name any
---@return boolean
function arguments.is_dtype(name) return dtype_codes[name] ~= nil end

---@param op string
---@param name any
---@return integer code
function arguments.dtype(op, name)
  local code = dtype_codes[name]
  if not code then
    local known = table.concat(arguments.sorted_keys(dtype_codes), ", ")
    raise("%s: unknown dtype %s (known: %s)", op, arguments.describe(name), known)
  end
  return code
end

local device_codes = {}

---Opens the device if need be.
---@param op string
---@param name any
---@return integer code
function arguments.device(op, name)
  if type(name) ~= "string" then
    raise('%s: a device is "cpu", "cuda" or "cuda:N", not %s', op, arguments.describe(name))
  end
  if not device_codes[name] then
    local code = ffi.new("tp_device[1]")
    core.attempt(C.tp_device_open, name, code)
    device_codes[name] = code[0]
  end
  return device_codes[name]
end

return arguments
