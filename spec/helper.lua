-- Loaded once, before any spec: the FFI keeps the first metatype, so the library must not be reloaded.
local busted = require "busted"
local tp = require "taper"

local C = require("taper.internal.core").C

-- Specs for both devices run once on the CPU. Without a GPU, that run also takes each kernel through NVRTC.
if os.getenv("REHEARSE") == "1" and tp.device_count("cuda") == 0 then
  local version, why = tp.cuda.version("nvrtc")
  if not version then print("The CUDA kernels are not compiled: " .. why) end
  for event, on in pairs(version and { start = true, ["end"] = false } or {}) do
    busted.subscribe({ "describe", event }, function(block)
      if block.name == "on #cpu" then C.tp_rehearse(on) end
      return nil, true
    end)
  end
end
