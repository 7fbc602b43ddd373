/* Precomputed values. A training step begins by rounding each weight, or by finding its amax, and ends by writing the
 * weight. This pass moves such work to the end of the run before, where it joins the kernel that writes the weight and
 * so costs no read. The values wait in the arena, and refresh.c makes them if they are not there.
 *
 * The work may read one weight, numbers, and small state that the run writes too, such as a history of amaxes. It is
 * copied to the end of the graph, where it reads their last values. A trial of the fuser then says which copies to use,
 * and the others are left dead. */
#include "compiler/precompute.h"

#include "compiler/passes.h"

/* A smaller weight's cast costs less than the launch that a second kind of update would take. */
enum { FEWEST_ELEMENTS = 1 << 16, MOST_STATE_BYTES = 1 << 17 };
/* In place of a weight's slot + 1. */
enum { IMMOVABLE = 0, NO_WEIGHT = -1 };

/* Of a value that the graph had before the pass. */
typedef struct {
    int weight; /* the slot that it is a function of, + 1 */
    int last;   /* the last materialized node that reads it */
    int ends;   /* how many slots end with it */
    int copy;   /* the same function of the last values */
    int amax;   /* for the result of a check for overflow: the amax of its copy */
    int seen;   /* for the same, once the check is bypassed: the value that it saw */
    bool stored, based;
    bool joins;          /* its copy needs no kernel but the one that writes the weight */
    bool chosen, needed; /* it is precomputed; that or a step on the way */
} Use;

typedef struct {
    tp_program *program;
    tp_graph *graph;
    tp_fusion *fusion;
    int node_count, value_count, slot_count; /* before the pass */
    Use *uses;                               /* per value */
    int64_t *held;                           /* per node: the bytes of temporaries while it runs */
    bool *rereads;                           /* per group: it reads a weight for something that stays */
} Precomputing;

static Use *use_of(const Precomputing *pass, int n) {
    return &pass->uses[tp_node_output(&pass->graph->nodes.at[n])->value];
}

/* The node that writes the weight that the value is a function of. */
static int writer_of(const Precomputing *pass, const Use *use) {
    return pass->graph->values.at[pass->graph->slots.at[use->weight - 1].last].producer;
}

static void forget_fusion(const Precomputing *pass) {
    tp_plan_free(pass->fusion->plan);
    tp_fusion_free(pass->fusion);
}

/* Starts the passes afresh, on the graph as it is now. */
static tp_status materialize(const Precomputing *pass) {
    forget_fusion(pass);
    TP_TRY(tp_fusion_begin(pass->fusion, pass->graph, &(tp_plan_options){0}));
    return tp_materialize_nodes(pass->fusion);
}

/* ---- What can move ---- */

/* A captured storage that only ops can change, and that the program writes. */
static bool is_state(const tp_binding *binding) {
    return binding->kind == TP_BIND_CAPTURED && binding->written && !binding->storage->exposed;
}

/* Large state that the program ends by writing in one pointwise loop. */
static bool is_weight(const tp_program *program, int s) {
    const tp_graph *graph = &program->graph;
    const tp_node *writer = is_state(&program->bindings[s]) ? tp_producer_of(graph, graph->slots.at[s].last) : NULL;
    return writer && writer->kind == TP_MAP && writer->count >= FEWEST_ELEMENTS && tp_writes_whole(graph, writer);
}

static bool is_watch(const tp_node *node) { return node->kind == TP_MAP && node->op == TP_OP_watch_overflow; }

/* Whether the node is a check for overflow whose readers can read its input instead. */
static bool can_bypass(const Precomputing *pass, const tp_node *node) {
    const tp_operand *input = node->operands, *output = tp_node_output(node);
    const tp_value *values = pass->graph->values.at;
    return is_watch(node) && input->kind == TP_BUFFER && node->operands[1].kind == TP_CONSTANT &&
           input->dtype == TP_FLOAT32 && output->dtype == TP_FLOAT32 && tp_map_is_identity(&input->map) &&
           tp_writes_whole(pass->graph, node) && values[input->value].bytes == values[output->value].bytes &&
           pass->uses[input->value].weight > 0 && !pass->uses[output->value].based &&
           !pass->fusion->wanted[output->value];
}

