/* Finishes side outputs. A kernel of several blocks leaves its totals and column results in parts, and a task of its
 * own folds each. But where a total's first reader is a kernel of scalars, such as the rule for a scale, that folds the
 * parts itself. */
#include "compiler/order.h"

#include <limits.h>

/* One block folds all the totals of a kernel of scalars, where a list would give a block to each. Beyond so many parts
 * besides those of one total, that takes longer than the launch that it spares. */
enum { MOST_TOTALS = 4, MOST_EXTRA_PARTS = 1 << 16 };

static bool comes_in_parts(const tp_kernel *kernel, const tp_instruction *x) {
    return tp_is_side_output(x) && (x->axis == TP_PER_ROW || tp_kernel_parts(kernel, x->axis) > 1);
}

/* Persistent kernels are compiled first: their occupancy gives their grids, and those the number of parts. */
static tp_status size_grids(const tp_ordering *ordering, tp_function **functions) {
    for (int t = 0; t < ordering->tasks.count; t++) {
        tp_task *task = &ordering->tasks.at[t];
        tp_kernel *kernel = &task->subkernel->kernel;
        for (int i = 0; i < kernel->instructions.count; i++) {
            const tp_instruction *x = &kernel->instructions.at[i];
            if (comes_in_parts(kernel, x)) kernel->accesses.at[x->access].dtype = x->type;
        }
        if (!kernel->schedule.persistent) continue;
        tp_finalize_kernel(ordering, kernel, 1);
        functions[t] = task->function = tp_function_for(ordering->plan->device, kernel);
        if (!task->function) return tp_failure();
    }
    TP_TRY(tp_functions_load(ordering->tasks.count, functions));
    for (int t = 0; t < ordering->tasks.count; t++)
        if (functions[t])
            tp_kernel_limit_grid(&ordering->tasks.at[t].subkernel->kernel, functions[t]->module.resident_blocks);
    return TP_OK;
}

/* ---- Totals that their reader finishes ---- */

static int task_of_node(const tp_ordering *ordering, int n) {
    return ordering->task_of[tp_group_of(ordering->fusion, n)];
}

static const tp_subkernel *subkernel_of(const tp_ordering *ordering, int n) {
    return ordering->tasks.at[task_of_node(ordering, n)].subkernel;
}

/* Whether node `n` is a total in parts that `group` reads as a number, and whose other readers can wait for that group.
 * Other scalars should not: they might have shared its launch. Sets whether the total must reach memory. */
static bool may_finish(const tp_ordering *ordering, int group, int n, bool *stored) {
    const tp_fusion *fusion = ordering->fusion;
    const tp_node *node = &fusion->graph->nodes.at[n];
    if (node->kind != TP_REDUCE || node->axis != TP_TOTAL || !tp_writes_whole(fusion->graph, node) ||
        tp_kernel_parts(&subkernel_of(ordering, n)->kernel, TP_TOTAL) < 2)
        return false;
    *stored = fusion->wanted[tp_node_output(node)->value];
    for (int l = fusion->groups[tp_group_of(fusion, n)].first_out; l >= 0; l = fusion->links.at[l].next_out) {
        const tp_link *link = &fusion->links.at[l];
        if (link->from != n || link->kind == TP_CLOBBER || link->kind == TP_ORDER) continue;
        const tp_group *reader = &fusion->groups[tp_group_of(fusion, link->to)], *own = &fusion->groups[group];
        bool waits = reader->order > own->order && (reader->count > 1 || reader->runs_alone) &&
                     !subkernel_of(ordering, link->to)->epilogue.advances;
        if (link->kind != TP_DATA || (reader == own ? link->repeat != 1 : !waits)) return false;
        *stored |= reader != own;
    }
    return true;
}

/* Lists the totals that a group should finish, and gives their number. */
static int find_totals(const tp_ordering *ordering, int group, tp_total_parts totals[MOST_TOTALS]) {
    const tp_fusion *fusion = ordering->fusion;
    int count = 0;
    int64_t most_parts = 0;
    for (int l = fusion->groups[group].first_in; l >= 0; l = fusion->links.at[l].next_in) {
        tp_total_parts total = {.node = fusion->links.at[l].from};
        bool known = false;
        for (int i = 0; i < count; i++) known |= totals[i].node == total.node;
        if (known || fusion->links.at[l].kind != TP_DATA || !may_finish(ordering, group, total.node, &total.stored))
            continue;
        if (count == MOST_TOTALS) return 0;
        total.count = tp_kernel_parts(&subkernel_of(ordering, total.node)->kernel, TP_TOTAL);
        most_parts = tp_max(most_parts, total.count);
        totals[count++] = total;
    }
    return (count - 1) * most_parts <= MOST_EXTRA_PARTS ? count : 0;
}

