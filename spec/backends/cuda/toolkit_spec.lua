-- How Taper meets drivers and compilers of other versions. The drivers here are stand-ins, so no GPU is needed.
local ffi = require "ffi"
local core = require "taper.internal.core"
local stand_ins = require "spec.backends.cuda.stand_ins"
local support = require "spec.support"
local tp = require "taper"

local function target(arch)
  local name = core.C.tp_cuda_target_name(arch)
  return name ~= nil and ffi.string(name) or nil
end

describe("the CUDA toolkit", function()
  local nvrtc, why = tp.cuda.version("nvrtc")
  why = why or (select(2, tp.cuda.is_available()) or ""):match(".*no CUDA support.*")
  if why then return pending(why) end

  local function run_on(driver, gpus, arch, script)
    return stand_ins.run({ MOCK_DRIVER = driver, MOCK_GPUS = gpus, MOCK_ARCH = arch, MOCK_LOAD_ERROR = 222 },
      script or "print(tp.tensor({ 1 }, { device = 'cuda' }) + 1)")
  end

  it("compiles to CUBIN for a GPU that NVRTC knows, else to PTX for the newest before it", function()
    assert.same({ "sm_80", "sm_90", "compute_90" }, { target(80), target(90), target(95) })
    local newest = tonumber(target(990):match("^compute_(%d+)$"))
    assert.equal("sm_" .. newest, target(newest))
    assert.is_nil(target(10))
  end)

  it("gives both versions when the driver cannot load the code", function()
    local wanted = "UNSUPPORTED_PTX_VERSION%%)%%. NVRTC [%%d.]+ compiled it to %s, and the driver supports CUDA %s"
    assert.matches(wanted:format("PTX for compute_%d+", "99%.0\n"), run_on(99000, 1, 990))
    local advice = nvrtc == "12.0" and "" or ": update the driver"
    assert.matches(wanted:format("CUBIN for sm_80", "12%.0" .. advice), run_on(12000, 1, 80))
  end)

  it("works on the tensor's device and puts the caller's back, also after an error", function()
    assert.equal("100\t100\n", run_on(13000, 2, 90, [[
      local ffi = require "ffi"
      ffi.cdef "int cuCtxSetCurrent(long); int cuCtxGetCurrent(long *);"
      local driver, contexts = ffi.load("libcuda.so.1"), ffi.new("long[2]")
      driver.cuCtxSetCurrent(100)
      local x = tp.tensor({ 1 }, { device = "cuda:1" })
      driver.cuCtxGetCurrent(contexts)
      assert(not pcall(x.neg, x))
      driver.cuCtxGetCurrent(contexts + 1)
      print(tonumber(contexts[0]), tonumber(contexts[1]))]]))
  end)

  it("says what it needs when there is no driver", function()
    local path = "LD_LIBRARY_PATH=" .. support.folder({ ["libcuda.so.1"] = "" })
    local output = support.run({ "env", path, support.command, "-e", "tp.ones({ 1 }, { device = 'cuda' })" })
    assert.matches("driver was not found. It needs an NVIDIA GPU with driver 525 or later", output)
  end)

  it("says which piece is too old or missing", function()
    assert.matches("driver supports CUDA 11.8; update it", run_on(11080, 1, 90))
    assert.matches("driver sees no GPU", run_on(13000, 0, 90))
    assert.matches("cuda:0 has compute capability 7.5, and Taper needs 8.0", run_on(13000, 1, 75))
    assert.matches("the toolkit's stub", run_on(0, 1, 90))
  end)
end)

describe("a toolkit from conda", function()
  local function environment()
    local include = "targets/" .. (jit.arch == "arm64" and "sbsa" or "x86_64") .. "-linux/include/"
    return support.folder({ [include .. "cuda.h"] = "", [include .. "cublasLt.h"] = "",
      [include .. "mine.h"] = "#define MINE 1", ["include/cudnn_graph.h"] = "" })
  end

  it("gives make its headers", function()
    local makefile = "include core/backends/cuda/cuda.mk\n"
      .. "all: ; @$(CC) $(TP_CFLAGS) -M -include cuda.h -x c /dev/null; echo $(WITH_CUDA) $(WITH_CUDNN)\n"
    local home = environment()
    local output = support.succeed({ "env", "MAKEFLAGS=", "make", "-s", "-f", support.file("Makefile", makefile),
      "CUDA_HOME=" .. home, "SOURCES=/dev/null" })
    assert.truthy(output:find(home .. "/targets/", 1, true), output)
    assert.matches("\nyes yes\n$", output)
  end)

  if not tp.cuda.version("nvrtc") then return end

  it("gives tp.kernel its headers", function()
    local script = [[print(tp.kernel({ name = "f", target = "sm_90",
      source = "#include <mine.h>\n__global__ void f(int *x) { *x = MINE; }" }).name)]]
    assert.equal("f\n", support.succeed({ "env", "CUDA_HOME=" .. environment(), support.command, "-e", script }))
  end)
end)
