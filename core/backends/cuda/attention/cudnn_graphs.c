/* Attention as graphs for cuDNN. It picks its fused kernels by recognising a graph, so the ops, their order and their
 * types are not ours to simplify. */
#include "backends/cuda/attention/attention.h"
#include "backends/cuda/libraries/cudnn.h"

#include <math.h>

typedef tp_cudnn_graph Graph;
typedef tp_cudnn_tensor Tensor;
typedef tp_cudnn_pointwise_op Pointwise;
typedef tp_attention_problem Problem;

/* After the caller's arrays: float32 scratch, then scalars on the host. */
enum { ROW_DOT = TP_ATTENTION_ARRAYS, DQ_SUM, SCALE, MASKED, ONE, IDS };
/* Saved plans are keyed on this, so it goes up when a graph changes. */
enum { REVISION = 1 };

#define FLOAT CUDNN_DATA_FLOAT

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

static Tensor product(Graph *graph, const Problem *problem, cudnnDataType_t type, Tensor a, Tensor b) {
    Tensor y = tp_cudnn_virtual(graph, type, dense(problem, a.extent.shape[2], b.extent.shape[3]));
    return tp_cudnn_matmul(graph, y, a, b);
}

static Tensor reduce_rows(Graph *graph, const Problem *problem, cudnnReduceTensorOp_t how, Tensor x) {
    return tp_cudnn_reduce(graph, tp_cudnn_virtual(graph, FLOAT, problem->arrays[TP_STATS]), how, x);
}

static Tensor transpose(Graph *graph, cudnnDataType_t type, Tensor x) {
    return tp_cudnn_reshape(graph, tp_cudnn_virtual(graph, type, swapped(x.extent)), x);
}

static Tensor hide_future(Graph *graph, const Problem *problem, Tensor x) {
    if (!problem->causal) return x;
    Tensor row = map_as(graph, CUDNN_DATA_INT32, (Pointwise){CUDNN_POINTWISE_GEN_INDEX, .x = x, .axis = 2});
    Tensor col = map_as(graph, CUDNN_DATA_INT32, (Pointwise){CUDNN_POINTWISE_GEN_INDEX, .x = x, .axis = 3});
    Tensor seen = map_as(graph, CUDNN_DATA_BOOLEAN, (Pointwise){CUDNN_POINTWISE_CMP_GE, .x = row, .b = col});
    Tensor masked = tp_cudnn_scalar(graph, MASKED);
    return map_as(graph, FLOAT, (Pointwise){CUDNN_POINTWISE_BINARY_SELECT, .x = x, .b = masked, .condition = seen});
}

static void forward(Graph *graph, const void *context) {
    const Problem *problem = context;
    Tensor q = array(graph, problem, TP_Q), kt = array_transposed(graph, problem, TP_K),
           v = array(graph, problem, TP_V);
    Tensor out = array(graph, problem, TP_OUT), stats = array(graph, problem, TP_STATS);
    Tensor scale = tp_cudnn_scalar(graph, SCALE);

    Tensor scores = binary(graph, CUDNN_POINTWISE_MUL, product(graph, problem, FLOAT, q, kt), scale);
    scores = hide_future(graph, problem, scores);
    Tensor top = reduce_rows(graph, problem, CUDNN_REDUCE_TENSOR_MAX, scores);
    Tensor powers = unary(graph, CUDNN_POINTWISE_EXP, binary(graph, CUDNN_POINTWISE_SUB, scores, top));
    Tensor sum = reduce_rows(graph, problem, CUDNN_REDUCE_TENSOR_ADD, powers);
    Tensor log_sum = unary(graph, CUDNN_POINTWISE_LOG, sum);
    tp_cudnn_pointwise(graph, stats, (Pointwise){CUDNN_POINTWISE_ADD, .x = top, .b = log_sum});
    Tensor weights = map_as(graph, narrow(problem), (Pointwise){CUDNN_POINTWISE_DIV, .x = powers, .b = sum});
    tp_cudnn_matmul(graph, out, weights, v);
}

/* The gradient `id` of the keys or the values is a^T b, summed over the query heads that share them. */
static void shared_gradient(Graph *graph, const Problem *problem, int id, Tensor a, Tensor b) {
    Tensor at = transpose(graph, narrow(problem), a), y = array(graph, problem, id);
    if (y.extent.shape[1] == b.extent.shape[1])
        tp_cudnn_matmul(graph, y, at, b);
    else
        tp_cudnn_reduce(graph, y, CUDNN_REDUCE_TENSOR_ADD, product(graph, problem, narrow(problem), at, b));
}

