-- JSON that keeps doubles and 64-bit integers exact, read and written by jansson.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local fs = require "taper.io.fs"
local utf8 = require "taper.internal.utf8"

local C, raise = core.C, core.raise

ffi.cdef [[
typedef struct { int type; } tp_json;
typedef struct { int line, column, position; char source[80], text[160]; } tp_json_error;
tp_json *json_loadb(const char *text, size_t size, size_t flags, tp_json_error *error);
void json_delete(tp_json *value);
void *json_object_iter(tp_json *object);
void *json_object_iter_next(tp_json *object, void *place);
const char *json_object_iter_key(void *place);
tp_json *json_object_iter_value(void *place);
size_t json_array_size(const tp_json *array);
tp_json *json_array_get(const tp_json *array, size_t index);
const char *json_string_value(const tp_json *string);
size_t json_string_length(const tp_json *string);
int64_t json_integer_value(const tp_json *integer);
double json_real_value(const tp_json *real);
tp_json *json_object(void);
tp_json *json_array(void);
tp_json *json_stringn_nocheck(const char *text, size_t size);
tp_json *json_integer(int64_t value);
tp_json *json_real(double value);
tp_json *json_true(void);
tp_json *json_false(void);
tp_json *json_null(void);
int json_object_setn_new_nocheck(tp_json *object, const char *key, size_t size, tp_json *value);
int json_array_append_new(tp_json *array, tp_json *value);
size_t json_dumpb(const tp_json *value, char *text, size_t size, size_t flags);
]]
local OBJECT, ARRAY, STRING, INTEGER, REAL, TRUE, FALSE = 0, 1, 2, 3, 4, 5, 6
local REJECT_DUPLICATES, DECODE_ANY, INTEGERS_AS_REALS, ALLOW_NUL = 1, 4, 8, 16
local MOST_INDENT, COMPACT, ENCODE_ANY, PRECISION_UNIT = 31, 0x20, 0x200, 0x800

local json = {}

---JSON's null.
json.null = setmetatable({}, { __tostring = function() return "null" end })

local arrays = setmetatable({}, { __mode = "k" })

---Marks a table as a JSON array, which matters only when it is empty.
---@param list table
---@return table list
function json.array(list)
  if #list == 0 then arrays[list] = true end
  return list
end

---Marks a number that json.encode writes as 2.0 even if it is whole, for readers that tell floats from integers.
---@param number number
---@return ffi.cdata*
function json.float(number)
  if type(number) ~= "number" then raise("json.float: expected a number, got %s", arguments.describe(number)) end
  return ffi.new("double", number)
end

