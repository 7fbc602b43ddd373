/* The layouts and the cost of an attention pass. */
#include "ir/attention.h"

/* The stride of a dimension of size 1 means nothing to us, but the library checks it. */
tp_extent tp_extent_of(const int64_t *shape, const int64_t *strides) {
    tp_extent extent;
    for (int d = 0; d < 4; d++) {
        bool valid = strides[d] > 0 && strides[d] % TP_ATTENTION_VECTOR == 0;
        extent.shape[d] = shape[d];
        extent.strides[d] = shape[d] > 1 || d == 3 || valid ? strides[d] : shape[3];
    }
    return extent;
}

tp_extent tp_extent_by_token(const int64_t *shape, int64_t width) {
    return (tp_extent){{shape[0], shape[1], shape[2], width},
                       {shape[2] * shape[1] * width, width, shape[1] * width, 1}};
}

tp_attention_problem tp_attention_problem_of(const tp_attention_settings *settings, tp_dtype dtype,
                                             const tp_extent operands[TP_QKV]) {
    tp_attention_problem problem = {settings->pass, dtype, .causal = settings->causal};
    const int64_t *q = operands[TP_Q].shape;
    memcpy(problem.arrays, operands, TP_QKV * sizeof *operands);
    problem.arrays[TP_OUT] = tp_extent_by_token(q, operands[TP_V].shape[3]);
    problem.arrays[TP_STATS] = (tp_extent){{q[0], q[1], q[2], 1}, {q[1] * q[2], q[2], 1, 1}};
    if (settings->pass == TP_FORWARD) return problem;
    problem.arrays[TP_D_OUT] = problem.arrays[TP_OUT];
    for (int i = 0; i < TP_QKV; i++)
        problem.arrays[TP_D_Q + i] =
            settings->packed ? operands[i] : tp_extent_by_token(operands[i].shape, operands[i].shape[3]);
    return problem;
}

/* The gradient has five products to the forward pass's two. */
double tp_attention_flops(const tp_node *node) {
    const tp_attention_settings *settings = (const tp_attention_settings *)node->settings;
    const int64_t *q = node->operands[TP_Q].map.size, *v = node->operands[TP_V].map.size;
    double seen = (double)(q[0] * q[1] * q[2] * v[2]) / (settings->causal ? 2 : 1);
    return 2 * seen * (double)(q[3] + v[3]) * (settings->pass == TP_FORWARD ? 1 : 2.5);
}

int64_t tp_scores_in_band(const tp_tiled_settings *settings) {
    int64_t seen = 0;
    for (int64_t query = 0; query < settings->queries; query++)
        seen += tp_max(0, tp_min(query + settings->ahead + 1, settings->keys) - tp_max(query - settings->behind, 0));
    return seen;
}

double tp_tiled_attention_flops(const tp_node *node) {
    const tp_tiled_settings *settings = (const tp_tiled_settings *)node->settings;
    int64_t d = node->operands[TP_Q].map.size[3],
            e = node->operands[TP_V].map.size[settings->pass == TP_FP8_PASS ? 2 : 3];
    const int64_t depths[] = {[TP_FORWARD_PASS] = d + e,
                              [TP_FP8_PASS] = d + e,
                              [TP_DELTA_PASS] = d + e,
                              [TP_QUERY_GRADIENT_PASS] = 2 * d + e,
                              [TP_KEY_GRADIENT_PASS] = 2 * (d + e),
                              [TP_GRADIENT_PASS] = 3 * d + 2 * e};
    return 2.0 * settings->batch * settings->heads * (double)tp_scores_in_band(settings) *
           (double)depths[settings->pass];
}
