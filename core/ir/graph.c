/* Recording: turns nodes over storages into nodes over values. */
#include "ir/backend.h"
#include "ir/op.h"

void tp_graph_init(tp_graph *graph) {
    static int64_t graphs;
    *graph = (tp_graph){.id = ++graphs, .device = -1};
}

int tp_node_flags_raised(const tp_node *node) {
    return node->kind == TP_MAP ? (tp_op_table[node->op].traits & TP_TRAIT_RAISES) / TP_TRAIT_RAISES_BAD_INDEX : 0;
}

void tp_node_hold(const tp_node *node, int change) {
    if (node->kind == TP_CALL && node->routine->hold) node->routine->hold(node->settings, change);
}

void tp_graph_clear(tp_graph *graph) {
    for (int i = 0; i < graph->nodes.count; i++) tp_node_hold(&graph->nodes.at[i], -1);
    for (int i = 0; i < graph->nodes.count; i++) free(graph->nodes.at[i].operands);
    for (int i = 0; i < graph->slots.count; i++) tp_storage_release(graph->slots.at[i].storage);
    free(graph->nodes.at);
    free(graph->values.at);
    free(graph->slots.at);
    free(graph->slot_of.slots);
    free(graph->known.slots);
    tp_graph_init(graph);
}

const char *tp_node_name(const tp_node *node) {
    static const char *const reducers[] = {"sum", "prod", "amax", "amin"};
    switch (node->kind) {
    case TP_MAP: return node->cast ? "cast" : tp_op_table[node->op].info.name;
    case TP_GATHER: return "gather";
    case TP_HADAMARD: return "hadamard";
    case TP_SCATTER: return node->op == TP_SUM ? "scatter_add" : "scatter";
    case TP_REDUCE: return reducers[node->op];
    default: return node->routine->name;
    }
}

tp_status tp_graph_escaped(void) {
    return tp_fail(TP_INVALID,
                   "this tensor was made while a function was being compiled, or in a tp.fuse that failed, and has no "
                   "values. Return it, write it into a lasting tensor with copy_, or make it inside tp.state");
}

/* ---- Slots ---- */

int tp_graph_find(const tp_graph *graph, const tp_storage *storage) {
    return (int)tp_table_get(&graph->slot_of, tp_storage_key(storage)) - 1;
}

tp_status tp_graph_alias(tp_graph *graph, const tp_storage *storage, int slot) {
    return tp_table_put(&graph->slot_of, tp_storage_key(storage), (uintptr_t)slot + 1);
}

int tp_graph_add_slot(tp_graph *graph, tp_storage *storage, bool input) {
    int slot = graph->slots.count, value = graph->values.count;
    if (!TP_RESERVE(graph->slots, 1) || !TP_RESERVE(graph->values, 1) || tp_graph_alias(graph, storage, slot))
        return -1;
    int alignment = 1 << __builtin_ctzll((uintptr_t)storage->data | 16);
    graph->values.at[graph->values.count++] = (tp_value){storage->bytes, -1, -1, input ? slot : -1, false};
    graph->slots.at[graph->slots.count++] =
        (tp_slot){storage, input ? value : -1, value, .alignment = alignment, storage->writes};
    storage->references++;
    storage->graphed = true;
    return slot;
}

int tp_graph_slot(tp_graph *graph, tp_storage *storage) {
    int slot = tp_graph_find(graph, storage);
    if (slot >= 0) {
        graph->slots.at[slot].aliased |= graph->slots.at[slot].storage != storage;
        return slot;
    }
    for (const tp_graph *lender = graph->lender; lender; lender = lender->lender)
        if (tp_graph_find(lender, storage) >= 0) return tp_graph_add_slot(graph, storage, true);
    if (storage->deferred && storage->graphed) return tp_graph_escaped(), -1;
    return tp_graph_add_slot(graph, storage, !storage->deferred);
}

/* ---- Nodes ---- */

static bool covers(const tp_operand *operand, int64_t bytes) {
    return tp_map_is_identity(&operand->map) && tp_map_count(&operand->map) * tp_dtype_size(operand->dtype) == bytes;
}

void tp_node_hash(const tp_node *node, int operand_count, tp_hasher *hasher) {
    tp_hasher_add(hasher, (uint64_t)node->epoch << 32 | (uint64_t)(node->op + 1) << 16 | (uint64_t)node->compute << 8 |
                              node->kind << 4 | node->axis << 2 | (unsigned)node->cast << 1 | node->exact);
    tp_hasher_add(hasher, (uint64_t)node->count);
    if (node->kind != TP_MAP) {
        tp_hasher_add(hasher, (uint64_t)node->cols);
        tp_hasher_add(hasher, (uint64_t)node->pitch);
    }
    for (const tp_operand *operand = node->operands; operand < node->operands + operand_count; operand++) {
        tp_hasher_add(hasher, (uint64_t)operand->value << 16 | (uint64_t)operand->dtype << 8 | operand->kind);
        if (operand->kind != TP_CONSTANT) tp_map_hash(&operand->map, hasher);
    }
}

/* Equal for loop nodes that compute the same values. */
static tp_hash result_key(const tp_node *node) {
    tp_hasher hasher = {0};
    tp_node_hash(node, node->input_count, &hasher);
    tp_hasher_add(&hasher, (uint64_t)tp_node_output(node)->dtype);
    for (int i = 0; i < node->input_count; i++)
        if (node->operands[i].kind == TP_CONSTANT) tp_hasher_add(&hasher, (uint64_t)node->operands[i].number.whole);
    return tp_hasher_digest(&hasher);
}

