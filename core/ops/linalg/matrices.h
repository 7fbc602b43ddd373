/* What the factorisations and solves share. They check a user's tensors, and then work on stacks: tensors of shape
 * (batch, rows, cols). Every function passes a NULL on. */
#ifndef TP_MATRICES_H
#define TP_MATRICES_H

#include "ops/ops.h"

static inline int64_t tp_rows(const tp_tensor *x) { return x->layout.shape[x->layout.rank - 2]; }
static inline int64_t tp_cols(const tp_tensor *x) { return x->layout.shape[x->layout.rank - 1]; }
static inline tp_tensor *tp_transposed(tp_tensor *x) { return tp_transpose(x, 1, 2); }

/* Whether `x` holds matrices that the libraries take; sets the error if not. */
bool tp_given_matrices(const char *op, tp_tensor *x, bool square);
/* `x` with its first dimension unflattened to `batch`. */
tp_tensor *tp_unstacked(tp_tensor *x, tp_layout batch);

/* Each element's column less its row, as int64 (rows, cols). */
tp_tensor *tp_diagonals(const tp_tensor *like);
/* `x` with zeros outside one triangle, which takes in the diagonal unless it is `strict`. */
tp_tensor *tp_triangle(tp_tensor *x, bool upper, bool strict);
/* A stack like `like`, with ones on the diagonals. */
tp_tensor *tp_identities(const tp_tensor *like);

/* The values of `x` with no history, and laid out as the routines want. */
tp_tensor *tp_by_columns(tp_tensor *x);
/* Outputs for a routine, one for each matrix of `like`: a matrix of its dtype, or `length` numbers. */
tp_tensor *tp_new_matrices(const tp_tensor *like, int64_t rows, int64_t cols);
tp_tensor *tp_new_vectors(const tp_tensor *like, int64_t length, tp_dtype dtype);
/* Calls the backend's routine. If the last input is empty, it replaces the outputs with identities and zeros. */
tp_status tp_emit_linalg(tp_linalg_settings settings, int input_count, tp_tensor *const *inputs, int output_count,
                         tp_tensor **outputs);

/* A bool scalar: whether every `status` is 0, and every element of `finite`, if given, is finite. If not, it raises
 * `fault` for the first matrix that fails. */
tp_tensor *tp_check_status(int fault, tp_tensor *status, tp_tensor *finite);
/* `x` if `ok`, else NaN. Results pass through it, so that a compiled step keeps their check. */
tp_tensor *tp_if_ok(tp_tensor *ok, tp_tensor *x);

#endif
