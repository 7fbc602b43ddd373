/* Recording the tape, and what tensors say about their gradients. */
#include "autograd/tape.h"

const tp_gradient_ops *tp_tape_ops;

static int64_t next_sequence = 1, pass_ended_at = 1;
static TP_ARRAY(int) released; /* has room for each token that is held, so that releasing cannot fail */
static int held_tokens;

static bool room_for_token(void) { return TP_RESERVE(released, held_tokens + 1); }

static int take_token(int token) {
    held_tokens += token != 0;
    return token;
}

static void release_token(int token) {
    if (!token) return;
    held_tokens--;
    released.at[released.count++] = token;
}

int tp_released_token(void) { return released.count ? released.at[--released.count] : 0; }

/* ---- Lifetime ---- */

void tp_tape_drop_saved(tp_tape_node *node) {
    node->spent = true;
    for (int i = 0; i < node->saved_count; i++) {
        tp_release(node->saved[i].tensor);
        node->saved[i].tensor = NULL;
    }
}

/* Frees the nodes that this leaves unused in a loop, not by recursion, since a tape can be far deeper than the stack.
 */
void tp_tape_release(tp_tape_node *node) {
    static tp_tape_node *dead;
    static bool sweeping;
    if (!node || --node->references) return;
    node->next_dead = dead;
    dead = node;
    if (node->leaf && node->leaf->leaf == node) node->leaf->leaf = NULL;
    if (sweeping) return;
    for (sweeping = true; dead;) {
        node = dead;
        dead = node->next_dead;
        tp_tape_drop_saved(node);
        for (int i = 0; i < node->input_count; i++) tp_tape_release(node->inputs[i].edge.node);
        for (int i = 0; i < node->hooks.count; i++) release_token(node->hooks.at[i].token);
        release_token(node->token);
        tp_release(node->leaf);
        free(node->hooks.at);
        free(node);
    }
    sweeping = false;
}

static void drop_state(tp_tensor *x) {
    tp_tape_release(x->history.node);
    tp_release(x->grad);
    for (int i = 0; i < x->hooks.count; i++) release_token(x->hooks.at[i]);
    free(x->hooks.at);
}

void tp_tape_install(const tp_gradient_ops *ops) {
    tp_tape_ops = ops;
    tp_drop_autograd_state = drop_state;
}

/* ---- Views ---- */

void tp_tape_link_view(tp_tensor *view, tp_tensor *x) {
    if (!tp_mode.grad) return;
    view->base = tp_retain(x->base ? x->base : x);
    view->rewrites = view->base->rewrites;
}

tp_tape_notes tp_strided_notes(const tp_tensor *x, const tp_layout *view) {
    const tp_layout *whole = &x->layout;
    bool dense = tp_layout_distinct(whole) && tp_layout_span(whole) == tp_numel(x);
    bool inside = view->offset >= whole->offset && view->offset + tp_layout_span(view) <= whole->offset + tp_numel(x);
    return (tp_tape_notes){.layout = *view, .view = dense && inside};
}

tp_status tp_tape_refresh(tp_tensor *x) {
    if (!x->base || x->rewrites == x->base->rewrites) return TP_OK;
    bool was_on = tp_mode.grad;
    tp_mode.grad = true;
    tp_tape_notes notes = tp_strided_notes(x->base, &x->layout);
    tp_tensor *renewed = tp_tape_simple("a view", tp_tape_ops->view_rule, x->base, x, &notes);
    tp_mode.grad = was_on;
    if (renewed) x->rewrites = x->base->rewrites;
    return tp_made(renewed);
}

/* ---- Recording ---- */

tp_tape_node *tp_tape_new_node(int input_count, int saved_count) {
    size_t inputs = (size_t)input_count * sizeof(tp_tape_input), saved = (size_t)saved_count * sizeof(tp_tape_saved);
    tp_tape_node *node = tp_calloc(1, sizeof *node + inputs + saved);
    if (!node) return NULL;
    *node = (tp_tape_node){.references = 1, .input_count = input_count, .output_count = 1, .saved_count = saved_count};
    node->sequence = next_sequence++;
    node->trace = tp_trace_id();
    node->place = tp_mode.place;
    node->inputs = (tp_tape_input *)(node + 1);
    node->saved = (tp_tape_saved *)(node->inputs + input_count);
    return node;
}

