/* The factorisations with orthogonal factors: QR, symmetric eigenvalues and singular values. Their gradients are those
 * of Seeger et al., "Auto-differentiating linear algebra" (2017), and of Townsend, "Differentiating the singular value
 * decomposition" (2016). All need the vectors, so those are computed whenever the tape listens. */
#include "ops/linalg/matrices.h"

enum { MOST_FACTORS = 3 };

/* Fills `factors` from a stack with no history, leaving vectors that are not asked for NULL. */
typedef tp_status Factorizer(tp_tensor *a, tp_vectors vectors, tp_tensor **factors);

typedef struct {
    const char *name;
    bool square;
    int count, values; /* how many factors, and which of them holds no vectors */
    Factorizer *factorize;
    tp_gradient_rule *gradient;
} Factorization;

static tp_status factorize(const Factorization *op, tp_tensor *a, tp_vectors asked, tp_tensor **results) {
    if ((unsigned)asked > TP_ALL_VECTORS) return tp_fail(TP_INVALID, "%s: %d is no tp_vectors", op->name, asked);
    tp_tensor *stack = tp_given_matrices(op->name, a, op->square) ? tp_stacked(a, tp_batch_of(a)) : NULL;
    TP_TRY(tp_made(stack));
    tp_vectors vectors = !asked && tp_tape_listens(1, &stack) ? TP_REDUCED_VECTORS : asked;
    tp_tensor *factors[MOST_FACTORS] = {0};
    size_t scope = tp_scope_begin();
    tp_fuse_begin();
    tp_tensor *input = tp_detach(stack);
    tp_status status = input ? op->factorize(input, vectors, factors) : tp_failure();
    for (int i = 0; i < op->count; i++) tp_retain(factors[i]);
    status = tp_fuse_finish(scope, status);
    for (int i = 0; i < op->count; i++) {
        if (factors[i] && !tp_scoped(factors[i])) status = tp_failure();
    }
    TP_TRY(status);
    TP_TRY(tp_tape_record(&(tp_tape_entry){op->name, op->gradient, 1, op->count, op->count, &stack, factors, factors,
                                           &(tp_tape_notes){.second_order = true}}));
    for (int i = 0; i < op->count; i++) {
        results[i] = NULL;
        if (asked || i == op->values) TP_TRY(tp_made(results[i] = tp_unstacked(factors[i], tp_batch_of(a))));
    }
    return TP_OK;
}

/* ---- Pieces of gradients ---- */

static tp_tensor *or_zeros(tp_tensor *grad, const tp_tensor *like) {
    return grad ? grad : tp_full_like(&like->layout, 0, like->layout.dtype);
}

static tp_tensor *skew(tp_tensor *x) { return tp_binary(sub, x, tp_transposed(x)); }
static tp_tensor *first_cols(tp_tensor *x, int64_t count) { return tp_slice(x, 2, 0, count, 1); }

/* Element (i, j) of `x` over values[j] - values[i], with `diagonal` on the diagonal. */
static tp_tensor *over_gaps(tp_tensor *x, tp_tensor *values, tp_tensor *diagonal) {
    tp_tensor *on = tp_binary(eq, tp_diagonals(x), tp_integer(0));
    tp_tensor *gaps = tp_binary(sub, tp_unsqueeze(values, 1), tp_unsqueeze(values, 2));
    tp_tensor *quotients = tp_binary(div, x, tp_apply(TP_OP_where, on, tp_integer(1), gaps, NULL));
    return tp_apply(TP_OP_where, on, tp_unsqueeze(diagonal, 1), quotients, NULL);
}

/* u diag(values) vh */
static tp_tensor *recomposed(tp_tensor *u, tp_tensor *values, tp_tensor *vh) {
    return tp_matmul(tp_binary(mul, u, tp_unsqueeze(values, 1)), vh);
}

/* `a` with zeros for what is not finite, on which LAPACK's iterations would print or never end. */
static tp_tensor *finite_by_columns(tp_tensor *a) {
    a = tp_transposed(a);
    return tp_by_columns(tp_transposed(tp_apply(TP_OP_where, tp_unary(isfinite, a), a, tp_integer(0), NULL)));
}

