-- The calibration of HiF8 (see tp.precision.calibrate), a block at a time: each layer's input and weight get the pair
-- of powers of two that changes its outputs least, and both are rounded with them.
local calibrate = require("taper.amp.calibration").calibrate
local core = require "taper.internal.core"

---@type taper.quantization.Method
local hif8 = { runs = true }

function hif8.adjust(block)
  for _, matrix in ipairs(block.matrices) do
    if (matrix.weights.format or {}).name ~= "hif8" or matrix.expert then
      core.raise("%s: the method hif8 is for layers in the format hif8, other than experts", matrix.path)
    end
  end
  local scales = calibrate(block.module, block.run)
  for _, matrix in ipairs(block.matrices) do
    local format, pair = matrix.weights.format, scales[matrix.path]
    matrix.weights = { format = format, options = { scale = pair.weight } }
    matrix.inputs = { format = format, options = { scale = pair.input } }
  end
end

return hif8
