/* Puts the groups in order as steps. Steps follow the program's own order, with three exceptions: a call with effects
 * and the kernels that feed it go as soon as they can; tiny kernels, and those that finish side outputs, wait until one
 * is needed; and ready kernels of one signature are launched together, as a list.
 *
 * The wait for a collective keeps its place, and a start may pass only the last few waits. So a collective that needs
 * nothing, such as the one that fetches a weight, runs beside the use of the few before it, and no earlier. */
#include "compiler/order.h"

#include <limits.h>

/* Output that a kernel may make early although it reads less than that, such as a fill. */
enum { SMALL_OUTPUT = 1 << 16, PRIORITY_DEPTH = 4, TINY_LOOP = 4096 };
/* A loop that is over so soon that its launch costs more than its divisions. */
enum { SHORT_LOOP = 1 << 22 };

/* ---- Tasks ---- */

tp_status tp_adopt_kernel(tp_plan *plan, tp_subkernel *subkernel, tp_kernel *kernel) {
    if (!kernel) return tp_failure();
    if (!subkernel->product) tp_backend_of(plan->device)->schedule(plan->device, kernel);
    tp_kernel *copy = &subkernel->kernel;
    *copy = *kernel;
    copy->instructions.at = tp_plan_allocate(plan, (size_t)kernel->instructions.count, sizeof *kernel->instructions.at);
    copy->accesses.at = tp_plan_allocate(plan, (size_t)kernel->accesses.count, sizeof *kernel->accesses.at);
    if (!copy->instructions.at || !copy->accesses.at) return TP_OUT_OF_MEMORY;
    memcpy(copy->instructions.at, kernel->instructions.at,
           (size_t)kernel->instructions.count * sizeof *kernel->instructions.at);
    memcpy(copy->accesses.at, kernel->accesses.at, (size_t)kernel->accesses.count * sizeof *kernel->accesses.at);
    return TP_OK;
}

tp_subkernel *tp_subkernel_of(tp_fusion *fusion, int g) {
    const tp_group *group = &fusion->groups[g];
    tp_subkernel *subkernel = tp_plan_allocate(fusion->plan, 1, sizeof *subkernel + (size_t)group->size * sizeof(int));
    if (!subkernel) return NULL;
    subkernel->nodes = (int *)(subkernel + 1);
    subkernel->why_unfused = group->why_unfused;
    for (int n = g; n >= 0; n = fusion->nodes[n].next_in_group) {
        int at = subkernel->node_count++;
        for (; at && subkernel->nodes[at - 1] > n; at--) subkernel->nodes[at] = subkernel->nodes[at - 1];
        subkernel->nodes[at] = n;
    }
    return subkernel;
}

static tp_status add_group(tp_ordering *ordering, int g) {
    tp_fusion *fusion = ordering->fusion;
    const tp_group *group = &fusion->groups[g];
    tp_subkernel *subkernel = tp_subkernel_of(fusion, g);
    if (!subkernel) return TP_OUT_OF_MEMORY;
    const tp_node *node = &fusion->graph->nodes.at[g];
    bool evaluates = fusion->options.unfused && tp_backend_of(ordering->plan->device)->evaluate;
    tp_task task = {subkernel,
                    node->kind == TP_CALL ? TP_STEP_CALL
                    : evaluates           ? TP_STEP_EVALUATE
                                          : TP_STEP_KERNEL,
                    .order = group->order,
                    .epoch = node->epoch,
                    .place = node->place,
                    .first_edge = -1};
    if (task.kind == TP_STEP_KERNEL) {
        tp_kernel *kernel;
        TP_TRY(tp_offer_epilogue(fusion, subkernel, &kernel));
        TP_TRY(tp_adopt_kernel(ordering->plan, subkernel, kernel ? kernel : tp_lower_group(fusion, subkernel, false)));
    }
    ordering->task_of[g] = ordering->tasks.count;
    return TP_PUSH(ordering->tasks, task) ? TP_OK : TP_OUT_OF_MEMORY;
}

