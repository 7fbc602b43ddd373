-- The checks on what users pass. Every argument, element and option is used or refused: `strict` refuses surplus
-- arguments, `list` holes and stray keys, and `options` unknown keys and wrong types. A check of one value takes the
-- name of the function and of the argument, for its message, and returns the value or what it stands for.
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

-- ---- Surplus arguments ----

local extra_results = setmetatable({}, { __mode = "k" })

---Marks a result after the first, such as the indices of `max`. Lua passes it on in `tp.exp(x:max(1))`, so it does not
---count as a surplus argument.
---@generic T
---@param result T
---@return T
function arguments.extra_result(result)
  extra_results[result] = true
  return result
end

---No name or setting has a space, so such a string is the message that `f(assert(x, "no x"))` passes on.
local function passed_on(value) return extra_results[value] or type(value) == "string" and value:find("%S %S") end

---Refuses any of `...`, which came after the last parameter of `op`.
---@param op string
---@param takes string what it takes, such as "2 operands"
---@param ... any
function arguments.no_more(op, takes, ...)
  for i = 1, select("#", ...) do
    local value = select(i, ...)
    if type(value) ~= "nil" and not passed_on(value) then
      local listed = type(value) == "number" and (takes:find("shape") or takes:find("dim%f[,)]"))
      local hint = listed and "; several sizes or dimensions go in a list such as {2, 3}" or ""
      raise("%s: takes %s, but got %s as well%s", op, takes, arguments.describe(value), hint)
    end
  end
end

-- Each wrapper is compiled on its own and has no varargs, so that LuaJIT inlines it into the caller's trace.
local WRAPPER = [[
local fn, no_more, op, takes, type = ...
return function(%s x, y, z)
  if type(x) ~= "nil" or type(y) ~= "nil" or type(z) ~= "nil" then no_more(op, takes, x, y, z) end
  return fn(%s)
end]]
local THIS_FILE = debug.getinfo(1, "S").source
local wrappers, wrapped = {}, {}

