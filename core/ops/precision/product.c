/* Products of scaled factors: on FP8 tensor cores where the device has them, else through the ordinary product. */
#include "ops/ops.h"

bool tp_has_fp8_products(tp_device device, bool blocks) {
    tp_device target = tp_imitated(device);
    return !tp_device_ready(device) && tp_backend_of(target)->has_fp8 && tp_backend_of(target)->has_fp8(target, blocks);
}

bool tp_transposes_fp8(tp_device device) {
    tp_device target = tp_imitated(device);
    return tp_has_fp8_products(device, false) && tp_backend_of(target)->transposes_fp8(target);
}

static bool is_fp8(const tp_tensor *x) { return tp_dtype_is_fp8(x->layout.stored); }

static tp_tensor *scale_of(const tp_factor *factor) {
    if (factor->scale) return tp_reshape(tp_detach(factor->scale), 0, NULL);
    return tp_full(0, NULL, tp_integer(1), TP_FLOAT32, factor->values->layout.device);
}

/* Emits fp8_matmul or scaled_matmul, whose first two inputs are the matrices. A NULL bias comes last. */
static tp_tensor *call(const tp_routine *routine, int count, tp_tensor *const *inputs, tp_dtype dtype,
                       const tp_fp8_settings *settings) {
    for (int i = 0; i < count; i++)
        if (!inputs[i]) return NULL;
    tp_layout layout;
    int64_t shape[] = {1, inputs[0]->layout.shape[1], inputs[1]->layout.shape[2]};
    tp_tensor *y = tp_layout_make(&layout, 3, shape, dtype, inputs[0]->layout.device) ? NULL : tp_result(&layout);
    tp_call_request request = {routine, count, 1, inputs, &y, settings, settings ? sizeof *settings : 0, 0};
    return !y || tp_emit_call(&request) ? NULL : y;
}

/* ---- FP8 tensor cores ---- */

enum { LONGEST_TRANSPOSED = 1 << 29 };

/* A matrix as a row-major one that starts on a 16-byte boundary, padded with `filler` to `rows` x `cols`. */
static tp_tensor *padded(tp_tensor *x, int64_t rows, int64_t cols, int filler) {
    x = x ? tp_detach(x) : NULL;
    if (!x) return NULL;
    const tp_layout *layout = &x->layout;
    bool aligned = ((uintptr_t)x->storage->data | (uint64_t)layout->offset * tp_dtype_size(layout->stored)) % 16 == 0;
    if (layout->shape[0] == rows && layout->shape[1] == cols && aligned && tp_is_contiguous(x)) return x;
    if (layout->shape[0] == rows && layout->shape[1] == cols) return tp_clone(x);
    tp_tensor *y = tp_empty(2, (int64_t[]){rows, cols}, layout->stored, layout->device);
    tp_tensor *top = tp_slice(y, 0, 0, layout->shape[0], 1);
    bool failed = tp_write(tp_slice(y, 0, layout->shape[0], rows - layout->shape[0], 1), tp_integer(filler), true) ||
                  tp_write(tp_slice(top, 1, layout->shape[1], cols - layout->shape[1], 1), tp_integer(filler), true) ||
                  tp_write(tp_slice(top, 1, 0, layout->shape[1], 1), x, true);
    return failed ? NULL : y;
}

static int64_t padded_rows(const tp_factor *factor) {
    return tp_round_up(factor->values->layout.shape[0], tp_max(factor->block_rows, TP_FP8_MULTIPLE));
}

/* Codes move as bytes, which need no decoding. */
static tp_tensor *padded_codes(const tp_factor *factor, int64_t k, bool column_major) {
    tp_dtype stored = factor->values->layout.stored;
    tp_tensor *bytes = tp_reinterpret(factor->values, TP_UINT8, TP_UINT8);
    bytes = column_major ? tp_transpose(padded(tp_transpose(bytes, 0, 1), k, padded_rows(factor), 0), 0, 1)
                         : padded(bytes, padded_rows(factor), k, 0);
    return tp_unsqueeze(tp_reinterpret(bytes, stored, stored), 0);
}

