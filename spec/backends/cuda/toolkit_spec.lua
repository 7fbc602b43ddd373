-- How Taper meets drivers and compilers of other versions. The drivers here are mocks, so no GPU is needed.
local ffi = require "ffi"
local core = require "taper.internal.core"
local fs = require "taper.io.fs"
local support = require "spec.support"
local tp = require "taper"

local DRIVER = [[
#include <stdlib.h>
static int number(const char *name) { return atoi(getenv(name)); }
int cuDriverGetVersion(int *version) { return *version = number("MOCK_DRIVER"), 0; }
int cuDeviceGetCount(int *count) { return *count = number("MOCK_GPUS"), 0; }
int cuDeviceGetAttribute(int *value, int which) {
    return *value = which == 75 ? number("MOCK_ARCH") / 10 : which == 76 ? number("MOCK_ARCH") % 10 : 200000, 0;
}
static long current;
int cuDeviceGet(int *device, int index) { return *device = index, 0; }
int cuDevicePrimaryCtxRetain(long *context, int device) { return *context = 100 + device, 0; }
int cuCtxGetCurrent(long *context) { return *context = current, 0; }
int cuCtxSetCurrent(long context) { return current = context, 0; }
int cuMemAlloc_v2(void **memory, size_t bytes) { return *memory = malloc(bytes), current != 99 + number("MOCK_GPUS"); }
int cuMemAllocHost_v2(void **memory, size_t bytes) { return *memory = malloc(bytes), 0; }
int cuModuleLoadData(void) { return 222; }
int cuGetErrorName(int error, const char **name) { return *name = "CUDA_ERROR_UNSUPPORTED_PTX_VERSION", 0; }
]]

---A folder with a libcuda.so.1 whose other functions succeed and do nothing.
local function mock_driver()
  local lines = { DRIVER }
  for name in fs.read("core/backends/cuda/driver/driver.h"):gmatch("X%((cu%w+)%)") do
    for _, versioned in ipairs({ name, name .. "_v2" }) do
      if not DRIVER:find(versioned .. "(", 1, true) then
        lines[#lines + 1] = ("int %s(void) { return 0; }"):format(versioned)
      end
    end
  end
  local folder = support.folder({ ["driver.c"] = table.concat(lines, "\n") })
  local command = { "cc", "-shared", "-fPIC", folder .. "/driver.c", "-o", folder .. "/libcuda.so.1" }
  assert.same({ "", 0 }, { support.run(command) })
  return folder
end

local function target(arch)
  local name = core.C.tp_cuda_target_name(arch)
  return name ~= nil and ffi.string(name) or nil
end

describe("the CUDA toolkit", function()
  local nvrtc, why = tp.cuda.version("nvrtc")
  why = why or (select(2, tp.cuda.is_available()) or ""):match(".*no CUDA support.*")
  if why then return pending(why) end

  local folder
  lazy_setup(function() folder = mock_driver() end)

  ---Only the last of the GPUs has memory.
  local function run_on(driver, gpus, arch, script)
    local path = folder .. ":" .. (os.getenv("LD_LIBRARY_PATH") or "")
    return (support.run({ "env", "LD_LIBRARY_PATH=" .. path, "MOCK_DRIVER=" .. driver, "MOCK_GPUS=" .. gpus,
      "MOCK_ARCH=" .. arch, support.command, "-e", script or "print(tp.tensor({ 1 }, { device = 'cuda' }) + 1)" }))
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