local function wrap(op, fn)
  local info, names, passed = debug.getinfo(fn, "u"), {}, {}
  if info.isvararg or wrapped[fn] then return fn end
  for i = 1, info.nparams do
    local name = debug.getlocal(fn, i)
    passed[i], names[#names + 1] = "a" .. i, name ~= "self" and name or nil
  end
  local list = table.concat(passed, ", ")
  local make = assert(load(WRAPPER:format(list ~= "" and list .. "," or "", list), THIS_FILE))
  local takes = #names > 0 and "(" .. table.concat(names, ", ") .. ")" or "no arguments"
  local wrapper = make(fn, arguments.no_more, op, takes, type)
  wrappers[fn], wrapped[wrapper] = wrapper, fn
  return wrapper
end

---Makes each public function of a module or class refuse arguments after its last parameter. One that takes `...`,
---or whose name starts with `_`, stays as it is. Call it once the table is complete.
---@generic T
---@param owner T
---@param prefix? string goes before each name in messages
---@return T owner
function arguments.strict(owner, prefix)
  for _, name in ipairs(arguments.sorted_keys(owner)) do
    local fn = rawget(owner, name)
    if type(fn) == "function" and type(name) == "string" and name:find("^%a") then
      rawset(owner, name, wrappers[fn] or wrap((prefix or "") .. name, fn))
    end
  end
  return owner
end

---The function as it was written, before arguments.strict.
---@param fn function
---@return function
function arguments.original(fn) return wrapped[fn] or fn end

-- ---- Lists ----

---The length of a list. Refuses a hole or a named key, which `ipairs` and `#` would pass over in silence.
---@param op string
---@param what string
---@param list any
---@return integer
function arguments.list(op, what, list)
  if type(list) ~= "table" then raise("%s: %s must be a list, not %s", op, what, arguments.describe(list)) end
  local count, last = 0, 0
  for key, value in next, list do
    if type(key) == "number" and key >= 1 and key % 1 == 0 then
      count, last = count + 1, math.max(last, key)
    elseif key == "n" and type(value) == "number" then -- the length, as table.pack records it
      last = math.max(last, value)
    else
      raise("%s: %s must be a list, but has the key %s", op, what, arguments.describe(key))
    end
  end
  if count < last then
    local hole = 1
    while type(list[hole]) ~= "nil" do
      hole = hole + 1
    end
    raise("%s: element %d of %s is nil", op, hole, what)
  end
  return count
end

-- ---- Option tables ----

local Optional = {}

---As a default in arguments.options: the option may be left out, and has one of these types if any are named.
---@param ... type|"tensor"
---@return table
function arguments.optional(...) return setmetatable({ ... }, Optional) end

---An option that may be left out, and whose value the caller checks.
arguments.OPTIONAL = arguments.optional()

local function check_option(op, key, value, default)
  local kind, optional = type(value) == "cdata" and "tensor" or type(value), getmetatable(default) == Optional
  if optional and #default == 0 or not optional and type(value) == type(default) then return end
  local kinds = optional and default or { type(default) }
  for _, allowed in ipairs(kinds) do
    if kind == allowed then return end
  end
  raise("%s: option %s must be a %s, not %s", op, key, table.concat(kinds, " or a "), arguments.describe(value))
end

---Fills in defaults, and refuses an unknown key or a value whose type is not its default's. Where the default is a
---plain table the result has its own copy, so that editing one object's settings never changes another's.
---@param op string
---@param given? table
---@param defaults table<string, any>
---@return table<string, any>
function arguments.options(op, given, defaults)
  if type(given) ~= "nil" and type(given) ~= "table" then
    raise("%s: options must be a table, not %s", op, arguments.describe(given))
  end
  local options = {}
  for key, value in pairs(given or options) do
    if type(defaults[key]) == "nil" then
      local known = table.concat(arguments.sorted_keys(defaults), ", ")
      raise("%s: unknown option %s (known: %s)", op, arguments.describe(key), known)
    end
    check_option(op, key, value, defaults[key])
    options[key] = value
  end
  for key, default in pairs(defaults) do
    if getmetatable(default) ~= Optional then
      local value = options[key]
      if type(value) == "nil" then value = default end
      options[key] = type(value) == "table" and not getmetatable(value) and arguments.merged(value) or value
    end
  end
  return options
end

---arguments.options for a layer with parameters, which also takes `dtype` and `device`.
---@param op string
---@param given? table
---@param defaults table<string, any>
---@return table<string, any>
function arguments.layer_options(op, given, defaults)
  defaults.dtype, defaults.device = arguments.OPTIONAL, arguments.OPTIONAL
  return arguments.options(op, given, defaults)
end

---A copy of `base` with `changes` on top.
---@param base table
---@param changes? table
---@return table
function arguments.merged(base, changes)
  local result = {}
  for _, source in ipairs({ base, changes }) do
    for key, value in pairs(source) do
      result[key] = value
    end
  end
  return result
end

---The options that a layer hands to one of its parts: `dtype`, `device` and those named.
---@param options table<string, any>
---@param ... string
---@return table<string, any>
function arguments.pass_on(options, ...)
  local part = {}
  for _, key in ipairs({ "dtype", "device", ... }) do
    part[key] = options[key]
  end
  return part
end

-- ---- Single values ----

---A value of one Lua type.
---@generic T
---@param op string
---@param what string
---@param value T
---@param kind type
---@return T
function arguments.typed(op, what, value, kind)
  if type(value) ~= kind then raise("%s: %s must be a %s, not %s", op, what, kind, arguments.describe(value)) end
  return value
end

---A whole number. The FFI would truncate a fraction silently.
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

---A whole number of at least 1.
---@param op string
---@param what string
---@param value any
---@return integer
function arguments.positive(op, what, value)
  if arguments.integer(op, what, value) < 1 then raise("%s: %s must be positive, not %d", op, what, value) end
  return value
end

---A finite number above 0.
---@param op string
---@param what string
---@param value any
---@return number
function arguments.positive_number(op, what, value)
  if type(value) ~= "number" or not (value > 0 and value < math.huge) then
    raise("%s: %s must be a positive number, not %s", op, what, arguments.describe(value))
  end
  return value
end

---A number from 0 to 1.
---@param op string
---@param what string
---@param value any
---@return number
function arguments.fraction(op, what, value)
  if type(value) ~= "number" or not (value >= 0 and value <= 1) then
    raise("%s: %s must be between 0 and 1, not %s", op, what, arguments.describe(value))
  end
  return value
end

---The entry of `choices` that `name` stands for.
---@generic T
---@param op string
---@param what string
---@param name any
---@param choices table<string, T>
---@return T
function arguments.choice(op, what, name, choices)
  if type(choices[name]) == "nil" then
    local known = table.concat(arguments.sorted_keys(choices), ", ")
    raise("%s: unknown %s %s (known: %s)", op, what, arguments.describe(name), known)
  end
  return choices[name]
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

-- ---- Shapes, dtypes and devices ----

local unknown_zero = { 0 }

---A new array of a type such as `int[?]`. Compiled code must not know the count: it could then put off the allocation,
---and LuaJIT 2.1.0-beta3 makes up for that with too few bytes.
---@param ctype ffi.ctype*
---@param count integer
---@return ffi.cdata*
function arguments.array(ctype, count) return ctype(count + unknown_zero[1]) end

local Sizes = ffi.typeof("int64_t[?]")

---A list of whole numbers as a count and a C array.
---@param op string
---@param shape any
---@return integer, ffi.cdata*
function arguments.sizes(op, shape)
  if type(shape) ~= "table" then
    raise("%s: a shape is a list such as {2, 3}, not %s", op, arguments.describe(shape))
  end
  local rank = arguments.list(op, "the shape", shape)
  local sizes = arguments.array(Sizes, rank)
  for i = 1, rank do
    sizes[i - 1] = arguments.integer(op, "each size", shape[i])
  end
  return rank, sizes
end

---@alias taper.Dtype "float64"|"float32"|"float16"|"bfloat16"|"int64"|"int32"|"int8"|"uint8"|"bool"|string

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

---Whether `value` is a function, or a table that can be called, such as a module.
---@param value any
---@return boolean
function arguments.is_callable(value)
  return type(value) == "function" or type(value) == "table" and (getmetatable(value) or {}).__call ~= nil
end

---Whether `x` is on a GPU, or is being traced as if it were, for tp.explain.
---@param x taper.Tensor
---@return boolean
function arguments.on_gpu(x) return C.tp_imitated(arguments.device("device", x:device())) ~= C.TP_CPU end

---A tensor's shape as messages show it: "(2, 3)".
---@param x taper.Tensor
---@return string
function arguments.shape_text(x) return "(" .. table.concat(x:shape(), ", ") .. ")" end

return arguments
