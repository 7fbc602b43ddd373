-- Convolutions and pools against PyTorch: values and gradients, on empty, odd and strided shapes.
local cases = require "spec.nn.window_cases"
local harness = require "spec.ops.harness"
local oracle = require "spec.cross.oracle"
local testing = require "taper.testing"

local trials, results = {}, nil
for _, case in ipairs(cases) do
  for dtype, strided in pairs({ float32 = false, float64 = true }) do
    local inputs = cases.operands(case, dtype, strided)
    trials[#trials + 1] = { id = case.call .. " in " .. dtype, case = case, inputs = inputs }
  end
end

testing.each_device(function(device)
  setup(function() results = results or oracle.ask(trials) end)
  for _, trial in ipairs(trials) do
    it(trial.id, function()
      local found = { harness.with_gradients(trial.case.fn)(unpack(oracle.inputs_on(trial, device))) }
      oracle.check(results[trial.id], found)
    end)
  end
end)
