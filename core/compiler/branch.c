/* Skips heavy work under a false condition. A write under tp_when_begin is where(condition, new, old), so a value that
 * reaches nothing but such a `new` may hold anything when the condition is false: it is *guarded* by it. A run of
 * guarded nodes around a library call becomes one call that tests the condition first. Pointwise nodes after it stay
 * outside, where they fuse with the write; they cannot fault on unspecified inputs, as a gather could.
 * But a temporary that only the write reads is written inside, so that it need not be copied when nothing changes.
 *
 * Loops before the call that continue from a write, as an optimiser's direction does from its momentum, stay outside
 * too. These *early* loops share the pass that the write makes in any case. */
#include "compiler/passes.h"
#include "compiler/subgraph.h"

enum { UNUSED = -2, ALWAYS = -1 }; /* as guards, beside the values of conditions */
/* The early loops of all writes hold their results at once. A batch does that anyway for matrices up to this size in 16
 * bits (batch.c), and beyond it the products take so long that a pass is not worth the memory. */
enum { LONGEST_EARLY_LOOP = 1 << 24 };

typedef struct {
    int guard;
    int readers, last_reader; /* live nodes */
    bool unspecified;         /* when the guard is false */
    bool faults;              /* it comes from the device's flags alone */
    int64_t longest, written; /* see measure_loops */
    bool called;              /* a guarded call reads it */
    bool early;               /* it is made outside, before the branch */
    int branch;               /* the first node + 1 of the last branch that made or read it */
} Use;

typedef struct {
    int guard;
    bool inside;  /* a branch */
    bool updates; /* it is a write inside a branch */
} Work;

typedef struct {
    tp_graph *graph;
    Use *uses;           /* per value */
    Work *work;          /* per node */
    TP_ARRAY(int) nodes; /* of the open branch */
    TP_ARRAY(tp_slot_values) slots;
} Branching;

/* ---- Guards ---- */

static bool is_condition(const tp_graph *graph, const tp_operand *operand) {
    return operand->kind == TP_BUFFER && graph->values.at[operand->value].condition;
}

static bool is_write(const tp_graph *graph, const tp_node *node) {
    return node->kind == TP_MAP && node->op == TP_OP_where && is_condition(graph, node->operands);
}

static bool reads_flag(const tp_node *node) { return node->flags_read && !node->routine->hold; }

/* The condition around this one, or ALWAYS. */
static int enclosing(const tp_graph *graph, int condition) {
    const tp_node *node = tp_producer_of(graph, condition);
    bool nested =
        node && node->kind == TP_MAP && node->op == TP_OP_logical_and && is_condition(graph, node->operands + 1);
    return nested ? node->operands[1].value : ALWAYS;
}

/* The innermost condition that both guards imply. An enclosing condition is the earlier value. */
static int common_guard(const tp_graph *graph, int a, int b) {
    if (a == UNUSED || b == UNUSED) return (int)tp_max(a, b);
    if (a == b || a == ALWAYS || b == ALWAYS) return (int)tp_min(a, b);
    return common_guard(graph, (int)tp_min(a, b), enclosing(graph, (int)tp_max(a, b)));
}

static void find_guards(const Branching *pass) {
    const tp_graph *graph = pass->graph;
    for (int v = 0; v < graph->values.count; v++) pass->uses[v].guard = UNUSED;
    for (int s = 0; s < graph->slots.count; s++)
        if (graph->slots.at[s].wanted) pass->uses[graph->slots.at[s].last].guard = ALWAYS;
    for (int n = graph->nodes.count - 1; n >= 0; n--) {
        const tp_node *node = &graph->nodes.at[n];
        int guard = node->kind == TP_CALL && node->routine->has_effects ? ALWAYS : UNUSED;
        for (int i = 0; i < node->output_count; i++)
            guard = common_guard(graph, guard, pass->uses[tp_node_output(node)[i].value].guard);
        while (guard >= 0 && graph->values.at[guard].producer >= n) guard = enclosing(graph, guard);
        if (guard >= 0 && reads_flag(node)) guard = ALWAYS;
        pass->work[n].guard = guard;
        bool writes = is_write(graph, node);
        for (int i = 0; guard != UNUSED && i < node->input_count + node->output_count; i++) {
            int source = tp_node_source(graph, node, i);
            if (source < 0) continue;
            Use *use = &pass->uses[source];
            use->guard = common_guard(graph, use->guard, writes && i == 1 ? node->operands->value : guard);
            use->readers++;
            use->last_reader = (int)tp_max(use->last_reader, n);
        }
    }
}

