-- JSON that keeps doubles and 64-bit integers exact. jansson parses it.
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
]]
local OBJECT, ARRAY, STRING, INTEGER, REAL, TRUE, FALSE = 0, 1, 2, 3, 4, 5, 6
local REJECT_DUPLICATES, DECODE_ANY, INTEGERS_AS_REALS, ALLOW_NUL = 1, 4, 8, 16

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

---@param value any
---@return boolean
function json.is_array(value) return type(value) == "table" and (#value > 0 or arrays[value] == true) end

-- ---- Reading ----

local function convert(node, null)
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
      result[i] = convert(C.json_array_get(node, i - 1), json.null)
    end
    return json.array(result)
  end
  local place = C.json_object_iter(node)
  while place ~= nil do
    result[ffi.string(C.json_object_iter_key(place))] = convert(C.json_object_iter_value(place), nil)
    place = C.json_object_iter_next(node, place)
  end
  return result
end

local problem = ffi.new("tp_json_error")

---Like json.decode, but a fault gives nil, its description and its line.
---@param text string
---@param unique_keys? boolean
---@return any, string?, integer?
function json.parse(text, unique_keys)
  local flags = DECODE_ANY + ALLOW_NUL + (unique_keys and REJECT_DUPLICATES or 0)
  local root = C.json_loadb(text, #text, flags, problem)
  if root == nil and ffi.string(problem.text):find("^too big.* integer") then
    root = C.json_loadb(text, #text, flags + INTEGERS_AS_REALS, problem)
  end
  if root == nil then return nil, utf8.printable(ffi.string(problem.text)), problem.line end
  return core.finally(function() C.json_delete(root) end, convert, root, json.null)
end

---The value of a JSON text. An integer beyond 2^53 becomes int64 cdata (if one is beyond int64, all become doubles).
---Null is an absent key in an object, and json.null elsewhere. `name` is what errors call the text.
---@param text string
---@param options? {name?: string, unique_keys?: boolean}
---@return any
function json.decode(text, options)
  local settings = arguments.options("json.decode", options, { name = "json.decode", unique_keys = false })
  if type(text) ~= "string" then raise("json.decode: expected a string, got %s", arguments.describe(text)) end
  local value, why, line = json.parse(text:gsub("^\239\187\191", ""), settings.unique_keys)
  if why then raise("%s: invalid JSON on line %d: %s", settings.name, line, why) end
  return value
end

---The value in a JSON file.
---@param path string
---@return any
function json.load(path) return json.decode(fs.read(path), { name = path }) end

-- ---- Writing ----

local ESCAPES = { ['"'] = '\\"', ["\\"] = "\\\\", ["\n"] = "\\n", ["\r"] = "\\r", ["\t"] = "\\t" }
local function escape(character) return ESCAPES[character] or ("\\u%04x"):format(character:byte()) end
local function quote(text) return '"' .. utf8.repair(text):gsub('[%z\1-\31"\\]', escape) .. '"' end

local function numeral(number)
  if number ~= number or math.abs(number) == math.huge then return "null" end
  if 1 / number == -math.huge then return "-0.0" end
  if number % 1 == 0 and math.abs(number) <= 2 ^ 53 then return ("%.0f"):format(number) end
  local text
  for digits = 15, 17 do
    text = ("%." .. digits .. "g"):format(number)
    if tonumber(text) == number then break end
  end
  return text:find("[.e]") and text or text .. ".0"
end

local function write(value, step, margin, open)
  if value == nil or rawequal(value, json.null) then return "null" end
  if type(value) == "string" then return quote(value) end
  if type(value) == "number" then return numeral(value) end
  if type(value) == "boolean" then return tostring(value) end
  if ffi.istype("int64_t", value) or ffi.istype("uint64_t", value) then return tostring(value):match("^-?%d+") end
  if type(value) ~= "table" then raise("json.encode: cannot write %s", arguments.describe(value)) end
  if open[value] then raise("json.encode: the table contains itself") end
  open[value] = true
  local parts, inner, is_array = {}, margin .. step, json.is_array(value)
  for i, key in ipairs(arguments.sorted_keys(value)) do
    if is_array and key ~= i or not is_array and type(key) ~= "string" then
      raise("json.encode: a table must be a list or have string keys, but it has the key %s", arguments.describe(key))
    end
    local label = is_array and "" or quote(key) .. (step == "" and ":" or ": ")
    parts[i] = inner .. label .. write(value[key], step, inner, open)
  end
  open[value] = nil
  return (is_array and "[%s]" or "{%s}"):format(#parts > 0 and table.concat(parts, ",") .. margin or "")
end

---JSON text with sorted keys: one line, or indented by `indent` spaces. NaN and infinities become null.
---@param value any
---@param options? {indent?: integer}
---@return string
function json.encode(value, options)
  local indent = arguments.options("json.encode", options, { indent = 0 }).indent
  return write(value, (" "):rep(indent), indent > 0 and "\n" or "", {})
end

---Writes a value to a file as indented JSON, atomically.
---@param path string
---@param value any
function json.save(path, value) fs.write(path, json.encode(value, { indent = 2 }) .. "\n") end

return json
