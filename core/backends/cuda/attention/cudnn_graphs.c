/* Attention as graphs for cuDNN. It picks its fused kernels by recognising a graph, so the ops, their order and their
 * types are not ours to simplify. */
#include "backends/cuda/attention/attention.h"
#include "backends/cuda/driver/driver.h"
#include "backends/cuda/libraries/cudnn.h"

#include <float.h>
#include <math.h>

typedef tp_cudnn_graph Graph;
typedef tp_cudnn_tensor Tensor;
typedef tp_cudnn_pointwise_op Pointwise;
typedef tp_cudnn_sizes Sizes;
typedef tp_attention_problem Problem;

/* After the caller's arrays: scratch in the workspace, then scalars on the host. */
enum { ROW_DOT = TP_ATTENTION_ARRAYS, DQ_SUM, QUERIES, KEYS, SCALE, MASKED, PADDING, PADDING_AGAIN, ONE, IDS };
/* Saved plans are keyed on this, so it goes up when a graph changes. */
enum { REVISION = 2 };

#define FLOAT CUDNN_DATA_FLOAT
#define INT CUDNN_DATA_INT32
#define BOOLEAN CUDNN_DATA_BOOLEAN

/* ---- What differs between cuDNN's releases. NVIDIA's cudnn-frontend keeps the same rules. ---- */

/* Why this release must not be used for the problem, or NULL. */
static const char *known_fault(tp_device device, const Problem *problem) {
    int release = tp_cudnn_release();
    if (release == 91000 || release == 91001)
        return "cuDNN 9.10.0 and 9.10.1 have faults in attention; install 9.10.2 or later";
    if (release < 91000 && problem->causal && problem->arrays[TP_Q].shape[2] == 1)
        return "causal attention with one query needs cuDNN 9.10.2 or later";
    if (release < 91800 && problem->pass == TP_BACKWARD_REPEATABLE && tp_cuda_target_of(device)->arch / 10 == 10)
        return "deterministic attention on compute capability 10 needs cuDNN 9.18 or later";
    return NULL;
}

/* Up to 9.15.0, backward masks the end of a partial tile of 128 keys only if the graph states the lengths. */
static bool needs_padding_mask(const Problem *problem) {
    return problem->pass != TP_FORWARD && problem->arrays[TP_K].shape[2] % 128 && tp_cudnn_release() <= 91500;
}

/* Before 9.10, a masked score is the lowest finite number, and the padding mask is applied on both sides of the
 * subtraction of the statistics. */
static bool has_finite_masks(void) { return tp_cudnn_release() < 91000; }

/* Before 9.6, the kernel adds into DQ_SUM without clearing it. */
static bool needs_cleared_sum(void) { return tp_cudnn_release() < 90600; }

/* ---- Graphs ---- */

static tp_extent dense(const Problem *problem, int64_t rows, int64_t cols) {
    const int64_t *q = problem->arrays[TP_Q].shape;
    return (tp_extent){{q[0], q[1], rows, cols}, {q[1] * rows * cols, rows * cols, cols, 1}};
}

static tp_extent swapped(tp_extent x) {
    return (tp_extent){{x.shape[0], x.shape[1], x.shape[3], x.shape[2]},
                       {x.strides[0], x.strides[1], x.strides[3], x.strides[2]}};
}

static cudnnDataType_t narrow(const Problem *problem) {
    return problem->dtype == TP_FLOAT16 ? CUDNN_DATA_HALF : CUDNN_DATA_BFLOAT16;
}

static Tensor array(Graph *graph, const Problem *problem, int id) {
    return tp_cudnn_array(graph, id, id == TP_STATS ? FLOAT : narrow(problem), problem->arrays[id]);
}

static Tensor array_transposed(Graph *graph, const Problem *problem, int id) {
    return tp_cudnn_array(graph, id, narrow(problem), swapped(problem->arrays[id]));
}

static Tensor map_as(Graph *graph, cudnnDataType_t type, Pointwise op) {
    return tp_cudnn_pointwise(graph, tp_cudnn_virtual(graph, type, op.x.extent), op);
}

static Tensor unary(Graph *graph, cudnnPointwiseMode_t mode, Tensor x) {
    return map_as(graph, FLOAT, (Pointwise){mode, .x = x});
}

