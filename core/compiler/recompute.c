/* Lowers a program's peak of memory. A value that is held across the peak only for later calls, such as the input that
 * a weight's gradient needs, is dropped and made again from values that are kept anyway. That may take several nodes,
 * as a block format's rounding does. The copies have an epoch of their own, so nothing fuses them back; groups.c may
 * join them to a later kernel. */
#include "compiler/passes.h"

/* A launch takes about as long as moving this much. */
enum { LAUNCH_BYTES = 8 << 20, MOST_COST = 100, MOST_VISITS = 64 };
/* A value that is so many times smaller than the one to make, such as its scale, is kept for it. */
enum { NEGLIGIBLE = 256 };

typedef struct {
    int last;    /* the last materialized node that reads it, or -1 */
    int next;    /* the first that does after the peak, or 0 */
    bool early;  /* one does before the peak */
    bool stays;  /* it cannot be dropped */
    bool chosen; /* it is dropped */
    int copy;    /* the value that stands for it among the copies being made; 0 if none */
    int remade;  /* the value that stands for it from `next` on; 0 if none */
} Life;

/* The values that making one again involves: those that are made again with it, and the sources that all those read. */
typedef struct {
    int goal, count, visits;
    struct {
        int value;
        bool remade;
    } at[MOST_VISITS + 1];
} Slice;

typedef struct {
    int value;
    int64_t saved, moved; /* bytes */
    bool prepaid;         /* it needs none of the budget */
} Offer;

typedef struct {
    tp_graph *graph;
    const tp_fusion *fusion;
    Life *lives;
    int *flag_reads;      /* per node: how many calls before it read a flag */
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
        pass->flag_reads[n + 1] = pass->flag_reads[n] + (node->flags_read != 0);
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
    for (int n = 0; n < pass->peak; n++)
        for (int i = 0; i < pass->fusion->nodes[n].read_count; i++)
            pass->lives[reads_of(pass->fusion, n)[i].value].early = true;
    for (int n = pass->node_count - 1; n >= pass->peak; n--) {
        for (int i = 0; i < pass->fusion->nodes[n].read_count; i++) {
            Life *life = &pass->lives[reads_of(pass->fusion, n)[i].value];
            life->next = n;
            life->stays |= n == pass->peak || pass->graph->nodes.at[n].kind != TP_CALL;
        }
    }
}

/* Whether computing it may raise a flag. */
static bool raises(const tp_fusion *fusion, int n) {
    const tp_node *node = &fusion->graph->nodes.at[n];
    bool found = tp_node_flags_raised(node);
    for (int i = 0; i < node->input_count && !found; i++) {
        int inlined = tp_inlined(fusion, &node->operands[i]);
        found = inlined >= 0 && raises(fusion, inlined);
    }
    return found;
}

/* Whether one cheap loop makes all of the value, and may run at node `when`. A flag must not be raised on the other
 * side of a call that reads and resets it. */
static bool can_remake(const Recompute *pass, int v, int when) {
    const tp_value *value = &pass->graph->values.at[v];
    int n = value->producer;
    if (n < 0 || value->base >= 0 || pass->fusion->nodes[n].cost > MOST_COST) return false;
    const tp_node *node = &pass->graph->nodes.at[n];
    const tp_operand *output = tp_node_output(node);
    return (node->kind == TP_MAP || tp_node_run(node)) &&
           tp_map_distinct(&output->map) * tp_dtype_size(output->dtype) == value->bytes &&
           (pass->flag_reads[n] == pass->flag_reads[when] || !raises(pass->fusion, n));
}

static bool is_kept_until(const Recompute *pass, int v, int when) {
    int slot = pass->graph->values.at[v].slot;
    return (slot >= 0 && pass->graph->slots.at[slot].last == v) || pass->lives[v].last >= when;
}

static int place_in(const Slice *slice, int v) {
    int at = slice->count - 1;
    while (at >= 0 && slice->at[at].value != v) at--;
    return at;
}

