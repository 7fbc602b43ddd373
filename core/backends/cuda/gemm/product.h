/* gemm/ is our own matrix product for Hopper: its rules, its source, its launch, and when it is chosen. It may use
 * driver/, codegen/ and libraries/.
 *
 * This header sends a product to it where it is faster, and otherwise to cuBLASLt. It needs no toolkit. */
#ifndef TP_GEMM_PRODUCT_H
#define TP_GEMM_PRODUCT_H

#include "backends/cuda/libraries/cublaslt.h"

/* `matmul` with a tp_gemm_config as its settings, for probes and tuning. */
extern const tp_routine tp_gemm_with_config, tp_gemm_with_cublaslt;

/* In place of tp_cuda_product_prepare and tp_cuda_product_run. */
tp_status tp_gemm_product_prepare(tp_call *call, const tp_cuda_product *product);
tp_status tp_gemm_product_run(const tp_call *call, const tp_cuda_product *product);
/* For a routine's `kernel`. Without a device or before its prepare, it gives none. */
tp_function *tp_gemm_product_kernel(const tp_call *call, const tp_cuda_product *product, int64_t *blocks);
/* For a routine's `fuse_epilogue`. The other two then run the epilogue as well. */
tp_status tp_gemm_fuse_epilogue(tp_call *call, const tp_cuda_product *product);
/* The backend's transposes_fp8 and grouped_matmul. */
bool tp_gemm_transposes_fp8(tp_device device);
const tp_routine *tp_gemm_grouped(tp_device device, tp_dtype dtype, int64_t rows, const int64_t stack[3]);

#endif
