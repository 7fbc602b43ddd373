/* Precomputed values. A training step begins by rounding each weight, or by finding its amax, and ends by writing the
 * weight. This pass moves such work to the end of the run before, where it joins the kernel that writes the weight and
 * so costs no read. The values wait at the start of the arena.
 *
 * The arena has a stamp that says what waits there: which ops, on which versions of which storages. If a run finds
 * another stamp than its own, as after any write from outside, a small plan first makes the values from the weights. */
#include "compiler/precompute.h"

#include "compiler/passes.h"
#include "compiler/subgraph.h"

/* A smaller weight's cast costs less than the launch that a second kind of update would take. */
enum { FEWEST_ELEMENTS = 1 << 16, ALIGNMENT = 512 };
/* That `watch_amax` adds to the graph. */
enum { VALUES_PER_WATCH = 2 };

struct tp_precomputed {
    tp_subgraph *subgraph;
    tp_plan *plan;
    tp_hash ops;
    TP_ARRAY(int) slots; /* the program's, for each of the subgraph's */
    char **addresses;    /* per slot of the subgraph */
};

typedef struct {
    int weight; /* the slot that it is a function of, + 1; 0 if there is none */
    int last;   /* the last materialized node that reads it */
    int readers;
    bool called, based, cut;
} Use;

typedef struct {
    tp_program *program;
    tp_graph *graph;
    const tp_fusion *fusion;
    Use *uses;                      /* per value */
    int64_t *held;                  /* per node: the bytes of temporaries while it runs */
    TP_ARRAY(int) chosen, nodes;    /* values; the nodes that make them, in order */
    TP_ARRAY(int) watched;          /* the results of the checks that were turned to amaxes */
    TP_ARRAY(tp_slot_values) slots; /* of the subgraph */
} Precomputing;

/* ---- Choosing ---- */

/* A captured storage that only ops can change, and that the program ends by writing in one pointwise loop. */
static bool is_weight(const Precomputing *pass, int s) {
    const tp_graph *graph = pass->graph;
    const tp_binding *binding = &pass->program->bindings[s];
    if (binding->kind != TP_BIND_CAPTURED || !binding->written || binding->storage->exposed) return false;
    const tp_node *writer = tp_producer_of(graph, graph->slots.at[s].last);
    return writer && writer->kind == TP_MAP && writer->count >= FEWEST_ELEMENTS && tp_writes_whole(graph, writer);
}

static bool is_watch(const tp_node *node) { return node && node->kind == TP_MAP && node->op == TP_OP_watch_overflow; }

/* Whether the node gives the same bits in any kernel, and does nothing else but check for overflow. */
static bool is_repeatable(const tp_node *node) {
    if (node->kind == TP_REDUCE) return node->axis != TP_PER_COLUMN && node->op >= TP_MAX && !tp_node_run(node);
    if (is_watch(node)) return node->operands->dtype == TP_FLOAT32 && tp_node_output(node)->dtype == TP_FLOAT32;
    return node->kind == TP_MAP && !tp_node_flags_raised(node) &&
           (node->exact || node->op == TP_OP_copy || node->op == TP_OP_abs ||
            tp_op_table[node->op].traits == TP_TRAIT_STEPS);
}

/* The slot + 1 of the weight that the node's first input comes from, element for element, if its others are numbers. */
static int weight_of(const Precomputing *pass, const tp_node *node) {
    const tp_operand *input = node->operands;
    if (!is_repeatable(node) || !tp_writes_whole(pass->graph, node) || input->kind != TP_BUFFER ||
        !tp_map_is_identity(&input->map) ||
        node->count * tp_dtype_size(input->dtype) != pass->graph->values.at[input->value].bytes)
        return 0;
    for (int i = 1; i < node->input_count; i++)
        if (node->operands[i].kind != TP_CONSTANT) return 0;
    const tp_node *producer = tp_producer_of(pass->graph, input->value);
    const Use *use = &pass->uses[input->value];
    if (is_watch(producer))
        return use->readers == 1 && !pass->fusion->wanted[input->value] && !is_watch(node) ? use->weight : 0;
    return !producer || tp_inlined(pass->fusion, input) >= 0 ? use->weight : 0;
}

