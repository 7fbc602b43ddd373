/* Finds the kernels that can run inside the matrix product that they read, as its epilogue. The pair is one step, in
 * the kernel's place unless it advances, and the product reaches memory only if something else reads it. */
#include "compiler/columns.h"
#include "compiler/passes.h"

enum { FARTHEST = 10 }; /* nodes that a search follows */

/* Whether the call can wait until the group runs, with nothing but its result passing between the two. */
static bool may_wait(const tp_fusion *fusion, int call, int group, bool *keeps) {
    const tp_graph *graph = fusion->graph;
    int result = tp_node_output(&graph->nodes.at[call])->value;
    *keeps = fusion->wanted[result];
    for (int l = fusion->groups[call].first_out; l >= 0; l = fusion->links.at[l].next_out) {
        const tp_link *link = &fusion->links.at[l];
        int other = tp_group_of(fusion, link->to);
        if (other != group && link->kind == TP_DATA && fusion->groups[call].divided) continue;
        if (fusion->groups[other].order < fusion->groups[group].order) return false;
        if (other != group)
            *keeps |= link->kind == TP_DATA || link->kind == TP_DISJOINT;
        else if (link->kind != TP_DATA ||
                 graph->values.at[tp_node_output(&graph->nodes.at[link->to])->value].base == result)
            return false;
    }
    return true;
}

/* Whether the group only folds the result, and needs nothing that comes after the call. It can then run in the call's
 * place, as the norm of a weight's gradient does long before the clipping that asks for it. */
static bool may_advance(const tp_fusion *fusion, int call, int group) {
    for (int n = group; n >= 0; n = fusion->nodes[n].next_in_group)
        if (fusion->graph->nodes.at[n].kind != TP_REDUCE || fusion->graph->nodes.at[n].axis != TP_TOTAL) return false;
    for (int l = fusion->groups[group].first_in; l >= 0; l = fusion->links.at[l].next_in) {
        int from = tp_group_of(fusion, fusion->links.at[l].from);
        const tp_node *node = &fusion->graph->nodes.at[from];
        bool may_move = node->kind == TP_CALL && node->routine->fuse_epilogue;
        if (from != call && (may_move || fusion->groups[from].order > fusion->groups[call].order)) return false;
    }
    return true;
}

static bool is_symmetric_product(const tp_fusion *fusion, const tp_node *node) {
    return node->kind == TP_CALL && node->routine == tp_backend_of(fusion->plan->device)->matmul &&
           ((const tp_matmul_settings *)node->settings)->symmetric;
}

/* Whether the call's result is symmetric, and the kernel works element by element on others like it and on scalars. */
static bool keeps_symmetry(const tp_fusion *fusion, const tp_node *call, const tp_kernel *kernel) {
    const tp_graph *graph = fusion->graph;
    const tp_operand *result = tp_node_output(call);
    bool keeps = is_symmetric_product(fusion, call);
    for (const tp_access *x = kernel->accesses.at; keeps && x < kernel->accesses.at + kernel->accesses.count; x++) {
        if (!x->indirect && !x->written && tp_map_distinct(&x->map) == 1) continue;
        keeps = x->value >= 0 && !x->indirect && x->dtype == result->dtype && tp_map_is_identity(&x->map);
        if (!keeps || x->written) continue;
        int n = graph->values.at[x->value].producer;
        keeps = n >= 0 && is_symmetric_product(fusion, &graph->nodes.at[n]) &&
                tp_map_equal(&tp_node_output(&graph->nodes.at[n])->map, &result->map);
    }
    return keeps;
}

