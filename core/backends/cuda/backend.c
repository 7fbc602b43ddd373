/* The CUDA backend's table, and its graphs. */
#include "backends/cuda/driver/driver.h"
#include "backends/cuda/libraries/nccl.h"
#include "backends/cuda/routines.h"

/* Captures in relaxed mode, since libraries load their kernels on first use, and other threads may be using CUDA. */
static tp_status capture_begin(tp_device device) {
    TP_ON_DEVICE(device);
    tp_gpu_of(device)->captured_branch = false;
    return TP_DRIVER(cuStreamBeginCapture, tp_gpu_of(device)->stream, CU_STREAM_CAPTURE_MODE_RELAXED);
}

static void graph_free(tp_device device, void *graph) {
    TP_ON_DEVICE(device);
    tp_driver.cuGraphExecDestroy(graph);
}

/* Makes a captured graph executable, by updating `graph` if it can. Updating is several times cheaper than
 * instantiating, and works whenever only addresses have changed. */
static tp_status instantiate(tp_device device, CUgraph captured, void **graph) {
    CUgraphExecUpdateResultInfo outcome;
    if (*graph && !tp_driver.cuGraphExecUpdate(*graph, captured, &outcome)) return TP_OK;
    if (*graph) graph_free(device, *graph);
    CUgraphExec ready = NULL;
    CUresult result = tp_driver.cuGraphInstantiateWithFlags(&ready, captured, 0);
    *graph = result ? NULL : ready;
    if (result == CUDA_ERROR_INVALID_VALUE && tp_gpu_of(device)->captured_branch)
        return tp_fail(TP_UNAVAILABLE, "a CUDA graph cannot skip one of the library calls in its tp.when");
    return tp_cuda_check(result, "cuGraphInstantiateWithFlags");
}

static tp_status capture_end(tp_device device, void **graph) {
    TP_ON_DEVICE(device);
    CUgraph captured = NULL;
    CUresult result = tp_driver.cuStreamEndCapture(tp_gpu_of(device)->stream, &captured);
    tp_status status = TP_OK;
    if (graph) status = result ? tp_cuda_fail(result, "capturing a graph") : instantiate(device, captured, graph);
    if (captured) tp_driver.cuGraphDestroy(captured);
    return status;
}

static tp_status replay(tp_device device, void *graph) {
    TP_ON_DEVICE(device);
    return tp_cuda_check(tp_driver.cuGraphLaunch(graph, tp_gpu_of(device)->stream), "launching a graph");
}

static const tp_backend BACKEND = {
    .api =
        {
            .type = "cuda",
            .count = tp_cuda_count,
            .open = tp_cuda_open,
            .allocate = tp_cuda_allocate,
            .free = tp_cuda_free,
            .upload = tp_cuda_upload,
            .download = tp_cuda_download,
            .copy = tp_cuda_copy,
            .synchronize = tp_cuda_synchronize,
            .fetch_begin = tp_cuda_fetch_begin,
            .fetch_ready = tp_cuda_fetch_ready,
            .fetch_end = tp_cuda_fetch_end,
        },
    .transport = &tp_nccl_transport,
    TP_CUDA_COMPILING,
    .capture_begin = capture_begin,
    .capture_end = capture_end,
    .replay = replay,
    .graph_free = graph_free,
    .prepare_branch = tp_cuda_prepare_branch,
    .branch = tp_cuda_branch,
    .matmul_dtypes = 1U << TP_FLOAT16 | 1U << TP_BFLOAT16 | 1U << TP_FLOAT32 | 1U << TP_FLOAT64,
    .fuses_bias = true,
};

TP_ON_LOAD static void install(void) { tp_register_backend(TP_CUDA, &BACKEND); }
