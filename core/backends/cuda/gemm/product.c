/* Running a product: by the kernel that is chosen for it, or by a given config. */
#include "backends/cuda/gemm/product.h"

#include "backends/cuda/gemm/gemm.h"

static tp_status prepare_config(tp_call *call, const tp_cuda_product *product, const tp_gemm_config *config) {
    tp_gemm_epilogue epilogue = tp_gemm_epilogue_begin(product, NULL);
    tp_gemm_design design;
    tp_status status = tp_gemm_design_make(config, &epilogue.traits, &design);
    if (!status) status = tp_gemm_kernel_prepare(call, tp_gemm_function_for(call->device, &design, &epilogue), product);
    tp_gemm_epilogue_free(&epilogue);
    return status;
}

tp_status tp_gemm_product_prepare(tp_call *call, const tp_cuda_product *product) {
    if (call->epilogue) return tp_gemm_kernel_prepare(call, call->epilogue->function, product);
    tp_cuda_product own = *product;
    tp_gemm_config config;
    bool ours = false;
    if (call->device != TP_CUDA_OFFLINE && tp_gemm_can_read(call->device, product)) {
        if (call->specialize) own = tp_gemm_halved(call->device, product);
        TP_TRY(tp_gemm_choose_plain(call, &own, &config, &ours));
    }
    return ours ? prepare_config(call, &own, &config) : tp_cuda_product_prepare(call, product);
}

tp_status tp_gemm_product_run(const tp_call *call, const tp_cuda_product *product) {
    if (!call->function) return tp_cuda_product_run(call, product);
    tp_cuda_product own = *product;
    own.grouped = tp_gemm_design_of(call->function)->traits.grouped;
    tp_gemm_arguments arguments = {0};
    int operands = tp_gemm_epilogue_args(&own, call->epilogue, arguments.args);
    if (call->epilogue) tp_gemm_fused_args(call->epilogue, operands, arguments.args);
    return tp_gemm_kernel_run(call, &own, &arguments);
}

/* The settings of these two routines are a config. */
_Static_assert(sizeof(tp_gemm_config) <= TP_SETTINGS_BYTES, "a config must fit a call's settings");

static tp_cuda_product given_product(const tp_call *call) {
    return (tp_cuda_product){call->inputs, call->inputs + 1, call->outputs,
                             call->input_count > 2 ? call->inputs + 2 : NULL,
                             .fast_accumulation = ((const tp_gemm_config *)call->settings)->fast_accumulation};
}

static tp_status prepare_given(tp_call *call) {
    tp_cuda_product product = given_product(call);
    if (!tp_gemm_can_read(call->device, &product))
        return tp_fail(TP_INVALID, "gemm.matmul: needs sizes below 2^30, and operands aligned to 16 bytes");
    return prepare_config(call, &product, call->settings);
}

static tp_status prepare_library(tp_call *call) {
    tp_cuda_product product = given_product(call);
    return tp_cuda_product_prepare(call, &product);
}

static tp_status run_given(const tp_call *call) {
    tp_cuda_product product = given_product(call);
    return tp_gemm_product_run(call, &product);
}

const tp_routine tp_gemm_with_config = {"gemm", prepare_given, .run = run_given};
const tp_routine tp_gemm_with_cublaslt = {"cublaslt", prepare_library, .run = run_given};
