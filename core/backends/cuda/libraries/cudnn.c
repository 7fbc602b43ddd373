#include "backends/cuda/libraries/cudnn.h"

#include "backends/cuda/driver/driver.h"
#include "compiler/cache.h"

/* clang-format off */
#define CUDNN_FUNCTIONS(X)                                                                                             \
    X(cudnnGetVersion) X(cudnnGetErrorString) X(cudnnGetLastErrorString) X(cudnnCreate) X(cudnnSetStream)              \
    X(cudnnBackendCreateDescriptor) X(cudnnBackendDestroyDescriptor) X(cudnnBackendFinalize)                           \
    X(cudnnBackendSetAttribute) X(cudnnBackendGetAttribute) X(cudnnBackendExecute)
/* clang-format on */

static struct { CUDNN_FUNCTIONS(TP_FUNCTION_FIELD) } cudnn;
static cudnnHandle_t handles[TP_DEVICES_PER_TYPE];

enum { MOST_IDS = 32, MOST_CONFIGS = 64 };

static tp_status open_library(void) {
    static const char *const names[] = {CUDNN_FUNCTIONS(TP_FUNCTION_NAME)};
    static const char advice[] = "cuda: cuDNN was not found. Install cuDNN 9, or put its folder on LD_LIBRARY_PATH";
    if (cudnn.cudnnBackendExecute) return TP_OK;
    return tp_cuda_find_functions(tp_cuda_open_file("libcudnn.so.9", advice), TP_LENGTH(names), names, &cudnn);
}

int tp_cudnn_release(void) { return open_library() ? 0 : (int)cudnn.cudnnGetVersion(); }

tp_status tp_cudnn_version(int version[3]) {
    TP_TRY(open_library());
    int packed = (int)cudnn.cudnnGetVersion();
    memcpy(version, (int[]){packed / 10000, packed / 100 % 100, packed % 100}, 3 * sizeof *version);
    return TP_OK;
}

static tp_status check(cudnnStatus_t status) {
    if (!status) return TP_OK;
    char detail[512] = "";
    cudnn.cudnnGetLastErrorString(detail, sizeof detail);
    /* Some sizes that it has no kernel for are reported as bad parameters. */
    int category = CUDNN_STATUS_CATEGORY(status);
    bool unsupported = category == CUDNN_STATUS_NOT_SUPPORTED || category == CUDNN_STATUS_BAD_PARAM;
    return tp_fail(unsupported ? TP_UNAVAILABLE : TP_FAILED, "cuDNN: %s %s", cudnn.cudnnGetErrorString(status), detail);
}

/* ---- Descriptors ---- */

typedef tp_cudnn_graph Graph;
typedef tp_cudnn_tensor Tensor;

static tp_descriptor create(Graph *graph, cudnnBackendDescriptorType_t type) {
    tp_descriptor made = NULL;
    if (!graph->status && !TP_RESERVE(graph->owned, 1)) graph->status = TP_OUT_OF_MEMORY;
    if (!graph->status) graph->status = check(cudnn.cudnnBackendCreateDescriptor(type, &made));
    if (made) graph->owned.at[graph->owned.count++] = made;
    return made;
}

static void set(Graph *graph, tp_descriptor target, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                int64_t count, const void *values) {
    if (!graph->status) graph->status = check(cudnn.cudnnBackendSetAttribute(target, name, type, count, values));
}

/* Returns the count of values. */
static int64_t get(Graph *graph, tp_descriptor source, cudnnBackendAttributeName_t name,
                   cudnnBackendAttributeType_t type, int64_t room, void *values) {
    int64_t count = 0;
    if (!graph->status) graph->status = check(cudnn.cudnnBackendGetAttribute(source, name, type, room, &count, values));
    return graph->status ? 0 : count;
}

static void attach(Graph *graph, tp_descriptor target, cudnnBackendAttributeName_t name, tp_descriptor child) {
    if (child) set(graph, target, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &child);
}

