/* Which nodes can move to another kernel with no change in any bit. Summing reductions cannot, since their order
 * depends on the kernel, nor can functions such as exp, whose own arithmetic may contract to FMA. */
#include "compiler/precompute.h"

/* Whether the value may be the bare result of a multiplication, which FMA would not round. What comes from outside may
 * be one, once the node has moved. */
static bool may_be_product(const tp_graph *graph, int value) {
    const tp_node *node = tp_producer_of(graph, value);
    if (!node) return true;
    if (node->kind != TP_MAP) return false;
    switch (node->op) {
    case TP_OP_mul:
    case TP_OP_div:
    case TP_OP_square:
    case TP_OP_where: return true;
    case TP_OP_copy:
    case TP_OP_as_float32:
    case TP_OP_neg:
    case TP_OP_watch_overflow: return node->operands->kind == TP_BUFFER && may_be_product(graph, node->operands->value);
    default: return false;
    }
}

/* Whether FMA could change the sum. It cannot if one term is a multiple of 0, which is how a block passes on a NaN. */
static bool could_contract(const tp_graph *graph, const tp_node *sum) {
    bool found = false;
    TP_EACH_SOURCE(graph, sum, term) {
        const tp_node *node = tp_producer_of(graph, term);
        if (node && node->kind == TP_MAP && node->op == TP_OP_mul && node->operands[1].kind == TP_CONSTANT &&
            !node->operands[1].number.whole)
            return false;
        found |= may_be_product(graph, term);
    }
    return found && tp_dtype_is_float(sum->compute);
}

bool tp_is_repeatable(const tp_graph *graph, const tp_node *node) {
    if (node->kind != TP_MAP) return node->kind == TP_REDUCE && node->axis != TP_PER_COLUMN && node->op >= TP_MAX;
    switch (node->op) {
    case TP_OP_copy:
    case TP_OP_abs:
    case TP_OP_neg: return true;
    case TP_OP_mul:
    case TP_OP_square:
    case TP_OP_where: return node->exact || tp_dtype_size(tp_node_output(node)->dtype) > 2;
    case TP_OP_div:
    case TP_OP_reciprocal: return node->exact;
    case TP_OP_add:
    case TP_OP_sub:
    case TP_OP_frac: return node->exact && !could_contract(graph, node);
    default: return tp_op_table[node->op].traits == TP_TRAIT_STEPS;
    }
}
