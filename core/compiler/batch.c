/* Runs small products of one shape as a batch, with the nodes between them. It looks only at work that a condition
 * guards (branch.c), which is how an optimiser's update is traced, and which holds no activations.
 *
 * A node's *level* counts such nodes on the longest path to it, so those of one level cannot depend on each other.
 * Those that also do the same to values of the same classes form a *class*, which becomes one node. Its result is a
 * stack, and its inputs are stacked by copies unless they already are. */
#include "compiler/batch.h"

#include "compiler/subgraph.h"

/* With a larger operand, a batch gains too little for the memory that it holds. Up to there, a long matrix times its
 * transpose has too few tiles to fill a GPU alone. */
enum { MOST_BYTES = 32 << 20 };

bool tp_node_batches(const tp_node *node) {
    tp_map by_row, by_col;
    for (int i = 0; i < node->input_count + node->output_count; i++)
        if (node->operands[i].map.rank >= TP_MAX_RANK) return false;
    return node->kind != TP_CALL && (node->kind != TP_REDUCE || node->axis != TP_PER_COLUMN ||
                                     tp_map_split(&node->operands->map, node->cols, &by_row, &by_col));
}

void tp_node_batch(tp_node *node, int64_t count, const int64_t *strides) {
    bool by_column = node->kind == TP_REDUCE && node->axis == TP_PER_COLUMN;
    for (int i = 0; i < node->input_count + node->output_count; i++) {
        tp_map *map = &node->operands[i].map, before = {0}, after = *map;
        tp_map batch = {1, 0, {count}, {strides[i] / tp_dtype_size(node->operands[i].dtype)}};
        if (node->kind == TP_CALL) {
            map->size[0] = count;
            map->stride[0] = batch.stride[0];
        } else if (node->operands[i].kind != TP_CONSTANT) {
            if (by_column && !i) tp_map_split(map, node->cols, &before, &after);
            tp_map_join(&before, &batch, &before);
            tp_map_join(&before, &after, map);
        }
    }
    if (node->kind == TP_REDUCE && node->axis == TP_TOTAL) {
        node->axis = TP_PER_ROW;
        node->cols = node->count;
    }
    if (by_column) node->cols *= count;
    if (node->kind != TP_CALL) node->count *= count;
}

typedef struct {
    int level;
    int first, next, size; /* its class is a list of nodes; the first has the size. 0 if it has none */
    bool product;          /* a guarded one */
} Member;

typedef struct {
    int level, class; /* the first node of its producer's, + 1 */
    bool feeds;       /* a guarded product, through guarded nodes */
    int stacked;      /* the first class of products that reads it, + 1 */
    bool fixed;       /* it needs memory of its own */
    bool large;       /* it comes from a guarded product that is in no class, which batches must not hold up */
    int stack;        /* the value that it is now a part of, + 1 */
    int64_t offset;   /* in that, in bytes */
} Part;

typedef struct {
    tp_graph *graph;
    int *guards, *order;
    Member *members;          /* per node */
    Part *parts;              /* per value that the graph had */
    tp_table classes, stacks; /* by hash: a class's last node + 1; a value + 1 */
    TP_ARRAY(tp_node) nodes;  /* the new ones */
} Batching;

/* ---- Classes ---- */

static void find_products(const Batching *pass) {
    const tp_graph *graph = pass->graph;
    const tp_routine *matmul = tp_backend_of(tp_imitated(graph->device))->matmul;
    for (int n = graph->nodes.count - 1; n >= 0; n--) {
        const tp_node *node = &graph->nodes.at[n];
        pass->members[n].product = pass->guards[n] >= 0 && node->kind == TP_CALL && node->routine == matmul;
        bool feeds =
            pass->members[n].product || (pass->guards[n] >= 0 && pass->parts[tp_node_output(node)->value].feeds);
        for (int i = 0; i < node->input_count + node->output_count; i++) {
            int source = tp_node_source(graph, node, i);
            if (source < 0) continue;
            pass->parts[source].feeds |= feeds;
            pass->parts[source].fixed |= i >= node->input_count || graph->values.at[source].condition;
        }
    }
}