static tp_status offer(tp_fusion *fusion, int group, int call, tp_subkernel *subkernel, tp_kernel *kernel) {
    const tp_node *node = &fusion->graph->nodes.at[call];
    tp_epilogue epilogue = {.kernel = kernel, .divided = fusion->groups[call].divided};
    tp_columns columns = tp_find_columns(fusion->plan, node, &epilogue);
    if (!columns.count || (columns.count < tp_column_count(node)) != epilogue.divided) return TP_OK;
    if (!may_wait(fusion, call, group, &epilogue.keeps) || (epilogue.keeps && epilogue.divided)) return TP_OK;
    epilogue.advances = epilogue.parts == 1 && !epilogue.divided && may_advance(fusion, call, group);
    epilogue.symmetric = keeps_symmetry(fusion, node, kernel);
    if (!epilogue.advances && node->epoch != fusion->graph->nodes.at[group].epoch) return TP_OK;
    node = tp_narrow_product(fusion->plan, node, columns);
    if (!node) return TP_OUT_OF_MEMORY;
    tp_call described;
    TP_TRY(tp_plan_describe_call(fusion->plan, node, &described));
    described.epilogue = &epilogue;
    TP_TRY(node->routine->fuse_epilogue(&described));
    if (!epilogue.function) return TP_OK;
    for (int i = 0; i < tp_epilogue_loads(&epilogue); i++) kernel->accesses.at[epilogue.accesses[i]].value = -1;
    epilogue.kernel = &subkernel->kernel;
    subkernel->epilogue = epilogue;
    subkernel->product = node;
    return TP_OK;
}

/* Whether the group folds whole rows that only later kernels read, so that each tile can leave a partial result. */
static bool rows_can_wait(const tp_fusion *fusion, int g) {
    const tp_group *group = &fusion->groups[g];
    for (int n = g; n >= 0; n = fusion->nodes[n].next_in_group) {
        const tp_node *node = &fusion->graph->nodes.at[n];
        if (node->count != group->count || node->kind == TP_HADAMARD || fusion->nodes[n].side) return false;
        if (node->kind != TP_REDUCE || node->axis == TP_TOTAL) continue;
        if (node->cols != group->cols || !tp_writes_whole(fusion->graph, node)) return false;
    }
    for (int l = group->first_out; l >= 0; l = fusion->links.at[l].next_out) {
        const tp_link *link = &fusion->links.at[l];
        if (fusion->graph->nodes.at[link->from].kind == TP_REDUCE && tp_group_of(fusion, link->to) == g) return false;
    }
    return group->folds_rows;
}

/* The last call before node `before` that the group reads and that may take an epilogue; else -1. */
static int last_product(const tp_fusion *fusion, int group, int before) {
    int call = -1;
    for (int l = fusion->groups[group].first_in; l >= 0; l = fusion->links.at[l].next_in) {
        int from = fusion->links.at[l].from;
        const tp_node *node = &fusion->graph->nodes.at[from];
        if (node->kind == TP_CALL && node->routine->fuse_epilogue && from < before && from > call) call = from;
    }
    return call;
}

tp_status tp_offer_epilogue(tp_fusion *fusion, tp_subkernel *subkernel, tp_kernel **kernel) {
    *kernel = NULL;
    /* The latest product first: the others' results are in memory by then anyway. */
    int group = tp_group_of(fusion, subkernel->nodes[0]),
        call = last_product(fusion, group, fusion->graph->nodes.count);
    if (!fusion->options.specialize || fusion->options.unfused || call < 0) return TP_OK;
    tp_kernel *lowered = tp_lower_group(fusion, subkernel, rows_can_wait(fusion, group));
    if (!lowered) return tp_failure();
    for (; call >= 0 && !subkernel->product; call = last_product(fusion, group, call))
        TP_TRY(offer(fusion, group, call, subkernel, lowered));
    if (subkernel->product) *kernel = lowered;
    return TP_OK;
}

/* ---- Leaving room for epilogues, before groups merge ---- */

/* Whether a row's statistic may come back to a loop of `count` positions, as a norm's does. One that also waits for a
 * later product, as the norm's gradient does, could not share the statistic's kernel in any case. */
