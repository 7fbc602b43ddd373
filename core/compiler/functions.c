/* The kernel cache in memory: one loaded function per device and key, for generated and hand-written kernels alike. A
 * function compiled for one program's sizes is unloaded with its last user; the others are few, and stay. */
#include "compiler/plan.h"

static tp_table functions;

/* A new function has no references yet. */
static tp_function *find_or_add(tp_device device, tp_hash key, size_t bytes, tp_generator *generate,
                                const void *context) {
    tp_hash_word(&key, (uint64_t)device);
    tp_function *function = (tp_function *)tp_table_get(&functions, key); /* NOLINT(performance-no-int-to-ptr) */
    if (function) return function;
    function = tp_calloc(1, bytes);
    if (!function) return NULL;
    *function = (tp_function){.device = device, .key = key};
    if (!generate(context, function) && !tp_table_put(&functions, key, (uintptr_t)function)) return function;
    free(function->module.source);
    free(function);
    return NULL;
}

tp_function *tp_function_cached(tp_device device, tp_hash key, size_t bytes, tp_generator *generate,
                                const void *context) {
    tp_function *function = find_or_add(device, key, bytes, generate, context);
    if (function) function->permanent = true;
    return function;
}

static tp_status generate_kernel(const void *context, tp_function *function) {
    const tp_kernel *kernel = context;
    function->permanent = !kernel->specialized && function->device != TP_CUDA_OFFLINE; /* whose target changes */
    function->module.exact = kernel->exact || kernel->exact_ops;
    return tp_backend_of(function->device)->generate(kernel, &function->module);
}

tp_function *tp_function_for(tp_device device, const tp_kernel *kernel) {
    tp_function *function = find_or_add(device, tp_kernel_signature(kernel), sizeof *function, generate_kernel, kernel);
    if (function) function->references++;
    return function;
}

tp_status tp_functions_load(int count, tp_function *const *list) {
    TP_ARRAY(tp_module *) modules = {0};
    tp_device device = TP_CPU;
    tp_status status = TP_OK;
    for (int i = 0; i < count && !status; i++) {
        if (!list[i] || list[i]->loaded || list[i]->loading) continue;
        list[i]->loading = true;
        device = list[i]->device;
        if (!TP_PUSH(modules, &list[i]->module)) status = TP_OUT_OF_MEMORY;
    }
    if (!status && modules.count) status = tp_backend_of(device)->compile(device, modules.count, modules.at);
    for (int i = 0; i < count; i++) {
        if (!list[i] || !list[i]->loading) continue;
        list[i]->loading = false;
        list[i]->loaded = !status;
    }
    free(modules.at);
    return status;
}

void tp_function_release(tp_function *function) {
    if (!function || --function->references || function->permanent) return;
    tp_table_remove(&functions, function->key);
    if (function->loaded) tp_backend_of(function->device)->unload(function->device, &function->module);
    free(function->module.source);
    free(function);
}
