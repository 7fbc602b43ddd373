/* Gather and scatter. Indices pass through check_index first, so no kernel can leave its buffer. */
#include "ops/ops.h"

tp_tensor *tp_check_index(tp_tensor *index, int64_t limit) {
    if (!tp_given("index", index)) return NULL;
    tp_dtype dtype = index->layout.dtype;
    if (tp_dtype_is_float(dtype) || dtype == TP_BOOL)
        return tp_refuse("indices must be integers, not %s", tp_dtype_name(dtype));
    if (limit < 1 && tp_numel(index)) return tp_refuse("cannot index a dimension of size 0");
    tp_layout once = index->layout; /* an expanded index is checked before it is expanded again */
    for (int d = 0; d < once.rank; d++)
        if (!once.strides[d]) once.shape[d] = tp_min(once.shape[d], 1);
    return tp_expand(tp_binary(check_index, tp_alias(index, &once), tp_integer(limit)), once.rank, index->layout.shape);
}

/* `index` must have x's rank, and be no larger outside `dim`. */
static tp_tensor *checked(const char *op, tp_tensor *x, int dim, tp_tensor *index) {
    if (!tp_given_dim(op, x, dim) || !tp_given(op, index) || !tp_same_device(op, x, index)) return NULL;
    bool fits = index->layout.rank == x->layout.rank;
    for (int d = 0; fits && d < x->layout.rank; d++) fits = d == dim || index->layout.shape[d] <= x->layout.shape[d];
    if (!fits)
        return tp_refuse("%s: an index of shape %s does not fit a tensor of shape %s", op, TP_SHAPE_TEXT(index),
                         TP_SHAPE_TEXT(x));
    tp_tensor *safe = tp_check_index(index, x->layout.shape[dim]);
    return safe || tp_last_status() != TP_INVALID ? safe : tp_refuse("%s: %s", op, tp_last_error());
}

/* x's layout with the index's shape, and a stride of 0 along `dim`, where the index gives the position. */
static tp_layout over_index(const tp_tensor *x, int dim, const tp_tensor *index) {
    tp_layout layout = x->layout;
    memcpy(layout.shape, index->layout.shape, sizeof layout.shape);
    layout.strides[dim] = 0;
    return layout;
}

static tp_tensor *gather(tp_tensor *x, int dim, tp_tensor *index) {
    tp_layout from = over_index(x, dim, index), layout = tp_layout_dense(&from, from.dtype);
    tp_tensor *y = tp_result(&layout);
    if (!y) return NULL;
    tp_operand operands[] = {tp_operand_of(x, &from), tp_operand_of(index, &index->layout), tp_operand_of(y, &layout)};
    tp_node node = {TP_GATHER,
                    0,
                    tp_dtype_compute(from.dtype),
                    tp_numel(y),
                    .pitch = x->layout.strides[dim],
                    .input_count = 2,
                    .output_count = 1,
                    .operands = operands};
    return node.count && tp_emit(layout.device, &node) ? NULL : y;
}

/* Scatters into `target`, a new tensor, and returns it. `source` is a number, or at least as large as the index. */
static tp_tensor *scatter_into(tp_tensor *target, int dim, tp_tensor *index, tp_tensor *source, bool add) {
    if (!target || !source) return NULL;
    int order[TP_MAX_RANK];
    for (int d = 0; d < TP_MAX_RANK; d++) order[d] = d == 0 ? dim : d - (d <= dim);
    tp_layout from = source->layout, to = over_index(target, dim, index);
    memcpy(from.shape, index->layout.shape, sizeof from.shape);
    from = tp_layout_permuted(&from, order);
    to = tp_layout_permuted(&to, order);
    tp_layout at = tp_layout_permuted(&index->layout, order);
    tp_operand operands[] = {tp_operand_of(source, &from), tp_operand_of(index, &at), tp_operand_of(target, &to)};
    tp_node node = {TP_SCATTER,
                    add ? TP_SUM : TP_OVERWRITE,
                    tp_dtype_compute(to.dtype),
                    tp_numel(index),
                    tp_numel(index) / tp_max(at.shape[0], 1),
                    target->layout.strides[dim],
                    .input_count = 2,
                    .output_count = 1,
                    .operands = operands};
    return node.count && tp_emit(to.device, &node) ? NULL : target;
}

