/* Kernels for configs alone, with no tensors and no GPU. */
#include "backends/cuda/gemm/gemm.h"

/* The design for an aligned output, and its source if `module` is given. */
static tp_status design_plain(const tp_gemm_config *config, bool bias, tp_gemm_design *design, tp_module *module) {
    TP_TRY(tp_gemm_check(config));
    tp_array aligned = {.dtype = config->out, .alignment = 16};
    tp_cuda_product product = {.out = &aligned, .bias = bias ? &aligned : NULL};
    tp_gemm_epilogue epilogue = tp_gemm_epilogue_begin(&product, NULL);
    tp_status status = tp_gemm_design_make(config, &epilogue.traits, design);
    if (!status && module) status = tp_gemm_generate(design, &epilogue, module);
    tp_gemm_epilogue_free(&epilogue);
    return status;
}

tp_status tp_gemm_builds(const tp_gemm_config *config) {
    tp_gemm_design design;
    return design_plain(config, false, &design, NULL);
}

tp_status tp_gemm_build(int count, const tp_gemm_config *configs, bool bias, tp_gemm_report *reports) {
    static TP_ARRAY(tp_cuda_code) codes;
    while (codes.count) tp_cuda_code_free(&codes.at[--codes.count]);
    tp_module *modules = TP_RESERVE(codes, count) ? tp_calloc((size_t)count, sizeof *modules) : NULL;
    if (!modules) return TP_OUT_OF_MEMORY;
    tp_status status = TP_OK;
    for (int i = 0; i < count && !status; i++) {
        tp_gemm_design design = {0};
        status = design_plain(&configs[i], bias, &design, &modules[i]);
        codes.at[i] = (tp_cuda_code){modules[i].source, modules[i].name, 90, .specific = true};
        reports[i] = (tp_gemm_report){design.config.stages, design.threads, .shared_bytes = design.shared_bytes};
    }
    if (!status) status = tp_cuda_build(count, codes.at);
    for (; !status && codes.count < count; codes.count++) {
        reports[codes.count].local_bytes = codes.at[codes.count].stack_bytes;
        reports[codes.count].log = codes.at[codes.count].log;
    }
    for (int i = 0; i < count; i++) free(modules[i].source);
    free(modules);
    return status;
}
