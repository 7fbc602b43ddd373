/* The ops that block formats are built from, beside ordinary ones. */
#include "ops/ops.h"

/* The matrix is symmetric. */
static tp_status hadamard_gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    (void)node;
    return tp_made(results[0] = tp_hadamard(grads[0]));
}

tp_tensor *tp_hadamard(tp_tensor *x) {
    if (!tp_given("hadamard", x)) return NULL;
    const tp_layout *from = &x->layout;
    int64_t size = from->rank ? from->shape[from->rank - 1] : 0;
    if (!tp_dtype_is_float(from->dtype) || (size != 1 && !tp_is_short_run(size)))
        return tp_refuse("hadamard: needs floats whose last size is a power of two up to %d, got %s %s", TP_LONGEST_RUN,
                         tp_dtype_name(from->dtype), TP_SHAPE_TEXT(x));
    if (size == 1) return tp_clone(x);
    tp_layout layout = tp_layout_dense(from, from->dtype);
    tp_tensor *y = tp_result(&layout);
    if (!y) return NULL;
    tp_operand operands[] = {tp_operand_of(x, from), tp_operand_of(y, &layout)};
    tp_node node = {TP_HADAMARD,          .compute = tp_dtype_compute(from->dtype),
                    .count = tp_numel(x), .cols = size,
                    .input_count = 1,     .output_count = 1,
                    .operands = operands};
    if (node.count && tp_emit(from->device, &node)) return NULL;
    return tp_tape_simple("hadamard", hadamard_gradient, x, y, NULL);
}

tp_tensor *tp_permuted_copy(tp_tensor *x, const int *order) {
    tp_tensor *view = tp_permute(tp_detach(x), order);
    if (!view) return NULL;
    tp_layout layout = tp_layout_dense(&view->layout, view->layout.dtype);
    layout.stored = view->layout.stored;
    tp_tensor *y = tp_result(&layout);
    if (!y) return NULL;
    int inverse[TP_MAX_RANK];
    for (int d = 0; d < layout.rank; d++) inverse[order[d]] = d;
    layout = tp_layout_permuted(&layout, inverse);
    return tp_emit_copy(y, &layout, tp_operand_of(x, &x->layout), false) ? NULL : y;
}
