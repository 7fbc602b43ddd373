/* Lowers all steps of a pointwise scan to one kernel: the body is lowered as one group, and its maps gain the steps as
 * their rows. One thread walks all rows of its columns, so it can hand a value from each row to the next. */
#include "compiler/passes.h"
#include "compiler/subgraph.h"

static int slot_of(const tp_graph *graph, int value) {
    for (int s = 0; s < graph->slots.count; s++)
        if (graph->slots.at[s].first == value || graph->slots.at[s].last == value) return s;
    return -1;
}

static void add_steps(tp_kernel *kernel, const tp_graph *graph, const tp_call *call, bool reversed) {
    kernel->rows = call->outputs->shape[0];
    for (int i = 0; i < kernel->accesses.count; i++) {
        tp_access *access = &kernel->accesses.at[i];
        int slot = access->value < 0 ? -1 : slot_of(graph, access->value);
        int64_t stride = 0;
        if (slot >= 0) {
            stride =
                call->inputs[slot].strides[0] * tp_dtype_size(call->inputs[slot].dtype) / tp_dtype_size(access->dtype);
            access->alignment = graph->slots.at[slot].alignment;
        }
        tp_map steps = {1, reversed ? (kernel->rows - 1) * stride : 0, {kernel->rows}, {reversed ? -stride : stride}};
        tp_map_join(&steps, &access->map, &access->map);
    }
}

/* Pairs the load of each carried slot with its store. */
static void mark_carries(tp_kernel *kernel, const tp_graph *graph) {
    tp_instruction *all = kernel->instructions.at;
    for (int load = 0; load < kernel->instructions.count; load++) {
        if (all[load].kind != TP_DO_LOAD) continue;
        const tp_slot *slot = &graph->slots.at[slot_of(graph, kernel->accesses.at[all[load].access].value)];
        for (int store = 0; slot->wanted && store < kernel->instructions.count; store++)
            if (all[store].kind == TP_DO_STORE && kernel->accesses.at[all[store].access].value == slot->last)
                all[load].carry = all[store].carry = load + 1;
    }
}

/* All nodes are in one group. As in any kernel, a value that is not stored is rounded only if that shows. */
static tp_kernel *lower_body(tp_fusion *fusion, int *nodes) {
    const tp_graph *graph = fusion->graph;
    for (int v = 0; v < graph->values.count; v++)
        if (tp_plan_value(fusion->plan, graph->values.at[v].bytes) < 0) return NULL;
    for (int s = 0; s < graph->slots.count; s++) fusion->wanted[graph->slots.at[s].last] = graph->slots.at[s].wanted;
    for (int n = 0; n < graph->nodes.count; n++) {
        const tp_node *node = &graph->nodes.at[n];
        fusion->nodes[n].materialized = true;
        fusion->nodes[n].rounds = fusion->options.exact || node->exact || node->cast;
        TP_EACH_SOURCE(graph, node, source) {
            int producer = graph->values.at[source].producer;
            if (producer >= 0)
                fusion->nodes[producer].rounds |= node->cast || tp_op_table[node->op].traits & TP_TRAIT_STEPS;
        }
        nodes[n] = n;
    }
    return tp_lower_group(fusion, &(tp_subkernel){.node_count = graph->nodes.count, .nodes = nodes}, false);
}

tp_kernel *tp_lower_scan(const tp_graph *graph, const tp_call *call, bool reversed) {
    tp_plan plan = {.graph = graph};
    tp_fusion fusion = {&plan,
                        graph,
                        {.exact = !call->inexact, .specialize = call->specialize},
                        .nodes = tp_calloc((size_t)graph->nodes.count, sizeof *fusion.nodes),
                        .groups = &(tp_group){graph->nodes.at[0].count, .first_out = -1},
                        .wanted = tp_calloc((size_t)graph->values.count, sizeof *fusion.wanted)};
    int *nodes = tp_calloc((size_t)graph->nodes.count, sizeof *nodes);
    tp_kernel *kernel = fusion.nodes && fusion.wanted && nodes ? lower_body(&fusion, nodes) : NULL;
    free(fusion.nodes);
    free(fusion.wanted);
    free(plan.buffers.at);
    free(nodes);
    if (!kernel) return NULL;
    kernel->in_order = kernel->scans = true;
    add_steps(kernel, graph, call, reversed);
    mark_carries(kernel, graph);
    return kernel;
}
