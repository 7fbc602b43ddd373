-- BitNet b1.58 (Ma et al., arXiv 2402.17764): weights of -1, 0 and 1 times their mean magnitude, and INT8 inputs with a
-- scale for each token. Backward takes the same rounded values, and its gradients pass straight through.
--
--   taper train --data PATH --precision examples/recipes/bitnet.lua
local tp = require "taper"

local ternary = tp.format({
  name = "ternary",
  block = "tensor",
  quantize = function(w)
    local scale = w:abs():mean(-1, { keepdim = true }):clamp_min(1e-5)
    return (w / scale):round():clamp(-1, 1) * scale
  end,
})

return tp.amp.recipe({
  weight = { format = ternary, reuse = true },
  input = { format = "int8", block = "row", target = 127, reuse = true },
})
