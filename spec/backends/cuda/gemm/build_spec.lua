local arguments = require "taper.internal.arguments"
local tp = require "taper"

local gemm = tp.gemm

local BASE = { arch = 90, tile = { 128, 256, 64 }, schedule = "tma_cooperative", epilogue_schedule = "tma" }

describe("building a GEMM", function()
  it("says so when a valid config is not one of ours", function()
    for reason, changes in pairs({
      ["not multistage"] = { schedule = "multistage" },
      ["not cpasync_cooperative"] = { schedule = "cpasync_cooperative" },
      ["not float32 and float32"] = { a = "float32", tile = { 128, 128, 32 } },
      ["not bfloat16 and float16"] = { b = "float16" },
      ["output is.*not int32"] = { out = "int32" },
      ["b is row%-major"] = { a = "e4m3", b_layout = "row" },
      ["column%-major a in FP8"] = { a = "e4m3", a_layout = "column", tile = { 256, 128, 128 } },
      ["k is 64, not 32"] = { tile = { 128, 128, 32 } },
      ["n is .*not 96"] = { tile = { 128, 96, 64 } },
      ["m is 64 or 128, not 256"] = { tile = { 256, 64, 64 }, schedule = "tma_pingpong" },
      ["needs 256 registers"] = { tile = { 256, 256, 64 } },
      ["fast_accumulation"] = { a = "e4m3", tile = { 256, 192, 128 } },
      ["8 blocks, not 6"] = { cluster = { 3, 2, 1 } },
      ["2 stages or more"] = { stages = 1 },
      ["7 stages take 229600 bytes.*epilogue 16384"] = { tile = { 128, 128, 64 }, stages = 7 },
      ["other cards"] = { arch = 80, stages = 3, schedule = "auto", epilogue_schedule = "auto" },
    }) do
      local ok, why = gemm.builds(arguments.merged(BASE, changes))
      assert.is_false(ok)
      assert.matches("valid, but we do not build it: .*" .. reason, why)
    end
    local unstaged = { tile = { 128, 128, 64 }, stages = 7, epilogue_schedule = "direct" }
    assert.is_true(gemm.builds(arguments.merged(BASE, unstaged)))
  end)

  it("gives the broken rule for an invalid one", function()
    assert.error_matches(function() gemm.build(arguments.merged(BASE, { stages = 5 })) end, "gemm.build: shared memory")
  end)

  it("offers the tuner only configs that we build", function()
    for _, dtype in ipairs({ "bfloat16", "e5m2" }) do
      local list = gemm.candidates({ m = 512, n = 77, k = 512, a = dtype })
      assert.is_true(#list >= 5)
      for _, config in ipairs(list) do
        assert.is_true(gemm.builds(config))
        assert.equal("direct", config.epilogue_schedule)
      end
    end
    assert.error_matches(function() gemm.candidates({ m = 1, n = 1, k = 1, a = "float32" }) end, "not float32")
    local transposed = { m = 16, n = 16, k = 16, a = "e4m3", a_layout = "column" }
    assert.error_matches(function() gemm.candidates(transposed) end, "column%-major a is not tuned")
  end)

  local compiles = tp.cuda.version("nvrtc") and it or pending
  for name, changes in pairs({
    ["the forward product"] = { cluster = { 2, 1, 1 } },
    ["a weight's gradient"] = { a_layout = "column", b_layout = "row", out = "float32", tile_scheduler = "stream_k" },
    ["ping-pong"] = { a = "float16", tile = { 128, 192, 64 }, schedule = "tma_pingpong", cluster = { 2, 2, 1 } },
    ["FP8"] = { a = "e4m3", b = "e5m2", tile = { 192, 128, 128 }, epilogue_schedule = "direct", watchdog = true },
  }) do
    compiles("compiles " .. name .. " with no spill or warning", function()
      local report = gemm.build(arguments.merged(BASE, changes))
      assert.equal(0, report.local_bytes)
      assert.matches("sm_90a", report.log)
      assert.not_matches("warning", report.log)
      assert.not_matches("Performance Loss", report.log)
      assert.is_true(report.smem >= report.stages * gemm.smem_per_stage(arguments.merged(BASE, changes)))
      assert.is_true(report.smem <= 227 * 1024)
    end)
  end
end)
