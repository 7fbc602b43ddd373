/* Turns versions back into memory. A write happens in place when everything that reads the old contents comes no later
 * in the graph; links then keep it so. Otherwise it goes to the arena, with a copy before or after. */
#include "compiler/passes.h"

typedef struct {
    tp_fusion *fusion;
    int *last_reader; /* per value: the last root that needs it, as a base too; -1 if none */
    int *heir;        /* per value: the one that takes over its memory, or -1 */
} Homes;

static const tp_value *value_at(const Homes *homes, int value) { return &homes->fusion->graph->values.at[value]; }

static void find_last_readers(const Homes *homes) {
    const tp_fusion *fusion = homes->fusion;
    for (int n = 0; n < fusion->graph->nodes.count; n++) {
        const tp_node *node = &fusion->graph->nodes.at[n];
        const tp_node_info *info = &fusion->nodes[n];
        for (int i = 0; i < info->read_count; i++) homes->last_reader[fusion->reads.at[info->first_read + i].value] = n;
        for (int i = 0; info->root && i < node->output_count; i++) {
            int base = value_at(homes, tp_node_output(node)[i].value)->base;
            if (base >= 0) homes->last_reader[base] = n;
        }
    }
}

/* Whether the producer of `value` may write it over `old`. */
static bool may_overwrite(const Homes *homes, int value, int old) {
    const tp_fusion *fusion = homes->fusion;
    int writer = value_at(homes, value)->producer;
    if (writer < 0 || !fusion->nodes[writer].root || homes->heir[old] >= 0 || homes->last_reader[old] > writer)
        return false;
    const tp_node *node = &fusion->graph->nodes.at[writer];
    for (int i = 0; i < node->output_count; i++) { /* another of its outputs starts as a copy of `old` */
        int other = tp_node_output(node)[i].value;
        if (other != value && value_at(homes, other)->base == old) return false;
    }
    const tp_node_info *info = &fusion->nodes[writer];
    for (int i = 0; i < info->read_count; i++) {
        const tp_read *read = &fusion->reads.at[info->first_read + i];
        int base = value_at(homes, value)->base;
        if (read->value == old && (!read->in_step || (base >= 0 && base != old))) return false;
    }
    return true;
}

static void chain_partial_writes(const Homes *homes) {
    tp_home *home = homes->fusion->plan->homes.at;
    for (int v = 0; v < homes->fusion->graph->values.count; v++) {
        int base = value_at(homes, v)->base;
        if (base < 0 || value_at(homes, base)->slot >= 0 || homes->fusion->wanted[base] ||
            !may_overwrite(homes, v, base))
            continue;
        homes->heir[base] = v;
        home[v].buffer = home[base].buffer;
    }
}

/* Gives the slot's memory to the chain of writes that ends in its last value, if it can have it. */
static void claim(const Homes *homes, int s) {
    const tp_slot *slot = &homes->fusion->graph->slots.at[s];
    tp_home *home = homes->fusion->plan->homes.at;
    int head = home[slot->last].buffer;
    if (home[head].slot >= 0 || (slot->first >= 0 && !may_overwrite(homes, head, slot->first))) return;
    home[head].slot = s;
    if (slot->first >= 0) homes->heir[slot->first] = head;
}

/* A slot that ends with the entry contents of one that changes gets them through a copy taken at the start. */
static void copy_back(tp_fusion *fusion, int s) {
    const tp_graph *graph = fusion->graph;
    tp_plan *plan = fusion->plan;
    int from = graph->slots.at[s].last, source = graph->values.at[from].slot;
    if (plan->homes.at[plan->homes.at[from].buffer].slot == s) return;
    if (source >= 0 && graph->slots.at[source].wanted) {
        int saved = tp_plan_value(plan, graph->values.at[from].bytes);
        fusion->failed |=
            saved < 0 || !TP_PUSH(fusion->first_copies, (tp_step){TP_STEP_COPY, .from = from, .to = saved});
        from = saved;
    }
    int to = tp_plan_value(plan, graph->values.at[graph->slots.at[s].last].bytes);
    fusion->failed |= to < 0 || !TP_PUSH(fusion->last_copies, (tp_step){TP_STEP_COPY, .from = from, .to = to});
    if (to >= 0) plan->homes.at[to].slot = s;
}

static void link_read(const Homes *homes, int reader, tp_read read) {
    tp_fusion *fusion = homes->fusion;
    tp_link_roots(fusion, TP_DATA, value_at(homes, read.value)->producer, reader, read.repeat);
    if (homes->heir[read.value] < 0) return;
    int writer = value_at(homes, homes->heir[read.value])->producer;
    const tp_node *node = &fusion->graph->nodes.at[writer];
    bool in_step = read.repeat == 1 && node->kind <= TP_GATHER && tp_writes_whole(fusion->graph, node);
    tp_link_roots(fusion, TP_CLOBBER, reader, writer, in_step);
}

static void link_roots(const Homes *homes) {
    tp_fusion *fusion = homes->fusion;
    for (int n = 0; n < fusion->graph->nodes.count; n++) {
        const tp_node *node = &fusion->graph->nodes.at[n];
        const tp_node_info *info = &fusion->nodes[n];
        for (int i = 0; i < info->read_count; i++) link_read(homes, n, fusion->reads.at[info->first_read + i]);
        for (int i = 0; info->root && i < node->output_count; i++) {
            int value = tp_node_output(node)[i].value, base = value_at(homes, value)->base;
            if (base < 0) continue;
            if (node->disjoint && homes->heir[base] == value)
                tp_link_roots(fusion, TP_DISJOINT, value_at(homes, base)->producer, n, 1);
            else
                link_read(homes, n, (tp_read){.value = base});
        }
    }
}

tp_status tp_find_homes(tp_fusion *fusion) {
    const tp_graph *graph = fusion->graph;
    size_t count = (size_t)graph->values.count;
    int *memory = tp_calloc(2 * count, sizeof *memory);
    if (!memory || !TP_RESERVE(fusion->plan->homes, graph->values.count)) return free(memory), TP_OUT_OF_MEMORY;
    memset(memory, -1, 2 * count * sizeof *memory);
    Homes homes = {fusion, memory, memory + count};
    for (int v = 0; v < graph->values.count; v++) {
        tp_plan_value(fusion->plan, graph->values.at[v].bytes);
        fusion->plan->homes.at[v].slot = graph->values.at[v].slot;
    }
    find_last_readers(&homes);
    chain_partial_writes(&homes);
    for (int inputs = 1; inputs >= 0; inputs--) /* state first: a result that equals it is the smaller loss to copy */
        for (int s = 0; s < graph->slots.count; s++)
            if (graph->slots.at[s].wanted && (graph->slots.at[s].first >= 0) == inputs) claim(&homes, s);
    for (int s = 0; s < graph->slots.count; s++)
        if (graph->slots.at[s].wanted) copy_back(fusion, s);
    link_roots(&homes);
    free(memory);
    return fusion->failed ? TP_OUT_OF_MEMORY : TP_OK;
}