static void find_uses(const Precomputing *pass) {
    const tp_graph *graph = pass->graph;
    const tp_fusion *fusion = pass->fusion;
    for (int s = 0; s < graph->slots.count; s++)
        if (is_weight(pass, s)) pass->uses[graph->slots.at[s].first].weight = s + 1;
    for (int n = 0; n < graph->nodes.count; n++)
        TP_EACH_SOURCE(graph, &graph->nodes.at[n], source) pass->uses[source].readers += fusion->nodes[n].live;
    for (int n = 0; n < graph->nodes.count; n++) {
        const tp_node *node = &graph->nodes.at[n];
        if (!fusion->nodes[n].live) continue;
        for (int i = 0; i < fusion->nodes[n].read_count; i++) {
            Use *use = &pass->uses[fusion->reads.at[fusion->nodes[n].first_read + i].value];
            use->last = n;
            use->called |= node->kind == TP_CALL;
        }
        for (int i = 0; i < node->output_count; i++) {
            int base = graph->values.at[tp_node_output(node)[i].value].base;
            if (base >= 0)
                pass->uses[base] = (Use){pass->uses[base].weight, n, pass->uses[base].readers, .based = true};
        }
        pass->uses[tp_node_output(node)->value].weight = weight_of(pass, node);
    }
}

/* Fills in `held`, and returns the most that is held during a call. Loops hold less than it seems, once fused. */
static int64_t find_peak(const Precomputing *pass) {
    const tp_graph *graph = pass->graph;
    for (int v = 0; v < graph->values.count; v++) {
        const tp_value *value = &graph->values.at[v];
        if (value->producer < 0 || pass->fusion->wanted[v] || pass->uses[v].last < value->producer) continue;
        pass->held[value->producer] += value->bytes;
        pass->held[pass->uses[v].last + 1] -= value->bytes;
    }
    int64_t peak = 0;
    for (int n = 0; n < graph->nodes.count; n++) {
        pass->held[n + 1] += pass->held[n];
        if (graph->nodes.at[n].kind == TP_CALL) peak = tp_max(peak, pass->held[n]);
    }
    return peak;
}

/* Holds the value through the whole run, unless that takes a call past `limit`. */
static bool hold(const Precomputing *pass, int v, int64_t limit) {
    const tp_value *value = &pass->graph->values.at[v];
    for (int holding = 0; holding < 2; holding++) {
        for (int n = 0; n < pass->graph->nodes.count; n++) {
            if (pass->graph->nodes.at[n].kind != TP_CALL || (n >= value->producer && n <= pass->uses[v].last)) continue;
            if (holding)
                pass->held[n] += value->bytes;
            else if (pass->held[n] + value->bytes > limit)
                return false;
        }
    }
    return true;
}

/* Takes what has to be in memory anyway: the operands of calls, and maxima. The margin is for the latter. */
static tp_status choose(Precomputing *pass) {
    int64_t peak = find_peak(pass), limit = peak + peak / 4096;
    for (int v = 0; v < pass->graph->values.count; v++) {
        const Use *use = &pass->uses[v];
        int n = pass->graph->values.at[v].producer;
        if (!use->weight || n < 0 || use->based || pass->fusion->wanted[v] || is_watch(&pass->graph->nodes.at[n]))
            continue;
        bool stored = use->called || pass->graph->nodes.at[n].kind == TP_REDUCE;
        if (stored && hold(pass, v, limit) && !TP_PUSH(pass->chosen, v)) return TP_OUT_OF_MEMORY;
    }
    return TP_OK;
}

/* ---- Rewriting ---- */

