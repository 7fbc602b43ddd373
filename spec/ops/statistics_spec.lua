local cases, harness = require "spec.ops.cases", require "spec.ops.harness"

require("taper.testing").each_device(function(device) harness.declare(it, cases.statistics, device) end)
