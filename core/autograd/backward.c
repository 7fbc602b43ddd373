/* The backward pass. Nodes wait in a heap by sequence number, latest first, so each has its whole gradient when its
 * turn comes, and the leaves come last. A turn changes nothing until its ops have run, so it can be repeated. */
#include "autograd/tape.h"
#include "compiler/body.h"

typedef struct {
    tp_tape_node *node; /* counted */
    int64_t turn, arrival;
    int hooks_done;
    tp_tensor *grads[]; /* counted, one per output */
} Waiting;

typedef struct {
    tp_edge edge; /* counted */
    tp_tensor *grad;
    int next; /* the position + 1 of another on the same node, or 0 */
} Target;

struct tp_backward {
    bool retain_graph, create_graph, early_leaves;
    int64_t arrivals;
    TP_ARRAY(Waiting *) heap;
    tp_table waiting; /* by node */
    TP_ARRAY(Target) targets;
    int64_t earliest;            /* the least sequence number among the targets; nodes before it cannot lead to one */
    tp_table first_target;       /* by node: the position + 1 of the first in its list */
    Waiting *current;            /* off the heap and having its turn */
    int hooked;                  /* during a hook's pause, the output that it is for; else -1 */
    bool handed_over;            /* the current node is custom, and has paused */
    TP_ARRAY(tp_tensor *) saved; /* counted: what the pause lends */
    TP_ARRAY(bool) wanted;
};

static tp_hash key_of(const tp_tape_node *node) { return tp_hash_of((uintptr_t)node); }

/* ---- The heap ---- */

static bool precedes(const Waiting *a, const Waiting *b) {
    return a->turn != b->turn ? a->turn > b->turn : a->arrival < b->arrival;
}

static Waiting *waiting_for(tp_backward *pass, tp_tape_node *node) {
    Waiting *entry = (Waiting *)tp_table_get(&pass->waiting, key_of(node)); /* NOLINT(performance-no-int-to-ptr) */
    if (entry) return entry;
    entry = tp_calloc(1, sizeof *entry + (size_t)node->output_count * sizeof(tp_tensor *));
    if (!entry || !TP_RESERVE(pass->heap, 1) || tp_table_put(&pass->waiting, key_of(node), (uintptr_t)entry))
        return free(entry), NULL;
    int64_t turn = node->leaf && pass->early_leaves ? node->leaf->first_use : node->sequence;
    *entry = (Waiting){node, turn, pass->arrivals++, 0};
    node->references++;
    int at = pass->heap.count++;
    for (; at && precedes(entry, pass->heap.at[(at - 1) / 2]); at = (at - 1) / 2)
        pass->heap.at[at] = pass->heap.at[(at - 1) / 2];
    return pass->heap.at[at] = entry;
}

static Waiting *take_next(tp_backward *pass) {
    Waiting **heap = pass->heap.at, *first = heap[0], *last = heap[--pass->heap.count];
    int at = 0;
    for (int child = 1; child < pass->heap.count; child = 2 * at + 1) {
        child += child + 1 < pass->heap.count && precedes(heap[child + 1], heap[child]);
        if (!precedes(heap[child], last)) break;
        heap[at] = heap[child];
        at = child;
    }
    heap[at] = last;
    tp_table_remove(&pass->waiting, key_of(first->node));
    return first;
}

static void discard(Waiting *entry) {
    if (!entry) return;
    for (int i = 0; i < entry->node->output_count; i++) tp_release(entry->grads[i]);
    tp_tape_release(entry->node);
    free(entry);
}

/* ---- Passing gradients on ---- */

typedef struct {
    tp_tensor **place;
    tp_tensor *total; /* counted */
} Delivery;

