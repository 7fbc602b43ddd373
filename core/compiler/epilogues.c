/* Finds the kernels that can run inside the matrix product that they read, as its epilogue. The pair is one step, in
 * the kernel's place, and the product reaches memory only if something else reads it. */
#include "compiler/passes.h"

static int buffer_of(const tp_plan *plan, int value) { return plan->buffers.at[value].owner; }

/* The kernel's one access to the whole result of the call, element for element; else -1. */
static int access_to(const tp_fusion *fusion, const tp_kernel *kernel, const tp_node *call) {
    const tp_operand *result = tp_node_output(call);
    const tp_value *value = &fusion->graph->values.at[result->value];
    if (value->base >= 0 || value->bytes != kernel->rows * kernel->cols * tp_dtype_size(result->dtype)) return -1;
    int found = -1;
    for (int i = 0; i < kernel->accesses.count; i++) {
        const tp_access *access = &kernel->accesses.at[i];
        if (access->value < 0 || buffer_of(fusion->plan, access->value) != buffer_of(fusion->plan, result->value))
            continue;
        bool whole = !access->indirect && access->dtype == result->dtype && tp_map_is_identity(&access->map);
        if (found >= 0 || access->written || !whole) return -1;
        found = i;
    }
    return found;
}

/* Whether the call can wait until the group runs, with nothing but its result passing between the two. */
static bool may_wait(const tp_fusion *fusion, int call, int group, bool *keeps) {
    const tp_graph *graph = fusion->graph;
    int result = tp_node_output(&graph->nodes.at[call])->value;
    *keeps = fusion->wanted[result];
    for (int l = fusion->groups[call].first_out; l >= 0; l = fusion->links.at[l].next_out) {
        const tp_link *link = &fusion->links.at[l];
        int other = tp_group_of(fusion, link->to);
        if (fusion->groups[other].order < fusion->groups[group].order) return false;
        if (other != group)
            *keeps |= link->kind == TP_DATA || link->kind == TP_DISJOINT;
        else if (link->kind != TP_DATA ||
                 graph->values.at[tp_node_output(&graph->nodes.at[link->to])->value].base == result)
            return false;
    }
    return graph->nodes.at[call].epoch == graph->nodes.at[group].epoch;
}

static tp_status offer(tp_fusion *fusion, int group, int call, tp_subkernel *subkernel, tp_kernel *kernel) {
    const tp_node *node = &fusion->graph->nodes.at[call];
    tp_epilogue epilogue = {.kernel = kernel, .access = access_to(fusion, kernel, node)};
    if (epilogue.access < 0 || !may_wait(fusion, call, group, &epilogue.keeps)) return TP_OK;
    tp_call described;
    TP_TRY(tp_plan_describe_call(fusion->plan, node, &described));
    described.epilogue = &epilogue;
    TP_TRY(node->routine->fuse_epilogue(&described));
    if (!epilogue.function) return TP_OK;
    kernel->accesses.at[epilogue.access].value = -1;
    epilogue.kernel = &subkernel->kernel;
    subkernel->epilogue = epilogue;
    subkernel->product = node;
    return TP_OK;
}

tp_status tp_offer_epilogue(tp_fusion *fusion, int group, tp_subkernel *subkernel, tp_kernel *kernel) {
    if (!fusion->options.specialize || fusion->options.unfused) return TP_OK;
    /* The latest product first: the others' results are in memory by then anyway. */
    for (int before = fusion->graph->nodes.count; !subkernel->product;) {
        int call = -1;
        for (int l = fusion->groups[group].first_in; l >= 0; l = fusion->links.at[l].next_in) {
            int from = fusion->links.at[l].from;
            const tp_node *node = &fusion->graph->nodes.at[from];
            if (node->kind == TP_CALL && node->routine->fuse_epilogue && from < before && from > call) call = from;
        }
        if (call < 0) break;
        TP_TRY(offer(fusion, group, call, subkernel, kernel));
        before = call;
    }
    return TP_OK;
}
