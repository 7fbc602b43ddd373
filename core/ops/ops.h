/* What the op files share. */
#ifndef TP_OPS_H
#define TP_OPS_H

#include "autograd/tape.h"
#include "jit/record.h"
#include "ops/pointwise.h"

#define tp_unary(name, a) tp_apply(TP_OP_##name, a, NULL, NULL, NULL)
#define tp_binary(name, a, b) tp_apply(TP_OP_##name, a, b, NULL, NULL)

/* TP_OK for a tensor, else the last failure. */
static inline tp_status tp_made(const tp_tensor *x) { return x ? TP_OK : tp_failure(); }

/* A view of x's storage with no history. */
static inline tp_tensor *tp_alias(tp_tensor *x, const tp_layout *layout) {
    tp_trace_note(x, false);
    return tp_tensor_new(x->storage, layout);
}

tp_tensor *tp_full_like(const tp_layout *like, double value, tp_dtype dtype);
/* Sums away what broadcasting to x's shape added to `like`'s, and gives `like`'s dtype. */
tp_tensor *tp_sum_to(tp_tensor *x, const tp_layout *like);
/* Copies `source`, broadcast, into `target` with no check, condition or history. */
tp_status tp_write(tp_tensor *target, tp_tensor *source, bool disjoint);

/* Whether a tp_when_begin is in force. */
bool tp_conditional(void);

/* The operands of a formula, by the letters a, b, c, d, y and g. */
enum { TP_FORMULA_Y = TP_MAX_ARITY, TP_FORMULA_G, TP_FORMULA_OPERANDS };
/* Evaluates `text` up to its end or to a ';'. */
tp_tensor *tp_formula_evaluate(const char *text, tp_tensor *const operands[TP_FORMULA_OPERANDS]);
/* A bit for each operand that the text uses, up to its end or a ';'. */
unsigned tp_formula_operands(const char *text);

/* (batch, m, k) x (batch, k, n) with float32 or wider sums, plus `bias` (n) if given, as `dtype`. Has no gradient. */
tp_tensor *tp_product(tp_tensor *a, tp_tensor *b, tp_tensor *bias, tp_dtype dtype);

#endif
