local arguments = require "taper.internal.arguments"
local exact = require "spec.backends.cuda.gemm.exact"
local testing = require "taper.testing"
local tp = require "taper"

local gemm, check, matrix = tp.gemm, exact.check, exact.matrix

local BASE = { tile = { 128, 256, 64 }, schedule = "tma_cooperative", epilogue_schedule = "tma" }
BASE.watchdog = not exact.RACECHECK

describe("gemm.matmul", function()
  it("names what is wrong with its arguments", function()
    local a = tp.ones({ 4, 8 }, { dtype = "bfloat16" })
    assert.error_matches(function() gemm.matmul(a, a:t(), BASE) end, "runs on a GPU")
    assert.error_matches(function() gemm.matmul(a, a, BASE) end, "got %(4, 8%) and %(4, 8%)")
    assert.error_matches(function() gemm.matmul(a, a:t(), BASE, a[1]) end, "bias %(8%) does not fit")
    assert.error_matches(function() gemm.matmul(a, 2, BASE) end, "expected a tensor")
    assert.error_matches(function() gemm.matmul(a, a:t(), { tile = { 32, 32, 32 } }) end, "we do not build it")
    local other = arguments.merged(BASE, { a = "float16", b = "float16" })
    assert.error_matches(function() gemm.matmul(a, a:t(), other) end, "operands are bfloat16")
    a.requires_grad = true
    assert.error_matches(function() gemm.matmul(a, a:t(), BASE) end, "no gradient")
  end)

  testing.on_device("cuda", function()
    local hopper = tp.cuda.properties().arch == 90 and it or pending

    hopper("takes any sizes", function()
      for _, changes in ipairs({
        { cluster = { 2, 4, 1 }, stages = 2 },
        { epilogue_schedule = "direct", a_layout = "column", b_layout = "row", tile_scheduler = "stream_k" },
        { tile = { 64, 64, 128 }, a = "e5m2", b = "e4m3", schedule = "auto", epilogue_schedule = "auto" },
      }) do
        for _, sizes in ipairs({ { 1, 1, 1 }, { 50, 767, 33 }, { 129, 8, 5001 }, { 3, 4, 0 }, { 0, 4, 3 } }) do
          check(arguments.merged(BASE, changes), sizes[1], sizes[2], sizes[3], true)
        end
      end
    end)

    hopper("reads views at any offset", function()
      local a, b = matrix(70, 136, "bfloat16"):narrow(2, 2, 128), matrix(128, 96, "bfloat16"):narrow(2, 9, 40)
      assert.close(gemm.matmul(a, b, BASE), a:float():matmul(b:float()):bfloat16(), { rtol = 0, atol = 0 })
    end)

    hopper("repeats Stream-K to the bit, eager and compiled #noracecheck", function()
      local a, b = tp.randn({ 16384, 768 }):bfloat16():t(), tp.randn({ 16384, 1280 }):bfloat16()
      local config = arguments.merged(BASE, { tile_scheduler = "stream_k", cluster = { 2, 1, 1 }, out = "float32" })
      local function product(left, right) return gemm.matmul(left, right, config) end
      local first, compiled = product(a, b), tp.compile(product)
      for _ = 1, 5 do
        assert.identical(product(a, b), first)
        assert.identical(compiled(a, b), first)
      end
    end)

    hopper("applies block scales as cuBLASLt does, to ragged tiles #noracecheck", function()
      for _, sizes in ipairs({ { 272, 400, 1300 }, { 8208, 1168, 650 } }) do
        local m, n, k = unpack(sizes)
        local x, w, grad = tp.randn({ m, k }) * tp.randn({ m, 1 }):exp(), tp.randn({ n, k }), tp.randn({ m, n })
        w = w * (tp.arange(0, n) / 64):exp():unsqueeze(2) * (tp.arange(0, k) / 256):exp()
        local function products()
          local leaves = { x:detach():requires_grad_(), w:detach():requires_grad_() }
          local y = tp.amp.autocast({ dtype = "bfloat16", recipe = "fp8-block" }, tp.linear, unpack(leaves))
          return { y:detach(), unpack(tp.grad(y, leaves, { grad_outputs = grad:bfloat16() })) }
        end
        local expected = products()
        for i, y in ipairs(tp.compile(products)()) do
          local worst = (y:float() - expected[i]:float()):abs():amax(1) / expected[i]:float():abs():amax(1)
          assert.is_true(worst:amax():item() < (i == 1 and 2 ^ -7 or 1e-4))
        end
      end
    end)

    hopper("serves large untuned products in compiled functions", function()
      for _, n in ipairs({ 2304, 2312 }) do
        local a, w, bias = matrix(4500, 520, "bfloat16"), matrix(n, 520, "bfloat16"), matrix(1, n, "bfloat16")[1]
        assert.identical(tp.compile(tp.linear)(a, w, bias), tp.linear(a:float(), w:float(), bias:float()):bfloat16())
      end
    end)
  end)
end)
