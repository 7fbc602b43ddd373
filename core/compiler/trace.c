/* Tracing: runs a function on placeholder tensors, and records what it reads, writes and returns. */
#include "compiler/body.h"
#include "compiler/gathers.h"
#include "compiler/precompute.h"

/* Copying this much into a fixed place costs less than recording a device graph for a new address. */
enum { STAGE_UP_TO = 1 << 20, STAGE_FROM_NODES = 8 };

typedef struct {
    tp_tensor *owner, *entry, *stand_in; /* all counted: the tensor, its real .grad, and what the function saw */
} OpenGradient;

typedef struct {
    tp_storage *storage; /* counted */
    int64_t start, end;  /* in bytes */
    int slot;
} Source;

struct tp_trace {
    tp_program *program;
    tp_trace *parent; /* of a fork */
    bool failed;
    double recompute;                           /* see tp_trace_recompute */
    TP_ARRAY(tp_tensor *) lent[2];              /* counted; see tp_trace_lent */
    TP_ARRAY(tp_tensor *) arguments, stand_ins; /* counted */
    TP_ARRAY(OpenGradient) gradients;           /* beside program->gradients */
    TP_ARRAY(Source) sources;                   /* what the input slots stand for */
    tp_table positions;                         /* of each stand-in, + 1 */
};

/* ---- Inputs ---- */

static Source source_of(const tp_tensor *x) {
    int64_t size = tp_dtype_size(x->layout.stored), start = x->layout.offset * size;
    return (Source){x->storage, start, start + tp_layout_span(&x->layout) * size, -1};
}

static bool overlap(const Source *a, const Source *b) {
    return a->storage == b->storage && a->start < b->end && b->start < a->end;
}

/* Gives `source` a slot. A whole storage is the same slot when the function also captures it. */
static tp_status open_source(tp_trace *trace, Source *source) {
    tp_graph *graph = &trace->program->graph;
    if (source->storage->deferred) return tp_graph_escaped();
    tp_storage *proxy =
        TP_RESERVE(trace->sources, 1) ? tp_storage_new(source->storage->device, source->end - source->start) : NULL;
    source->slot = proxy ? tp_graph_add_slot(graph, proxy, true) : -1;
    tp_storage_release(proxy);
    if (source->slot < 0) return tp_failure();
    graph->slots.at[source->slot].alignment =
        1 << __builtin_ctzll((uintptr_t)(source->storage->data + source->start) | 16);
    source->storage->references++;
    trace->sources.at[trace->sources.count++] = *source;
    bool whole = source->end - source->start == source->storage->bytes;
    return whole && tp_graph_find(graph, source->storage) < 0 ? tp_graph_alias(graph, source->storage, source->slot)
                                                              : TP_OK;
}

/* Makes the placeholder for x. `source` contains x, and has a slot unless x is empty. */
static tp_tensor *stand_in_for(tp_trace *trace, tp_tensor *x, const Source *source, tp_input input) {
    input.slot = source->slot;
    input.layout = x->layout;
    input.layout.offset -= source->start / tp_dtype_size(x->layout.stored);
    if (!TP_PUSH(trace->program->inputs, input)) return NULL;
    tp_tensor *stand_in = source->slot < 0
                              ? tp_result(&input.layout)
                              : tp_tensor_new(trace->program->graph.slots.at[source->slot].storage, &input.layout);
    if (stand_in) stand_in->wants_grad = input.requires_grad;
    return stand_in;
}

static int by_address(const void *left, const void *right, void *sources) {
    const Source *a = (Source *)sources + *(const int *)left, *b = (Source *)sources + *(const int *)right;
    int64_t later = a->storage != b->storage ? a->storage->id - b->storage->id : a->start - b->start;
    return (later > 0) - (later < 0);
}

