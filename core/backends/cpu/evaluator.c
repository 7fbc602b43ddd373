/* The plain evaluator: one node, one element at a time. It is the oracle for the generated kernels, so it shares only
 * the op table's expressions with them. */
#include "backends/cpu/cpu.h"
#include "ir/op.h"

#include <math.h>

static int64_t locate(const tp_map *map, int64_t position) {
    int64_t at = map->offset;
    for (int d = map->rank - 1; d > 0; d--) {
        at += position % map->size[d] * map->stride[d];
        position /= map->size[d];
    }
    return map->rank ? at + position * map->stride[0] : at;
}

static tp_element read_at(const tp_operand *operand, const char *data, int64_t at, tp_dtype as) {
    tp_element value = operand->kind == TP_BUFFER  ? tp_element_load(data, at, operand->dtype)
                       : operand->kind == TP_INDEX ? (tp_element){.whole = at}
                                                   : operand->number;
    tp_dtype from = tp_dtype_compute(operand->dtype);
    return from == as ? value : tp_element_convert(value, from, as);
}

static tp_element read_input(const tp_node *node, char *const *data, int input, int64_t position, tp_dtype as) {
    return read_at(&node->operands[input], data[input], locate(&node->operands[input].map, position), as);
}

static void write_at(const tp_node *node, char *const *data, int64_t at, tp_element value, tp_dtype from) {
    tp_dtype dtype = tp_node_output(node)->dtype;
    tp_element_store(data[node->input_count], at, dtype,
                     from == dtype ? value : tp_element_convert(value, from, dtype));
}

static void map(const tp_node *node, char *const *data, int64_t *flags) {
    const tp_operand *input = node->operands, *output = tp_node_output(node);
    bool moves = node->op == TP_OP_copy && input->kind == TP_BUFFER && input->dtype == output->dtype;
    size_t size = (size_t)tp_dtype_size(output->dtype);
    for (int64_t i = 0; i < node->count; i++) {
        int64_t at = locate(&output->map, i);
        if (moves) { /* as bytes, so that a NaN keeps its payload */
            memmove(data[1] + (size_t)at * size, data[0] + (size_t)locate(&input->map, i) * size, size);
            continue;
        }
        tp_element operands[TP_MAX_ARITY] = {0};
        for (int k = 0; k < node->input_count; k++) operands[k] = read_input(node, data, k, i, node->compute);
        write_at(node, data, at, tp_op_evaluate(node->op, node->compute, operands, flags),
                 tp_op_yields(node->op, node->compute));
    }
}

static tp_element fold(int reducer, tp_dtype compute, tp_element a, tp_element b) {
    static const int ops[] = {TP_OP_add, TP_OP_mul, TP_OP_maximum, TP_OP_minimum};
    return tp_op_evaluate(ops[reducer], compute, (tp_element[TP_MAX_ARITY]){a, b}, NULL);
}

/* Block formats depend on the last bit of these, so all backends fold them alike: as a tree, in the compute dtype. */
static bool is_short_run(const tp_node *node) { return node->axis == TP_PER_ROW && tp_is_short_run(node->cols); }

/* Folds `length` inputs, `step` apart, by halves: the error of a long sum then grows only with its logarithm. */
static tp_element fold_run(const tp_node *node, char *const *data, tp_dtype wide, int64_t first, int64_t length,
                           int64_t step) {
    if (length > 16 || (length > 1 && is_short_run(node)))
        return fold(node->op, wide, fold_run(node, data, wide, first, length / 2, step),
                    fold_run(node, data, wide, first + length / 2 * step, length - length / 2, step));
    tp_element total = read_input(node, data, 0, first, node->compute);
    for (int64_t k = 1; k < length; k++)
        total = fold(node->op, wide, total, read_input(node, data, 0, first + k * step, node->compute));
    return total;
}

/* Other floats accumulate as doubles. */
static void reduce(const tp_node *node, char *const *data) {
    tp_dtype wide = tp_dtype_is_float(node->compute) && !is_short_run(node) ? TP_FLOAT64 : node->compute;
    int64_t rows = node->count / node->cols;
    int64_t results = node->axis == TP_PER_ROW ? rows : node->axis == TP_PER_COLUMN ? node->cols : 1;
    int64_t length = node->count / results, step = node->axis == TP_PER_COLUMN ? node->cols : 1;
    for (int64_t r = 0; r < results; r++) {
        int64_t first = node->axis == TP_PER_COLUMN ? r : r * length;
        tp_element total = fold_run(node, data, wide, first, length, step);
        write_at(node, data, locate(&tp_node_output(node)->map, r), total, wide);
    }
}

static void hadamard(const tp_node *node, char *const *data) {
    tp_element run[TP_LONGEST_RUN];
    for (int64_t first = 0; first < node->count; first += node->cols) {
        for (int j = 0; j < node->cols; j++) run[j] = read_input(node, data, 0, first + j, node->compute);
        for (int half = 1; half < node->cols; half *= 2) {
            for (int j = 0; j < node->cols; j++) {
                if (j & half) continue;
                tp_element pair[TP_MAX_ARITY] = {run[j], run[j | half]};
                run[j] = tp_op_evaluate(TP_OP_add, node->compute, pair, NULL);
                run[j | half] = tp_op_evaluate(TP_OP_sub, node->compute, pair, NULL);
            }
        }
        for (int j = 0; j < node->cols; j++)
            write_at(node, data, locate(&tp_node_output(node)->map, first + j), run[j], node->compute);
    }
}

static void gather(const tp_node *node, char *const *data) {
    for (int64_t i = 0; i < node->count; i++) {
        int64_t at = locate(&node->operands->map, i) + node->pitch * read_input(node, data, 1, i, TP_INT64).whole;
        write_at(node, data, locate(&tp_node_output(node)->map, i), read_at(node->operands, data[0], at, node->compute),
                 node->compute);
    }
}

static void scatter(const tp_node *node, char *const *data) {
    const tp_operand *output = tp_node_output(node);
    for (int64_t i = 0; i < node->count; i++) {
        int64_t at = locate(&output->map, i) + node->pitch * read_input(node, data, 1, i, TP_INT64).whole;
        tp_element value = read_input(node, data, 0, i, node->compute);
        if (node->op == TP_SUM) value = fold(TP_SUM, node->compute, read_at(output, data[2], at, node->compute), value);
        write_at(node, data, at, value, node->compute);
    }
}

void tp_cpu_evaluate(const tp_node *node, char *const *data, int64_t *flags) {
    switch (node->kind) {
    case TP_MAP: map(node, data, flags); break;
    case TP_REDUCE: reduce(node, data); break;
    case TP_HADAMARD: hadamard(node, data); break;
    case TP_GATHER: gather(node, data); break;
    default: scatter(node, data);
    }
}
