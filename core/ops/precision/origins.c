/* Finds what the graph being recorded made a matrix from, so that a recipe can work on that instead. */
#include "compiler/gathers.h"
#include "ops/ops.h"

/* The value of a plain matrix in the open graph, or -1. */
static int value_of(const tp_graph *graph, const tp_tensor *x) {
    const tp_layout *matrix = &x->layout;
    int slot = graph ? tp_graph_find(graph, x->storage) : -1;
    bool plain = matrix->rank == 2 && !matrix->offset && matrix->stored == matrix->dtype && tp_numel(x);
    return slot >= 0 && plain ? graph->slots.at[slot].last : -1;
}

/* What a node reads as `source`, as a tensor of this shape. The storage that held it may be gone, so a new one stands
 * for its value. */
static tp_tensor *tensor_of(tp_graph *graph, tp_operand source, int rank, const int64_t *shape, tp_device device) {
    int64_t length = graph->values.at[source.value].bytes / tp_dtype_size(source.dtype);
    tp_tensor *held = tp_empty(1, &length, source.dtype, device);
    tp_tensor *y = held ? tp_empty(rank, shape, source.dtype, device) : NULL;
    if (!y) return NULL;
    graph->slots.at[tp_graph_find(graph, held->storage)].last = source.value;
    source.storage = held->storage;
    return tp_emit_copy(y, &y->layout, source, false) ? NULL : y;
}

/* ---- The parts of a concatenation ---- */

/* The node that made `value` by copying into the columns of the matrix that end at `end`; else NULL. */
static const tp_node *last_part(const tp_graph *graph, int value, const tp_layout *matrix, int64_t end) {
    const tp_node *node = tp_producer_of(graph, value);
    if (!node || !node->disjoint || node->cast || node->input_count != 1 || node->operands->kind != TP_BUFFER)
        return NULL;
    tp_layout part = *matrix;
    part.shape[1] = node->count / part.shape[0];
    part.offset = end - part.shape[1];
    tp_map map = tp_map_of(&part);
    const tp_operand *output = tp_node_output(node);
    return output->dtype == matrix->stored && tp_map_equal(&output->map, &map) ? node : NULL;
}

tp_status tp_column_parts(tp_tensor *x, int *count, tp_tensor **parts) {
    if (!tp_given("parts", x)) return tp_failure();
    const tp_layout *matrix = &x->layout;
    tp_graph *graph = tp_open_graph();
    int room = *count, whole = value_of(graph, x), found = 0;
    *count = 0;
    int64_t end = matrix->shape[1];
    for (int value = whole; whole >= 0 && end > 0; value = graph->values.at[value].base, found++) {
        const tp_node *node = last_part(graph, value, matrix, end);
        if (!node || found == room) return TP_OK;
        end -= node->count / matrix->shape[0];
    }
    for (int i = found - 1, value = whole; i >= 0; i--, value = graph->values.at[value].base) {
        const tp_node *node = tp_producer_of(graph, value);
        int64_t shape[] = {matrix->shape[0], node->count / matrix->shape[0]};
        TP_TRY(tp_made(parts[i] = tensor_of(graph, node->operands[0], 2, shape, matrix->device)));
    }
    *count = found;
    return TP_OK;
}

/* ---- The rows of a gather ---- */

/* Whether the node is where(kept, rows, 0), with one `kept` for each row. */
static bool masks_rows(const tp_node *node, const tp_layout *matrix) {
    if (node->kind != TP_MAP || node->op != TP_OP_where) return false;
    const tp_operand *kept = node->operands, *rows = kept + 1, *other = kept + 2;
    return kept->kind == TP_BUFFER && tp_map_is_matrix(&kept->map, matrix->shape[0], matrix->shape[1], 1, 0) &&
           rows->kind == TP_BUFFER && rows->dtype == matrix->dtype && tp_map_is_identity(&rows->map) &&
           other->kind == TP_CONSTANT && !other->number.whole && tp_map_is_identity(&tp_node_output(node)->map);
}

static tp_operand first_column(tp_operand operand) {
    operand.map.rank = 1;
    return operand;
}

tp_status tp_row_origin(tp_tensor *x, tp_tensor **origin) {
    if (!tp_given("rows", x)) return tp_failure();
    const tp_layout *matrix = &x->layout;
    tp_graph *graph = tp_open_graph();
    const tp_node *last = tp_is_contiguous(x) ? tp_producer_of(graph, value_of(graph, x)) : NULL;
    bool masked = last && masks_rows(last, matrix);
    const tp_node *gather = masked ? tp_producer_of(graph, last->operands[1].value) : last;
    if (!gather || !tp_gathers_rows(gather, matrix->shape[0], matrix->shape[1]) ||
        gather->operands->dtype != matrix->dtype)
        return TP_OK;
    int64_t shape[] = {tp_gather_source_rows(graph, gather, matrix->shape[1]), matrix->shape[1]};
    if (shape[0] >= matrix->shape[0]) return TP_OK;
    tp_operand source = gather->operands[0], index = first_column(gather->operands[1]);
    tp_operand kept = first_column(last->operands[0]);
    tp_layout rows = {.rank = 2, .shape = {shape[0], shape[1]}, .strides = {gather->pitch, 1}};
    rows.offset = source.map.offset;
    source.map = tp_map_of(&rows);
    TP_TRY(tp_made(origin[0] = tensor_of(graph, source, 2, shape, matrix->device)));
    TP_TRY(tp_made(origin[1] = tensor_of(graph, index, 1, matrix->shape, matrix->device)));
    return masked ? tp_made(origin[2] = tensor_of(graph, kept, 1, matrix->shape, matrix->device)) : TP_OK;
}
