/* If each of a product's readers takes other columns, as those of attention's queries, keys and values do, none can be
 * its epilogue. The product is then divided: each reader runs inside a product of its own columns. */
#include "compiler/columns.h"
#include "compiler/passes.h"

enum { MOST_SHARES = 4 }; /* each reads the first operand again */

/* Gives the groups that read the call's result, or 0 if there are too many. */
static int find_readers(const tp_fusion *fusion, int call, int readers[MOST_SHARES]) {
    int count = 0;
    for (int l = fusion->groups[call].first_out; l >= 0; l = fusion->links.at[l].next_out) {
        int group = tp_group_of(fusion, fusion->links.at[l].to), at = 0;
        while (at < count && readers[at] != group) at++;
        if (at < count || fusion->links.at[l].kind != TP_DATA) continue;
        if (count == MOST_SHARES || fusion->graph->nodes.at[group].kind == TP_CALL) return 0;
        readers[count++] = group;
    }
    return count;
}

/* Sets how many of its columns the divided call would compute for the group: none if it refuses it. */
static tp_status try_share(tp_fusion *fusion, int call, int group, int64_t *columns) {
    tp_subkernel *trial = tp_subkernel_of(fusion, group);
    tp_kernel *kernel;
    if (!trial) return TP_OUT_OF_MEMORY;
    TP_TRY(tp_offer_epilogue(fusion, trial, &kernel));
    *columns = kernel && tp_product_of(fusion, trial) == call ? tp_column_count(trial->product) : 0;
    return TP_OK;
}

/* Divides the call if it takes every reader, and they need no more columns together than it has. */
static tp_status divide(tp_fusion *fusion, int call) {
    const tp_node *node = &fusion->graph->nodes.at[call];
    int readers[MOST_SHARES], count = find_readers(fusion, call, readers);
    int64_t left = tp_column_count(node), columns = 0;
    bool *divided = &fusion->groups[call].divided;
    *divided = count > 1;
    for (int i = 0; i < count && *divided; i++) {
        TP_TRY(try_share(fusion, call, readers[i], &columns));
        *divided = columns && (left -= columns) >= 0;
    }
    /* What must wait for the product must now wait for each of them. */
    for (int l = fusion->groups[call].first_out; l >= 0 && *divided; l = fusion->links.at[l].next_out)
        for (int i = 0; i < count && fusion->links.at[l].kind != TP_DATA; i++)
            tp_link_nodes(fusion, TP_ORDER, readers[i], fusion->links.at[l].to, 0);
    return fusion->failed ? TP_OUT_OF_MEMORY : TP_OK;
}

tp_status tp_divide_products(tp_fusion *fusion) {
    for (int n = fusion->graph->nodes.count - 1; n >= 0 && fusion->options.specialize; n--) {
        const tp_node *node = &fusion->graph->nodes.at[n];
        if (fusion->nodes[n].materialized && node->kind == TP_CALL && node->routine->divisible)
            TP_TRY(divide(fusion, n));
    }
    return TP_OK;
}