void tp_tape_end_pass(void) { pass_ended_at = next_sequence; }

tp_status tp_tape_edge(tp_tensor *x, tp_edge *edge) {
    *edge = (tp_edge){0};
    if (!x) return TP_OK;
    tp_trace_note(x, false);
    TP_TRY(tp_tape_refresh(x));
    if (x->wants_grad && x->first_use < pass_ended_at) x->first_use = next_sequence++;
    if (x->history.node || (x->wants_grad && x->leaf)) {
        *edge = x->history.node ? x->history : (tp_edge){x->leaf, 0};
        edge->node->references++;
    } else if (x->wants_grad) {
        edge->node = x->leaf = tp_tape_new_node(0, 0);
        if (!x->leaf) return TP_OUT_OF_MEMORY;
        x->leaf->sequence = x->leaf->trace = x->leaf->place = 0;
        x->leaf->leaf = tp_retain(x);
        x->leaf->name = "a leaf";
    }
    return TP_OK;
}

bool tp_tape_listens(int count, tp_tensor *const *inputs) {
    for (int i = 0; tp_mode.grad && i < count; i++)
        if (inputs[i] && tp_requires_grad(inputs[i])) return true;
    return false;
}

static int position_of(const tp_tensor *x, int count, tp_tensor *const *list) {
    for (int i = 0; i < count; i++)
        if (list[i] == x) return i;
    return -1;
}

static tp_status fill_node(tp_tape_node *node, const tp_tape_entry *entry, bool with_history) {
    for (int i = 0; i < entry->input_count; i++) {
        TP_TRY(tp_tape_edge(entry->inputs[i], &node->inputs[i].edge));
        if (entry->inputs[i]) node->inputs[i].layout = entry->inputs[i]->layout;
    }
    for (int i = 0; i < entry->saved_count; i++) {
        tp_tensor *x = entry->saved[i];
        if (!x) continue;
        tp_tensor *kept = with_history || !x->storage ? x : tp_detach(x); /* an output must not hold its own node */
        if (!kept) return tp_failure();
        int input = entry->notes && entry->notes->saves_casts ? i : position_of(x, entry->input_count, entry->inputs);
        node->saved[i] =
            (tp_tape_saved){tp_retain(kept), tp_version(x), input, position_of(x, entry->output_count, entry->outputs)};
    }
    return TP_OK;
}

static tp_tape_node *prepare(const tp_tape_entry *entry, bool with_history) {
    tp_tape_node *node = tp_tape_new_node(entry->input_count, entry->saved_count);
    if (!node) return NULL;
    if (fill_node(node, entry, with_history)) return tp_tape_release(node), NULL;
    node->sequence = next_sequence++; /* after the nodes that renewing a view has made */
    node->name = entry->name;
    node->rule = entry->rule;
    node->output_count = entry->output_count;
    if (entry->notes) node->notes = *entry->notes;
    return node;
}

tp_tape_node *tp_tape_prepare(const tp_tape_entry *entry) { return prepare(entry, false); }

void tp_tape_attach(tp_tape_node *node, tp_tensor *const *outputs) {
    for (int i = 0; i < node->output_count; i++) {
        tp_tensor *y = outputs[i];
        if (!tp_dtype_is_float(y->layout.dtype)) continue;
        node->references++;
        tp_tape_release(y->history.node);
        y->history = (tp_edge){node, i};
    }
    tp_tape_release(node);
}

tp_status tp_tape_record(const tp_tape_entry *entry) {
    if (!tp_tape_listens(entry->input_count, entry->inputs)) return TP_OK;
    tp_tape_node *node = prepare(entry, false);
    if (!node) return tp_failure();
    tp_tape_attach(node, entry->outputs);
    return TP_OK;
}

