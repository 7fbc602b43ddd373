-- tp.linalg against PyTorch: values and gradients, on empty, odd and strided shapes.
local cases = require "spec.ops.linalg_cases"
local oracle = require "spec.cross.oracle"
local testing = require "taper.testing"

local trials = {}
for _, case in ipairs(cases) do
  for _, form in ipairs(cases.FORMS) do
    for _, dtype in ipairs({ "float32", "float64" }) do
      local name = ("%s on %s of %s"):format(case.call, form.name, dtype)
      local inputs = cases.used_by(case, cases.operands(form, dtype))
      trials[#trials + 1] = { name = name, case = case, inputs = inputs, tolerances = cases.TOLERANCES }
    end
  end
end

testing.each_device(function(device) oracle.declare(it, trials, device) end)
