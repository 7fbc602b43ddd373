/* What the host passes to gemm.cu, for C11 and for CUDA. Comes after dtypes.h. */
#ifndef TP_GEMM_ARGUMENTS_H
#define TP_GEMM_ARGUMENTS_H

#include "tile/scheduler.h"
#include "tile/tensor_map.h"

enum { TP_GEMM_MAPS = 8, TP_GEMM_ARGS = 96 };
enum { TP_GEMM_BY_ROWS = 1, TP_GEMM_BY_DEPTH }; /* see groups.h */

/* The kernel's one argument. */
typedef struct __attribute__((aligned(128))) {
    tp_tensor_map a, b, maps[TP_GEMM_MAPS];
    tp_tile_schedule work;
    const float *a_scales, *b_scales; /* (steps of k, m) and (steps of k, n), for block scales */
    float *partials;                  /* a tile for each slot */
    unsigned *posted;                 /* for each slot and warp, 1 while its partial sum waits to be read; else 0 */
    tp_long args[TP_GEMM_ARGS];       /* the epilogue's */
    const int *ends;                  /* of a grouped product's groups */
    int groups, k;
} tp_gemm_arguments;

#endif