/* Work on a stored result of the weight stays: it reads no weight, or needs all of it first. */
static int weight_of(const Precomputing *pass, const tp_node *node) {
    const tp_operand *output = tp_node_output(node);
    if (!(tp_is_repeatable(pass->graph, node) || can_bypass(pass, node)) ||
        !(tp_writes_whole(pass->graph, node) || tp_node_transposes_matrix(pass->graph, node)) ||
        pass->graph->values.at[output->value].base >= 0)
        return IMMOVABLE;
    int weight = NO_WEIGHT;
    TP_EACH_SOURCE(pass->graph, node, source) {
        const Use *use = &pass->uses[source];
        if (use->weight == NO_WEIGHT) continue;
        if (use->weight == IMMOVABLE || (weight > 0 && use->weight != weight) ||
            (use->stored && pass->graph->values.at[source].producer >= 0))
            return IMMOVABLE;
        weight = use->weight;
    }
    return weight;
}

static void find_uses(const Precomputing *pass) {
    const tp_graph *graph = pass->graph;
    const tp_fusion *fusion = pass->fusion;
    for (int n = 0; n < graph->nodes.count; n++) {
        const tp_node *node = &graph->nodes.at[n];
        if (!fusion->nodes[n].live) continue;
        for (int i = 0; i < fusion->nodes[n].read_count; i++) {
            Use *use = &pass->uses[fusion->reads.at[fusion->nodes[n].first_read + i].value];
            use->last = n;
            use->stored |= node->kind == TP_CALL;
        }
        for (int i = 0; i < node->output_count; i++) {
            int base = graph->values.at[tp_node_output(node)[i].value].base;
            if (base >= 0) pass->uses[base] = (Use){.last = n, .based = true};
        }
        if (node->kind == TP_REDUCE) use_of(pass, n)->stored = !tp_node_run(node);
    }
    for (int s = 0; s < graph->slots.count; s++)
        if (graph->slots.at[s].first >= 0) pass->uses[graph->slots.at[s].last].ends++;
    for (int s = 0; s < graph->slots.count; s++) {
        const tp_slot *slot = &graph->slots.at[s];
        const tp_binding *binding = &pass->program->bindings[s];
        if (!is_state(binding) || pass->uses[slot->last].ends > 1) continue; /* the copies could not tell them apart */
        Use *use = &pass->uses[slot->first];
        use->weight = is_weight(pass->program, s) ? s + 1 : binding->bytes <= MOST_STATE_BYTES ? NO_WEIGHT : IMMOVABLE;
        use->copy = slot->last;
        use->joins = true;
    }
    for (int n = 0; n < graph->nodes.count; n++)
        if (fusion->nodes[n].live && graph->nodes.at[n].kind != TP_CALL)
            use_of(pass, n)->weight = weight_of(pass, &graph->nodes.at[n]);
}

/* ---- What there is room for ---- */

static bool is_temporary(const Precomputing *pass, int v) {
    int producer = pass->graph->values.at[v].producer;
    return producer >= 0 && !pass->fusion->wanted[v] && pass->uses[v].last >= producer;
}

/* Fills in `held`, and returns the call during which it is most. Loops hold less than it seems, once fused. */
static int find_peak(const Precomputing *pass) {
    const tp_graph *graph = pass->graph;
    for (int v = 0; v < graph->values.count; v++) {
        if (!is_temporary(pass, v)) continue;
        pass->held[graph->values.at[v].producer] += graph->values.at[v].bytes;
        pass->held[pass->uses[v].last + 1] -= graph->values.at[v].bytes;
    }
    int peak = graph->nodes.count; /* where nothing is held */
    for (int n = 0; n < graph->nodes.count; n++) pass->held[n + 1] += pass->held[n];
    for (int n = 0; n < graph->nodes.count; n++)
        if (graph->nodes.at[n].kind == TP_CALL && pass->held[n] > pass->held[peak]) peak = n;
    return peak;
}

static int call_before(const Precomputing *pass, int n) {
    while (n && pass->graph->nodes.at[n].kind != TP_CALL) n--;
    return n;
}

/* The bytes of the temporaries at the peak that could borrow the value's place: those made after its last use. A
 * gradient lasts until the update, so it cannot lie there. The borrowers must therefore be gone when the first gradient
 * after the peak is made, and its bytes count against them. */