static Tensor binary(Graph *graph, cudnnPointwiseMode_t mode, Tensor x, Tensor b) {
    return map_as(graph, FLOAT, (Pointwise){mode, .x = x, .b = b});
}

static Tensor product(Graph *graph, const Problem *problem, cudnnDataType_t type, Tensor a, Tensor b, Sizes sizes) {
    Tensor y = tp_cudnn_virtual(graph, type, dense(problem, a.extent.shape[2], b.extent.shape[3]));
    return tp_cudnn_matmul(graph, y, a, b, sizes);
}

static Tensor reduce_rows(Graph *graph, const Problem *problem, cudnnReduceTensorOp_t how, Tensor x) {
    return tp_cudnn_reduce(graph, tp_cudnn_virtual(graph, FLOAT, problem->arrays[TP_STATS]), how, x);
}

static Tensor transpose(Graph *graph, cudnnDataType_t type, Tensor x) {
    return tp_cudnn_reshape(graph, tp_cudnn_virtual(graph, type, swapped(x.extent)), x);
}

static Tensor compare(Graph *graph, cudnnPointwiseMode_t mode, Tensor x, Tensor b) {
    return map_as(graph, BOOLEAN, (Pointwise){mode, .x = x, .b = b, .math = BOOLEAN});
}

static Tensor positions(Graph *graph, Tensor x, int axis, cudnnDataType_t math) {
    return map_as(graph, INT, (Pointwise){CUDNN_POINTWISE_GEN_INDEX, .x = x, .axis = axis, .math = math});
}

/* `x` where `seen`, and elsewhere the scalar `id`. */
static Tensor masked(Graph *graph, Tensor x, Tensor seen, int id) {
    Tensor fill = tp_cudnn_scalar(graph, id);
    return map_as(graph, FLOAT, (Pointwise){CUDNN_POINTWISE_BINARY_SELECT, .x = x, .b = fill, .condition = seen});
}

static Tensor hide_future(Graph *graph, const Problem *problem, Tensor x) {
    if (!problem->causal) return x;
    Tensor row = positions(graph, x, 2, FLOAT), col = positions(graph, x, 3, FLOAT);
    return masked(graph, x, compare(graph, CUDNN_POINTWISE_CMP_GE, row, col), MASKED);
}

static Tensor hide_padding(Graph *graph, Tensor x, Tensor queries, Tensor keys, int id) {
    Tensor row = positions(graph, x, 2, INT), col = positions(graph, x, 3, INT);
    Tensor has_row = compare(graph, CUDNN_POINTWISE_CMP_LT, row, queries);
    Tensor has_col = compare(graph, CUDNN_POINTWISE_CMP_LT, col, keys);
    return masked(graph, x, compare(graph, CUDNN_POINTWISE_LOGICAL_AND, has_row, has_col), id);
}

/* The count of queries or of keys in each batch; no tensor if the graph has no padding mask. */
static Tensor lengths(Graph *graph, const Problem *problem, int id) {
    tp_extent extent = {{problem->arrays[TP_Q].shape[0], 1, 1, 1}, {1, 1, 1, 1}};
    return needs_padding_mask(problem) ? tp_cudnn_array(graph, id, INT, extent) : (Tensor){0};
}

static void forward(Graph *graph, const void *context) {
    const Problem *problem = context;
    Tensor q = array(graph, problem, TP_Q), kt = array_transposed(graph, problem, TP_K),
           v = array(graph, problem, TP_V);
    Tensor out = array(graph, problem, TP_OUT), stats = array(graph, problem, TP_STATS);
    Tensor scale = tp_cudnn_scalar(graph, SCALE);

    Tensor scores = binary(graph, CUDNN_POINTWISE_MUL, product(graph, problem, FLOAT, q, kt, (Sizes){0}), scale);
    scores = hide_future(graph, problem, scores);
    Tensor top = reduce_rows(graph, problem, CUDNN_REDUCE_TENSOR_MAX, scores);
    Tensor powers = unary(graph, CUDNN_POINTWISE_EXP, binary(graph, CUDNN_POINTWISE_SUB, scores, top));
    Tensor sum = reduce_rows(graph, problem, CUDNN_REDUCE_TENSOR_ADD, powers);
    Tensor log_sum = unary(graph, CUDNN_POINTWISE_LOG, sum);
    tp_cudnn_pointwise(graph, stats, (Pointwise){CUDNN_POINTWISE_ADD, .x = top, .b = log_sum});
    Tensor weights = map_as(graph, narrow(problem), (Pointwise){CUDNN_POINTWISE_DIV, .x = powers, .b = sum});
    tp_cudnn_matmul(graph, out, weights, v, (Sizes){0});
}