/* Adds `grad` to the gradient that waits at `input`'s edge: to all of it, or to the part that is `view`. */
static tp_status deliver(tp_backward *pass, const tp_tape_input *input, const tp_layout *view, tp_tensor *grad,
                         Delivery *undo) {
    Waiting *entry = waiting_for(pass, input->edge.node);
    if (!entry) return tp_failure();
    tp_tensor **place = &entry->grads[input->edge.output];
    grad =
        view ? tp_tape_ops->add_to_view(*place, &input->layout, view, grad) : tp_tape_ops->sum_to(grad, &input->layout);
    if (grad && *place && !view) grad = tp_tape_ops->add(*place, grad);
    if (!grad) return tp_failure();
    *undo = (Delivery){place, *place};
    *place = tp_retain(grad);
    return TP_OK;
}

/* A view is small if the tensor that it comes from has more than SMALL_BY times its elements. That tensor's gradient is
 * laid out like the tensor, so it must not have more than SPARSEST places for each element. */
enum { SMALL_BY = 4, SPARSEST = 16 };

/* Whether `input` was made by a view whose gradient nobody asks for. */
static bool can_skip(const tp_backward *pass, const tp_tape_input *input, int64_t trace) {
    const tp_tape_node *node = input->edge.node;
    return node->notes.view && node->trace == trace && tp_layout_equal(&node->notes.layout, &input->layout) &&
           !node->hooks.count && !tp_table_get(&pass->first_target, key_of(node));
}

/* If the node makes a small view, the tensor that it comes from, through any views between; else NULL. Its gradient is
 * added there in place, so that x[t] in a loop costs a row each time, where the rules would make all of x. */
static const tp_tape_input *source_of_small_view(const tp_backward *pass, const tp_tape_node *node) {
    const tp_layout *view = &node->notes.layout;
    if (!node->notes.view || pass->create_graph || !tp_layout_count(view) || !tp_layout_distinct(view)) return NULL;
    const tp_tape_input *source = NULL;
    for (const tp_tape_input *input = node->inputs;; input = input->edge.node->inputs) {
        int64_t count = tp_layout_count(&input->layout);
        if (count > SMALL_BY * tp_layout_count(view) && tp_layout_distinct(&input->layout) &&
            tp_layout_span(&input->layout) <= SPARSEST * count)
            source = input;
        if (!can_skip(pass, input, node->trace)) return source;
    }
}

static tp_status apply_rule(tp_backward *pass, const Waiting *entry, tp_tensor **results, Delivery *undo) {
    tp_tape_node *node = entry->node;
    const tp_tape_input *source = source_of_small_view(pass, node);
    if (source) return deliver(pass, source, &node->notes.layout, entry->grads[0], undo);
    TP_TRY(pass->create_graph ? tp_record_rule(node, entry->grads, results) : node->rule(node, entry->grads, results));
    for (int i = 0; i < node->input_count; i++)
        if (tp_wanted(node, i) && results[i]) TP_TRY(deliver(pass, &node->inputs[i], NULL, results[i], &undo[i]));
    return TP_OK;
}

/* Gives `entry` its turn or, with none, delivers `given` to `input`: as one fused region, and all or nothing. */
static tp_status pass_on(tp_backward *pass, const Waiting *entry, const tp_tape_input *input, tp_tensor *given) {
    int count = entry ? entry->node->input_count : 1;
    tp_tensor **results = tp_calloc((size_t)count, sizeof(tp_tensor *));
    Delivery *undo = tp_calloc((size_t)count, sizeof *undo);
    if (!results || !undo) return free(results), free(undo), TP_OUT_OF_MEMORY;
    tp_mode_set modes = tp_mode;
    tp_mode.grad = pass->create_graph;
    tp_mode.autocast = -1;
    if (entry) tp_mode.place = entry->node->place;
    size_t scope = tp_scope_begin();
    tp_fuse_begin();
    tp_status status = entry ? apply_rule(pass, entry, results, undo) : deliver(pass, input, NULL, given, undo);
    status = tp_fuse_finish(scope, status);
    tp_mode = modes;
    for (int i = count - 1; i >= 0; i--) {
        if (!undo[i].place) continue;
        tp_release(status ? *undo[i].place : undo[i].total);
        if (status) *undo[i].place = undo[i].total;
    }
    free(results);
    free(undo);
    return status;
}

