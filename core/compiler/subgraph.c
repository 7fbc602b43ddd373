/* Cuts a subgraph out of a graph, and plans and runs it as a routine. */
#include "compiler/subgraph.h"

#include "compiler/cache.h"
#include "compiler/passes.h"

/* ---- Cutting ---- */

typedef struct {
    const tp_graph *from;
    tp_graph *to;
    tp_table values; /* from a value of `from` to that of `to`, + 1 */
    bool failed;
} Cutting;

static int define(Cutting *cutting, int value, tp_value as) {
    as.bytes = cutting->from->values.at[value].bytes;
    cutting->failed |= !TP_PUSH(cutting->to->values, as) || tp_table_put(&cutting->values, tp_hash_of((uint64_t)value),
                                                                         (uintptr_t)cutting->to->values.count);
    return cutting->to->values.count - 1;
}

static int known(const Cutting *cutting, int value) {
    return (int)tp_table_get(&cutting->values, tp_hash_of((uint64_t)value)) - 1;
}

/* A value that is neither an input nor made so far is blank. */
static int renamed(Cutting *cutting, int value) {
    if (value < 0) return -1;
    return known(cutting, value) >= 0 ? known(cutting, value)
                                      : define(cutting, value, (tp_value){0, -1, -1, -1, false});
}

static void copy_node(Cutting *cutting, tp_node node) {
    int count = node.input_count + node.output_count;
    tp_operand *operands = TP_RESERVE(cutting->to->nodes, 1) ? tp_calloc((size_t)count, sizeof *operands) : NULL;
    cutting->failed |= !operands;
    if (!operands) return;
    for (int i = 0; i < count; i++) {
        operands[i] = node.operands[i];
        if (operands[i].kind != TP_BUFFER) continue;
        int value = operands[i].value;
        if (i >= node.input_count && known(cutting, value) < 0)
            define(cutting, value,
                   (tp_value){0, cutting->to->nodes.count, renamed(cutting, cutting->from->values.at[value].base), -1,
                              false});
        operands[i].value = renamed(cutting, value);
    }
    node.operands = operands;
    cutting->to->nodes.at[cutting->to->nodes.count++] = node;
    tp_node_hold(&node, 1);
}

tp_subgraph *tp_subgraph_new(const tp_graph *from, int node_count, const int *nodes, int slot_count,
                             const tp_slot_values *slots) {
    tp_subgraph *subgraph = tp_calloc(1, sizeof *subgraph);
    if (!subgraph) return NULL;
    subgraph->references = 1;
    tp_graph *graph = &subgraph->graph;
    tp_graph_init(graph);
    graph->device = from->device;
    Cutting cutting = {from, graph, .failed = false};
    for (int s = 0; s < slot_count; s++)
        if (slots[s].input >= 0) define(&cutting, slots[s].input, (tp_value){0, -1, -1, s, false});
    for (int n = 0; n < node_count; n++) copy_node(&cutting, from->nodes.at[nodes[n]]);
    for (int s = 0; s < slot_count; s++) {
        int first = renamed(&cutting, slots[s].input), last = renamed(&cutting, slots[s].output);
        cutting.failed |= !TP_PUSH(graph->slots, (tp_slot){NULL, first, last < 0 ? first : last, .wanted = last >= 0});
    }
    free(cutting.values.slots);
    if (!cutting.failed) return subgraph;
    tp_subgraph_release(subgraph);
    return NULL;
}

void tp_subgraph_release(tp_subgraph *subgraph) {
    if (!subgraph || --subgraph->references) return;
    tp_graph_clear(&subgraph->graph);
    free(subgraph);
}

/* ---- Preparing ---- */

/* Either a plan for one step, or a kernel for all. */
typedef struct {
    tp_graph graph;   /* the subgraph's, with slots of its own that have this call's alignments */
    char **addresses; /* per slot; for a kernel, per value */
    tp_plan *plan;
    tp_kernel kernel;
    tp_function *function;
} Prepared;

static tp_subgraph *subgraph_of(const void *settings) { return *(tp_subgraph *const *)settings; }
static int64_t steps_of(const tp_call *call) { return call->outputs->shape[0]; }

static void finish(tp_call *call) {
    Prepared *prepared = call->plan;
    if (!prepared) return;
    tp_plan_free(prepared->plan);
    tp_function_release(prepared->function);
    free(prepared->kernel.instructions.at);
    free(prepared->kernel.accesses.at);
    free(prepared->graph.slots.at);
    free(prepared->addresses);
    free(prepared);
    call->plan = NULL;
}

/* Sets no function if the kernel has more arguments than a launch takes. */
static tp_status load_kernel(Prepared *prepared, const tp_call *call, tp_device device) {
    const tp_backend *backend = tp_backend_of(device);
    tp_kernel *kernel = tp_lower_scan(&prepared->graph, call, subgraph_of(call->settings)->reversed);
    if (!kernel) return tp_failure();
    backend->schedule(device, kernel);
    if (kernel->argument_count > TP_MAX_ARGUMENTS) return TP_OK;
    kernel->specialized = call->specialize && backend->specializes;
    if (device != call->device) return tp_cross_compile_kernel(kernel);
    tp_function *function = tp_function_for(device, kernel);
    tp_status status = function ? tp_functions_load(1, &function) : tp_failure();
    prepared->function = function;
    prepared->kernel = *kernel;
    *kernel = (tp_kernel){0}; /* its arrays are ours now */
    return status;
}

