/* The routines, which are the ops that are not loops: the operands and settings that a backend gets for each. Their
 * shape rules, gradients and composed forms are in ops/. */
#ifndef TP_ROUTINES_H
#define TP_ROUTINES_H

#include "ir/attention.h"

/* matmul. Inputs: a (batch, m, k), b (batch, k, n), and with `fuses_bias` perhaps a bias (n) of the output's dtype.
 * Output: (batch, m, n), row-major. Each input matrix has one stride of 1 and another that spans it. */
typedef struct {
    bool tf32;
} tp_matmul_settings;

/* argsort. Input: (rows, cols), contiguous, of dtype int32, int64, float32 or float64. Output: the same shape, int64.
 */
typedef struct {
    bool descending;
} tp_argsort_settings;

/* cumsum. Input and output: (outer, length, inner), contiguous, of one of those four dtypes; sums run along length. */

/* scaled_matmul: matmul times a factor. Inputs: a, b, the float32 pair {factor, 0}, and perhaps a bias. */

/* fp8_matmul. Inputs: a (1, m, k) and b (1, k, n), each with a unit stride along k, their two scales, and perhaps a
 * bias. Every size is a multiple of TP_FP8_MULTIPLE. Blocks of one row have their scales as (k / 128, rows), and square
 * ones as (rows / 128, k / 128) with each row padded to a multiple of 4. */
typedef struct {
    int a_block_rows, b_block_rows; /* 0: one scale for the matrix */
    bool fast;
} tp_fp8_settings;
enum { TP_FP8_MULTIPLE = 16 };

/* attention and attention_gradient: see attention.h. */

/* A collective, which a backend's transport runs in place on its one output. */
typedef struct {
    int collective, argument;
} tp_collective;

static inline bool tp_collective_reduces(int collective) {
    return collective == TP_ALL_REDUCE || collective == TP_REDUCE_SCATTER;
}

#endif