/* Arguments that overlap, directly or through others, share a slot: that of their leader, whose source grows. */
static void join_sources(int count, Source *sources, int *leaders, int *order) {
    for (int i = 0; i < count; i++) leaders[i] = order[i] = i;
    qsort_r(order, (size_t)count, sizeof *order, by_address, sources);
    for (int k = 0, leader = -1; k < count; k++) {
        const Source *source = &sources[order[k]];
        if (source->end == source->start) continue;
        if (leader < 0 || !overlap(&sources[leader], source)) leader = order[k];
        sources[leader].end = tp_max(sources[leader].end, source->end);
        leaders[order[k]] = leader;
    }
}

static tp_status open_argument(tp_trace *trace, tp_tensor *x, Source *source) {
    if (source->slot < 0 && source->end > source->start) TP_TRY(open_source(trace, source));
    int index = trace->arguments.count;
    tp_input input = {.requires_grad = tp_needs_grad(x), .argument = index, .gradient = -1};
    tp_tensor *stand_in = stand_in_for(trace, x, source, input);
    if (!stand_in || !TP_RESERVE(trace->arguments, 1) || !TP_RESERVE(trace->stand_ins, 1)) return tp_failure();
    trace->arguments.at[trace->arguments.count++] = tp_retain(x);
    trace->stand_ins.at[trace->stand_ins.count++] = tp_retain(stand_in);
    return tp_table_put(&trace->positions, tp_hash_of((uintptr_t)stand_in), (uintptr_t)index + 1);
}

static tp_status open_arguments(tp_trace *trace, int count, tp_tensor *const *arguments) {
    Source *sources = tp_calloc((size_t)count, sizeof *sources);
    int *leaders = sources ? tp_calloc(2 * (size_t)count, sizeof *leaders) : NULL;
    if (!leaders) return free(sources), TP_OUT_OF_MEMORY;
    for (int i = 0; i < count; i++) sources[i] = source_of(arguments[i]);
    join_sources(count, sources, leaders, leaders + count);
    tp_status status = TP_OK;
    for (int i = 0; i < count && !status; i++) status = open_argument(trace, arguments[i], &sources[leaders[i]]);
    free(sources);
    free(leaders);
    return status;
}

static tp_trace *open_trace(tp_trace *parent, int argument_count) {
    tp_trace *trace = tp_calloc(1, sizeof *trace);
    tp_program *program = trace ? tp_calloc(1, sizeof *program) : NULL;
    if (!program || tp_record_into(&program->graph, trace)) return free(trace), free(program), NULL;
    tp_graph_init(&program->graph);
    program->argument_count = argument_count;
    *trace = (tp_trace){program, .parent = parent};
    return trace;
}

tp_status tp_trace_begin(int count, tp_tensor *const *arguments, tp_tensor **stand_ins) {
    if (tp_tracing()) return tp_fail(TP_INVALID, "compile: a trace is already open");
    for (int i = 0; i < count; i++)
        if (!tp_given("compile", arguments[i])) return tp_failure();
    tp_trace *trace = open_trace(NULL, count);
    if (!trace) return tp_failure();
    tp_status status = open_arguments(trace, count, arguments);
    for (int i = 0; i < count && !status; i++) stand_ins[i] = trace->stand_ins.at[i];
    if (status) tp_trace_abandon();
    return status;
}

/* ---- Captured tensors and gradients ---- */

static tp_status open_gradient(tp_trace *trace, tp_tensor *x) {
    tp_program *program = trace->program;
    int argument = (int)tp_table_get(&trace->positions, tp_hash_of((uintptr_t)x)) - 1;
    if (x->traced && argument < 0) return TP_OK;
    if (!TP_RESERVE(program->gradients, 1) || !TP_RESERVE(trace->gradients, 1)) return TP_OUT_OF_MEMORY;

    tp_tensor *entry = argument < 0 ? x->grad : tp_retain(trace->arguments.at[argument]->grad), *stand_in = NULL;
    if (entry) {
        Source source = source_of(entry);
        tp_input input = {.argument = -1, .gradient = program->gradients.count};
        if (source.end == source.start || !open_source(trace, &source))
            stand_in = stand_in_for(trace, entry, &source, input);
        if (!stand_in) return tp_release(argument < 0 ? NULL : entry), tp_failure();
    }
    x->grad = tp_retain(stand_in);
    trace->gradients.at[trace->gradients.count++] = (OpenGradient){tp_retain(x), entry, tp_retain(stand_in)};
    program->gradients.at[program->gradients.count++] =
        (tp_gradient){argument < 0 ? tp_retain(x) : NULL, argument, .on_entry = entry};
    return TP_OK;
}

