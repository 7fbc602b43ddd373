/* Stands in for hopper.c in a build that had no toolkit headers, and so has no device. */
#include "cuda/hopper.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

/* NOLINTBEGIN(misc-unused-parameters, readability-non-const-parameter) */
tp_status tp_cuda_map_encode(tp_device device, const tp_cuda_boxes *boxes, void *map) {
    return tp_device_ready(TP_CUDA);
}
tp_status tp_cuda_resident_clusters(const tp_module *module, int blocks, int *clusters) {
    return tp_device_ready(TP_CUDA);
}
int tp_cuda_shared_limit(int arch) { return 0; }
/* NOLINTEND(misc-unused-parameters, readability-non-const-parameter) */
