/* libraries/ wraps cuBLASLt, cuDNN, NCCL and NVTX, each opened when first needed, and holds the tuner. It may use
 * driver/.
 *
 * This header offers products through cuBLASLt. It needs no toolkit. */
#ifndef TP_CUBLASLT_H
#define TP_CUBLASLT_H

#include "ir/backend.h"

/* out = a_scale * b_scale * a x b + bias, through cuBLASLt. The arrays are as for the routine `matmul`. 8-bit operands
 * need k as the unit stride of both, and sizes that are multiples of 16. */
typedef struct {
    const tp_array *a, *b, *out;
    const tp_array *bias;              /* or NULL */
    const tp_array *a_scale, *b_scale; /* or NULL: one float32 each, aligned to 16 bytes, read when the kernel runs */
    bool tf32, symmetric;
    bool fast_accumulation;         /* of 8-bit operands */
    int a_block_rows, b_block_rows; /* if not 0, that operand has a scale for each block of so many rows x 128 */
    const tp_array *factors;        /* or NULL: the float32 pair {a further factor, 0}, read when the kernel runs */
    /* For our kernel: the bits of kernels/gemm/arguments.h. A grouped product, which no other runs, has its groups'
     * ends. It may have a scale for each group, and the index of a gathered operand's rows. */
    int grouped;
    const tp_array *ends, *group_scales, *index;
} tp_cuda_product;

/* The two halves of a routine. Plans are cached, and last as long as the process. */
tp_status tp_cuda_product_prepare(tp_call *call, const tp_cuda_product *product);
tp_status tp_cuda_product_run(const tp_call *call, const tp_cuda_product *product);

#endif
