local exact = require "spec.backends.cuda.gemm.exact"
local testing = require "taper.testing"
local tp = require "taper"

testing.on_device("cuda", function()
  local hopper = tp.cuda.properties().arch == 90 and it or pending

  hopper("the tuner's configs are exact with a bias #nosanitize", function()
    exact.check_candidates({ bias = true })
  end)

  hopper("the tuner's configs are exact with an odd n #nosanitize", function()
    exact.check_candidates({ n = 515, a_layout = "column", bias = true })
  end)
end)
