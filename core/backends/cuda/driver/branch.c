/* Work that a flag on the device can skip. In a graph it is the body of a conditional node, which needs the driver and
 * the headers of CUDA 12.4; with older ones it always runs, and its results are dropped. */
#include "backends/cuda/driver/driver.h"

#if CUDA_VERSION >= 12040

/* Under the names that have meant the same since CUDA 12.3. */
static struct {
    CUresult (*info)(CUstream, CUstreamCaptureStatus *, cuuint64_t *, CUgraph *, const CUgraphNode **,
                     const CUgraphEdgeData **, size_t *);
    CUresult (*add_node)(CUgraphNode *, CUgraph, const CUgraphNode *, const CUgraphEdgeData *, size_t,
                         CUgraphNodeParams *);
    CUresult (*follow)(CUstream, CUgraphNode *, const CUgraphEdgeData *, size_t, unsigned);
    __typeof__(cuGraphConditionalHandleCreate) *new_handle;
    __typeof__(cuStreamBeginCaptureToGraph) *begin;
} api;

static struct {
    const tp_module *setter;
    CUstream stream; /* captures the body */
} devices[TP_DEVICES_PER_TYPE];

static tp_status find_functions(void) {
    TP_TRY(tp_cuda_driver_symbol("cuStreamGetCaptureInfo_v3", &api.info));
    TP_TRY(tp_cuda_driver_symbol("cuGraphAddNode_v2", &api.add_node));
    TP_TRY(tp_cuda_driver_symbol("cuStreamUpdateCaptureDependencies_v2", &api.follow));
    TP_TRY(tp_cuda_driver_symbol("cuGraphConditionalHandleCreate", &api.new_handle));
    return tp_cuda_driver_symbol("cuStreamBeginCaptureToGraph", &api.begin);
}

tp_status tp_cuda_prepare_branch(tp_device device) {
    __typeof__(devices[0]) *own = &devices[device - TP_CUDA];
    int version[3];
    TP_TRY(tp_cuda_driver_version(version));
    if (own->setter || version[0] * 100 + version[1] < 1204) return TP_OK;
    TP_TRY(find_functions());
    TP_ON_DEVICE(device);
    if (!own->stream) TP_TRY(TP_DRIVER(cuStreamCreate, &own->stream, CU_STREAM_NON_BLOCKING));
    own->setter = tp_cuda_builtin(device, "#include \"branch.cu\"\n", "branch", 1);
    return own->setter ? TP_OK : tp_failure();
}

/* Appends the kernel that reads the flag and then the node, whose empty body it gives. */
static tp_status add_conditional(tp_device device, CUgraph graph, const char *flag, CUgraph *body) {
    const tp_gpu *gpu = tp_gpu_of(device);
    CUgraphNodeParams node = {CU_GRAPH_NODE_TYPE_CONDITIONAL,
                              .conditional = {.type = CU_GRAPH_COND_TYPE_IF, .size = 1, .ctx = gpu->context}};
    TP_TRY(tp_cuda_check(api.new_handle(&node.conditional.handle, graph, gpu->context, 0, 0), "making a condition"));
    int64_t arguments[] = {(int64_t)node.conditional.handle, (intptr_t)flag};
    TP_TRY(tp_cuda_launch_module(device, devices[device - TP_CUDA].setter, 1, arguments, TP_LENGTH(arguments)));
    CUstreamCaptureStatus capturing;
    const CUgraphNode *before = NULL;
    const CUgraphEdgeData *edges = NULL;
    size_t count = 0;
    CUgraphNode added = NULL;
    CUresult result = api.info(gpu->stream, &capturing, NULL, NULL, &before, &edges, &count);
    if (!result) result = api.add_node(&added, graph, before, edges, count, &node);
    if (!result) result = api.follow(gpu->stream, &added, NULL, 1, CU_STREAM_SET_CAPTURE_DEPENDENCIES);
    if (!result) *body = node.conditional.phGraph_out[0];
    return tp_cuda_check(result, "adding a conditional node to a graph");
}

tp_status tp_cuda_branch(const tp_call *call, tp_status (*work)(const tp_call *call)) {
    tp_device device = call->device;
    tp_gpu *gpu = tp_gpu_of(device);
    if (!devices[device - TP_CUDA].setter) return work(call);
    TP_ON_DEVICE(device);
    CUstream outer = gpu->stream, inner = devices[device - TP_CUDA].stream;
    CUstreamCaptureStatus capturing;
    CUgraph graph = NULL, body = NULL;
    TP_TRY(tp_cuda_check(api.info(outer, &capturing, NULL, &graph, NULL, NULL, NULL), "asking about a capture"));
    if (capturing != CU_STREAM_CAPTURE_STATUS_ACTIVE) { /* outside a graph, the host waits for the flag */
        bool flag = false;
        TP_TRY(tp_cuda_download(device, &flag, call->inputs->data, sizeof flag));
        return flag ? work(call) : TP_OK;
    }
    TP_TRY(add_conditional(device, graph, call->inputs->data, &body));
    TP_TRY(tp_cuda_check(api.begin(inner, body, NULL, NULL, 0, CU_STREAM_CAPTURE_MODE_RELAXED), "capturing a branch"));
    gpu->captured_branch = true;
    gpu->stream = inner;
    tp_status status = work(call);
    gpu->stream = outer;
    CUresult result = tp_driver.cuStreamEndCapture(inner, &body);
    return status ? status : tp_cuda_check(result, "capturing a branch");
}

#else

tp_status tp_cuda_prepare_branch(tp_device device) { return (void)device, TP_OK; }
tp_status tp_cuda_branch(const tp_call *call, tp_status (*work)(const tp_call *call)) { return work(call); }

#endif
