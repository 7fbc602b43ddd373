-- What the specs of epilogues share.
local arguments = require "taper.internal.arguments"
local assert = require "luassert"
local exact = require "spec.backends.cuda.gemm.exact"
local tp = require "taper"

local gemm = tp.gemm

local function config(tile, schedule, changes)
  local base = { tile = tile, cluster = { 2, 1, 1 }, schedule = schedule, epilogue_schedule = "tma" }
  base.watchdog = not exact.RACECHECK
  return arguments.merged(base, changes or {})
end

local CONFIGS = {
  pingpong = config({ 128, 128, 64 }, "tma_pingpong"),
  cooperative = config({ 192, 192, 64 }, "tma_cooperative"),
  ["direct Stream-K"] = config({ 128, 256, 64 }, "tma_cooperative", {
    epilogue_schedule = "direct",
    tile_scheduler = "stream_k",
  }),
}

-- Multiples of 1/8 up to 1/4: their products sum exactly in any order, so both routes round the same numbers.
local function coarse(...) return (((tp.rand({ ... }) * 5):floor() - 2) / 8):bfloat16() end
local function fine(...) return tp.randn({ ... }):bfloat16() end

local function compare(fn, choice, inputs, calls)
  gemm.set_epilogues(false)
  local expected = { tp.compile(fn)(unpack(inputs)) }
  gemm.set_epilogues(choice)
  local fused = tp.compile(fn)
  for _ = 1, 2 do
    for i, actual in ipairs({ fused(unpack(inputs)) }) do
      local sum = #actual:shape() < 2 and actual:dtype() == "float32"
      assert.close(actual, expected[i], sum and { rtol = 1e-4, atol = 1e-2 } or nil)
    end
  end
  assert.equal(calls, fused:stats().calls)
end

local function operands(m, n, k) return { coarse(m, k), coarse(n, k), fine(m, n), coarse(n) } end

-- Promoted FP8 sums in this tile go to a warpgroup of their own. Coarse operands are exact in e4m3.
local RELAYING = config({ 128, 128, 64 }, "tma_cooperative")

local function in_fp8(fn)
  local recipe = tp.amp.recipe({ input = "e4m3", weight = "e4m3", scaling = "none", fast_accumulation = false })
  return function(...) return tp.amp.autocast({ dtype = "bfloat16", recipe = recipe }, fn, ...) end
end

-- A product with no epilogue then goes to cuBLASLt, which `compare` takes as the reference.
local function only_epilogues() gemm.set_automatic(false) end

local function restore()
  gemm.set_automatic(true)
  gemm.set_epilogues(true)
end

return {
  CONFIGS = CONFIGS, RELAYING = RELAYING, only_epilogues = only_epilogues, restore = restore,
  config = config, coarse = coarse, compare = compare, in_fp8 = in_fp8, operands = operands,
}
