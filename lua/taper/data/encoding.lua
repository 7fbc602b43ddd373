-- From the bytes of a text file, as any system saves it, to UTF-8 with "\n" line ends.
local ffi = require "ffi"
local core = require "taper.internal.core"
local utf8 = require "taper.internal.utf8"

local raise = core.raise

ffi.cdef [[
intptr_t iconv_open(const char *to, const char *from);
size_t iconv(intptr_t converter, const char **input, size_t *input_left, char **output, size_t *output_left);
int iconv_close(intptr_t converter);
]]

local encoding = {}

local BOM = "\239\187\191"
local MARKS = { -- UTF-32's marks begin like UTF-16's, so they come first
  { "\255\254\0\0", "UTF-32LE" }, { "\0\0\254\255", "UTF-32BE" },
  { "\255\254", "UTF-16LE" }, { "\254\255", "UTF-16BE" },
}
local CONTAINERS = {
  ["^PK\3\4"] = "a zip archive", ["^\2537zXZ"] = "compressed with xz", ["^%(\181/\253"] = "compressed with zstd",
  ["^BZh%d1AY"] = "compressed with bzip2", ["^PAR1.*%z"] = "a Parquet table", ["^%%PDF%-"] = "a PDF document",
  ["%zustar"] = "a tar archive",
}

---The text in UTF-8, or nil and the offset of the first byte that is not `from`.
local function convert(bytes, from)
  local converter = ffi.C.iconv_open("UTF-8", from)
  if converter == -1 then raise("unknown encoding %q; `iconv --list` shows the names", from) end
  local room = 4 * #bytes
  local buffer, input, output = ffi.new("char[?]", room), ffi.new("const char *[1]"), ffi.new("char *[1]")
  local unread, unused = ffi.new("size_t[1]", #bytes), ffi.new("size_t[1]", room)
  input[0], output[0] = bytes, buffer
  ffi.C.iconv(converter, input, unread, output, unused)
  ffi.C.iconv_close(converter)
  if unread[0] > 0 then return nil, #bytes - tonumber(unread[0]) end
  return utf8.repair(ffi.string(buffer, room - unused[0])) -- glibc lets codes past U+10FFFF through
end

local function marked_encoding(bytes)
  for _, mark in ipairs(MARKS) do
    if bytes:sub(1, #mark[1]) == mark[1] then return mark[2] end
  end
end

local function why_not_text(bytes)
  local head = bytes:sub(1, 8000)
  for pattern, what in pairs(CONTAINERS) do
    if head:find(pattern) then return ("it is %s, not text"):format(what) end
  end
  local controls = select(2, head:gsub("%z+$", "\0"):gsub("[%z\1-\8\14-\25\28-\31]", ""))
  if head:find("%z") and controls > 1 + #head / 50 then
    return "it has zero bytes, so it is binary, or UTF-16 without a byte order mark (then set the encoding)"
  end
end

---The bytes as UTF-8, with a warning if they are not. Text in a legacy encoding almost never holds a well-formed
---sequence beyond ASCII, and damaged UTF-8 usually does.
local function repair(bytes, path)
  local parts = utf8.valid_parts(bytes)
  if #parts == 1 then return bytes end
  local fault, line = #parts[1] + 1, select(2, parts[1]:gsub("\n", "")) + 1
  local legacy = not table.concat(parts):find("[^%z\1-\127]") and convert(bytes, "WINDOWS-1252")
  core.warn("%s:%d: byte 0x%02X is not UTF-8; %s. If the file has another encoding, set it", path, line,
    bytes:byte(fault), legacy and "reading the file as Windows-1252" or "such bytes become U+FFFD")
  return legacy or table.concat(parts, utf8.REPLACEMENT)
end

---"\n" for every kind of line end.
---@param text string
---@return string
function encoding.unify_lines(text)
  if not text:find("\r", 1, true) then return text end
  return (text:gsub("\r\r?\n", "\n"):gsub("\r", "\n"))
end

---The clean text, or nil and why the bytes are not text. A byte order mark wins over `name`.
---@param bytes string
---@param path string for messages
---@param name? string an encoding that iconv knows
---@return string?, string?
function encoding.decode(bytes, path, name)
  name = marked_encoding(bytes) or bytes:sub(1, #BOM) ~= BOM and name or nil
  local text, offset
  if name then
    text, offset = convert(bytes, name)
    if not text then return nil, ("the bytes at offset %d are not %s"):format(offset, name) end
  else
    local why = why_not_text(bytes)
    if why then return nil, why end
    text = repair(bytes, path)
  end
  text = encoding.unify_lines(text)
  -- Joining files leaves their marks at the starts of lines, exports pad with zeros, and DOS ends a file with Ctrl-Z.
  if text:find(BOM, 1, true) then text = ("\n" .. text):gsub("\n" .. BOM, "\n"):sub(2) end
  if text:find("\0", 1, true) then text = text:gsub("%z", "") end
  return text:byte(-1) == 26 and text:sub(1, -2) or text
end

return encoding
