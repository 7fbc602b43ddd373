-- Stand-ins for NVIDIA's libraries, so that specs need no GPU. The environment gives their versions: MOCK_DRIVER,
-- MOCK_GPUS, MOCK_ARCH, MOCK_CUBLAS and MOCK_CUDNN. A function that is not written out here succeeds and does nothing.
local fs = require "taper.io.fs"
local support = require "spec.support"

local stand_ins = {}

local PRELUDE = [[
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static int number(const char *name) { return getenv(name) ? atoi(getenv(name)) : 0; }
]]

-- Only the last GPU has memory. It reads as zeros. Modules fail to load with the code MOCK_LOAD_ERROR. The clock is
-- `mock_ms`, and a kernel takes 50 microseconds of it.
local DRIVER = [[
int cuDriverGetVersion(int *version) { return *version = number("MOCK_DRIVER"), 0; }
int cuDeviceGetCount(int *count) { return *count = number("MOCK_GPUS"), 0; }
int cuDeviceGetAttribute(int *value, int which) {
    return *value = which == 75 ? number("MOCK_ARCH") / 10 : which == 76 ? number("MOCK_ARCH") % 10 : 200000, 0;
}
static long current;
long mock_uploaded;
double mock_ms;
int cuDeviceGet(int *device, int index) { return *device = index, 0; }
int cuDevicePrimaryCtxRetain(long *context, int device) { return *context = 100 + device, 0; }
int cuCtxGetCurrent(long *context) { return *context = current, 0; }
int cuCtxSetCurrent(long context) { return current = context, 0; }
int cuMemAlloc_v2(void **memory, size_t bytes) {
    return *memory = aligned_alloc(512, bytes + 511 & ~511), current != 99 + number("MOCK_GPUS");
}
int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t bytes) { return mock_uploaded += bytes, 0; }
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t bytes) { return memset(to, 0, bytes), 0; }
int cuMemAllocHost_v2(void **memory, size_t bytes) { return *memory = malloc(bytes), 0; }
int cuMemsetD32Async(void *memory, int value, size_t count) { return printf("fill %zu with %d\n", count, value), 0; }
int cuModuleLoadData(void) { return number("MOCK_LOAD_ERROR"); }
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks) { return *blocks = 1, 0; }
int cuOccupancyMaxActiveClusters(int *clusters) { return *clusters = 1, 0; }
int cuLaunchKernelEx(void) { return mock_ms += 0.05, 0; }
int cuGetErrorName(int error, const char **name) { return *name = "CUDA_ERROR_UNSUPPORTED_PTX_VERSION", 0; }
int cuEventCreate(double **event) { return *event = calloc(1, sizeof **event), 0; }
int cuEventRecord(double *event) { return *event = mock_ms, 0; }
int cuEventElapsedTime(float *ms, double *start, double *end) { return *ms = *end - *start, 0; }
]]

-- Algorithm i takes the i-th of the microseconds in MOCK_TIMES, and fails if that is 0.
local CUBLASLT = [[
extern double mock_ms;
long cublasLtGetVersion(void) { return number("MOCK_CUBLAS"); }
const char *cublasLtGetStatusString(void) { return "no such luck"; }
int cublasLtMatmulAlgoGetHeuristic(long a, long b, long c, long d, long e, long f, long g, int wanted,
                                   long (*results)[12], int *count) {
    char *times = getenv("MOCK_TIMES");
    for (*count = 0; *count < wanted && *times; ++*count) results[*count][0] = strtol(times, &times, 10);
    return 0;
}
long mock_last;
int cublasLtMatmul(long a, long b, long c, long d, long e, long f, long g, long h, long i, long j, long k, long l,
                   long *algorithm) {
    return mock_ms += 1e-3 * (mock_last = *algorithm), !*algorithm;
}
]]

-- It has one engine for every graph, saves no plan, and says when a graph has a padding mask and when one runs.
local CUDNN = [[
#include <cudnn_graph.h>
size_t cudnnGetVersion(void) { return number("MOCK_CUDNN"); }
cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, void **made) { return *made = made, 0; }
cudnnStatus_t cudnnBackendGetAttribute(void *source, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                                       int64_t room, int64_t *count, void *values) {
    return *count = name == CUDNN_ATTR_ENGINEHEUR_RESULTS, 0;
}
cudnnStatus_t cudnnBackendSetAttribute(void *target, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                                       int64_t count, const void *values) {
    if (name == CUDNN_ATTR_POINTWISE_MODE && *(int *)values == CUDNN_POINTWISE_LOGICAL_AND) puts("padding mask");
    return 0;
}
cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, void *plan, void *pack) { return puts("run"), 0; }
]]

local function build(folder, name, source, listed_in, ...)
  local stubs = {}
  for listed in fs.read("core/backends/cuda/" .. listed_in):gmatch("X%((cu%w+)%)") do
    for _, symbol in ipairs({ listed, listed .. "_v2" }) do
      stubs[#stubs + 1] = not source:find(symbol .. "(", 1, true) and "int " .. symbol .. "(void) { return 0; }" or nil
    end
  end
  local path = folder .. "/" .. name
  fs.write(path .. ".c", PRELUDE .. source)
  fs.write(path .. ".stubs.c", table.concat(stubs, "\n"))
  support.succeed({ "cc", "-w", "-shared", "-fPIC", path .. ".c", path .. ".stubs.c", "-o", path, ... })
end

local folder

---Runs Lua code on the stand-ins and gives its output. By default there is one GPU of 9.0, with CUDA 13.
function stand_ins.run(environment, code)
  if not folder or not fs.kind(folder) then
    folder = support.folder()
    build(folder, "libcuda.so.1", DRIVER, "driver/driver.h", "-Wl,-soname,libcuda.so.1")
    build(folder, "libcublasLt.so.13", CUBLASLT, "libraries/cublaslt.c", folder .. "/libcuda.so.1")
    if require("taper").cuda.version("cudnn") then
      local toolkit = os.getenv("CUDA_HOME") or os.getenv("CUDA_PATH") or "/usr/local/cuda"
      build(folder, "libcudnn.so.9", CUDNN, "libraries/cudnn.c", "-I" .. toolkit .. "/include")
    end
  end
  local command = { "env", "LD_LIBRARY_PATH=" .. folder .. ":" .. (os.getenv("LD_LIBRARY_PATH") or ""),
    "MOCK_DRIVER=13000", "MOCK_GPUS=1", "MOCK_ARCH=90", "MOCK_CUBLAS=130000", "MOCK_CUDNN=91900", "MOCK_TIMES=100" }
  for name, value in pairs(environment) do
    command[#command + 1] = name .. "=" .. value
  end
  for _, word in ipairs({ support.command, "-e", code }) do
    command[#command + 1] = word
  end
  return (support.run(command))
end

return stand_ins
