/* Attention on a GPU: through cuDNN, and our own (tiled.h). It may use driver/, codegen/ and libraries/. This header
 * needs no toolkit. */
#ifndef TP_CUDA_ATTENTION_H
#define TP_CUDA_ATTENTION_H

#include "ir/backend.h"

/* The entries of the backend's table. */
extern const tp_routine tp_cuda_attention, tp_cuda_attention_gradient;
tp_status tp_cuda_check_attention(tp_device device, const tp_attention_problem *problem);
const tp_routine *tp_cuda_tiled_attention(tp_device device, int pass);

/* ---- cuDNN's ---- */

typedef struct tp_attention_plan tp_attention_plan;

/* The plan for a problem: from memory, from the disk cache, or new. It lasts as long as the process. TP_UNAVAILABLE if
 * there is no kernel. */
tp_attention_plan *tp_attention_find_plan(tp_device device, const tp_attention_problem *problem,
                                          int64_t *workspace_bytes);
/* `data` is NULL for the arrays that the pass does not use. May be captured. */
tp_status tp_attention_execute(const tp_attention_plan *plan, void *const data[TP_ATTENTION_ARRAYS], float scale,
                               char *workspace);

#endif
