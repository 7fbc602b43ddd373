-- Reading files that may be compressed with gzip or zstd, and zlib's checksum.
local ffi = require "ffi"
local core = require "taper.internal.core"
local file = require "taper.io.file"
local fs = require "taper.io.fs"

local C = core.C

ffi.cdef "unsigned long crc32_z(unsigned long sum, const void *bytes, size_t count);"

local stream = {}

local CHUNK, LARGEST = 2 ^ 18, 2 ^ 31 - 2 ^ 20 -- LuaJIT's strings end at 2 GiB
local buffer = ffi.new("char[?]", CHUNK)

---Calls `fn(read)` with the file open, and gives its results. `read(count)` gives that many unpacked bytes, or fewer
---at the end, and how much of the file itself has been read. The file may have any name, or be a pipe.
---@param path string
---@param fn fun(read: fun(count: number): string, integer): ...
---@return any ...
function stream.reading(path, fn)
  if fs.kind(path) ~= "other" then fs.open(path):close() end -- for its message; a pipe may be opened only once
  local reader = file.blame(path, core.pointer, C.tp_reader_open, path)
  local function read(wanted)
    local parts, total = {}, 0
    repeat
      local count = tonumber(C.tp_reader_read(reader, buffer, math.min(CHUNK, wanted - total)))
      if count < 0 then file.blame(path, core.fail) end
      parts[#parts + 1], total = ffi.string(buffer, count), total + count
      if total > LARGEST then file.refuse(path, "it holds more than 2 GiB; make shards of it with taper tokenize") end
    until count < CHUNK
    return table.concat(parts), tonumber(C.tp_reader_offset(reader))
  end
  return core.finally(function() C.tp_reader_close(reader) end, fn, read)
end

---All of a file's unpacked bytes.
---@param path string
---@return string
function stream.read(path)
  return (stream.reading(path, function(read) return read(math.huge) end))
end

---Continues the CRC-32 `sum`, which starts at 0, over more bytes.
---@param sum integer
---@param bytes string|ffi.cdata*
---@param count integer
---@return integer
function stream.crc32(sum, bytes, count) return tonumber(C.crc32_z(sum, bytes, count)) --[[@as integer]] end

return stream
