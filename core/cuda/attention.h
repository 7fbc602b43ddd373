/* Between the attention op and the library that runs it. This header needs no toolkit. */
#ifndef TP_CUDA_ATTENTION_H
#define TP_CUDA_ATTENTION_H

#include "jit/graph.h"

/* The arrays of a pass. The gradient of OUT has OUT's layout. STATS is the log-sum-exp of each row of scores:
 * (B, H, T, 1), float32, contiguous. */
enum { TP_Q, TP_K, TP_V, TP_OUT, TP_STATS, TP_D_OUT, TP_D_Q, TP_D_K, TP_D_V, TP_ATTENTION_ARRAYS };
enum { TP_FORWARD, TP_BACKWARD, TP_BACKWARD_REPEATABLE };

typedef struct {
    int64_t shape[4], strides[4];
} tp_extent;

/* It is hashed, so it has no padding, and what a pass does not use is zero. */
typedef struct {
    int64_t pass, dtype, causal;
    tp_extent arrays[TP_ATTENTION_ARRAYS];
} tp_attention_problem;

typedef struct tp_attention_plan tp_attention_plan;

/* From memory, from the disk cache, or new. It lasts as long as the process. TP_UNAVAILABLE if there is no kernel. */
tp_attention_plan *tp_attention_find_plan(tp_device device, const tp_attention_problem *problem,
                                          int64_t *workspace_bytes);
/* `data` is NULL for the arrays that the pass does not use. May be captured. */
tp_status tp_attention_execute(const tp_attention_plan *plan, void *const data[TP_ATTENTION_ARRAYS], float scale,
                               char *workspace);

/* The floating-point operations of a node that is attention or its gradient; 0 for any other. */
double tp_attention_flops(const tp_node *node);

#endif
