/* The kernel cache in memory: one loaded function per device and signature. A function compiled for one program's sizes
 * is unloaded with its last user; the general ones are few, and stay. */
#include "compiler/plan.h"

static tp_table functions;

tp_function *tp_function_for(tp_device device, const tp_kernel *kernel) {
    tp_hash key = tp_kernel_signature(kernel);
    tp_hash_word(&key, (uint64_t)device);
    tp_function *function = (tp_function *)tp_table_get(&functions, key); /* NOLINT(performance-no-int-to-ptr) */
    if (function) return function->references++, function;
    function = tp_calloc(1, sizeof *function);
    if (!function) return NULL;
    bool stays = !kernel->specialized && device != TP_CUDA_OFFLINE; /* the offline device's target changes */
    *function = (tp_function){1 + stays, device, key, .module.exact = kernel->exact};
    if (!tp_backend_of(device)->generate(kernel, &function->module) &&
        !tp_table_put(&functions, key, (uintptr_t)function))
        return function;
    free(function->module.source);
    free(function);
    return NULL;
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
    if (!function || --function->references) return;
    tp_table_remove(&functions, function->key);
    if (function->loaded) tp_backend_of(function->device)->unload(function->device, &function->module);
    free(function->module.source);
    free(function);
}