/* A gradient from outside, as the pass takes it: with its history only under create_graph. */
static tp_tensor *taken(const tp_backward *pass, tp_tensor *grad) {
    return pass->create_graph ? grad : tp_detach(grad);
}

static tp_status check_fit(const char *what, const tp_layout *layout, tp_tensor *grad) {
    if (!tp_given("backward", grad)) return tp_failure();
    if (tp_layout_same_shape(layout, &grad->layout) && layout->device == grad->layout.device) return TP_OK;
    return tp_fail(TP_INVALID, "backward: %s is %s on %s, but its tensor is %s on %s", what, TP_SHAPE_TEXT(grad),
                   tp_device_name(grad->layout.device), tp_shape_text(layout->rank, layout->shape),
                   tp_device_name(layout->device));
}

tp_status tp_backward_seed(tp_backward *pass, tp_tensor *x, tp_tensor *grad) {
    if (!tp_given("backward", x)) return tp_failure();
    if (!tp_requires_grad(x))
        return tp_fail(TP_INVALID, "backward: the tensor does not depend on any that requires gradients");
    if (!grad && tp_numel(x) != 1)
        return tp_fail(TP_INVALID, "backward: a tensor of shape %s needs its gradient as an argument",
                       TP_SHAPE_TEXT(x));
    if (!grad) grad = tp_tape_ops->full_like(&x->layout, 1, x->layout.dtype);
    TP_TRY(check_fit("the gradient", &x->layout, grad));
    tp_tape_input input = {.layout = x->layout};
    TP_TRY(tp_tape_edge(x, &input.edge));
    grad = taken(pass, grad);
    tp_status status = grad ? pass_on(pass, NULL, &input, grad) : tp_failure();
    tp_tape_release(input.edge.node);
    return status;
}

tp_status tp_backward_answer(tp_backward *pass, int input, tp_tensor *grad) {
    Waiting *entry = pass->current;
    if (entry && pass->hooked >= 0) {
        tp_tensor **place = &entry->grads[pass->hooked];
        TP_TRY(check_fit("a hook's result", &(*place)->layout, grad));
        TP_TRY(tp_made(grad = tp_tape_ops->cast(taken(pass, grad), (*place)->layout.dtype)));
        tp_release(*place);
        *place = tp_retain(grad);
        return TP_OK;
    }
    if (!entry || !pass->handed_over || input < 0 || input >= entry->node->input_count)
        return tp_fail(TP_INVALID, "backward: no such gradient was asked for");
    const tp_tape_input *target = &entry->node->inputs[input];
    if (!target->edge.node) return TP_OK;
    TP_TRY(check_fit("a custom op's gradient", &target->layout, grad));
    grad = pass->create_graph && !tp_requires_grad(grad)
               ? tp_tape_dead_end(entry->node,
                                  "a custom op or a compiled function whose backward is not recorded. A compiled "
                                  "function has one when tp.grad is called inside it",
                                  grad)
               : taken(pass, grad);
    return grad ? pass_on(pass, NULL, target, grad) : tp_failure();
}

/* ---- One node's turn ---- */

static tp_status check_node(const tp_tape_node *node) {
    const char *label = tp_place_label(node->place), *colon = *label ? ": " : "";
    if (node->spent && node->saved_count)
        return tp_fail(TP_INVALID, "backward: an earlier pass freed what %s saved; give it {retain_graph = true}",
                       node->name);
    if (tp_tracing() && node->trace != tp_trace_id())
        return tp_fail(TP_INVALID, "backward: a compiled function cannot differentiate %s, which ran outside it",
                       node->name);
    for (int i = 0; i < node->saved_count; i++) {
        const tp_tensor *x = tp_saved(node, i);
        if (x && tp_version(x) != node->saved[i].version)
            return tp_fail(TP_INVALID, "backward: %s%s%s needs a tensor of shape %s that was since changed in place",
                           label, colon, node->name, TP_SHAPE_TEXT(x));
    }
    return TP_OK;
}

