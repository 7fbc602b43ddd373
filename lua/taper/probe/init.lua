-- Probes: what a function becomes, how fast it runs, and kernels of your own. They observe tensors,
-- compiled functions and devices through core/probe, and know nothing of layers or optimisers.
local arguments = require "taper.internal.arguments"
local ceilings = require "taper.probe.ceilings"
local modes = require "taper.tensor.modes"
local nvtx = require "taper.cuda.nvtx"

local probe = {
  bench = require "taper.probe.bench",
  explain = require "taper.probe.explain",
  kernel = require "taper.probe.kernel",
  profile = require "taper.probe.profile",
  bandwidth = ceilings.bandwidth,
  flops = ceilings.flops,
}

---Calls `fn(...)` under a name: an NVTX range for Nsight, and a layer of its own for tp.profile and tp.explain.
---@param name string
---@param fn function
---@param ... any
---@return any ...
function probe.range(name, fn, ...)
  arguments.typed("range", "the name", name, "string")
  return nvtx.range(name, modes.with, "place", modes.place_of(name), fn, ...)
end

return arguments.strict(probe)