/* Points the kernel that makes a total at a new value for its parts, which task `t` finishes. */
static tp_status hand_over(tp_ordering *ordering, tp_total_parts *total, int t) {
    const tp_node *node = &ordering->plan->graph->nodes.at[total->node];
    const tp_kernel *kernel = &subkernel_of(ordering, total->node)->kernel;
    total->value = tp_plan_value(ordering->plan, total->count * tp_dtype_size(node->compute));
    if (total->value < 0) return TP_OUT_OF_MEMORY;
    for (int i = 0; i < kernel->accesses.count; i++)
        if (kernel->accesses.at[i].value == tp_node_output(node)->value) kernel->accesses.at[i].value = total->value;
    ordering->maker_of[tp_node_output(node)->value] = t + 1;
    return tp_link_tasks(ordering, task_of_node(ordering, total->node), t);
}

/* If the task is a kernel of scalars with totals to finish, lowers it again. It then waits as any finisher does. */
static tp_status finish_in_reader(tp_ordering *ordering, int t) {
    tp_fusion *fusion = ordering->fusion;
    tp_task *task = &ordering->tasks.at[t];
    int g = tp_group_of(fusion, task->subkernel->nodes[0]);
    const tp_group *group = &fusion->groups[g];
    bool scalars = group->count == 1 && !group->cols && !group->folds_all;
    tp_total_parts totals[MOST_TOTALS];
    int count =
        scalars && task->kind == TP_STEP_KERNEL && !task->subkernel->product ? find_totals(ordering, g, totals) : 0;
    if (!count) return TP_OK;
    for (int i = 0; i < count; i++) TP_TRY(hand_over(ordering, &totals[i], t));
    task->finishes = true;
    task->last_epoch = INT_MAX;
    return tp_adopt_kernel(ordering->plan, task->subkernel, tp_lower_scalars(fusion, task->subkernel, count, totals));
}

/* ---- All the others ---- */

/* Points a side output at a new value for its parts, and adds the task that finishes them. */
static tp_status add_finisher(tp_ordering *ordering, int t, const tp_instruction *x) {
    const tp_graph *graph = ordering->plan->graph;
    const tp_kernel *kernel = &ordering->tasks.at[t].subkernel->kernel;
    tp_access *access = &kernel->accesses.at[x->access];
    if (access->value >= graph->values.count) return TP_OK; /* its reader has taken the parts */
    tp_dtype dtype = tp_node_output(tp_producer_of(graph, access->value))->dtype;
    int64_t parts = tp_kernel_parts(kernel, x->axis), cols = x->axis == TP_TOTAL ? 1
                                                             : x->axis == TP_PER_ROW
                                                                 ? kernel->rows * kernel->cols / x->run
                                                                 : kernel->cols;
    int partial = tp_plan_value(ordering->plan, parts * cols * tp_dtype_size(x->type));
    tp_subkernel *subkernel = partial < 0 ? NULL : tp_plan_allocate(ordering->plan, 1, sizeof *subkernel);
    if (!subkernel) return TP_OUT_OF_MEMORY;
    TP_TRY(tp_adopt_kernel(ordering->plan, subkernel, tp_lower_finish(x, parts, cols, partial, access->value, dtype)));
    int last_epoch = x->axis == TP_TOTAL ? INT_MAX : ordering->tasks.at[t].epoch;
    if (!TP_PUSH(ordering->tasks, (tp_task){subkernel, TP_STEP_KERNEL, .place = ordering->tasks.at[t].place,
                                            .first_edge = -1, .last_epoch = last_epoch, .finishes = true}))
        return TP_OUT_OF_MEMORY;
    ordering->maker_of[access->value] = ordering->tasks.count;
    access->value = partial;
    return tp_link_tasks(ordering, t, ordering->tasks.count - 1);
}

tp_status tp_finish_side_outputs(tp_ordering *ordering, tp_function **functions) {
    int count = ordering->tasks.count;
    TP_TRY(size_grids(ordering, functions));
    for (int t = 0; t < count && !ordering->fusion->options.unfused; t++) TP_TRY(finish_in_reader(ordering, t));
    for (int t = 0; t < count; t++) {
        const tp_kernel *kernel = &ordering->tasks.at[t].subkernel->kernel;
        for (int i = 0; i < kernel->instructions.count; i++)
            if (comes_in_parts(kernel, &kernel->instructions.at[i]))
                TP_TRY(add_finisher(ordering, t, &kernel->instructions.at[i]));
    }
    return TP_OK;
}

/* A kernel may be linked to a value that it never loads, by the op `after`. It need not wait for that to be finished.
 */
int tp_awaited_task(const tp_ordering *ordering, const tp_link *link) {
    int value = tp_node_output(&ordering->plan->graph->nodes.at[link->from])->value;
    if (link->kind != TP_DATA || !ordering->maker_of[value]) return task_of_node(ordering, link->from);
    const tp_kernel *kernel = &subkernel_of(ordering, link->to)->kernel;
    bool needs = !link->repeat || ordering->tasks.at[task_of_node(ordering, link->to)].kind != TP_STEP_KERNEL;
    for (int i = 0; i < kernel->accesses.count; i++) needs |= kernel->accesses.at[i].value == value;
    return needs ? ordering->maker_of[value] - 1 : task_of_node(ordering, link->from);
}
