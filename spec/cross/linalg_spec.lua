-- tp.linalg against PyTorch: values and gradients, on empty, odd and strided shapes.
local cases = require "spec.ops.linalg_cases"
local harness = require "spec.ops.harness"
local oracle = require "spec.cross.oracle"
local testing = require "taper.testing"

local TOLERANCES = { float64 = { rtol = 1e-9, atol = 1e-9 }, float32 = { rtol = 1e-3, atol = 1e-3 } }

local trials = {}
for _, case in ipairs(cases) do
  for _, form in ipairs(cases.FORMS) do
    for _, dtype in ipairs({ "float32", "float64" }) do
      local id = ("%s on %s of %s"):format(case.call, form.name, dtype)
      local inputs = cases.used_by(case, cases.operands(form, dtype))
      trials[#trials + 1] = { id = id, case = case, inputs = inputs, dtype = dtype }
    end
  end
end

local results

testing.each_device(function(device)
  setup(function() results = results or oracle.ask(trials) end)
  for _, trial in ipairs(trials) do
    it(trial.id, function()
      local found = { harness.with_gradients(trial.case.fn)(unpack(oracle.inputs_on(trial, device))) }
      oracle.check(results[trial.id], found, TOLERANCES[trial.dtype])
    end)
  end
end)
