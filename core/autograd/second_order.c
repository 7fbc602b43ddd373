/* What a pass with create_graph needs: saved tensors that have their history again, and dead ends for whatever was
 * computed without recording, so that a second derivative is either whole or an error. */
#include "autograd/tape.h"

static tp_status pass_through(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    (void)node;
    results[0] = grads[0];
    return TP_OK;
}

static tp_status refuse(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    (void)grads, (void)results;
    const char *label = tp_place_label(node->place);
    return tp_fail(TP_INVALID, "backward: %s%sno second derivative through %s", label, *label ? ": " : "", node->name);
}

/* An alias of `x` whose history is `edge`. */
static tp_tensor *leading_to(tp_tensor *x, tp_edge edge) {
    tp_tensor *y = tp_detach(x);
    if (!y) return NULL;
    edge.node->references++;
    y->history = edge;
    return y;
}

/* The same for output 0 of a new node, which it takes over. */
static tp_tensor *made_by(tp_tensor *x, tp_tape_node *node) {
    tp_tensor *y = leading_to(x, (tp_edge){node, 0});
    tp_tape_release(node);
    return y;
}

tp_tensor *tp_tape_dead_end(const tp_tape_node *origin, const char *what, tp_tensor *x) {
    tp_tape_node *node = tp_tape_new_node(0, 0);
    if (!node) return NULL;
    node->name = what;
    node->place = origin->place;
    node->rule = refuse;
    return made_by(x, node);
}

/* `x` is a cast of `input`. A node between them gives the gradient the input's dtype again. */
static tp_tensor *cast_of(tp_tensor *x, const tp_tape_input *input) {
    tp_tape_node *node = tp_tape_new_node(1, 0);
    if (!node) return NULL;
    node->name = "to";
    node->rule = pass_through;
    node->notes.second_order = true;
    node->inputs[0] = *input;
    input->edge.node->references++;
    return made_by(x, node);
}

tp_tensor *tp_saved_with_history(tp_tape_node *node, int index) {
    const tp_tape_saved *saved = &node->saved[index];
    tp_tensor *x = saved->tensor;
    if (node->recomputes || !x->storage || !tp_dtype_is_float(x->layout.dtype)) return x;
    if (saved->input >= 0) {
        const tp_tape_input *input = &node->inputs[saved->input];
        if (!input->edge.node) return x;
        return input->layout.dtype == x->layout.dtype ? leading_to(x, input->edge) : cast_of(x, input);
    }
    if (saved->output >= 0) return leading_to(x, (tp_edge){node, saved->output});
    return tp_tape_dead_end(node, "a tensor that a custom op saved, and that is neither its argument nor its result",
                            x);
}

static tp_status run_unrecorded(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    tp_mode.grad = false;
    tp_status status = node->rule(node, grads, results);
    tp_mode.grad = true;
    for (int i = 0; i < node->input_count && !status; i++)
        if (results[i]) status = tp_made(results[i] = tp_tape_dead_end(node, node->name, results[i]));
    return status;
}

tp_status tp_record_rule(tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    if (!node->notes.second_order) return run_unrecorded(node, grads, results);
    tp_tape_node shown = *node; /* the rule sees this copy, so that the node never holds its own outputs */
    shown.saved = tp_calloc((size_t)node->saved_count, sizeof *shown.saved);
    tp_status status = shown.saved ? TP_OK : TP_OUT_OF_MEMORY;
    for (int i = 0; i < node->saved_count && !status; i++)
        if (tp_saved(node, i)) status = tp_made(shown.saved[i].tensor = tp_saved_with_history(node, i));
    if (!status) status = node->rule(&shown, grads, results);
    free(shown.saved);
    return status;
}