static int64_t borrowers(const Precomputing *pass, const Use *use, int peak) {
    const tp_value *values = pass->graph->values.at;
    int update = call_before(pass, writer_of(pass, use)) + 1, until = update;
    int64_t bytes = 0;
    for (int v = 0; v < pass->value_count; v++) {
        bool lasts = is_temporary(pass, v) && values[v].bytes >= FEWEST_ELEMENTS && pass->uses[v].last >= update;
        if (!lasts || values[v].producer <= peak || values[v].producer >= until) continue;
        until = values[v].producer;
        bytes = -values[v].bytes;
    }
    for (int v = 0; v < pass->value_count; v++) {
        int first = values[v].producer, last = pass->uses[v].last;
        if (pass->uses[v].based && last == peak) continue; /* its memory goes on as the result's */
        if (is_temporary(pass, v) && use->last < first && first <= peak && peak <= last && last < until)
            bytes += values[v].bytes;
    }
    return bytes;
}

/* Holds the value from the call before its weight's update to its last use in the next run, unless that takes a call
 * past `limit`. */
static bool hold(const Precomputing *pass, int v, int64_t limit) {
    const tp_node *nodes = pass->graph->nodes.at;
    const tp_value *value = &pass->graph->values.at[v];
    int again = (int)tp_max(call_before(pass, writer_of(pass, &pass->uses[v])), pass->uses[v].last + 1);
    for (int holding = 0; holding < 2; holding++) {
        for (int n = 0; n < pass->node_count; n++) {
            if (nodes[n].kind != TP_CALL || (n >= value->producer && n < again)) continue;
            if (holding)
                pass->held[n] += value->bytes;
            else if (pass->held[n] + value->bytes > limit)
                return false;
        }
    }
    return true;
}

/* Takes what has to be in memory anyway: the operands of calls, and maxima. The margin is for the latter. A value that
 * is dead at the peak must lend its place then, as must all that are used after it. */
static void choose(const Precomputing *pass) {
    int peak = find_peak(pass);
    int64_t most = pass->held[peak], lent = 0;
    for (int v = pass->value_count - 1; v >= 0; v--) {
        Use *use = &pass->uses[v];
        const tp_node *node = tp_producer_of(pass->graph, v);
        if (use->weight <= 0 || !use->stored || !node || is_watch(node) || use->based) continue;
        bool small = node->kind == TP_REDUCE;
        if (pass->fusion->wanted[v] && !small) continue; /* it would be copied out */
        int64_t lends = use->last < peak && !small ? pass->graph->values.at[v].bytes : 0;
        use->chosen =
            (!lends || lent + lends <= borrowers(pass, use, peak)) && hold(pass, v, most + small * most / 4096);
        lent += use->chosen ? lends : 0;
    }
}

/* Returns how many values are needed. */
static int find_needed(const Precomputing *pass) {
    int count = 0;
    for (int v = 0; v < pass->value_count; v++) pass->uses[v].needed = pass->uses[v].chosen;
    for (int n = pass->node_count - 1; n >= 0; n--) {
        const tp_node *node = &pass->graph->nodes.at[n];
        if (node->kind == TP_CALL || !use_of(pass, n)->needed) continue;
        TP_EACH_SOURCE(pass->graph, node, source) pass->uses[source].needed = true;
    }
    for (int v = 0; v < pass->value_count; v++) count += pass->uses[v].needed;
    return count;
}

static bool is_needed(const Precomputing *pass, int n) {
    return pass->graph->nodes.at[n].kind != TP_CALL && use_of(pass, n)->needed;
}

/* ---- Copying ---- */

/* Appends the node beside the writer of the use's weight, and sets `*made` to its result, of so many bytes. */
static tp_status append(const Precomputing *pass, const Use *use, tp_node node, int64_t bytes, int *made) {
    const tp_node *beside = &pass->graph->nodes.at[use->weight > 0 ? writer_of(pass, use) : pass->node_count - 1];
    node.place = beside->place;
    node.epoch = beside->epoch;
    node.allows_fma = true; /* or the update would round differently */
    const tp_node *copy = tp_graph_append(pass->graph, node, bytes);
    if (!copy) return TP_OUT_OF_MEMORY;
    *made = tp_node_output(copy)->value;
    return TP_OK;
}

/* A check for overflow must stay where it is, since the flag may be reset between two runs. So the copies go round it,
 * and leave it the amax of what it would see. */