/* Adds to a leaf's .grad, which always has a row-major storage of its own. */
static tp_status accumulate(tp_tensor *leaf, tp_tensor *grad) {
    tp_mode_set modes = tp_mode;
    tp_mode.grad = false;
    size_t scope = tp_scope_begin();
    tp_tensor *old = tp_grad(leaf);
    bool own = grad->references == 1 && grad->storage->references == 1 && tp_is_contiguous(grad) &&
               grad->storage->bytes == tp_numel(grad) * tp_dtype_size(grad->layout.dtype);
    if (!old && !own) grad = tp_tape_ops->clone(grad);
    tp_status status = !grad ? tp_failure() : old ? tp_tape_ops->add_in_place(old, grad) : tp_set_grad(leaf, grad);
    tp_scope_end(scope);
    tp_mode = modes;
    return status;
}

/* The token of the entry's next hook, or 0. */
static int next_hook(tp_backward *pass, Waiting *entry) {
    const tp_tape_node *node = entry->node;
    if (node->leaf && !node->leaf->traced && tp_trace_forked()) return 0; /* the eager pass outside runs them */
    while (entry->hooks_done < (node->leaf ? node->leaf->hooks.count : node->hooks.count)) {
        int at = entry->hooks_done++;
        tp_tape_hook hook = node->leaf ? (tp_tape_hook){node->leaf->hooks.at[at], 0} : node->hooks.at[at];
        if (!entry->grads[hook.output]) continue;
        pass->hooked = hook.output;
        return hook.token;
    }
    return 0;
}

/* Gives the entry's gradients to the inputs of tp.grad that they belong to. */
static void serve_targets(tp_backward *pass, const Waiting *entry) {
    for (int at = (int)tp_table_get(&pass->first_target, key_of(entry->node)); at; at = pass->targets.at[at - 1].next) {
        Target *target = &pass->targets.at[at - 1];
        if (!target->grad) target->grad = tp_retain(entry->grads[target->edge.output]);
    }
}

static void drop_lent(tp_backward *pass) {
    while (pass->saved.count) tp_release(pass->saved.at[--pass->saved.count]);
}

/* Pauses the pass, so that its caller can run a custom node. */
static tp_status hand_over(tp_backward *pass, Waiting *entry, tp_pause *pause) {
    tp_tape_node *node = entry->node;
    drop_lent(pass);
    if (!TP_RESERVE(pass->saved, node->saved_count) || !TP_RESERVE(pass->wanted, node->input_count))
        return TP_OUT_OF_MEMORY;
    for (int i = 0; i < node->saved_count; i++) {
        tp_tensor *x = tp_saved(node, i);
        if (x && pass->create_graph) TP_TRY(tp_made(x = tp_saved_with_history(node, i)));
        pass->saved.at[pass->saved.count++] = tp_retain(x);
    }
    for (int i = 0; i < node->input_count; i++) pass->wanted.at[i] = tp_wanted(node, i);
    *pause = (tp_pause){node->token,  node->output_count, node->saved_count, node->input_count,
                        entry->grads, pass->saved.at,     pass->wanted.at};
    pass->handed_over = true;
    return TP_OK;
}

static tp_status take_turn(tp_backward *pass, Waiting *entry, tp_pause *pause) {
    tp_tape_node *node = entry->node;
    bool reached = false;
    for (int i = 0; i < node->output_count; i++) reached |= entry->grads[i] != NULL;
    if (!reached || pass->handed_over) return TP_OK;
    if (tp_body_forked() && (node->leaf || node->trace != tp_trace_id())) /* the pass outside the loop goes on */
        return serve_targets(pass, entry), TP_OK;
    int hook = next_hook(pass, entry);
    if (hook) return *pause = (tp_pause){hook, 1, .grads = &entry->grads[pass->hooked]}, TP_OK;
    serve_targets(pass, entry);
    if (node->leaf) return pass->targets.count ? TP_OK : accumulate(node->leaf, entry->grads[0]);
    if (node->sequence == pass->earliest) return pass->retain_graph = true, TP_OK; /* the last turn needs no rule */
    TP_TRY(check_node(node));
    return node->token ? hand_over(pass, entry, pause) : pass_on(pass, entry, NULL, NULL);
}