static tp_descriptor finish(Graph *graph, tp_descriptor target) {
    if (!graph->status) graph->status = check(cudnn.cudnnBackendFinalize(target));
    return target;
}

/* Destroys all but `kept`, and gives the graph's status. */
static tp_status clear(Graph *graph, tp_descriptor kept) {
    for (int i = graph->owned.count - 1; i >= 0; i--)
        if (graph->status || graph->owned.at[i] != kept) cudnn.cudnnBackendDestroyDescriptor(graph->owned.at[i]);
    free(graph->owned.at);
    free(graph->ops.at);
    return graph->status;
}

/* ---- Tensors ---- */

static tp_descriptor open_tensor(Graph *graph, int id, cudnnDataType_t type, int rank, const int64_t *shape,
                                 const int64_t *strides, int64_t alignment) {
    tp_descriptor x = create(graph, CUDNN_BACKEND_TENSOR_DESCRIPTOR);
    set(graph, x, CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, 1, &(int64_t){id + 1});
    set(graph, x, CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, 1, &type);
    set(graph, x, CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, rank, shape);
    set(graph, x, CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, rank, strides);
    set(graph, x, CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, 1, &alignment);
    return x;
}

static Tensor tensor(Graph *graph, int id, cudnnDataType_t type, tp_extent extent, bool on_host) {
    tp_descriptor x = open_tensor(graph, id, type, 4, extent.shape, extent.strides, 16);
    set(graph, x, CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, 1, &(bool){id >= MOST_IDS});
    set(graph, x, CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, 1, &on_host);
    return (Tensor){finish(graph, x), extent};
}

tp_descriptor tp_cudnn_strided(Graph *graph, int id, cudnnDataType_t type, int rank, const int64_t *shape,
                               const int64_t *strides, int64_t alignment) {
    return finish(graph, open_tensor(graph, id, type, rank, shape, strides, alignment));
}

Tensor tp_cudnn_array(Graph *graph, int id, cudnnDataType_t type, tp_extent extent) {
    return tensor(graph, id, type, extent, false);
}

Tensor tp_cudnn_scalar(Graph *graph, int id) {
    return tensor(graph, id, CUDNN_DATA_FLOAT, (tp_extent){{1, 1, 1, 1}, {1, 1, 1, 1}}, true);
}

Tensor tp_cudnn_virtual(Graph *graph, cudnnDataType_t type, tp_extent extent) {
    return tensor(graph, MOST_IDS + graph->virtual_count++, type, extent, false);
}

/* ---- Ops ---- */

static Tensor add_op(Graph *graph, tp_descriptor op, cudnnBackendAttributeName_t result, Tensor y) {
    attach(graph, op, result, y.descriptor);
    finish(graph, op);
    if (!graph->status && !TP_PUSH(graph->ops, op)) graph->status = TP_OUT_OF_MEMORY;
    return y;
}

static const cudnnDataType_t FLOAT = CUDNN_DATA_FLOAT;

