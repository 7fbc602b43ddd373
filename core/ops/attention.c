/* Fused attention as an op: its checks, layouts and gradient. */
#include "ops/ops.h"

#include <math.h>

enum { SAVED = TP_STATS + 1 };

/* ---- Layouts ---- */

static tp_tensor *result_with(const tp_extent *extent, tp_dtype dtype, tp_device device) {
    tp_layout layout;
    tp_tensor *dense = tp_layout_make(&layout, 4, extent->shape, dtype, device) ? NULL : tp_result(&layout);
    memcpy(layout.strides, extent->strides, sizeof extent->strides);
    return dense ? tp_alias(dense, &layout) : NULL;
}

static bool is_readable(const tp_tensor *x) {
    const tp_layout *layout = &x->layout;
    for (int d = 0; d < 3; d++)
        if (layout->shape[d] > 1 && (layout->strides[d] <= 0 || layout->strides[d] % TP_ATTENTION_VECTOR)) return false;
    return layout->strides[3] == 1 && layout->offset % TP_ATTENTION_VECTOR == 0 &&
           (uintptr_t)x->storage->data % 16 == 0;
}

static tp_tensor *copy_by_token(tp_tensor *x) {
    tp_extent extent = tp_extent_by_token(x->layout.shape, x->layout.shape[3]);
    tp_tensor *copy = result_with(&extent, x->layout.dtype, x->layout.device);
    return copy && !tp_write(copy, x, false) ? copy : NULL;
}

static tp_attention_problem problem_for(const tp_attention_settings *settings, tp_tensor *const *operands) {
    tp_extent extents[TP_QKV];
    for (int i = 0; i < TP_QKV; i++) extents[i] = tp_extent_of(operands[i]->layout.shape, operands[i]->layout.strides);
    return tp_attention_problem_of(settings, operands[0]->layout.dtype, extents);
}

/* ---- Operands that are packed in one tensor ---- */

/* Whether the history of `x` is nothing but views of `base`, with no hook that must see a gradient on the way. */
static bool is_plain_view(const tp_tensor *x, const tp_tensor *base) {
    if (x->base != base || x->storage != base->storage || x->rewrites != base->rewrites) return false;
    const tp_tape_node *node = x->history.node, *origin = base->history.node ? base->history.node : base->leaf;
    while (node && node != origin && node->input_count == 1 && !node->hooks.count) node = node->inputs->edge.node;
    return node && node == origin;
}

/* The length of the piece that `x` takes from each of `*rows` equal rows of `base`; 0 if it is no such thing. */
static int64_t piece_of_rows(const tp_tensor *x, const tp_tensor *base, int64_t *rows) {
    int order[TP_MAX_RANK];
    tp_layout_order(&x->layout, order);
    tp_layout sorted = tp_layout_permuted(&x->layout, order);
    tp_map map = tp_map_of(&sorted);
    *rows = map.rank == 2 ? map.size[0] : 1;
    if (map.rank < 1 || map.rank > 2 || map.stride[map.rank - 1] != 1) return 0;
    return map.rank == 1 || map.stride[0] * map.size[0] == tp_numel(base) ? map.size[map.rank - 1] : 0;
}

/* The contiguous tensor that q, k and v cover exactly once, or NULL. */
static tp_tensor *tiled_base(tp_tensor *const *operands) {
    tp_tensor *base = operands[0]->base;
    if (!base || !tp_is_contiguous(base) || base->layout.stored != operands[0]->layout.stored) return NULL;
    int64_t rows[TP_QKV], lengths[TP_QKV], end = base->layout.offset;
    for (int i = 0; i < TP_QKV; i++) {
        lengths[i] = is_readable(operands[i]) && is_plain_view(operands[i], base)
                         ? piece_of_rows(operands[i], base, &rows[i])
                         : 0;
        if (!lengths[i] || rows[i] != rows[0]) return NULL;
    }
    for (int placed = 0; placed < TP_QKV; placed++) {
        int next = 0;
        while (next < TP_QKV && operands[next]->layout.offset != end) next++;
        if (next == TP_QKV) return NULL;
        end += lengths[next];
    }
    return base->layout.offset % TP_ATTENTION_VECTOR == 0 && (end - base->layout.offset) * rows[0] == tp_numel(base)
               ? base
               : NULL;
}

/* ---- The gradient ---- */

static tp_attention_settings backward_settings(bool causal, double scale, tp_tensor *const *operands,
                                               const tp_layout *packed) {
    tp_attention_settings settings = {tp_mode.repeatable ? TP_BACKWARD_REPEATABLE : TP_BACKWARD, causal, scale,
                                      .packed = packed != NULL};
    for (int i = 0; packed && i < TP_QKV; i++) settings.offsets[i] = operands[i]->layout.offset - packed->offset;
    return settings;
}

