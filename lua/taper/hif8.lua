-- HiFloat8 tensors: one byte an element, presenting float32, float16 or bfloat16.
local arguments = require "taper.internal.arguments"
local calibration = require "taper.amp.calibration"
local hif8 = require "taper.precision.hif8"

return arguments.strict({
  cast = hif8.cast,
  wrap = hif8.wrap,
  make_like = hif8.make_like,
  store_weights = calibration.store_weights,
})
