-- A recipe for `--precision`, with a format of its own: -1, 0 or 1, times a scale for each block of 32.
local ternary = require("taper").format({ name = "ternary", block = 32, quantize = function(blocks)
  local scale = 1.5 * blocks:abs():mean(-1, { keepdim = true }):clamp_min(1e-30)
  return (blocks / scale):round():clamp(-1, 1) * scale
end })

return { input = "mxfp4", weight = ternary, grad = "mxfp4" }