tp_status tp_backward_run(tp_backward *pass, tp_pause *pause) {
    *pause = (tp_pause){0};
    pass->hooked = -1;
    while (pass->current || pass->heap.count) {
        if (!pass->current && pass->heap.at[0]->node->sequence < pass->earliest) break;
        if (!pass->current) pass->current = take_next(pass);
        TP_TRY(take_turn(pass, pass->current, pause));
        if (pause->token) break;
        if (!pass->retain_graph) tp_tape_drop_saved(pass->current->node);
        drop_lent(pass);
        discard(pass->current);
        pass->current = NULL;
        pass->handed_over = false;
    }
    return TP_OK;
}

/* ---- Passes ---- */

static tp_status add_target(tp_backward *pass, tp_tensor *x) {
    if (!tp_given("grad", x) || !TP_PUSH(pass->targets, (Target){0})) return tp_failure();
    tp_edge *edge = &pass->targets.at[pass->targets.count - 1].edge;
    TP_TRY(tp_tape_edge(x, edge));
    if (!edge->node) return tp_fail(TP_INVALID, "grad: input %d does not require gradients", pass->targets.count);
    pass->earliest = pass->targets.count == 1 ? edge->node->sequence : tp_min(pass->earliest, edge->node->sequence);
    pass->targets.at[pass->targets.count - 1].next = (int)tp_table_get(&pass->first_target, key_of(edge->node));
    return tp_table_put(&pass->first_target, key_of(edge->node), (uintptr_t)pass->targets.count);
}

tp_backward *tp_backward_new(bool retain_graph, int count, tp_tensor *const *inputs) {
    tp_backward *pass = tp_calloc(1, sizeof *pass);
    if (!pass) return NULL;
    *pass = (tp_backward){retain_graph, .hooked = -1};
    for (int i = 0; i < count; i++)
        if (add_target(pass, inputs[i])) return tp_backward_free(pass), NULL;
    return pass;
}

void tp_backward_create_graph(tp_backward *pass) { pass->create_graph = true; }

void tp_backward_early_leaves(tp_backward *pass) { pass->early_leaves = !pass->targets.count; }

tp_tensor *tp_backward_result(tp_backward *pass, int index) { return pass->targets.at[index].grad; }

void tp_backward_free(tp_backward *pass) {
    if (!pass) return;
    tp_tape_end_pass();
    drop_lent(pass);
    discard(pass->current);
    for (int i = 0; i < pass->heap.count; i++) discard(pass->heap.at[i]);
    for (int i = 0; i < pass->targets.count; i++) {
        tp_tape_release(pass->targets.at[i].edge.node);
        tp_release(pass->targets.at[i].grad);
    }
    free(pass->heap.at);
    free(pass->waiting.slots);
    free(pass->targets.at);
    free(pass->first_target.slots);
    free(pass->saved.at);
    free(pass->wanted.at);
    free(pass);
}

tp_status tp_backpropagate(tp_tensor *loss) {
    tp_backward *pass = tp_backward_new(false, 0, NULL);
    if (!pass) return tp_failure();
    tp_pause pause = {0};
    tp_status status = tp_backward_seed(pass, loss, NULL);
    if (!status) status = tp_backward_run(pass, &pause);
    if (!status && pause.token) status = tp_fail(TP_INVALID, "backward: this tape has tokens; use tp_backward_run");
    tp_backward_free(pass);
    return status;
}
