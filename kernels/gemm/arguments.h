/* What the host passes to gemm.cu, for C11 and for CUDA. Comes after dtypes.h. */
#ifndef TP_GEMM_ARGUMENTS_H
#define TP_GEMM_ARGUMENTS_H

#include "tile/scheduler.h"
#include "tile/tensor_map.h"

enum { TP_GEMM_MAPS = 8, TP_GEMM_ARGS = 96 };
/* How a product is grouped; see groups.h. */
enum { TP_GEMM_BY_ROWS = 1, TP_GEMM_BY_DEPTH = 2, TP_GEMM_BATCHED = 4, TP_GEMM_SYMMETRIC = 8 };
enum { TP_GEMM_GATHERS_A = 16, TP_GEMM_GATHERS_B = 32 };
enum { TP_GEMM_STACKS_RESULTS = TP_GEMM_BY_DEPTH | TP_GEMM_BATCHED };

/* What the blocks of a team tell each other; see statistics.h. It starts as zeros. */
enum { TP_GEMM_STATISTICS = 4, TP_GEMM_MOST_BLOCKS = 144 /* Hopper has no more multiprocessors */ };
typedef struct {
    tp_ulong launches, padding[15];
    tp_ulong words[TP_GEMM_MOST_BLOCKS][8][2][TP_GEMM_STATISTICS]
                  [32]; /* for each block, warp, turn, statistic and lane */
} tp_gemm_exchange;

/* The kernel's one argument. */
typedef struct __attribute__((aligned(128))) {
    tp_tensor_map a, b, maps[TP_GEMM_MAPS];
    tp_tile_schedule work;
    const float *a_scales, *b_scales; /* of blocks, laid out as for cuBLASLt */
    float *partials;                  /* a tile for each slot */
    unsigned *posted;                 /* for each slot and warp, 1 while its partial sum waits to be read; else 0 */
    tp_gemm_exchange *exchange;
    tp_long args[TP_GEMM_ARGS]; /* the epilogue's */
    const int *ends;            /* of a grouped product's groups */
    int groups, k;
    int a_pitch, b_pitch;      /* of stacked operands: the rows in memory from one matrix to the next */
    const float *group_scales; /* or null: what each group's sums are multiplied by */
    struct {
        const char *source;
        const tp_long *index;
        unsigned stride, width; /* of a row, in bytes */
    } gather;
} tp_gemm_arguments;

#endif