static tp_status gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    tp_tensor *inputs[SAVED + 1], *g = grads[0];
    for (int i = 0; i < SAVED; i++) inputs[i] = tp_saved(node, i);
    const tp_layout *out = &inputs[TP_OUT]->layout, *packed = node->input_count == 1 ? &node->inputs->layout : NULL;
    bool as_out = is_readable(g) && g->layout.stored == out->stored;
    for (int d = 0; d < 4; d++) as_out &= out->shape[d] == 1 || g->layout.strides[d] == out->strides[d];
    TP_TRY(tp_made(inputs[TP_D_OUT] = as_out ? g : copy_by_token(g)));

    tp_attention_settings settings = backward_settings(node->notes.op, node->notes.real, inputs, packed);
    tp_attention_problem problem = problem_for(&settings, inputs);
    for (int i = 0; i < node->input_count; i++) {
        tp_layout dense = tp_layout_dense(&node->inputs[i].layout, out->dtype);
        results[i] = packed ? tp_result(&dense) : result_with(&problem.arrays[TP_D_Q + i], out->dtype, out->device);
        TP_TRY(tp_made(results[i]));
    }
    return tp_emit_call(&(tp_call_request){tp_backend_for(g)->attention_gradient, SAVED + 1, node->input_count, inputs,
                                           results, &settings, sizeof settings, 0});
}

/* ---- The op ---- */

static tp_status check_shapes(tp_tensor *const *operands, double scale) {
    for (int i = 0; i < TP_QKV; i++)
        if (!tp_given("attention", operands[i]) || !tp_same_device("attention", operands[0], operands[i]))
            return tp_failure();
    const tp_layout *q = &operands[TP_Q]->layout, *k = &operands[TP_K]->layout, *v = &operands[TP_V]->layout;
    bool fit = q->rank == 4 && k->rank == 4 && v->rank == 4 && q->shape[0] == k->shape[0] &&
               q->shape[3] == k->shape[3] && !memcmp(k->shape, v->shape, 3 * sizeof *k->shape) && k->shape[1] &&
               q->shape[1] % k->shape[1] == 0;
    if (!fit)
        return tp_fail(TP_INVALID,
                       "attention: needs q (B, H, T, D), k (B, G, S, D) and v (B, G, S, E) where G divides H, got %s, "
                       "%s and %s",
                       TP_SHAPE_TEXT(operands[TP_Q]), TP_SHAPE_TEXT(operands[TP_K]), TP_SHAPE_TEXT(operands[TP_V]));
    return isfinite(scale) ? TP_OK : tp_fail(TP_INVALID, "attention: the scale must be finite, not %g", scale);
}

/* Why no kernel fits, as far as that is known without asking the library; or NULL. */
static const char *obstacle(tp_tensor *const *operands, double scale) {
    tp_dtype dtype = operands[0]->layout.stored;
    if (!tp_backend_for(operands[0])->attention) return "fused attention needs a GPU";
    if (scale <= 0) return "fused attention needs a positive scale";
    for (int i = 0; i < TP_QKV; i++) {
        const tp_layout *x = &operands[i]->layout;
        if (x->stored != TP_BFLOAT16 && x->stored != TP_FLOAT16)
            return tp_brief("fused attention needs bfloat16 or float16, not %s", tp_dtype_name(x->stored));
        if (x->stored != dtype) return "fused attention needs q, k and v of one dtype";
        if (!tp_layout_count(x)) return "fused attention needs tensors that are not empty";
        if (x->shape[3] % TP_ATTENTION_VECTOR || x->shape[3] > 256)
            return tp_brief("fused attention needs heads whose size is a multiple of 8 up to 256, not %lld",
                            (long long)x->shape[3]);
    }
    return NULL;
}

static bool has_kernel(const tp_attention_settings *settings, tp_tensor *const *operands) {
    tp_device device = tp_imitated(operands[0]->layout.device);
    tp_attention_problem problem = problem_for(settings, operands);
    return !tp_backend_of(device)->check_attention(device, &problem);
}

tp_tensor *tp_fused_attention(tp_tensor *q, tp_tensor *k, tp_tensor *v, bool causal, double scale) {
    tp_tensor *operands[] = {q, k, v}, *saved[SAVED];
    if (check_shapes(operands, scale)) return NULL;
    const char *why = obstacle(operands, scale);
    if (why) return tp_set_error(TP_UNAVAILABLE, "%s", why), NULL;
    for (int i = 0; i < TP_QKV; i++) {
        saved[i] = is_readable(operands[i]) ? operands[i] : copy_by_token(operands[i]);
        if (!saved[i]) return NULL;
    }

    /* Both passes are planned now, while the caller can still choose another way. */
    bool taped = tp_tape_listens(TP_QKV, operands);
    tp_tensor *base = taped ? tiled_base(operands) : NULL;
    tp_attention_settings forward = {TP_FORWARD, causal, .scale = scale};
    tp_attention_settings backward = backward_settings(causal, scale, saved, base ? &base->layout : NULL);
    if (!has_kernel(&forward, saved) || (taped && !has_kernel(&backward, saved))) return NULL;

    tp_attention_problem problem = problem_for(&forward, saved);
    saved[TP_OUT] = result_with(&problem.arrays[TP_OUT], q->layout.dtype, q->layout.device);
    saved[TP_STATS] = saved[TP_OUT] ? result_with(&problem.arrays[TP_STATS], TP_FLOAT32, q->layout.device) : NULL;
    if (!saved[TP_STATS] || tp_emit_call(&(tp_call_request){tp_backend_for(q)->attention, TP_QKV, 2, saved,
                                                            saved + TP_OUT, &forward, sizeof forward, 0}))
        return NULL;
    tp_tape_entry entry = {"attention",
                           gradient,
                           base ? 1 : TP_QKV,
                           1,
                           SAVED,
                           base ? &base : operands,
                           saved + TP_OUT,
                           saved,
                           &(tp_tape_notes){.op = causal, .real = scale}};
    return tp_tape_record(&entry) ? NULL : saved[TP_OUT];
}
