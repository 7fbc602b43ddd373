local exact = require "spec.backends.cuda.gemm.exact"
local testing = require "taper.testing"
local tp = require "taper"

testing.on_device("cuda", function()
  local hopper = tp.cuda.properties().arch == 90 and it or pending

  hopper("the tuner's configs are exact for an input's gradient #nosanitize", function()
    exact.check_candidates({ a = "float16", b_layout = "row" })
  end)

  hopper("the tuner's configs are exact for a weight's gradient #nosanitize", function()
    exact.check_candidates({ a_layout = "column", b_layout = "row", out = "float32" })
  end)
end)