/* Adds `v` to the slice: with what it is made from if that holds less memory, and else as a source. Returns the bytes
 * that must be kept for the slice's sake alone. */
static int64_t add_to_slice(const Recompute *pass, Slice *slice, int v) {
    const tp_value *values = pass->graph->values.at;
    if (place_in(slice, v) >= 0) return 0;
    if (++slice->visits > MOST_VISITS) return values[slice->goal].bytes;
    int at = slice->count++, when = pass->lives[slice->goal].next, n = values[v].producer;
    slice->at[at].value = v;
    slice->at[at].remade = false;
    if (at && is_kept_until(pass, v, when)) return 0;
    if (values[v].bytes < values[slice->goal].bytes / NEGLIGIBLE || !can_remake(pass, v, when)) return values[v].bytes;
    int64_t kept = 0;
    for (int i = 0; i < pass->fusion->nodes[n].read_count; i++)
        kept += add_to_slice(pass, slice, reads_of(pass->fusion, n)[i].value);
    slice->at[at].remade = kept < values[v].bytes;
    if (!slice->at[at].remade) slice->count = at + 1;
    return tp_min(kept, values[v].bytes);
}

/* Returns the bytes that dropping the value saves. */
static int64_t find_slice(const Recompute *pass, int v, Slice *slice) {
    slice->goal = v;
    slice->count = slice->visits = 0;
    return pass->graph->values.at[v].bytes - add_to_slice(pass, slice, v);
}

/* Whether the kernel that follows call `when` reads the source anyway, and can make `count` more elements from it. */
static bool is_read_next(const Recompute *pass, int source, int when, int64_t count) {
    for (int n = when + 1; n < pass->node_count && pass->graph->nodes.at[n].kind != TP_CALL; n++) {
        const tp_node *node = &pass->graph->nodes.at[n];
        for (int i = 0; i < pass->fusion->nodes[n].read_count; i++)
            if (reads_of(pass->fusion, n)[i].value == source)
                return node->count == count && (node->kind == TP_MAP || node->axis == TP_TOTAL || tp_node_run(node));
    }
    return false;
}

/* The bytes that a node's gathers load beyond the size of their sources, as when each row is taken several times. */
static int64_t gathered_again(const tp_fusion *fusion, int n) {
    const tp_node *node = &fusion->graph->nodes.at[n];
    int64_t bytes = 0;
    if (node->kind == TP_GATHER) {
        int64_t loaded = node->count * tp_dtype_size(node->operands->dtype);
        bytes = tp_max(loaded - fusion->graph->values.at[node->operands->value].bytes, 0);
    }
    for (int i = 0; i < node->input_count; i++) {
        int inlined = tp_inlined(fusion, &node->operands[i]);
        if (inlined >= 0) bytes += gathered_again(fusion, inlined);
    }
    return bytes;
}

/* A value that nothing reads before the peak is not written twice, only later. */
static Offer offer_of(const Recompute *pass, int v) {
    const tp_value *values = pass->graph->values.at;
    const Life *life = &pass->lives[v];
    bool made_before = values[v].producer >= 0 && values[v].producer < pass->peak;
    if (!made_before || !life->next || life->stays || pass->fusion->wanted[v]) return (Offer){0};
    Slice slice;
    Offer offer = {v, find_slice(pass, v, &slice), LAUNCH_BYTES + (life->early ? values[v].bytes : 0), false};
    const tp_node *node = &pass->graph->nodes.at[values[v].producer];
    for (int i = 0; i < slice.count; i++) {
        int source = slice.at[i].value;
        if (slice.at[i].remade)
            offer.moved += gathered_again(pass->fusion, values[source].producer);
        else if (!(node->late && is_read_next(pass, source, life->next, node->count)))
            offer.moved += values[source].bytes;
    }
    offer.prepaid = !life->early && (double)offer.moved <= node->late * (double)offer.saved;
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
        if (offer.prepaid) offer.moved = 0;
        if ((double)offer.moved > budget || pass->lives[offer.value].stays) continue;
        Slice slice;
        find_slice(pass, offer.value, &slice);
        bool possible = true;
        for (int i = 0; i < slice.count; i++) possible &= slice.at[i].remade || !pass->lives[slice.at[i].value].chosen;
        if (!possible) continue;
        for (int i = 0; i < slice.count; i++) pass->lives[slice.at[i].value].stays |= !slice.at[i].remade;
        pass->lives[offer.value].chosen = true;
        pass->offers.at[chosen++] = offer;
        budget -= (double)offer.moved;
    }
    pass->offers.count = chosen;
    return TP_OK;
}

