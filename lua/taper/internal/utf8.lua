-- UTF-8 text, through utf8proc.
local ffi = require "ffi"
local C = require "taper.internal.library"

ffi.cdef [[
ptrdiff_t utf8proc_iterate(const char *text, ptrdiff_t length, int32_t *code);
ptrdiff_t utf8proc_encode_char(int32_t code, char *text);
]]

local utf8 = {}

local decoded, encoded = ffi.new("int32_t[1]"), ffi.new("char[4]")

---The character with this code point.
---@param code integer
---@return string
function utf8.char(code) return ffi.string(encoded, C.utf8proc_encode_char(code, encoded)) end

---U+FFFD, which stands for bytes that are not text.
utf8.REPLACEMENT = utf8.char(0xFFFD)

---An iterator over the characters of a text. A byte that is part of none comes alone.
---@param text string
---@return fun(): string?
function utf8.characters(text)
  local at = 0
  return function()
    if at == #text then return nil end
    local width = math.max(tonumber(C.utf8proc_iterate(ffi.cast("const char *", text) + at, #text - at, decoded)), 1)
    at = at + width
    return text:sub(at - width + 1, at)
  end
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

---Text from outside as a message shows it: well-formed, on one line and without control codes.
---@param text string
---@return string
function utf8.printable(text)
  local function escaped(control) return ("\\%03d"):format(control:byte(-1)) end
  return (utf8.repair(text):gsub("%c", escaped):gsub("\194[\128-\159]", escaped))
end

return utf8
