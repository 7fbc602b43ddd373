/* What Hopper's kernels need from the driver: tensor maps and clusters. This header needs no toolkit. */
#ifndef TP_CUDA_HOPPER_H
#define TP_CUDA_HOPPER_H

#include "backends/cuda/driver/code.h"

/* Rows of `width` elements of `size` bytes, moved in boxes whose rows are 16 bytes, or 32, 64 or 128 and swizzled.
 */
typedef struct {
    char *data;
    int size;
    int64_t width, height, stride;
    int box_width, box_height;
    int64_t planes[2], plane_strides[2]; /* if not 0: two more dimensions, of which a box takes one position */
} tp_cuda_boxes;

/* `map` is 128 bytes, aligned to 128. */
tp_status tp_cuda_map_encode(tp_device device, const tp_cuda_boxes *boxes, void *map);
/* How many clusters of `blocks` blocks the device runs at once. A cluster cannot span its groups of multiprocessors. */
tp_status tp_cuda_resident_clusters(const tp_module *module, int blocks, int *clusters);
/* The shared memory that a block can have on a device of this architecture; 0 if there is none. Opens no device. */
int tp_cuda_shared_limit(int arch);

#endif
