local cases, harness = require "spec.ops.cases", require "spec.ops.harness"

require("taper.testing").each_device(function(device)
  for _, case in ipairs(cases.reductions) do
    it(case.call, function() harness.check(case, device) end)
  end
end)
