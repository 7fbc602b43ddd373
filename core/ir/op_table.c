#include "ir/op.h"

/* The short names that the table uses. */
enum { SAME = -1, BOOL = TP_BOOL, UINT8 = TP_UINT8, INT32 = TP_INT32, INT64 = TP_INT64, FLOAT32 = TP_FLOAT32 };
enum {
    COSTLY = TP_TRAIT_COSTLY,
    RANDOM = TP_TRAIT_RANDOM,
    STEPS = TP_TRAIT_STEPS,
    SELECTS = TP_TRAIT_SELECTS,
    SIGNED = TP_TRAIT_SIGNED,
    RAISES_BAD_INDEX = TP_TRAIT_RAISES_BAD_INDEX,
    RAISES_OVERFLOW = TP_TRAIT_RAISES_OVERFLOW
};

const tp_op_row tp_op_table[TP_OP_COUNT] = {
#define OP(name, arity, domain, result, traits, expression, gradients, help)                                           \
    {{#name, help, arity}, TP_DOMAIN_##domain, result, traits, #expression, gradients},
#include "ir/op_table.h"
#undef OP
};

const tp_op_info *tp_op_describe(int op) { return op >= 0 && op < TP_OP_COUNT ? &tp_op_table[op].info : NULL; }
