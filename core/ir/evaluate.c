/* The op table's expressions, compiled once for each type that ops compute in. */
#include "ir/op.h"

#include <math.h>

#include "dtypes.h"
#include "float8.h"
#include "scalar.h"

#include "formats.h"

#define SAME_(value)                                                                                                   \
    (tp_element) { .FIELD = (T)(value) }
#define BOOL_(value)                                                                                                   \
    (tp_element) { .whole = (value) }
#define UINT8_ BOOL_
#define INT32_ BOOL_
#define INT64_ BOOL_
#define FLOAT32_(value)                                                                                                \
    (tp_element) { .real = (float)(value) }

#define CASE(name, result, expression)                                                                                 \
    case name:                                                                                                         \
        return result(expression);
#define SKIP(name, result, expression)
#define OP(name, arity, domain, result, traits, expression, ...) domain##_(TP_OP_##name, result##_, expression)
#define ANY_ CASE

#define BEGIN(name, type)                                                                                              \
    static tp_element name(int op, const tp_element *operands, tp_long *flags) {                                       \
        typedef type T;                                                                                                \
        const T a = (T)operands[0].FIELD, b = (T)operands[1].FIELD, c = (T)operands[2].FIELD,                          \
                d = (T)operands[3].FIELD;                                                                              \
        (void)d, (void)flags;                                                                                          \
        switch (op) {
#define END                                                                                                            \
    default: return (tp_element){0};                                                                                   \
        }                                                                                                              \
        }

/* clang-format off */
/* NOLINTBEGIN: one expression serves every type, so each copy has idle casts and constant conditions. */
#define FIELD whole
#define REAL_ SKIP
#define BITS_ CASE
BEGIN(evaluate_int32, int)
#include "ir/op_table.h"
END
BEGIN(evaluate_int64, tp_long)
#include "ir/op_table.h"
END
#undef FIELD
#undef REAL_
#undef BITS_

#define FIELD real
#define REAL_ CASE
#define BITS_ SKIP
BEGIN(evaluate_float32, float)
#include "ir/op_table.h"
END
BEGIN(evaluate_float64, double)
#include "ir/op_table.h"
END
/* NOLINTEND */

tp_element tp_op_evaluate(int op, tp_dtype compute, const tp_element operands[TP_MAX_ARITY], int64_t *device_flags) {
    tp_long *flags = (tp_long *)device_flags;
    switch (compute) {
    case TP_INT32: return evaluate_int32(op, operands, flags);
    case TP_INT64: return evaluate_int64(op, operands, flags);
    case TP_FLOAT32: return evaluate_float32(op, operands, flags);
    default: return evaluate_float64(op, operands, flags);
    }
}
/* clang-format on */