/* The gradient `id` of the keys or the values is a^T b, summed over the query heads that share them. */
static void shared_gradient(Graph *graph, const Problem *problem, int id, Tensor a, Tensor b, Sizes sizes) {
    Tensor at = transpose(graph, narrow(problem), a), y = array(graph, problem, id);
    if (y.extent.shape[1] == b.extent.shape[1])
        tp_cudnn_matmul(graph, y, at, b, sizes);
    else
        tp_cudnn_reduce(graph, y, CUDNN_REDUCE_TENSOR_ADD, product(graph, problem, narrow(problem), at, b, sizes));
}

static void backward(Graph *graph, const void *context) {
    const Problem *problem = context;
    Tensor q = array(graph, problem, TP_Q), kt = array_transposed(graph, problem, TP_K);
    Tensor vt = array_transposed(graph, problem, TP_V), dq = array(graph, problem, TP_D_Q);
    Tensor out = array(graph, problem, TP_OUT), d_out = array(graph, problem, TP_D_OUT);
    Tensor stats = array(graph, problem, TP_STATS), row_dot = tp_cudnn_array(graph, ROW_DOT, FLOAT, stats.extent);
    Tensor scale = tp_cudnn_scalar(graph, SCALE);
    Tensor one = tp_cudnn_scalar(graph, ONE); /* where dropout's keep rate would stand */
    Tensor queries = lengths(graph, problem, QUERIES), keys = lengths(graph, problem, KEYS);
    Sizes of_scores = {.m = queries, .n = keys}, of_dkv = {.m = keys, .k = queries}, of_dq = {.m = queries, .k = keys};

    Tensor dot = reduce_rows(graph, problem, CUDNN_REDUCE_TENSOR_ADD, binary(graph, CUDNN_POINTWISE_MUL, d_out, out));
    tp_cudnn_pointwise(graph, row_dot, (Pointwise){CUDNN_POINTWISE_MUL, .x = dot, .b = one});

    Tensor scores = binary(graph, CUDNN_POINTWISE_MUL, product(graph, problem, FLOAT, q, kt, of_scores), scale);
    if (needs_padding_mask(problem)) scores = hide_padding(graph, scores, queries, keys, PADDING);
    scores = binary(graph, CUDNN_POINTWISE_SUB, scores, stats);
    if (needs_padding_mask(problem) && has_finite_masks())
        scores = hide_padding(graph, scores, queries, keys, PADDING_AGAIN);
    scores = hide_future(graph, problem, scores);
    Tensor weights = unary(graph, CUDNN_POINTWISE_EXP, scores);
    shared_gradient(graph, problem, TP_D_V, weights, d_out, of_dkv);

    Tensor centred = binary(graph, CUDNN_POINTWISE_SUB, product(graph, problem, FLOAT, d_out, vt, of_scores), row_dot);
    Tensor d_scores = binary(graph, CUDNN_POINTWISE_MUL, binary(graph, CUDNN_POINTWISE_MUL, centred, weights), scale);
    shared_gradient(graph, problem, TP_D_K, d_scores, q, of_dkv);

    /* Given float32 scratch, the kernel adds dQ up with atomics. Without, it stores d_scores and is repeatable. */
    Tensor k = transpose(graph, FLOAT, kt);
    if (problem->pass == TP_BACKWARD_REPEATABLE) {
        tp_cudnn_matmul(graph, dq, d_scores, k, of_dq);
    } else {
        Tensor sum = tp_cudnn_array(graph, DQ_SUM, FLOAT, dense(problem, q.extent.shape[2], q.extent.shape[3]));
        tp_cudnn_matmul(graph, sum, d_scores, k, of_dq);
        tp_cudnn_pointwise(graph, dq, (Pointwise){CUDNN_POINTWISE_IDENTITY, .x = sum});
    }
}

/* ---- Plans ---- */

struct tp_attention_plan {
    tp_cudnn_plan cudnn;
    char *refusal; /* why there is no kernel, or NULL */
    bool causal;
    int64_t batch, queries, keys;
    int64_t scratch_bytes[SCALE]; /* by id, from ROW_DOT; 0 if unused. They lie before cuDNN's own workspace. */
};

