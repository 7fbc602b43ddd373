/* The rows of ir/op_table.h as data. */
#ifndef TP_OP_H
#define TP_OP_H

#include "runtime/tensor.h"

enum {
#define OP(name, ...) TP_OP_##name,
#include "ir/op_table.h"
#undef OP
    TP_OP_COUNT
};

typedef enum { TP_DOMAIN_ANY, TP_DOMAIN_REAL, TP_DOMAIN_BITS } tp_op_domain;

enum {
    TP_TRAIT_COSTLY = 1,  /* many instructions: recomputed sparingly */
    TP_TRAIT_RANDOM = 2,  /* never recomputed */
    TP_TRAIT_STEPS = 4,   /* discontinuous, so 16-bit operands are rounded first even in a fused kernel */
    TP_TRAIT_SELECTS = 8, /* the first operand is a bool that takes no part in promotion */
    TP_TRAIT_SIGNED = 16, /* refuses bool */
    TP_TRAIT_RAISES_BAD_INDEX = 256 << TP_FLAG_BAD_INDEX,
    TP_TRAIT_RAISES_OVERFLOW = 256 << TP_FLAG_OVERFLOW,
    TP_TRAIT_RAISES = TP_TRAIT_RAISES_BAD_INDEX | TP_TRAIT_RAISES_OVERFLOW
};

enum { TP_MAX_ARITY = 4 };

typedef struct {
    tp_op_info info;
    tp_op_domain domain;
    tp_dtype result; /* -1: what it computes in */
    int traits;
    const char *expression, *gradients;
} tp_op_row;

extern const tp_op_row tp_op_table[TP_OP_COUNT];

/* The dtype of the op's expression when it computes in `compute`. */
static inline tp_dtype tp_op_yields(int op, tp_dtype compute) {
    return tp_op_table[op].result < 0 ? compute : tp_dtype_compute(tp_op_table[op].result);
}

/* One element of the op, from operands of dtype `compute` to a result of dtype tp_op_yields. */
tp_element tp_op_evaluate(int op, tp_dtype compute, const tp_element operands[TP_MAX_ARITY], int64_t *device_flags);

#endif
