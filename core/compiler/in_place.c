/* Assigns values to buffers. A write happens in place when everything that reads the old contents comes no later in
 * the graph; links then keep that order. Otherwise it goes to the arena, with a copy before or after. */
#include "compiler/passes.h"

typedef struct {
    tp_fusion *fusion;
    int *last_reader; /* per value: the last materialized node that needs it, as a base too; -1 if none */
    int *overwriter;  /* per value: the one that takes over its memory, or -1 */
} InPlace;

static const tp_value *value_at(const InPlace *pass, int value) { return &pass->fusion->graph->values.at[value]; }

static void find_last_readers(const InPlace *pass) {
    const tp_fusion *fusion = pass->fusion;
    for (int n = 0; n < fusion->graph->nodes.count; n++) {
        const tp_node *node = &fusion->graph->nodes.at[n];
        const tp_node_info *info = &fusion->nodes[n];
        for (int i = 0; i < info->read_count; i++) pass->last_reader[fusion->reads.at[info->first_read + i].value] = n;
        for (int i = 0; info->materialized && i < node->output_count; i++) {
            int base = value_at(pass, tp_node_output(node)[i].value)->base;
            if (base >= 0) pass->last_reader[base] = n;
        }
    }
}

/* Whether the producer of `value` may write it over `old`. */
static bool may_overwrite(const InPlace *pass, int value, int old) {
    const tp_fusion *fusion = pass->fusion;
    int writer = value_at(pass, value)->producer;
    if (writer < 0 || !fusion->nodes[writer].materialized || pass->overwriter[old] >= 0 ||
        pass->last_reader[old] > writer)
        return false;
    const tp_node *node = &fusion->graph->nodes.at[writer];
    for (int i = 0; i < node->output_count; i++) { /* another of its outputs starts as a copy of `old` */
        int other = tp_node_output(node)[i].value;
        if (other != value && value_at(pass, other)->base == old) return false;
    }
    const tp_node_info *info = &fusion->nodes[writer];
    for (int i = 0; i < info->read_count; i++) {
        const tp_read *read = &fusion->reads.at[info->first_read + i];
        int base = value_at(pass, value)->base;
        if (read->value == old && (!read->elementwise || (base >= 0 && base != old))) return false;
    }
    return true;
}

static void chain_partial_writes(const InPlace *pass) {
    tp_buffer *buffers = pass->fusion->plan->buffers.at;
    for (int v = 0; v < pass->fusion->graph->values.count; v++) {
        int base = value_at(pass, v)->base;
        if (base < 0 || value_at(pass, base)->slot >= 0 || pass->fusion->wanted[base] || !may_overwrite(pass, v, base))
            continue;
        pass->overwriter[base] = v;
        buffers[v].owner = buffers[base].owner;
    }
}

/* Gives the slot's memory to the chain of writes that ends in its last value, if it can have it. */
static void claim(const InPlace *pass, int s) {
    const tp_slot *slot = &pass->fusion->graph->slots.at[s];
    tp_buffer *buffers = pass->fusion->plan->buffers.at;
    int head = buffers[slot->last].owner;
    if (buffers[head].slot >= 0 || (slot->first >= 0 && !may_overwrite(pass, head, slot->first))) return;
    buffers[head].slot = s;
    if (slot->first >= 0) pass->overwriter[slot->first] = head;
}

/* A slot that ends with the entry contents of one that changes gets them through a copy taken at the start. */
static void copy_back(tp_fusion *fusion, int s) {
    const tp_graph *graph = fusion->graph;
    tp_plan *plan = fusion->plan;
    int from = graph->slots.at[s].last, source = graph->values.at[from].slot;
    if (plan->buffers.at[plan->buffers.at[from].owner].slot == s) return;
    if (source >= 0 && graph->slots.at[source].wanted) {
        int saved = tp_plan_value(plan, graph->values.at[from].bytes);
        fusion->failed |=
            saved < 0 || !TP_PUSH(fusion->first_copies, (tp_step){TP_STEP_COPY, .from = from, .to = saved});
        from = saved;
    }
    int to = tp_plan_value(plan, graph->values.at[graph->slots.at[s].last].bytes);
    fusion->failed |= to < 0 || !TP_PUSH(fusion->last_copies, (tp_step){TP_STEP_COPY, .from = from, .to = to});
    if (to >= 0) plan->buffers.at[to].slot = s;
}

static void link_read(const InPlace *pass, int reader, tp_read read) {
    tp_fusion *fusion = pass->fusion;
    tp_link_nodes(fusion, TP_DATA, value_at(pass, read.value)->producer, reader, read.repeat);
    if (pass->overwriter[read.value] < 0) return;
    int writer = value_at(pass, pass->overwriter[read.value])->producer;
    const tp_node *node = &fusion->graph->nodes.at[writer];
    bool elementwise = node->kind <= TP_GATHER && tp_writes_whole(fusion->graph, node);
    tp_link_nodes(fusion, TP_CLOBBER, reader, writer, elementwise ? read.repeat : 0);
}

static void link_nodes(const InPlace *pass) {
    tp_fusion *fusion = pass->fusion;
    for (int n = 0; n < fusion->graph->nodes.count; n++) {
        const tp_node *node = &fusion->graph->nodes.at[n];
        const tp_node_info *info = &fusion->nodes[n];
        for (int i = 0; i < info->read_count; i++) link_read(pass, n, fusion->reads.at[info->first_read + i]);
        for (int i = 0; info->materialized && i < node->output_count; i++) {
            int value = tp_node_output(node)[i].value, base = value_at(pass, value)->base;
            if (base < 0) continue;
            if (node->disjoint && pass->overwriter[base] == value)
                tp_link_nodes(fusion, TP_DISJOINT, value_at(pass, base)->producer, n, 1);
            else
                link_read(pass, n, (tp_read){.value = base});
        }
    }
}

tp_status tp_assign_buffers(tp_fusion *fusion) {
    const tp_graph *graph = fusion->graph;
    size_t count = (size_t)graph->values.count;
    int *memory = tp_calloc(2 * count, sizeof *memory);
    if (!memory || !TP_RESERVE(fusion->plan->buffers, graph->values.count)) return free(memory), TP_OUT_OF_MEMORY;
    memset(memory, -1, 2 * count * sizeof *memory);
    InPlace pass = {fusion, memory, memory + count};
    for (int v = 0; v < graph->values.count; v++) {
        tp_plan_value(fusion->plan, graph->values.at[v].bytes);
        fusion->plan->buffers.at[v].slot = graph->values.at[v].slot;
    }
    find_last_readers(&pass);
    chain_partial_writes(&pass);
    for (int inputs = 1; inputs >= 0; inputs--) /* inputs first: a result is cheaper to copy */
        for (int s = 0; s < graph->slots.count; s++)
            if (graph->slots.at[s].wanted && (graph->slots.at[s].first >= 0) == inputs) claim(&pass, s);
    for (int s = 0; s < graph->slots.count; s++)
        if (graph->slots.at[s].wanted) copy_back(fusion, s);
    link_nodes(&pass);
    free(memory);
    return fusion->failed ? TP_OUT_OF_MEMORY : TP_OK;
}
