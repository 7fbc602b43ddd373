/* The CUDA backend. This folder fills in its table, from these parts, each of which uses only those before it:
 *
 *   driver/     the driver and NVRTC: devices, memory, streams, compiling and launching
 *   codegen/    schedules and source for generated kernels
 *   libraries/  cuBLASLt, cuDNN, cuSOLVER, NCCL and NVTX
 *   gemm/       our own matrix product
 *   attention/  cuDNN's attention, and our own
 *   decode/     the kernels of generation
 *
 * This header needs no toolkit. */
#ifndef TP_CUDA_ROUTINES_H
#define TP_CUDA_ROUTINES_H

#include "backends/cuda/attention/attention.h"
#include "backends/cuda/codegen/generate.h"
#include "backends/cuda/decode/decode.h"
#include "backends/cuda/driver/code.h"
#include "backends/cuda/gemm/product.h"

extern const tp_routine tp_cuda_matmul, tp_cuda_scaled_matmul, tp_cuda_fp8_matmul, tp_cuda_argsort, tp_cuda_cumsum;
extern const tp_routine tp_cuda_convolutions[];
tp_status tp_cuda_check_convolution(tp_device device, const tp_convolution_settings *settings);
const tp_routine *tp_cuda_linalg(tp_linalg_kind kind);
bool tp_cuda_has_fp8(tp_device device, bool blocks);

/* The entries of the table that planning and compiling use. A build without the toolkit has them too. */
#define TP_CUDA_COMPILING                                                                                              \
    .schedule = tp_cuda_schedule, .generate = tp_cuda_generate, .compile = tp_cuda_compile_modules,                    \
    .unload = tp_cuda_unload_module, .launch = tp_cuda_launch_module, .lists = true, .specializes = true,              \
    .rehearse = tp_cuda_rehearse, .finish_rehearsal = tp_cuda_finish_rehearsal, .matmul = &tp_cuda_matmul,             \
    .argsort = &tp_cuda_argsort, .cumsum = &tp_cuda_cumsum, .scaled_matmul = &tp_cuda_scaled_matmul,                   \
    .fp8_matmul = &tp_cuda_fp8_matmul, .has_fp8 = tp_cuda_has_fp8, .transposes_fp8 = tp_gemm_transposes_fp8,           \
    .attention = &tp_cuda_attention, .attention_gradient = &tp_cuda_attention_gradient,                                \
    .grouped_matmul = tp_gemm_grouped, .check_attention = tp_cuda_check_attention, .linalg = tp_cuda_linalg,           \
    .convolutions = tp_cuda_convolutions, .check_convolution = tp_cuda_check_convolution,                              \
    .store_rows = &tp_cuda_store_rows, .decode_attention = &tp_cuda_decode_attention,                                  \
    .tiled_attention = tp_cuda_tiled_attention

#endif
