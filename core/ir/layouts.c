/* Keeps what is computed from a convolution in that convolution's layout.
 *
 * A pointwise op gives a row-major result, so between two convolutions, which keep their channels last, every tensor
 * would be transposed and transposed back. But the order in which a value lies in memory is free if only loops of the
 * same graph read it. So a loop that reads a laid-out value out of order is rewritten to read it in order and to store
 * its result likewise, and the readers of that result get the permutation in their maps. It cancels at the next
 * convolution's copy, which is then dropped. */
#include "ir/backend.h"
#include "ir/op.h"

typedef struct {
    tp_operand *operand;
    int node, next;
} Read;

typedef struct {
    int first_read; /* + 1 */
    bool kept;      /* it is wanted, or changed in part, so it must stay where and as it is */
    bool viewed;    /* a call or a gather reads it by its strides */
    bool laid_out;  /* it lies in a convolution's order */
} Value;

typedef struct {
    tp_graph *graph;
    Value *values;
    TP_ARRAY(Read) reads;
} Pass;

static bool find_reads(Pass *pass) {
    const tp_graph *graph = pass->graph;
    for (int s = 0; s < graph->slots.count; s++)
        pass->values[graph->slots.at[s].last].kept |= graph->slots.at[s].wanted;
    for (int v = 0; v < graph->values.count; v++) {
        int base = graph->values.at[v].base;
        if (base >= 0) pass->values[base].kept = pass->values[v].kept = true;
    }
    for (int n = 0; n < graph->nodes.count; n++) {
        const tp_node *node = &graph->nodes.at[n];
        for (int i = 0; i < node->input_count; i++) {
            if (node->operands[i].kind != TP_BUFFER) continue;
            Value *value = &pass->values[node->operands[i].value];
            value->viewed |= node->kind == TP_CALL || (node->kind == TP_GATHER && i == 0);
            if (!TP_PUSH(pass->reads, (Read){&node->operands[i], n, value->first_read})) return false;
            value->first_read = pass->reads.count;
        }
    }
    return true;
}

/* Leaves room for the dimension that the compiler may add. */
static bool compose(const tp_map *outer, const tp_map *inner, tp_map *result) {
    return tp_map_compose(outer, inner, result) && result->rank < TP_MAP_RANK;
}

/* Has the readers of `output` find its element e at moved(e). False, with nothing changed, if one of them cannot, or
 * works on rows, as a reduction does, which were chosen to walk the old order. */
static bool move_readers(Pass *pass, const tp_operand *output, const tp_map *moved) {
    const Value *value = &pass->values[output->value];
    if (value->kept || value->viewed) return false;
    for (int moving = 0; moving < 2; moving++) {
        for (int r = value->first_read; r; r = pass->reads.at[r - 1].next) {
            const Read *read = &pass->reads.at[r - 1];
            tp_map map;
            if (tp_dtype_size(read->operand->dtype) != tp_dtype_size(output->dtype) ||
                !compose(moved, &read->operand->map, &map) ||
                (pass->graph->nodes.at[read->node].cols && tp_map_transposes(&map)))
                return false;
            if (moving) read->operand->map = map;
        }
    }
    return true;
}

static bool is_whole(const tp_graph *graph, const tp_operand *operand) {
    return tp_map_distinct(&operand->map) * tp_dtype_size(operand->dtype) == graph->values.at[operand->value].bytes;
}

/* Finds an input that is a laid-out value in some order, and the map from its elements to the loop's positions. */
static bool find_guide(const Pass *pass, const tp_node *node, tp_map *positions) {
    for (const tp_operand *input = node->operands; input < tp_node_output(node); input++)
        if (input->kind == TP_BUFFER && pass->values[input->value].laid_out && tp_map_invert(&input->map, positions))
            return true;
    return false;
}

/* Makes the node walk its guide and its output in order, if that can be. */
static bool follow(Pass *pass, const tp_node *node) {
    tp_operand *output = tp_node_output(node);
    tp_map positions, maps[TP_MAX_ARITY + 1], moved;
    if (!is_whole(pass->graph, output) || !find_guide(pass, node, &positions)) return false;
    for (int i = 0; i <= node->input_count; i++) {
        maps[i] = node->operands[i].map;
        if (node->operands[i].kind != TP_CONSTANT && !compose(&node->operands[i].map, &positions, &maps[i]))
            return false;
    }
    const tp_map *stored = &maps[node->input_count];
    if (!tp_map_is_identity(stored) && !(tp_map_invert(stored, &moved) && move_readers(pass, output, &moved)))
        return false;
    for (int i = 0; i < node->input_count; i++) node->operands[i].map = maps[i];
    output->map = tp_map_identity(node->count);
    return true;
}

/* Whether the node only widens 16-bit floats, for loops that would do so themselves. */
static bool only_widens(const Pass *pass, const tp_node *node) {
    const tp_operand *input = node->operands, *output = tp_node_output(node);
    const Value *wide = &pass->values[output->value];
    bool widens = (input->dtype == TP_BFLOAT16 || input->dtype == TP_FLOAT16) && output->dtype == TP_FLOAT32;
    for (int r = wide->first_read; r && widens; r = pass->reads.at[r - 1].next) {
        const tp_node *reader = &pass->graph->nodes.at[pass->reads.at[r - 1].node];
        widens = pass->reads.at[r - 1].operand->dtype == TP_FLOAT32 && reader->compute == TP_FLOAT32 &&
                 (reader->kind == TP_MAP || reader->kind == TP_REDUCE);
    }
    return widens;
}

/* If the node now only copies or widens a whole value, its readers take that instead. What goes to memory for several
 * of them is then the narrow value, which still rounds as the cast made it. */
static void drop_copy(Pass *pass, const tp_node *node) {
    const tp_operand *input = node->operands, *output = tp_node_output(node);
    const Value *copy = &pass->values[output->value];
    if (node->op != TP_OP_copy || !is_whole(pass->graph, input) || copy->kept) return;
    bool widens = only_widens(pass, node);
    if (!widens && input->dtype != output->dtype) return;
    if (widens) pass->graph->nodes.at[pass->graph->values.at[input->value].producer].exact = true;
    for (int r = copy->first_read; r; r = pass->reads.at[r - 1].next) {
        tp_operand *operand = pass->reads.at[r - 1].operand;
        operand->value = input->value;
        if (widens) operand->dtype = input->dtype;
    }
}

tp_status tp_graph_follow_layouts(tp_graph *graph) {
    int first = 0;
    while (first < graph->nodes.count &&
           !(graph->nodes.at[first].routine && graph->nodes.at[first].routine->sets_layout))
        first++;
    if (first == graph->nodes.count) return TP_OK;
    Pass pass = {graph, .values = tp_calloc((size_t)graph->values.count, sizeof *pass.values)};
    bool ready = pass.values && find_reads(&pass);
    for (int n = first; ready && n < graph->nodes.count; n++) {
        const tp_node *node = &graph->nodes.at[n];
        bool laid_out = node->kind == TP_CALL     ? node->routine->sets_layout
                        : node->kind == TP_GATHER ? pass.values[node->operands->value].laid_out
                                                  : node->kind == TP_MAP && follow(&pass, node);
        pass.values[tp_node_output(node)->value].laid_out = laid_out;
        if (laid_out && node->kind == TP_MAP) drop_copy(&pass, node);
    }
    free(pass.values);
    free(pass.reads.at);
    return ready ? TP_OK : TP_OUT_OF_MEMORY;
}
