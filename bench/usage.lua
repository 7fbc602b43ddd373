-- What the system counts for this process.
local ffi = require "ffi"

ffi.cdef [[
typedef struct { long times[4], peak_kibibytes, rest[13]; } tp_usage;
int tp_getrusage(int who, tp_usage *usage) asm("getrusage");
]]

local usage = {}

local own = ffi.new("tp_usage")

---The most resident memory that it has had.
---@return integer
function usage.peak_bytes()
  ffi.C.tp_getrusage(0, own)
  return 1024 * tonumber(own.peak_kibibytes)
end

return usage
