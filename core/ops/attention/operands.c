/* What both fused forms of attention need of their operands. */
#include "ops/attention/operands.h"

#include <math.h>

/* ---- Layouts ---- */

tp_tensor *tp_attention_result(const tp_extent *extent, tp_dtype dtype, tp_device device) {
    tp_layout layout;
    tp_tensor *dense = tp_layout_make(&layout, 4, extent->shape, dtype, device) ? NULL : tp_result(&layout);
    memcpy(layout.strides, extent->strides, sizeof extent->strides);
    return dense ? tp_alias(dense, &layout) : NULL;
}

bool tp_attention_can_read(const tp_tensor *x) {
    const tp_layout *layout = &x->layout;
    for (int d = 0; d < 3; d++)
        if (layout->shape[d] > 1 && (layout->strides[d] <= 0 || layout->strides[d] % TP_ATTENTION_VECTOR)) return false;
    return layout->strides[3] == 1 && layout->offset % TP_ATTENTION_VECTOR == 0 &&
           (uintptr_t)x->storage->data % 16 == 0;
}

tp_tensor *tp_attention_copy(tp_tensor *x) {
    tp_extent extent = tp_extent_by_token(x->layout.shape, x->layout.shape[3]);
    tp_tensor *copy = tp_attention_result(&extent, x->layout.dtype, x->layout.device);
    return copy && !tp_write(copy, x, false) ? copy : NULL;
}

tp_tensor *tp_attention_readable(tp_tensor *x) { return !x || tp_attention_can_read(x) ? x : tp_attention_copy(x); }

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

tp_tensor *tp_attention_packed_base(tp_tensor *const *operands) {
    tp_tensor *base = operands[0]->base;
    if (!base || !tp_is_contiguous(base) || base->layout.stored != operands[0]->layout.stored) return NULL;
    int64_t rows[TP_QKV], lengths[TP_QKV], end = base->layout.offset;
    for (int i = 0; i < TP_QKV; i++) {
        lengths[i] = tp_attention_can_read(operands[i]) && is_plain_view(operands[i], base)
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

/* ---- Checks ---- */

tp_status tp_attention_check_beside(const tp_tensor *q, int count, tp_tensor *const *tensors) {
    for (int i = 0; i < count; i++)
        if (!tp_given("attention", tensors[i]) || !tp_same_device("attention", q, tensors[i])) return tp_failure();
    return TP_OK;
}

tp_status tp_attention_check(tp_tensor *const *operands, double scale) {
    TP_TRY(tp_attention_check_beside(operands[0], TP_QKV, operands));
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

const char *tp_attention_obstacle(tp_tensor *const *operands, double scale) {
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