static tp_status make_plan(tp_device device, const Problem *problem, tp_hash key, tp_attention_plan *plan) {
    if (!tp_cudnn_release()) return tp_failure();
    const char *fault = known_fault(device, problem);
    if (fault) return tp_fail(TP_UNAVAILABLE, "%s", fault);
    const int64_t *q = problem->arrays[TP_Q].shape;
    int64_t column = q[0] * q[1] * q[2] * (int64_t)sizeof(float), *bytes = plan->scratch_bytes;
    *plan = (tp_attention_plan){.causal = problem->causal, q[0], q[2], .keys = problem->arrays[TP_K].shape[2]};
    if (problem->pass != TP_FORWARD) bytes[ROW_DOT] = tp_round_up(column, 256);
    if (problem->pass == TP_BACKWARD) bytes[DQ_SUM] = tp_round_up(column * q[3], 256);
    if (needs_padding_mask(problem)) bytes[QUERIES] = bytes[KEYS] = tp_round_up(q[0] * (int64_t)sizeof(int32_t), 256);
    return tp_cudnn_make_plan(device, key, problem->pass == TP_FORWARD ? forward : backward, problem, &plan->cudnn);
}

static tp_attention_plan *new_plan(tp_device device, const Problem *problem, tp_hash key) {
    tp_attention_plan *plan = tp_calloc(1, sizeof *plan);
    if (!plan) return NULL;
    tp_status status = make_plan(device, problem, key, plan);
    if (status == TP_UNAVAILABLE) plan->refusal = strdup(tp_last_error());
    if (!status || plan->refusal) return plan;
    free(plan);
    return NULL;
}

tp_attention_plan *tp_attention_find_plan(tp_device device, const Problem *problem, int64_t *workspace_bytes) {
    static tp_table plans[TP_DEVICES_PER_TYPE];
    tp_hash key = {0};
    tp_hash_word(&key, REVISION);
    tp_hash_bytes(&key, problem, sizeof *problem);
    tp_attention_plan *plan = (tp_attention_plan *)tp_table_get(&plans[device - TP_CUDA], key);
    if (!plan) {
        plan = new_plan(device, problem, key);
        if (!plan || tp_table_put(&plans[device - TP_CUDA], key, (uintptr_t)plan)) return NULL;
    }
    if (plan->refusal) return tp_set_error(TP_UNAVAILABLE, "%s", plan->refusal), NULL;
    *workspace_bytes = plan->cudnn.workspace_bytes;
    for (int id = ROW_DOT; id < SCALE; id++) *workspace_bytes += plan->scratch_bytes[id];
    return plan;
}

static tp_status fill(tp_device device, void *data, int64_t count, int64_t value) {
    TP_ON_DEVICE(device);
    return TP_DRIVER(cuMemsetD32Async, (CUdeviceptr)(uintptr_t)data, (unsigned)value, (size_t)count,
                     tp_gpu_of(device)->stream);
}

tp_status tp_attention_execute(const tp_attention_plan *plan, void *const data[TP_ATTENTION_ARRAYS], float scale,
                               char *workspace) {
    float lowest = has_finite_masks() ? -FLT_MAX : -INFINITY, one = 1;
    void *all[IDS] = {[SCALE] = &scale, [MASKED] = plan->causal ? &lowest : NULL};
    memcpy(all, data, TP_ATTENTION_ARRAYS * sizeof *data);
    for (int id = ROW_DOT; id < SCALE; id++) {
        if (!plan->scratch_bytes[id]) continue;
        all[id] = workspace;
        workspace += plan->scratch_bytes[id];
    }
    tp_device device = plan->cudnn.device;
    if (all[ROW_DOT]) all[ONE] = &one;
    if (all[DQ_SUM] && needs_cleared_sum()) TP_TRY(fill(device, all[DQ_SUM], plan->scratch_bytes[DQ_SUM] / 4, 0));
    if (all[KEYS]) {
        all[PADDING] = &lowest;
        all[PADDING_AGAIN] = has_finite_masks() ? &lowest : NULL;
        TP_TRY(fill(device, all[QUERIES], plan->batch, plan->queries));
        TP_TRY(fill(device, all[KEYS], plan->batch, plan->keys));
    }
    return tp_cudnn_execute(&plan->cudnn, IDS, all, workspace);
}
