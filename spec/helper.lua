-- Loaded once, before any spec: the FFI keeps the first metatype, so the library must not be reloaded.
local busted = require "busted"
local ffi = require "ffi"
local tp = require "taper"

local C = require("taper.internal.core").C

-- Specs for both devices run once on the CPU. Without a GPU, that run also takes each kernel through NVRTC.
-- A kernel that fails there is an error of the whole block, since most are compiled at its end.
if os.getenv("REHEARSE") == "1" and tp.device_count("cuda") == 0 then
  local version, why = tp.cuda.version("nvrtc")
  if not version then print("The CUDA kernels are not compiled: " .. why) end
  for event, on in pairs(version and { start = true, ["end"] = false } or {}) do
    busted.subscribe({ "describe", event }, function(block)
      if block.name == "on #cpu" and C.tp_rehearse_in_batches(on) ~= C.TP_OK then
        error(ffi.string(C.tp_last_error()), 0)
      end
      return nil, true
    end)
  end
end
