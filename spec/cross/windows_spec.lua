-- Convolutions and pools against PyTorch: values and gradients, on empty, odd and strided shapes.
local cases = require "spec.nn.window_cases"
local oracle = require "spec.cross.oracle"
local testing = require "taper.testing"

local trials = {}
for _, case in ipairs(cases) do
  for _, dtype in ipairs({ "float32", "float64" }) do
    local inputs = cases.operands(case, dtype, dtype == "float64")
    trials[#trials + 1] = { name = case.call .. " in " .. dtype, case = case, inputs = inputs }
  end
end

testing.each_device(function(device) oracle.declare(it, trials, device) end)