/* ---- What goes inside ---- */

/* A condition made of the device's flags is false only after a fault, so a branch on it would not pay. */
static void find_fault_checks(const Branching *pass) {
    for (int n = 0; n < pass->graph->nodes.count; n++) {
        const tp_node *node = &pass->graph->nodes.at[n];
        bool any = reads_flag(node), all = true;
        TP_EACH_SOURCE(pass->graph, node, source) {
            any = true;
            all &= pass->uses[source].faults;
        }
        pass->uses[tp_node_output(node)->value].faults = any && all;
    }
}

/* For each guarded value: the longest loop that it needs, and the longest write under its guard that it comes from. */
static void measure_loops(const Branching *pass) {
    const tp_graph *graph = pass->graph;
    for (int n = 0; n < graph->nodes.count; n++) {
        const tp_node *node = &graph->nodes.at[n];
        if (pass->work[n].guard < 0) continue;
        bool harmless = (node->kind == TP_MAP || node->kind == TP_REDUCE) && !tp_node_flags_raised(node);
        int64_t longest = harmless ? node->count : INT64_MAX, written = 0;
        TP_EACH_SOURCE(graph, node, source) {
            const tp_node *from = tp_producer_of(graph, source);
            bool follows = from && is_write(graph, from) && from->operands->value == pass->work[n].guard;
            longest = tp_max(longest, pass->uses[source].longest);
            written = tp_max(written, follows ? from->count : pass->uses[source].written);
            pass->uses[source].called |= node->kind == TP_CALL;
        }
        for (int i = 0; i < node->output_count; i++) {
            pass->uses[tp_node_output(node)[i].value].longest = longest;
            pass->uses[tp_node_output(node)[i].value].written = written;
        }
    }
}

/* Whether a loop writes at most half the bytes that it reads. */
static bool shrinks(const tp_node *node) {
    int64_t balance = 0;
    for (const tp_operand *x = node->operands; x <= tp_node_output(node); x++)
        if (x->kind == TP_BUFFER)
            balance += (x == tp_node_output(node) ? -2 : 1) * tp_map_distinct(&x->map) * tp_dtype_size(x->dtype);
    return balance >= 0;
}

/* Marks the loops that continue from a write, are no longer than it and cannot fault. The branch gets their results
 * through memory, so they end with one that a call needs there anyway, or with one that shrinks. */
static void find_early_loops(const Branching *pass) {
    const tp_graph *graph = pass->graph;
    measure_loops(pass);
    for (int n = graph->nodes.count - 1; n >= 0; n--) {
        const tp_node *node = &graph->nodes.at[n];
        if (pass->work[n].guard < 0) continue;
        Use *use = &pass->uses[tp_node_output(node)->value];
        use->early |= use->longest <= tp_min(use->written, LONGEST_EARLY_LOOP) && (use->called || shrinks(node));
        TP_EACH_SOURCE(graph, node, source) pass->uses[source].early |= use->early;
    }
}

