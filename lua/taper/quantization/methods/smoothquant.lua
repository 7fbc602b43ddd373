-- SmoothQuant (Xiao et al., arXiv 2211.10438): the outlying channels of activations are scaled down and the weights
-- that read them up, so that both are about as hard to round. It is for recipes that round inputs too.
local tp = require "taper.tensor"

local STRENGTH = 0.5 -- the share of the difficulty that moves to the weights
local LEAST = 1e-5

---@type taper.quantization.Method
local smoothquant = { combine = tp.maximum }

function smoothquant.observe(x) return { peak = x:abs():amax(1) } end

function smoothquant.adjust(block)
  for _, link in ipairs(block.links) do
    local inputs, weights = LEAST, LEAST
    for _, matrix in ipairs(link.matrices) do
      inputs, weights = matrix.seen.peak:maximum(inputs), matrix.weight:abs():amax(1):maximum(weights)
    end
    link.rescale(inputs:pow(STRENGTH) / weights:pow(1 - STRENGTH))
  end
end

return smoothquant
