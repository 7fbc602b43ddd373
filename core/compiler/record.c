/* Where ops go: into a trace, into a fused region, or straight to the device. */
#include "compiler/record.h"
#include "compiler/lambda.h"

#include "compiler/batch.h"
#include "compiler/subgraph.h"

static struct {
    tp_trace *trace;
    tp_graph *traced;
    int suspensions; /* since the trace began */
    int all_suspensions;
    int depth; /* of fused regions, not counting those inside the trace */
    tp_graph region;
} now;

tp_status (*tp_emit_observer)(const tp_node *node);

tp_trace *tp_current_trace(void) { return now.suspensions ? NULL : now.trace; }
int64_t tp_trace_id(void) { return tp_tracing() ? now.traced->id : 0; }
int tp_suspensions(void) { return now.all_suspensions; }

tp_graph *tp_open_graph(void) { return tp_tracing() ? now.traced : now.depth ? &now.region : NULL; }

void tp_trace_suspend(void) {
    now.suspensions += now.traced != NULL;
    now.all_suspensions++;
    tp_trace_is_open = false;
}

void tp_trace_resume(void) {
    now.suspensions -= now.suspensions > 0;
    now.all_suspensions -= now.all_suspensions > 0;
    tp_trace_is_open = now.traced && !now.suspensions;
}

void tp_trace_fence(void) {
    if (tp_tracing()) now.traced->epoch++;
}

tp_status tp_record_report(tp_device device) {
    return device == TP_CPU && tp_device_flags(device)[TP_FLAG_BAD_INDEX] ? tp_device_check(device) : TP_OK;
}

tp_status tp_rewrite_conditions(tp_graph *graph) {
    bool calls = false;
    for (int n = 0; graph->has_conditions && n < graph->nodes.count; n++)
        calls |= graph->nodes.at[n].kind == TP_CALL && graph->nodes.at[n].input_count;
    graph->has_conditions = false;
    if (!calls) return TP_OK;
    TP_TRY(tp_graph_batch(graph));
    return tp_graph_branch(graph);
}

/* ---- Fused regions ---- */

tp_status tp_record_flush(void) {
    tp_graph *graph = &now.region;
    if (!graph->slots.count) return TP_OK;
    for (int i = 0; i < graph->slots.count; i++) {
        tp_slot *slot = &graph->slots.at[i];
        slot->wanted = slot->last != slot->first && (slot->first >= 0 || slot->storage->references > 1);
        if (slot->wanted) TP_TRY(tp_storage_allocate(slot->storage));
    }
    tp_device device = graph->device;
    tp_status status = tp_rewrite_conditions(graph);
    if (!status) status = tp_run_region(graph);
    if (status == TP_OUT_OF_MEMORY) return status;
    tp_graph_clear(graph);
    return status ? status : tp_record_report(device);
}

void tp_fuse_begin(void) {
    if (tp_tracing()) return;
    if (!now.region.id) tp_graph_init(&now.region);
    now.depth++;
}

tp_status tp_fuse_end(void) {
    if (tp_tracing() || !now.depth) return TP_OK;
    tp_status status = now.depth == 1 ? tp_record_flush() : TP_OK;
    now.depth -= status != TP_OUT_OF_MEMORY;
    return status;
}

void tp_fuse_abandon(void) {
    if (!tp_tracing() && now.depth && !--now.depth) tp_graph_clear(&now.region);
}

tp_status tp_fuse_flush(void) { return tp_tracing() ? TP_OK : tp_record_flush(); }

tp_status tp_fuse_finish(size_t scope, tp_status status) {
    tp_scope_end(scope);
    /* An enclosing graph keeps the writes that were recorded, so the caller must not be told to try again. */
    if (status == TP_OUT_OF_MEMORY && (tp_tracing() || now.depth > 1))
        status = tp_fail(TP_FAILED, "%s", tp_last_error());
    if (status) return tp_fuse_abandon(), status;
    status = tp_fuse_end();
    if (status == TP_OUT_OF_MEMORY) tp_fuse_abandon();
    return status;
}

tp_tensor *tp_fuse_leave(size_t scope, tp_tensor *x) {
    tp_retain(x);
    if (!tp_fuse_finish(scope, x ? TP_OK : tp_failure())) return tp_scoped(x);
    tp_release(x);
    return NULL;
}

tp_status tp_record_into(tp_graph *graph, tp_trace *trace) {
    if (now.suspensions) return tp_fail(TP_INVALID, "compile: another function's trace is suspended");
    if (graph) TP_TRY(tp_record_flush());
    now.traced = graph;
    now.trace = trace;
    tp_trace_is_open = trace;
    return TP_OK;
}

tp_status tp_record_nest(tp_graph *graph, tp_recording *outer) {
    TP_TRY(tp_fuse_flush());
    *outer = (tp_recording){now.trace, now.traced, now.suspensions};
    graph->lender = tp_tracing() ? now.traced : NULL;
    tp_record_unnest(&(tp_recording){tp_current_trace(), graph, 0});
    return TP_OK;
}