static tp_status copy_node(const Precomputing *pass, int n) {
    tp_node node = pass->graph->nodes.at[n];
    Use *use = use_of(pass, n);
    int64_t count = node.count, bytes = pass->graph->values.at[tp_node_output(&node)->value].bytes;
    tp_operand operands[TP_MAX_ARITY + 1];
    node.operands = memcpy(operands, node.operands, ((size_t)node.input_count + 1) * sizeof *operands);
    for (int i = 0; i < node.input_count; i++)
        if (operands[i].kind == TP_BUFFER) operands[i].value = pass->uses[operands[i].value].copy;
    if (!is_watch(&node)) return append(pass, use, node, bytes, &use->copy);
    use->copy = operands->value;
    operands[1] = operands[0];
    node = (tp_node){TP_MAP, TP_OP_abs, TP_FLOAT32, count, .input_count = 1, 1, operands};
    TP_TRY(append(pass, use, node, bytes, &operands->value));
    operands[1].map = tp_map_identity(1);
    node = (tp_node){TP_REDUCE, TP_MAX, TP_FLOAT32, count, count, .axis = TP_TOTAL, .input_count = 1, 1, operands};
    return append(pass, use, node, sizeof(float), &use->amax);
}

/* What a run leaves the next one for this value, or 0. */
static int carried_for(const Use *use) { return use->chosen ? use->copy : use->needed ? use->amax : 0; }

static tp_status add_slot(tp_graph *graph, int first, int last) {
    tp_slot slot = {NULL, first, last, .wanted = true, .in_arena = true, .alignment = 16};
    if (first >= 0)
        graph->values.at[first] = (tp_value){graph->values.at[last].bytes, -1, -1, graph->slots.count, false};
    return TP_PUSH(graph->slots, slot) ? TP_OK : TP_OUT_OF_MEMORY;
}

/* ---- The trial ---- */

/* Keeps the choices whose copies join the kernel that writes their weight. */
static void keep_joining(const Precomputing *pass) {
    const tp_fusion *fusion = pass->fusion;
    for (int n = 0; n < pass->node_count; n++) {
        if (!is_needed(pass, n)) continue;
        Use *use = use_of(pass, n);
        int copy = pass->graph->values.at[use->amax ? use->amax : use->copy].producer;
        use->joins = use->weight == NO_WEIGHT || !fusion->nodes[copy].materialized ||
                     tp_group_of(fusion, copy) == tp_group_of(fusion, writer_of(pass, use));
        TP_EACH_SOURCE(pass->graph, &pass->graph->nodes.at[n], source) use->joins &= pass->uses[source].joins;
        use->chosen &= use->joins;
    }
}

/* Keeps the roundings that leave their kernel no weight to read. Maxima stay chosen: they free its loop to join others.
 */
static void keep_sparing(const Precomputing *pass) {
    const tp_fusion *fusion = pass->fusion;
    find_needed(pass);
    for (int n = 0; n < pass->node_count; n++) {
        for (int i = 0; i < fusion->nodes[n].read_count && !is_needed(pass, n); i++) {
            int v = fusion->reads.at[fusion->nodes[n].first_read + i].value;
            pass->rereads[tp_group_of(fusion, n)] |= pass->graph->values.at[v].slot >= 0 && pass->uses[v].weight > 0;
        }
    }
    for (int n = 0; n < pass->node_count; n++)
        if (pass->graph->nodes.at[n].kind == TP_MAP) use_of(pass, n)->chosen &= !pass->rereads[tp_group_of(fusion, n)];
}

/* Fuses the graph with both the originals and the copies in it. */
static tp_status try_copies(Precomputing *pass) {
    for (int n = 0; n < pass->node_count; n++)
        if (is_needed(pass, n)) TP_TRY(copy_node(pass, n));
    for (int v = 0; v < pass->value_count; v++)
        if (carried_for(&pass->uses[v])) TP_TRY(add_slot(pass->graph, -1, carried_for(&pass->uses[v])));
    TP_TRY(materialize(pass));
    TP_TRY(tp_assign_buffers(pass->fusion));
    TP_TRY(tp_find_groups(pass->fusion));
    keep_joining(pass);
    keep_sparing(pass);
    pass->graph->slots.count = pass->slot_count;
    return TP_OK;
}

/* ---- Rewriting ---- */

