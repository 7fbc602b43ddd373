-- UTF-8 as Unicode defines it: no overlong forms, no surrogates, nothing past U+10FFFF.
local ffi = require "ffi"

local utf8 = {}

---U+FFFD, which stands for bytes that are not text.
utf8.REPLACEMENT = "\239\191\189"

-- The limits on the second byte that are narrower than 0x80 to 0xBF.
local LOWEST, HIGHEST = { [0xE0] = 0xA0, [0xF0] = 0x90 }, { [0xED] = 0x9F, [0xF4] = 0x8F }

---The length of the sequence at `at`, whose first byte is not ASCII, and whether it is whole.
local function sequence(bytes, at, size)
  local lead = bytes[at]
  if lead < 0xC2 or lead > 0xF4 then return 1, false end
  local length, low, high = lead < 0xE0 and 2 or lead < 0xF0 and 3 or 4, LOWEST[lead] or 0x80, HIGHEST[lead] or 0xBF
  for i = 1, length - 1 do
    if at + i >= size or bytes[at + i] < low or bytes[at + i] > high then return i, false end
    low, high = 0x80, 0xBF
  end
  return length, true
end

---The text with U+FFFD for each ill-formed sequence, as Python's errors="replace" gives; the position of the first
---such sequence, if any; and the count of well-formed characters beyond ASCII.
---@param text string
---@return string, integer?, integer
function utf8.repair(text)
  local bytes, size, parts, from, at, wide = ffi.cast("const uint8_t *", text), #text, {}, 0, 0, 0
  while at < size do
    if bytes[at] < 0x80 then
      at = at + 1
    else
      local length, whole = sequence(bytes, at, size)
      if whole then
        wide = wide + 1
      else
        parts[#parts + 1], from = text:sub(from + 1, at), at + length
      end
      at = at + length
    end
  end
  if #parts == 0 then return text, nil, wide end
  parts[#parts + 1] = text:sub(from + 1)
  return table.concat(parts, utf8.REPLACEMENT), #parts[1] + 1, wide
end

---Text from outside as a message shows it: well-formed, on one line and without control codes.
---@param text string
---@return string
function utf8.printable(text)
  local function escaped(control) return ("\\%03d"):format(control:byte(-1)) end
  return (utf8.repair(text):gsub("%c", escaped):gsub("\194[\128-\159]", escaped))
end

return utf8
