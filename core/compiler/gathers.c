/* Folds a gather of whole rows, such as x[rows], into the loads of the grouped products that read it. If they are all
 * its readers, the gathered matrix is never made: its node is left with no reader, and planning drops it. */
#include "compiler/gathers.h"

#include "ir/backend.h"

bool tp_gathers_rows(const tp_node *node, int64_t rows, int64_t cols) {
    if (node->kind != TP_GATHER) return false;
    const tp_operand *source = node->operands, *index = source + 1, *made = tp_node_output(node);
    return tp_map_is_identity(&made->map) && made->dtype == source->dtype && node->pitch >= cols &&
           tp_map_is_matrix(&source->map, rows, cols, 0, 1) && tp_map_is_matrix(&index->map, rows, cols, 1, 0) &&
           index->kind == TP_BUFFER && index->dtype == TP_INT64;
}

int64_t tp_gather_source_rows(const tp_graph *graph, const tp_node *gather, int64_t cols) {
    const tp_operand *source = gather->operands;
    int64_t elements = graph->values.at[source->value].bytes / tp_dtype_size(source->dtype) - source->map.offset;
    return (elements - cols) / gather->pitch + 1;
}

/* The dimension of a grouped product's input along which its groups lie. */
static int row_axis(const tp_node *call, int input) {
    return 1 + (input == 0 && ((const tp_grouped_settings *)call->settings)->by_depth);
}

/* The gather that makes exactly this input of the call, if the call could do it instead; else NULL. */
static const tp_node *foldable(const tp_graph *graph, const tp_node *call, int input) {
    if (call->kind != TP_CALL || !call->routine->gathers_rows) return NULL;
    const tp_grouped_settings *settings = (const tp_grouped_settings *)call->settings;
    const tp_operand *operand = &call->operands[input];
    if (settings->gathered || input > settings->by_depth) return NULL;
    const tp_node *gather = tp_producer_of(graph, operand->value);
    if (!gather || gather->kind != TP_GATHER || graph->values.at[operand->value].base >= 0) return NULL;

    const tp_operand *source = gather->operands;
    int axis = row_axis(call, input), size = tp_dtype_size(operand->dtype), slot = graph->values.at[source->value].slot;
    int64_t rows = operand->map.size[axis], cols = operand->map.size[3 - axis];
    bool whole = tp_dtype_size(source->dtype) == size && !operand->map.offset && operand->map.stride[axis] == cols &&
                 operand->map.stride[3 - axis] == 1;
    bool aligned =
        (source->map.offset | gather->pitch) * size % 16 == 0 && (slot < 0 || graph->slots.at[slot].alignment == 16);
    if (!whole || !aligned || !tp_gathers_rows(gather, rows, cols)) return NULL;
    return gather->pitch * size <= INT32_MAX && tp_gather_source_rows(graph, gather, cols) < 1 << 30 ? gather : NULL;
}

/* The input becomes all the rows that the source has room for, and the index a further input. */
static tp_status fold(const tp_graph *graph, tp_node *call, int input, const tp_node *gather) {
    size_t count = (size_t)call->input_count + (size_t)call->output_count;
    tp_operand *operands = tp_calloc(count + 1, sizeof *operands);
    if (!operands) return TP_OUT_OF_MEMORY;
    memcpy(operands, call->operands, count * sizeof *operands);
    free(call->operands);
    call->operands = operands;
    operands[count] = operands[count - 1];

    const tp_operand *source = gather->operands;
    tp_operand *index = &operands[call->input_count++], *matrix = &operands[input];
    *index = gather->operands[1];
    index->map.rank = 1;
    int axis = row_axis(call, input);
    matrix->value = source->value;
    matrix->map.offset = source->map.offset;
    matrix->map.size[axis] = tp_gather_source_rows(graph, gather, matrix->map.size[3 - axis]);
    matrix->map.stride[axis] = gather->pitch;
    ((tp_grouped_settings *)call->settings)->gathered = (char)(input + 1);
    return TP_OK;
}

tp_status tp_graph_fold_gathers(tp_graph *graph) {
    bool *in_memory = tp_calloc((size_t)graph->values.count, sizeof *in_memory); /* anyway, where the TMA is faster */
    if (!in_memory) return TP_OUT_OF_MEMORY;
    for (int s = 0; s < graph->slots.count; s++) in_memory[graph->slots.at[s].last] |= graph->slots.at[s].wanted;
    for (const tp_node *node = graph->nodes.at; node < graph->nodes.at + graph->nodes.count; node++) {
        for (int i = 0; node->kind == TP_CALL && i < node->input_count; i++)
            if (node->operands[i].kind == TP_BUFFER) in_memory[node->operands[i].value] |= !foldable(graph, node, i);
    }
    tp_status status = TP_OK;
    for (tp_node *node = graph->nodes.at; node < graph->nodes.at + graph->nodes.count; node++) {
        for (int i = 0; i < node->input_count && !status; i++) {
            const tp_node *gather = foldable(graph, node, i);
            if (gather && !in_memory[node->operands[i].value]) status = fold(graph, node, i, gather);
        }
    }
    free(in_memory);
    return status;
}
