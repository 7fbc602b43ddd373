/* Solves, the inverse and Cholesky's factorisation. The gradients are those of Giles, "An extended collection of matrix
 * derivative results" (2008), and of Murray, "Differentiation of the Cholesky decomposition" (2016). */
#include "ops/linalg/matrices.h"

/* Checks the operands of a x = b, and gives the batch of x. */
static bool fit(const char *op, tp_tensor *a, tp_tensor *b, tp_layout *batch) {
    if (!tp_given_matrices(op, a, true) || !tp_given_matrices(op, b, false) || !tp_same_device(op, a, b)) return false;
    *batch = tp_batch_of(a);
    tp_layout others = tp_batch_of(b);
    if (a->layout.dtype != b->layout.dtype)
        tp_set_error(TP_INVALID, "%s: the dtypes differ, %s and %s", op, tp_dtype_name(a->layout.dtype),
                     tp_dtype_name(b->layout.dtype));
    else if (tp_rows(a) != tp_rows(b))
        tp_set_error(TP_INVALID, "%s: the rows of %s and %s differ", op, TP_SHAPE_TEXT(a), TP_SHAPE_TEXT(b));
    else if (!tp_layout_broadcast(batch, &others))
        tp_set_error(TP_INVALID, "%s: the batches of %s and %s do not broadcast", op, TP_SHAPE_TEXT(a),
                     TP_SHAPE_TEXT(b));
    else
        return true;
    return false;
}

static tp_tensor *matrix_gradient(tp_tensor *of_b, tp_tensor *x) {
    return tp_unary(neg, tp_matmul(of_b, tp_transposed(x)));
}

/* ---- Triangular ---- */

enum { UPPER = 1, UNIT = 2 };

static tp_status triangular_gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    bool upper = node->notes.op & UPPER, unit = node->notes.op & UNIT;
    TP_TRY(tp_made(results[1] = tp_solve_triangular(tp_transposed(tp_saved(node, 0)), grads[0], !upper, unit)));
    if (!tp_wanted(node, 0)) return TP_OK;
    return tp_made(results[0] = tp_triangle(matrix_gradient(results[1], tp_saved(node, 1)), upper, unit));
}

tp_tensor *tp_solve_triangular(tp_tensor *a, tp_tensor *b, bool upper, bool unit) {
    tp_layout batch;
    if (!fit("solve_triangular", a, b, &batch) || !(a = tp_stacked(a, batch)) || !(b = tp_stacked(b, batch)))
        return NULL;
    bool by_rows = a->layout.strides[2] == 1; /* then it is the transpose of a column-major matrix, with no copy */
    tp_tensor *inputs[] = {tp_by_columns(by_rows ? tp_transposed(a) : a), tp_by_columns(b)};
    tp_tensor *x = tp_new_matrices(b, tp_rows(b), tp_cols(b));
    tp_linalg_settings settings = {TP_SOLVE_TRIANGULAR, by_rows, upper != by_rows, .unit = unit};
    if (tp_emit_linalg(settings, 2, inputs, 1, &x)) return NULL;
    tp_tensor *saved[] = {a, tp_requires_grad(a) ? x : NULL};
    tp_tape_notes notes = {.op = upper * UPPER | unit * UNIT, .second_order = true};
    tp_tape_entry entry = {"solve_triangular", triangular_gradient, 2, 1, 2, (tp_tensor *[]){a, b}, &x, saved, &notes};
    return tp_tape_record(&entry) ? NULL : tp_unstacked(x, batch);
}

/* ---- General ---- */

/* A matrix with its factors, which the gradient uses again. */
enum { MATRIX, LU, PIVOTS, OK, FACTORS, SOLUTION = FACTORS };

static tp_gradient_rule solve_gradient;

static tp_tensor *solve_factored(tp_tensor *const *factors, tp_tensor *b, bool transposed) {
    if (!b) return NULL;
    tp_tensor *inputs[] = {factors[LU], factors[PIVOTS], tp_by_columns(b)};
    tp_tensor *x = tp_new_matrices(b, tp_rows(b), tp_cols(b));
    if (tp_emit_linalg((tp_linalg_settings){TP_SOLVE_LU, .transposed = transposed}, 3, inputs, 1, &x)) return NULL;
    x = tp_if_ok(factors[OK], x);
    tp_tensor *a = factors[MATRIX];
    tp_tensor *saved[] = {a, factors[LU], factors[PIVOTS], factors[OK], tp_requires_grad(a) ? x : NULL};
    tp_tape_notes notes = {.op = transposed, .second_order = true};
    tp_tape_entry entry = {"solve", solve_gradient, 2, 1, TP_LENGTH(saved), (tp_tensor *[]){a, b}, &x, saved, &notes};
    return !x || tp_tape_record(&entry) ? NULL : x;
}