void tp_record_unnest(const tp_recording *outer) {
    now.trace = outer->trace;
    now.traced = outer->graph;
    now.suspensions = outer->suspensions;
    tp_trace_is_open = now.traced && !now.suspensions;
}

void tp_trace_make_late(const tp_tensor *x, float price) {
    int slot = x && tp_tracing() ? tp_graph_find(now.traced, x->storage) : -1;
    int producer = slot < 0 ? -1 : now.traced->values.at[now.traced->slots.at[slot].last].producer;
    if (producer >= 0) now.traced->nodes.at[producer].late = price;
}

void tp_record_condition(const tp_tensor *flag) {
    tp_graph *graph = tp_open_graph();
    int slot = graph ? tp_graph_find(graph, flag->storage) : -1;
    if (slot >= 0) graph->values.at[graph->slots.at[slot].last].condition = graph->has_conditions = true;
}

/* ---- Emitting ---- */

/* A graph has one device. A region runs what it has and starts afresh. */
static tp_status move_to(tp_graph *graph, tp_device device) {
    if (graph->device >= 0 && graph->device != device) {
        if (graph == now.traced)
            return tp_fail(TP_INVALID, "a compiled function runs on one device, but this one uses %s and %s",
                           tp_device_name(graph->device), tp_device_name(device));
        TP_TRY(tp_record_flush());
    }
    graph->device = device;
    return TP_OK;
}

tp_status tp_record_blank(tp_storage *storage) {
    tp_graph *graph = tp_open_graph();
    if (!graph || !storage->deferred) return tp_storage_allocate(storage);
    TP_TRY(move_to(graph, storage->device));
    return tp_graph_slot(graph, storage) < 0 ? tp_failure() : TP_OK;
}

tp_status tp_materialize(const char *op, tp_tensor *x) {
    if (!tp_given(op, x)) return tp_failure();
    if (tp_lambda_owns(x->storage)) return tp_fail(TP_INVALID, "%s: it has no values yet; decide with tp.where", op);
    if (tp_tracing())
        return tp_fail(TP_INVALID,
                       "%s: a tensor has no values while its function is being compiled. Return it or tp.tap it, "
                       "decide on the device with tp.where or tp.when, or run eagerly with tp.set_compile(false)",
                       op);
    TP_TRY(tp_record_flush());
    return x->storage->deferred ? tp_graph_escaped() : TP_OK;
}

tp_tensor *tp_detach(tp_tensor *x) { return tp_given("detach", x) ? tp_alias(x, &x->layout) : NULL; }

tp_operand tp_operand_of(tp_tensor *x, const tp_layout *layout) {
    if (!x->storage) return (tp_operand){TP_CONSTANT, x->layout.dtype, .value = -1, .number = x->number};
    tp_trace_note(x, false);
    return (tp_operand){TP_BUFFER, layout->stored, .storage = x->storage, .map = tp_map_of(layout)};
}

tp_status tp_emit_keyed(tp_device device, const tp_node *node, const tp_op_key *key) {
    TP_TRY(tp_check_interrupt());
    if (tp_lambda_takes(node)) return tp_lambda_record(node);
    tp_graph *graph = tp_open_graph();
    if (graph) TP_TRY(move_to(graph, device));
    TP_TRY(graph ? tp_graph_record(graph, node) : tp_run_node(device, node, key));
    if (!graph) TP_TRY(tp_record_report(device));
    return tp_emit_observer ? tp_emit_observer(node) : TP_OK;
}

bool tp_emit_is_plain(void) { return !tp_open_graph() && !tp_lambda_is_open() && !tp_observer && !tp_emit_observer; }

tp_status tp_emit_cached(const tp_cached_launch *launch, char *const *data, const tp_element *numbers) {
    TP_TRY(tp_check_interrupt());
    TP_TRY(tp_cached_launch_run(launch, data, numbers));
    return tp_record_report(launch->device);
}

tp_status tp_emit_call(const tp_call_request *request) {
    tp_node node = {TP_CALL,
                    .count = 1,
                    .routine = request->routine,
                    .flags_read = request->flags_read,
                    .input_count = request->input_count,
                    .output_count = request->output_count};
    if (request->settings_bytes) memcpy(node.settings, request->settings, request->settings_bytes);
    int count = request->input_count + request->output_count;
    node.operands = tp_calloc((size_t)count, sizeof *node.operands);
    if (!node.operands) return TP_OUT_OF_MEMORY;
    for (int i = 0; i < count; i++) {
        tp_tensor *x = i < request->input_count ? request->inputs[i] : request->outputs[i - request->input_count];
        node.operands[i] = tp_operand_of(x, &x->layout);
        node.operands[i].map = tp_map_view(&x->layout);
    }
    tp_status status = tp_emit(request->outputs[0]->layout.device, &node);
    free(node.operands);
    return status;
}
