/* How ops are executed: a node is run at once, or recorded if a trace or a fused region is open. */
#ifndef TP_RECORD_H
#define TP_RECORD_H

#include "compiler/eager_cache.h"

/* `x` seen through `layout`, as the operand of a loop. A number becomes a constant. */
tp_operand tp_operand_of(tp_tensor *x, const tp_layout *layout);

/* Runs or records a loop node whose operands name storages. A deferred output gets its memory here. */
tp_status tp_emit_keyed(tp_device device, const tp_node *node, const tp_op_key *key);
static inline tp_status tp_emit(tp_device device, const tp_node *node) { return tp_emit_keyed(device, node, NULL); }
/* Whether a node would run at once, with nothing watching. Only then may an op give a key, or use tp_emit_cached. */
bool tp_emit_is_plain(void);
tp_status tp_emit_cached(const tp_cached_launch *launch, char *const *data, const tp_element *numbers);

typedef struct {
    const tp_routine *routine;
    int input_count, output_count;
    tp_tensor *const *inputs;
    /* Each is a view of a tp_result, or of existing storage, whose other contents are kept and may be read. */
    tp_tensor *const *outputs;
    const void *settings;
    size_t settings_bytes;
    int flags_read;
} tp_call_request;

tp_status tp_emit_call(const tp_call_request *request);

/* Gives a deferred storage unspecified contents. */
tp_status tp_record_blank(tp_storage *storage);
/* Makes x's memory current, for the host to read or to hand out. Fails in a trace, naming `op`. */
tp_status tp_materialize(const char *op, tp_tensor *x);

/* Runs what the open region has gathered. After TP_OUT_OF_MEMORY it is all still there. */
tp_status tp_record_flush(void);
/* Reports a bad index now if that needs no wait, as on the CPU. */
tp_status tp_record_report(tp_device device);

/* Ends a region opened by tp_fuse_begin inside a scope: drops the scope but for `x`, then runs what is left. */
tp_tensor *tp_fuse_leave(size_t scope, tp_tensor *x);
tp_status tp_fuse_finish(size_t scope, tp_status status);

/* If set, called after each node that was run or recorded. The node's operands still name storages. */
extern tp_status (*tp_emit_observer)(const tp_node *node);

/* ---- For traces ---- */

typedef struct tp_trace tp_trace;

/* Ops go to `graph` until this is called with NULLs. */
tp_status tp_record_into(tp_graph *graph, tp_trace *trace);
/* Where ops went before tp_record_nest. */
typedef struct {
    tp_trace *trace;
    tp_graph *graph;
    int suspensions;
} tp_recording;
/* Ops go to `graph`, which may read what the graph around it has made, until tp_record_unnest. */
tp_status tp_record_nest(tp_graph *graph, tp_recording *outer);
void tp_record_unnest(const tp_recording *outer);
/* Tells the open graph, if it has `flag`, that writes depend on it. See branch.c. */
void tp_record_condition(const tp_tensor *flag);
/* For a finished graph: batches the library calls that only such writes need, and puts them in branches. */
tp_status tp_rewrite_conditions(tp_graph *graph);
/* The graph that ops go to, or NULL. */
tp_graph *tp_open_graph(void);
/* The trace that ops go to, or NULL. */
tp_trace *tp_current_trace(void);
/* Tells the current trace that its function uses `x`, and with `grad`, x's gradient. */
void tp_trace_note(tp_tensor *x, bool grad);
/* Whether the current trace is the backward half that tp_trace_fork opened. */
bool tp_trace_forked(void);
/* The id of the current trace's graph, or 0. */
int64_t tp_trace_id(void);
/* Whether ops run outside the trace and the conditions that were open at tp_trace_suspend, and how deeply. */
int tp_suspensions(void);

/* A view of x's storage with no history. */
static inline tp_tensor *tp_alias(tp_tensor *x, const tp_layout *layout) {
    tp_trace_note(x, false);
    return tp_tensor_new(x->storage, layout);
}

#endif
