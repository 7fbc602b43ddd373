/* Dtypes: their names, promotion, and single elements on the host. */
#include "runtime/tensor.h"

#include "dtypes.h"
#include "float8.h"

#include <math.h>

#define WHOLE_DTYPES(X)                                                                                                \
    X(BOOL, bool, int) X(UINT8, uint8, int) X(INT8, int8, int) X(INT32, int32, int) X(INT64, int64, tp_long)
#define REAL_DTYPES(X)                                                                                                 \
    X(E4M3, e4m3, float)                                                                                               \
    X(E5M2, e5m2, float)                                                                                               \
    X(FLOAT16, float16, float)                                                                                         \
    X(BFLOAT16, bfloat16, float) X(FLOAT32, float32, float) X(FLOAT64, float64, double) X(HIF8, hif8, float)

#define ROW(NAME, name, wide) [TP_##NAME] = {#name, sizeof(tp_##name)},
static const struct {
    const char *name;
    int size;
} dtypes[TP_DTYPE_COUNT] = {WHOLE_DTYPES(ROW) REAL_DTYPES(ROW)};

const char *tp_dtype_name(tp_dtype dtype) { return dtype >= 0 && dtype < TP_DTYPE_COUNT ? dtypes[dtype].name : NULL; }
int tp_dtype_size(tp_dtype dtype) { return dtypes[dtype].size; }
bool tp_dtype_is_float(tp_dtype dtype) { return dtype > TP_INT64 && dtype != TP_INT8; }

tp_dtype tp_dtype_compute(tp_dtype dtype) {
    if (dtype == TP_INT64 || dtype == TP_FLOAT64) return dtype;
    return tp_dtype_is_float(dtype) ? TP_FLOAT32 : TP_INT32;
}

tp_dtype tp_dtype_promote(tp_dtype a, tp_dtype b) {
    if (a != b && (a == TP_INT8 || b == TP_INT8)) {
        tp_dtype other = a == TP_INT8 ? b : a;
        return other == TP_BOOL ? TP_INT8 : (tp_dtype)tp_max(other, TP_INT32);
    }
    bool rivals = a != b && tp_dtype_is_float(a) && tp_dtype_is_float(b) && tp_dtype_size(a) == tp_dtype_size(b);
    return rivals ? TP_FLOAT32 : (tp_dtype)tp_max(a, b);
}

tp_element tp_element_load(const void *data, int64_t index, tp_dtype dtype) {
#define WHOLE(NAME, name, wide)                                                                                        \
    case TP_##NAME:                                                                                                    \
        return (tp_element){.whole = tp_decode_##name(((const tp_##name *)data)[index])};
#define REAL(NAME, name, wide)                                                                                         \
    case TP_##NAME: return (tp_element){.real = tp_decode_##name(((const tp_##name *)data)[index])};
    switch (dtype) {
        WHOLE_DTYPES(WHOLE)
        REAL_DTYPES(REAL)
    default: return (tp_element){0};
    }
#undef WHOLE
#undef REAL
}

void tp_element_store(void *data, int64_t index, tp_dtype dtype, tp_element value) {
#define WHOLE(NAME, name, wide)                                                                                        \
    case TP_##NAME:                                                                                                    \
        ((tp_##name *)data)[index] = tp_encode_##name((wide)value.whole);                                              \
        break;
#define REAL(NAME, name, wide)                                                                                         \
    case TP_##NAME: ((tp_##name *)data)[index] = tp_encode_##name((wide)value.real); break;
    switch (dtype) {
        WHOLE_DTYPES(WHOLE)
        REAL_DTYPES(REAL)
    default: break;
    }
#undef WHOLE
#undef REAL
}

tp_element tp_element_convert(tp_element value, tp_dtype from, tp_dtype to) {
    bool real = tp_dtype_is_float(from);
    if (to == TP_BOOL) return (tp_element){.whole = real ? value.real != 0 : value.whole != 0};
    if (!tp_dtype_is_float(to)) {
        int64_t whole = real ? tp_truncate(value.real) : value.whole;
        return (tp_element){.whole = to == TP_INT64 ? whole : (int32_t)whole};
    }
    if (to == TP_FLOAT64) return real ? value : (tp_element){.real = (double)value.whole};
    if (!real) return (tp_element){.real = (float)value.whole};
    return (tp_element){.real = to == TP_FLOAT32 ? (float)value.real : tp_narrow(value.real)};
}

double tp_dtype_round(tp_dtype dtype, double number) {
    int64_t room = 0;
    tp_element_store(&room, 0, dtype, tp_element_convert((tp_element){.real = number}, TP_FLOAT64, dtype));
    return tp_element_convert(tp_element_load(&room, 0, dtype), tp_dtype_compute(dtype), TP_FLOAT64).real;
}

bool tp_dtype_holds(tp_dtype dtype, double number) {
    double stored = tp_dtype_round(dtype, number);
    if (tp_dtype_is_float(dtype)) return isfinite(stored) || stored == number || isnan(number);
    return dtype == TP_BOOL || stored == trunc(number);
}

tp_status tp_dtype_check(const char *op, tp_dtype dtype, double number) {
    if (tp_dtype_holds(dtype, number)) return TP_OK;
    bool has_infinity = isinf(tp_dtype_round(dtype, INFINITY));
    return tp_fail(TP_INVALID, "%s: %s cannot hold %.17g%s", op, tp_dtype_name(dtype), number,
                   has_infinity ? "; for an infinity, write math.huge" : "");
}

/* Masks are customarily filled with -1e6, -1e9 or the like, and such code must also run in float16. */
tp_status tp_dtype_check_fill(const char *op, tp_dtype dtype, double number) {
    bool masks = number <= -1e6 && isinf(tp_dtype_round(dtype, number));
    return masks ? TP_OK : tp_dtype_check(op, dtype, number);
}