static bool comes_back(const tp_fusion *fusion, int n, int64_t count, int depth) {
    bool back = !depth;
    for (int l = fusion->groups[n].first_out; l >= 0 && !back; l = fusion->links.at[l].next_out) {
        const tp_link *link = &fusion->links.at[l];
        const tp_node *to = &fusion->graph->nodes.at[link->to];
        back =
            (to->count == count && last_product(fusion, link->to, link->to) < n) ||
            (to->kind == TP_MAP && to->count == fusion->graph->nodes.at[n].count / tp_max(fusion->groups[n].cols, 1) &&
             comes_back(fusion, link->to, count, depth - 1));
    }
    return back;
}

/* Whether a norm reads the node, and something else reads it after `next_call`: it is then stored in any case. */
static bool is_residual(const tp_fusion *fusion, int n, int next_call) {
    bool folded = false, stored = false;
    for (int l = fusion->groups[n].first_out; l >= 0; l = fusion->links.at[l].next_out) {
        const tp_link *link = &fusion->links.at[l];
        folded |= link->kind == TP_DATA && link->to < next_call && fusion->groups[link->to].folds_rows &&
                  comes_back(fusion, link->to, fusion->groups[link->to].count, FARTHEST);
        stored |= link->kind == TP_DATA && link->to >= next_call;
    }
    return fusion->graph->nodes.at[n].kind == TP_MAP && folded && stored;
}

/* A residual add joins the norm that follows it, which then moves four matrices unless it rides on the product too.
 * Alone in its product the add spares one, and another moves while the tensor cores work. */
static tp_status reserve_residual(tp_fusion *fusion, int n) {
    tp_subkernel alone = {.node_count = 1, .nodes = &n};
    tp_kernel *kernel;
    TP_TRY(tp_offer_epilogue(fusion, &alone, &kernel));
    fusion->nodes[n].rides_alone = kernel && !alone.epilogue.keeps;
    return TP_OK;
}

/* Whether the node reads a product, perhaps through a few maps of its own size. */
static bool follows_product(const tp_fusion *fusion, int n, int depth) {
    bool follows = last_product(fusion, n, n) >= 0;
    for (int l = fusion->groups[n].first_in; l >= 0 && depth && !follows; l = fusion->links.at[l].next_in) {
        const tp_link *link = &fusion->links.at[l];
        const tp_node *from = &fusion->graph->nodes.at[link->from];
        if (from->kind == TP_MAP && link->repeat == 1) follows = follows_product(fusion, link->from, depth - 1);
    }
    return follows;
}

/* A row reduction is finished after its product, so none of its readers may join it. */
static void reserve_row_fold(tp_fusion *fusion, int n) {
    if (!follows_product(fusion, n, FARTHEST) || comes_back(fusion, n, fusion->groups[n].count, FARTHEST)) return;
    for (int l = fusion->groups[n].first_out; l >= 0; l = fusion->links.at[l].next_out) fusion->links.at[l].repeat = 0;
}

tp_status tp_reserve_epilogues(tp_fusion *fusion, bool again) {
    for (int n = fusion->graph->nodes.count - 1, next_call = n + 1; n >= 0 && fusion->options.specialize; n--) {
        if (!fusion->nodes[n].materialized) continue;
        if (fusion->graph->nodes.at[n].kind == TP_CALL) next_call = n;
        if (fusion->groups[n].folds_rows) reserve_row_fold(fusion, n);
        fusion->groups[n].runs_alone |= fusion->nodes[n].rides_alone;
        if (!again && is_residual(fusion, n, next_call)) TP_TRY(reserve_residual(fusion, n));
    }
    return TP_OK;
}

tp_status tp_review_epilogues(tp_fusion *fusion, bool *again) {
    for (int n = 0; n < fusion->graph->nodes.count; n++) {
        if (!fusion->nodes[n].rides_alone) continue;
        tp_subkernel *trial = tp_subkernel_of(fusion, tp_group_of(fusion, n));
        tp_kernel *kernel;
        if (!trial) return TP_OUT_OF_MEMORY;
        TP_TRY(tp_offer_epilogue(fusion, trial, &kernel));
        *again |= fusion->nodes[n].rides_alone = !kernel;
    }
    return TP_OK;
}
