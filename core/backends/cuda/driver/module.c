/* Compiles, loads and launches modules: kernels that take one array of 64-bit arguments, on a grid of one dimension. */
#include "backends/cuda/driver/code.h"
#include "compiler/cache.h"
#include "compiler/plan.h"

#include <inttypes.h>
#include <stdio.h>

tp_cuda_code tp_cuda_code_for(const tp_cuda_target *target, const tp_module *module) {
    int arch = target->arch;
    return (tp_cuda_code){module->source, module->name, arch, .specific = arch == 90, .exact = module->exact};
}

tp_cuda_code tp_cuda_code_of(tp_device device, const tp_module *module) {
    return tp_cuda_code_for(tp_cuda_target_of(device), module);
}

int tp_cuda_estimate_blocks(const tp_cuda_target *target, const tp_module *module, const tp_cuda_code *code) {
    return tp_cuda_estimate_occupancy(target, module->threads, code->registers,
                                      code->shared_bytes + module->shared_bytes);
}

tp_status tp_cuda_no_fit(const tp_module *module, const tp_cuda_code *code) {
    return tp_fail(TP_FAILED, "cuda: a block of %s does not fit on %s: %d threads, %d registers each, %d shared bytes",
                   module->name, code->target, module->threads, code->registers,
                   code->shared_bytes + module->shared_bytes);
}

static tp_status load(tp_device device, tp_module *module, const tp_cuda_code *code) {
    const tp_cuda_target *target = tp_cuda_target_of(device);
    int per_sm = tp_cuda_estimate_blocks(target, module, code);
    if (device != TP_CUDA_OFFLINE) {
        tp_cuda_function *function = tp_cuda_load(device, code, module->threads, module->shared_bytes);
        if (!function) return tp_failure();
        module->function = function;
        per_sm = function->blocks_per_sm;
    }
    module->resident_blocks = per_sm * target->sm_count;
    return per_sm ? TP_OK : tp_cuda_no_fit(module, code);
}

tp_status tp_cuda_compile_modules(tp_device device, int count, tp_module *const *modules) {
    tp_cuda_code *codes = tp_calloc((size_t)count, sizeof *codes);
    if (!codes) return TP_OUT_OF_MEMORY;
    for (int i = 0; i < count; i++) {
        codes[i] = tp_cuda_code_of(device, modules[i]);
        codes[i].fast_compile = device == TP_CUDA_OFFLINE && tp_cross_compiling();
        modules[i]->function = NULL;
    }
    tp_status status = tp_cuda_build(count, codes);
    for (int i = 0; i < count; i++) {
        if (!status) status = load(device, modules[i], &codes[i]);
        tp_cuda_code_free(&codes[i]);
    }
    for (int i = 0; status && i < count; i++) tp_cuda_unload_module(device, modules[i]);
    free(codes);
    return status;
}

void tp_cuda_unload_module(tp_device device, tp_module *module) {
    (void)device;
    tp_cuda_unload(module->function);
    module->function = NULL;
}

tp_status tp_cuda_launch_module(tp_device device, const tp_module *module, int64_t blocks, const int64_t *arguments,
                                int count) {
    (void)count;
    if (device == TP_CUDA_OFFLINE) return tp_fail(TP_UNAVAILABLE, "cuda: a target without a GPU cannot run kernels");
    if (blocks > INT32_MAX) return tp_fail(TP_INVALID, "cuda: %" PRId64 " blocks are too many for one launch", blocks);
    tp_cuda_shape shape = {
        {(unsigned)blocks}, {(unsigned)module->threads}, {0}, module->shared_bytes, module->overlaps};
    return blocks > 0 ? tp_cuda_launch(module->function, &shape, (void *[]){(void *)arguments}) : TP_OK;
}

static tp_status copy_module(const void *module, tp_function *function) {
    function->module = *(const tp_module *)module;
    function->module.source = strdup(function->module.source);
    return function->module.source ? TP_OK : tp_fail(TP_OUT_OF_MEMORY, "out of host memory");
}

const tp_module *tp_cuda_builtin(tp_device device, const char *source, const char *name, int threads) {
    tp_module module = {(char *)source, .exact = true, .threads = threads};
    snprintf(module.name, sizeof module.name, "%s", name);
    tp_hash key = tp_hash_of((uint64_t)tp_cuda_target_of(device)->arch);
    tp_hash_text(&key, source);
    tp_hash_text(&key, name);
    tp_function *function = tp_function_cached(device, key, sizeof *function, copy_module, &module);
    return function && !tp_functions_load(1, &function) ? &function->module : NULL;
}

tp_status tp_cuda_launch_empty(tp_device device, int64_t count) {
    TP_TRY(tp_cuda_ready(device));
    const tp_module *empty = tp_cuda_builtin(device, "extern \"C\" __global__ void empty(long long) {}", "empty", 32);
    if (!empty) return tp_failure();
    for (int64_t i = 0; i < count; i++) TP_TRY(tp_cuda_launch_module(device, empty, 1, &i, 1));
    return TP_OK;
}