/* A product that took an epilogue has no step of its own, and its links become the kernel's: the first
 * kernel's, if it is divided among several. */
static void join_products(const tp_ordering *ordering, int *by_order) {
    for (int t = 0; t < ordering->tasks.count; t++) {
        if (!ordering->tasks.at[t].subkernel->product) continue;
        int *task = &ordering->task_of[tp_product_of(ordering->fusion, ordering->tasks.at[t].subkernel)];
        tp_task *call = &ordering->tasks.at[*task];
        if (call->kind != TP_STEP_CALL) {
            if (ordering->tasks.at[t].order < call->order) *task = t;
            continue;
        }
        if (ordering->tasks.at[t].subkernel->epilogue.advances) {
            by_order[call->order] = t + 1;
            ordering->tasks.at[t].epoch = call->epoch;
            ordering->tasks.at[t].place = call->place;
        }
        call->done = true;
        *task = t;
    }
}

tp_status tp_link_tasks(tp_ordering *ordering, int from, int to) {
    if (from == to) return TP_OK;
    if (!TP_PUSH(ordering->edges, (tp_task_edge){to, ordering->tasks.at[from].first_edge})) return TP_OUT_OF_MEMORY;
    ordering->tasks.at[from].first_edge = ordering->edges.count - 1;
    ordering->tasks.at[to].waiting++;
    return TP_OK;
}

void tp_finalize_kernel(const tp_ordering *ordering, tp_kernel *kernel, int subkernels) {
    const tp_backend *backend = tp_backend_of(ordering->plan->device);
    kernel->listed = backend->lists && (subkernels > 1 || kernel->argument_count > TP_MAX_ARGUMENTS);
    kernel->specialized = backend->specializes && ordering->fusion->options.specialize && !kernel->listed;
}

/* ---- Order ---- */

/* The base to copy before the node writes output `i` in part, or -1 if it writes in place. */
static int copied_base(const tp_plan *plan, const tp_node *node, int i) {
    int value = tp_node_output(node)[i].value, base = plan->graph->values.at[value].base;
    for (int k = 0; k < i; k++)
        if (tp_node_output(node)[k].value == value) return -1;
    if (base < 0) return -1;
    int mine = plan->buffers.at[value].owner, its = plan->buffers.at[base].owner, slot = plan->buffers.at[mine].slot;
    return mine == its || (slot >= 0 && plan->graph->slots.at[slot].first == base) ? -1 : base;
}

/* Whether a kernel may join a list. A list is not specialized, so only a short loop may need divisions to find its
 * elements; and it runs early, so it must not hold much more memory than it reads. */
static bool may_list(const tp_ordering *ordering, const tp_task *task) {
    const tp_plan *plan = ordering->plan;
    const tp_kernel *kernel = &task->subkernel->kernel;
    if (task->kind != TP_STEP_KERNEL || !tp_backend_of(plan->device)->lists || plan->options.unfused ||
        plan->options.rebinds)
        return false;
    int64_t read = 0, made = 0;
    for (int i = 0; i < kernel->accesses.count; i++) {
        const tp_access *access = &kernel->accesses.at[i];
        if ((access->by_row.rank > 1 || access->by_col.rank > 1) && kernel->rows * kernel->cols > SHORT_LOOP)
            return false;
        if (access->value < 0) continue;
        const tp_buffer *buffer = &plan->buffers.at[access->value];
        if (!access->written)
            read += buffer->bytes;
        else if (plan->buffers.at[buffer->owner].slot < 0)
            made += buffer->bytes;
    }
    return !task->function && !task->subkernel->product && made <= 2 * read + SMALL_OUTPUT;
}

static tp_hash list_key(const tp_task *task) {
    tp_hash key = tp_kernel_signature(&task->subkernel->kernel);
    tp_hash_word(&key, (uint64_t)task->epoch);
    return key;
}

