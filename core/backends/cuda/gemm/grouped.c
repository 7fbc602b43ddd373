/* The routine grouped_matmul, on our kernel. See kernels/gemm/groups.h. */
#include "backends/cuda/gemm/gemm.h"

static bool by_depth(const tp_call *call) { return ((const tp_grouped_settings *)call->settings)->by_depth; }

static tp_cuda_product product_of(const tp_call *call) {
    return (tp_cuda_product){call->inputs, call->inputs + 1, call->outputs, .ends = call->inputs + 2};
}

/* Ping-pong hides the stores of a short product, but its two consumers need tiles of equal depth. Clusters pair tiles
 * along a side that all groups share, if they pair up evenly. */
static tp_gemm_config config_for(const tp_call *call) {
    const int64_t *shape = call->outputs->shape;
    int width = by_depth(call) && shape[2] > 128 ? 256 : 128;
    bool pairs = tp_ceil_div(shape[by_depth(call) ? 1 : 2], 128) % 2 == 0;
    return (tp_gemm_config){.tile = {128, width, 64},
                            .cluster = {1 + (pairs && by_depth(call)), 1 + (pairs && !by_depth(call)), 1},
                            .schedule = by_depth(call) ? TP_GEMM_TMA_COOPERATIVE : TP_GEMM_TMA_PINGPONG,
                            .epilogue_schedule = TP_GEMM_EPILOGUE_TMA};
}

static tp_status prepare(tp_call *call) {
    tp_cuda_product product = product_of(call);
    if ((product.a->alignment | product.b->alignment) % 16)
        return tp_fail(TP_INVALID,
                       "grouped_matmul: a compiled function's argument is not aligned to 16 bytes; clone it");
    tp_gemm_config config = tp_gemm_config_for(config_for(call), &product);
    tp_gemm_epilogue epilogue = tp_gemm_epilogue_begin(&product, NULL);
    tp_gemm_design design;
    tp_status status = tp_gemm_design_make(&config, &epilogue, &design);
    design.grouped = by_depth(call) ? TP_GEMM_BY_DEPTH : TP_GEMM_BY_ROWS;
    if (!status)
        status = tp_gemm_kernel_prepare(call, tp_gemm_function_for(call->device, &design, &epilogue), &product);
    tp_gemm_epilogue_free(&epilogue);
    return status;
}

static tp_status run(const tp_call *call) {
    tp_cuda_product product = product_of(call);
    return tp_gemm_product_run(call, &product);
}

/* Rows must be multiples of 16 bytes, and a stack must have under 2^30 of them. */
const tp_routine *tp_gemm_grouped(tp_device device, tp_dtype dtype, int64_t rows, const int64_t stack[3]) {
    static const tp_routine routine = {"grouped_matmul", prepare, .run = run};
    bool half = dtype == TP_BFLOAT16 || dtype == TP_FLOAT16, aligned = (stack[1] | stack[2]) % 8 == 0;
    bool fits = tp_max(rows, (stack[0] + 1) * tp_max(stack[1], stack[2])) < 1 << 30;
    return tp_cuda_target_of(device)->arch == 90 && half && aligned && fits ? &routine : NULL;
}
