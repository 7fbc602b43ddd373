/* Loading compiled code, and launching it. */
#include "backends/cuda/driver/driver.h"

static tp_status refused_code(CUresult result, const tp_cuda_code *code) {
    tp_status status = tp_cuda_fail(result, tp_brief("loading %s", code->name));
    int driver[3], nvrtc[3];
    if (status == TP_OUT_OF_MEMORY || tp_cuda_driver_version(driver) || tp_nvrtc_version(nvrtc)) return status;
    bool older = driver[0] * 100 + driver[1] < nvrtc[0] * 100 + nvrtc[1];
    return tp_fail(status, "%s. NVRTC %d.%d compiled it to %s for %s, and the driver supports CUDA %d.%d%s",
                   tp_last_error(), nvrtc[0], nvrtc[1], code->cubin ? "CUBIN" : "PTX", code->target, driver[0],
                   driver[1], older ? ": update the driver, or use a toolkit of its version" : "");
}

tp_status tp_cuda_allow_shared(const tp_cuda_function *function, int shared_bytes) {
    TP_ON_DEVICE(function->device);
    CUresult result =
        tp_driver.cuFuncSetAttribute(function->handle, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes);
    if (result != CUDA_ERROR_INVALID_VALUE) return tp_cuda_check(result, "cuFuncSetAttribute");
    return tp_fail(TP_INVALID, "cuda: a kernel asks for %d bytes of dynamic shared memory, and a block has %d in all",
                   shared_bytes, tp_cuda_target_of(function->device)->shared_per_block);
}

/* Looking the function up also finishes a lazy load, which is best kept out of a capture. */
static tp_status load(tp_cuda_function *function, const tp_cuda_code *code, int threads, int shared_bytes) {
    TP_ON_DEVICE(function->device);
    void *aligned = code->cubin ? tp_calloc(code->cubin_bytes, 1) : NULL; /* the driver reads it as ELF, in place */
    if (code->cubin && !aligned) return TP_OUT_OF_MEMORY;
    CUmodule module = NULL;
    CUfunction handle = NULL;
    CUresult result =
        tp_driver.cuModuleLoadData(&module, aligned ? memcpy(aligned, code->cubin, code->cubin_bytes) : code->ptx);
    function->module = result ? NULL : module;
    if (!result) result = tp_driver.cuModuleGetFunction(&handle, module, code->name);
    free(aligned);
    if (result == CUDA_ERROR_NOT_FOUND)
        return tp_fail(TP_INVALID, "cuda: the source defines no extern \"C\" __global__ function named %s", code->name);
    if (result) return refused_code(result, code);
    function->handle = handle;
    if (shared_bytes) TP_TRY(tp_cuda_allow_shared(function, shared_bytes));
    return TP_DRIVER(cuOccupancyMaxActiveBlocksPerMultiprocessor, &function->blocks_per_sm, handle,
                     (int)tp_max(threads, 1), (size_t)shared_bytes);
}

tp_cuda_function *tp_cuda_load(tp_device device, const tp_cuda_code *code, int threads, int shared_bytes) {
    tp_cuda_function *function = tp_cuda_ready(device) ? NULL : tp_calloc(1, sizeof *function);
    if (!function) return NULL;
    function->device = device;
    if (!load(function, code, threads, shared_bytes)) return function;
    tp_cuda_unload(function);
    return NULL;
}

void tp_cuda_unload(tp_cuda_function *function) {
    if (function && function->module) {
        TP_ON_DEVICE(function->device);
        tp_driver.cuStreamSynchronize(tp_gpu_of(function->device)->stream);
        tp_driver.cuModuleUnload(function->module);
    }
    free(function);
}

/* Only code for Hopper is sure to hold the wait of kernels/overlap.cuh, and graphs take such launches since 12.3. */
static bool can_overlap(tp_device device) {
    int driver[3];
    return tp_cuda_target_of(device)->arch == 90 && !tp_cuda_driver_version(driver) &&
           driver[0] * 100 + driver[1] >= 1203;
}

static unsigned or_one(unsigned size) { return size ? size : 1; }

tp_status tp_cuda_launch(const tp_cuda_function *function, const tp_cuda_shape *shape, void **arguments) {
    TP_ON_DEVICE(function->device);
    const unsigned *grid = shape->grid, *block = shape->block, *cluster = shape->cluster;
    CUlaunchAttribute attributes[2];
    unsigned count = 0;
    if (cluster[0] > 1 || cluster[1] > 1 || cluster[2] > 1)
        attributes[count++] =
            (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                .value.clusterDim = {or_one(cluster[0]), or_one(cluster[1]), or_one(cluster[2])}};
    if (shape->overlaps && can_overlap(function->device))
        attributes[count++] = (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                                  .value.programmaticStreamSerializationAllowed = 1};
    CUlaunchConfig config = {.gridDimX = or_one(grid[0]),
                             .gridDimY = or_one(grid[1]),
                             .gridDimZ = or_one(grid[2]),
                             .blockDimX = or_one(block[0]),
                             .blockDimY = or_one(block[1]),
                             .blockDimZ = or_one(block[2]),
                             .sharedMemBytes = (unsigned)shape->shared_bytes,
                             .hStream = tp_gpu_of(function->device)->stream,
                             .attrs = attributes,
                             .numAttrs = count};
    return tp_cuda_check(tp_driver.cuLaunchKernelEx(&config, function->handle, arguments, NULL), "launching a kernel");
}