/* Appends a copy of `node` that reads `*value`, and leaves its result, of so many bytes, there. */
static tp_status append(tp_graph *graph, tp_node node, int *value, int64_t bytes) {
    tp_node *copy = tp_graph_append(graph, node, bytes);
    if (!copy) return TP_OUT_OF_MEMORY;
    copy->operands->value = *value;
    *value = tp_node_output(copy)->value;
    return TP_OK;
}

/* A check for overflow must stay where it is, since the flag may be reset between two runs. So the rounding goes round
 * it, and it checks only the amax of what it saw, which is chosen too. */
static tp_status watch_amax(Precomputing *pass, int n) {
    tp_graph *graph = pass->graph;
    tp_node *watch = &graph->nodes.at[n];
    int64_t count = watch->count;
    int amax = watch->operands->value, weight = pass->uses[amax].weight;
    tp_operand all = *watch->operands, one = {TP_BUFFER, TP_FLOAT32, .map = tp_map_identity(1)};
    tp_node magnitudes = {TP_MAP, TP_OP_abs, TP_FLOAT32, count, .input_count = 1, 1, (tp_operand[]){all, all}};
    tp_node largest = {
        TP_REDUCE, TP_MAX, TP_FLOAT32, count, count, .axis = TP_TOTAL, .input_count = 1, 1, (tp_operand[]){all, one}};
    TP_TRY(append(graph, magnitudes, &amax, count * (int64_t)sizeof(float)));
    TP_TRY(append(graph, largest, &amax, sizeof(float)));
    pass->uses[amax].weight = weight;

    watch = &graph->nodes.at[n];
    watch->count = 1;
    for (int i = 0; i <= watch->input_count; i++) watch->operands[i].map = one.map;
    watch->operands->value = amax;
    graph->values.at[tp_node_output(watch)->value].bytes = sizeof(float);
    return TP_PUSH(pass->chosen, amax) && TP_PUSH(pass->watched, tp_node_output(watch)->value) ? TP_OK
                                                                                               : TP_OUT_OF_MEMORY;
}

/* Takes the checks for overflow out of the nodes that make `v`. */
static tp_status bypass_watches(Precomputing *pass, int v) {
    for (int n; (n = pass->graph->values.at[v].producer) >= 0;) {
        tp_operand *input = pass->graph->nodes.at[n].operands;
        const tp_node *watch = tp_producer_of(pass->graph, input->value);
        if (is_watch(watch)) {
            input->value = watch->operands->value;
            TP_TRY(watch_amax(pass, (int)(watch - pass->graph->nodes.at)));
        }
        v = input->value;
    }
    return TP_OK;
}

/* Lists the nodes that make `v`, but for those that the subgraph has already if it is `cutting`. */
static tp_status list_nodes(Precomputing *pass, int v, bool cutting) {
    int n = pass->graph->values.at[v].producer;
    if (n < 0 || (cutting && pass->uses[v].cut)) return TP_OK;
    pass->uses[v].cut = true;
    TP_TRY(list_nodes(pass, pass->graph->nodes.at[n].operands->value, cutting));
    return TP_PUSH(pass->nodes, n) ? TP_OK : TP_OUT_OF_MEMORY;
}

/* Gives the values a wanted slot at the start of the arena. The bindings have room for it. */
static tp_status add_arena_slot(Precomputing *pass, int first, int last) {
    tp_program *program = pass->program;
    int64_t bytes = pass->graph->values.at[last].bytes;
    program->bindings[pass->graph->slots.count] =
        (tp_binding){TP_BIND_ARENA, .bytes = bytes, .staged_at = -1, .start = program->precomputed_bytes};
    program->precomputed_bytes += tp_round_up(bytes, ALIGNMENT);
    return TP_PUSH(pass->graph->slots, (tp_slot){NULL, first, last, .wanted = true, .alignment = 16})
               ? TP_OK
               : TP_OUT_OF_MEMORY;
}