static tp_status become_ready(tp_ordering *ordering, int t) {
    tp_task *task = &ordering->tasks.at[t];
    if (task->priority ? !TP_PUSH(ordering->prioritized, t) : task->defers && !TP_PUSH(ordering->deferred, t))
        return TP_OUT_OF_MEMORY;
    if (!task->listable) return TP_OK;
    tp_hash key = list_key(task);
    task->next_ready = (int)tp_table_get(&ordering->ready, key);
    return tp_table_put(&ordering->ready, key, (uintptr_t)t + 1);
}

static tp_status copy_bases(tp_plan *plan, const tp_task *task) {
    for (int i = 0; i < task->subkernel->node_count; i++) {
        const tp_node *node = &plan->graph->nodes.at[task->subkernel->nodes[i]];
        for (int k = 0; k < node->output_count; k++) {
            tp_step copy = {TP_STEP_COPY, task->place, .from = copied_base(plan, node, k),
                            .to = tp_node_output(node)[k].value};
            if (copy.from >= 0 && !TP_PUSH(plan->steps, copy)) return TP_OUT_OF_MEMORY;
        }
    }
    return TP_OK;
}

static tp_status take_batch(tp_ordering *ordering, int t) {
    const tp_task *task = &ordering->tasks.at[t];
    ordering->batch.count = 0;
    if (!task->listable) return TP_PUSH(ordering->batch, t) ? TP_OK : TP_OUT_OF_MEMORY;
    tp_hash key = list_key(task);
    for (int next = (int)tp_table_get(&ordering->ready, key); next; next = ordering->tasks.at[next - 1].next_ready)
        if (!TP_PUSH(ordering->batch, next - 1)) return TP_OUT_OF_MEMORY;
    tp_table_remove(&ordering->ready, key);
    return TP_OK;
}

static tp_status emit(tp_ordering *ordering, int t) {
    tp_task *tasks = ordering->tasks.at;
    if (tasks[t].done) return TP_OK;
    TP_TRY(take_batch(ordering, t));
    int count = ordering->batch.count;
    tp_step step = {tasks[t].kind, tasks[t].place, count,
                    tp_plan_allocate(ordering->plan, (size_t)count, sizeof(tp_subkernel *)), .workspace = -1};
    if (!step.subkernels) return TP_OUT_OF_MEMORY;
    for (int i = 0; i < count; i++) {
        tp_task *task = &tasks[ordering->batch.at[i]];
        task->done = true;
        step.subkernels[count - 1 - i] = task->subkernel;
        tp_finalize_kernel(ordering, &task->subkernel->kernel, count);
        TP_TRY(copy_bases(ordering->plan, task));
    }
    if (!TP_PUSH(ordering->plan->steps, step)) return TP_OUT_OF_MEMORY;
    for (int i = count - 1; i >= 0; i--)
        for (int e = tasks[ordering->batch.at[i]].first_edge; e >= 0; e = ordering->edges.at[e].next)
            if (!--tasks[ordering->edges.at[e].to].waiting) TP_TRY(become_ready(ordering, ordering->edges.at[e].to));
    return TP_OK;
}

static tp_status emit_prioritized(tp_ordering *ordering) {
    for (int i = 0; i < ordering->prioritized.count; i++) TP_TRY(emit(ordering, ordering->prioritized.at[i]));
    ordering->prioritized.count = 0;
    return TP_OK;
}

static int due_of(const tp_ordering *ordering, int t) {
    tp_task *task = &ordering->tasks.at[t];
    if (task->due) return task->due;
    task->due = task->priority ? 1 : INT_MAX;
    for (int e = task->first_edge; e >= 0; e = ordering->edges.at[e].next)
        task->due = (int)tp_min(task->due, due_of(ordering, ordering->edges.at[e].to));
    return task->due;
}

/* Until no deferred task up to `epoch`, and no prioritized one, is ready. A later recompute's would bring its list.
 * Side outputs that nothing needs by `due` stay in parts, so that many are finished in one launch; but only totals
 * outlast a recompute, which is there to save memory. */