/* A value that already holds what a whole, pure loop node would make; else -1, with `hash` set if it is one. */
static int known_value(const tp_graph *graph, const tp_node *node, tp_hash *hash) {
    const tp_operand *input = node->operands, *output = tp_node_output(node);
    bool unique = node->kind == TP_SCATTER || (node->kind == TP_CALL && !node->routine->shared);
    if (unique || !covers(output, output->storage->bytes)) return -1;
    if (node->kind == TP_MAP && tp_op_table[node->op].traits & TP_TRAIT_RAISES) return -1;
    bool plain_copy = node->kind == TP_MAP && node->op == TP_OP_copy && input->kind == TP_BUFFER;
    if (plain_copy && input->dtype == output->dtype && covers(input, graph->values.at[input->value].bytes))
        return input->value;
    *hash = result_key(node);
    if (node->kind == TP_CALL) {
        tp_hash_word(hash, (uintptr_t)node->routine);
        tp_hash_bytes(hash, node->settings, sizeof node->settings);
    }
    return (int)tp_table_get(&graph->known, *hash) - 1;
}

/* Turns a transposing copy of a computed value into one that reads in order and writes transposed, which can then ride
 * on the kernel that computes the value. */
static void transpose_at_the_store(const tp_graph *graph, const tp_node *node) {
    tp_operand *input = node->operands, *output = tp_node_output(node);
    if (node->kind != TP_MAP || node->op != TP_OP_copy || input->kind != TP_BUFFER || input->dtype != output->dtype)
        return;
    const tp_value *from = &graph->values.at[input->value], *to = &graph->values.at[output->value];
    bool computed = from->producer >= 0 && graph->nodes.at[from->producer].kind == TP_MAP,
         fresh = node->disjoint || (to->producer < 0 && to->slot < 0 && covers(output, to->bytes));
    tp_map inverse, moved;
    if (!computed || !fresh || node->count * tp_dtype_size(input->dtype) != from->bytes ||
        !tp_map_transposes(&input->map) || !tp_map_invert(&input->map, &inverse) ||
        !tp_map_compose(&output->map, &inverse, &moved))
        return;
    input->map = tp_map_identity(node->count);
    output->map = moved;
}

/* Outputs that share a storage share one new value. Room for the values is reserved. */
static void define_outputs(tp_graph *graph, const tp_node *node) {
    for (int i = 0; i < node->output_count; i++) {
        tp_operand *output = tp_node_output(node) + i;
        tp_slot *slot = &graph->slots.at[tp_graph_find(graph, output->storage)];
        const tp_value *old = &graph->values.at[slot->last];
        if (old->producer != graph->nodes.count) {
            bool blank = old->producer < 0 && old->slot < 0;
            bool whole = node->kind != TP_CALL && node->kind != TP_SCATTER && covers(output, old->bytes);
            int base = blank || whole ? -1 : slot->last;
            slot->last = graph->values.count++;
            graph->values.at[slot->last] = (tp_value){old->bytes, graph->nodes.count, base, -1, false};
        }
        output->value = slot->last;
    }
}

/* Sets *taken if the graph now owns node->operands. */
static tp_status record(tp_graph *graph, const tp_node *node, bool *taken) {
    int operand_count = node->input_count + node->output_count;
    for (int i = 0; i < operand_count; i++) {
        tp_operand *operand = &node->operands[i];
        if (operand->kind != TP_BUFFER) continue;
        int slot = tp_graph_slot(graph, operand->storage);
        if (slot < 0) return tp_failure();
        operand->value = graph->slots.at[slot].last;
    }
    tp_hash hash = {0};
    int known = known_value(graph, node, &hash);
    if (known >= 0) {
        graph->slots.at[tp_graph_find(graph, tp_node_output(node)->storage)].last = known;
        return TP_OK;
    }
    if (!TP_RESERVE(graph->nodes, 1) || !TP_RESERVE(graph->values, node->output_count)) return TP_OUT_OF_MEMORY;
    if (hash.low || hash.high) TP_TRY(tp_table_put(&graph->known, hash, (uintptr_t)graph->values.count + 1));
    transpose_at_the_store(graph, node);
    define_outputs(graph, node);
    for (int i = 0; i < operand_count; i++) node->operands[i].storage = NULL;
    graph->nodes.at[graph->nodes.count++] = *node;
    tp_node_hold(node, 1);
    *taken = true;
    return TP_OK;
}

tp_status tp_graph_record(tp_graph *graph, const tp_node *node) {
    size_t operand_count = (size_t)node->input_count + (size_t)node->output_count;
    tp_node copy = *node;
    copy.place = tp_mode.place;
    copy.epoch = graph->epoch;
    copy.exact = tp_mode.exact;
    copy.operands = tp_calloc(operand_count, sizeof *copy.operands);
    if (!copy.operands) return TP_OUT_OF_MEMORY;
    memcpy(copy.operands, node->operands, operand_count * sizeof *copy.operands);
    bool taken = false;
    tp_status status = record(graph, &copy, &taken);
    if (!taken) free(copy.operands);
    return status;
}

tp_node *tp_graph_append(tp_graph *graph, tp_node node, int64_t bytes) {
    if (!TP_RESERVE(graph->nodes, 1) || !TP_RESERVE(graph->values, 1)) return NULL;
    size_t operand_count = (size_t)node.input_count + 1;
    tp_operand *operands = tp_calloc(operand_count, sizeof *operands);
    if (!operands) return NULL;
    node.operands = memcpy(operands, node.operands, operand_count * sizeof *operands);
    tp_node_output(&node)->value = graph->values.count;
    graph->values.at[graph->values.count++] = (tp_value){bytes, graph->nodes.count, -1, -1, false};
    graph->nodes.at[graph->nodes.count] = node;
    return &graph->nodes.at[graph->nodes.count++];
}