/* Appends the listed nodes, which make `v`, applied to the weight's last value. Then `v` is the first value of a new
 * slot, and their result its last. */
static tp_status move_to_end(Precomputing *pass, int v) {
    tp_graph *graph = pass->graph;
    int made = graph->slots.at[pass->uses[v].weight - 1].last;
    int writer = graph->values.at[made].producer;
    for (int k = 0; k < pass->nodes.count; k++) {
        tp_node node = graph->nodes.at[pass->nodes.at[k]];
        node.place = graph->nodes.at[writer].place;
        node.epoch = graph->nodes.at[writer].epoch;
        TP_TRY(append(graph, node, &made, graph->values.at[tp_node_output(&node)->value].bytes));
    }
    graph->values.at[v].producer = -1;
    graph->values.at[v].slot = graph->slots.count;
    return add_arena_slot(pass, v, made);
}

static bool regrow(void *array, int count, int more, size_t size) {
    void *larger = tp_calloc((size_t)count + (size_t)more, size);
    if (!larger) return false;
    memcpy(larger, *(void **)array, (size_t)count * size);
    free(*(void **)array);
    *(void **)array = larger;
    return true;
}

/* Each value takes two of its slots: its weight, and itself. */
static tp_status cut_subgraph(Precomputing *pass, tp_precomputed *precomputed) {
    const tp_graph *graph = pass->graph;
    for (int i = 0; i < pass->chosen.count; i++) {
        int v = pass->chosen.at[i], s = pass->uses[v].weight - 1;
        TP_TRY(list_nodes(pass, v, true));
        if (!TP_PUSH(pass->slots, (tp_slot_values){graph->slots.at[s].first, -1}) ||
            !TP_PUSH(pass->slots, (tp_slot_values){-1, v}) || !TP_PUSH(precomputed->slots, s) ||
            !TP_PUSH(precomputed->slots, graph->slots.count + i))
            return TP_OUT_OF_MEMORY;
    }
    precomputed->addresses = tp_calloc((size_t)pass->slots.count, sizeof *precomputed->addresses);
    precomputed->subgraph =
        tp_subgraph_new(graph, pass->nodes.count, pass->nodes.at, pass->slots.count, pass->slots.at);
    if (!precomputed->addresses || !precomputed->subgraph) return TP_OUT_OF_MEMORY;
    tp_graph *cut = &precomputed->subgraph->graph;
    for (int p = 0; p < cut->slots.count; p++)
        cut->slots.at[p].alignment = p % 2 ? 16 : graph->slots.at[precomputed->slots.at[p]].alignment;
    tp_hasher hasher = {0};
    for (const tp_node *node = cut->nodes.at; node < cut->nodes.at + cut->nodes.count; node++) {
        tp_node_hash(node, node->input_count + 1, &hasher);
        for (int i = 1; i < node->input_count; i++) tp_hasher_add(&hasher, (uint64_t)node->operands[i].number.whole);
    }
    precomputed->ops = tp_hasher_digest(&hasher);
    return TP_OK;
}

static tp_status rewrite(Precomputing *pass) {
    tp_program *program = pass->program;
    for (int i = 0; i < pass->chosen.count; i++) TP_TRY(bypass_watches(pass, pass->chosen.at[i]));
    int slots = pass->graph->slots.count, more = pass->chosen.count + pass->watched.count;
    program->precomputed = tp_calloc(1, sizeof *program->precomputed);
    if (!program->precomputed || !regrow(&program->bindings, slots, more, sizeof *program->bindings) ||
        !regrow((void *)&program->addresses, slots, more, sizeof *program->addresses))
        return TP_OUT_OF_MEMORY;
    TP_TRY(cut_subgraph(pass, program->precomputed));
    for (int i = 0; i < pass->chosen.count; i++) {
        pass->nodes.count = 0;
        TP_TRY(list_nodes(pass, pass->chosen.at[i], false));
        TP_TRY(move_to_end(pass, pass->chosen.at[i]));
    }
    /* Nothing reads a check's result now, so this keeps it. */
    for (int i = 0; i < pass->watched.count; i++) TP_TRY(add_arena_slot(pass, -1, pass->watched.at[i]));
    return TP_OK;
}

