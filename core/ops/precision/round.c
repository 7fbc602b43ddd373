/* Casts to number formats, as compositions of the rows in ir/format_ops.h. */
#include "ops/ops.h"

#include <math.h>

/* The least magnitude that HiF8 rounds to infinity with ties away. */
#define HIF8_OVERFLOWS_AT 40960.0

const tp_number_format *tp_number_format_of(tp_dtype stored) {
    static const tp_number_format formats[] = {
        {TP_HIF8, 3, 0x1p-15, 32768, INFINITY},
        {TP_E4M3, 3, 0x1p-6, 448, NAN},
        {TP_E5M2, 2, 0x1p-14, 57344, INFINITY},
    };
    for (int i = 0; i < TP_LENGTH(formats); i++)
        if (formats[i].stored == stored) return &formats[i];
    return tp_refuse("only HiF8, e4m3 and e5m2 are stored as one-byte codes");
}

static bool valid(const tp_tensor *x, const tp_number_format *format, const tp_cast_options *options) {
    if (!format || !tp_given("cast", x)) return false;
    const char *broken = NULL;
    if (options->rounding < TP_ROUND_EVEN || options->rounding > TP_ROUND_HYBRID) broken = "unknown rounding";
    if (options->rounding == TP_ROUND_HYBRID && format->stored != TP_HIF8) broken = "only HiF8 has hybrid rounding";
    if (options->rounding == TP_ROUND_EVEN && format->stored == TP_HIF8) broken = "HiF8 has no ties-to-even rounding";
    if (format->mantissa < 0 || format->mantissa > 22) broken = "a format has 0 to 22 mantissa bits";
    if (broken) tp_set_error(TP_INVALID, "cast: %s", broken);
    return !broken;
}

/* ---- Values ---- */

static tp_tensor *watched(tp_tensor *x, double limit) { return tp_binary(watch_overflow, x, tp_scalar(limit)); }

static tp_tensor *bounded(tp_tensor *x, double largest, double beyond) {
    return tp_apply(TP_OP_bound, x, tp_scalar(largest), tp_scalar(beyond), NULL);
}

/* Widening through a STEPS row makes a fused kernel round a 16-bit `x` first, as eager code has. */
static tp_tensor *widened(tp_tensor *x) { return tp_unary(as_float32, tp_detach(x)); }

static tp_tensor *scaled(tp_tensor *x, tp_tensor *scale) {
    return scale ? tp_binary(mul, widened(x), scale->storage ? widened(scale) : scale) : widened(x);
}

static tp_tensor *dither(const tp_tensor *x, int rounding) {
    if (rounding != TP_ROUND_STOCHASTIC) return tp_scalar(rounding == TP_ROUND_AWAY ? 0.5 : 0);
    return x ? tp_random(x->layout.rank, x->layout.shape, false, x->layout.device) : NULL;
}

/* `value`, which is `x` scaled, on the format's grid as if that had no upper end. */
static tp_tensor *on_grid(tp_tensor *x, tp_tensor *value, const tp_number_format *format, int rounding) {
    if (rounding == TP_ROUND_HYBRID) {
        int missing = x->layout.dtype == TP_FLOAT16 ? 13 : x->layout.dtype == TP_BFLOAT16 ? 16 : 0;
        return tp_apply(TP_OP_hif8_hybrid, value, widened(x), tp_integer(missing), NULL);
    }
    if (format->stored == TP_HIF8) return tp_binary(hif8_dithered, value, dither(value, rounding));
    tp_tensor *mantissa = tp_integer(format->mantissa), *normal = tp_scalar(format->normal);
    if (rounding == TP_ROUND_EVEN) return tp_apply(TP_OP_float_nearest, value, mantissa, normal, NULL);
    return tp_apply(TP_OP_float_dithered, value, mantissa, normal, dither(value, rounding));
}

static tp_tensor *without_nan(tp_tensor *y, const tp_cast_options *options) {
    return options->nan_to_zero ? tp_formula("where(isnan(a), 0, a)", y, NULL, NULL, NULL) : y;
}

