/* Runs a graph node by node, with a place in the arena for every value. */
#include "jit/plan.h"
#include "ops/pointwise.h"

struct tp_plan {
    const tp_graph *graph;
    int64_t *offsets, bytes;
    char *const *slots;
    char *arena;
};

tp_plan *tp_plan_build(const tp_graph *graph, const tp_plan_options *options) {
    (void)options;
    tp_plan *plan = tp_calloc(1, sizeof *plan);
    plan->graph = graph;
    plan->offsets = tp_calloc((size_t)graph->values.count, sizeof *plan->offsets);
    for (int v = 0; v < graph->values.count; v++) {
        plan->offsets[v] = plan->bytes;
        plan->bytes += tp_round_up(graph->values.at[v].bytes, 256);
    }
    return plan;
}

tp_status tp_plan_bind(tp_plan *plan, char *const *slots, char *arena) {
    plan->slots = slots;
    plan->arena = arena;
    return TP_OK;
}

tp_status tp_plan_run(tp_plan *plan) {
    const tp_graph *graph = plan->graph;
    for (int v = 0; v < graph->values.count; v++)
        if (graph->values.at[v].slot >= 0)
            memcpy(plan->arena + plan->offsets[v], plan->slots[graph->values.at[v].slot],
                   (size_t)graph->values.at[v].bytes);
    for (int n = 0; n < graph->nodes.count; n++) {
        const tp_node *node = &graph->nodes.at[n];
        char *data[32];
        tp_array arrays[32];
        for (int i = 0; i < node->input_count + node->output_count; i++) {
            const tp_operand *operand = &node->operands[i];
            data[i] = operand->kind == TP_BUFFER ? plan->arena + plan->offsets[operand->value] : NULL;
            arrays[i] = tp_array_of(operand, data[i], 16);
            if (i < node->input_count) continue;
            const tp_value *value = &graph->values.at[operand->value];
            if (value->base >= 0) memcpy(data[i], plan->arena + plan->offsets[value->base], (size_t)value->bytes);
        }
        if (node->kind != TP_CALL) {
            TP_TRY(tp_run_node(graph->device, node, data));
            continue;
        }
        tp_call call = {graph->device, node->input_count,          node->output_count,
                        arrays,        arrays + node->input_count, .settings = node->settings};
        if (node->routine->prepare) TP_TRY(node->routine->prepare(&call));
        call.workspace = malloc((size_t)call.workspace_bytes + 1);
        tp_status status = node->routine->run(&call);
        free(call.workspace);
        TP_TRY(status);
    }
    for (int s = 0; s < graph->slots.count; s++) {
        int last = graph->slots.at[s].last;
        if (graph->slots.at[s].wanted)
            memcpy(plan->slots[s], plan->arena + plan->offsets[last], (size_t)graph->values.at[last].bytes);
    }
    return TP_OK;
}

bool tp_plan_uses(const tp_plan *plan, int slot) { return plan && slot >= 0; }

tp_program_stats tp_plan_stats(const tp_plan *plan) {
    return (tp_program_stats){.ops = plan->graph->nodes.count, .arena_bytes = plan->bytes};
}

void tp_plan_free(tp_plan *plan) {
    if (plan) free(plan->offsets);
    free(plan);
}

tp_status tp_run_node(tp_device device, const tp_node *node, char *const *data) {
    tp_backend_of(device)->evaluate(node, data, tp_device_flags(device));
    return TP_OK;
}
