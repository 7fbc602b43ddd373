local configs = require "taper.gemm.config"
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local gemm = tp.gemm

local BASE = { tile = { 128, 256, 64 }, schedule = "tma_cooperative", epilogue_schedule = "tma", watchdog = true }

-- Small whole numbers: every order of summing gives the same float32, even in FP8's short accumulator.
local function matrix(rows, columns, dtype, layout)
  if layout == "column" then return matrix(columns, rows, dtype):t() end
  return ((tp.rand({ rows, columns }) * 5):floor() - 2):to(dtype)
end

local function check(config, m, n, k, biased)
  tp.scope(function()
    local dtype = config.a or "bfloat16"
    local a, b = matrix(m, k, dtype, config.a_layout), matrix(k, n, config.b or dtype, config.b_layout or "column")
    local bias = biased and matrix(1, n, "float32")[1] or nil
    local y = gemm.matmul(a, b, config, bias)
    local expected = a:float():matmul(b:float())
    assert.close(y, (bias and expected + bias or expected):to(y:dtype()), { rtol = 0, atol = 0 })
  end)
end

describe("gemm.matmul", function()
  it("names what is wrong with its arguments", function()
    local a = tp.ones({ 4, 8 }, { dtype = "bfloat16" })
    assert.error_matches(function() gemm.matmul(a, a:t(), BASE) end, "runs on a GPU")
    assert.error_matches(function() gemm.matmul(a, a, BASE) end, "got %(4, 8%) and %(4, 8%)")
    assert.error_matches(function() gemm.matmul(a, a:t(), BASE, a[1]) end, "bias %(8%) does not fit")
    assert.error_matches(function() gemm.matmul(a, 2, BASE) end, "expected a tensor")
    assert.error_matches(function() gemm.matmul(a, a:t(), { tile = { 32, 32, 32 } }) end, "we do not build it")
    local other = configs.merge(BASE, { a = "float16", b = "float16" })
    assert.error_matches(function() gemm.matmul(a, a:t(), other) end, "operands are bfloat16")
    a.requires_grad = true
    assert.error_matches(function() gemm.matmul(a, a:t(), BASE) end, "no gradient")
  end)

  testing.on_device("cuda", function()
    local hopper = tp.cuda.properties().arch == 90 and it or pending

    for name, problem in pairs({
      forward = { bias = true },
      ["input gradient"] = { a = "float16", b_layout = "row" },
      ["weight gradient"] = { a_layout = "column", b_layout = "row", out = "float32" },
      ["an odd n"] = { n = 515, a_layout = "column", bias = true },
      FP8 = { a = "e4m3", b = "e5m2", out = "float32" },
      ["fast FP8"] = { a = "e4m3", fast_accumulation = true },
    }) do
      hopper("is exact with every config of the tuner's: " .. name, function()
        local whole = configs.merge({ m = 1000, n = 520, k = 4112 }, problem)
        gemm.tune(whole, { seconds = 1e-4, save = false, quiet = true })
        for _, config in ipairs(gemm.candidates(whole)) do
          check(config, whole.m, whole.n, whole.k, whole.bias)
          check(config, 4200, whole.n + 2048, 1040, whole.bias)
        end
      end)
    end

    hopper("takes any sizes", function()
      for _, changes in ipairs({
        { cluster = { 2, 4, 1 }, stages = 2 },
        { epilogue_schedule = "direct", a_layout = "column", b_layout = "row", tile_scheduler = "stream_k" },
        { tile = { 64, 64, 128 }, a = "e5m2", b = "e4m3", schedule = "auto", epilogue_schedule = "auto" },
      }) do
        for _, sizes in ipairs({ { 1, 1, 1 }, { 50, 767, 33 }, { 129, 8, 5001 }, { 3, 4, 0 }, { 0, 4, 3 } }) do
          check(configs.merge(BASE, changes), sizes[1], sizes[2], sizes[3], true)
        end
      end
    end)

    hopper("reads views at any offset", function()
      local a, b = matrix(70, 136, "bfloat16"):narrow(2, 2, 128), matrix(128, 96, "bfloat16"):narrow(2, 9, 40)
      assert.close(gemm.matmul(a, b, BASE), a:float():matmul(b:float()):bfloat16(), { rtol = 0, atol = 0 })
    end)

    hopper("repeats Stream-K to the bit, eager and compiled", function()
      local a, b = tp.randn({ 16384, 768 }):bfloat16():t(), tp.randn({ 16384, 1280 }):bfloat16()
      local config = configs.merge(BASE, { tile_scheduler = "stream_k", cluster = { 2, 1, 1 }, out = "float32" })
      local function product(left, right) return gemm.matmul(left, right, config) end
      local first, compiled = product(a, b), tp.compile(product)
      for _ = 1, 5 do
        assert.identical(product(a, b), first)
        assert.identical(compiled(a, b), first)
      end
    end)

    hopper("serves large untuned products in compiled functions", function()
      for _, n in ipairs({ 2304, 2312 }) do
        local a, w, bias = matrix(4500, 520, "bfloat16"), matrix(n, 520, "bfloat16"), matrix(1, n, "bfloat16")[1]
        assert.identical(tp.compile(tp.linear)(a, w, bias), tp.linear(a:float(), w:float(), bias:float()):bfloat16())
      end
    end)

    hopper("is tuned without disturbing random numbers or memory", function()
      local function tune()
        local options = { configs = { BASE }, seconds = 1e-3, save = false, quiet = true }
        return gemm.tune({ m = 256, n = 256, k = 256 }, options)
      end
      tp.seed(1)
      local expected = tp.rand({ 4 })
      tp.seed(1)
      assert.matches("cuBLASLt .* 100%%", tostring(tune()))
      assert.identical(tp.rand({ 4 }), expected)
      assert.leaks_nothing(tune)
    end)

    hopper("serves matmul once it is the saved winner, in later processes too", function()
      local function run(code)
        local prologue = [[local tp = require "taper"; tp.set_default_device("cuda")
          local problem, config = {m = 256, n = 512, k = 8192, b_layout = "row"}, {tile = {128, 64, 64}}
          local a, b = tp.randn({256, 8192}):bfloat16(), tp.randn({8192, 512}):bfloat16() ]]
        return { support.command, "-e", prologue .. code }
      end
      local cache = "TAPER_CACHE_DIR=" .. support.folder()
      local save = [[config.b_layout = "row"; print(tp.gemm.saved(problem)); tp.gemm.save(problem, config)]]
      assert.equal("nil\n", (support.run({ "env", cache, unpack(run(save)) })))
      local use = [[local ours = tp.gemm.matmul(a, b, config)
        print(tp.gemm.saved(problem).tile[2], a:matmul(b):equal(ours), tp.compile(tp.matmul)(a, b):equal(ours))
        tp.gemm.save(problem, nil); print(tp.gemm.saved(problem))]]
      assert.equal("64\ttrue\ttrue\nnil\n", (support.run({ "env", cache, unpack(run(use)) })))
    end)
  end)
end)
