-- Hashes of texts and files, as `xxh128sum` prints them.
local ffi = require "ffi"
local core = require "taper.internal.core"
local fs = require "taper.io.fs"

local C = core.C

local digest = {}

---@param bytes string
---@return string
function digest.text(bytes) return ffi.string(C.tp_digest(bytes, #bytes)) end

---@param path string
---@return string
function digest.file(path)
  local info = fs.stat(path)
  if not info or info.kind ~= "file" or info.size == 0 then return digest.text(fs.read(path)) end
  local start = core.pointer(C.tp_file_map, path, info.size)
  local hash = ffi.string(C.tp_digest(start, info.size))
  C.tp_file_unmap(start, info.size)
  return hash
end

return digest