void tp_trace_note(tp_tensor *x, bool grad) {
    if (tp_open_body && x->storage) tp_body_note(x, grad);
    tp_trace *trace = tp_current_trace();
    if (!trace || !x->storage) return;
    int64_t id = trace->program->graph.id;
    if (!x->traced && x->noted != id) {
        x->noted = id;
        bool kept = TP_PUSH(trace->program->captures, (tp_capture){x, x->storage->id, x->layout, x->wants_grad});
        if (kept) tp_retain(x);
        trace->failed |= !kept;
    }
    if (grad && x->grad_noted != id) {
        x->grad_noted = id;
        trace->failed |= open_gradient(trace, x) != TP_OK;
    }
}

tp_tensor *tp_trace_captured(int index) {
    const tp_trace *trace = tp_current_trace();
    return trace && index < trace->program->captures.count ? trace->program->captures.at[index].tensor : NULL;
}

/* ---- Forks ---- */

bool tp_trace_forked(void) { return tp_current_trace() && tp_current_trace()->parent; }

tp_status tp_trace_fork(int count, tp_tensor *const *results, tp_tensor **grads) {
    tp_trace *parent = tp_current_trace();
    if (!parent) return tp_fail(TP_INVALID, "compile: no trace is open");
    tp_trace *trace = open_trace(parent, count);
    if (!trace) return tp_failure();
    tp_graph *graph = &trace->program->graph;
    graph->id = parent->program->graph.id; /* both halves share one tape */
    graph->lender = &parent->program->graph;
    for (int i = 0; i < count; i++) {
        tp_input input = {-1, tp_layout_dense(&results[i]->layout, results[i]->layout.dtype), .argument = i,
                          .gradient = -1};
        grads[i] = tp_result(&input.layout);
        bool empty = !tp_layout_count(&input.layout);
        if (grads[i] && !empty) input.slot = tp_graph_add_slot(graph, grads[i]->storage, true);
        if ((!empty && input.slot < 0) || !grads[i] || !TP_PUSH(trace->program->inputs, input))
            return tp_trace_abandon(), tp_failure();
    }
    return TP_OK;
}

/* Makes further arguments of the tensors that a fork read and its parent computed. */
static tp_status borrow(tp_trace *trace) {
    tp_program *program = trace->program;
    const tp_graph *lender = program->graph.lender;
    program->graph.lender = NULL;
    for (int i = 0; lender && i < program->graph.slots.count; i++) {
        const tp_slot *slot = &program->graph.slots.at[i];
        bool made = slot->storage->deferred;
        if (tp_graph_find(lender, slot->storage) < 0 || (!made && slot->storage->writes != slot->version)) continue;
        tp_layout layout = {slot->storage->device, TP_UINT8, TP_UINT8, 1, 0, {slot->storage->bytes}, {1}};
        tp_tensor *bytes = tp_tensor_new(slot->storage, &layout);
        if (!bytes || !TP_PUSH(trace->parent->lent[made], bytes)) return tp_failure();
        tp_retain(bytes);
        if (!made) continue;
        program->graph.slots.at[i].alignment = lender->slots.at[tp_graph_find(lender, slot->storage)].alignment;
        if (!TP_PUSH(program->inputs, (tp_input){i, layout, .argument = program->argument_count++, .gradient = -1}))
            return TP_OUT_OF_MEMORY;
    }
    return TP_OK;
}

tp_tensor *tp_trace_lent(int index, bool made) {
    const tp_trace *trace = tp_current_trace();
    return trace && index < trace->lent[made].count ? trace->lent[made].at[index] : NULL;
}

/* ---- Ending ---- */