static bool may_join(const Batching *pass, int n) {
    const tp_node *node = &pass->graph->nodes.at[n];
    const Part *result = &pass->parts[tp_node_output(node)->value];
    bool product = pass->members[n].product, follows = product;
    if (product ? node->input_count != 2 || node->operands->map.size[0] != 1
                : pass->guards[n] < 0 || !result->feeds || !tp_node_batches(node) || tp_node_flags_raised(node))
        return false;
    for (const tp_operand *operand = node->operands; operand <= tp_node_output(node); operand++) {
        if (operand->kind != TP_BUFFER) continue;
        const Part *part = &pass->parts[operand->value];
        int64_t bytes = pass->graph->values.at[operand->value].bytes;
        bool whole = tp_map_distinct(&operand->map) * tp_dtype_size(operand->dtype) == bytes;
        if (part->large || (product && bytes > MOST_BYTES) || !(whole || part->class)) return false;
        follows |= part->class || part->stacked;
    }
    return follows && !result->fixed && pass->graph->values.at[tp_node_output(node)->value].base < 0;
}

static tp_hash class_key(const Batching *pass, int n) {
    tp_node node = pass->graph->nodes.at[n];
    tp_operand operands[TP_MAX_ARITY + 1];
    tp_hasher hasher = {0};
    for (int i = 0; i <= node.input_count; i++) {
        operands[i] = node.operands[i];
        const Part *part = operands[i].kind == TP_BUFFER ? &pass->parts[operands[i].value] : NULL;
        if (part) operands[i].value = part->class || node.kind == TP_CALL ? part->class : -part->stacked;
        if (operands[i].kind == TP_CONSTANT) tp_hasher_add(&hasher, (uint64_t)operands[i].number.whole);
    }
    node.operands = operands;
    tp_node_hash(&node, node.input_count + 1, &hasher);
    tp_hasher_add(&hasher, (uint64_t)pass->members[n].level << 32 | (uint32_t)pass->guards[n]);
    tp_hash key = tp_hasher_digest(&hasher);
    tp_hash_bytes(&key, node.settings, sizeof node.settings);
    return key;
}

static tp_status join_class(Batching *pass, int n) {
    const tp_node *node = &pass->graph->nodes.at[n];
    Member *member = &pass->members[n];
    member->level++;
    tp_hash key = class_key(pass, n);
    int last = (int)tp_table_get(&pass->classes, key) - 1;
    member->first = last < 0 ? n : pass->members[last].first;
    if (last >= 0) pass->members[last].next = n;
    pass->members[member->first].size++;
    TP_EACH_SOURCE(pass->graph, node, source) {
        if (member->product && !pass->parts[source].stacked) pass->parts[source].stacked = member->first + 1;
    }
    pass->parts[tp_node_output(node)->value].class = member->first + 1;
    return tp_table_put(&pass->classes, key, (uintptr_t)n + 1);
}

/* Calls with effects, and the flags that they read, keep their order. */
static tp_status find_classes(Batching *pass, bool *any) {
    for (int n = 0, highest = 0, floor = 0; n < pass->graph->nodes.count; n++) {
        const tp_node *node = &pass->graph->nodes.at[n];
        Member *member = &pass->members[n];
        if (node->kind == TP_CALL && (node->flags_read || node->routine->has_effects)) floor = highest;
        member->level = floor;
        member->first = -1;
        bool large = false;
        TP_EACH_SOURCE(pass->graph, node, source) {
            member->level = (int)tp_max(member->level, pass->parts[source].level);
            large |= pass->parts[source].large;
        }
        if (may_join(pass, n)) TP_TRY(join_class(pass, n));
        *any |= member->first >= 0 && member->first != n;
        highest = (int)tp_max(highest, member->level);
        for (int i = 0; i < node->output_count; i++) {
            Part *part = &pass->parts[tp_node_output(node)[i].value];
            part->level = member->level;
            part->large = pass->guards[n] >= 0 && member->first < 0 && (large || member->product);
        }
    }
    return TP_OK;
}

