/* The entries of the CUDA backend's table that planning and compiling use. A build without the toolkit has them too. */
#ifndef TP_CUDA_COMPILING_H
#define TP_CUDA_COMPILING_H

#include "cuda/generate.h"
#include "cuda/routines.h"
#include "gemm/product.h"

#define TP_CUDA_COMPILING                                                                                              \
    .schedule = tp_cuda_schedule, .generate = tp_cuda_generate, .compile = tp_cuda_compile_modules,                    \
    .unload = tp_cuda_unload_module, .launch = tp_cuda_launch_module, .lists = true, .specializes = true,              \
    .matmul = &tp_gemm_tuned_matmul, .argsort = &tp_cuda_argsort, .cumsum = &tp_cuda_cumsum

#endif
