/* The routines, which are the ops that are not loops: the operands and settings that a backend gets for each. Their
 * shape rules, gradients and composed forms are in ops/. */
#ifndef TP_ROUTINES_H
#define TP_ROUTINES_H

#include "ir/attention.h"
#include "ir/convolution.h"

/* matmul. Inputs: a (batch, m, k), b (batch, k, n), and with `fuses_bias` perhaps a bias (n) of the output's dtype.
 * Output: (batch, m, n), row-major. Each input matrix has one stride of 1 and another that spans it. */
typedef struct {
    bool tf32;
    bool symmetric; /* b is the transpose of a, so half of the result gives the rest */
} tp_matmul_settings;

/* grouped_matmul. Inputs: a, b, and the int32 ends (groups) of the groups of rows, which never fall or pass the rows.
 * With a (1, rows, k) and b (groups, k, n), the output is (1, rows, n), and 0 past the last group. With `by_depth`, a
 * is (1, m, rows) and column-major, b is (1, rows, n), and the output is (groups, m, n). All are dense, and row-major
 * otherwise, except that a stack b may be column-major.
 *
 * FP8 operands have a unit stride along the sum, though with `by_depth` and neither blocks nor `fast`, a may stay
 * column-major. Their groups are multiples of TP_SCALE_BLOCK rows. Scales are further float32 inputs: (groups) for the
 * sums; or with blocks, a's and b's as (blocks along the sum, all the rest). The rows of a gathered operand are those
 * of its input that a last input names, which is int64 (rows). */
enum { TP_GROUP_SCALES = 1, TP_BLOCK_SCALES };
typedef struct {
    bool by_depth, fast;
    char scales;   /* 0, or one of the above */
    char gathered; /* 0, or 1 for a and 2 for b */
} tp_grouped_settings;

/* argsort. Input: (rows, cols), contiguous, of dtype int32, int64, float32 or float64. Output: the same shape, int64.
 */
typedef struct {
    bool descending;
} tp_argsort_settings;

/* cumsum. Input and output: (outer, length, inner), contiguous, of one of those four dtypes; sums run along length. */

/* scaled_matmul: matmul times a factor. Inputs: a, b, the float32 pair {factor, 0}, and perhaps a bias. */

/* fp8_matmul. Inputs: a (1, m, k) and b (1, k, n), each with a unit stride along k, their two scales, and perhaps a
 * bias. Every size is a multiple of TP_FP8_MULTIPLE. Blocks of one row have their scales as (k / 128, rows), and square
 * ones as (rows / 128, k / 128) with each row padded to a multiple of 4. Where the backend `transposes_fp8`, a may be
 * column-major if there are neither blocks nor `fast`. */
typedef struct {
    int a_block_rows, b_block_rows; /* 0: one scale for the matrix */
    bool fast;
} tp_fp8_settings;
enum { TP_FP8_MULTIPLE = 16 };

/* attention and attention_gradient: see attention.h. The convolutions: see convolution.h. */

/* Factorisations and solves, in float32 or float64. A matrix operand is (batch, rows, cols), and each of its matrices
 * is dense and column-major, as LAPACK has it. An input matrix's batch stride may be anything. `status` is int32
 * (batch, 1), with LAPACK's `info` for each matrix. With a of (m, n), and k the smaller of those: */
typedef enum {
    TP_CHOLESKY,         /* a -> l, status. Only the lower triangles count. */
    TP_SOLVE_TRIANGULAR, /* a, b -> x */
    TP_LU,               /* a -> lu, int32 pivots (batch, n), status */
    TP_SOLVE_LU,         /* lu, pivots, b -> x */
    TP_QR,               /* a -> r (m, n) whose upper triangle counts, and perhaps q (m, k) or (m, m) */
    TP_EIGH,             /* a's lower triangle -> rising values (batch, n), status, and perhaps vectors */
    TP_SVD, /* a with m >= n -> falling values (batch, n), status, and perhaps u (m, n) or (m, m), and v's transpose */
} tp_linalg_kind;

/* An array of tp_routine by kind, for a backend that serves them all with one pair of functions. */
/* clang-format off */
#define TP_LINALG_ROUTINES(prepare, go)                                                                                \
    {{"cholesky", prepare, .run = (go)}, {"solve_triangular", prepare, .run = (go)}, {"lu", prepare, .run = (go)},     \
     {"solve_lu", prepare, .run = (go)}, {"qr", prepare, .run = (go)}, {"eigh", prepare, .run = (go)},                 \
     {"svd", prepare, .run = (go)}}
/* clang-format on */

typedef struct {
    tp_linalg_kind kind;
    bool transposed;  /* a solve's: with the transpose of its first input */
    bool upper, unit; /* a triangular solve's: which triangle of that input counts, and whether its diagonal is ones */
    bool repeatable;  /* the bits may not depend on the number of cores */
} tp_linalg_settings;

/* A collective, which a backend's transport runs in place on its one output. */
typedef struct {
    int collective, argument;
} tp_collective;

static inline bool tp_collective_reduces(int collective) {
    return collective == TP_ALL_REDUCE || collective == TP_REDUCE_SCATTER || collective == TP_SUM_TO_RANK;
}

/* TP_SUM, TP_MAX or TP_MIN, for one that reduces. */
static inline int tp_collective_reducer(const tp_collective *request) {
    return request->collective == TP_SUM_TO_RANK ? TP_SUM : request->argument;
}

#endif