/* Whether the node writes what may be skipped over the whole of a temporary that nothing else reads. */
static bool updates_temporary(const Branching *pass, int n) {
    const tp_graph *graph = pass->graph;
    const tp_node *node = &graph->nodes.at[n];
    if (pass->work[n].guard != ALWAYS || !is_write(graph, node)) return false;
    const tp_operand *new = node->operands + 1, *old = new + 1, *output = tp_node_output(node);
    if (new->kind != TP_BUFFER || old->kind != TP_BUFFER || !tp_writes_whole(graph, node)) return false;
    const tp_value *value = &graph->values.at[old->value];
    return pass->uses[new->value].unspecified && pass->uses[new->value].guard == node->operands->value &&
           pass->uses[old->value].readers == 1 && value->producer >= 0 && old->dtype == output->dtype &&
           value->bytes == graph->values.at[output->value].bytes && tp_map_is_identity(&old->map);
}

/* Takes in the guarded calls, and all but plain maps that read what may be skipped. Returns whether it took any. */
static bool take_readers(const Branching *pass) {
    bool took = false;
    for (int n = 0; n < pass->graph->nodes.count; n++) {
        const tp_node *node = &pass->graph->nodes.at[n];
        Work *work = &pass->work[n];
        if (updates_temporary(pass, n)) {
            *work = (Work){node->operands->value, .inside = true, .updates = true};
            took = true;
        }
        if (work->guard < 0 || work->updates || pass->uses[work->guard].faults) continue;
        bool unspecified = work->inside || node->kind == TP_CALL;
        TP_EACH_SOURCE(pass->graph, node, source) unspecified |= pass->uses[source].unspecified;
        for (int i = 0; i < node->output_count; i++)
            pass->uses[tp_node_output(node)[i].value].unspecified = unspecified;
        if (work->inside || !unspecified || (node->kind == TP_MAP && !tp_node_flags_raised(node))) continue;
        took = work->inside = true;
    }
    return took;
}

static void take_producers(const Branching *pass) {
    for (int n = pass->graph->nodes.count - 1; n >= 0; n--) {
        TP_EACH_SOURCE(pass->graph, &pass->graph->nodes.at[n], source) {
            int producer = pass->graph->values.at[source].producer;
            bool stays = pass->graph->values.at[source].condition || pass->uses[source].early;
            if (pass->work[n].inside && producer >= 0 && !stays)
                pass->work[producer].inside |= pass->work[producer].guard == pass->work[n].guard;
        }
    }
}

/* ---- Rewriting ---- */

/* The value that the node writes over inside its branch, or -1. */
static int updated(const Branching *pass, int n) {
    return pass->work[n].updates ? pass->graph->nodes.at[n].operands[2].value : -1;
}

static tp_status find_slots(Branching *pass, int *inputs) {
    const tp_graph *graph = pass->graph;
    int first = pass->nodes.at[0], last = pass->nodes.at[pass->nodes.count - 1], guard = pass->work[first].guard;
    pass->slots.count = 0;
    pass->uses[guard].branch = first + 1;
    bool fits = TP_PUSH(pass->slots, (tp_slot_values){guard, -1});
    for (int k = 0; k < pass->nodes.count; k++) {
        TP_EACH_SOURCE(graph, &graph->nodes.at[pass->nodes.at[k]], source) {
            if (source == updated(pass, pass->nodes.at[k])) continue;
            if (pass->uses[source].branch != first + 1) fits &= TP_PUSH(pass->slots, (tp_slot_values){source, -1});
            pass->uses[source].branch = first + 1;
        }
    }
    *inputs = pass->slots.count;
    for (int k = 0; k < pass->nodes.count; k++) {
        const tp_node *node = &graph->nodes.at[pass->nodes.at[k]];
        for (int i = 0; i < node->output_count; i++) {
            int value = tp_node_output(node)[i].value;
            int old = updated(pass, pass->nodes.at[k]);
            if (old >= 0 || pass->uses[value].last_reader > last)
                fits &= TP_PUSH(pass->slots, (tp_slot_values){old, value});
            pass->uses[value].last_reader = 0;
        }
    }
    return fits ? TP_OK : TP_OUT_OF_MEMORY;
}

