-- Learned step size quantisation (Esser et al., arXiv 1902.08153): INT4 weights, and for each layer a step that is
-- trained with them. The step is learned as its logarithm, so it stays positive and one rate suits it and the weights.
--
--   taper train --data PATH --precision examples/recipes/lsq.lua
local tp = require "taper"

local function lsq(w, site)
  local log_step = site:parameter("log_step", function() return (2 * w:abs():mean() / math.sqrt(7)):log() end)
  return tp.quantize(w, "int4", { scale = (-log_step):exp() })
end

return tp.amp.recipe({ weight = { format = lsq, reuse = true } })