static tp_status run(Precomputing *pass, tp_fusion *fusion) {
    TP_TRY(tp_materialize_nodes(fusion));
    find_uses(pass);
    TP_TRY(choose(pass));
    return pass->chosen.count ? rewrite(pass) : TP_OK;
}

tp_status tp_precompute(tp_program *program) {
    tp_graph *graph = &program->graph;
    tp_fusion fusion = {&(tp_plan){.graph = graph}, graph, .failed = false};
    Precomputing pass = {program, graph, &fusion, .uses = NULL};
    bool any = false;
    for (int s = 0; s < graph->slots.count; s++) any |= is_weight(&pass, s);
    if (!any) return TP_OK;
    size_t nodes = (size_t)graph->nodes.count, values = (size_t)graph->values.count;
    fusion.nodes = tp_calloc(nodes, sizeof *fusion.nodes);
    fusion.wanted = tp_calloc(values, sizeof *fusion.wanted);
    pass.uses = tp_calloc(values + VALUES_PER_WATCH * nodes, sizeof *pass.uses);
    pass.held = tp_calloc(nodes + 1, sizeof *pass.held);
    tp_status status = fusion.nodes && fusion.wanted && pass.uses && pass.held ? run(&pass, &fusion) : TP_OUT_OF_MEMORY;
    tp_fusion_free(&fusion);
    free(pass.uses);
    free(pass.held);
    free(pass.chosen.at);
    free(pass.watched.at);
    free(pass.nodes.at);
    free(pass.slots.at);
    return status;
}

/* ---- Running ---- */

tp_status tp_precomputed_load(tp_program *program) {
    tp_precomputed *precomputed = program->precomputed;
    if (!precomputed) return TP_OK;
    precomputed->plan = tp_plan_build(&precomputed->subgraph->graph, &program->plan->options);
    if (!precomputed->plan) return tp_failure();
    int64_t *bytes = &program->plan->stats.arena_bytes;
    *bytes = program->precomputed_bytes + tp_max(*bytes, precomputed->plan->stats.arena_bytes);
    return TP_OK;
}

tp_hash tp_precomputed_stamp(const tp_program *program) {
    const tp_precomputed *precomputed = program->precomputed;
    if (!precomputed) return (tp_hash){0};
    tp_hash stamp = precomputed->ops;
    for (int p = 0; p < precomputed->slots.count; p += 2) {
        const tp_storage *weight = program->bindings[precomputed->slots.at[p]].storage;
        if (weight->exposed) return (tp_hash){0};
        tp_hash_word(&stamp, (uint64_t)weight->id);
        tp_hash_word(&stamp, (uint64_t)weight->writes);
    }
    return stamp;
}

tp_status tp_precomputed_refresh(const tp_program *program, tp_hash found, char *temporaries) {
    const tp_precomputed *precomputed = program->precomputed;
    bool stamped = !tp_hash_equal(found, (tp_hash){0});
    if (!precomputed || (stamped && tp_hash_equal(found, tp_precomputed_stamp(program)))) return TP_OK;
    for (int p = 0; p < precomputed->slots.count; p++)
        precomputed->addresses[p] = program->addresses[precomputed->slots.at[p]];
    TP_TRY(tp_plan_bind(precomputed->plan, precomputed->addresses, temporaries));
    return tp_plan_run(precomputed->plan);
}

void tp_precomputed_free(tp_precomputed *precomputed) {
    if (!precomputed) return;
    tp_plan_free(precomputed->plan);
    tp_subgraph_release(precomputed->subgraph);
    free(precomputed->slots.at);
    free((void *)precomputed->addresses);
    free(precomputed);
}
