/* Compiling for a GPU that is not there: tracing CPU tensors as a GPU would have them traced, to explain a function,
 * and compiling for a GPU whatever runs on the CPU, to check the kernels. */
#include "compiler/passes.h"

static bool imitating, rehearsing;
static tp_table rehearsed; /* forms of lone nodes */

void tp_imitate_gpu(bool on) { imitating = on; }

tp_device tp_imitated(tp_device device) {
    return imitating && device == TP_CPU && tp_tracing() ? TP_CUDA_OFFLINE : device;
}

void tp_rehearse(bool on) { rehearsing = on; }

bool tp_rehearsing(void) { return rehearsing; }

tp_status tp_rehearse_graph(const tp_graph *graph, const tp_plan_options *options) {
    if (!rehearsing || graph->device != TP_CPU) return TP_OK;
    /* A region is unfused only to spare the CPU a compile. */
    tp_plan_options offline = {options->exact, options->unfused && options->lasting, options->lasting, TP_CUDA_OFFLINE};
    tp_plan *plan = tp_plan_build(graph, &offline);
    tp_plan_free(plan);
    return plan ? TP_OK : tp_failure();
}

tp_status tp_rehearse_node(const tp_node *node, char *const *data) {
    if (!rehearsing) return TP_OK;
    tp_kernel *kernel = tp_lower_node(node, data);
    if (!kernel) return tp_failure();
    tp_backend_of(TP_CUDA_OFFLINE)->schedule(TP_CUDA_OFFLINE, kernel);
    tp_hash form = tp_kernel_form(kernel);
    if (tp_table_get(&rehearsed, form)) return TP_OK;
    tp_function *function = tp_function_for(TP_CUDA_OFFLINE, kernel);
    tp_status status = function ? tp_functions_load(1, &function) : tp_failure();
    tp_function_release(function);
    return status ? status : tp_table_put(&rehearsed, form, 1);
}
