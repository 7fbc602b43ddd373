/* Gradients for the tensors that a lambda reads: finds where its history leaves it, and cuts it there. */
#include "compiler/lambda.h"

#include "ops/ops.h"

typedef struct {
    const tp_tape_node *parameter;
    int64_t first; /* no node before this one is the lambda's */
    int count;
    tp_tensor **sources, **elements, **positions;
    tp_table inside; /* from a node to 1 + whether it is inside */
} Cuts;

static bool is_lookup(const tp_tape_node *node) {
    return node->rule && !strcmp(node->name, "gather") && tp_layout_count(&node->inputs->layout) > 1;
}

/* Replaces an edge out of the lambda by one to a new leaf. A lookup goes with it, since its gradient is a scatter. */
static tp_status cut(Cuts *cuts, tp_tape_input *input, bool lookup) {
    if (cuts->count == TP_LAMBDA_SOURCES)
        return tp_fail(TP_INVALID, "it reads tensors that need gradients in over %d places", cuts->count);
    tp_tape_node *node = input->edge.node;
    const tp_tape_input *outside = lookup ? node->inputs : input;
    tp_layout whole = tp_layout_dense(&outside->layout, outside->layout.dtype);
    tp_layout one = tp_layout_dense(&input->layout, input->layout.dtype);
    tp_tensor *source = tp_result(&whole), *element = tp_result(&one);
    tp_tensor *position = lookup ? tp_binary(mul, tp_saved(node, 0), tp_integer(whole.strides[node->notes.dim]))
                                 : tp_full_like(&one, 0, TP_INT64);
    if (!source || !element || !position) return tp_failure();
    source->history = outside->edge;
    source->history.node->references++;
    element->wants_grad = true;
    tp_edge edge;
    TP_TRY(tp_tape_edge(element, &edge));
    input->edge = edge;
    tp_tape_release(node);
    cuts->sources[cuts->count] = source, cuts->elements[cuts->count] = element;
    cuts->positions[cuts->count++] = position;
    return TP_OK;
}

/* A node is inside if its rule depends on the parameters, or leads to one that does. Any other is the same linear map
 * at every position, so the gradient can be summed over the positions before it gets there. */
static tp_status visit(Cuts *cuts, tp_tape_node *node, bool *inside) {
    *inside = node == cuts->parameter;
    if (!node || node->sequence <= cuts->first) return TP_OK;
    tp_hash key = tp_hash_of((uint64_t)node->sequence);
    uintptr_t known = tp_table_get(&cuts->inside, key);
    if (known) return *inside = known > 1, TP_OK;
    for (int i = 0; i < node->saved_count; i++)
        *inside |= tp_saved(node, i) && tp_lambda_owns(tp_saved(node, i)->storage);
    bool below = false;
    for (int i = 0; i < node->input_count; i++) {
        TP_TRY(visit(cuts, node->inputs[i].edge.node, &below));
        *inside |= below;
    }
    for (int i = 0; *inside && !is_lookup(node) && i < node->input_count; i++) {
        tp_tape_node *next = node->inputs[i].edge.node;
        TP_TRY(visit(cuts, next, &below));
        if (next && (!below || is_lookup(next))) TP_TRY(cut(cuts, &node->inputs[i], below));
    }
    return tp_table_put(&cuts->inside, key, 1 + (uintptr_t)*inside);
}

tp_status tp_lambda_cut(tp_tensor *y, tp_tensor *parameter, tp_tensor **sources, tp_tensor **elements,
                        tp_tensor **positions) {
    if (!tp_given("lambda", y) || !tp_given("lambda", parameter)) return tp_failure();
    for (int i = 0; i < TP_LAMBDA_SOURCES; i++) sources[i] = elements[i] = positions[i] = NULL;
    if (!parameter->history.node) return tp_fail(TP_INVALID, "lambda: the parameter has no history");
    Cuts cuts = {parameter->history.node, parameter->history.node->sequence, 0, sources, elements,
                 .positions = positions};
    bool inside = false;
    tp_status status = visit(&cuts, y->history.node, &inside);
    free(cuts.inside.slots);
    return status;
}