static tp_tensor *rounded(tp_tensor *x, tp_tensor *scale, const tp_number_format *format,
                          const tp_cast_options *options) {
    tp_tensor *y = scaled(x, scale);
    bool saturate = options->saturate || isfinite(format->overflow), clipping = saturate && options->report_clipping;
    if (saturate && format->stored == TP_HIF8 && options->rounding == TP_ROUND_AWAY)
        return without_nan(tp_unary(hif8_nearest, watched(y, clipping ? HIF8_OVERFLOWS_AT : INFINITY)), options);
    y = on_grid(x, saturate && !clipping ? watched(y, INFINITY) : y, format, options->rounding);
    if (clipping) y = watched(y, nextafterf((float)format->largest, INFINITY));
    return without_nan(bounded(y, format->largest, saturate ? format->largest : format->overflow), options);
}

tp_tensor *tp_round_to(tp_tensor *x, tp_tensor *scale, const tp_number_format *format, const tp_cast_options *options) {
    if (!valid(x, format, options)) return NULL;
    size_t scope = tp_scope_begin();
    tp_fuse_begin();
    return tp_fuse_leave(scope, rounded(x, scale, format, options));
}

/* ---- Codes ---- */

/* A store rounds by the format's own rule, so that rule needs no rounding ahead of it. */
static tp_tensor *encoded(tp_tensor *x, tp_tensor *scale, const tp_number_format *format,
                          const tp_cast_options *options) {
    tp_dtype stored = format->stored;
    tp_tensor *y = NULL;
    if (options->rounding != (stored == TP_HIF8 ? TP_ROUND_AWAY : TP_ROUND_EVEN) || options->report_clipping) {
        y = rounded(x, scale, format, options);
    } else if (!options->saturate) {
        y = without_nan(scaled(x, scale), options);
    } else {
        y = without_nan(watched(scaled(x, scale), INFINITY), options);
        if (stored != TP_HIF8)
            return tp_reinterpret(stored == TP_E4M3 ? tp_unary(saturate_e4m3, y) : tp_unary(saturate_e5m2, y), stored,
                                  stored);
        y = tp_binary(saturate, y, tp_scalar(format->largest));
    }
    if (!y) return NULL;
    tp_layout layout = tp_layout_dense(&y->layout, stored == TP_HIF8 ? TP_FLOAT32 : stored);
    layout.stored = stored;
    tp_tensor *codes = tp_result(&layout);
    return tp_write(codes, y, false) ? NULL : codes;
}

tp_tensor *tp_encode_as(tp_tensor *x, tp_tensor *scale, tp_dtype stored, const tp_cast_options *options) {
    const tp_number_format *format = x ? tp_number_format_of(stored) : NULL;
    if (!valid(x, format, options)) return NULL;
    size_t scope = tp_scope_begin();
    tp_fuse_begin();
    return tp_fuse_leave(scope, encoded(x, scale, format, options));
}

/* ---- With gradients ---- */

tp_tensor *tp_straight_through(tp_tensor *x, tp_tensor *y) {
    if (!tp_given("quantize", x) || !tp_given("quantize", y)) return NULL;
    if (!tp_layout_same_shape(&x->layout, &y->layout))
        return tp_refuse("quantize: shapes %s and %s differ", TP_SHAPE_TEXT(x), TP_SHAPE_TEXT(y));
    return tp_tape_simple("quantize", tp_identity_gradient, x, tp_detach(y), NULL);
}

tp_tensor *tp_hif8_cast(tp_tensor *x, const tp_cast_options *options) {
    tp_tensor *codes = tp_encode_as(x, NULL, TP_HIF8, options);
    if (!codes) return NULL;
    tp_dtype nominal = x->layout.dtype == TP_FLOAT16 || x->layout.dtype == TP_BFLOAT16 ? x->layout.dtype : TP_FLOAT32;
    return tp_straight_through(x, tp_reinterpret(codes, TP_HIF8, nominal));
}

tp_tensor *tp_hif8_to_dtype(tp_tensor *x, tp_dtype dtype) {
    if (!tp_given("to_dtype", x)) return NULL;
    if (x->layout.stored != TP_HIF8) return tp_refuse("to_dtype: expected a HiF8 tensor");
    return tp_straight_through(x, tp_reinterpret(x, TP_HIF8, dtype));
}