static tp_tensor *arranged_scales(const tp_factor *factor) {
    if (!factor->block_rows) return padded(tp_view(scale_of(factor), 2, (int64_t[]){1, 1}), 1, 1, 1);
    const int64_t *shape = factor->scale->layout.shape;
    if (factor->block_rows == 1) return padded(tp_transpose(factor->scale, 0, 1), shape[1], padded_rows(factor), 1);
    return padded(factor->scale, shape[0], tp_round_up(shape[1], 4), 1);
}

static tp_tensor *on_tensor_cores(const tp_factor *a, const tp_factor *b, tp_tensor *bias, tp_dtype dtype, bool fast) {
    int64_t m = a->values->layout.shape[0], n = b->values->layout.shape[0];
    int64_t k = tp_round_up(a->values->layout.shape[1], a->block_rows ? TP_SCALE_BLOCK : TP_FP8_MULTIPLE);
    tp_dtype sums = dtype == TP_BFLOAT16 || dtype == TP_FLOAT16 ? dtype : TP_FLOAT32;
    bool fused = bias && sums != TP_FLOAT32; /* a float32 result would take only a bfloat16 bias */
    const tp_layout *left = &a->values->layout;
    bool column_major = left->strides[0] == 1 && left->strides[1] > 1 && !a->block_rows && !fast &&
                        tp_max(tp_max(m, n), k) < LONGEST_TRANSPOSED && tp_transposes_fp8(left->device);
    tp_tensor *inputs[] = {padded_codes(a, k, column_major), tp_transpose(padded_codes(b, k, false), 1, 2),
                           arranged_scales(a), arranged_scales(b),
                           fused ? padded(tp_unsqueeze(bias, 0), 1, padded_rows(b), 0) : NULL};
    tp_fp8_settings settings = {a->block_rows, b->block_rows, fast};
    tp_tensor *y =
        tp_slice(tp_slice(call(tp_backend_for(a->values)->fp8_matmul, 4 + fused, inputs, sums, &settings), 1, 0, m, 1),
                 2, 0, n, 1);
    return tp_contiguous(tp_cast(bias && !fused ? tp_binary(add, y, bias) : y, dtype));
}

static bool suits_tensor_cores(const tp_factor *a, const tp_factor *b) {
    return a->values->layout.rank == 2 && is_fp8(a->values) && is_fp8(b->values) &&
           (a->values->layout.stored == TP_E4M3 || b->values->layout.stored == TP_E4M3) &&
           !a->block_rows == !b->block_rows && (a->block_rows < TP_SCALE_BLOCK || b->block_rows < TP_SCALE_BLOCK) &&
           tp_has_fp8_products(a->values->layout.device, a->block_rows);
}

/* ---- Ordinary products ---- */

/* bfloat16 holds every 8-bit value, and its tensor cores sum in float32. */
static tp_tensor *as_batch(tp_tensor *values) {
    values = values->layout.rank == 2 ? tp_unsqueeze(tp_detach(values), 0) : tp_detach(values);
    return values && tp_dtype_size(values->layout.stored) == 1 ? tp_cast(values, TP_BFLOAT16) : values;
}

/* Written one by one, so that they join the kernel that makes the scales. */
static tp_tensor *alpha_and_beta(const tp_factor *a, const tp_factor *b) {
    tp_tensor *pair = tp_empty(1, (int64_t[]){2}, TP_FLOAT32, a->values->layout.device);
    bool failed = tp_write(tp_select(pair, 0, 0), tp_binary(mul, scale_of(a), scale_of(b)), true) ||
                  tp_write(tp_select(pair, 0, 1), tp_integer(0), true);
    return failed ? NULL : pair;
}

