-- zlib: reading files that may be compressed with gzip, and its checksum.
local ffi = require "ffi"
local core = require "taper.internal.core"
local fs = require "taper.io.fs"

local C, raise = core.C, core.raise

ffi.cdef [[
void *gzopen(const char *path, const char *mode);
int gzread(void *file, void *buffer, unsigned size);
const char *gzerror(void *file, int *code);
int gzclose(void *file);
unsigned long crc32_z(unsigned long sum, const void *bytes, size_t count);
]]

local gzip = {}

local CHUNK, LARGEST = 2 ^ 18, 2 ^ 31 - 2 ^ 20 -- LuaJIT's strings end at 2 GiB

local function drain(file, path)
  local buffer, code, parts, total = ffi.new("char[?]", CHUNK), ffi.new("int[1]"), {}, 0
  repeat
    local count = C.gzread(file, buffer, CHUNK)
    local why = ffi.string(C.gzerror(file, code))
    if code[0] ~= 0 then raise("%s: cannot read it: %s", path, why:match(".*: (.*)") or why) end
    parts[#parts + 1], total = ffi.string(buffer, count), total + count
    if total > LARGEST then raise("%s: it holds more than 2 GiB; split it into a folder of smaller files", path) end
  until count == 0
  return table.concat(parts)
end

---A file's bytes, decompressed if they are gzip, whatever the file is called. It may be a pipe.
---@param path string
---@return string
function gzip.read(path)
  local file = C.gzopen(path, "rb")
  if file == nil then
    fs.open(path):close()
    raise("cannot open %s", path)
  end
  return core.finally(function() C.gzclose(file) end, drain, file, path)
end

---Continues the CRC-32 `sum`, which starts at 0, over more bytes.
---@param sum integer
---@param bytes string|ffi.cdata*
---@param count integer
---@return integer
function gzip.crc32(sum, bytes, count) return tonumber(C.crc32_z(sum, bytes, count)) --[[@as integer]] end

return gzip
