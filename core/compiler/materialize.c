/* Picks the nodes that are computed once, and finds what each of them reads.
 *
 * A pointwise node with one reader is inlined into it. One with several is inlined into each if that reads no more
 * bytes than loading its result would, which is how backward recomputes a float32 cast or a normalised value instead
 * of saving it. Even a materialized node reaches memory only if a reader ends up in another kernel. */
#include "compiler/passes.h"

enum { COSTLY = 8, RANDOM = 64, MOST_REPEATED = 40, MOST_BROADCAST = COSTLY - 1, MOST_INLINED = 400, MOST_LEAVES = 24 };

/* A part of a value in memory. The halves of a gated activation's input are two. */
typedef struct {
    int value;
    int64_t offset, bytes;
} Leaf;

typedef struct {
    int readers, last_reader;
    bool broadcast, compared; /* read with repeats; read by amax or amin, whose gradient compares it again */
    bool fenced;              /* read beyond a fence, across which it must not hold more memory than its own */
    int leaf_count;           /* values in memory that computing it reads */
    Leaf leaves[MOST_LEAVES];
} Usage;

static int traits_of(const tp_node *node) { return node->kind == TP_MAP ? tp_op_table[node->op].traits : 0; }

static int producer_of(const tp_graph *graph, const tp_operand *operand) {
    return operand->kind == TP_BUFFER ? graph->values.at[operand->value].producer : -1;
}

int tp_inlined(const tp_fusion *fusion, const tp_operand *operand) {
    int producer = producer_of(fusion->graph, operand);
    return producer >= 0 && !fusion->nodes[producer].materialized ? producer : -1;
}

bool tp_writes_whole(const tp_graph *graph, const tp_node *node) {
    const tp_operand *output = tp_node_output(node);
    return node->kind != TP_CALL && node->kind != TP_SCATTER && tp_map_is_identity(&output->map) &&
           tp_map_count(&output->map) * tp_dtype_size(output->dtype) == graph->values.at[output->value].bytes;
}

void tp_link_nodes(tp_fusion *fusion, tp_link_kind kind, int from, int to, int64_t repeat) {
    if (from >= 0 && from != to) fusion->failed |= !TP_PUSH(fusion->links, (tp_link){kind, from, to, repeat, -1, -1});
}

/* ---- What is live, and what must be in memory ---- */

static void need_in_memory(tp_fusion *fusion, int value) {
    int producer = value < 0 ? -1 : fusion->graph->values.at[value].producer;
    if (producer >= 0) fusion->nodes[producer].live = fusion->nodes[producer].materialized = true;
}

static void note_use(tp_fusion *fusion, Usage *usage, int reader, int input) {
    const tp_node *node = &fusion->graph->nodes.at[reader];
    const tp_operand *operand = &node->operands[input];
    int producer = producer_of(fusion->graph, operand);
    if (producer < 0) return;
    tp_dtype made = tp_node_output(&fusion->graph->nodes.at[producer])->dtype;
    bool recast = made != operand->dtype && tp_dtype_size(made) > 1;
    if (node->kind == TP_CALL || (node->kind == TP_GATHER && input == 0) || recast)
        need_in_memory(fusion, operand->value);
    Usage *use = &usage[producer];
    use->readers += !use->readers || use->last_reader != reader;
    /* What several casts read is better held before it is widened for them. */
    if (node->kind == TP_MAP && node->op == TP_OP_as_float32) use->readers += usage[reader].readers > 1;
    use->last_reader = reader;
    use->broadcast |= tp_map_distinct(&operand->map) < node->count;
    use->fenced |= node->epoch != fusion->graph->nodes.at[producer].epoch;
    use->compared |= node->kind == TP_REDUCE && node->op >= TP_MAX;
    fusion->nodes[producer].live = true;
    fusion->nodes[producer].rounds |= node->cast || traits_of(node) & TP_TRAIT_STEPS || use->compared;
}

static void find_live(tp_fusion *fusion, Usage *usage) {
    const tp_graph *graph = fusion->graph;
    for (int s = 0; s < graph->slots.count; s++) {
        if (!graph->slots.at[s].wanted) continue;
        fusion->wanted[graph->slots.at[s].last] = true;
        need_in_memory(fusion, graph->slots.at[s].last);
    }
    int flags_read = 0;
    for (int n = graph->nodes.count - 1; n >= 0; n--) {
        const tp_node *node = &graph->nodes.at[n];
        fusion->nodes[n].live |= node->kind == TP_CALL && node->routine->has_effects;
        if (!fusion->nodes[n].live) continue;
        fusion->plan->stats.ops++;
        flags_read |= node->flags_read;
        for (int i = 0; i < node->input_count; i++) note_use(fusion, usage, n, i);
        for (int i = 0; i < node->output_count; i++)
            need_in_memory(fusion, graph->values.at[tp_node_output(node)[i].value].base);
    }
    for (int n = 0; n < graph->nodes.count; n++) { /* a flag that is read must be raised at a known time */
        const tp_node *node = &graph->nodes.at[n];
        bool fixed = node->kind == TP_REDUCE || node->kind == TP_HADAMARD || !tp_writes_whole(graph, node) ||
                     tp_node_flags_raised(node) & flags_read;
        fusion->nodes[n].materialized |= fusion->nodes[n].live && (fixed || fusion->options.unfused);
    }
}

