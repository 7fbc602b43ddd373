/* What schedules need to know about a GPU. */
#ifndef TP_CUDA_TARGET_H
#define TP_CUDA_TARGET_H

#include "base/base.h"

typedef struct {
    int arch; /* 90 for compute capability 9.0 */
    int sm_count;
    int shared_per_block, shared_per_sm; /* in bytes; per block, the most that a kernel can ask for */
} tp_cuda_target;

/* Of an open device, or of TP_CUDA_OFFLINE. */
const tp_cuda_target *tp_cuda_target_of(tp_device device);
/* For the backend, as it opens a device. */
void tp_cuda_set_target(tp_device device, tp_cuda_target target);
/* The blocks that one multiprocessor holds at once, estimated without a driver. */
int tp_cuda_estimate_occupancy(const tp_cuda_target *target, int threads, int registers, int shared_bytes);

#endif
