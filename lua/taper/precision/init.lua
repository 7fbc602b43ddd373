-- Number formats, precisions by name, and tools that show what they do to a model.
local formats = require "taper.precision.formats"
local monitor = require "taper.precision.monitor"
local quantize = require "taper.precision.quantize"
local setup = require "taper.precision.setup"

return {
  format = formats.format,
  quantize = quantize.quantize,
  setup = setup.setup,
  names = setup.names,
  monitor = monitor.new,
}