/* ---- Inline or not ---- */

/* False if there is no room. */
static bool add_leaf(Usage *use, Leaf leaf) {
    int at = 0;
    while (at < use->leaf_count && (use->leaves[at].value != leaf.value || use->leaves[at].offset != leaf.offset)) at++;
    if (at == MOST_LEAVES) return false;
    use->leaf_count += at == use->leaf_count;
    leaf.bytes = tp_max(use->leaves[at].bytes, leaf.bytes);
    use->leaves[at] = leaf;
    return true;
}

static bool widens(const tp_node *node) {
    return node->kind == TP_MAP && node->op == TP_OP_copy &&
           tp_dtype_size(tp_node_output(node)->dtype) > tp_dtype_size(node->operands->dtype);
}

static void weigh(tp_fusion *fusion, Usage *usage, int n) {
    const tp_node *node = &fusion->graph->nodes.at[n];
    tp_node_info *info = &fusion->nodes[n];
    Usage *use = &usage[n];
    int traits = traits_of(node);
    bool fits = true;
    info->cost = traits & TP_TRAIT_RANDOM ? RANDOM : traits & TP_TRAIT_COSTLY || node->kind == TP_GATHER ? COSTLY : 1;
    for (int i = 0; i < node->input_count && node->kind != TP_CALL; i++) {
        const tp_operand *operand = &node->operands[i];
        int inlined = tp_inlined(fusion, operand);
        int64_t read = node->kind == TP_GATHER && i == 0 ? node->count : tp_map_distinct(&operand->map);
        if (inlined < 0) {
            if (operand->kind == TP_BUFFER)
                fits &=
                    add_leaf(use, (Leaf){operand->value, operand->map.offset, read * tp_dtype_size(operand->dtype)});
            continue;
        }
        info->cost += fusion->nodes[inlined].cost;
        double share = (double)read / (double)fusion->graph->nodes.at[inlined].count;
        for (const Leaf *leaf = usage[inlined].leaves; leaf < usage[inlined].leaves + usage[inlined].leaf_count; leaf++)
            fits &= add_leaf(use, (Leaf){leaf->value, leaf->offset, (int64_t)(share * (double)leaf->bytes)});
    }
    int64_t read = 0, own = node->count * tp_dtype_size(tp_node_output(node)->dtype);
    for (int k = 0; k < use->leaf_count; k++) read += use->leaves[k].bytes;
    bool worth_repeating =
        info->cost <= (use->compared ? 1 : MOST_REPEATED) && (read <= own + own / 8 || node->count == 1);
    bool held = !fits || info->cost > MOST_INLINED || ((use->readers > 1 || use->fenced) && !worth_repeating) ||
                (use->broadcast && info->cost > MOST_BROADCAST);
    int narrower = held && !info->materialized && widens(node) ? tp_inlined(fusion, node->operands) : -1;
    if (narrower < 0) return (void)(info->materialized |= held);
    fusion->nodes[narrower].materialized = true; /* which takes less memory */
    use->leaf_count = 0;
    weigh(fusion, usage, n);
}

/* ---- Following maps down to memory ---- */

/* Leaves room for the dimension that running once a row adds. */
static bool compose(const tp_operand *operand, const tp_map *map, tp_map *result) {
    return tp_map_compose(&operand->map, map, result) && result->rank < TP_MAP_RANK;
}

/* Materializes any node below `n` that cannot be computed at the positions its reader asks for. */
static void check_maps(tp_fusion *fusion, int n, const tp_map *map) {
    const tp_node *node = &fusion->graph->nodes.at[n];
    tp_map maps[TP_MAX_ARITY];
    for (int i = 0; i < node->input_count; i++) {
        if (compose(&node->operands[i], map, &maps[i])) continue;
        fusion->nodes[n].materialized = true;
        return;
    }
    for (int i = 0; i < node->input_count; i++) {
        int inlined = tp_inlined(fusion, &node->operands[i]);
        if (inlined >= 0) check_maps(fusion, inlined, &maps[i]);
    }
}

static tp_read describe_read(const tp_graph *graph, const tp_node *reader, const tp_operand *operand,
                             const tp_map *map) {
    const tp_value *value = &graph->values.at[operand->value];
    const tp_operand *output = tp_node_output(reader);
    int size = tp_dtype_size(operand->dtype);
    int64_t elements = value->bytes / size, repeat = reader->count / elements;
    tp_map rows = tp_map_rows(elements, tp_max(repeat, 1));
    bool recast =
        value->producer >= 0 && size > 1 && tp_node_output(&graph->nodes.at[value->producer])->dtype != operand->dtype;
    return (tp_read){operand->value, tp_map_equal(map, &rows) && !recast ? repeat : 0,
                     reader->kind <= TP_GATHER && tp_map_equal(map, &output->map) &&
                         size == tp_dtype_size(output->dtype),
                     .in_order = tp_map_equal(map, &rows) && !recast && repeat == 1};
}