/* Whether eager code is better off in the evaluator than waiting for a compiler. */
static bool is_small(const tp_graph *graph, const tp_call *call) {
    bool small = !call->specialize && tp_backend_of(call->device)->evaluate;
    for (int n = 0; n < graph->nodes.count; n++)
        small &= graph->nodes.at[n].count <= TP_EVALUATE_UP_TO / steps_of(call);
    return small;
}

static tp_status build(Prepared *prepared, tp_call *call) {
    const tp_subgraph *subgraph = subgraph_of(call->settings);
    tp_graph *graph = &prepared->graph;
    graph->slots.at = tp_calloc((size_t)graph->slots.count, sizeof *graph->slots.at);
    prepared->addresses = tp_calloc((size_t)tp_max(graph->slots.count, graph->values.count), sizeof(char *));
    if (!graph->slots.at || !prepared->addresses) return TP_OUT_OF_MEMORY;
    for (int s = 0; s < graph->slots.count; s++) {
        const tp_array *x = &call->inputs[s];
        graph->slots.at[s] = subgraph->graph.slots.at[s];
        graph->slots.at[s].alignment =
            1 << __builtin_ctzll((uint64_t)(x->strides[0] * tp_dtype_size(x->dtype) | x->alignment));
    }
    bool unfused = call->unfused || is_small(graph, call);
    if (subgraph->pointwise && tp_cross_compiling() && call->device == TP_CPU)
        TP_TRY(load_kernel(prepared, call, TP_CUDA_OFFLINE));
    if (subgraph->pointwise && !unfused) TP_TRY(load_kernel(prepared, call, call->device));
    if (prepared->function) return TP_OK;
    prepared->plan =
        tp_plan_build(graph, &(tp_plan_options){!call->inexact, unfused, call->specialize, .rebinds = true});
    if (!prepared->plan) return tp_failure();
    call->workspace_bytes = prepared->plan->stats.arena_bytes;
    return prepared->plan->table_length ? tp_fail(TP_INVALID, "%s: a kernel has too many operands", call->routine->name)
                                        : TP_OK;
}

static tp_status prepare_scan(tp_call *call) {
    Prepared *prepared = call->plan = tp_calloc(1, sizeof *prepared);
    if (!prepared) return TP_OUT_OF_MEMORY;
    prepared->graph = subgraph_of(call->settings)->graph;
    prepared->graph.device = call->device;
    tp_status status = build(prepared, call);
    if (status) finish(call);
    return status;
}

static tp_status prepare_branch(tp_call *call) {
    const tp_backend *backend = tp_backend_of(call->device);
    if (backend->prepare_branch) TP_TRY(backend->prepare_branch(call->device));
    return prepare_scan(call);
}

/* ---- Running ---- */

static tp_status run_kernel(const tp_call *call) {
    const Prepared *prepared = call->plan;
    for (int s = 0; s < prepared->graph.slots.count; s++) {
        const tp_slot *slot = &prepared->graph.slots.at[s];
        if (slot->first >= 0) prepared->addresses[slot->first] = call->inputs[s].data;
        prepared->addresses[slot->last] = call->inputs[s].data;
    }
    int64_t arguments[TP_MAX_ARGUMENTS];
    tp_kernel_arguments(&prepared->kernel, prepared->addresses, tp_device_flags(call->device), arguments);
    return tp_backend_of(call->device)
        ->launch(call->device, &prepared->function->module, tp_kernel_blocks(&prepared->kernel), arguments,
                 prepared->kernel.argument_count);
}

/* To an observer the call is one piece of work. */
static tp_status run_scan(const tp_call *call) {
    const Prepared *prepared = call->plan;
    if (!prepared->plan) return run_kernel(call);
    void (*observer)(const tp_event *, bool) = tp_observer;
    tp_observer = NULL;
    tp_status status = TP_OK;
    for (int64_t step = 0; step < steps_of(call) && !status; step++) {
        int64_t t = subgraph_of(call->settings)->reversed ? steps_of(call) - 1 - step : step;
        for (int s = 0; s < prepared->graph.slots.count; s++) prepared->addresses[s] = tp_array_at(&call->inputs[s], t);
        status = tp_plan_bind(prepared->plan, prepared->addresses, call->workspace);
        if (!status) status = tp_plan_run(prepared->plan);
    }
    tp_observer = observer;
    return status;
}

static tp_status run_branch(const tp_call *call) {
    const tp_backend *backend = tp_backend_of(call->device);
    if (backend->branch) return backend->branch(call, run_scan);
    return *call->inputs->data ? run_scan(call) : TP_OK;
}

/* ---- The call ---- */

static void hold(const void *settings, int change) {
    if (change > 0)
        subgraph_of(settings)->references++;
    else
        tp_subgraph_release(subgraph_of(settings));
}

/* It counts as a reader of the flags that it raises, which keeps it in order with those that do read them. */
tp_node tp_subgraph_call(tp_subgraph *subgraph, bool branch) {
    static const tp_routine scan = {"scan", prepare_scan, run_scan, finish, .hold = hold},
                            kernel = {"scan_kernel", prepare_scan, run_scan, finish, .hold = hold},
                            when = {"when", prepare_branch, run_branch, finish, .hold = hold};
    tp_node call = {TP_CALL, .count = 1, .routine = branch ? &when : subgraph->pointwise ? &kernel : &scan};
    memcpy(call.settings, &subgraph, sizeof(tp_subgraph *));
    for (int n = 0; n < subgraph->graph.nodes.count; n++) {
        const tp_node *node = &subgraph->graph.nodes.at[n];
        call.flags_read |= node->flags_read | tp_node_flags_raised(node);
    }
    return call;
}
