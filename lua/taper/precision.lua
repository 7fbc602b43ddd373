-- Number formats, precisions by name, and tools that show what they do to a model.
local anomaly = require "taper.precision.anomaly"
local calibration = require "taper.amp.calibration"
local formats = require "taper.precision.formats"
local monitor = require "taper.amp.monitor"
local quantize = require "taper.precision.quantize"
local setup = require "taper.amp.setup"

return {
  format = formats.format,
  quantize = quantize.quantize,
  setup = setup.setup,
  names = setup.names,
  monitor = monitor.new,
  detect_anomaly = anomaly.detect_anomaly,
  calibrate = calibration.calibrate,
  calibrated = calibration.calibrated,
}
