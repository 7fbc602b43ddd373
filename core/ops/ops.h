/* Ops: each checks its operands, works out the result's shape and dtype, emits nodes (compiler/record.h) and records
 * its gradient rule (autograd/tape.h). They may use those two layers and the ones below, and reach a backend only
 * through its table. This header has what the op files share. */
#ifndef TP_OPS_H
#define TP_OPS_H

#include "autograd/tape.h"
#include "compiler/record.h"
#include "ir/op.h"

#define tp_unary(name, a) tp_apply(TP_OP_##name, a, NULL, NULL, NULL)
#define tp_binary(name, a, b) tp_apply(TP_OP_##name, a, b, NULL, NULL)

/* The backend whose routines serve `x`: its device's, or a GPU's while a trace imitates one. */
static inline const tp_backend *tp_backend_for(const tp_tensor *x) {
    return tp_backend_of(tp_imitated(x->layout.device));
}

tp_tensor *tp_full_like(const tp_layout *like, double value, tp_dtype dtype);
/* Sums away what broadcasting to x's shape added to `like`'s, and gives `like`'s dtype. */
tp_tensor *tp_sum_to(tp_tensor *x, const tp_layout *like);
/* Emits the node that copies `source`, element by element, to all of `target` seen as `layout`. */
tp_status tp_emit_copy(tp_tensor *target, const tp_layout *layout, tp_operand source, bool disjoint);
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

/* The dtype that `a` and `b` are multiplied in: autocast's, or else their own, which must agree. */
tp_status tp_product_dtype(const char *op, const tp_tensor *a, const tp_tensor *b, tp_dtype *result);
/* The dimensions before the last two. */
tp_layout tp_batch_of(const tp_tensor *x);
/* `x`, of rank 2 or more, broadcast over `batch` and flattened to rank 3. */
tp_tensor *tp_stacked(tp_tensor *x, tp_layout batch);
/* A batch of matrices as libraries want it: one unit stride, and another that spans it. */
tp_tensor *tp_as_matrix(tp_tensor *x);
/* (batch, m, k) x (batch, k, n) with float32 or wider sums, plus `bias` (n) if given, as `dtype`. Has no gradient. */
tp_tensor *tp_product(tp_tensor *a, tp_tensor *b, tp_tensor *bias, tp_dtype dtype);

/* ---- Gradients through views and writes (aliasing.c) ---- */

/* Checks that autograd allows the write, and prepares its node if it needs one; then, after it, attaches that. */
tp_status tp_tape_prepare_write(tp_tensor *target, tp_tensor *source, tp_tape_node **node);
void tp_tape_attach_write(tp_tensor *target, tp_tape_node *node);
/* tp_write, with history. For gradient rules, which no tp_when_begin governs. */
tp_status tp_write_recorded(tp_tensor *target, tp_tensor *source, bool disjoint);
/* See tp_gradient_ops. */
tp_tensor *tp_add_to_view(tp_tensor *total, const tp_layout *whole, const tp_layout *view, tp_tensor *grad);
/* The rule of a view of the input's storage with the layout in the notes. */
tp_gradient_rule tp_strided_gradient;
/* The rule that hands the gradient on as it is. */
tp_gradient_rule tp_identity_gradient;

#endif
