local arguments = require "taper.internal.arguments"
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local gemm = tp.gemm

describe("gemm.tune", function()
  it("names what is wrong with a problem or an option", function()
    local problem = { m = 64, n = 64, k = 64 }
    assert.error_matches(function() gemm.tune({ m = 64, n = 64 }) end, "k must be a whole number")
    assert.error_matches(function() gemm.tune({ m = 0, n = 64, k = 64 }) end, "m must be positive")
    assert.error_matches(function() gemm.tune(problem, { seconds = 0 }) end, "seconds must be")
    assert.error_matches(function() gemm.tune(problem, { configs = "all" }) end, "a list of configs")
    assert.error_matches(function() gemm.tune(arguments.merged(problem, { device = "cpu" })) end, "cpu is not a GPU")
  end)

  it("refuses a config that contradicts the problem, a list with a hole and a surplus argument", function()
    local problem, tile = { m = 64, n = 64, k = 64 }, { 128, 64, 64 }
    assert.error_matches(function() gemm.save(problem, { tile = tile, b_layout = "row" }) end, "config's b_layout")
    assert.error_matches(function() gemm.save(problem, { tile = tile, a = "float16" }) end, "config's a,")
    assert.error_matches(function() gemm.save(problem, { tile = { 128, 64, 64, k = 32 } }) end, 'has the key "k"')
    assert.error_matches(function() gemm.candidates(problem, { seconds = 1 }) end, "takes %(problem%)")
  end)

  testing.on_device("cuda", function()
    local hopper = tp.cuda.properties().arch == 90 and it or pending

    hopper("disturbs neither random numbers nor memory", function()
      local function tune()
        local options = { configs = { { tile = { 128, 64, 64 } } }, seconds = 1e-3, save = false, quiet = true }
        return gemm.tune({ m = 256, n = 256, k = 256 }, options)
      end
      tp.seed(1)
      local expected = tp.rand({ 4 })
      tp.seed(1)
      assert.matches("cuBLASLt .* 100%%", tostring(tune()))
      assert.identical(tp.rand({ 4 }), expected)
      assert.leaks_nothing(tune)
    end)

    hopper("leaves a saved winner to matmul, in later processes too", function()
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
