local exact = require "spec.backends.cuda.gemm.exact"
local fusing = require "spec.backends.cuda.gemm.fusing"
local testing = require "taper.testing"
local tp = require "taper"

local gemm, nn = tp.gemm, tp.nn
local config, compare, operands = fusing.config, fusing.compare, fusing.operands

local CONFIGS = {
  pingpong = config({ 128, 128, 64 }, "tma_pingpong"),
  ["pairs across"] = config({ 128, 192, 64 }, "tma_pingpong", { cluster = { 1, 2, 1 } }),
  ["direct cooperative"] = config({ 128, 256, 64 }, "tma_cooperative", { epilogue_schedule = "direct" }),
}

-- Each takes a (m, k), w (n, k), an (m, n) matrix and an (n) vector.
local CASES = {
  ["a residual add and its layer norm"] = function(a, w, x, v)
    local y = x + tp.linear(a, w, v)
    return y, nn.layer_norm(y, v:float() + 1, v)
  end,
  ["a layer norm's gradients"] = function(a, w, x, v)
    local leaves = { x:detach():requires_grad_(), (v:float() + 1):requires_grad_(), v:float():requires_grad_() }
    return unpack(tp.grad(nn.layer_norm(unpack(leaves)), leaves, { grad_outputs = tp.linear(a, w) }))
  end,
  ["a softmax"] = function(a, w) return tp.linear(a, w):softmax(-1) end,
  ["a user's scaling of each row, with the scales and sums down the columns"] = function(a, w, x)
    local y = tp.linear(a, w):float() * x
    local scales = y:abs():amax(2, { keepdim = true }) / 4
    return (y / scales):bfloat16(), scales, (y / scales):sum(1):flatten()
  end,
}

local function names(fn, inputs)
  local found = {}
  for i, step in ipairs(tp.explain(fn, inputs[1], inputs[2], inputs[3], inputs[4], { target = "sm_90" }).steps) do
    found[i] = step.name
  end
  return found
end

describe("a row's statistic in an epilogue", function()
  before_each(fusing.only_epilogues)
  after_each(fusing.restore)

  describe("planned for sm_90 with no GPU", function()
    local compiles = tp.cuda.version("nvrtc") and it or pending

    -- The sum is read again after the next call, as a transformer's is.
    local function block(norm)
      return function(a, w, x)
        local y = x + tp.linear(a, w)
        return norm(y):sort(), y + 1
      end
    end

    compiles("takes a residual add and its norm into one product", function()
      gemm.set_epilogues(CONFIGS.pingpong)
      assert.matches("^gemm_.*sum_rsqrt.*add", names(block(nn.rms_norm), operands(256, 384, 64))[1])
    end)

    compiles("leaves the add in the product if the norm cannot follow it there", function()
      gemm.set_epilogues(CONFIGS.pingpong)
      local function in_doubles(y) return nn.rms_norm(y:double()) end
      local found = names(block(in_doubles), operands(256, 384, 64))
      assert.equal("gemm_bf16_128x128_pingpong_add", found[1])
      assert.matches("^row_", found[2])
    end)

    compiles("is chosen for a long product, unless that has a bias or dropout", function()
      local function first(k, finish)
        local function residual(a, w, x, v)
          local y = x + finish(a, w, v)
          return nn.rms_norm(y):sort(), y + 1
        end
        local inputs = {}
        for i, shape in ipairs({ { 16384, k }, { 768, k }, { 16384, 768 }, { 768 } }) do
          inputs[i] = tp.empty(shape, { dtype = "bfloat16" })
        end
        return table.concat(names(residual, inputs), " "):match("gemm_%S+")
      end
      local function plain(a, w) return tp.linear(a, w) end
      assert.matches("rsqrt", first(2048, plain))
      assert.not_matches("rsqrt", first(1024, plain))
      assert.not_matches("rsqrt", first(2048, tp.linear))
      assert.not_matches("rsqrt", first(2048, function(a, w) return nn.dropout(plain(a, w), 0.1) end) or "")
    end)

    compiles("is left out where the rows are too long for a team, and under Stream-K", function()
      gemm.set_epilogues(CONFIGS.pingpong)
      assert.equal("matmul", names(CASES["a softmax"], operands(256, 8192, 64))[1])
      gemm.set_epilogues(fusing.CONFIGS["direct Stream-K"])
      assert.equal("matmul", names(CASES["a softmax"], operands(256, 384, 64))[1])
    end)
  end)

  testing.on_device("cuda", function()
    local hopper = tp.cuda.properties().arch == 90 and it or pending
    local rows = exact.RACECHECK and 308 or 14100 -- so that the tags come round

    for case, fn in pairs(CASES) do
      for name, choice in pairs(CONFIGS) do
        hopper(("computes %s (%s)"):format(case, name), function() compare(fn, choice, operands(rows, 904, 136), 0) end)
      end
      hopper(("computes %s (relayed)"):format(case), function()
        compare(fusing.in_fp8(fn), fusing.RELAYING, operands(rows + 12, 912, 144), 0)
      end)
    end

    hopper("leaves out a tile that lies wholly past the edge", function()
      for _, case in ipairs({ "a softmax", "a residual add and its layer norm" }) do
        compare(CASES[case], CONFIGS["pairs across"], operands(300, 3 * 192, 64), 0)
      end
    end)

    hopper("never takes what an earlier launch posted", function()
      gemm.set_epilogues(CONFIGS.pingpong)
      local fused = tp.compile(CASES["a softmax"])
      for round = 1, 12 do
        local a, w = unpack(operands(round % 3 == 0 and 2000 or 300, round % 2 == 0 and 384 or 904, 64))
        assert.close(fused(a, w), CASES["a softmax"](a, w))
      end
    end)
  end)
end)
