/* Products of scaled factors: on FP8 tensor cores where the device has them, else through the ordinary product. */
#include "ops/ops.h"

bool tp_has_fp8_products(tp_device device, bool blocks) { return (void)device, (void)blocks, false; }

static tp_tensor *as_scalar(tp_tensor *scale) { return tp_reshape(tp_detach(scale), 0, NULL); }

/* bfloat16 holds every 8-bit value, and its tensor cores sum in float32. */
static tp_tensor *batch_of_one(tp_tensor *values) {
    values = tp_unsqueeze(tp_detach(values), 0);
    return values && tp_dtype_size(values->layout.stored) == 1 ? tp_cast(values, TP_BFLOAT16) : values;
}

static tp_tensor *emulated(const tp_factor *a, const tp_factor *b, tp_tensor *bias, tp_dtype dtype) {
    tp_tensor *left = batch_of_one(a->values), *right = tp_transpose(batch_of_one(b->values), 1, 2);
    if (!a->scale && !b->scale) return tp_select(tp_product(left, right, bias, dtype), 0, 0);
    tp_tensor *y = tp_select(tp_product(left, right, NULL, TP_FLOAT32), 0, 0);
    if (a->scale) y = tp_binary(mul, y, as_scalar(a->scale));
    if (b->scale) y = tp_binary(mul, y, as_scalar(b->scale));
    return tp_cast(bias ? tp_binary(add, y, bias) : y, dtype);
}

static bool valid_factor(const tp_factor *factor, const tp_tensor *first) {
    const tp_tensor *values = factor->values, *scale = factor->scale;
    if (!tp_given("product", values) || !tp_same_device("product", first, values)) return false;
    if (scale && (!tp_given("product", scale) || !tp_same_device("product", first, scale))) return false;
    const int64_t *shape = values->layout.shape;
    const char *broken = NULL;
    if (values->layout.rank != 2 || !tp_dtype_is_float(values->layout.dtype) || shape[1] != first->layout.shape[1])
        broken = "the factors must be floating matrices with equal row lengths";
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
    if (bias && (bias->layout.rank != 1 || tp_numel(bias) != b->values->layout.shape[0]))
        return tp_refuse("product: bias %s does not fit %s", TP_SHAPE_TEXT(bias), TP_SHAPE_TEXT(b->values));
    if (a->block_rows || b->block_rows) return tp_refuse("product: this device has no block-scaled FP8 product");
    (void)fast;
    size_t scope = tp_scope_begin();
    tp_fuse_begin();
    return tp_fuse_leave(scope, emulated(a, b, bias ? tp_cast(tp_detach(bias), dtype) : NULL, dtype));
}
