-- Activation-aware weight quantisation (Lin et al., arXiv 2306.00978): columns that meet large activations are scaled
-- up before rounding, so that they lose less. The scales are the activations' mean magnitudes to a power, which is
-- the one that leaves the least squared error in the outputs of the layers that read them.
local tp = require "taper.tensor"

local POWERS = 10 -- from 0, which changes nothing, to just below 1

---@type taper.quantization.Method
local awq = {}

function awq.observe(x) return { magnitude = x:abs():sum(1), gram = x:t():matmul(x) } end

local function scales_for(magnitude, power)
  local scales = (magnitude / magnitude:max():clamp_min(1e-30)):clamp_min(1e-4):pow(power)
  return scales / (scales:max() * scales:min()):sqrt()
end

---The sum of |X Eᵀ|² over the link's matrices, for E their errors with these scales.
local function output_error(link, scales)
  local sum = 0
  for _, matrix in ipairs(link.matrices) do
    sum = sum + tp.scope(function()
      local errors = matrix:quantize(matrix.weight * scales) / scales - matrix.weight
      return (errors:matmul(matrix.seen.gram) * errors):sum():item()
    end)
  end
  return sum
end

function awq.adjust(block)
  for _, link in ipairs(block.links) do
    local magnitude, best, least = tp.zeros_like(link.matrices[1].seen.magnitude), nil, math.huge
    for _, matrix in ipairs(link.matrices) do
      magnitude = matrix.seen.magnitude + magnitude
    end
    for i = 0, POWERS - 1 do
      local scales = scales_for(magnitude, i / POWERS)
      local found = output_error(link, scales)
      if found < least then best, least = scales, found end
    end
    if best then link.rescale(best) end
  end
end

return awq
