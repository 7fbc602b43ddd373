/* Matrix products. Autocast happens inside the op, so a float32 weight gets its gradient in float32 straight from
 * the product of 16-bit operands. */
#include "ops/ops.h"

/* ---- One batched product, without a gradient ---- */

static bool walks_by(const tp_layout *x, int fine, int coarse) {
    return x->strides[fine] == 1 && x->strides[coarse] >= x->shape[fine];
}

tp_tensor *tp_as_matrix(tp_tensor *x) {
    if (!x) return NULL;
    tp_layout layout = x->layout;
    for (int d = 1; d < 3; d++) /* the stride of a lone row or column is ours to choose */
        if (layout.shape[d] == 1)
            layout.strides[d] = layout.strides[3 - d] == 1 && layout.shape[3 - d] > 1 ? layout.shape[3 - d] : 1;
    return walks_by(&layout, 2, 1) || walks_by(&layout, 1, 2) ? tp_alias(x, &layout) : tp_clone(x);
}

/* The product of integers, which no library multiplies, as a broadcast multiplication and a sum. */
static tp_tensor *sum_of_products(tp_tensor *a, tp_tensor *b, tp_dtype dtype) {
    size_t scope = tp_scope_begin();
    tp_fuse_begin();
    return tp_fuse_leave(
        scope, tp_reduce(TP_SUM, tp_binary(mul, tp_unsqueeze(a, 3), tp_unsqueeze(b, 1)), 1U << 2, false, dtype));
}

static bool is_transpose(const tp_tensor *a, const tp_tensor *b) {
    const tp_layout *x = &a->layout, *y = &b->layout;
    return a->storage == b->storage && x->stored == y->stored && x->dtype == y->dtype && x->offset == y->offset &&
           x->shape[1] == y->shape[2] && (x->shape[0] == 1 || x->strides[0] == y->strides[0]) &&
           x->strides[1] == y->strides[2] && x->strides[2] == y->strides[1];
}

tp_tensor *tp_product(tp_tensor *a, tp_tensor *b, tp_tensor *bias, tp_dtype dtype) {
    if (!a || !b) return NULL;
    const tp_backend *backend = tp_backend_for(a);
    tp_dtype operands = tp_dtype_promote(a->layout.dtype, b->layout.dtype);
    if (!(backend->matmul_dtypes >> operands & 1)) operands = tp_dtype_compute(operands);
    tp_layout layout;
    int64_t shape[] = {a->layout.shape[0], a->layout.shape[1], b->layout.shape[2]};
    if (tp_layout_make(&layout, 3, shape, dtype == operands ? dtype : tp_dtype_compute(operands), a->layout.device))
        return NULL;

    tp_tensor *y = NULL;
    if (!tp_dtype_is_float(operands)) {
        y = sum_of_products(a, b, dtype);
    } else if (!tp_numel(a) || !tp_numel(b)) {
        y = tp_full_like(&layout, 0, layout.dtype);
    } else {
        bool fused = bias && backend->fuses_bias && layout.dtype == operands && shape[0] == 1;
        tp_tensor *inputs[] = {tp_as_matrix(tp_cast(a, operands)), tp_as_matrix(tp_cast(b, operands)),
                               fused ? tp_contiguous(tp_cast(bias, layout.dtype)) : NULL};
        y = inputs[0] && inputs[1] && (inputs[2] || !fused) ? tp_result(&layout) : NULL;
        tp_matmul_settings settings = {tp_mode.tf32, !fused && is_transpose(a, b)};
        if (!y ||
            tp_emit_call(&(tp_call_request){backend->matmul, 2 + fused, 1, inputs, &y, &settings, sizeof settings, 0}))
            return NULL;
        if (fused) bias = NULL;
    }
    return tp_cast(bias ? tp_binary(add, y, bias) : y, dtype);
}

/* ---- With its gradient ---- */

static tp_gradient_rule product_gradient;

/* tp_product of the operands cast to `operands` (-1: as they are), with its gradient. */
static tp_tensor *recorded_product(const char *op, tp_tensor *a, tp_tensor *b, tp_tensor *bias, tp_dtype operands,
                                   tp_dtype dtype) {
    if (!a || !b) return NULL;
    tp_tensor *inputs[] = {a, b, bias}, *cast[3] = {0};
    for (int i = 0; i < 3; i++) {
        if (!inputs[i]) continue;
        cast[i] = operands < 0 ? tp_detach(inputs[i]) : tp_cast(tp_detach(inputs[i]), operands);
        if (!cast[i]) return NULL;
    }
    tp_tensor *y = tp_product(cast[0], cast[1], cast[2], dtype);
    tp_tensor *saved[] = {tp_requires_grad(b) ? cast[0] : NULL, tp_requires_grad(a) ? cast[1] : NULL};
    tp_tape_notes notes = {.second_order = true, .saves_casts = true};
    return !y || tp_tape_record(&(tp_tape_entry){op, product_gradient, 3, 1, 2, inputs, &y, saved, &notes}) ? NULL : y;
}

/* left x right with the dtype of `like`. It is column-major if that is, so a weight's gradient needs no transposing. */
static tp_tensor *product_like(tp_tensor *left, tp_tensor *right, const tp_layout *like) {
    if (!walks_by(like, 1, 2) || walks_by(like, 2, 1))
        return recorded_product("matmul", left, right, NULL, -1, like->dtype);
    return tp_transpose(
        recorded_product("matmul", tp_transpose(right, 1, 2), tp_transpose(left, 1, 2), NULL, -1, like->dtype), 1, 2);
}

