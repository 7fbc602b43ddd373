-- What Taper asks of cuDNN and cuBLASLt in each of their releases, and how it tunes. They are stand-ins, so no GPU is
-- needed, and nothing is computed.
local stand_ins = require "spec.backends.cuda.stand_ins"
local support = require "spec.support"
local tp = require "taper"

local why = select(2, tp.cuda.version("nvrtc"))
  or (select(2, tp.cuda.is_available()) or ""):match(".*no CUDA support.*")

describe("attention through cuDNN", function()
  local missing = why or select(2, tp.cuda.version("cudnn"))
  if missing then return pending(missing) end

  local function attend(release, queries, keys, prologue, arch)
    return stand_ins.run({ MOCK_CUDNN = release, MOCK_ARCH = arch }, (prologue or "") .. ([[
      local function leaf(length)
        return tp.empty({ 2, 1, length, 64 }, { dtype = "bfloat16", device = "cuda", requires_grad = true })
      end
      local q, k = leaf(%d), leaf(%d)
      local y, why = require("taper.cuda.attention").fused(q, k, k, { causal = true })
      if y then y:backward(y:detach()) else print(why) end]]):format(queries, keys))
  end

  it("clears the sum of dQ before 9.6", function()
    assert.equal("run\nfill 16384 with 0\nrun\n", attend(90501, 128, 128))
    assert.equal("run\nrun\n", attend(90600, 128, 128))
  end)

  it("masks a partial tile of keys in backward, up to 9.15.0", function()
    local lengths = "run\nfill 2 with 30\nfill 2 with 70\nrun\n"
    assert.equal("padding mask\npadding mask\n" .. lengths, attend(90900, 30, 70))
    assert.equal("padding mask\n" .. lengths, attend(91500, 30, 70))
    assert.equal("run\nrun\n", attend(91500, 30, 256))
    assert.equal("run\nrun\n", attend(91501, 30, 70))
  end)

  it("declines what a release gets wrong, and names one that does not", function()
    local deterministic = "tp.deterministic(true) "
    assert.matches("install 9.10.2 or later", attend(91000, 128, 128))
    assert.matches("install 9.10.2 or later", attend(91001, 128, 128))
    assert.matches("one query needs cuDNN 9.10.2", attend(90900, 1, 128))
    assert.matches("capability 10 needs cuDNN 9.18", attend(91701, 128, 128, deterministic, 100))
    assert.equal("run\nrun\n", attend(91002, 1, 128))
    assert.equal("run\nrun\n", attend(91701, 128, 128, deterministic, 90))
    assert.equal("run\nrun\n", attend(91800, 128, 128, deterministic, 100))
  end)
end)

describe("cuBLASLt", function()
  if why then return pending(why) end

  it("multiplies FP8 on compute capability 8.9 from 12.1.3", function()
    local script = [[local C = require("taper.internal.core").C; print(C.tp_has_fp8_products(C.TP_CUDA, false))]]
    assert.equal("false\n", stand_ins.run({ MOCK_ARCH = 89, MOCK_CUBLAS = 120102 }, script))
    assert.equal("true\n", stand_ins.run({ MOCK_ARCH = 89, MOCK_CUBLAS = 120103 }, script))
    assert.equal("true\n", stand_ins.run({ MOCK_ARCH = 90, MOCK_CUBLAS = 120001 }, script))
  end)

  ---Prints the microseconds of the algorithm that one product then uses.
  local function tuned(times, cache)
    return stand_ins.run({ TAPER_TUNE = 1, MOCK_TIMES = times, TAPER_CACHE_DIR = cache or support.folder() }, [[
      local ffi, x = require "ffi", tp.empty({ 64, 64 }, { device = "cuda" })
      x:matmul(x)
      ffi.cdef "long mock_last;"
      print(tonumber(ffi.load("libcublasLt.so.13").mock_last))]])
  end

  it("is tuned to its fastest algorithm that runs, in later processes too", function()
    local cache = support.folder()
    assert.matches("candidate 6 of 7 takes 50.0 us, the first 900.0 us\n50\n$", tuned("900 0 80 70 60 50 90", cache))
    assert.equal("50\n", tuned("900 10", cache))
  end)

  it("races our kernel in gemm.tune, which saves whichever wins", function()
    local script = [[local problem = { m = 256, n = 256, k = 256 }
      local tuning = tp.gemm.tune(problem, { configs = { { tile = { 128, 64, 64 } } }, seconds = 1e-3, quiet = true })
      local saved = tp.gemm.saved(problem)
      local times = ("%.0f %.0f"):format(1e6 * tuning.timings[1].seconds, 1e6 * tuning.library.seconds)
      print(times, saved and saved.tile[2])]]
    local cache = support.folder()
    assert.equal("50 80\t64\n", stand_ins.run({ MOCK_TIMES = 80, TAPER_CACHE_DIR = cache }, script))
    assert.equal("30 30\tnil\n", stand_ins.run({ MOCK_TIMES = 30, TAPER_CACHE_DIR = cache }, script))
  end)

  it("keeps its own choice in a near tie, and fails if no algorithm runs", function()
    assert.matches("candidate 1 of 2 .*\n200\n$", tuned("200 199"))
    assert.matches("cuBLASLt: no such luck", tuned("0 0"))
  end)
end)

describe("amp.unscale_ on a GPU", function()
  if why then return pending(why) end

  it("uploads its table again only when a training loop's gradients have moved", function()
    local output = stand_ins.run({}, [[
      local ffi = require "ffi"
      ffi.cdef "long mock_uploaded;"
      tp.set_default_device("cuda")
      local driver, model, x = ffi.load("libcuda.so.1"), nn.Linear(8, 8), tp.empty({ 4, 8 })
      local found, inverse = tp.empty({ 1 }), tp.empty({ 1 })
      local function step()
        model(x):sum():backward()
        local before = driver.mock_uploaded
        amp.unscale_({ model.weight.grad, model.bias.grad }, found, inverse)
        io.write(tonumber(driver.mock_uploaded - before), " ")
        model:zero_grad()
      end
      for _ = 1, 4 do tp.scope(step) end
      tp.scope(function() model.weight.grad = tp.empty({ 9, 8 }):narrow(1, 2, 8); step() end)]])
    assert.matches("^32 %d+ 0 0 32 $", output)
  end)
end)