/* ---- QR ---- */

static tp_status qr(tp_tensor *a, tp_vectors vectors, tp_tensor **factors) {
    int64_t m = tp_rows(a), n = tp_cols(a), k = vectors == TP_ALL_VECTORS ? m : tp_min(m, n);
    tp_tensor *input = tp_by_columns(a), *outputs[] = {tp_new_matrices(a, m, n), tp_new_matrices(a, m, k)};
    TP_TRY(tp_emit_linalg((tp_linalg_settings){.kind = TP_QR}, 1, &input, vectors ? 2 : 1, outputs));
    factors[0] = vectors ? outputs[1] : NULL;
    return tp_made(factors[1] = tp_triangle(tp_slice(outputs[0], 1, 0, k, 1), true, false));
}

/* x R^-T */
static tp_tensor *over_transpose(tp_tensor *x, tp_tensor *r) {
    return tp_transposed(tp_solve_triangular(r, tp_transposed(x), true, false));
}

static tp_status qr_gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    tp_tensor *q = tp_saved(node, 0), *r = tp_saved(node, 1);
    int64_t m = tp_rows(q), n = tp_cols(r);
    if (tp_rows(r) > n)
        return tp_fail(TP_INVALID, "qr: mode \"complete\" has no gradient for a matrix with more rows than columns");
    tp_tensor *of_q = or_zeros(grads[0], q), *of_r = or_zeros(grads[1], r);
    tp_tensor *inner = tp_binary(sub, tp_matmul(of_r, tp_transposed(r)), tp_matmul(tp_transposed(q), of_q));
    if (m >= n) {
        inner = tp_binary(add, tp_triangle(inner, true, false), tp_triangle(tp_transposed(inner), false, true));
        return tp_made(results[0] = over_transpose(tp_binary(add, tp_matmul(q, inner), of_q), r));
    }
    /* Q depends on the first m columns alone. */
    tp_tensor *direct = tp_matmul(q, of_r), *turn = tp_matmul(q, tp_triangle(skew(inner), false, true));
    tp_tensor *parts[] = {tp_binary(sub, first_cols(direct, m), over_transpose(turn, first_cols(r, m))),
                          tp_slice(direct, 2, m, n - m, 1)};
    return tp_made(results[0] = tp_cat(2, parts, 2));
}

tp_status tp_qr(tp_tensor *a, tp_vectors vectors, tp_tensor **results) {
    return factorize(&(Factorization){"qr", false, 2, 1, qr, qr_gradient}, a, vectors, results);
}

/* ---- Eigenvalues ---- */

static tp_status eigh(tp_tensor *a, tp_vectors vectors, tp_tensor **factors) {
    int64_t n = tp_rows(a);
    tp_tensor *read = tp_triangle(a, false, false), *input = finite_by_columns(read);
    tp_tensor *outputs[] = {tp_new_vectors(a, n, a->layout.dtype), tp_new_vectors(a, 1, TP_INT32),
                            tp_new_matrices(a, n, n)};
    TP_TRY(tp_emit_linalg((tp_linalg_settings){.kind = TP_EIGH}, 1, &input, vectors ? 3 : 2, outputs));
    tp_tensor *ok = tp_check_status(TP_FAULT_EIGH, outputs[1], read);
    TP_TRY(tp_made(factors[0] = tp_if_ok(ok, outputs[0])));
    return vectors ? tp_made(factors[1] = tp_if_ok(ok, outputs[2])) : TP_OK;
}

static tp_status eigh_gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    tp_tensor *values = tp_saved(node, 0), *v = tp_saved(node, 1), *of_values = or_zeros(grads[0], values);
    if (!grads[1]) return tp_made(results[0] = recomposed(v, of_values, tp_transposed(v)));
    tp_tensor *turn = tp_binary(div, skew(tp_matmul(tp_transposed(v), grads[1])), tp_integer(2));
    return tp_made(results[0] = tp_matmul(tp_matmul(v, over_gaps(turn, values, of_values)), tp_transposed(v)));
}