static tp_status output_of(tp_graph *graph, tp_tensor *x, tp_output *output) {
    if (!tp_given("compile", x)) return tp_failure();
    tp_trace_note(x, false);
    *output = (tp_output){-1, x->layout};
    if (!x->storage->bytes) return TP_OK;
    output->slot = tp_graph_slot(graph, x->storage);
    if (output->slot < 0) return tp_failure();
    graph->slots.at[output->slot].wanted |= graph->slots.at[output->slot].first < 0;
    return TP_OK;
}

static tp_status close_outputs(tp_trace *trace, int count, tp_tensor *const *results) {
    tp_program *program = trace->program;
    for (int i = 0; i < trace->stand_ins.count; i++)
        if (!tp_is_leaf(trace->stand_ins.at[i]))
            return tp_fail(
                TP_INVALID,
                "compile: the function writes a value with history into tensor argument %d; return it instead", i + 1);
    if (!TP_RESERVE(program->results, count)) return TP_OUT_OF_MEMORY;
    for (int i = 0; i < count; i++)
        TP_TRY(output_of(&program->graph, results[i], &program->results.at[program->results.count++]));
    for (int i = 0; i < trace->gradients.count; i++) {
        tp_gradient *gradient = &program->gradients.at[i];
        tp_tensor *grad = trace->gradients.at[i].owner->grad;
        gradient->on_exit = grad == trace->gradients.at[i].stand_in ? TP_GRAD_KEPT
                            : grad                                  ? TP_GRAD_REPLACED
                                                                    : TP_GRAD_CLEARED;
        if (gradient->on_exit == TP_GRAD_REPLACED) TP_TRY(output_of(&program->graph, grad, &gradient->output));
    }
    return TP_OK;
}

static void note_collectives(tp_program *program) {
    const tp_graph *graph = &program->graph;
    tp_hash hash = {0};
    for (const tp_node *node = graph->nodes.at; node < graph->nodes.at + graph->nodes.count; node++) {
        if (node->kind != TP_CALL || !node->routine->communicates) continue;
        tp_hash_bytes(&hash, node->settings, sizeof(tp_collective));
        tp_hash_word(&hash, (uint64_t)tp_map_count(&tp_node_output(node)->map) << 8 | tp_node_output(node)->dtype);
        program->collective_count++;
    }
    program->collectives = (uint32_t)hash.low;
}

/* Decides how each slot finds its memory, before planning, since staging raises a slot's alignment. */
static tp_status bind_slots(const tp_trace *trace) {
    tp_program *program = trace->program;
    tp_graph *graph = &program->graph;
    program->bindings = tp_calloc((size_t)graph->slots.count, sizeof *program->bindings);
    program->addresses = tp_calloc((size_t)graph->slots.count, sizeof *program->addresses);
    program->sharing = tp_calloc((size_t)graph->slots.count, sizeof *program->sharing);
    if (!program->bindings || !program->addresses || !program->sharing) return TP_OUT_OF_MEMORY;
    for (int i = 0; i < graph->slots.count; i++) {
        tp_slot *slot = &graph->slots.at[i];
        bool written = slot->first >= 0 && slot->last != slot->first;
        slot->wanted |= written;
        program->bindings[i] = (tp_binding){slot->first >= 0 ? TP_BIND_CAPTURED
                                            : slot->wanted   ? TP_BIND_FRESH
                                                             : TP_BIND_NOTHING,
                                            written, .bytes = slot->storage->bytes, .staged_at = -1};
        if (slot->wanted && graph->device < 0) graph->device = slot->storage->device;
    }
    if (graph->device < 0) graph->device = TP_CPU;
    for (int i = 0; i < trace->sources.count; i++) {
        const Source *source = &trace->sources.at[i];

        if (graph->slots.at[source->slot].aliased) program->bindings[source->slot].pinned = source->storage->id;
    }
    for (int i = 0; i < program->inputs.count; i++) {
        const tp_input *input = &program->inputs.at[i];
        if (input->slot < 0) continue;
        program->bindings[input->slot].kind = TP_BIND_INPUT;
        program->bindings[input->slot].reused = input->gradient >= 0;
    }
    for (int i = 0; i < program->gradients.count; i++)
        if (program->gradients.at[i].on_exit == TP_GRAD_REPLACED && program->gradients.at[i].output.slot >= 0)
            program->bindings[program->gradients.at[i].output.slot].reused = true;

    /* With collectives, a new address on one rank would make all of them capture again. */
    note_collectives(program);
    bool stages = tp_backend_of(graph->device)->capture_begin &&
                  (graph->nodes.count >= STAGE_FROM_NODES || program->collective_count);
    int64_t most = program->collective_count ? INT64_MAX : STAGE_UP_TO;
    for (int i = 0; i < graph->slots.count; i++) {
        tp_slot *slot = &graph->slots.at[i];
        tp_binding *binding = &program->bindings[i];
        bool moves = (binding->kind == TP_BIND_INPUT || binding->kind == TP_BIND_FRESH) && !binding->reused;
        if (stages && moves && binding->bytes <= most && slot->storage->device == graph->device) {
            binding->staged_at = program->staging_bytes;
            program->staging_bytes += tp_round_up(binding->bytes, 256);
            slot->alignment = 16;
        }
        binding->reused &= binding->kind == TP_BIND_FRESH;
        if (binding->kind == TP_BIND_CAPTURED)
            binding->storage = slot->storage;
        else
            tp_storage_release(slot->storage);
        slot->storage = NULL;
    }
    return TP_OK;
}

