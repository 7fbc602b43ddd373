local arguments = require "taper.internal.arguments"
local support = require "spec.support"
local tp = require "taper"

local gemm = tp.gemm

local HOPPER = { arch = 90, a = "bfloat16", b = "bfloat16", tile = { 128, 256, 64 } }
local AMPERE = { arch = 80, a = "float16", b = "float16", tile = { 128, 128, 32 }, stages = 3 }
local COOPERATIVE = arguments.merged(HOPPER, { schedule = "tma_cooperative", epilogue_schedule = "tma" })

local function accepts(base, changes) assert.same({ true }, { gemm.check(arguments.merged(base, changes)) }) end

local function refuses(base, changes, reason)
  local ok, why = gemm.check(arguments.merged(base, changes))
  assert.is_false(ok)
  assert.matches(reason, why)
end

describe("GEMM rules", function()
  describe("shared memory", function()
    it("counts both tiles and the barriers", function()
      assert.equal(16384 + 32768 + 32, gemm.smem_per_stage(HOPPER))
      assert.equal(64 * 32 + 4 * 32 * 16 + 32, gemm.smem_per_stage({ a = "e4m3", b = "fp32", tile = { 64, 16, 32 } }))
      assert.equal(3 * 16416, gemm.smem(AMPERE))
    end)

    it("takes automatic stages as the most that fit", function() assert.equal(4 * 49184, gemm.smem(HOPPER)) end)

    it("fits each architecture's limit to the byte", function()
      local limits = { [70] = 96, [72] = 96, [75] = 64, [80] = 163, [86] = 99, [87] = 163, [89] = 99, [90] = 227,
        [100] = 227 }
      for arch, kibibytes in pairs(limits) do
        local full = { arch = arch, kernel_arch = 70, a = "uint8", tile = { kibibytes * 64 - 5, 1, 8 }, stages = 2 }
        assert.equal(kibibytes * 1024, gemm.smem(full))
        accepts(full, {})
        local numbers = ("is %d bytes.* has %d"):format(kibibytes * 1024 + 16, kibibytes * 1024)
        refuses(full, { tile = { kibibytes * 64 - 4, 1, 8 } }, numbers)
      end
    end)

    it("refuses a tile of which no stage fits, and an unknown architecture", function()
      refuses(HOPPER, { tile = { 1024, 1024, 64 } }, "262176 bytes a stage")
      refuses(AMPERE, { arch = 81 }, "architecture 81 is unknown")
      refuses(HOPPER, { tile = { 128, 0, 64 } }, "{128, 0, 64}")
      refuses(AMPERE, { tile = { 65536, 65536, 65536 }, stages = 2 ^ 31 - 1 }, "shared memory")
    end)
  end)

  describe("stages", function()
    it("are automatic only for a kernel of 90", function()
      accepts(HOPPER, { stages = 0 })
      refuses(HOPPER, { stages = -1 }, "positive, not %-1")
      refuses(HOPPER, { kernel_arch = 80 }, "positive, not 0")
      refuses(AMPERE, { stages = 0 }, "positive, not 0")
      accepts(AMPERE, { arch = 90, kernel_arch = 80, stages = 14 })
      refuses(AMPERE, { stages = 14 }, "229824 bytes")
    end)

    it("are exactly 2 on a device below 80", function()
      accepts(AMPERE, { arch = 75, stages = 2 })
      refuses(AMPERE, { arch = 75 }, "exactly 2 stages, not 3")
      refuses(AMPERE, { arch = 70, stages = 1 }, "exactly 2 stages, not 1")
      accepts(AMPERE, { kernel_arch = 75 })
    end)

    it("warn about the epilogue when explicit for a kernel of 90", function()
      local function output(more)
        local code = "print(require('taper').gemm.check({arch = 90, tile = {128, 256, 64}, %s}))"
        return (support.taper("-e", code:format(more)))
      end
      assert.matches("warning: .*epilogue may not fit.*true", output("stages = 4"))
      assert.equal("true\n", output("stages = 0"))
      assert.equal("true\n", output("stages = 4, kernel_arch = 80"))
    end)
  end)

  it("limits clusters", function()
    accepts(HOPPER, { cluster = { 4, 2, 1 } })
    accepts(HOPPER, { cluster = { 3, 1, 1 } })
    refuses(HOPPER, { cluster = { 3, 3, 1 } }, "at most 8 blocks.* has 9")
    refuses(HOPPER, { cluster = { 65536, 65536, 1 } }, "at most 8 blocks")
    refuses(HOPPER, { cluster = { 2, 1, 2 } }, "third entry must be 1, not 2")
    refuses(HOPPER, { cluster = { -2, -1, 1 } }, "positive")
    refuses(HOPPER, { cluster = { 2, 1 } }, "3 entries, not 2")
    refuses(AMPERE, { cluster = { 2, 1, 1 } }, "before 90, not {2, 1, 1} on 80")
    refuses(AMPERE, { arch = 90, kernel_arch = 80, cluster = { 2, 1, 1 } }, "before 90")
  end)

  it("keeps schedules consistent, and to 90", function()
    for _, name in ipairs({ "multistage", "tma", "tma_pingpong", "tma_cooperative", "cpasync_cooperative" }) do
      accepts(HOPPER, { schedule = name, epilogue_schedule = "direct", tile_scheduler = "persistent" })
      refuses(HOPPER, { schedule = name }, "both auto or neither")
      refuses(AMPERE, { schedule = name, epilogue_schedule = "direct" }, name .. " needs 90, not 80")
      local stream_k = arguments.merged(COOPERATIVE, { schedule = name, tile_scheduler = "stream_k" })
      assert.equal(name:find("cooperative") ~= nil, (gemm.check(stream_k)))
    end
    refuses(HOPPER, { epilogue_schedule = "tma" }, "both auto or neither")
    refuses(HOPPER, { tile_scheduler = "stream_k" }, "stream_k needs.*not auto")
    refuses(AMPERE, { tile_scheduler = "persistent" }, "persistent needs 90")
    refuses(COOPERATIVE, { schedule = "fast" }, 'one of auto, multistage.*not "fast"')
    refuses(AMPERE, { kernel_arch = 90 }, "kernel for 90 does not run on a device of 80")
  end)

  it("raises for a table that is no config", function()
    local function raises(changes, message)
      assert.error_matches(function() gemm.check(arguments.merged(HOPPER, changes)) end, message)
    end
    raises({ stage = 3 }, 'unknown option "stage"')
    raises({ stages = 2.5 }, "whole number")
    raises({ stages = 2 ^ 32 + 2 }, "too large")
    raises({ a = "int4" }, "unknown dtype")
    raises({ a_layout = "diagonal" }, "a_layout")
    assert.error_matches(function() gemm.check({ arch = 90 }) end, "tile is a list")
  end)

  describe("alignment", function()
    it("defaults to the widest that dtype and layout allow", function()
      assert.equal(8, gemm.default_alignment("bfloat16"))
      assert.equal(16, gemm.default_alignment("e4m3", 768))
      assert.equal(2, gemm.default_alignment("float32", 6))
      assert.equal(1, gemm.default_alignment("bfloat16", 50257))
    end)

    it("may be less than the default but not more", function()
      assert.equal(8, gemm.alignment(nil, 8))
      assert.equal(8, gemm.alignment(8, 8))
      assert.equal(2, gemm.alignment(2, 8))
      assert.error_matches(function() gemm.alignment(16, 8) end, "16 is more than the 8")
      assert.error_matches(function() gemm.alignment(0, 8) end, "positive")
    end)

    it("is fitted only from a multiple of the default", function()
      assert.equal(8, gemm.fit_alignment(24, 8))
      assert.equal(4, gemm.fit_alignment(4, 8))
      assert.error_matches(function() gemm.fit_alignment(12, 8) end, "12 .* 8, and no multiple")
    end)
  end)
end)
