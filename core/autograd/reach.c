/* Whether backward can still go through a tensor: no node that it leads to has been spent by an earlier pass. */
#include "autograd/tape.h"

enum { UNKNOWN, WHOLE, BROKEN };

typedef struct {
    TP_ARRAY(const tp_tape_node *) stack;
    tp_table verdicts; /* by node, so that tensors with a common history walk it once */
} Walk;

static uintptr_t verdict_on(const Walk *walk, const tp_tape_node *node) {
    return !node || node->leaf ? WHOLE
           : node->spent       ? BROKEN
                               : tp_table_get(&walk->verdicts, tp_hash_of((uintptr_t)node));
}

/* A node stays on the stack until its inputs have their verdicts. */
static tp_status judge(Walk *walk, const tp_tape_node *start) {
    if (!TP_PUSH(walk->stack, start)) return TP_OUT_OF_MEMORY;
    while (walk->stack.count) {
        int depth = walk->stack.count;
        const tp_tape_node *node = walk->stack.at[depth - 1];
        if (verdict_on(walk, node) != UNKNOWN) {
            walk->stack.count--;
            continue;
        }
        uintptr_t verdict = WHOLE;
        for (int i = 0; i < node->input_count; i++) {
            const tp_tape_node *input = tp_wanted(node, i) ? node->inputs[i].edge.node : NULL;
            uintptr_t known = verdict_on(walk, input);
            if (known == BROKEN) verdict = BROKEN;
            if (known == UNKNOWN && !TP_PUSH(walk->stack, input)) return TP_OUT_OF_MEMORY;
        }
        if (walk->stack.count == depth) TP_TRY(tp_table_put(&walk->verdicts, tp_hash_of((uintptr_t)node), verdict));
    }
    return TP_OK;
}

tp_status tp_trace_find_differentiable(int count, tp_tensor *const *tensors, bool *found) {
    Walk walk = {0};
    tp_status status = TP_OK;
    for (int i = 0; i < count && !status; i++) {
        found[i] = tp_requires_grad(tensors[i]);
        if (found[i]) status = judge(&walk, tensors[i]->history.node);
        found[i] = found[i] && verdict_on(&walk, tensors[i]->history.node) == WHOLE;
    }
    free(walk.stack.at);
    free(walk.verdicts.slots);
    return status;
}

bool tp_trace_differentiable(tp_tensor *x) {
    bool found = false;
    return !tp_trace_find_differentiable(1, &x, &found) && found;
}