/* Stops recording and puts every .grad back, since nothing has run. */
static void close_trace(tp_trace *trace) {
    tp_record_into(trace->parent ? &trace->parent->program->graph : NULL, trace->parent);
    for (int made = 0; made < 2; made++) {
        for (int i = 0; i < trace->lent[made].count; i++) tp_release(trace->lent[made].at[i]);
        free(trace->lent[made].at);
    }
    for (int i = 0; i < trace->gradients.count; i++) {
        OpenGradient *gradient = &trace->gradients.at[i];
        tp_release(gradient->owner->grad);
        gradient->owner->grad = gradient->entry;
        tp_release(gradient->stand_in);
        tp_release(gradient->owner);
    }
    for (int i = 0; i < trace->arguments.count; i++) {
        tp_release(trace->arguments.at[i]);
        tp_release(trace->stand_ins.at[i]);
    }
    for (int i = 0; i < trace->sources.count; i++) tp_storage_release(trace->sources.at[i].storage);
    free(trace->gradients.at);
    free(trace->arguments.at);
    free(trace->stand_ins.at);
    free(trace->sources.at);
    free(trace->positions.slots);
    free(trace);
}

void tp_trace_abandon(void) {
    tp_trace *trace = tp_current_trace();
    if (!trace) return;
    tp_program *program = trace->program;
    close_trace(trace);
    tp_program_free(program);
}

void tp_trace_recompute(double share) {
    if (tp_current_trace()) tp_current_trace()->recompute = share;
}

tp_program *tp_trace_end(int count, tp_tensor *const *results, const tp_compile_options *options) {
    tp_trace *trace = tp_current_trace();
    if (!trace) return tp_refuse("compile: no trace is open");
    tp_program *program = trace->program;
    tp_status status = close_outputs(trace, count, results);
    if (!status && trace->failed) status = tp_failure();
    if (!status) status = borrow(trace);
    if (!status) status = bind_slots(trace);
    if (!status) status = tp_graph_follow_layouts(&program->graph);
    if (!status) status = tp_graph_fold_gathers(&program->graph);
    if (!status) status = tp_rewrite_conditions(&program->graph);
    if (!status && trace->recompute > 0) status = tp_graph_recompute(&program->graph, trace->recompute);
    if (!status) status = tp_precompute(program);
    close_trace(trace);
    if (!status) status = tp_device_ready(program->graph.device);
    if (!status) program->arena = options->arena ? options->arena : tp_arena_new();
    if (!status && options->arena) options->arena->references++;
    if (program->arena)
        program->plan =
            tp_plan_build(&program->graph, &(tp_plan_options){options->exact, options->unfused, .specialize = true});
    if (program->plan && !tp_precomputed_load(program)) return program;
    tp_program_free(program);
    return NULL;
}
