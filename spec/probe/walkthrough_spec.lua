local json = require "taper.io.json"
local support = require "spec.support"

describe("examples/probing.lua", function()
  it("explains, times, profiles and pins", function()
    local trace = support.folder() .. "/trace.json"
    local output, status = support.taper("examples/probing.lua", trace)
    assert.equal(0, status, output)
    assert.matches("in 1 kernel, for .*%% of a copy.*launches.*matmul.*is one kernel", output)
    assert.is_true(#json.load(trace).traceEvents > 10)
  end)
end)