tp_status tp_eigh(tp_tensor *a, tp_vectors vectors, tp_tensor **results) {
    return factorize(&(Factorization){"eigh", true, 2, 0, eigh, eigh_gradient}, a, vectors, results);
}

/* ---- Singular values ---- */

/* A wide matrix is factorised as its transpose. */
static tp_status svd(tp_tensor *a, tp_vectors vectors, tp_tensor **factors) {
    bool wide = tp_rows(a) < tp_cols(a);
    int64_t m = tp_max(tp_rows(a), tp_cols(a)), n = tp_min(tp_rows(a), tp_cols(a));
    tp_tensor *input = finite_by_columns(wide ? tp_transposed(a) : a);
    tp_tensor *outputs[] = {tp_new_vectors(a, n, a->layout.dtype), tp_new_vectors(a, 1, TP_INT32),
                            tp_new_matrices(a, m, vectors == TP_ALL_VECTORS ? m : n), tp_new_matrices(a, n, n)};
    TP_TRY(tp_emit_linalg((tp_linalg_settings){.kind = TP_SVD}, 1, &input, vectors ? 4 : 2, outputs));
    tp_tensor *ok = tp_check_status(TP_FAULT_SVD, outputs[1], a);
    TP_TRY(tp_made(factors[1] = tp_if_ok(ok, outputs[0])));
    if (!vectors) return TP_OK;
    TP_TRY(tp_made(factors[0] = tp_if_ok(ok, wide ? tp_transposed(outputs[3]) : outputs[2])));
    return tp_made(factors[2] = tp_if_ok(ok, wide ? tp_transposed(outputs[2]) : outputs[3]));
}

/* What the gradient of the longer vectors `u` gives from outside their span: (I - u u^T) grad / values v^T. */
static tp_tensor *outside_span(tp_tensor *u, tp_tensor *grad, tp_tensor *values, tp_tensor *v) {
    tp_tensor *rest = tp_binary(sub, grad, tp_matmul(u, tp_matmul(tp_transposed(u), grad)));
    return recomposed(rest, tp_unary(reciprocal, values), tp_transposed(v));
}

/* Vectors past the shorter side are arbitrary, and their gradients are ignored. */
static tp_status svd_gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    tp_tensor *values = tp_saved(node, 1), *of_values = or_zeros(grads[1], values);
    int64_t k = values->layout.shape[1];
    tp_tensor *u = first_cols(tp_saved(node, 0), k), *v = first_cols(tp_transposed(tp_saved(node, 2)), k);
    if (!u || !v) return tp_failure();
    if (!grads[0] && !grads[2]) return tp_made(results[0] = recomposed(u, of_values, tp_transposed(v)));
    tp_tensor *of_u = grads[0] ? first_cols(grads[0], k) : or_zeros(NULL, u);
    tp_tensor *of_v = grads[2] ? first_cols(tp_transposed(grads[2]), k) : or_zeros(NULL, v);
    tp_tensor *turn = tp_formula("a * b + c * d", skew(tp_matmul(tp_transposed(u), of_u)), tp_unsqueeze(values, 1),
                                 skew(tp_matmul(tp_transposed(v), of_v)), tp_unsqueeze(values, 2));
    tp_tensor *grad = tp_matmul(tp_matmul(u, over_gaps(turn, tp_unary(square, values), of_values)), tp_transposed(v));
    if (grads[0] && tp_rows(u) > k) grad = tp_binary(add, grad, outside_span(u, of_u, values, v));
    if (grads[2] && tp_rows(v) > k) grad = tp_binary(add, grad, tp_transposed(outside_span(v, of_v, values, u)));
    return tp_made(results[0] = grad);
}

tp_status tp_svd(tp_tensor *a, tp_vectors vectors, tp_tensor **results) {
    return factorize(&(Factorization){"svd", false, 3, 1, svd, svd_gradient}, a, vectors, results);
}
