/* Opening the driver and its devices. */
#include "backends/cuda/driver/driver.h"

tp_cuda_driver tp_driver;
tp_gpu tp_gpus[TP_DEVICES_PER_TYPE];

static void *library;
static int release; /* of CUDA that the driver supports: 13000 for 13.0 */

static tp_status open_library(void) {
    static const char *const names[] = {"libcuda.so.1", NULL};
    if (release) return TP_OK;
    library = tp_library_open(names, "cuda: the NVIDIA driver was not found. It needs an NVIDIA GPU with driver 525 "
                                     "or later, which a container must be given too");
    if (!library) return tp_failure();
    __typeof__(cuDriverGetVersion) *get_version = NULL;
    TP_TRY(tp_library_symbol(library, "cuDriverGetVersion", &get_version));
    if (get_version(&release) || !release)
        return tp_fail(TP_UNAVAILABLE, "cuda: libcuda.so.1 is the toolkit's stub, not the NVIDIA driver");
    return TP_OK;
}

tp_status tp_cuda_driver_version(int version[3]) {
    TP_TRY(open_library());
    memcpy(version, (int[]){release / 1000, release % 1000 / 10, 0}, 3 * sizeof *version);
    return TP_OK;
}

tp_status tp_cuda_driver_symbol(const char *name, void *target) {
    TP_TRY(open_library());
    return tp_library_symbol(library, name, target);
}

static tp_status start_driver(int *count) {
    static const char *const names[] = {TP_DRIVER_FUNCTIONS(TP_FUNCTION_NAME)};
    int version[3];
    TP_TRY(tp_cuda_driver_version(version));
    if (version[0] < 12)
        return tp_fail(TP_UNAVAILABLE, "cuda: the NVIDIA driver supports CUDA %d.%d; update it to one for 12 or later",
                       version[0], version[1]);
    TP_TRY(tp_cuda_find_functions(library, TP_LENGTH(names), names, &tp_driver));
    CUresult result = tp_driver.cuInit(0);
    if (!result) result = tp_driver.cuDeviceGetCount(count);
    if (result == CUDA_ERROR_NO_DEVICE || (!result && !*count))
        return tp_fail(TP_UNAVAILABLE, "cuda: the NVIDIA driver sees no GPU%s",
                       getenv("CUDA_VISIBLE_DEVICES") ? "; check CUDA_VISIBLE_DEVICES" : "");
    if (!tp_cuda_check(result, "starting the NVIDIA driver")) return TP_OK;
    return tp_fail(TP_UNAVAILABLE, "%s", tp_last_error());
}

int tp_cuda_count(void) {
    static int count;
    if (!count && start_driver(&count)) count = 0;
    return (int)tp_min(count, TP_CUDA_OFFLINE - TP_CUDA);
}

/* ---- Errors ---- */

static bool is_fatal(CUresult result) {
    return result == CUDA_ERROR_ILLEGAL_ADDRESS || result == CUDA_ERROR_ASSERT ||
           (result >= CUDA_ERROR_HARDWARE_STACK_ERROR && result <= CUDA_ERROR_LAUNCH_FAILED);
}

tp_status tp_cuda_fail(CUresult result, const char *what) {
    const char *name = NULL, *text = NULL;
    tp_driver.cuGetErrorName(result, &name);
    tp_driver.cuGetErrorString(result, &text);
    return tp_fail(result == CUDA_ERROR_OUT_OF_MEMORY ? TP_OUT_OF_MEMORY : TP_FAILED, "cuda: %s: %s (%s)%s", what,
                   text ? text : "an unknown error", name ? name : tp_brief("%d", result),
                   is_fatal(result) ? ". A kernel faulted, and CUDA cannot recover: this process can no longer use the "
                                      "GPU. Run it again under compute-sanitizer to find the access"
                                    : "");
}

/* ---- Devices ---- */

/* To the CUDA runtime, a thread with no context is on the first device. So that one may stay current, which saves two
 * calls on every launch. */
tp_cuda_visit tp_cuda_enter(tp_device device) {
    CUcontext context = tp_gpu_of(device)->context, before = NULL;
    tp_driver.cuCtxGetCurrent(&before);
    if (before == context) return (tp_cuda_visit){0};
    tp_driver.cuCtxSetCurrent(context);
    return (tp_cuda_visit){before || device != TP_CUDA, before};
}

void tp_cuda_leave(const tp_cuda_visit *visit) {
    if (visit->switched) tp_driver.cuCtxSetCurrent(visit->before);
}

static int attribute(const tp_gpu *gpu, CUdevice_attribute which) {
    int value = 0;
    tp_driver.cuDeviceGetAttribute(&value, which, gpu->handle);
    return value;
}

tp_status tp_cuda_open(tp_device device) {
    tp_gpu *gpu = tp_gpu_of(device);
    if (gpu->stream) return TP_OK;
    TP_TRY(TP_DRIVER(cuDeviceGet, &gpu->handle, device - TP_CUDA));
    tp_cuda_target target = {10 * attribute(gpu, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                                 attribute(gpu, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
                             attribute(gpu, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
                             attribute(gpu, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
                             attribute(gpu, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)};
    if (target.arch < 80)
        return tp_fail(TP_UNAVAILABLE, "%s has compute capability %d.%d, and Taper needs 8.0 or later",
                       tp_device_name(device), target.arch / 10, target.arch % 10);
    tp_cuda_set_target(device, target);
    if (!gpu->context) TP_TRY(TP_DRIVER(cuDevicePrimaryCtxRetain, &gpu->context, gpu->handle));
    TP_ON_DEVICE(device);
    return TP_DRIVER(cuStreamCreate, &gpu->stream, CU_STREAM_NON_BLOCKING);
}

tp_status tp_cuda_ready(tp_device device) {
    if (device < TP_CUDA || device >= TP_CUDA_OFFLINE)
        return tp_fail(TP_INVALID, "cuda: %s is not a GPU", tp_device_name(device));
    return tp_device_ready(device);
}

tp_status tp_cuda_describe(tp_device device, tp_cuda_properties *properties) {
    TP_TRY(tp_cuda_ready(device));
    TP_ON_DEVICE(device);
    const tp_gpu *gpu = tp_gpu_of(device);
    const tp_cuda_target *target = tp_cuda_target_of(device);
    size_t available = 0, total = 0;
    TP_TRY(TP_DRIVER(cuMemGetInfo, &available, &total));
    *properties = (tp_cuda_properties){
        .arch = target->arch,
        .sm_count = target->sm_count,
        .threads_per_sm = attribute(gpu, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR),
        .registers_per_sm = attribute(gpu, CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR),
        .shared_per_block = target->shared_per_block,
        .shared_per_sm = target->shared_per_sm,
        .l2_bytes = attribute(gpu, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE),
        .clock_khz = attribute(gpu, CU_DEVICE_ATTRIBUTE_CLOCK_RATE),
        .memory_clock_khz = attribute(gpu, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE),
        .memory_bus_bits = attribute(gpu, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH),
        .total_bytes = (int64_t)total,
        .free_bytes = (int64_t)available,
    };
    return TP_DRIVER(cuDeviceGetName, properties->name, sizeof properties->name, gpu->handle);
}
