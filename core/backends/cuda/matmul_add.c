/* The routine matmul_add, which is cuBLASLt's product with its alpha, beta and C. */
#include "backends/cuda/routines.h"

static tp_cuda_product product_of(const tp_call *call) {
    const tp_matmul_add_settings *settings = call->settings;
    return (tp_cuda_product){call->inputs,           call->inputs + 1,           call->outputs,
                             .tf32 = settings->tf32, .addend = call->inputs + 2, .alpha = settings->alpha,
                             .beta = settings->beta};
}

static tp_status prepare(tp_call *call) {
    tp_cuda_product product = product_of(call);
    return tp_cuda_product_prepare(call, &product);
}

static tp_status run(const tp_call *call) {
    tp_cuda_product product = product_of(call);
    return tp_cuda_product_run(call, &product);
}

const tp_routine tp_cuda_matmul_add = {"matmul_add", prepare, .run = run};
