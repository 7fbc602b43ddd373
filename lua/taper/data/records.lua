-- JSON records from text that arrives in blocks: JSON Lines, or one array.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local file = require "taper.io.file"
local json = require "taper.io.json"

local raise = core.raise

local records = {}

local LONGEST = 2 ^ 26 -- bytes of a record that spans blocks

-- Replaces escapes of half a surrogate pair by U+FFFD. JavaScript and Java leave them when they cut text.
local function without_halves(source)
  -- A byte that JSON forbids stands for "\u" in the escapes that must stay: backslashes and whole pairs.
  source = source:gsub("\\\\", "\001005c"):gsub("\\u([dD][89abAB]%x%x)\\u([dD][c-fC-F]%x%x)", "\1%1\1%2")
  return (source:gsub("\\u[dD][89a-fA-F]%x%x", "\\ufffd"):gsub("\1", "\\u"))
end

local NOT_FINITE = { NaN = "null", Infinity = "null", ["-Infinity"] = "null" }

-- Replaces Python's NaN and Infinity by null, outside strings. Escaped quotes and backslashes are first spelled as
-- codes, so that every quote that is left starts or ends a string.
local function without_infinities(source)
  source = source:gsub("\\(.)", { ['"'] = "\\u0022", ["\\"] = "\\u005c" })
  local function mend(bare, quoted) return bare:gsub("%-?%a+", NOT_FINITE) .. quoted end
  return (source:gsub('([^"]*)("?[^"]*"?)', mend))
end

---json.parse, which also accepts two faults that scraped records often have and jansson refuses.
---@param source string
---@return any, string?, integer?
function records.parse(source)
  local value, why, line = json.parse(source)
  local mendable = why and (why:find("^invalid Unicode") or why:find("^invalid token near '[NI-]"))
  if not mendable then return value, why, line end
  return json.parse(without_infinities(without_halves(source)))
end

---What a record has in place of a string in `field`, and which other fields it has.
---@param record any
---@param field string
---@return string
function records.advice(record, field)
  if type(record) ~= "table" or json.is_array(record) then return "" end
  local others, value = {}, record[field]
  for _, key in ipairs(arguments.sorted_keys(record)) do
    if key ~= field then others[#others + 1] = key end
  end
  local kind = value == json.null and "null" or json.is_array(value) and "a list"
    or type(value) == "table" and "an object" or "a " .. type(value)
  local found = value ~= nil and (", which holds %s"):format(kind) or ""
  if not others[1] then return found .. '; save the data as one record a line, such as {"text": "..."}' end
  return ("%s; set the field to one of %s"):format(found, file.printable(table.concat(others, ", ")))
end

local function unfinished(path, number, text)
  if #text <= LONGEST then return text end
  file.refuse(path, "record %d has more than 64 MiB; JSON must be an array, or have one record a line", number)
end

---A function that takes each block of JSON Lines, and whether more follow, and hands the records to `visit`.
---@param path string
---@param visit fun(record: any, place: integer)
---@return fun(block: string, more: boolean)
function records.lines(path, visit)
  local number, rest = 0, ""
  return function(block, more)
    local at = 1
    while true do
      local stop = block:find("\n", at, true)
      local line = rest .. block:sub(at, (stop or 0) - 1)
      rest = more and not stop and unfinished(path, number + 1, line) or ""
      if more and not stop then return end
      number = number + 1
      if line:find("%S") then
        local record, why = records.parse(line)
        if why then raise("%s:%d: invalid JSON (JSON Lines has one record a line): %s", path, number, why) end
        visit(record, number)
      end
      if not stop then return end
      at = stop + 1
    end
  end
end

local QUOTE, BACKSLASH, COMMA = ('"\\,'):byte(1, 3)
local NESTING = { [("["):byte()] = 1, [("{"):byte()] = 1, [("]"):byte()] = -1, [("}"):byte()] = -1 }

---The same for a JSON array that is too long to parse at once. It is cut at the commas between its elements.
---@param path string
---@param visit fun(record: any, place: integer)
---@return fun(block: string, more: boolean)
function records.array(path, visit)
  local number, rest, depth, quoted, escaped = 0, "", 0, false, false
  local function element(text) -- from the bracket or comma before it
    number, rest = number + 1, ""
    local record, why = records.parse(text:match("^%s*[%[,](.*)") or "")
    if why then raise("%s: invalid JSON in record %d: %s", path, number, why) end
    visit(record, number)
  end
  return function(block, more)
    local bytes, from = ffi.cast("const uint8_t *", block), 1
    for at = 1, #block do
      local byte = bytes[at - 1]
      if quoted then
        quoted, escaped = escaped or byte ~= QUOTE, not escaped and byte == BACKSLASH
      else
        quoted, depth = byte == QUOTE, depth + (NESTING[byte] or 0)
        if depth == 1 and byte == COMMA or depth == 0 and NESTING[byte] then
          element(rest .. block:sub(from, at - 1))
          from = depth == 0 and at + 1 or at
        end
      end
    end
    rest = unfinished(path, number + 1, rest .. block:sub(from))
    if not more and rest:find("%S") then raise("%s: invalid JSON after record %d", path, number) end
  end
end

return records