/* ---- Rewriting ---- */

/* Appends a copy of the node, which becomes the producer of its outputs. */
static tp_status append(Batching *pass, tp_node node) {
    size_t count = (size_t)node.input_count + (size_t)node.output_count;
    tp_operand *operands = TP_RESERVE(pass->nodes, 1) ? tp_calloc(count, sizeof *operands) : NULL;
    if (!operands) return TP_OUT_OF_MEMORY;
    node.operands = memcpy(operands, node.operands, count * sizeof *operands);
    pass->nodes.at[pass->nodes.count++] = node;
    return TP_OK;
}

/* Points an operand at the stack that its value has become a part of. */
static void redirect(const Batching *pass, tp_operand *operand) {
    const Part *part = operand->kind == TP_BUFFER ? &pass->parts[operand->value] : NULL;
    if (!part || !part->stack) return;
    operand->value = part->stack - 1;
    operand->map.offset += part->offset / tp_dtype_size(operand->dtype);
}

static int new_value(tp_graph *graph, int64_t bytes, int base) {
    return TP_PUSH(graph->values, (tp_value){bytes, -1, base, -1, false}) ? graph->values.count - 1 : -1;
}

/* Copies input i of each member of a class into one new value. */
static tp_status stack_inputs(Batching *pass, int first, int i, int *stack) {
    const tp_node *nodes = pass->graph->nodes.at;
    tp_dtype dtype = nodes[first].operands[i].dtype;
    int64_t bytes = pass->graph->values.at[nodes[first].operands[i].value].bytes, count = bytes / tp_dtype_size(dtype);
    *stack = -1;
    for (int k = 0, n = first; k < pass->members[first].size; k++, n = pass->members[n].next) {
        *stack = new_value(pass->graph, bytes * pass->members[first].size, *stack);
        if (*stack < 0) return TP_OUT_OF_MEMORY;
        tp_operand operands[] = {{TP_BUFFER, dtype, nodes[n].operands[i].value, .map = tp_map_identity(count)},
                                 {TP_BUFFER, dtype, *stack, .map = tp_map_identity(count)}};
        redirect(pass, operands);
        operands[1].map.offset = k * count;
        TP_TRY(append(pass,
                      (tp_node){TP_MAP, TP_OP_copy, tp_dtype_compute(dtype), count, .disjoint = true, .input_count = 1,
                                .output_count = 1, .operands = operands, nodes[n].place, nodes[n].epoch}));
    }
    return TP_OK;
}

/* Makes `operand` input i of the whole class, and sets its stride. */
static tp_status batch_input(Batching *pass, int first, int i, tp_operand *operand, int64_t *stride) {
    const Part *start = &pass->parts[operand->value];
    int64_t bytes = pass->graph->values.at[operand->value].bytes;
    bool shared = true, in_order = start->stack;
    tp_hash key = {0};
    for (int k = 0, n = first; k < pass->members[first].size; k++, n = pass->members[n].next) {
        int value = pass->graph->nodes.at[n].operands[i].value;
        shared &= value == operand->value;
        in_order &= pass->parts[value].stack == start->stack && pass->parts[value].offset == start->offset + k * bytes;
        tp_hash_word(&key, (uint64_t)value);
    }
    *stride = shared ? 0 : bytes;
    if (shared || in_order) return redirect(pass, operand), TP_OK;
    operand->value = (int)tp_table_get(&pass->stacks, key) - 1;
    if (operand->value < 0) TP_TRY(stack_inputs(pass, first, i, &operand->value));
    return tp_table_put(&pass->stacks, key, (uintptr_t)operand->value + 1);
}

