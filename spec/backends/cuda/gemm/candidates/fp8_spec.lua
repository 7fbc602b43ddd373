local exact = require "spec.backends.cuda.gemm.exact"
local testing = require "taper.testing"
local tp = require "taper"

testing.on_device("cuda", function()
  local hopper = tp.cuda.properties().arch == 90 and it or pending

  hopper("the tuner's configs are exact in FP8 #nosanitize", function()
    exact.check_candidates({ a = "e4m3", b = "e5m2", out = "float32" })
  end)

  hopper("the tuner's configs are exact with fast accumulation #nosanitize", function()
    exact.check_candidates({ a = "e4m3", fast_accumulation = true })
  end)
end)