static void backward(Graph *graph, const void *context) {
    const Problem *problem = context;
    Tensor q = array(graph, problem, TP_Q), kt = array_transposed(graph, problem, TP_K);
    Tensor vt = array_transposed(graph, problem, TP_V), dq = array(graph, problem, TP_D_Q);
    Tensor out = array(graph, problem, TP_OUT), d_out = array(graph, problem, TP_D_OUT);
    Tensor stats = array(graph, problem, TP_STATS), row_dot = tp_cudnn_array(graph, ROW_DOT, FLOAT, stats.extent);
    Tensor scale = tp_cudnn_scalar(graph, SCALE);
    Tensor one = tp_cudnn_scalar(graph, ONE); /* where dropout's keep rate would stand */

    Tensor dot = reduce_rows(graph, problem, CUDNN_REDUCE_TENSOR_ADD, binary(graph, CUDNN_POINTWISE_MUL, d_out, out));
    tp_cudnn_pointwise(graph, row_dot, (Pointwise){CUDNN_POINTWISE_MUL, .x = dot, .b = one});

    Tensor scores = binary(graph, CUDNN_POINTWISE_MUL, product(graph, problem, FLOAT, q, kt), scale);
    scores = hide_future(graph, problem, binary(graph, CUDNN_POINTWISE_SUB, scores, stats));
    Tensor weights = unary(graph, CUDNN_POINTWISE_EXP, scores);
    shared_gradient(graph, problem, TP_D_V, weights, d_out);

    Tensor centred = binary(graph, CUDNN_POINTWISE_SUB, product(graph, problem, FLOAT, d_out, vt), row_dot);
    Tensor d_scores = binary(graph, CUDNN_POINTWISE_MUL, binary(graph, CUDNN_POINTWISE_MUL, centred, weights), scale);
    shared_gradient(graph, problem, TP_D_K, d_scores, q);

    /* Into float32 scratch, the kernel adds dQ up with atomics. Straight into dQ, it keeps d_scores and is repeatable.
     */
    Tensor k = transpose(graph, FLOAT, kt);
    if (problem->pass == TP_BACKWARD_REPEATABLE) {
        tp_cudnn_matmul(graph, dq, d_scores, k);
    } else {
        Tensor sum = tp_cudnn_array(graph, DQ_SUM, FLOAT, dense(problem, q.extent.shape[2], q.extent.shape[3]));
        tp_cudnn_matmul(graph, sum, d_scores, k);
        tp_cudnn_pointwise(graph, dq, (Pointwise){CUDNN_POINTWISE_IDENTITY, .x = sum});
    }
}

/* The workspace holds ROW_DOT, DQ_SUM, and then cuDNN's own. */
struct tp_attention_plan {
    tp_cudnn_plan cudnn;
    char *refusal; /* why there is no kernel, or NULL */
    bool causal;
    int64_t row_dot_bytes, dq_sum_bytes;
};

static tp_attention_plan *new_plan(tp_device device, const Problem *problem, tp_hash key) {
    tp_attention_plan *plan = tp_calloc(1, sizeof *plan);
    if (!plan) return NULL;
    const int64_t *q = problem->arrays[TP_Q].shape;
    int64_t column = q[0] * q[1] * q[2] * (int64_t)sizeof(float);
    plan->causal = problem->causal;
    if (problem->pass != TP_FORWARD) plan->row_dot_bytes = tp_round_up(column, 256);
    if (problem->pass == TP_BACKWARD) plan->dq_sum_bytes = tp_round_up(column * q[3], 256);
    tp_status status =
        tp_cudnn_make_plan(device, key, problem->pass == TP_FORWARD ? forward : backward, problem, &plan->cudnn);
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
    *workspace_bytes = plan->row_dot_bytes + plan->dq_sum_bytes + plan->cudnn.workspace_bytes;
    return plan;
}

tp_status tp_attention_execute(const tp_attention_plan *plan, void *const data[TP_ATTENTION_ARRAYS], float scale,
                               char *workspace) {
    float masked = -INFINITY, one = 1;
    void *all[IDS] = {[SCALE] = &scale, [MASKED] = plan->causal ? &masked : NULL};
    memcpy(all, data, TP_ATTENTION_ARRAYS * sizeof *data);
    if (plan->row_dot_bytes) {
        all[ROW_DOT] = workspace;
        all[DQ_SUM] = plan->dq_sum_bytes ? workspace + plan->row_dot_bytes : NULL;
        all[ONE] = &one;
        workspace += plan->row_dot_bytes + plan->dq_sum_bytes;
    }
    return tp_cudnn_execute(&plan->cudnn, IDS, all, workspace);
}
