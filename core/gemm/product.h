/* Products that go to our GEMM where tuning found it faster, and otherwise to cuBLASLt. Needs no toolkit. */
#ifndef TP_GEMM_PRODUCT_H
#define TP_GEMM_PRODUCT_H

#include "cuda/routines.h"

/* The CUDA backend's `matmul`. */
extern const tp_routine tp_gemm_tuned_matmul;

/* In place of tp_cuda_product_prepare and tp_cuda_product_run. */
tp_status tp_gemm_product_prepare(tp_call *call, const tp_cuda_product *product);
tp_status tp_gemm_product_run(const tp_call *call, const tp_cuda_product *product);

/* The product that a call of `matmul` stands for. */
tp_cuda_product tp_gemm_product_of(const tp_call *call, bool tf32);

#endif
