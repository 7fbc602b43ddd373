/* The driver's functions, and the state of each open GPU. Files that include this are left out of a build without the
 * toolkit's headers. */
#ifndef TP_CUDA_DRIVER_H
#define TP_CUDA_DRIVER_H

#include "backends/cuda/driver/code.h"
#include "backends/cuda/driver/toolkit.h"

#include <cuda.h>

/* Only functions that every driver of CUDA 12 has. Recent headers name a later version of this one. */
#undef cuEventElapsedTime
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end); /* NOLINT(*redundant-declaration) */

/* clang-format off */
#define TP_DRIVER_FUNCTIONS(X)                                                                                         \
    X(cuInit) X(cuGetErrorName) X(cuGetErrorString)                                                                    \
    X(cuDeviceGet) X(cuDeviceGetCount) X(cuDeviceGetName) X(cuDeviceGetAttribute) X(cuDevicePrimaryCtxRetain)          \
    X(cuCtxGetCurrent) X(cuCtxSetCurrent)                                                                              \
    X(cuMemAlloc) X(cuMemFree) X(cuMemAllocHost) X(cuMemGetInfo)                                                       \
    X(cuMemcpyHtoDAsync) X(cuMemcpyDtoHAsync) X(cuMemcpyDtoDAsync) X(cuMemsetD8Async) X(cuMemsetD32Async)              \
    X(cuStreamCreate) X(cuStreamSynchronize) X(cuStreamWaitEvent) X(cuStreamBeginCapture) X(cuStreamEndCapture)        \
    X(cuStreamIsCapturing)                                                                                             \
    X(cuEventCreate) X(cuEventDestroy) X(cuEventRecord) X(cuEventQuery) X(cuEventSynchronize) X(cuEventElapsedTime)    \
    X(cuModuleLoadData) X(cuModuleUnload) X(cuModuleGetFunction) X(cuFuncSetAttribute)                                 \
    X(cuOccupancyMaxActiveBlocksPerMultiprocessor) X(cuLaunchKernelEx)                                                 \
    X(cuOccupancyMaxActiveClusters) X(cuTensorMapEncodeTiled)                                                          \
    X(cuGraphInstantiateWithFlags) X(cuGraphExecUpdate) X(cuGraphLaunch) X(cuGraphDestroy) X(cuGraphExecDestroy)
/* clang-format on */

typedef struct {
    TP_DRIVER_FUNCTIONS(TP_FUNCTION_FIELD)
} tp_cuda_driver;

/* Filled once a device has been counted. */
extern tp_cuda_driver tp_driver;

/* Sets the error for a result other than success, after `what`. */
tp_status tp_cuda_fail(CUresult result, const char *what);
static inline tp_status tp_cuda_check(CUresult result, const char *what) {
    return result ? tp_cuda_fail(result, what) : TP_OK;
}
/* Calls a function of the driver, and gives a tp_status. */
#define TP_DRIVER(name, ...) tp_cuda_check(tp_driver.name(__VA_ARGS__), #name)

typedef struct {
    CUdevice handle;
    CUcontext context;    /* the primary one, which other libraries in the process share */
    CUstream stream;      /* the current one */
    bool captured_branch; /* the latest capture has a conditional node, whose body CUDA restricts */
} tp_gpu;

extern tp_gpu tp_gpus[TP_DEVICES_PER_TYPE];
static inline tp_gpu *tp_gpu_of(tp_device device) { return &tp_gpus[device - TP_CUDA]; }

typedef struct {
    bool switched;
    CUcontext before;
} tp_cuda_visit;

tp_cuda_visit tp_cuda_enter(tp_device device);
void tp_cuda_leave(const tp_cuda_visit *visit);
/* Makes an open device current until the end of the enclosing block. */
#define TP_ON_DEVICE(device)                                                                                           \
    __attribute__((cleanup(tp_cuda_leave), unused)) const tp_cuda_visit visit_ = tp_cuda_enter(device)

/* ---- Entries of the backend's table ---- */

int tp_cuda_count(void);
tp_status tp_cuda_open(tp_device device);
tp_status tp_cuda_allocate(tp_device device, int64_t bytes, void **data);
void tp_cuda_free(tp_device device, void *data);
tp_status tp_cuda_upload(tp_device device, void *data, const void *host, int64_t bytes);
tp_status tp_cuda_download(tp_device device, void *host, const void *data, int64_t bytes);
tp_status tp_cuda_copy(tp_device device, void *target, const void *source, int64_t bytes);
tp_status tp_cuda_synchronize(tp_device device);
tp_status tp_cuda_fetch_begin(tp_device device, const void *data, int bytes, void **ticket);
bool tp_cuda_fetch_ready(tp_device device, void *ticket);
tp_status tp_cuda_fetch_end(tp_device device, void *ticket, void *host, int bytes);
tp_status tp_cuda_prepare_branch(tp_device device);
tp_status tp_cuda_branch(const tp_call *call, tp_status (*work)(const tp_call *call));

#endif