Tensor tp_cudnn_pointwise(Graph *graph, Tensor y, tp_cudnn_pointwise_op op) {
    tp_descriptor how = create(graph, CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
    set(graph, how, CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, 1, &op.mode);
    set(graph, how, CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, 1, &op.math);
    if (op.mode == CUDNN_POINTWISE_GEN_INDEX) set(graph, how, CUDNN_ATTR_POINTWISE_AXIS, CUDNN_TYPE_INT64, 1, &op.axis);
    tp_descriptor node = create(graph, CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
    attach(graph, node, CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, finish(graph, how));
    attach(graph, node, CUDNN_ATTR_OPERATION_POINTWISE_XDESC, op.x.descriptor);
    attach(graph, node, CUDNN_ATTR_OPERATION_POINTWISE_BDESC, op.b.descriptor);
    attach(graph, node, CUDNN_ATTR_OPERATION_POINTWISE_TDESC, op.condition.descriptor);
    return add_op(graph, node, CUDNN_ATTR_OPERATION_POINTWISE_YDESC, y);
}

Tensor tp_cudnn_matmul(Graph *graph, Tensor y, Tensor a, Tensor b, tp_cudnn_sizes sizes) {
    tp_descriptor how = create(graph, CUDNN_BACKEND_MATMUL_DESCRIPTOR);
    set(graph, how, CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, 1, &FLOAT);
    tp_descriptor node = create(graph, CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR);
    attach(graph, node, CUDNN_ATTR_OPERATION_MATMUL_DESC, finish(graph, how));
    attach(graph, node, CUDNN_ATTR_OPERATION_MATMUL_ADESC, a.descriptor);
    attach(graph, node, CUDNN_ATTR_OPERATION_MATMUL_BDESC, b.descriptor);
    attach(graph, node, CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC, sizes.m.descriptor);
    attach(graph, node, CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC, sizes.n.descriptor);
    attach(graph, node, CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC, sizes.k.descriptor);
    return add_op(graph, node, CUDNN_ATTR_OPERATION_MATMUL_CDESC, y);
}

Tensor tp_cudnn_reduce(Graph *graph, Tensor y, cudnnReduceTensorOp_t how, Tensor x) {
    tp_descriptor fold = create(graph, CUDNN_BACKEND_REDUCTION_DESCRIPTOR);
    set(graph, fold, CUDNN_ATTR_REDUCTION_OPERATOR, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, 1, &how);
    set(graph, fold, CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, 1, &FLOAT);
    tp_descriptor node = create(graph, CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR);
    attach(graph, node, CUDNN_ATTR_OPERATION_REDUCTION_DESC, finish(graph, fold));
    attach(graph, node, CUDNN_ATTR_OPERATION_REDUCTION_XDESC, x.descriptor);
    return add_op(graph, node, CUDNN_ATTR_OPERATION_REDUCTION_YDESC, y);
}

Tensor tp_cudnn_reshape(Graph *graph, Tensor y, Tensor x) {
    tp_descriptor node = create(graph, CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR);
    attach(graph, node, CUDNN_ATTR_OPERATION_RESHAPE_XDESC, x.descriptor);
    return add_op(graph, node, CUDNN_ATTR_OPERATION_RESHAPE_YDESC, y);
}

static void set_sizes(Graph *graph, tp_descriptor target, cudnnBackendAttributeName_t name, int count,
                      const int32_t *sizes) {
    set(graph, target, name, CUDNN_TYPE_INT64, count, (int64_t[]){sizes[0], sizes[1], sizes[2]});
}

void tp_cudnn_convolution(Graph *graph, const tp_convolution *c, tp_convolution_part part, cudnnDataType_t sums,
                          const tp_descriptor *parts) {
    /* clang-format off */
#define NAMES(kind, images, weight, features, rest)                                                                    \
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_##rest##_DESCRIPTOR, NAME(kind, CONV_DESC), NAME(kind, ALPHA),                \
     NAME(kind, BETA), {NAME(kind, images), NAME(kind, weight), NAME(kind, features)}}
#define NAME(kind, field) CUDNN_ATTR_OPERATION_CONVOLUTION_##kind##_##field
    static const struct {
        cudnnBackendDescriptorType_t type;
        cudnnBackendAttributeName_t how, alpha, beta, parts[3];
    } OPS[] = {[TP_IMAGES] = NAMES(BWD_DATA, DX, W, DY, BACKWARD_DATA),
               [TP_WEIGHT] = NAMES(BWD_FILTER, X, DW, DY, BACKWARD_FILTER),
               [TP_FEATURES] = NAMES(FORWARD, X, W, Y, FORWARD)};
    /* clang-format on */
    tp_descriptor how = create(graph, CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
    set(graph, how, CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, 1, &sums);
    set(graph, how, CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, 1,
        &(cudnnConvolutionMode_t){CUDNN_CROSS_CORRELATION});
    set(graph, how, CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, 1, &(int64_t){c->dims});
    set_sizes(graph, how, CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, c->dims, c->padding);
    set_sizes(graph, how, CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, c->dims, c->padding);
    set_sizes(graph, how, CUDNN_ATTR_CONVOLUTION_DILATIONS, c->dims, c->dilation);
    set_sizes(graph, how, CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, c->dims, c->stride);
    tp_descriptor node = create(graph, OPS[part].type);
    attach(graph, node, OPS[part].how, finish(graph, how));
    for (int one = 0; one < 2; one++) {
        cudnnBackendAttributeName_t name = one ? OPS[part].alpha : OPS[part].beta;
        if (sums == CUDNN_DATA_DOUBLE)
            set(graph, node, name, CUDNN_TYPE_DOUBLE, 1, &(double){one});
        else
            set(graph, node, name, CUDNN_TYPE_FLOAT, 1, &(float){(float)one});
    }
    for (int i = 0; i < TP_LENGTH(OPS->parts); i++)
        if (i != (int)part) attach(graph, node, OPS[part].parts[i], parts[i]);
    add_op(graph, node, OPS[part].parts[part], (Tensor){.descriptor = parts[part]});
}

/* ---- Plans ---- */

/* Finishes a plan that `name` defines. */
static tp_descriptor plan_from(Graph *graph, tp_cudnn_plan *plan, cudnnBackendAttributeName_t name,
                               cudnnBackendAttributeType_t type, int64_t count, const void *values) {
    tp_descriptor made = create(graph, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    set(graph, made, CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, 1, &handles[plan->device - TP_CUDA]);
    set(graph, made, name, type, count, values);
    get(graph, finish(graph, made), CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1,
        &plan->workspace_bytes);
    return plan->descriptor = graph->status ? NULL : made;
}

static bool load_plan(tp_hash key, tp_cudnn_plan *plan) {
    size_t bytes = 0;
    char *text = tp_cache_load(key, &bytes);
    if (!text) return false;
    Graph graph = {0};
    plan_from(&graph, plan, CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, (int64_t)bytes, text);
    free(text);
    return !clear(&graph, plan->descriptor);
}

/* A plan that cannot be saved is only made again by the next process. */
static void save_plan(tp_hash key, tp_descriptor plan) {
    Graph errors = {0};
    int64_t bytes = get(&errors, plan, CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, 0, NULL);
    char *text = bytes ? calloc((size_t)bytes + 1, 1) : NULL;
    if (text) get(&errors, plan, CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, bytes, text);
    if (text && !errors.status) tp_cache_store(key, text, (size_t)bytes);
    free(text);
}

/* The engine configurations for the whole graph, the most promising first. */
static int64_t find_configs(Graph *graph, tp_descriptor whole, cudnnBackendHeurMode_t mode,
                            tp_descriptor configs[MOST_CONFIGS]) {
    tp_descriptor query = create(graph, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    attach(graph, query, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, whole);
    set(graph, query, CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, 1, &mode);
    finish(graph, query);
    int64_t count = get(graph, query, CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, NULL);
    count = tp_min(count, MOST_CONFIGS);
    for (int i = 0; i < count; i++) configs[i] = create(graph, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
    if (count) count = get(graph, query, CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, count, configs);
    return tp_min(count, MOST_CONFIGS);
}

static bool is_refused(Graph *graph, tp_descriptor config) {
    if (!graph->refused_notes) return false;
    tp_descriptor engine = create(graph, CUDNN_BACKEND_ENGINE_DESCRIPTOR);
    get(graph, config, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &engine);
    cudnnBackendNumericalNote_t notes[32];
    int64_t count =
        get(graph, engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, TP_LENGTH(notes), notes);
    unsigned found = 0;
    for (int i = 0; i < count; i++) found |= 1U << notes[i];
    return found & graph->refused_notes;
}

/* Takes the first configuration within the graph's limits that gives a plan. */
static void choose_plan(Graph *graph, tp_descriptor whole, cudnnBackendHeurMode_t mode, tp_cudnn_plan *plan) {
    tp_descriptor configs[MOST_CONFIGS];
    int64_t count = find_configs(graph, whole, mode, configs);
    for (int i = 0; i < count && !plan->descriptor; i++) {
        graph->status = TP_OK;
        if (is_refused(graph, configs[i])) continue;
        plan_from(graph, plan, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, configs + i);
        if (graph->most_workspace && plan->workspace_bytes > graph->most_workspace) plan->descriptor = NULL;
    }
    if (!plan->descriptor && !graph->status)
        graph->status = tp_fail(TP_UNAVAILABLE, "cuDNN has no kernel for these sizes");
}

tp_status tp_cudnn_make_plan(tp_device device, tp_hash key, void (*describe)(Graph *, const void *),
                             const void *context, tp_cudnn_plan *plan) {
    int version[3];
    TP_TRY(tp_nvrtc_version(version)); /* cuDNN compiles with it, but looks for it on the loader's path alone */
    TP_TRY(open_library());
    TP_TRY(tp_cache_open());
    TP_ON_DEVICE(device);
    if (!handles[device - TP_CUDA]) TP_TRY(check(cudnn.cudnnCreate(&handles[device - TP_CUDA])));
    const tp_cuda_target *target = tp_cuda_target_of(device);
    tp_hash_text(&key, tp_brief("cudnn %zu, nvrtc %d.%d", cudnn.cudnnGetVersion(), version[0], version[1]));
    tp_hash_bytes(&key, target, sizeof *target);
    *plan = (tp_cudnn_plan){.device = device};
    if (load_plan(key, plan)) return TP_OK;

    Graph graph = {0};
    describe(&graph, context);
    tp_descriptor whole = create(&graph, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
    set(&graph, whole, CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR, graph.ops.count, graph.ops.at);
    set(&graph, whole, CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, 1, &handles[device - TP_CUDA]);
    finish(&graph, whole);
    if (graph.status) return clear(&graph, NULL);
    choose_plan(&graph, whole, CUDNN_HEUR_MODE_A, plan);
    if (graph.status == TP_UNAVAILABLE && graph.refused_notes) { /* the limits may have left only the slow engines */
        graph.status = TP_OK;
        choose_plan(&graph, whole, CUDNN_HEUR_MODE_FALLBACK, plan);
    }
    if (plan->descriptor) save_plan(key, plan->descriptor);
    return clear(&graph, plan->descriptor);
}

tp_status tp_cudnn_execute(const tp_cudnn_plan *plan, int count, void *const *data, void *workspace) {
    int64_t ids[MOST_IDS], used = 0;
    void *addresses[MOST_IDS];
    for (int id = 0; id < count; id++) {
        ids[used] = id + 1;
        addresses[used] = data[id];
        used += data[id] != NULL;
    }
    TP_ON_DEVICE(plan->device);
    cudnnHandle_t handle = handles[plan->device - TP_CUDA];
    Graph graph = {.status = check(cudnn.cudnnSetStream(handle, tp_gpu_of(plan->device)->stream))};
    tp_descriptor pack = create(&graph, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    set(&graph, pack, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, used, ids);
    set(&graph, pack, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, used, addresses);
    set(&graph, pack, CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, 1, &workspace);
    finish(&graph, pack);
    if (!graph.status) graph.status = check(cudnn.cudnnBackendExecute(handle, plan->descriptor, pack));
    tp_status status = clear(&graph, NULL);
    return status == TP_UNAVAILABLE ? tp_fail(TP_FAILED, "%s", tp_last_error()) : status;
}
