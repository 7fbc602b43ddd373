/* cuDNN's graph API: describing a graph of ops, and turning it into a plan. Files that include this are left out of a
 * build without cuDNN's headers. */
#ifndef TP_CUDA_CUDNN_H
#define TP_CUDA_CUDNN_H

#include "ir/attention.h"

#include <cudnn_graph.h>

/* The version as one number, 91002 for 9.10.2; or 0, with the error set, if cuDNN is missing. */
int tp_cudnn_release(void);

typedef cudnnBackendDescriptor_t tp_descriptor;

/* Starts zeroed. It owns the descriptors made through it, and keeps the first failure: after one, calls do nothing. */
typedef struct {
    tp_status status;
    TP_ARRAY(tp_descriptor) owned, ops;
    int virtual_count;
    unsigned refused_notes; /* a bit for each cudnnBackendNumericalNote_t that its engine may not have */
    int64_t most_workspace; /* or 0 for any */
} tp_cudnn_graph;

typedef struct {
    tp_descriptor descriptor;
    tp_extent extent;
} tp_cudnn_tensor;

typedef struct {
    cudnnPointwiseMode_t mode;
    tp_cudnn_tensor x, b, condition; /* the last two may be left zero */
    int64_t axis;
    cudnnDataType_t math; /* what it computes in; left zero, float32 */
} tp_cudnn_pointwise_op;

/* int32 tensors of shape (B, 1, 1, 1) that cut a product's sizes short for each batch. Any may be left zero. */
typedef struct {
    tp_cudnn_tensor m, n, k;
} tp_cudnn_sizes;

/* A tensor in device memory, a float32 on the host, and a tensor that lives inside the kernel. Ids count from 0. */
tp_cudnn_tensor tp_cudnn_array(tp_cudnn_graph *graph, int id, cudnnDataType_t type, tp_extent extent);
tp_cudnn_tensor tp_cudnn_scalar(tp_cudnn_graph *graph, int id);
tp_cudnn_tensor tp_cudnn_virtual(tp_cudnn_graph *graph, cudnnDataType_t type, tp_extent extent);

/* Each adds an op that writes `y`, and returns `y`. */
tp_cudnn_tensor tp_cudnn_pointwise(tp_cudnn_graph *graph, tp_cudnn_tensor y, tp_cudnn_pointwise_op op);
tp_cudnn_tensor tp_cudnn_matmul(tp_cudnn_graph *graph, tp_cudnn_tensor y, tp_cudnn_tensor a, tp_cudnn_tensor b,
                                tp_cudnn_sizes sizes);
tp_cudnn_tensor tp_cudnn_reduce(tp_cudnn_graph *graph, tp_cudnn_tensor y, cudnnReduceTensorOp_t how, tp_cudnn_tensor x);
tp_cudnn_tensor tp_cudnn_reshape(tp_cudnn_graph *graph, tp_cudnn_tensor y, tp_cudnn_tensor x);

/* A tensor in device memory of any rank and alignment, and the op that makes one of three such from the others. */
tp_descriptor tp_cudnn_strided(tp_cudnn_graph *graph, int id, cudnnDataType_t type, int rank, const int64_t *shape,
                               const int64_t *strides, int64_t alignment);
void tp_cudnn_convolution(tp_cudnn_graph *graph, const tp_convolution *c, tp_convolution_part part,
                          cudnnDataType_t sums, const tp_descriptor *parts);

typedef struct {
    tp_device device;
    tp_descriptor descriptor;
    int64_t workspace_bytes;
} tp_cudnn_plan;

/* Loads the plan that the disk cache has for `key`; or else calls `describe`, makes the plan, and saves it.
 * TP_UNAVAILABLE if cuDNN is missing or has no kernel for the graph. */
tp_status tp_cudnn_make_plan(tp_device device, tp_hash key, void (*describe)(tp_cudnn_graph *, const void *),
                             const void *context, tp_cudnn_plan *plan);
/* data[id] is the address of that tensor, or NULL if the graph does not have it. */
tp_status tp_cudnn_execute(const tp_cudnn_plan *plan, int count, void *const *data, void *workspace);

#endif