/* Makes the check look only at the amax that the run before left. Nothing reads its result now, so a slot keeps it. */
static tp_status watch_amax(tp_graph *graph, tp_node *watch, Use *use) {
    use->seen = watch->operands->value;
    watch->count = 1;
    for (int i = 0; i <= watch->input_count; i++) watch->operands[i].map = tp_map_identity(1);
    watch->operands->value = graph->values.count;
    graph->values.at[tp_node_output(watch)->value].bytes = sizeof(float);
    if (!TP_PUSH(graph->values, (tp_value){0})) return TP_OUT_OF_MEMORY;
    TP_TRY(add_slot(graph, watch->operands->value, use->amax));
    return add_slot(graph, -1, tp_node_output(watch)->value);
}

static bool regrow(void *array, int count, int more, size_t size) {
    void *larger = tp_calloc((size_t)count + (size_t)more, size);
    if (!larger) return false;
    memcpy(larger, *(void **)array, (size_t)count * size);
    free(*(void **)array);
    *(void **)array = larger;
    return true;
}

/* Makes each chosen value the first of a slot in the arena, and its copy the last. Each needed value takes at most two
 * slots, and has at most two nodes. */
static tp_status rewrite(const Precomputing *pass, int needed, int *copies, int *sources) {
    tp_program *program = pass->program;
    tp_graph *graph = pass->graph;
    if (!regrow(&program->bindings, pass->slot_count, 2 * needed, sizeof *program->bindings) ||
        !regrow((void *)&program->addresses, pass->slot_count, 2 * needed, sizeof *program->addresses))
        return TP_OUT_OF_MEMORY;
    for (int i = 0; i < 2 * needed; i++)
        program->bindings[pass->slot_count + i] = (tp_binding){TP_BIND_ARENA, .staged_at = -1};
    int copy_count = 0, source_count = 0;
    for (int n = 0; n < pass->node_count; n++) {
        tp_node *node = &graph->nodes.at[n];
        for (tp_operand *input = node->operands; input < tp_node_output(node); input++)
            if (input->kind == TP_BUFFER && pass->uses[input->value].needed && pass->uses[input->value].amax)
                input->value = pass->uses[input->value].seen;
        if (!is_needed(pass, n)) continue;
        Use *use = use_of(pass, n);
        int copy = graph->values.at[use->amax ? use->amax : use->copy].producer;
        if (use->amax) copies[copy_count++] = copy - 1; /* the magnitudes */
        copies[copy_count++] = copy;
        if (use->amax) TP_TRY(watch_amax(graph, node, use));
        if (use->chosen) TP_TRY(add_slot(graph, tp_node_output(node)->value, use->copy));
    }
    for (int s = 0; s < pass->slot_count; s++)
        if (graph->slots.at[s].first >= 0 && pass->uses[graph->slots.at[s].first].needed) sources[source_count++] = s;
    return tp_precomputed_cut(program, copy_count, copies, source_count, sources);
}

static tp_status run(Precomputing *pass) {
    TP_TRY(materialize(pass));
    find_uses(pass);
    choose(pass);
    if (find_needed(pass)) TP_TRY(try_copies(pass));
    int needed = find_needed(pass);
    if (!needed) return TP_OK;
    int *numbers = tp_calloc(3 * (size_t)needed, sizeof *numbers);
    tp_status status = numbers ? rewrite(pass, needed, numbers + needed, numbers) : TP_OUT_OF_MEMORY;
    free(numbers);
    return status;
}

tp_status tp_precompute(tp_program *program) {
    tp_graph *graph = &program->graph;
    bool any = false;
    for (int s = 0; s < graph->slots.count; s++) any |= is_weight(program, s);
    if (!any) return TP_OK;
    Precomputing pass = {program,
                         graph,
                         &(tp_fusion){0},
                         graph->nodes.count,
                         graph->values.count,
                         graph->slots.count,
                         tp_calloc((size_t)graph->values.count, sizeof *pass.uses),
                         tp_calloc((size_t)graph->nodes.count + 1, sizeof *pass.held),
                         tp_calloc(3 * (size_t)graph->nodes.count, sizeof *pass.rereads)}; /* with the copies */
    tp_status status = pass.uses && pass.held && pass.rereads ? run(&pass) : TP_OUT_OF_MEMORY;
    if (status) graph->slots.count = pass.slot_count; /* the others may have no bindings */
    forget_fusion(&pass);
    free(pass.uses);
    free(pass.held);
    free(pass.rereads);
    return status;
}