/* Puts the call in the place of the branch's last node. Nothing reads the others any more. */
static tp_status close_branch(Branching *pass) {
    tp_graph *graph = pass->graph;
    if (!pass->nodes.count) return TP_OK;
    int inputs = 0, last = pass->nodes.at[pass->nodes.count - 1];
    TP_TRY(find_slots(pass, &inputs));
    tp_subgraph *subgraph =
        tp_subgraph_new(graph, pass->nodes.count, pass->nodes.at, pass->slots.count, pass->slots.at);
    tp_operand *operands = subgraph ? tp_calloc((size_t)pass->slots.count, sizeof *operands) : NULL;
    if (!operands) return tp_subgraph_release(subgraph), tp_failure();
    for (int s = 0; s < pass->slots.count; s++) {
        int v = (int)tp_max(pass->slots.at[s].input, pass->slots.at[s].output);
        tp_value *value = &graph->values.at[v];
        operands[s] = (tp_operand){TP_BUFFER, TP_UINT8, v, .map = {2, 0, {1, value->bytes}, {0, 1}}};
        if (s >= inputs) *value = (tp_value){value->bytes, last, pass->slots.at[s].input, -1, value->condition};
    }
    tp_node call = tp_subgraph_call(subgraph, true), *replaced = &graph->nodes.at[last];
    call.input_count = inputs;
    call.output_count = pass->slots.count - inputs;
    call.operands = operands;
    call.place = replaced->place;
    call.epoch = replaced->epoch;
    tp_node_hold(replaced, -1);
    free(replaced->operands);
    *replaced = call;
    pass->nodes.count = 0;
    return TP_OK;
}

static bool ends_branch(const Branching *pass, int n) {
    const tp_node *node = &pass->graph->nodes.at[n];
    int first = pass->nodes.at[0];
    if (pass->work[n].inside) return pass->work[n].guard != pass->work[first].guard;
    bool ends = node->flags_read;
    TP_EACH_SOURCE(pass->graph, node, source) ends |= pass->uses[source].branch == first + 1;
    return ends;
}

static tp_status rewrite(Branching *pass) {
    find_fault_checks(pass);
    find_early_loops(pass);
    while (take_readers(pass)) take_producers(pass);
    for (int n = 0; n < pass->graph->nodes.count; n++) {
        const tp_node *node = &pass->graph->nodes.at[n];
        if (pass->nodes.count && pass->work[n].guard != UNUSED && ends_branch(pass, n)) TP_TRY(close_branch(pass));
        if (!pass->work[n].inside) continue;
        if (!TP_PUSH(pass->nodes, n)) return TP_OUT_OF_MEMORY;
        for (int i = 0; i < node->output_count; i++)
            pass->uses[tp_node_output(node)[i].value].branch = pass->nodes.at[0] + 1;
    }
    return close_branch(pass);
}

/* With `guards`, it only finds those. */
static tp_status run(tp_graph *graph, int *guards) {
    Branching pass = {graph, .uses = tp_calloc((size_t)graph->values.count, sizeof *pass.uses),
                      .work = tp_calloc((size_t)graph->nodes.count, sizeof *pass.work)};
    tp_status status = pass.uses && pass.work ? TP_OK : TP_OUT_OF_MEMORY;
    if (!status) find_guards(&pass);
    for (int n = 0; !status && guards && n < graph->nodes.count; n++) guards[n] = pass.work[n].guard;
    if (!status && !guards) status = rewrite(&pass);
    free(pass.uses);
    free(pass.work);
    free(pass.nodes.at);
    free(pass.slots.at);
    return status;
}

tp_status tp_graph_guards(tp_graph *graph, int *guards) { return run(graph, guards); }
tp_status tp_graph_branch(tp_graph *graph) { return run(graph, NULL); }
