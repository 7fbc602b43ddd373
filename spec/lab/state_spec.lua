local fs = require "taper.io.fs"
local support = require "spec.support"
local tp = require "taper"

describe("taper train with --state-format and --no-master", function()
  local function train(options)
    options.data = support.file("text.txt", ("abcd"):rep(500))
    options.layers, options.width, options.heads, options.length, options.batch = 1, 32, 2, 8, 2
    options.steps, options.quiet, options.device, options.state_format = 1, true, "cpu", "mxfp8"
    return tp.lab.train(options)
  end

  it("keeps bfloat16 weights and packed moments, and nothing wider", function()
    local out = support.folder()
    train({ precision = "bf16", no_master = true, out = out })
    local dtypes = { model = {}, ["optimizer.state"] = {} }
    for name, x in pairs(tp.load(out .. "/checkpoint.safetensors")) do
      local part = dtypes[name:match("^optimizer%.state") or name:match("^%a+")] or {}
      part[x:dtype()] = true
    end
    assert.same({ model = { bfloat16 = true }, ["optimizer.state"] = { uint8 = true } }, dtypes)
    assert.truthy(fs.kind(out .. "/model.safetensors"))
  end)

  it("refuses them where they would do nothing, or mislead", function()
    assert.error_matches(function() train({ no_master = true }) end, "needs a %-%-precision such as bf16")
    local deaf = support.file("deaf.lua", 'return function(p, _) return require("taper").optim.SGD(p) end')
    assert.error_matches(function() train({ optimizer = deaf }) end, "%-%-state%-format does nothing")
  end)
end)