static tp_status solve_gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    tp_tensor *factors[FACTORS];
    for (int i = 0; i < FACTORS; i++) factors[i] = tp_saved(node, i);
    TP_TRY(tp_made(results[1] = solve_factored(factors, grads[0], !node->notes.op)));
    if (!tp_wanted(node, 0)) return TP_OK;
    tp_tensor *grad = matrix_gradient(results[1], tp_saved(node, SOLUTION));
    return tp_made(results[0] = node->notes.op ? tp_transposed(grad) : grad);
}

/* Each matrix of `a` is factorised once, however many of b's it serves. Without `b`, the inverse. */
static tp_tensor *solve(int fault, tp_tensor *a, tp_tensor *b, tp_layout batch) {
    tp_layout own = tp_batch_of(a);
    tp_tensor *stack = tp_stacked(a, own), *input = tp_by_columns(stack);
    if (!input) return NULL;
    int64_t n = tp_rows(a);
    tp_tensor *outputs[] = {tp_new_matrices(stack, n, n), tp_new_vectors(stack, n, TP_INT32),
                            tp_new_vectors(stack, 1, TP_INT32)};
    if (tp_emit_linalg((tp_linalg_settings){.kind = TP_LU}, 1, &input, 3, outputs)) return NULL;
    size_t scope = tp_scope_begin();
    tp_fuse_begin();
    tp_tensor *ok = tp_fuse_leave(scope, tp_check_status(fault, outputs[2], NULL));
    if (!ok) return NULL;
    tp_tensor *lu = tp_stacked(tp_unstacked(tp_transposed(outputs[0]), own), batch);
    tp_tensor *pivots = tp_stacked(tp_unstacked(tp_unsqueeze(outputs[1], 1), own), batch);
    tp_tensor *factors[] = {tp_stacked(a, batch), tp_transposed(lu), tp_contiguous(tp_select(pivots, 1, 0)), ok};
    if (!factors[MATRIX]) return NULL;
    b = b ? tp_stacked(b, batch) : tp_transposed(tp_identities(stack));
    return tp_unstacked(solve_factored(factors, b, false), batch);
}

tp_tensor *tp_solve(tp_tensor *a, tp_tensor *b) {
    tp_layout batch;
    return fit("solve", a, b, &batch) ? solve(TP_FAULT_SOLVE, a, b, batch) : NULL;
}

tp_tensor *tp_inverse(tp_tensor *a) {
    return tp_given_matrices("inv", a, true) ? solve(TP_FAULT_INV, a, NULL, tp_batch_of(a)) : NULL;
}

/* ---- Cholesky ---- */

/* L^-T S L^-1, where S is half the lower triangle of L^T g, mirrored. It is symmetric, as `a` is taken to be. */
static tp_status cholesky_gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    tp_tensor *upper = tp_transposed(tp_saved(node, 0)), *s = tp_matmul(upper, grads[0]);
    s = tp_formula("(a + b) / 2", tp_triangle(s, false, false), tp_triangle(tp_transposed(s), true, true), NULL, NULL);
    s = tp_transposed(tp_solve_triangular(upper, s, true, false));
    return tp_made(results[0] = tp_solve_triangular(upper, s, true, false));
}

static tp_tensor *lower_factor(tp_tensor *a) {
    tp_tensor *input = tp_by_columns(a);
    tp_tensor *outputs[] = {tp_new_matrices(a, tp_rows(a), tp_rows(a)), tp_new_vectors(a, 1, TP_INT32)};
    if (tp_emit_linalg((tp_linalg_settings){.kind = TP_CHOLESKY}, 1, &input, 2, outputs)) return NULL;
    tp_tensor *read = tp_triangle(tp_detach(a), false, false);
    if (!read) return NULL;
    return tp_if_ok(tp_check_status(TP_FAULT_CHOLESKY, outputs[1], read), tp_triangle(outputs[0], false, false));
}

tp_tensor *tp_cholesky(tp_tensor *a) {
    tp_tensor *stack = tp_given_matrices("cholesky", a, true) ? tp_stacked(a, tp_batch_of(a)) : NULL;
    if (!stack) return NULL;
    size_t scope = tp_scope_begin();
    tp_fuse_begin();
    tp_tensor *l = tp_fuse_leave(scope, lower_factor(stack));
    tp_tape_notes notes = {.second_order = true};
    if (!l || tp_tape_record(&(tp_tape_entry){"cholesky", cholesky_gradient, 1, 1, 1, &stack, &l, &l, &notes}))
        return NULL;
    return tp_unstacked(l, tp_batch_of(a));
}
