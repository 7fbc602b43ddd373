-- UTF-8 text, through utf8proc.
local ffi = require "ffi"
local C = require "taper.internal.library"

ffi.cdef [[
ptrdiff_t utf8proc_iterate(const char *text, ptrdiff_t length, int32_t *code);
ptrdiff_t utf8proc_encode_char(int32_t code, char *text);
int utf8proc_charwidth(int32_t code);
const char *utf8proc_category_string(int32_t code);
]]

local utf8 = {}

local decoded, encoded = ffi.new("int32_t[1]"), ffi.new("char[4]")

---The character with this code point.
---@param code integer
---@return string
function utf8.char(code) return ffi.string(encoded, C.utf8proc_encode_char(code, encoded)) end

---U+FFFD, which stands for bytes that are not text.
utf8.REPLACEMENT = utf8.char(0xFFFD)

---An iterator over the characters of a text and their code points. A byte that is part of none comes alone, as -1.
---@param text string
---@return fun(): string?, integer
function utf8.characters(text)
  local at = 0
  return function()
    if at == #text then return nil, -1 end
    local found = C.utf8proc_iterate(ffi.cast("const char *", text) + at, #text - at, decoded)
    local width = found > 0 and tonumber(found) or 1
    at = at + width
    return text:sub(at - width + 1, at), decoded[0]
  end
end

---The number of characters.
---@param text string
---@return integer
function utf8.length(text)
  local count = 0
  for _ in utf8.characters(text) do
    count = count + 1
  end
  return count
end

---The well-formed stretches of a text. One ill-formed sequence lies between each two.
---@param text string
---@return string[]
function utf8.valid_parts(text)
  local bytes, parts, at = ffi.cast("const char *", text), {}, 0
  while true do
    local stop = at + tonumber(C.tp_utf8_valid_length(bytes + at, #text - at))
    parts[#parts + 1] = stop - at == #text and text or text:sub(at + 1, stop)
    if stop == #text then return parts end
    at = stop + C.tp_utf8_invalid_length(bytes + stop, #text - stop)
  end
end

---The text with U+FFFD for each ill-formed sequence, as Python's errors="replace" gives.
---@param text string
---@return string
function utf8.repair(text)
  local parts = utf8.valid_parts(text)
  return parts[2] and table.concat(parts, utf8.REPLACEMENT) or text
end

---The first position from `at` on where a character starts, or one past the end.
---@param text string
---@param at integer
---@return integer
function utf8.boundary(text, at)
  local bytes = ffi.cast("const char *", text)
  at = math.max(at, 1)
  while at <= #text and C.utf8proc_iterate(bytes + at - 1, #text - at + 1, decoded) < 0 do
    at = at + 1
  end
  return math.min(at, #text + 1)
end

---The columns that a text takes on a terminal.
---@param text string
---@return integer
function utf8.width(text)
  local columns = 0
  for _, code in utf8.characters(text) do
    columns = columns + C.utf8proc_charwidth(code)
  end
  return columns
end

---The text, repaired, with `replace(code)` for each control character; nil keeps one.
---@param text string
---@param replace fun(code: integer): string?
---@return string
function utf8.replace_controls(text, replace)
  if not text:find("[^ -~]") then return text end
  local parts = {}
  for character, code in utf8.characters(utf8.repair(text)) do
    parts[#parts + 1] = ffi.string(C.utf8proc_category_string(code)) == "Cc" and replace(code) or character
  end
  return table.concat(parts)
end

local function escaped(code) return ("\\%03d"):format(code) end

---Text from outside as a message shows it: well-formed, on one line and without control codes.
---@param text string
---@return string
function utf8.printable(text) return utf8.replace_controls(text, escaped) end

return utf8
