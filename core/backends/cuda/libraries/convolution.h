/* Convolutions through cuDNN. This header needs no toolkit. */
#ifndef TP_CUDA_CONVOLUTION_H
#define TP_CUDA_CONVOLUTION_H

#include "ir/convolution.h"

typedef struct tp_convolution_plan tp_convolution_plan;

/* A plan that lasts as long as the process, for operands of that alignment. NULL with TP_UNAVAILABLE if cuDNN is
 * missing or has no kernel. */
tp_convolution_plan *tp_convolution_find_plan(tp_device device, const tp_convolution_settings *settings, int alignment,
                                              int64_t *workspace_bytes);
tp_status tp_convolution_execute(const tp_convolution_plan *plan, void *const parts[TP_CONVOLUTION_PARTS],
                                 void *workspace);

#endif