static tp_status emit_deferred(tp_ordering *ordering, int epoch, int due) {
    int kept = 0;
    for (int i = 0; i < ordering->deferred.count; i++) {
        int t = ordering->deferred.at[i];
        const tp_task *task = &ordering->tasks.at[t];
        if (task->epoch > epoch || (task->finishes && epoch <= task->last_epoch && due_of(ordering, t) > due))
            ordering->deferred.at[kept++] = t;
        else
            TP_TRY(emit(ordering, t));
        if (i == ordering->deferred.count - 1) TP_TRY(emit_prioritized(ordering));
    }
    ordering->deferred.count = kept;
    return TP_OK;
}

static const tp_node *call_of(const tp_ordering *ordering, const tp_task *task) {
    return task->kind == TP_STEP_CALL ? &ordering->plan->graph->nodes.at[task->subkernel->nodes[0]] : NULL;
}

/* Gives priority to the kernels that make a collective's input from the program's inputs, as a weight's rounding does.
 * There may be any number, and a recompute does not hold them back. */
static tp_status prioritize_senders(tp_ordering *ordering) {
    tp_task *tasks = ordering->tasks.at;
    ordering->batch.count = 0; /* the tasks that need no call's result, each after those that it does need */
    for (int t = 0; t < ordering->tasks.count; t++) {
        const tp_node *node = call_of(ordering, &tasks[t]);
        tasks[t].sends = node && node->routine->communicates;
        if (!tasks[t].waiting && !TP_PUSH(ordering->batch, t)) return TP_OUT_OF_MEMORY;
    }
    for (int i = 0; i < ordering->batch.count; i++) {
        const tp_task *task = &tasks[ordering->batch.at[i]];
        const tp_node *node = call_of(ordering, task);
        if (task->subkernel->product || (node && !node->flags_read)) continue;
        for (int e = task->first_edge; e >= 0; e = ordering->edges.at[e].next) {
            int to = ordering->edges.at[e].to;
            if (++tasks[to].reached == tasks[to].waiting && !TP_PUSH(ordering->batch, to)) return TP_OUT_OF_MEMORY;
        }
    }
    for (int i = ordering->batch.count - 1; i >= 0; i--) {
        tp_task *task = &tasks[ordering->batch.at[i]];
        if (task->kind == TP_STEP_CALL || task->subkernel->product) continue;
        for (int e = task->first_edge; e >= 0; e = ordering->edges.at[e].next)
            task->sends |= tasks[ordering->edges.at[e].to].sends;
        if (task->sends && !task->priority) task->priority = 1;
    }
    return TP_OK;
}

/* Gives priority to each call with effects, and to the last few kernels that feed it. */
static void spread_priority(const tp_ordering *ordering) {
    tp_task *tasks = ordering->tasks.at;
    bool any = false;
    for (int t = 0; t < ordering->tasks.count; t++) {
        const tp_node *node = call_of(ordering, &tasks[t]);
        if (node && node->routine->has_effects && !node->routine->blocks)
            tasks[t].priority = node->flags_read ? 1 : PRIORITY_DEPTH + 1;
        any |= tasks[t].priority > 1;
    }
    for (int priority = PRIORITY_DEPTH; any && priority > 0; priority--) {
        for (int t = 0; t < ordering->tasks.count; t++) {
            for (int e = tasks[t].first_edge; e >= 0 && tasks[t].kind != TP_STEP_CALL; e = ordering->edges.at[e].next) {
                const tp_task *next = &tasks[ordering->edges.at[e].to];
                if (next->priority > priority && (tasks[t].finishes || next->epoch == tasks[t].epoch))
                    tasks[t].priority = (int)tp_max(tasks[t].priority, priority);
            }
        }
    }
}

