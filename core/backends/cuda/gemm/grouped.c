/* The routine grouped_matmul, on our kernel. See kernels/gemm/groups.h. */
#include "backends/cuda/gemm/gemm.h"

static tp_cuda_product product_of(const tp_call *call) {
    const tp_grouped_settings *settings = call->settings;
    tp_cuda_product product = {call->inputs, call->inputs + 1, call->outputs, .ends = call->inputs + 2,
                               .fast_accumulation = settings->fast};
    product.grouped = settings->by_depth ? TP_GEMM_BY_DEPTH : TP_GEMM_BY_ROWS;
    if (settings->scales == TP_GROUP_SCALES) product.group_scales = call->inputs + 3;
    if (settings->scales == TP_BLOCK_SCALES) {
        product.a_scale = call->inputs + 3, product.b_scale = call->inputs + 4;
        product.a_block_rows = product.b_block_rows = 1;
    }
    if (settings->gathered) {
        product.grouped |= settings->gathered == 1 ? TP_GEMM_GATHERS_A : TP_GEMM_GATHERS_B;
        product.index = call->inputs + call->input_count - 1;
    }
    return product;
}

static tp_function *function_of(const tp_call *call, int64_t *blocks) {
    *blocks = tp_cuda_target_of(call->device)->sm_count;
    if (call->epilogue) return call->epilogue->function;
    tp_cuda_product product = product_of(call);
    tp_gemm_epilogue epilogue = tp_gemm_epilogue_begin(&product, NULL);
    tp_gemm_config config = tp_gemm_choose_grouped(&product, false);
    tp_gemm_design design;
    tp_status status = tp_gemm_design_make(&config, &epilogue.traits, &design);
    tp_function *function = status ? NULL : tp_gemm_function_for(call->device, &design, &epilogue);
    tp_gemm_epilogue_free(&epilogue);
    return function;
}

static tp_status prepare(tp_call *call) {
    tp_cuda_product product = product_of(call);
    if (call->device == TP_CPU) return TP_OK; /* it was traced for tp.explain, and never runs */
    if ((product.a->alignment | product.b->alignment) % 16)
        return tp_fail(TP_INVALID,
                       "grouped_matmul: a compiled function's argument is not aligned to 16 bytes; clone it");
    return tp_gemm_kernel_prepare(call, function_of(call, &(int64_t){0}), &product);
}

static tp_status run(const tp_call *call) {
    tp_cuda_product product = product_of(call);
    return tp_gemm_product_run(call, &product);
}

/* A gathered b cannot be loaded in parts. */
static tp_status fuse_epilogue(tp_call *call) {
    tp_cuda_product product = product_of(call);
    if (product.grouped & TP_GEMM_GATHERS_B && call->epilogue->parts > 1) return TP_OK;
    return tp_gemm_fuse_epilogue(call, &product);
}

/* Rows must be multiples of 16 bytes, and a stack must have under 2^30 of them. */
const tp_routine *tp_gemm_grouped(tp_device device, tp_dtype dtype, int64_t rows, const int64_t stack[3]) {
    static const tp_routine routine = {
        "grouped_matmul",    prepare, .run = run, .fuse_epilogue = fuse_epilogue, .kernel = function_of,
        .gathers_rows = true};
    bool known = dtype == TP_BFLOAT16 || dtype == TP_FLOAT16 || tp_dtype_is_fp8(dtype);
    bool aligned = (stack[1] | stack[2]) * tp_dtype_size(dtype) % 16 == 0;
    bool fits = tp_max(rows, (stack[0] + 1) * tp_max(stack[1], stack[2])) < 1 << 30;
    return tp_cuda_target_of(device)->arch == 90 && known && aligned && fits ? &routine : NULL;
}
