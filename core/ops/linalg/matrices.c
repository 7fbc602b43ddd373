#include "ops/linalg/matrices.h"

#include <limits.h>
#include <math.h>

/* ---- Shapes ---- */

bool tp_given_matrices(const char *op, tp_tensor *x, bool square) {
    if (!tp_given(op, x)) return false;
    tp_dtype dtype = x->layout.dtype;
    if (dtype != TP_FLOAT32 && dtype != TP_FLOAT64)
        tp_set_error(TP_INVALID, "%s: needs float32 or float64, not %s", op, tp_dtype_name(dtype));
    else if (x->layout.rank < 2 || (square && tp_rows(x) != tp_cols(x)))
        tp_set_error(TP_INVALID, "%s: needs %smatrices, not shape %s", op, square ? "square " : "", TP_SHAPE_TEXT(x));
    else if ((double)tp_rows(x) * (double)tp_cols(x) > INT_MAX ||
             tp_numel(x) / tp_max(tp_rows(x) * tp_cols(x), 1) > INT_MAX)
        tp_set_error(TP_INVALID, "%s: takes under 2^31 matrices of under 2^31 elements, not shape %s", op,
                     TP_SHAPE_TEXT(x));
    else
        return true;
    return false;
}

tp_tensor *tp_unstacked(tp_tensor *x, tp_layout batch) {
    if (!x) return NULL;
    for (int d = 1; d < x->layout.rank; d++) batch.shape[batch.rank++] = x->layout.shape[d];
    return tp_view(x, batch.rank, batch.shape);
}

/* ---- Triangles ---- */

tp_tensor *tp_diagonals(const tp_tensor *like) {
    if (!like) return NULL;
    tp_device device = like->layout.device;
    return tp_binary(sub, tp_iota(tp_cols(like), device), tp_unsqueeze(tp_iota(tp_rows(like), device), 1));
}

static tp_tensor *where(tp_tensor *condition, tp_tensor *x, tp_tensor *otherwise) {
    return tp_apply(TP_OP_where, condition, x, otherwise, NULL);
}

tp_tensor *tp_triangle(tp_tensor *x, bool upper, bool strict) {
    size_t scope = tp_scope_begin();
    tp_fuse_begin();
    tp_tensor *diagonals = tp_diagonals(x);
    tp_tensor *inside =
        upper ? tp_binary(ge, diagonals, tp_integer(strict)) : tp_binary(le, diagonals, tp_integer(-strict));
    return tp_fuse_leave(scope, where(inside, x, tp_integer(0)));
}

tp_tensor *tp_identities(const tp_tensor *like) {
    if (!like) return NULL;
    tp_tensor *ones = tp_cast(tp_binary(eq, tp_diagonals(like), tp_integer(0)), like->layout.dtype);
    return tp_expand(ones, 3, like->layout.shape);
}

/* ---- Calling a routine ---- */

tp_tensor *tp_by_columns(tp_tensor *x) {
    x = tp_transposed(tp_detach(x));
    if (!x) return NULL;
    bool repeats = x->layout.shape[0] > 1 && !x->layout.strides[0];
    tp_tensor *distinct = tp_contiguous(repeats ? tp_slice(x, 0, 0, 1, 1) : x);
    return tp_transposed(tp_expand(tp_cast(distinct, x->layout.dtype), 3, x->layout.shape));
}

static tp_tensor *new_result(const tp_tensor *like, int rank, const int64_t *shape, tp_dtype dtype) {
    tp_layout layout;
    return tp_layout_make(&layout, rank, shape, dtype, like->layout.device) ? NULL : tp_result(&layout);
}

tp_tensor *tp_new_matrices(const tp_tensor *like, int64_t rows, int64_t cols) {
    int64_t shape[] = {like->layout.shape[0], cols, rows};
    return tp_detach(tp_transposed(new_result(like, 3, shape, like->layout.dtype)));
}

tp_tensor *tp_new_vectors(const tp_tensor *like, int64_t length, tp_dtype dtype) {
    return new_result(like, 2, (int64_t[]){like->layout.shape[0], length}, dtype);
}

tp_status tp_emit_linalg(tp_linalg_settings settings, int input_count, tp_tensor *const *inputs, int output_count,
                         tp_tensor **outputs) {
    for (int i = 0; i < input_count; i++) TP_TRY(tp_made(inputs[i]));
    for (int i = 0; i < output_count; i++) TP_TRY(tp_made(outputs[i]));
    if (!tp_numel(inputs[input_count - 1])) {
        for (int i = 0; i < output_count; i++) {
            const tp_layout *like = &outputs[i]->layout;
            outputs[i] = like->rank == 3 ? tp_clone(tp_identities(outputs[i])) : tp_full_like(like, 0, like->dtype);
            TP_TRY(tp_made(outputs[i]));
        }
        return TP_OK;
    }
    const tp_routine *routine = tp_backend_for(inputs[0])->linalg(settings.kind);
    if (!routine) return tp_failure();
    settings.repeatable = tp_mode.repeatable;
    return tp_emit_call(
        &(tp_call_request){routine, input_count, output_count, inputs, outputs, &settings, sizeof settings, 0});
}

/* ---- Failures ---- */

tp_tensor *tp_check_status(int fault, tp_tensor *status, tp_tensor *finite) {
    if (!status) return NULL;
    int64_t batch = status->layout.shape[0], none = batch * TP_FAULT_PLACES;
    if (!batch) return tp_full(0, NULL, tp_integer(1), TP_BOOL, status->layout.device);
    status = tp_cast(tp_select(status, 1, 0), TP_INT64);
    if (finite && tp_numel(finite)) {
        tp_tensor *all = tp_reduce(TP_MIN, tp_unary(isfinite, finite), 1U << 1 | 1U << 2, false, TP_BOOL);
        status = where(all, status, tp_integer(TP_FAULT_NOT_FINITE));
    }
    tp_tensor *details = tp_formula("a * b + abs(c)", tp_iota(batch, status ? status->layout.device : TP_CPU),
                                    tp_integer(TP_FAULT_PLACES), status, NULL);
    details = where(tp_binary(ne, status, tp_integer(0)), details, tp_integer(none));
    tp_tensor *first = tp_binary(remainder, tp_reduce(TP_MIN, details, 1, false, TP_INT64), tp_integer(none));
    return tp_binary(check_status, first, tp_integer(fault));
}

tp_tensor *tp_if_ok(tp_tensor *ok, tp_tensor *x) { return where(ok, x, tp_scalar(NAN)); }
