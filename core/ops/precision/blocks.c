/* The ops that block formats are built from, beside ordinary ones. */
#include "ops/ops.h"

/* The matrix is symmetric. */
static tp_status hadamard_gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    (void)node;
    return tp_made(results[0] = tp_hadamard(grads[0]));
}

tp_tensor *tp_hadamard(tp_tensor *x) {
    if (!tp_given("hadamard", x)) return NULL;
    const tp_layout *from = &x->layout;
    int64_t size = from->rank ? from->shape[from->rank - 1] : 0;
    if (!tp_dtype_is_float(from->dtype) || (size != 1 && !tp_is_short_run(size)))
        return tp_refuse("hadamard: needs floats whose last size is a power of two up to %d, got %s %s", TP_LONGEST_RUN,
                         tp_dtype_name(from->dtype), TP_SHAPE_TEXT(x));
    if (size == 1) return tp_clone(x);
    tp_layout layout = tp_layout_dense(from, from->dtype);
    tp_tensor *y = tp_result(&layout);
    if (!y) return NULL;
    tp_operand operands[] = {tp_operand_of(x, from), tp_operand_of(y, &layout)};
    tp_node node = {TP_HADAMARD,          .compute = tp_dtype_compute(from->dtype),
                    .count = tp_numel(x), .cols = size,
                    .input_count = 1,     .output_count = 1,
                    .operands = operands};
    if (node.count && tp_emit(from->device, &node)) return NULL;
    return tp_tape_simple("hadamard", hadamard_gradient, x, y, NULL);
}

tp_tensor *tp_permuted_copy(tp_tensor *x, const int *order) {
    tp_tensor *view = tp_permute(tp_detach(x), order);
    if (!view) return NULL;
    tp_layout layout = tp_layout_dense(&view->layout, view->layout.dtype);
    layout.stored = view->layout.stored;
    tp_tensor *y = tp_result(&layout);
    if (!y) return NULL;
    int inverse[TP_MAX_RANK];
    for (int d = 0; d < layout.rank; d++) inverse[order[d]] = d;
    layout = tp_layout_permuted(&layout, inverse);
    tp_operand operands[] = {tp_operand_of(x, &x->layout), tp_operand_of(y, &layout)};
    tp_node node = {TP_MAP,
                    TP_OP_copy,
                    tp_dtype_compute(layout.stored),
                    tp_numel(x),
                    .input_count = 1,
                    .output_count = 1,
                    .operands = operands};
    return node.count && tp_emit(layout.device, &node) ? NULL : y;
}

/* ---- The parts of a concatenation ---- */

/* The node that made `value` by copying into the columns of the matrix that end at `end`; else NULL. */
static const tp_node *last_part(const tp_graph *graph, int value, const tp_layout *matrix, int64_t end) {
    int producer = value < 0 ? -1 : graph->values.at[value].producer;
    const tp_node *node = producer < 0 ? NULL : &graph->nodes.at[producer];
    if (!node || !node->disjoint || node->cast || node->input_count != 1 || node->operands->kind != TP_BUFFER)
        return NULL;
    tp_layout part = *matrix;
    part.shape[1] = node->count / part.shape[0];
    part.offset = end - part.shape[1];
    tp_map map = tp_map_of(&part);
    const tp_operand *output = tp_node_output(node);
    return output->dtype == matrix->stored && tp_map_equal(&output->map, &map) ? node : NULL;
}

/* What the node copied, as a matrix. The storage that held it may be gone, so a new one stands for its value. */
static tp_tensor *source_of(tp_graph *graph, tp_node node, const tp_layout *matrix) {
    tp_operand source = node.operands[0];
    int64_t length = graph->values.at[source.value].bytes / tp_dtype_size(source.dtype);
    tp_tensor *held = tp_empty(1, &length, source.dtype, matrix->device);
    int64_t shape[] = {matrix->shape[0], node.count / matrix->shape[0]};
    tp_tensor *y = held ? tp_empty(2, shape, source.dtype, matrix->device) : NULL;
    if (!y) return NULL;
    graph->slots.at[tp_graph_find(graph, held->storage)].last = source.value;
    source.storage = held->storage;
    node.operands = (tp_operand[]){source, tp_operand_of(y, &y->layout)};
    node.disjoint = false;
    return tp_emit(matrix->device, &node) ? NULL : y;
}

tp_status tp_column_parts(tp_tensor *x, int *count, tp_tensor **parts) {
    if (!tp_given("parts", x)) return tp_failure();
    const tp_layout *matrix = &x->layout;
    tp_graph *graph = tp_open_graph();
    int room = *count, slot = graph ? tp_graph_find(graph, x->storage) : -1, found = 0;
    *count = 0;
    if (slot < 0 || matrix->rank != 2 || matrix->offset || matrix->stored != matrix->dtype || !tp_numel(x))
        return TP_OK;
    int64_t end = matrix->shape[1];
    for (int value = graph->slots.at[slot].last; end > 0; value = graph->values.at[value].base, found++) {
        const tp_node *node = last_part(graph, value, matrix, end);
        if (!node || found == room) return TP_OK;
        end -= node->count / matrix->shape[0];
    }
    for (int i = found - 1, value = graph->slots.at[slot].last; i >= 0; i--, value = graph->values.at[value].base)
        TP_TRY(tp_made(parts[i] = source_of(graph, graph->nodes.at[graph->values.at[value].producer], matrix)));
    *count = found;
    return TP_OK;
}
