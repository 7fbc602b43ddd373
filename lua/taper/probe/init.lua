-- Probes: what a function becomes, how fast it runs, and kernels of your own.
local probe = {
  kernel = require "taper.probe.kernel",
}

return probe
