/* Products of groups of rows. Their gradients, and the composed form, are in lua/taper/tensor/grouped.lua. */
#include "ops/ops.h"

/* Leaves the dtype that the routine takes in `operands`. */
static const tp_routine *routine_for(const tp_tensor *x, const int64_t stack[3], tp_dtype *operands) {
    const tp_backend *backend = tp_backend_for(x);
    bool known = tp_dtype_is_fp8(*operands) ? backend->has_fp8 != NULL : backend->matmul_dtypes >> *operands & 1;
    if (!known) *operands = tp_dtype_compute(*operands);
    if (!backend->grouped_matmul || !tp_dtype_is_float(*operands) || !tp_numel(x) || !stack[0] || !stack[1] ||
        !stack[2])
        return NULL;
    return backend->grouped_matmul(tp_imitated(x->layout.device), *operands, x->layout.shape[0], stack);
}

bool tp_has_grouped_product(tp_tensor *x, tp_tensor *weights, tp_dtype operands) {
    return x->layout.rank == 2 && weights->layout.rank == 3 && routine_for(x, weights->layout.shape, &operands);
}

tp_tensor *tp_check_counts(tp_tensor *valid) {
    return tp_binary(check_status, tp_cast(tp_unary(logical_not, valid), TP_INT64), tp_integer(TP_FAULT_COUNTS));
}

/* Row-major, at an address that a GPU's copy engine can take. */
static tp_tensor *packed(tp_tensor *x) {
    if (!x) return NULL;
    tp_layout dense = tp_layout_dense(&x->layout, x->layout.dtype);
    dense.offset = x->layout.offset;
    bool aligned = ((uintptr_t)x->storage->data + (uintptr_t)dense.offset * tp_dtype_size(dense.dtype)) % 16 == 0;
    return tp_is_contiguous(x) && aligned ? tp_alias(x, &dense) : tp_clone(x);
}

/* An operand as a batch of dense matrices in the routine's dtype. */
static tp_tensor *batch_of(tp_tensor *x, bool column_major, tp_dtype operands, tp_dtype computed) {
    x = x->layout.rank == 2 ? tp_unsqueeze(tp_detach(x), 0) : tp_detach(x);
    if (column_major) x = tp_transpose(x, 1, 2);
    x = packed(tp_dtype_is_fp8(operands) ? (tp_dtype_is_fp8(computed) ? x : tp_cast(x, computed))
                                         : tp_cast(tp_cast(x, operands), computed));
    return column_major ? tp_transpose(x, 1, 2) : x;
}

/* Appends the scales to the routine's inputs. */
static tp_status add_scales(tp_call_request *request, tp_tensor **inputs, tp_grouped_settings *settings,
                            const tp_grouped_scales *scales) {
    const int64_t *a = inputs[0]->layout.shape, *b = inputs[1]->layout.shape,
                  blocks = tp_ceil_div(a[2], TP_SCALE_BLOCK);
    tp_tensor *given[] = {scales->groups, scales->a_blocks, scales->b_blocks};
    const int64_t counts[] = {tp_numel(inputs[2]), blocks * a[1], blocks * b[0] * b[2]};
    settings->fast = scales->fast && !given[1];
    settings->scales = given[0] ? TP_GROUP_SCALES : given[1] ? TP_BLOCK_SCALES : 0;
    if (!given[1] != !given[2] || (given[1] && (given[0] || !tp_dtype_is_fp8(inputs[0]->layout.stored))))
        return tp_fail(TP_INVALID, "grouped_product: block scales are for both of two FP8 operands, with no others");
    if (settings->scales && !tp_backend_for(inputs[0])->has_fp8)
        return tp_fail(TP_INVALID, "grouped_product: this device takes no scales");
    for (int i = 0; i < TP_LENGTH(given); i++) {
        if (!given[i]) continue;
        if (!tp_given("grouped_product", given[i]) || !tp_same_device("grouped_product", inputs[0], given[i]))
            return tp_failure();
        if (given[i]->layout.stored != TP_FLOAT32 || tp_numel(given[i]) != counts[i])
            return tp_fail(TP_INVALID, "grouped_product: scales of shape %s do not fit", TP_SHAPE_TEXT(given[i]));
        TP_TRY(tp_made(inputs[request->input_count++] = packed(tp_detach(given[i]))));
    }
    return TP_OK;
}