tp_tensor *tp_tape_simple(const char *name, tp_gradient_rule *rule, tp_tensor *x, tp_tensor *y,
                          const tp_tape_notes *notes) {
    if (!y || !tp_tape_listens(1, &x)) return y;
    tp_tape_node *node = prepare(&(tp_tape_entry){name, rule, 1, 1, 0, &x, &y, NULL, notes}, false);
    if (!node) return NULL;
    node->notes.second_order = true;
    tp_tape_attach(node, &y);
    return y;
}

tp_status tp_record_custom(tp_custom_node *custom) {
    if (!room_for_token()) return TP_OUT_OF_MEMORY;
    tp_tape_node *node = NULL;
    if ((custom->recompute && tp_mode.grad) || tp_tape_listens(custom->input_count, custom->inputs)) {
        node = prepare(&(tp_tape_entry){"a custom op", NULL, custom->input_count, custom->output_count,
                                        custom->saved_count, custom->inputs, custom->outputs, custom->saved, NULL},
                       custom->recompute);
        if (!node) return tp_failure();
        node->recomputes = custom->recompute;
    }
    for (int i = 0; i < custom->output_count; i++) {
        tp_tensor *alias = tp_detach(custom->outputs[i]);
        if (!alias) return tp_tape_release(node), tp_failure();
        custom->outputs[i] = alias;
    }
    if (!node) return release_token(take_token(custom->token)), TP_OK;
    node->token = take_token(custom->token);
    tp_tape_attach(node, custom->outputs);
    return TP_OK;
}

tp_status tp_add_hook(tp_tensor *x, int token) {
    if (!tp_given("register_hook", x)) return tp_failure();
    if (!tp_requires_grad(x)) return tp_fail(TP_INVALID, "register_hook: the tensor does not require gradients");
    TP_TRY(tp_tape_refresh(x));
    if (!room_for_token()) return TP_OUT_OF_MEMORY;
    bool added = x->history.node ? TP_PUSH(x->history.node->hooks, (tp_tape_hook){token, x->history.output})
                                 : TP_PUSH(x->hooks, token);
    if (added) take_token(token);
    return added ? TP_OK : TP_OUT_OF_MEMORY;
}

/* ---- Tensors' gradients ---- */

bool tp_requires_grad(tp_tensor *x) {
    tp_trace_note(x, false);
    return tp_needs_grad(x);
}

tp_status tp_set_requires_grad(tp_tensor *x, bool on) {
    if (!tp_given("requires_grad", x)) return tp_failure();
    if (on && !tp_dtype_is_float(x->layout.dtype))
        return tp_fail(TP_INVALID, "requires_grad: only floating tensors have gradients, not %s",
                       tp_dtype_name(x->layout.dtype));
    if (!tp_is_leaf(x))
        return on ? TP_OK : tp_fail(TP_INVALID, "requires_grad: this tensor is a result of ops; use detach");
    x->wants_grad = on;
    if (on) { /* its own views lead back to it from now on */
        tp_release(x->base);
        x->base = NULL;
    }
    return TP_OK;
}

tp_tensor *tp_grad(tp_tensor *x) {
    tp_trace_note(x, true);
    return x->grad;
}

tp_status tp_set_grad(tp_tensor *x, tp_tensor *grad) {
    if (!tp_given("grad", x) || (grad && (!tp_given("grad", grad) || !tp_same_device("grad", x, grad))))
        return tp_failure();
    if (grad && (!tp_layout_same_shape(&x->layout, &grad->layout) || x->layout.dtype != grad->layout.dtype))
        return tp_fail(TP_INVALID, "grad: the tensor is %s %s, but the gradient is %s %s",
                       tp_dtype_name(x->layout.dtype), TP_SHAPE_TEXT(x), tp_dtype_name(grad->layout.dtype),
                       TP_SHAPE_TEXT(grad));
    if (grad && (grad == x || tp_requires_grad(grad))) TP_TRY(tp_made(grad = tp_detach(grad)));
    tp_trace_note(x, true);
    tp_retain(grad);
    tp_release(x->grad);
    x->grad = grad;
    return TP_OK;
}
