#include "cuda/scaled.h"

#include "cuda/target.h"
#include "gemm/product.h"

bool tp_cuda_has_fp8(tp_device device, bool blocks) {
    int arch = tp_cuda_target_of(device)->arch, version[3];
    if (!blocks) return arch >= 89;
    return arch == 90 && !tp_cuda_version("cublaslt", version) && version[0] * 100 + version[1] >= 1209;
}

/* The routine with settings is the FP8 one. */
static tp_cuda_product product_of(const tp_call *call, const tp_fp8_settings *fp8) {
    const tp_array *inputs = call->inputs;
    int bias_at = fp8 ? 4 : 3;
    tp_cuda_product product = {inputs, inputs + 1, call->outputs,
                               .bias = call->input_count > bias_at ? inputs + bias_at : NULL};
    if (!fp8) return product.factors = inputs + 2, product;
    product.a_scale = inputs + 2;
    product.b_scale = inputs + 3;
    product.a_block_rows = fp8->a_block_rows;
    product.b_block_rows = fp8->b_block_rows;
    product.fast_accumulation = fp8->fast && !fp8->a_block_rows; /* block scales need the sums in float32 */
    return product;
}

static tp_status prepare_fp8(tp_call *call) {
    tp_cuda_product product = product_of(call, call->settings);
    return tp_gemm_product_prepare(call, &product);
}

static tp_status run_fp8(const tp_call *call) {
    tp_cuda_product product = product_of(call, call->settings);
    return tp_gemm_product_run(call, &product);
}

static tp_status take_fp8(tp_call *call) {
    tp_cuda_product product = product_of(call, call->settings);
    return tp_gemm_product_take(call, &product);
}

static tp_status prepare_scaled(tp_call *call) {
    tp_cuda_product product = product_of(call, NULL);
    return tp_gemm_product_prepare(call, &product);
}

static tp_status run_scaled(const tp_call *call) {
    tp_cuda_product product = product_of(call, NULL);
    return tp_gemm_product_run(call, &product);
}

static tp_status take_scaled(tp_call *call) {
    tp_cuda_product product = product_of(call, NULL);
    return tp_gemm_product_take(call, &product);
}

const tp_routine tp_cuda_fp8_matmul = {"matmul_fp8", prepare_fp8, .run = run_fp8, .take = take_fp8};
const tp_routine tp_cuda_scaled_matmul = {"matmul_scaled", prepare_scaled, .run = run_scaled, .take = take_scaled};
