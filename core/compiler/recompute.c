/* Lowers a program's peak of memory. A pointwise value that is held across the peak only for later calls, such as the
 * input that a weight's gradient needs, is dropped and made again from values that are kept anyway. The copy has an
 * epoch of its own, so nothing fuses it back. */
#include "compiler/passes.h"

/* A launch takes about as long as moving this much. */
enum { LAUNCH_BYTES = 8 << 20, MOST_COST = 100 };

typedef struct {
    int last;    /* the last materialized node that reads it, or -1 */
    int next;    /* the first that does after the peak, or 0 */
    bool stays;  /* it cannot be dropped */
    bool chosen; /* it is dropped */
    int copy;    /* the value that stands for it from `next` on, or in the copy being made; 0 if none */
} Life;

typedef struct {
    int value;
    int64_t saved, moved; /* bytes */
} Offer;

typedef struct {
    tp_graph *graph;
    const tp_fusion *fusion;
    Life *lives;
    int node_count, peak; /* the nodes before any copy; the call during which most is held */
    TP_ARRAY(Offer) offers;
    TP_ARRAY(int) order; /* of the nodes, with the copies */
} Recompute;

static const tp_read *reads_of(const tp_fusion *fusion, int n) {
    return fusion->reads.at + fusion->nodes[n].first_read;
}

/* ---- Choosing ---- */

static void find_lasts(const Recompute *pass) {
    for (int n = 0; n < pass->node_count; n++) {
        const tp_node *node = &pass->graph->nodes.at[n];
        for (int i = 0; i < pass->fusion->nodes[n].read_count; i++)
            pass->lives[reads_of(pass->fusion, n)[i].value].last = n;
        for (int i = 0; pass->fusion->nodes[n].materialized && i < node->output_count; i++) {
            int base = pass->graph->values.at[tp_node_output(node)[i].value].base;
            if (base >= 0) pass->lives[base] = (Life){n, .stays = true};
        }
    }
}

/* Sets the peak, and returns the bytes that the calls read and write. `change` has a zero for each node and one more.
 */
static int64_t find_peak(Recompute *pass, int64_t *change) {
    const tp_graph *graph = pass->graph;
    for (int v = 0; v < graph->values.count; v++) {
        const tp_value *value = &graph->values.at[v];
        if (value->producer < 0 || pass->fusion->wanted[v] || pass->lives[v].last < value->producer) continue;
        change[value->producer] += value->bytes;
        change[pass->lives[v].last + 1] -= value->bytes;
    }
    int64_t held = 0, most = 0, moved = 0;
    for (int n = 0; n < pass->node_count; n++) {
        const tp_node *node = &graph->nodes.at[n];
        held += change[n];
        if (node->kind != TP_CALL || !pass->fusion->nodes[n].live) continue;
        for (int i = 0; i < node->input_count + node->output_count; i++)
            moved += tp_map_distinct(&node->operands[i].map) * tp_dtype_size(node->operands[i].dtype);
        if (held > most) pass->peak = n;
        most = tp_max(most, held);
    }
    return moved;
}

static void find_nexts(const Recompute *pass) {
    for (int n = pass->node_count - 1; n >= pass->peak; n--) {
        for (int i = 0; i < pass->fusion->nodes[n].read_count; i++) {
            Life *life = &pass->lives[reads_of(pass->fusion, n)[i].value];
            life->next = n;
            life->stays |= n == pass->peak || pass->graph->nodes.at[n].kind != TP_CALL;
        }
    }
}

/* Whether computing it again would raise a flag again, perhaps after that was read and reset. */
static bool raises(const tp_fusion *fusion, int n) {
    const tp_node *node = &fusion->graph->nodes.at[n];
    bool found = node->kind == TP_MAP && tp_op_table[node->op].traits & TP_TRAIT_RAISES;
    for (int i = 0; i < node->input_count && !found; i++) {
        int inlined = tp_inlined(fusion, &node->operands[i]);
        found = inlined >= 0 && raises(fusion, inlined);
    }
    return found;
}

static Offer offer_of(const Recompute *pass, int v) {
    const tp_graph *graph = pass->graph;
    const tp_fusion *fusion = pass->fusion;
    const Life *life = &pass->lives[v];
    int n = graph->values.at[v].producer;
    if (n < 0 || n >= pass->peak || !life->next || life->stays || fusion->wanted[v]) return (Offer){0};
    const tp_node *node = &graph->nodes.at[n];
    if (node->kind != TP_MAP || !tp_writes_whole(graph, node) || fusion->nodes[n].cost > MOST_COST || raises(fusion, n))
        return (Offer){0};
    Offer offer = {v, graph->values.at[v].bytes, graph->values.at[v].bytes + LAUNCH_BYTES};
    for (int i = 0; i < fusion->nodes[n].read_count; i++) {
        int source = reads_of(fusion, n)[i].value;
        const tp_value *from = &graph->values.at[source];
        bool untouched = from->slot >= 0 && graph->slots.at[from->slot].last == source;
        if (!untouched && pass->lives[source].last < life->next) offer.saved -= from->bytes;
        offer.moved += from->bytes;
    }
    return offer;
}

/* The most saved for each byte moved, then the earliest, which is dropped for longest. */
static int best_first(const void *left, const void *right) {
    const Offer *a = left, *b = right;
    double better = (double)b->saved / (double)b->moved - (double)a->saved / (double)a->moved;
    return better != 0 ? (better > 0) - (better < 0) : a->value - b->value;
}