static tp_status prepare_tasks(tp_ordering *ordering) {
    const tp_fusion *fusion = ordering->fusion;
    for (int l = 0; l < fusion->links.count; l++) {
        const tp_link *link = &fusion->links.at[l];
        int from = tp_awaited_task(ordering, link);
        TP_TRY(tp_link_tasks(ordering, from, ordering->task_of[tp_group_of(fusion, link->to)]));
    }
    spread_priority(ordering);
    TP_TRY(prioritize_senders(ordering));
    for (int t = 0; t < ordering->tasks.count; t++) {
        tp_task *task = &ordering->tasks.at[t];
        const tp_kernel *kernel = &task->subkernel->kernel;
        bool tiny = task->kind == TP_STEP_KERNEL && kernel->rows * kernel->cols <= TINY_LOOP;
        task->defers = task->finishes || (tiny && !fusion->options.unfused);
        task->listable = may_list(ordering, task);
        if (!task->waiting) TP_TRY(become_ready(ordering, t));
    }
    return TP_OK;
}

/* `by_order` has a zero for each node, and `functions` a NULL. */
static tp_status order_tasks(tp_ordering *ordering, int *by_order, tp_function **functions) {
    const tp_fusion *fusion = ordering->fusion;
    tp_plan *plan = ordering->plan;
    for (int n = 0; n < fusion->graph->nodes.count; n++) {
        if (!fusion->nodes[n].materialized || tp_group_of(fusion, n) != n) continue;
        TP_TRY(add_group(ordering, n));
        by_order[fusion->groups[n].order] = ordering->tasks.count;
    }
    join_products(ordering, by_order);
    TP_TRY(tp_finish_side_outputs(ordering, functions));
    TP_TRY(prepare_tasks(ordering));
    for (int i = 0; i < fusion->first_copies.count; i++)
        if (!TP_PUSH(plan->steps, fusion->first_copies.at[i])) return TP_OUT_OF_MEMORY;
    for (int at = fusion->graph->nodes.count - 1; at >= 0; at--)
        if (by_order[at] && !ordering->tasks.at[by_order[at] - 1].defers)
            ordering->tasks.at[by_order[at] - 1].due = at + 1;
    for (int at = 0; at < fusion->graph->nodes.count; at++) {
        int t = by_order[at] - 1;
        if (t < 0 || ordering->tasks.at[t].defers) continue;
        TP_TRY(emit_prioritized(ordering));
        if (ordering->tasks.at[t].waiting) TP_TRY(emit_deferred(ordering, ordering->tasks.at[t].epoch, at + 1));
        if (ordering->tasks.at[t].waiting) TP_TRY(emit_deferred(ordering, INT_MAX, INT_MAX));
        TP_TRY(emit(ordering, t));
    }
    TP_TRY(emit_prioritized(ordering));
    TP_TRY(emit_deferred(ordering, INT_MAX, INT_MAX));
    for (int i = 0; i < fusion->last_copies.count; i++)
        if (!TP_PUSH(plan->steps, fusion->last_copies.at[i])) return TP_OUT_OF_MEMORY;
    return tp_plan_load(plan, fusion->options.specialize);
}

tp_status tp_order_steps(tp_fusion *fusion) {
    size_t nodes = (size_t)fusion->graph->nodes.count;
    int *numbers = tp_calloc(2 * nodes + (size_t)fusion->graph->values.count, sizeof *numbers);
    tp_function **functions = tp_calloc(nodes, sizeof(tp_function *));
    tp_ordering ordering = {fusion, fusion->plan, .task_of = numbers + nodes, .maker_of = numbers + 2 * nodes};
    tp_status status = numbers && functions ? order_tasks(&ordering, numbers, functions) : TP_OUT_OF_MEMORY;
    for (int t = 0; t < ordering.tasks.count; t++) tp_function_release(ordering.tasks.at[t].function);
    free(ordering.tasks.at);
    free(ordering.edges.at);
    free(ordering.prioritized.at);
    free(ordering.deferred.at);
    free(ordering.batch.at);
    free(ordering.ready.slots);
    free(numbers);
    free(functions);
    return status;
}
