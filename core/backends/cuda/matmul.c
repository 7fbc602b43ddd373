/* The routines matmul, scaled_matmul and fp8_matmul. */
#include "backends/cuda/driver/toolkit.h"
#include "backends/cuda/routines.h"

#include "dtypes.h"
#include "gemm/arguments.h"

static bool has_cublaslt(int major, int minor, int patch) {
    int found[3];
    return !tp_cublas_version(found) &&
           found[0] * 10000 + found[1] * 100 + found[2] >= major * 10000 + minor * 100 + patch;
}

bool tp_cuda_has_fp8(tp_device device, bool blocks) {
    int arch = tp_cuda_target_of(device)->arch;
    if (blocks) return arch == 90 && has_cublaslt(12, 9, 0);
    return arch > 89 || (arch == 89 && (device == TP_CUDA_OFFLINE || has_cublaslt(12, 1, 3)));
}

static tp_cuda_product product_of(const tp_call *call) {
    const tp_array *inputs = call->inputs;
    int bias_at = call->routine == &tp_cuda_fp8_matmul ? 4 : call->routine == &tp_cuda_scaled_matmul ? 3 : 2;
    tp_cuda_product product = {inputs, inputs + 1, call->outputs,
                               .bias = call->input_count > bias_at ? inputs + bias_at : NULL};
    if (call->outputs->shape[0] > 1) product.grouped = TP_GEMM_BATCHED;
    if (call->routine == &tp_cuda_matmul) {
        const tp_matmul_settings *settings = call->settings;
        product.tf32 = settings->tf32;
        product.symmetric = settings->symmetric;
    }
    if (call->routine == &tp_cuda_scaled_matmul) product.factors = inputs + 2;
    if (call->routine != &tp_cuda_fp8_matmul) return product;
    const tp_fp8_settings *fp8 = call->settings;
    product.a_scale = inputs + 2;
    product.b_scale = inputs + 3;
    product.a_block_rows = fp8->a_block_rows;
    product.b_block_rows = fp8->b_block_rows;
    product.fast_accumulation = fp8->fast && !fp8->a_block_rows; /* block scales need the sums in float32 */
    return product;
}

static tp_status prepare(tp_call *call) {
    tp_cuda_product product = product_of(call);
    if (tp_matvec_suits(call->device, &product)) return tp_matvec_prepare(call, &product);
    return tp_gemm_product_prepare(call, &product);
}

static tp_status run(const tp_call *call) {
    tp_cuda_product product = product_of(call);
    if (tp_matvec_suits(call->device, &product)) return tp_matvec_run(call, &product);
    return tp_gemm_product_run(call, &product);
}

static tp_status fuse_epilogue(tp_call *call) {
    tp_cuda_product product = product_of(call);
    return tp_matvec_suits(call->device, &product) ? TP_OK : tp_gemm_fuse_epilogue(call, &product);
}

static tp_function *kernel_of(const tp_call *call, int64_t *blocks) {
    tp_cuda_product product = product_of(call);
    return tp_matvec_suits(call->device, &product) ? NULL : tp_gemm_product_kernel(call, &product, blocks);
}

const tp_routine tp_cuda_matmul = {
    "matmul", prepare, .run = run, .fuse_epilogue = fuse_epilogue, .divisible = true, .kernel = kernel_of};
const tp_routine tp_cuda_scaled_matmul = {
    "matmul_scaled", prepare, .run = run, .fuse_epilogue = fuse_epilogue, .divisible = true, .kernel = kernel_of};
const tp_routine tp_cuda_fp8_matmul = {
    "matmul_fp8", prepare, .run = run, .fuse_epilogue = fuse_epilogue, .divisible = true, .kernel = kernel_of};