static tp_tensor *emulated(const tp_factor *a, const tp_factor *b, tp_tensor *bias, tp_dtype dtype) {
    tp_tensor *left = as_batch(a->values), *right = tp_transpose(as_batch(b->values), 1, 2);
    if (!left || !right) return NULL;
    if ((!a->scale && !b->scale) || !tp_numel(left) || !tp_numel(right)) return tp_product(left, right, bias, dtype);
    if (tp_backend_for(left)->scaled_matmul && left->layout.shape[0] == 1 && left->layout.dtype == TP_BFLOAT16 &&
        right->layout.dtype == TP_BFLOAT16 && (dtype == TP_BFLOAT16 || (dtype == TP_FLOAT32 && !bias))) {
        tp_tensor *pair = alpha_and_beta(a, b);
        tp_tensor *inputs[] = {tp_as_matrix(left), tp_as_matrix(right), pair, bias ? tp_contiguous(bias) : NULL};
        return call(tp_backend_for(left)->scaled_matmul, bias ? 4 : 3, inputs, dtype, NULL);
    }
    tp_tensor *y = tp_product(left, right, NULL, TP_FLOAT32);
    y = tp_formula("a * b * c", y, scale_of(a), scale_of(b), NULL);
    return tp_cast(bias ? tp_binary(add, y, bias) : y, dtype);
}

/* ---- Choosing ---- */

static bool valid_factor(const tp_factor *factor, const tp_tensor *first) {
    const tp_tensor *values = factor->values, *scale = factor->scale;
    if (!tp_given("product", values) || !tp_same_device("product", first, values)) return false;
    if (scale && (!tp_given("product", scale) || !tp_same_device("product", first, scale))) return false;
    const int64_t *shape = values->layout.shape;
    const char *broken = NULL;
    int rank = values->layout.rank;
    if (rank < 2 || rank > 3 || rank != first->layout.rank || !tp_dtype_is_float(values->layout.dtype) ||
        shape[rank - 1] != first->layout.shape[rank - 1] ||
        (rank == 3 && (shape[0] != first->layout.shape[0] || factor->block_rows)))
        broken = "the factors must be floating matrices with equal row lengths, or equal batches of them";
    else if (scale && scale->layout.stored != TP_FLOAT32)
        broken = "a scale must be float32";
    else if (factor->block_rows && (!scale || (factor->block_rows != 1 && factor->block_rows != TP_SCALE_BLOCK)))
        broken = "blocks have 1 or 128 rows, and need scales";
    else if (scale && !factor->block_rows && tp_numel(scale) != 1)
        broken = "a scale for the whole matrix must have one element";
    else if (factor->block_rows &&
             (scale->layout.rank != 2 || scale->layout.shape[0] != tp_ceil_div(shape[0], factor->block_rows) ||
              scale->layout.shape[1] != tp_ceil_div(shape[1], TP_SCALE_BLOCK)))
        broken = "there must be one scale for each block";
    if (broken) tp_set_error(TP_INVALID, "product: %s; got %s", broken, TP_SHAPE_TEXT(values));
    return !broken;
}

tp_tensor *tp_scaled_product(const tp_factor *a, const tp_factor *b, tp_tensor *bias, tp_dtype dtype, bool fast) {
    if (!valid_factor(a, a->values) || !valid_factor(b, a->values)) return NULL;
    if (bias && (!tp_given("product", bias) || !tp_same_device("product", a->values, bias))) return NULL;
    if (bias && (bias->layout.rank != 1 || tp_numel(bias) != b->values->layout.shape[b->values->layout.rank - 2]))
        return tp_refuse("product: bias %s does not fit %s", TP_SHAPE_TEXT(bias), TP_SHAPE_TEXT(b->values));
    if (!tp_dtype_name(dtype) || !tp_dtype_is_float(dtype)) return tp_refuse("product: the result must be floating");
    bool empty = !tp_numel(a->values) || !tp_numel(b->values), native = !empty && suits_tensor_cores(a, b);
    if (!native && !empty && (a->block_rows || b->block_rows))
        return tp_refuse("product: this device has no FP8 product with these block scales");
    tp_tensor *added = bias ? tp_cast(tp_detach(bias), dtype) : NULL;
    if (bias && !added) return NULL;
    size_t scope = tp_scope_begin();
    tp_fuse_begin();
    tp_tensor *y = native ? on_tensor_cores(a, b, added, dtype, fast) : emulated(a, b, added, dtype);
    return tp_fuse_leave(scope, a->values->layout.rank == 2 ? tp_select(y, 0, 0) : y);
}