---Whether a value is a list, or an empty table that was an array or went through json.array.
---@param value any
---@return boolean
function json.is_array(value) return type(value) == "table" and (#value > 0 or arrays[value] == true) end

-- ---- Reading ----

---`member_null` is what null becomes in an object.
local function convert(node, null, member_null)
  local kind = node.type
  if kind == STRING then return ffi.string(C.json_string_value(node), C.json_string_length(node)) end
  if kind == REAL then return C.json_real_value(node) end
  if kind == INTEGER then
    local integer = C.json_integer_value(node)
    return integer >= -2 ^ 53 and integer <= 2 ^ 53 and tonumber(integer) or integer
  end
  if kind == TRUE or kind == FALSE then return kind == TRUE end
  if kind ~= ARRAY and kind ~= OBJECT then return null end
  local result = {}
  if kind == ARRAY then
    for i = 1, tonumber(C.json_array_size(node)) do
      result[i] = convert(C.json_array_get(node, i - 1), json.null, member_null)
    end
    return json.array(result)
  end
  local place = C.json_object_iter(node)
  while place ~= nil do
    local key = ffi.string(C.json_object_iter_key(place))
    result[key] = convert(C.json_object_iter_value(place), member_null, member_null)
    place = C.json_object_iter_next(node, place)
  end
  return result
end

local problem = ffi.new("tp_json_error")

---Like json.decode, but a fault gives nil, its description and its line.
---@param text string
---@param options? {unique_keys?: boolean, keep_nulls?: boolean}
---@return any, string?, integer?
function json.parse(text, options)
  local unique_keys, keep_nulls = options and options.unique_keys, options and options.keep_nulls
  local flags = DECODE_ANY + ALLOW_NUL + (unique_keys and REJECT_DUPLICATES or 0)
  local root = C.json_loadb(text, #text, flags, problem)
  if root == nil and ffi.string(problem.text):find("^too big.* integer") then
    root = C.json_loadb(text, #text, flags + INTEGERS_AS_REALS, problem)
  end
  if root == nil then return nil, utf8.printable(ffi.string(problem.text)), problem.line end
  return core.finally(function() C.json_delete(root) end, convert, root, json.null, keep_nulls and json.null or nil)
end

---The value of a JSON text. An integer beyond 2^53 becomes int64 cdata (if one is beyond int64, all become doubles).
---Null is an absent key in an object, and json.null elsewhere. `name` is what errors call the text.
---@param text string
---@param options? {name?: string, unique_keys?: boolean}
---@return any
function json.decode(text, options)
  local settings = arguments.options("json.decode", options, { name = "json.decode", unique_keys = false })
  if type(text) ~= "string" then raise("json.decode: expected a string, got %s", arguments.describe(text)) end
  local value, why, line = json.parse(text:gsub("^\239\187\191", ""), settings)
  if why then raise("%s: invalid JSON on line %d: %s", settings.name, line, why) end
  return value
end

---The value in a JSON file.
---@param path string
---@return any
function json.load(path) return json.decode(fs.read(path), { name = path }) end

-- ---- Writing ----

---A double as a node. jansson has one precision for a whole text: 15 digits, or 17 once a number needs more.
local function real_node(number, state)
  if number ~= number or math.abs(number) == math.huge then return C.json_null() end
  if tonumber(("%.15g"):format(number)) ~= number then state.digits = 17 end
  return C.json_real(number)
end

---A new node for a value. That of a table is still empty.
local function new_node(value, state)
  local kind = type(value)
  if kind == "nil" or rawequal(value, json.null) then return C.json_null() end
  if kind == "table" then return json.is_array(value) and C.json_array() or C.json_object() end
  if kind == "boolean" then return value and C.json_true() or C.json_false() end
  if kind == "string" then
    value = utf8.repair(value)
    return C.json_stringn_nocheck(value, #value)
  end
  if kind == "number" then
    local is_integer = value % 1 == 0 and math.abs(value) <= 2 ^ 53 and 1 / value ~= -math.huge
    return is_integer and C.json_integer(value) or real_node(value, state)
  end
  if ffi.istype("double", value) then return real_node(tonumber(value), state) end
  if ffi.istype("uint64_t", value) and value >= 2 ^ 63 then raise("json.encode: %s exceeds int64", tostring(value)) end
  if ffi.istype("int64_t", value) or ffi.istype("uint64_t", value) then return C.json_integer(value) end
  raise("json.encode: cannot write %s", arguments.describe(value))
end

---Adds a table's entries to its node. Each belongs to its parent before it is filled, so an error leaks nothing.
local function fill(node, value, state)
  if node.type ~= ARRAY and node.type ~= OBJECT then return end
  if state.open[value] then raise("json.encode: the table contains itself") end
  state.open[value] = true
  for i, key in ipairs(arguments.sorted_keys(value)) do
    if node.type == ARRAY and key ~= i or node.type == OBJECT and type(key) ~= "string" then
      raise("json.encode: a table must be a list or have string keys, but it has the key %s", arguments.describe(key))
    end
    local child, name = new_node(value[key], state), node.type == OBJECT and utf8.repair(key)
    local status = name and C.json_object_setn_new_nocheck(node, name, #name, child)
      or C.json_array_append_new(node, child)
    if status ~= 0 then raise("json.encode: out of host memory") end
    fill(child, value[key], state)
  end
  state.open[value] = nil
end

local function dump(root, value, indent, state)
  fill(root, value, state)
  local flags = ENCODE_ANY + state.digits * PRECISION_UNIT + (indent > 0 and indent or COMPACT)
  local size = C.json_dumpb(root, nil, 0, flags)
  local text = ffi.new("char[?]", size)
  if size == 0 or C.json_dumpb(root, text, size, flags) ~= size then raise("json.encode: out of host memory") end
  return ffi.string(text, size)
end

---JSON text with sorted keys: one line, or indented by `indent` spaces. NaN and infinities become null.
---@param value any
---@param options? {indent?: integer}
---@return string
function json.encode(value, options)
  local indent = arguments.options("json.encode", options, { indent = 0 }).indent
  if indent % 1 ~= 0 or indent < 0 or indent > MOST_INDENT then
    raise("json.encode: indent must be a whole number from 0 to %d, not %s", MOST_INDENT, indent)
  end
  local state = { digits = 15, open = {} }
  local root = new_node(value, state)
  if root == nil then raise("json.encode: out of host memory") end
  return core.finally(function() C.json_delete(root) end, dump, root, value, indent, state)
end

---Writes a value to a file as indented JSON, atomically.
---@param path string
---@param value any
function json.save(path, value) fs.write(path, json.encode(value, { indent = 2 }) .. "\n") end

return arguments.strict(json, "json.")
