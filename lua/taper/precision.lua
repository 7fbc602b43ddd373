-- Number formats, precisions by name, and tools that show what they do to a model.
local anomaly = require "taper.precision.anomaly"
local arguments = require "taper.internal.arguments"
local calibration = require "taper.amp.calibration"
local formats = require "taper.precision.formats"
local hadamard = require "taper.precision.hadamard"
local monitor = require "taper.amp.monitor"
local pack = require "taper.precision.pack"
local quantize = require "taper.precision.quantize"
local setup = require "taper.amp.setup"

return arguments.strict({
  format = formats.format,
  quantize = quantize.quantize,
  hadamard = hadamard.hadamard,
  pack = pack.pack,
  setup = setup.setup,
  names = setup.names,
  monitor = monitor.new,
  detect_anomaly = anomaly.detect_anomaly,
  calibrate = calibration.calibrate,
  calibrated = calibration.calibrated,
})