static tp_status product_gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    tp_tensor *g = tp_mode.grad ? grads[0] : tp_as_matrix(grads[0]); /* which makes an alias with no history */
    TP_TRY(tp_made(results[2] = g));
    if (tp_wanted(node, 0))
        TP_TRY(tp_made(results[0] = product_like(g, tp_transpose(tp_saved(node, 1), 1, 2), &node->inputs[0].layout)));
    if (tp_wanted(node, 1))
        TP_TRY(tp_made(results[1] = product_like(tp_transpose(tp_saved(node, 0), 1, 2), g, &node->inputs[1].layout)));
    return TP_OK;
}

tp_status tp_product_dtype(const char *op, const tp_tensor *a, const tp_tensor *b, tp_dtype *result) {
    tp_dtype dtype = a->layout.dtype, other = b->layout.dtype;
    bool lowered = tp_mode.autocast >= 0 && tp_dtype_is_float(dtype) && tp_dtype_is_float(other) &&
                   dtype != TP_FLOAT64 && other != TP_FLOAT64;
    if (!lowered && dtype != other)
        return tp_fail(TP_INVALID, "%s: the dtypes differ, %s and %s", op, tp_dtype_name(dtype), tp_dtype_name(other));
    *result = lowered ? tp_mode.autocast : dtype;
    return TP_OK;
}

static tp_tensor *batched(const char *op, tp_tensor *a, tp_tensor *b, tp_tensor *bias) {
    tp_dtype dtype = 0;
    return !a || !b || tp_product_dtype(op, a, b, &dtype) ? NULL : recorded_product(op, a, b, bias, dtype, dtype);
}

/* ---- Shapes ---- */

static int64_t size_of(const tp_tensor *x, int from_end) { return x->layout.shape[x->layout.rank - from_end]; }

tp_layout tp_batch_of(const tp_tensor *x) {
    tp_layout batch = x->layout;
    batch.rank = (int)tp_max(batch.rank - 2, 0);
    return batch;
}

tp_tensor *tp_stacked(tp_tensor *x, tp_layout batch) {
    if (!x) return NULL;
    int64_t shape[] = {tp_layout_count(&batch), size_of(x, 2), size_of(x, 1)};
    batch.shape[batch.rank] = shape[1];
    batch.shape[batch.rank + 1] = shape[2];
    return tp_reshape(tp_expand(x, batch.rank + 2, batch.shape), 3, shape);
}

static tp_tensor *multiply(const char *op, tp_tensor *a, tp_tensor *b, tp_tensor *bias) {
    int64_t k = size_of(a, 1), n = b->layout.rank > 1 ? size_of(b, 1) : 1;
    tp_layout result = tp_batch_of(a), others = tp_batch_of(b);
    if (!tp_layout_broadcast(&result, &others))
        return tp_refuse("%s: the batches of %s and %s do not broadcast", op, TP_SHAPE_TEXT(a), TP_SHAPE_TEXT(b));
    tp_tensor *y = NULL;
    if (b->layout.rank <= 2) { /* one tall product beats a batch */
        int64_t rows = tp_layout_count(&result) * (a->layout.rank > 1 ? size_of(a, 2) : 1);
        y = batched(op, tp_reshape(a, 3, (int64_t[]){1, rows, k}), tp_reshape(b, 3, (int64_t[]){1, k, n}), bias);
    } else {
        y = batched(op, tp_stacked(a->layout.rank > 1 ? a : tp_unsqueeze(a, 0), result), tp_stacked(b, result), bias);
    }
    if (a->layout.rank > 1) result.shape[result.rank++] = size_of(a, 2);
    if (b->layout.rank > 1) result.shape[result.rank++] = n;
    return tp_view(y, result.rank, result.shape);
}

tp_tensor *tp_matmul(tp_tensor *a, tp_tensor *b) {
    if (!tp_given("matmul", a) || !tp_given("matmul", b) || !tp_same_device("matmul", a, b)) return NULL;
    if (!a->layout.rank || !b->layout.rank)
        return tp_refuse("matmul: needs dimensions, got %s and %s", TP_SHAPE_TEXT(a), TP_SHAPE_TEXT(b));
    if (size_of(a, 1) != size_of(b, b->layout.rank > 1 ? 2 : 1))
        return tp_refuse("matmul: inner sizes differ, %s and %s", TP_SHAPE_TEXT(a), TP_SHAPE_TEXT(b));
    return multiply("matmul", a, b, NULL);
}

tp_tensor *tp_linear(tp_tensor *x, tp_tensor *weight, tp_tensor *bias) {
    if (!tp_given("linear", x) || !tp_given("linear", weight) || !tp_same_device("linear", x, weight)) return NULL;
    if (bias && (!tp_given("linear", bias) || !tp_same_device("linear", x, bias))) return NULL;
    if (!x->layout.rank || weight->layout.rank != 2 || size_of(x, 1) != size_of(weight, 1))
        return tp_refuse("linear: inner sizes differ, input %s and weight %s", TP_SHAPE_TEXT(x), TP_SHAPE_TEXT(weight));
    if (bias && (bias->layout.rank != 1 || size_of(bias, 1) != size_of(weight, 2)))
        return tp_refuse("linear: bias %s does not fit weight %s", TP_SHAPE_TEXT(bias), TP_SHAPE_TEXT(weight));
    tp_tensor *transposed = tp_transpose(weight, 0, 1);
    return transposed ? multiply("linear", x, transposed, bias) : NULL;
}