static tp_tensor *multiply(tp_tensor *a, tp_tensor *b, tp_tensor *ends, tp_dtype operands, tp_dtype dtype,
                           const tp_grouped_scales *scales) {
    bool by_depth = b->layout.rank == 2;
    int64_t rows = a->layout.shape[0], n = b->layout.shape[b->layout.rank - 1];
    int64_t stack[] = {tp_numel(ends), a->layout.shape[1], n};
    if (by_depth ? b->layout.shape[0] != rows : b->layout.shape[0] != stack[0] || b->layout.shape[1] != stack[1])
        return tp_refuse("grouped_product: shapes %s, %s and %s do not fit", TP_SHAPE_TEXT(a), TP_SHAPE_TEXT(b),
                         TP_SHAPE_TEXT(ends));
    tp_dtype computed = operands;
    const tp_routine *routine = routine_for(a, stack, &computed);
    bool fp8 = tp_dtype_is_fp8(computed);
    if (!routine || (fp8 && rows % TP_SCALE_BLOCK))
        return tp_refuse("grouped_product: this device has no kernel for %s of these sizes", tp_dtype_name(operands));
    bool transposed = !by_depth && b->layout.strides[1] == 1 && b->layout.strides[2] != 1;
    bool in_place = a->layout.strides[1] == 1 && !(scales && (scales->a_blocks || scales->fast));
    a = batch_of(a, fp8 && by_depth && !in_place, operands, computed);
    tp_tensor *inputs[5] = {tp_as_matrix(by_depth ? tp_transpose(a, 1, 2) : a),
                            tp_as_matrix(batch_of(b, fp8 || transposed, operands, computed)), tp_contiguous(ends)};
    bool direct = dtype == computed || (fp8 && (dtype == TP_BFLOAT16 || dtype == TP_FLOAT16));
    tp_layout layout;
    if (!inputs[0] || !inputs[1] || !inputs[2] ||
        tp_layout_make(&layout, 3, by_depth ? stack : (int64_t[]){1, rows, n},
                       direct ? dtype : tp_dtype_compute(computed), ends->layout.device))
        return NULL;
    tp_tensor *y = tp_result(&layout);
    tp_grouped_settings settings = {.by_depth = by_depth};
    tp_call_request request = {routine, 3, 1, inputs, &y, &settings, sizeof settings, 0};
    if (!y || (scales && add_scales(&request, inputs, &settings, scales)) || tp_emit_call(&request)) return NULL;
    return tp_cast(by_depth ? y : tp_select(y, 0, 0), dtype);
}

tp_tensor *tp_grouped_product(tp_tensor *a, tp_tensor *b, tp_tensor *ends, tp_dtype operands, tp_dtype dtype,
                              const tp_grouped_scales *scales) {
    const char *op = "grouped_product";
    if (!tp_given(op, a) || !tp_given(op, b) || !tp_given(op, ends) || !tp_same_device(op, a, b) ||
        !tp_same_device(op, a, ends))
        return NULL;
    if (a->layout.rank != 2 || b->layout.rank < 2 || b->layout.rank > 3 || ends->layout.stored != TP_INT32)
        return tp_refuse("%s: needs a matrix, a matrix or a stack, and int32 ends", op);
    if (tp_dtype_is_fp8(operands) && !(tp_dtype_is_fp8(a->layout.stored) && tp_dtype_is_fp8(b->layout.stored)))
        return tp_refuse("%s: FP8 operands must be rounded already", op);
    tp_mode_set modes = tp_mode;
    tp_mode.grad = false;
    tp_tensor *y = multiply(a, b, ends, operands, dtype, scales);
    tp_mode = modes;
    return y;
}
