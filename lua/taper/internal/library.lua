-- Loads the C library.
local ffi = require "ffi"

ffi.cdef(require "taper.declarations")

local path = package.searchpath("libtaper", package.cpath)
if not path then error("taper: libtaper.so is not on package.cpath; run make, then use build/bin/taper", 0) end

---@type table<string, any>
local C = ffi.load(path)

return C
