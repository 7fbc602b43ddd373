/* Compiles for a GPU that is not there. tp_imitate_gpu traces CPU tensors as a GPU's would be traced, for tp.explain.
 * tp_rehearse cross-compiles whatever runs on the CPU, so that specs check the CUDA kernels without a GPU. */
#include "compiler/passes.h"

static bool tracing_for_gpu, cross_compiling, in_batches;
static tp_table cross_compiled; /* signatures of lone nodes */

void tp_imitate_gpu(bool on) { tracing_for_gpu = on; }

tp_device tp_imitated(tp_device device) {
    return tracing_for_gpu && device == TP_CPU && tp_tracing() ? TP_CUDA_OFFLINE : device;
}

void tp_rehearse(bool on) { cross_compiling = on; }

static tp_status check_unless_batching(void) {
    return in_batches ? TP_OK : tp_backend_of(TP_CUDA_OFFLINE)->finish_rehearsal();
}

tp_status tp_rehearse_in_batches(bool on) {
    cross_compiling = in_batches = on;
    return check_unless_batching();
}

bool tp_cross_compiling(void) { return cross_compiling; }

tp_status tp_cross_compile_graph(const tp_graph *graph, const tp_plan_options *options) {
    if (!cross_compiling || graph->device != TP_CPU) return TP_OK;
    /* A region is unfused only so that the CPU need not compile it. */
    tp_plan_options offline = {options->exact,      options->unfused && options->specialize,
                               options->specialize, TP_CUDA_OFFLINE,
                               options->rebinds,    .rehearsal = true};
    tp_plan *plan = tp_plan_build(graph, &offline);
    tp_plan_free(plan);
    return plan ? check_unless_batching() : tp_failure();
}

tp_status tp_cross_compile_kernel(const tp_kernel *kernel) {
    tp_function *function = tp_function_for(TP_CUDA_OFFLINE, kernel);
    if (!function) return tp_failure();
    tp_status status = tp_backend_of(TP_CUDA_OFFLINE)->rehearse(TP_CUDA_OFFLINE, &function->module);
    tp_function_release(function);
    return status ? status : check_unless_batching();
}

tp_status tp_cross_compile_node(const tp_node *node, char *const *data) {
    if (!cross_compiling) return TP_OK;
    tp_kernel *kernel = tp_lower_node(node, data);
    if (!kernel) return tp_failure();
    tp_backend_of(TP_CUDA_OFFLINE)->schedule(TP_CUDA_OFFLINE, kernel);
    tp_hash signature = tp_kernel_signature(kernel);
    if (tp_table_get(&cross_compiled, signature)) return TP_OK;
    TP_TRY(tp_cross_compile_kernel(kernel));
    return tp_table_put(&cross_compiled, signature, 1);
}