/* ---- Rewriting ---- */

/* The node to copy for a copy that has this operand, or -1 if that is read as it is. */
static int copied_for(const Recompute *pass, const Slice *slice, const tp_operand *operand) {
    int at = operand->kind == TP_BUFFER ? place_in(slice, operand->value) : -1;
    if (at >= 0 && slice->at[at].remade) return pass->graph->values.at[operand->value].producer;
    return tp_inlined(pass->fusion, operand);
}

/* Appends a copy of the node, after those that it needs, and sets its value's `copy`. */
static tp_status copy_node(Recompute *pass, const Slice *slice, int n) {
    tp_graph *graph = pass->graph;
    tp_node node = graph->nodes.at[n];
    Life *life = &pass->lives[tp_node_output(&node)->value];
    int epoch = -1 - slice->goal;
    if (life->copy && graph->nodes.at[graph->values.at[life->copy].producer].epoch == epoch) return TP_OK;
    for (int i = 0; i < node.input_count; i++) {
        int needed = copied_for(pass, slice, &node.operands[i]);
        if (needed >= 0) TP_TRY(copy_node(pass, slice, needed));
    }
    if (!TP_PUSH(pass->order, graph->nodes.count)) return TP_OUT_OF_MEMORY;
    tp_node *copy = tp_graph_append(graph, node, graph->values.at[tp_node_output(&node)->value].bytes);
    if (!copy) return TP_OUT_OF_MEMORY;
    copy->epoch = epoch;
    life->copy = tp_node_output(copy)->value;
    for (int i = 0; i < node.input_count; i++)
        if (copied_for(pass, slice, &node.operands[i]) >= 0)
            copy->operands[i].value = pass->lives[node.operands[i].value].copy;
    return TP_OK;
}

/* Gives a call after the peak copies of the chosen values that it reads. */
static tp_status serve_call(Recompute *pass, int n) {
    for (int i = 0; i < pass->graph->nodes.at[n].input_count; i++) {
        tp_operand *operand = &pass->graph->nodes.at[n].operands[i];
        if (operand->kind != TP_BUFFER || !pass->lives[operand->value].chosen) continue;
        Life *life = &pass->lives[operand->value];
        if (!life->remade) {
            Slice slice;
            find_slice(pass, operand->value, &slice);
            TP_TRY(copy_node(pass, &slice, pass->graph->values.at[operand->value].producer));
            life->remade = life->copy;
        }
        operand->value = life->remade;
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
    tp_fusion fusion;
    tp_status status = tp_fusion_begin(&fusion, graph, &(tp_plan_options){0});
    Recompute pass = {graph, &fusion, tp_calloc(values, sizeof *pass.lives), tp_calloc(nodes + 1, sizeof(int)),
                      .node_count = graph->nodes.count};
    int64_t *change = tp_calloc(nodes + 1, sizeof *change);
    if (!status) status = pass.lives && pass.flag_reads && change ? tp_materialize_nodes(&fusion) : TP_OUT_OF_MEMORY;
    if (!status) status = run(&pass, change, share);
    tp_plan_free(fusion.plan);
    tp_fusion_free(&fusion);
    free(pass.lives);
    free(pass.flag_reads);
    free(pass.offers.at);
    free(pass.order.at);
    free(change);
    return status;
}