/* ---- With their gradients. Each is the other's. ---- */

static tp_gradient_rule gather_gradient, scatter_gradient;

static tp_tensor *recorded_gather(tp_tensor *x, int dim, tp_tensor *index) {
    tp_tensor *y = index ? gather(x, dim, index) : NULL;
    tp_tape_notes notes = {.dim = dim, .second_order = true};
    return !y || tp_tape_record(&(tp_tape_entry){"gather", gather_gradient, 1, 1, 1, &x, &y, &index, &notes}) ? NULL
                                                                                                              : y;
}

/* Records that `y` is `x` with `source` scattered into it. */
static tp_tensor *record_scatter(tp_tensor *y, tp_tensor *x, int dim, tp_tensor *index, tp_tensor *source, bool add) {
    tp_tensor *inputs[] = {x, source};
    tp_tape_notes notes = {.op = add ? TP_SUM : TP_OVERWRITE, .dim = dim, .second_order = true};
    tp_tape_entry entry = {add ? "scatter_add" : "scatter", scatter_gradient, 2, 1, 1, inputs, &y, &index, &notes};
    return !y || tp_tape_record(&entry) ? NULL : y;
}

static tp_status gather_gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    const tp_layout *x = &node->inputs->layout;
    int dim = node->notes.dim;
    tp_tensor *zeros = tp_full_like(x, 0, tp_dtype_compute(x->dtype)), *index = tp_saved(node, 0), *g = grads[0];
    return tp_made(results[0] = record_scatter(scatter_into(zeros, dim, index, g, true), NULL, dim, index, g, true));
}

static tp_status scatter_gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    tp_tensor *g = grads[0], *index = tp_saved(node, 0);
    int dim = node->notes.dim;
    results[0] = g;
    if (tp_wanted(node, 0) && node->notes.op != TP_SUM) {
        tp_tensor *cleared = scatter_into(tp_clone(g), dim, index, tp_integer(0), false);
        TP_TRY(tp_made(results[0] = record_scatter(cleared, g, dim, index, NULL, false)));
    }
    return tp_wanted(node, 1) ? tp_made(results[1] = recorded_gather(g, dim, index)) : TP_OK;
}

tp_tensor *tp_gather(tp_tensor *x, int dim, tp_tensor *index) {
    return recorded_gather(x, dim, checked("gather", x, dim, index));
}

tp_tensor *tp_scatter(tp_tensor *x, int dim, tp_tensor *index, tp_tensor *source, bool add) {
    const char *op = add ? "scatter_add" : "scatter";
    index = source ? checked(op, x, dim, index) : NULL;
    if (!index || (source->storage && !tp_same_device(op, x, source))) return NULL;
    if (tp_check_number(op, x->layout.dtype, source)) return NULL;
    for (int d = 0; source && source->storage && d < index->layout.rank; d++) {
        if (source->layout.rank != index->layout.rank || source->layout.shape[d] < index->layout.shape[d])
            return tp_refuse("%s: a source of shape %s does not cover an index of shape %s", op, TP_SHAPE_TEXT(source),
                             TP_SHAPE_TEXT(index));
        if (source->layout.shape[d] > index->layout.shape[d])
            source = tp_slice(source, d, 0, index->layout.shape[d], 1);
    }
    tp_dtype dtype = x->layout.dtype; /* sums are made in a type that devices add atomically */
    tp_tensor *target = tp_clone(tp_cast(tp_detach(x), add ? tp_dtype_compute(dtype) : dtype));
    return record_scatter(tp_cast(scatter_into(target, dim, index, source, add), dtype), x, dim, index, source, add);
}
