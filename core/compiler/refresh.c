/* Keeps precomputed values (precompute.c) from going stale. The arena has a stamp that says what waits there: which
 * ops, on which versions of which storages, and where. If a run finds another stamp than its own, as after any write
 * from outside, a small plan first makes the values. */
#include "compiler/precompute.h"
#include "compiler/subgraph.h"

struct tp_precomputed {
    tp_subgraph *subgraph;
    tp_plan *plan;
    tp_hash ops;
    int source_count;    /* of the slots, those that it reads. The values follow. */
    TP_ARRAY(int) slots; /* the program's, for each of the subgraph's */
    char **addresses;    /* per slot of the subgraph */
};

tp_status tp_precomputed_cut(tp_program *program, int node_count, const int *nodes, int source_count,
                             const int *sources) {
    const tp_graph *graph = &program->graph;
    tp_precomputed *precomputed = program->precomputed = tp_calloc(1, sizeof *precomputed);
    if (!precomputed || !TP_RESERVE(precomputed->slots, graph->slots.count)) return TP_OUT_OF_MEMORY;
    int *slots = precomputed->slots.at, count = precomputed->source_count = source_count;
    memcpy(slots, sources, (size_t)count * sizeof *slots);
    for (int s = 0; s < graph->slots.count; s++)
        if (graph->slots.at[s].in_arena && graph->slots.at[s].first >= 0) slots[count++] = s;
    precomputed->slots.count = count;
    tp_slot_values *values = tp_calloc((size_t)count, sizeof *values);
    if (!values) return TP_OUT_OF_MEMORY;
    for (int p = 0; p < count; p++) {
        int last = graph->slots.at[slots[p]].last;
        values[p] = p < source_count ? (tp_slot_values){last, -1} : (tp_slot_values){-1, last};
    }
    precomputed->subgraph = tp_subgraph_new(graph, node_count, nodes, count, values);
    free(values);
    precomputed->addresses = tp_calloc((size_t)count, sizeof *precomputed->addresses);
    if (!precomputed->addresses || !precomputed->subgraph) return TP_OUT_OF_MEMORY;
    for (int p = 0; p < count; p++)
        precomputed->subgraph->graph.slots.at[p].alignment = graph->slots.at[slots[p]].alignment;
    return TP_OK;
}

tp_status tp_precomputed_load(tp_program *program) {
    tp_precomputed *precomputed = program->precomputed;
    if (!precomputed) return TP_OK;
    const tp_graph *cut = &precomputed->subgraph->graph;
    tp_plan *plan = program->plan;
    precomputed->plan = tp_plan_build(cut, &plan->options);
    if (!precomputed->plan) return tp_failure();
    plan->stats.arena_bytes =
        tp_max(plan->stats.arena_bytes, plan->carried_bytes + precomputed->plan->stats.arena_bytes);
    for (int b = 0; b < plan->buffers.count; b++) {
        const tp_buffer *buffer = &plan->buffers.at[b];
        if (buffer->slot >= 0 && program->graph.slots.at[buffer->slot].in_arena)
            program->bindings[buffer->slot].start = buffer->offset;
    }
    tp_hasher hasher = {0};
    for (const tp_node *node = cut->nodes.at; node < cut->nodes.at + cut->nodes.count; node++) {
        tp_node_hash(node, node->input_count + 1, &hasher);
        for (const tp_operand *input = node->operands; input < tp_node_output(node); input++)
            if (input->kind == TP_CONSTANT) tp_hasher_add(&hasher, (uint64_t)input->number.whole);
    }
    for (int p = precomputed->source_count; p < precomputed->slots.count; p++) {
        tp_hasher_add(&hasher, (uint64_t)cut->slots.at[p].last);
        tp_hasher_add(&hasher, (uint64_t)program->bindings[precomputed->slots.at[p]].start);
    }
    precomputed->ops = tp_hasher_digest(&hasher);
    return TP_OK;
}

tp_hash tp_precomputed_stamp(const tp_program *program) {
    const tp_precomputed *precomputed = program->precomputed;
    if (!precomputed) return (tp_hash){0};
    tp_hash stamp = precomputed->ops;
    for (int p = 0; p < precomputed->source_count; p++) {
        const tp_storage *source = program->bindings[precomputed->slots.at[p]].storage;
        if (source->exposed) return (tp_hash){0};
        tp_hash_word(&stamp, (uint64_t)source->id);
        tp_hash_word(&stamp, (uint64_t)source->writes);
    }
    return stamp;
}

tp_status tp_precomputed_refresh(const tp_program *program, tp_hash found, char *arena) {
    const tp_precomputed *precomputed = program->precomputed;
    bool stamped = !tp_hash_equal(found, (tp_hash){0});
    if (!precomputed || (stamped && tp_hash_equal(found, tp_precomputed_stamp(program)))) return TP_OK;
    for (int p = 0; p < precomputed->slots.count; p++)
        precomputed->addresses[p] = program->addresses[precomputed->slots.at[p]];
    TP_TRY(tp_plan_bind(precomputed->plan, precomputed->addresses, arena + program->plan->carried_bytes));
    return tp_plan_run(precomputed->plan);
}

void tp_precomputed_free(tp_precomputed *precomputed) {
    if (!precomputed) return;
    tp_plan_free(precomputed->plan);
    tp_subgraph_release(precomputed->subgraph);
    free(precomputed->slots.at);
    free((void *)precomputed->addresses);
    free(precomputed);
}
