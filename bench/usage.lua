-- The resident memory of this process, as the system counts it.
local ffi = require "ffi"
local fs = require "taper.io.fs"

ffi.cdef [[
typedef struct { long times[4], peak_kibibytes, rest[13]; } tp_usage;
int tp_getrusage(int who, tp_usage *usage) asm("getrusage");
int tp_malloc_trim(size_t keep) asm("malloc_trim");
]]

local usage = {}

local own = ffi.new("tp_usage")

---The most that it has had.
---@return integer
function usage.peak_bytes()
  ffi.C.tp_getrusage(0, own)
  return 1024 * tonumber(own.peak_kibibytes)
end

---Gives free memory back to the system, and starts the peak again from what is left.
---@return integer bytes
function usage.reset_peak()
  ffi.C.tp_malloc_trim(0)
  local control = fs.open("/proc/self/clear_refs", "wb")
  control:write("5")
  control:close()
  return usage.peak_bytes()
end

return usage
