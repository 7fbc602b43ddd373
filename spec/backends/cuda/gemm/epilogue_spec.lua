local exact = require "spec.backends.cuda.gemm.exact"
local fusing = require "spec.backends.cuda.gemm.fusing"
local testing = require "taper.testing"
local tp = require "taper"

local gemm = tp.gemm

local CONFIGS, config, compare = fusing.CONFIGS, fusing.config, fusing.compare
local coarse, operands = fusing.coarse, fusing.operands

-- Each takes a (m, k), w (n, k), an (m, n) matrix and an (n) vector.
local CASES = {
  ["bias and GELU, with both stored"] = function(a, w, _, bias)
    local h = tp.linear(a, w, bias)
    return h, h:gelu({ approximate = "tanh" })
  end,
  ["GELU's gradient, and the bias gradient"] = function(a, w, h)
    local leaf = h:detach()
    leaf.requires_grad = true
    leaf:gelu({ approximate = "tanh" }):backward(tp.linear(a, w))
    return leaf.grad, leaf.grad:float():sum(1)
  end,
  ["outputs of one, two and four bytes, a scalar, and totals"] = function(a, w, x, v)
    local y = tp.linear(a, w):float() * v[1] + x - v
    return y, y:half(), y:gt(0), y:to("e4m3"), y:abs():max(), y:min(), (y + 1):sum()
  end,
  ["SwiGLU with a bias, with both stored"] = function(a, w, _, bias)
    local h = tp.linear(a, w, bias)
    return h, tp.nn.swiglu(h)
  end,
  ["a user's gate, with its sums along each side and its largest value"] = function(a, w)
    local halves = tp.linear(a, w):float():chunk(2, -1)
    local y = halves[2]:relu():square() * (halves[1] + 1)
    return y, y:sum(1), y:sum(2), y:abs():max()
  end,
  ["SwiGLU's gradient, and that of a factor for each row"] = function(a, w, x)
    local h, factors = x:detach(), x:float():select(2, 1):unsqueeze(2):detach()
    h.requires_grad, factors.requires_grad = true, true
    local y = tp.nn.swiglu(h):float() * factors
    y:backward(tp.linear(a, w:chunk(2, 1)[1]):float())
    return h.grad, factors.grad:flatten()
  end,
  ["inputs for each row, by position and by index"] = function(a, w, x, v)
    local rows = tp.arange(0, a:size(1))
    local above = rows:unsqueeze(2):lt(tp.arange(0, #v))
    return tp.linear(a, w):float() * x:narrow(2, 3, 1) + v[rows % #v]:unsqueeze(2) + above
  end,
  ["tables that repeat along the rows, the columns and both"] = function(a, w, x)
    local y = tp.linear(a:narrow(1, 1, 2496), w:narrow(1, 1, 2304)):view({ 52, 48, 24, 96 })
    local by_row, by_column = x:narrow(1, 1, 48):narrow(2, 1, 2304), x:narrow(1, 1, 2496):narrow(2, 9, 96)
    local by_both = x:narrow(1, 3, 48):narrow(2, 17, 96)
    return y * by_row:view({ 48, 24, 96 }) + by_column:view({ 52, 48, 1, 96 }) - by_both:unsqueeze(2)
  end,
  ["sums and maxima of each head, beside the product"] = function(a, w, x)
    local y = tp.linear(a, w:narrow(1, 1, 2304))
    local heads = (y:float() * x:narrow(2, 1, 2304)):view({ -1, 18, 128 })
    return y, heads:sum(3):flatten(), heads:amax(3):flatten()
  end,
  ["sums of runs of 96 columns"] = function(a, w)
    return tp.linear(a, w:narrow(1, 1, 2208)):float():square():view({ -1, 96 }):sum(2)
  end,
  ["an 8-bit copy, and its transpose"] = function(a, w, x)
    local y = (tp.linear(a:narrow(1, 1, 2480), w) + x:narrow(1, 1, 2480)):to("e4m3")
    local flipped = tp.empty({ y:size(2), y:size(1) }, { dtype = "e4m3" })
    flipped:t():copy_(y)
    return y, flipped
  end,
  ["parts of wider matrices"] = function(a, w, x)
    return tp.cat({ tp.linear(a, w:narrow(1, 1, 256)) * x:narrow(2, 17, 256), x:narrow(2, 1, 16) }, 2)
  end,
}

-- The gradients of two weights, clipped together.
local function clipped(a, b)
  local weights = { tp.zeros({ b:size(2), a:size(2) }), tp.zeros({ a:size(2), b:size(2) }) }
  for i, x in ipairs({ a, b }) do
    weights[i].requires_grad = true
    tp.amp.autocast({}, tp.linear, x, weights[i]):backward(i == 1 and b or -a)
  end
  local norm = tp.nn.clip_grad_norm_(weights, 1)
  return norm, weights[1].grad, weights[2].grad
end

-- A residual add, and an RMS norm whose factor is applied after the next product.
local function late_norm(a, w, x)
  local y = x + tp.linear(a, w)
  local factors = y:float():square():mean(2, { keepdim = true }):rsqrt()
  return y, (tp.linear(y, x:narrow(1, 1, 256)) * factors + y):bfloat16()
end

local function row_major_gate(a, w) return tp.nn.swiglu(a:matmul(w)) end

describe("fused epilogues", function()
  before_each(fusing.only_epilogues)
  after_each(fusing.restore)

  it("refuse a config that we do not build", function()
    assert.error_matches(function() gemm.set_epilogues({ tile = { 8, 8, 8 } }) end, "we do not build it")
    assert.error_matches(function() gemm.set_epilogues() end, "a config is a table")
  end)

  describe("planned for sm_90 with no GPU", function()
    local compiles = tp.cuda.version("nvrtc") and it or pending

    compiles("turn the MLP's backward product into one kernel and a sum of its parts", function()
      gemm.set_epilogues(CONFIGS.pingpong)
      local a, w, h = unpack(operands(384, 256, 64))
      local steps = tp.explain(CASES["GELU's gradient, and the bias gradient"], a, w, h, { target = "sm_90" }).steps
      assert.equal(2, #steps)
      assert.matches("^gemm_bf16_128x128_pingpong", steps[1].name)
      assert.equal("matmul", steps[1].ops[1])
      assert.equal(2 * 384 * 256 * 64, steps[1].flops)
      assert.equal(2 * (384 * 64 + 256 * 64 + 2 * 384 * 256), steps[1].bytes)
      assert.matches("wgmma", steps[1].ptx)
    end)

    compiles("take a gradient's norm where the gradient is made, not where it is clipped", function()
      local a, b = tp.empty({ 4160, 1024 }, { dtype = "bfloat16" }), tp.empty({ 4160, 1152 }, { dtype = "bfloat16" })
      local steps = tp.explain(clipped, a, b, { target = "sm_90" }).steps
      assert.matches("^gemm_.*sum_square", steps[1].name)
      assert.equal("pointwise_neg", steps[2].name)
      assert.matches("^gemm_.*sum_square", steps[3].name)
    end)

    compiles("carry a norm's statistic from one product to the next", function()
      gemm.set_epilogues(CONFIGS.pingpong)
      local a, w, x = unpack(operands(8192, 256, 64))
      for _, step in ipairs(tp.explain(late_norm, a, w, x, { target = "sm_90" }).steps) do
        assert.is_true(step.bytes < 2 ^ 18 or step.name:find("^gemm_") ~= nil, step.name)
      end
    end)

    compiles("take a gate whose weight is row-major, at a width that suits the wide tile", function()
      local a, w = tp.empty({ 8192, 64 }, { dtype = "bfloat16" }), tp.empty({ 64, 3072 }, { dtype = "bfloat16" })
      assert.matches("^gemm_.*_gated", tp.explain(row_major_gate, a, w, { target = "sm_90" }).steps[1].name)
    end)

    compiles("leave a small product to cuBLASLt", function()
      local a, w, _, bias = unpack(operands(384, 256, 64))
      local steps = tp.explain(CASES["bias and GELU, with both stored"], a, w, 0, bias, { target = "sm_90" }).steps
      assert.same({ "call", "kernel" }, { steps[1].kind, steps[2].kind })
    end)
  end)

  testing.on_device("cuda", function()
    local hopper = tp.cuda.properties().arch == 90 and it or pending
    local depth = exact.RACECHECK and 200 or 2056

    for case, fn in pairs(CASES) do
      for name, choice in pairs(CONFIGS) do
        hopper(("compute %s (%s)"):format(case, name), function()
          compare(fn, choice, operands(2500, 2320, depth), 0)
        end)
      end
      hopper(("compute %s (relayed)"):format(case), function()
        compare(fusing.in_fp8(fn), fusing.RELAYING, operands(2512, 2336, depth - 8), 0)
      end)
    end

    hopper("take a residual add from the norm that follows it", function()
      local function block(a, w, x)
        local y = x + tp.linear(a, w)
        return tp.nn.rms_norm(y):sort(), y + 1
      end
      compare(block, CONFIGS.pingpong, operands(300, 256, 64), 1) -- the call is the sort
    end)

    hopper("carry a norm's statistic from one product to the next", function()
      compare(late_norm, CONFIGS.pingpong, { coarse(300, 64), coarse(256, 64), coarse(300, 256) }, 0)
    end)

    hopper("are chosen for an MLP's sizes, and not for small ones #nosanitize", function()
      compare(CASES["GELU's gradient, and the bias gradient"], true, operands(8192, 3072, 768), 0)
      compare(CASES["bias and GELU, with both stored"], true, operands(8192, 3072, 768), 0)
      compare(CASES["bias and GELU, with both stored"], true, operands(256, 256, 768), 1)
    end)

    hopper("take a gate whose weight is row-major #nosanitize", function()
      compare(row_major_gate, true, { coarse(4200, 72), coarse(72, 3072) }, 0)
    end)

    hopper("take the norm of long products #nosanitize", function()
      compare(clipped, true, { coarse(4200, 1032), coarse(4200, 2504) }, 0)
    end)

    hopper("take a wide tile past the edge, and a long product's residual #nosanitize", function()
      compare(CASES["SwiGLU with a bias, with both stored"], true, operands(4200, 4096, 72), 0)
      compare(function(a, w) return tp.nn.swiglu(tp.linear(a, w)) end, true, operands(4200, 4096, 72), 0)
      compare(function(a, w, x) return x + tp.linear(a, w) end, true, operands(4200, 2304, 4168), 0)
    end)

    hopper("take FP8's gradients, promoted, with their norm #nosanitize", function()
      local function gradients(a, w, x)
        a, w = a:detach():requires_grad_(), w:float():detach():requires_grad_()
        tp.amp.autocast({ recipe = "fp8" }, tp.linear, a, w):backward(x)
        return a.grad, w.grad, w.grad:square():sum():sqrt()
      end
      local inputs = operands(4224, 1280, 2304)
      gemm.set_automatic(true)
      local expected, fused = { gradients(unpack(inputs)) }, tp.compile(gradients)
      for i, actual in ipairs({ fused(unpack(inputs)) }) do
        assert.close(actual, expected[i], { rtol = 2 ^ -7, atol = 2 ^ -7 })
      end
      local ours = 0
      for _, step in ipairs(tp.explain(fused, unpack(inputs)).steps) do
        ours = ours + ((step.source or ""):find("gemm_e5m2_128x256") and 1 or 0)
      end
      assert.equal(2, ours)
    end)

    for _, recipe in ipairs({ "fp8", "hif8" }) do
      hopper("apply the scales of the recipe " .. recipe, function()
        local function scaled(a, w, x, bias)
          return tp.amp.autocast({ dtype = "bfloat16", recipe = recipe }, tp.linear, a, w, bias):float() + x
        end
        local inputs = operands(1024, 512, 256)
        gemm.set_epilogues(false)
        local expected = tp.compile(scaled)(unpack(inputs))
        gemm.set_epilogues(config({ 64, 128, 64 }, "tma_pingpong"))
        local fused = tp.compile(scaled)
        assert.close(fused(unpack(inputs)), expected, { rtol = 0, atol = 2 ^ -6 }) -- one bfloat16 step, below 4
        local names = {}
        for i, step in ipairs(tp.explain(fused, unpack(inputs)).steps) do
          names[i] = step.name
        end
        assert.matches("gemm_", table.concat(names, " "))
      end)
    end

    hopper("never overwrite what the product still reads", function()
      local function residual(a, w)
        local x = a * 2
        return tp.linear(x + tp.linear(x, w), w:detach()):relu()
      end
      compare(residual, CONFIGS.pingpong, { coarse(8192, 512), tp.eye(512):roll(200, 1):bfloat16() }, 0)
      local function in_place(a, w) return a:clone():add_(tp.linear(a, w)):relu() end
      compare(in_place, CONFIGS.pingpong, operands(4096, 512, 512), 0)
    end)

    hopper("draw random numbers", function()
      local function drawn(a, w, x) return tp.linear(a, w) * tp.rand_like(x):lt(2) end
      compare(drawn, CONFIGS.pingpong, operands(512, 384, 64), 0)
    end)

    hopper("leave alone a transpose", function()
      local function flipped(a, w) return (tp.linear(a, w):t() + 1):contiguous() end
      compare(flipped, CONFIGS.pingpong, operands(512, 384, 64), 1)
    end)
  end)
end)
