/* Products of groups of rows. Their gradients, and the composed form, are in lua/taper/tensor/grouped.lua. */
#include "ops/ops.h"

/* Leaves the dtype that the routine takes in `operands`. */
static const tp_routine *routine_for(const tp_tensor *x, const int64_t stack[3], tp_dtype *operands) {
    const tp_backend *backend = tp_backend_for(x);
    if (!(backend->matmul_dtypes >> *operands & 1)) *operands = tp_dtype_compute(*operands);
    if (!backend->grouped_matmul || !tp_dtype_is_float(*operands) || !tp_numel(x) || !stack[0] || !stack[1] ||
        !stack[2])
        return NULL;
    return backend->grouped_matmul(tp_imitated(x->layout.device), *operands, x->layout.shape[0], stack);
}

bool tp_has_grouped_product(tp_tensor *x, tp_tensor *weights, tp_dtype operands) {
    return x->layout.rank == 2 && weights->layout.rank == 3 && routine_for(x, weights->layout.shape, &operands);
}

/* Row-major, at an address that a GPU's copy engine can take. */
static tp_tensor *packed(tp_tensor *x, tp_dtype operands, tp_dtype computed) {
    x = tp_cast(tp_cast(tp_detach(x), operands), computed);
    if (!x) return NULL;
    tp_layout dense = tp_layout_dense(&x->layout, computed);
    dense.offset = x->layout.offset;
    bool aligned = ((uintptr_t)x->storage->data + (uintptr_t)dense.offset * tp_dtype_size(computed)) % 16 == 0;
    return tp_is_contiguous(x) && aligned ? tp_alias(x, &dense) : tp_clone(x);
}

static tp_tensor *multiply(tp_tensor *a, tp_tensor *b, tp_tensor *ends, tp_dtype operands, tp_dtype dtype) {
    bool by_depth = b->layout.rank == 2;
    int64_t rows = a->layout.shape[0], n = b->layout.shape[b->layout.rank - 1];
    int64_t stack[] = {tp_numel(ends), a->layout.shape[1], n};
    if (by_depth ? b->layout.shape[0] != rows : b->layout.shape[0] != stack[0] || b->layout.shape[1] != stack[1])
        return tp_refuse("grouped_product: shapes %s, %s and %s do not fit", TP_SHAPE_TEXT(a), TP_SHAPE_TEXT(b),
                         TP_SHAPE_TEXT(ends));
    tp_dtype computed = operands;
    const tp_routine *routine = routine_for(a, stack, &computed);
    if (!routine)
        return tp_refuse("grouped_product: this device has no kernel for %s of these sizes", tp_dtype_name(operands));
    bool transposed = !by_depth && b->layout.strides[1] == 1 && b->layout.strides[2] != 1;
    b = transposed ? tp_transpose(packed(tp_transpose(b, 1, 2), operands, computed), 1, 2)
                   : packed(b, operands, computed);
    a = tp_unsqueeze(packed(a, operands, computed), 0);
    tp_tensor *inputs[] = {tp_as_matrix(by_depth ? tp_transpose(a, 1, 2) : a),
                           tp_as_matrix(by_depth ? tp_unsqueeze(b, 0) : b), tp_contiguous(ends)};
    tp_layout layout;
    if (!inputs[0] || !inputs[1] || !inputs[2] ||
        tp_layout_make(&layout, 3, by_depth ? stack : (int64_t[]){1, rows, n},
                       dtype == computed ? dtype : tp_dtype_compute(computed), ends->layout.device))
        return NULL;
    tp_tensor *y = tp_result(&layout);
    tp_grouped_settings settings = {by_depth};
    if (!y || tp_emit_call(&(tp_call_request){routine, 3, 1, inputs, &y, &settings, sizeof settings, 0})) return NULL;
    return tp_cast(by_depth ? y : tp_select(y, 0, 0), dtype);
}

tp_tensor *tp_grouped_product(tp_tensor *a, tp_tensor *b, tp_tensor *ends, tp_dtype operands, tp_dtype dtype) {
    const char *op = "grouped_product";
    if (!tp_given(op, a) || !tp_given(op, b) || !tp_given(op, ends) || !tp_same_device(op, a, b) ||
        !tp_same_device(op, a, ends))
        return NULL;
    if (a->layout.rank != 2 || b->layout.rank < 2 || b->layout.rank > 3 || ends->layout.stored != TP_INT32)
        return tp_refuse("%s: needs a matrix, a matrix or a stack, and int32 ends", op);
    tp_mode_set modes = tp_mode;
    tp_mode.grad = false;
    tp_tensor *y = multiply(a, b, ends, operands, dtype);
    tp_mode = modes;
    return y;
}