static void add_read(tp_fusion *fusion, int reader, tp_read read) {
    tp_node_info *info = &fusion->nodes[reader];
    for (int i = 0; i < info->read_count && fusion->graph->nodes.at[reader].kind != TP_CALL; i++) {
        tp_read *known = &fusion->reads.at[info->first_read + i];
        if (known->value != read.value) continue;
        if (known->repeat != read.repeat) known->repeat = 0;
        known->elementwise &= read.elementwise;
        known->in_order |= read.in_order;
        return;
    }
    if (TP_PUSH(fusion->reads, read))
        info->read_count++;
    else
        fusion->failed = true;
}

static void collect_reads(tp_fusion *fusion, int reader, int n, const tp_map *map) {
    const tp_graph *graph = fusion->graph;
    const tp_node *node = &graph->nodes.at[n];
    for (int i = 0; i < node->input_count; i++) {
        const tp_operand *operand = &node->operands[i];
        if (operand->kind != TP_BUFFER) continue;
        if (node->kind == TP_CALL || (node->kind == TP_GATHER && i == 0)) {
            add_read(fusion, reader, (tp_read){.value = operand->value});
            continue;
        }
        tp_map composed;
        compose(operand, map, &composed);
        int inlined = tp_inlined(fusion, operand);
        if (inlined >= 0)
            collect_reads(fusion, reader, inlined, &composed);
        else
            add_read(fusion, reader, describe_read(graph, &graph->nodes.at[reader], operand, &composed));
    }
}

/* Calls that read a flag stay between the nodes that raise it. */
static void order_flags(tp_fusion *fusion) {
    const tp_graph *graph = fusion->graph;
    for (int flag = 0; flag < TP_FLAG_COUNT; flag++) {
        int last = -1;
        for (int n = 0; n < graph->nodes.count; n++) {
            const tp_node *node = &graph->nodes.at[n];
            if (!fusion->nodes[n].materialized) continue;
            bool observes = node->flags_read >> flag & 1;
            if (observes || tp_node_flags_raised(node) >> flag & 1) tp_link_nodes(fusion, TP_ORDER, last, n, 0);
            if (!observes) continue;
            for (int k = last + 1; k < n; k++)
                if (fusion->nodes[k].materialized && tp_node_flags_raised(&graph->nodes.at[k]) >> flag & 1)
                    tp_link_nodes(fusion, TP_ORDER, k, n, 0);
            last = n;
        }
    }
}

/* Calls with effects stay in order, except that the start of a collective may pass the latest runs of waits. */
static void order_effects(tp_fusion *fusion) {
    int last_other = -1, ends[TP_DIST_LOOKAHEAD + 1]; /* of the runs, from the latest back */
    for (int i = 0; i < TP_LENGTH(ends); i++) ends[i] = -1;
    for (int n = 0; n < fusion->graph->nodes.count; n++) {
        const tp_node *node = &fusion->graph->nodes.at[n];
        if (!fusion->nodes[n].materialized || node->kind != TP_CALL || !node->routine->has_effects) continue;
        tp_link_nodes(fusion, TP_ORDER, last_other, n, 0);
        tp_link_nodes(fusion, TP_ORDER, ends[node->routine->communicates ? TP_DIST_LOOKAHEAD : 0], n, 0);
        if (node->routine->blocks && last_other > ends[0]) memmove(ends + 1, ends, sizeof ends - sizeof *ends);
        *(node->routine->blocks ? ends : &last_other) = n;
    }
}

tp_status tp_materialize_nodes(tp_fusion *fusion) {
    const tp_graph *graph = fusion->graph;
    Usage *usage = tp_calloc((size_t)graph->nodes.count, sizeof *usage);
    if (!usage) return TP_OUT_OF_MEMORY;
    find_live(fusion, usage);
    for (int n = 0; n < graph->nodes.count; n++)
        if (fusion->nodes[n].live) weigh(fusion, usage, n);
    free(usage);
    for (int n = graph->nodes.count - 1; n >= 0; n--) {
        tp_map all = tp_map_identity(graph->nodes.at[n].count);
        if (fusion->nodes[n].materialized && graph->nodes.at[n].kind != TP_CALL) check_maps(fusion, n, &all);
    }
    for (int n = 0; n < graph->nodes.count; n++) {
        tp_node_info *info = &fusion->nodes[n];
        info->rounds |=
            info->materialized || graph->nodes.at[n].cast || graph->nodes.at[n].exact || fusion->options.exact;
        if (!info->materialized) continue;
        tp_map all = tp_map_identity(graph->nodes.at[n].count);
        info->first_read = fusion->reads.count;
        collect_reads(fusion, n, n, &all);
    }
    order_flags(fusion);
    order_effects(fusion);
    return fusion->failed ? TP_OUT_OF_MEMORY : TP_OK;
}