static tp_status append_class(Batching *pass, int first) {
    tp_node node = pass->graph->nodes.at[first];
    tp_operand operands[TP_MAX_ARITY + 1];
    int64_t strides[TP_MAX_ARITY + 1] = {0};
    node.operands = memcpy(operands, node.operands, ((size_t)node.input_count + 1) * sizeof *operands);
    for (int i = 0; i < node.input_count; i++)
        if (operands[i].kind == TP_BUFFER) TP_TRY(batch_input(pass, first, i, &operands[i], &strides[i]));
    int size = pass->members[first].size;
    int64_t bytes = strides[node.input_count] = pass->graph->values.at[tp_node_output(&node)->value].bytes;
    int stack = tp_node_output(&node)->value = new_value(pass->graph, size * bytes, -1);
    if (stack < 0) return TP_OUT_OF_MEMORY;
    for (int k = 0, n = first; k < size; k++, n = pass->members[n].next) {
        Part *part = &pass->parts[tp_node_output(&pass->graph->nodes.at[n])->value];
        part->stack = stack + 1;
        part->offset = k * bytes;
    }
    tp_node_batch(&node, size, strides);
    return append(pass, node);
}

/* By level. Within one, the classes come first: all that they read has a lower level. */
static int by_level(const void *left, const void *right, void *members) {
    int i = *(const int *)left, j = *(const int *)right;
    const Member *a = (Member *)members + i, *b = (Member *)members + j;
    return a->level != b->level               ? a->level - b->level
           : (a->first < 0) != (b->first < 0) ? (a->first < 0) - (b->first < 0)
                                              : i - j;
}

static tp_status list_nodes(Batching *pass) {
    int count = pass->graph->nodes.count;
    for (int n = 0; n < count; n++) pass->order[n] = n;
    qsort_r(pass->order, (size_t)count, sizeof *pass->order, by_level, pass->members);
    for (int at = 0; at < count; at++) {
        int n = pass->order[at], first = pass->members[n].first;
        if (first >= 0 && pass->members[first].size > 1) {
            if (first == n) TP_TRY(append_class(pass, n));
            continue;
        }
        TP_TRY(append(pass, pass->graph->nodes.at[n]));
        const tp_node *node = &pass->nodes.at[pass->nodes.count - 1];
        for (int i = 0; i < node->input_count; i++) redirect(pass, &node->operands[i]);
    }
    return TP_OK;
}

/* Swaps the graph's nodes for the new ones. No later op may find the values that they replace. */
static void install(Batching *pass) {
    tp_graph *graph = pass->graph;
    __typeof__(pass->nodes) old = {graph->nodes.at, graph->nodes.count, graph->nodes.room};
    graph->nodes = (__typeof__(graph->nodes)){pass->nodes.at, pass->nodes.count, pass->nodes.room};
    pass->nodes = old;
    graph->epoch++;
    for (int v = 0; v < graph->values.count; v++) graph->values.at[v].producer = -1;
    for (int n = 0; n < graph->nodes.count; n++)
        for (int i = 0; i < graph->nodes.at[n].output_count; i++)
            graph->values.at[tp_node_output(&graph->nodes.at[n])[i].value].producer = n;
}

static tp_status run(Batching *pass) {
    bool any = false;
    TP_TRY(tp_graph_guards(pass->graph, pass->guards));
    find_products(pass);
    TP_TRY(find_classes(pass, &any));
    if (!any) return TP_OK;
    TP_TRY(list_nodes(pass));
    install(pass);
    return TP_OK;
}

tp_status tp_graph_batch(tp_graph *graph) {
    size_t nodes = (size_t)graph->nodes.count;
    Batching pass = {graph, .guards = tp_calloc(2 * nodes, sizeof(int)), .members = tp_calloc(nodes, sizeof(Member)),
                     .parts = tp_calloc((size_t)graph->values.count, sizeof(Part))};
    if (pass.guards) pass.order = pass.guards + nodes;
    tp_status status = pass.guards && pass.members && pass.parts ? run(&pass) : TP_OUT_OF_MEMORY;
    for (int n = 0; n < pass.nodes.count; n++) free(pass.nodes.at[n].operands);
    free(pass.nodes.at);
    free(pass.classes.slots);
    free(pass.stacks.slots);
    free(pass.guards);
    free(pass.members);
    free(pass.parts);
    return status;
}
