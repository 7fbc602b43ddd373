/* Records the body of a loop as a graph of its own. Any storage from outside becomes one of its inputs. */
#include "compiler/body.h"

tp_body *tp_open_body;

static tp_body *recording(void) {
    return tp_open_body && tp_open_body->graph.id == tp_trace_id() ? tp_open_body : NULL;
}

bool tp_body_forked(void) { return recording() && tp_open_body->forked_at >= 0; }

tp_body *tp_body_begin(void) {
    tp_body *body = tp_calloc(1, sizeof *body);
    if (!body) return NULL;
    *body = (tp_body){.enclosing = tp_open_body, .open = true, .forked_at = -1};
    tp_graph_init(&body->graph);
    if (tp_record_nest(&body->graph, &body->outer)) return free(body), NULL;
    tp_latest_body = body->graph.id;
    return tp_open_body = body;
}

static void note(tp_body *body, tp_tensor *x, bool grad) {
    uintptr_t dtypes = (uintptr_t)x->layout.dtype << 8 | x->layout.stored;
    body->failed |= tp_table_put(&body->dtypes, tp_storage_key(x->storage), dtypes + 1) != TP_OK;
    if (x->traced && x->latest_body >= body->graph.id) return;
    body->uses_grad |= grad;
    tp_hash key = tp_hash_of((uintptr_t)x);
    if (!tp_needs_grad(x) || tp_table_get(&body->noted, key)) return;
    if (!tp_table_put(&body->noted, key, 1) && TP_PUSH(body->captured, x))
        tp_retain(x);
    else
        body->failed = true;
}

void tp_body_note(tp_tensor *x, bool grad) {
    for (tp_body *body = recording(); body; body = body->enclosing) {
        note(body, x, grad);
        if (body->enclosing && body->graph.lender != &body->enclosing->graph) break;
    }
}

tp_tensor *tp_body_captured(const tp_body *body, int index) {
    return index < body->captured.count ? body->captured.at[index] : NULL;
}

tp_tensor *tp_body_input(tp_body *body, tp_tensor *like, bool step) {
    if (!(step ? tp_given_dim("scan", like, 0) : tp_given("scan", like))) return NULL;
    tp_layout layout = like->layout;
    layout.offset = 0;
    layout.rank -= step;
    memmove(layout.shape, layout.shape + step, (size_t)layout.rank * sizeof *layout.shape);
    memmove(layout.strides, layout.strides + step, (size_t)layout.rank * sizeof *layout.strides);
    tp_tensor *x = tp_result(&layout);
    if (!x || !x->storage->bytes) return x;
    int slot = tp_graph_add_slot(&body->graph, x->storage, true);
    return slot >= 0 && TP_PUSH(body->stand_ins, slot) ? x : NULL;
}

tp_status tp_body_value(tp_body *body, tp_tensor *x, int *value) {
    if (!tp_given("scan", x)) return tp_failure();
    *value = -1;
    if (!x->storage->bytes) return TP_OK;
    int slot = tp_graph_slot(&body->graph, x->storage);
    if (slot < 0) return tp_failure();
    *value = body->graph.slots.at[slot].last;
    return TP_OK;
}

static bool is_outer(const tp_body *body, int slot) {
    for (int i = 0; i < body->stand_ins.count; i++)
        if (body->stand_ins.at[i] == slot) return false;
    return body->graph.slots.at[slot].first >= 0;
}

tp_status tp_body_fork(tp_body *body) {
    body->forked_at = body->graph.slots.count;
    for (int slot = 0; slot < body->forked_at; slot++)
        if (is_outer(body, slot) && tp_graph_add_slot(&body->graph, body->graph.slots.at[slot].storage, true) < 0)
            return tp_failure();
    return TP_OK;
}

static void release_storage(tp_slot *slot) {
    tp_storage_release(slot->storage);
    slot->storage = NULL;
}

tp_status tp_body_end(tp_body *body) {
    if (!body->open) return TP_OK;
    body->open = false;
    tp_open_body = body->enclosing;
    tp_record_unnest(&body->outer);
    body->graph.lender = NULL;
    for (int slot = 0; slot < body->graph.slots.count; slot++)
        if (!is_outer(body, slot)) release_storage(&body->graph.slots.at[slot]);
    if (body->failed) return tp_fail(TP_FAILED, "out of host memory");
    if (body->uses_grad) return tp_fail(TP_INVALID, "scan: the body cannot use the .grad of a tensor from outside");
    for (int i = 0; i < body->stand_ins.count; i++) {
        const tp_slot *slot = &body->graph.slots.at[body->stand_ins.at[i]];
        if (slot->last != slot->first) return tp_fail(TP_INVALID, "scan: the body cannot write into its input");
    }
    for (const tp_node *node = body->graph.nodes.at; node < body->graph.nodes.at + body->graph.nodes.count; node++)
        if (node->kind == TP_CALL && node->routine->has_effects)
            return tp_fail(TP_INVALID, "scan: %s cannot be part of the body", node->routine->name);
    return TP_OK;
}

static void release_captured(tp_body *body) {
    while (body->captured.count) tp_release(body->captured.at[--body->captured.count]);
}

tp_status tp_body_next_outer(tp_body *body, tp_loop_operand *outer, bool *forked) {
    const tp_graph *graph = &body->graph;
    *outer = (tp_loop_operand){0};
    while (body->next_outer < graph->slots.count && !graph->slots.at[body->next_outer].storage) body->next_outer++;
    if (body->next_outer == graph->slots.count) return release_captured(body), TP_OK;
    tp_slot *slot = &graph->slots.at[body->next_outer];
    uintptr_t dtypes = tp_table_get(&body->dtypes, tp_storage_key(slot->storage));
    tp_layout layout = {slot->storage->device, TP_UINT8, TP_UINT8, 1, 0, {slot->storage->bytes}, {1}};
    if (dtypes-- && layout.shape[0] % tp_dtype_size(dtypes & 255) == 0) {
        layout.dtype = dtypes >> 8;
        layout.stored = dtypes & 255;
        layout.shape[0] /= tp_dtype_size(layout.stored);
    }
    *outer = (tp_loop_operand){tp_tensor_new(slot->storage, &layout), slot->first,
                               slot->last == slot->first ? -1 : slot->last, .steps = false};
    *forked = body->forked_at >= 0 && body->next_outer >= body->forked_at;
    if (outer->tensor) release_storage(slot);
    return tp_made(outer->tensor);
}

void tp_body_free(tp_body *body) {
    if (!body) return;
    release_captured(body);
    tp_graph_clear(&body->graph);
    free(body->captured.at);
    free(body->stand_ins.at);
    free(body->noted.slots);
    free(body->dtypes.slots);
    free(body);
}