/* Picks the offers to take, and removes the rest. What a chosen value is made from cannot be dropped too. */
static tp_status choose(Recompute *pass, double budget) {
    for (int v = 0; v < pass->graph->values.count; v++) {
        Offer offer = offer_of(pass, v);
        if (offer.saved > 0 && !TP_PUSH(pass->offers, offer)) return TP_OUT_OF_MEMORY;
    }
    if (pass->offers.count) qsort(pass->offers.at, (size_t)pass->offers.count, sizeof(Offer), best_first);
    int chosen = 0;
    for (int o = 0; o < pass->offers.count; o++) {
        Offer offer = pass->offers.at[o];
        int n = pass->graph->values.at[offer.value].producer, count = pass->fusion->nodes[n].read_count;
        bool possible = (double)offer.moved <= budget && !pass->lives[offer.value].stays;
        for (int i = 0; i < count; i++) possible &= !pass->lives[reads_of(pass->fusion, n)[i].value].chosen;
        if (!possible) continue;
        for (int i = 0; i < count; i++) pass->lives[reads_of(pass->fusion, n)[i].value].stays = true;
        pass->lives[offer.value].chosen = true;
        pass->offers.at[chosen++] = offer;
        budget -= (double)offer.moved;
    }
    pass->offers.count = chosen;
    return TP_OK;
}

/* ---- Rewriting ---- */

/* Appends a copy of the node, after those of the nodes inlined into it, and sets its value's `copy`. */
static tp_status copy_node(Recompute *pass, int n, int epoch) {
    tp_graph *graph = pass->graph;
    tp_node node = graph->nodes.at[n];
    Life *life = &pass->lives[tp_node_output(&node)->value];
    if (life->copy && graph->nodes.at[graph->values.at[life->copy].producer].epoch == epoch) return TP_OK;
    for (int i = 0; i < node.input_count; i++) {
        int inlined = tp_inlined(pass->fusion, &node.operands[i]);
        if (inlined >= 0) TP_TRY(copy_node(pass, inlined, epoch));
    }
    if (!TP_RESERVE(graph->nodes, 1) || !TP_RESERVE(graph->values, 1) || !TP_PUSH(pass->order, graph->nodes.count))
        return TP_OUT_OF_MEMORY;
    tp_operand *operands = tp_calloc((size_t)node.input_count + 1, sizeof *operands);
    if (!operands) return TP_OUT_OF_MEMORY;
    life->copy = graph->values.count++;
    graph->values.at[life->copy] =
        (tp_value){graph->values.at[tp_node_output(&node)->value].bytes, graph->nodes.count, -1, -1, false};
    for (int i = 0; i <= node.input_count; i++) {
        operands[i] = node.operands[i];
        if (i == node.input_count || tp_inlined(pass->fusion, &operands[i]) >= 0)
            operands[i].value = pass->lives[operands[i].value].copy;
    }
    node.operands = operands;
    node.epoch = epoch;
    graph->nodes.at[graph->nodes.count++] = node;
    return TP_OK;
}

/* Gives a call after the peak copies of the chosen values that it reads. */
static tp_status serve_call(Recompute *pass, int n) {
    for (int i = 0; i < pass->graph->nodes.at[n].input_count; i++) {
        tp_operand *operand = &pass->graph->nodes.at[n].operands[i];
        if (operand->kind != TP_BUFFER || !pass->lives[operand->value].chosen) continue;
        TP_TRY(copy_node(pass, pass->graph->values.at[operand->value].producer, -1 - operand->value));
        operand->value = pass->lives[operand->value].copy;
    }
    return TP_OK;
}

static tp_status rewrite(Recompute *pass) {
    tp_graph *graph = pass->graph;
    for (int n = 0; n < pass->node_count; n++) {
        if (n > pass->peak && graph->nodes.at[n].kind == TP_CALL) TP_TRY(serve_call(pass, n));
        if (!TP_PUSH(pass->order, n)) return TP_OUT_OF_MEMORY;
    }
    tp_node *nodes = tp_calloc((size_t)graph->nodes.count, sizeof *nodes);
    if (!nodes) return TP_OUT_OF_MEMORY;
    for (int n = 0; n < graph->nodes.count; n++) {
        nodes[n] = graph->nodes.at[pass->order.at[n]];
        for (int i = 0; i < nodes[n].output_count; i++)
            graph->values.at[tp_node_output(&nodes[n])[i].value].producer = n;
    }
    free(graph->nodes.at);
    graph->nodes.at = nodes;
    graph->nodes.room = graph->nodes.count;
    return TP_OK;
}

static tp_status run(Recompute *pass, int64_t *change, double share) {
    for (int v = 0; v < pass->graph->values.count; v++) pass->lives[v].last = -1;
    find_lasts(pass);
    int64_t moved = find_peak(pass, change);
    if (!pass->peak) return TP_OK;
    find_nexts(pass);
    TP_TRY(choose(pass, share * (double)moved));
    return pass->offers.count ? rewrite(pass) : TP_OK;
}

tp_status tp_graph_recompute(tp_graph *graph, double share) {
    size_t nodes = (size_t)graph->nodes.count, values = (size_t)graph->values.count;
    tp_fusion fusion = {&(tp_plan){.graph = graph}, graph, .nodes = tp_calloc(nodes, sizeof *fusion.nodes),
                        .wanted = tp_calloc(values, sizeof *fusion.wanted)};
    Recompute pass = {graph, &fusion, tp_calloc(values, sizeof *pass.lives), .node_count = graph->nodes.count};
    int64_t *change = tp_calloc(nodes + 1, sizeof *change);
    tp_status status =
        fusion.nodes && fusion.wanted && pass.lives && change ? tp_materialize_nodes(&fusion) : TP_OUT_OF_MEMORY;
    if (!status) status = run(&pass, change, share);
    free(fusion.nodes);
    free(fusion.wanted);
    free(fusion.reads.at);
    free(fusion.links.at);
    free(pass.lives);
    free(pass.offers.at);
    free(pass.order.at);
    free(change);
    return status;
}
