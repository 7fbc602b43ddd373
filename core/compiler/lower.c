/* Turns a group's nodes, and those inlined into them, into instructions. Equal instructions are made once. */
#include "compiler/passes.h"

typedef struct {
    tp_kernel *kernel;
    tp_fusion *fusion; /* NULL for a lone node */
    int group;
    char *const *data; /* a lone node's */
    int side;          /* of the node being lowered */
    int grain;         /* the positions of the kernel that each of that node's covers */
    bool rows_in_parts, failed;
} Lowering;

/* ---- Instructions ---- */

static int alignment_of(const Lowering *lowering, int value) {
    if (value < 0) return 16;
    if (!lowering->fusion) return 1 << __builtin_ctzll((uintptr_t)lowering->data[value] | 16);
    const tp_buffer *buffers = lowering->fusion->plan->buffers.at;
    int slot = buffers[buffers[value].owner].slot;
    return slot < 0 ? 16 : lowering->fusion->graph->slots.at[slot].alignment;
}

static int add_access(Lowering *lowering, int value, tp_dtype dtype, const tp_map *map, bool written, bool indirect) {
    tp_kernel *kernel = lowering->kernel;
    for (int i = 0; i < kernel->accesses.count && !written && !indirect; i++) {
        const tp_access *known = &kernel->accesses.at[i];
        if (known->value == value && known->dtype == dtype && !known->written && !known->indirect &&
            known->side == lowering->side && tp_map_equal(&known->map, map))
            return i;
    }
    if (!TP_RESERVE(kernel->accesses, 1)) return lowering->failed = true, 0;
    tp_access *access = &kernel->accesses.at[kernel->accesses.count];
    access->value = value; /* field by field: the rest is large, and tp_kernel_shape sets it */
    access->dtype = dtype;
    access->alignment = alignment_of(lowering, value);
    access->written = written;
    access->indirect = indirect;
    access->cached = false;
    access->side = lowering->side;
    access->map = *map;
    return kernel->accesses.count++;
}

/* A lone node's constants stay apart even when equal, or its signature would depend on their values. */
static int add(Lowering *lowering, tp_instruction instruction) {
    tp_kernel *kernel = lowering->kernel;
    instruction.side = lowering->side;
    if (instruction.kind >= TP_DO_HADAMARD) instruction.grain = lowering->grain;
    bool shared = instruction.kind != TP_DO_CONSTANT || (lowering->fusion && lowering->fusion->options.specialize);
    for (int i = 0; shared && i < kernel->instructions.count; i++) {
        const tp_instruction *known = &kernel->instructions.at[i];
        if (!memcmp(known, &instruction, offsetof(tp_instruction, args) + sizeof known->args) &&
            known->number.whole == instruction.number.whole)
            return i;
    }
    if (!TP_PUSH(kernel->instructions, instruction)) return lowering->failed = true, 0;
    return kernel->instructions.count - 1;
}

static tp_instruction instruction_at(const Lowering *lowering, int i) {
    return lowering->failed ? (tp_instruction){0} : lowering->kernel->instructions.at[i];
}

static int unary(Lowering *lowering, tp_instruction_kind kind, int arg, tp_dtype dtype, int op) {
    return add(lowering,
               (tp_instruction){kind, op, tp_dtype_compute(dtype), dtype, .access = -1, .arg_count = 1, .args = {arg}});
}

/* `x` in the compute dtype of `dtype`, ready for one rounding to it. */
static int convert(Lowering *lowering, int x, tp_dtype dtype) {
    tp_dtype from = instruction_at(lowering, x).type, to = tp_dtype_compute(dtype);
    if (from == to && dtype != TP_BOOL) return x;
    bool special = dtype == TP_BOOL || (from == TP_FLOAT64 && to == TP_FLOAT32);
    return unary(lowering, TP_DO_CONVERT, x, special ? dtype : to, 0);
}

/* Only floats may skip their rounding; integers wrap. */
static int finish(Lowering *lowering, int x, tp_dtype dtype, bool rounds) {
    tp_instruction made = instruction_at(lowering, x);
    bool already = made.dtype == dtype && made.kind != TP_DO_CONVERT;
    if (already) return x;
    x = convert(lowering, x, dtype);
    bool fits = dtype == tp_dtype_compute(dtype) || dtype == TP_BOOL ||
                (!rounds && tp_dtype_is_float(dtype) && tp_dtype_size(dtype) == 2);
    return fits ? x : unary(lowering, TP_DO_ROUND, x, dtype, 0);
}

/* A `where` between constants and values that have its dtype needs only the constants rounded. */
static void round_choices(Lowering *lowering, tp_instruction *where, tp_dtype dtype) {
    bool spared = tp_dtype_is_float(dtype) && tp_dtype_size(dtype) == 2 && where->type == TP_FLOAT32;
    for (int i = 1; i <= 2; i++) {
        tp_instruction choice = instruction_at(lowering, where->args[i]);
        spared &= choice.kind == TP_DO_CONSTANT || (choice.dtype == dtype && choice.kind != TP_DO_CONVERT);
    }
    for (int i = 1; spared && i <= 2; i++) where->args[i] = finish(lowering, where->args[i], dtype, true);
    if (spared) where->dtype = dtype;
}

/* ---- Nodes ---- */

static int lower_value(Lowering *lowering, const tp_node *node, const tp_map *map, bool rounds);

static int value_of(const Lowering *lowering, const tp_node *node, const tp_operand *operand) {
    return operand->kind != TP_BUFFER ? -1 : lowering->fusion ? operand->value : (int)(operand - node->operands);
}

static int access_of(Lowering *lowering, const tp_node *node, const tp_operand *operand, const tp_map *map,
                     bool indirect) {
    tp_map composed;
    tp_map_compose(&operand->map, map, &composed);
    return add_access(lowering, value_of(lowering, node, operand), operand->dtype, &composed,
                      operand == tp_node_output(node), indirect);
}

/* The instruction that computes the operand, if this kernel does; else -1. */
static int computed(Lowering *lowering, const tp_operand *operand, const tp_map *map) {
    const tp_fusion *fusion = lowering->fusion;
    int producer = fusion && operand->kind == TP_BUFFER ? fusion->graph->values.at[operand->value].producer : -1;
    if (producer < 0) return -1;
    bool in_memory = fusion->nodes[producer].materialized && !fusion->nodes[producer].in_parts;
    if (in_memory && tp_group_of(fusion, producer) != lowering->group) return -1;
    const tp_node *node = &fusion->graph->nodes.at[producer];
    int x = fusion->nodes[producer].instruction;
    if (!fusion->nodes[producer].materialized) {
        tp_map composed;
        tp_map_compose(&operand->map, map, &composed);
        x = lower_value(lowering, node, &composed, fusion->nodes[producer].rounds);
    }
    tp_dtype made = tp_node_output(node)->dtype;
    return made == operand->dtype ? x : unary(lowering, TP_DO_BITCAST, x, operand->dtype, made);
}

static int lower_input(Lowering *lowering, const tp_node *node, int input, const tp_map *map, tp_dtype type) {
    const tp_operand *operand = &node->operands[input];
    if (operand->kind == TP_CONSTANT)
        return add(lowering,
                   (tp_instruction){TP_DO_CONSTANT, .type = type, .dtype = type, .access = -1,
                                    .number = tp_element_convert(operand->number, operand->dtype, type),
                                    .node = lowering->fusion ? (int)(node - lowering->fusion->graph->nodes.at) : 0,
                                    .input = input});
    int x = computed(lowering, operand, map);
    if (x < 0)
        x = add(lowering, (tp_instruction){operand->kind == TP_INDEX ? TP_DO_INDEX : TP_DO_LOAD, 0,
                                           tp_dtype_compute(operand->dtype), operand->dtype,
                                           .access = access_of(lowering, node, operand, map, false)});
    return convert(lowering, x, type);
}

/* A map's, a gather's or a row reduction's result at the positions that `map` gives. */
static int lower_value(Lowering *lowering, const tp_node *node, const tp_map *map, bool rounds) {
    tp_instruction made = {.type = node->compute, .dtype = node->compute, .access = -1, .arg_count = 1};
    tp_dtype dtype = tp_node_output(node)->dtype;
    if (node->kind == TP_GATHER) {
        made.kind = TP_DO_GATHER;
        made.dtype = node->operands->dtype;
        made.args[0] = lower_input(lowering, node, 1, map, TP_INT64);
        made.access = access_of(lowering, node, node->operands, map, true);
        made.number.whole = node->pitch;
        return finish(lowering, add(lowering, made), dtype, rounds);
    }
    if (node->kind == TP_MAP && (node->op == TP_OP_copy || node->op == TP_OP_after))
        return finish(lowering, lower_input(lowering, node, 0, map, node->compute), dtype, rounds);
    made.op = node->op;
    made.arg_count = node->input_count;
    for (int i = 0; i < node->input_count; i++) made.args[i] = lower_input(lowering, node, i, map, node->compute);
    made.kind = node->kind == TP_MAP ? TP_DO_APPLY : node->kind == TP_HADAMARD ? TP_DO_HADAMARD : TP_DO_REDUCE;
    made.run = tp_node_run(node);
    made.exact = node->kind == TP_MAP && node->exact && !lowering->kernel->exact;
    lowering->kernel->exact_ops |= node->exact && !node->allows_fma;
    lowering->kernel->folds_rows |= node->kind == TP_REDUCE;
    if (node->kind == TP_MAP) {
        made.type = tp_op_yields(node->op, node->compute);
        made.dtype = tp_op_table[node->op].result == TP_BOOL ? TP_BOOL : made.type;
        lowering->kernel->raises |= (tp_op_table[node->op].traits & TP_TRAIT_RAISES) != 0;
        if (node->op == TP_OP_where && rounds) round_choices(lowering, &made, dtype);
    }
    return finish(lowering, add(lowering, made), dtype, rounds);
}

static void lower_side_output(Lowering *lowering, const tp_node *node, const tp_map *all) {
    const tp_operand *output = tp_node_output(node);
    int x = lower_input(lowering, node, 0, all, node->compute);
    tp_map nowhere = tp_map_rows(1, lowering->kernel->rows * lowering->kernel->cols);
    int access = add_access(lowering, value_of(lowering, node, output), output->dtype, &nowhere, true, true);
    add(lowering, (tp_instruction){TP_DO_REDUCE, node->op, node->compute, node->compute, node->axis, .access = access,
                                   .run = node->axis == TP_PER_ROW ? (int)node->cols : 0, .arg_count = 1, .args = {x}});
    lowering->kernel->row_results += node->axis == TP_PER_ROW;
    lowering->kernel->col_results += node->axis == TP_PER_COLUMN;
    lowering->kernel->totals += node->axis == TP_TOTAL;
}

static void lower_scatter(Lowering *lowering, const tp_node *node, const tp_map *all) {
    tp_dtype dtype = tp_node_output(node)->dtype;
    int x = convert(lowering, lower_input(lowering, node, 0, all, node->compute), dtype);
    int index = lower_input(lowering, node, 1, all, TP_INT64),
        access = access_of(lowering, node, tp_node_output(node), all, true);
    add(lowering, (tp_instruction){TP_DO_SCATTER, node->op, node->compute, dtype, .access = access, .arg_count = 2,
                                   .args = {x, index}, .number.whole = node->pitch});
    lowering->kernel->scatters = true;
    lowering->kernel->in_order = tp_mode.repeatable;
}

/* A store or a staging rounds by itself, so it takes `x` from before its rounding. */
static tp_instruction storing(const Lowering *lowering, tp_instruction_kind kind, int x, tp_dtype dtype) {
    tp_instruction result = instruction_at(lowering, x);
    int arg = result.kind == TP_DO_ROUND && result.dtype == dtype ? result.args[0] : x;
    return (tp_instruction){kind, 0, result.type, dtype, .access = -1, .arg_count = 1, .args = {arg}};
}

/* Returns the instruction that holds the node's result, if it has one. */
static int lower_materialized(Lowering *lowering, const tp_node *node, bool stored) {
    const tp_kernel *kernel = lowering->kernel;
    int64_t count = kernel->rows * kernel->cols, grain = count / node->count;
    tp_map loop = tp_map_rows(node->count, grain);
    lowering->grain = kernel->blocked ? (int)grain : 1;
    if (node->kind == TP_SCATTER) return lower_scatter(lowering, node, &loop), -1;
    if (node->kind == TP_REDUCE && (node->axis != TP_PER_ROW || lowering->rows_in_parts))
        return lower_side_output(lowering, node, &loop), -1;
    bool rounds = !lowering->fusion || lowering->fusion->nodes[node - lowering->fusion->graph->nodes.at].rounds;
    int x = lower_value(lowering, node, &loop, rounds);
    tp_operand output = *tp_node_output(node);
    if (kernel->blocked && grain == 1 && lowering->fusion && tp_node_transposes_matrix(lowering->fusion->graph, node)) {
        x = add(lowering, storing(lowering, TP_DO_STAGE, x, output.dtype));
        lowering->side = 1;
        x = unary(lowering, TP_DO_TRANSPOSE, x, output.dtype, 0);
        output.map = loop;
    }
    if (!stored) return x;
    if (node->kind == TP_REDUCE) grain *= node->cols;
    loop = tp_map_rows(count / grain, grain);
    tp_map_compose(&output.map, &loop, &loop);
    tp_instruction store = storing(lowering, TP_DO_STORE, x, output.dtype);
    store.access =
        add_access(lowering, value_of(lowering, node, tp_node_output(node)), output.dtype, &loop, true, false);
    store.per_row = grain > 1;
    lowering->grain = kernel->blocked ? (int)grain : 1;
    add(lowering, store);
    return x;
}

static tp_kernel *fresh_kernel(int64_t count, int64_t cols, bool exact) {
    static tp_kernel kernel; /* its arrays keep their room */
    kernel =
        (tp_kernel){cols ? count / cols : 1, cols ? cols : count, kernel.instructions, kernel.accesses, .exact = exact};
    kernel.instructions.count = kernel.accesses.count = 0;
    return &kernel;
}

tp_kernel *tp_lower_node(const tp_node *node, char *const *data) {
    bool by_rows = node->kind == TP_SCATTER || (node->kind == TP_REDUCE && node->axis != TP_TOTAL);
    Lowering lowering = {fresh_kernel(node->count, by_rows ? node->cols : 0, true), .data = data};
    lowering.kernel->blocked = tp_node_run(node);
    lower_materialized(&lowering, node, true);
    return lowering.failed ? NULL : lowering.kernel;
}

static bool leaves_group(const tp_fusion *fusion, int group, int n) {
    const tp_node *node = &fusion->graph->nodes.at[n];
    bool staged = tp_is_blocked(&fusion->groups[group].blocks) && node->count == fusion->groups[group].count &&
                  tp_node_transposes_matrix(fusion->graph, node);
    if (fusion->wanted[tp_node_output(node)->value] || !(staged || tp_writes_whole(fusion->graph, node))) return true;
    for (int l = fusion->groups[group].first_out; l >= 0; l = fusion->links.at[l].next_out) {
        const tp_link *link = &fusion->links.at[l];
        if (link->from == n &&
            (link->kind == TP_DISJOINT || (link->kind == TP_DATA && tp_group_of(fusion, link->to) != group)))
            return true;
    }
    return false;
}

static tp_kernel *lower_nodes(Lowering *lowering, const tp_subkernel *subkernel) {
    tp_fusion *fusion = lowering->fusion;
    for (int i = 0; i < subkernel->node_count; i++) {
        int n = subkernel->nodes[i];
        lowering->side = fusion->nodes[n].side;
        fusion->nodes[n].instruction =
            lower_materialized(lowering, &fusion->graph->nodes.at[n], leaves_group(fusion, lowering->group, n));
    }
    return lowering->failed ? NULL : lowering->kernel;
}

tp_kernel *tp_lower_group(tp_fusion *fusion, const tp_subkernel *subkernel, bool rows_in_parts) {
    int group = tp_group_of(fusion, subkernel->nodes[0]);
    Lowering lowering = {fresh_kernel(fusion->groups[group].count, fusion->groups[group].cols, fusion->options.exact),
                         fusion, .group = group, .rows_in_parts = rows_in_parts};
    lowering.kernel->blocked = !rows_in_parts && tp_is_blocked(&fusion->groups[group].blocks);
    lowering.kernel->line = fusion->groups[group].blocks.line;
    return lower_nodes(&lowering, subkernel);
}

/* ---- Finishing side outputs ---- */

/* A constant that is no node's operand. */
static int whole_number(Lowering *lowering, int64_t number, tp_dtype type) {
    return add(lowering, (tp_instruction){TP_DO_CONSTANT, .type = type, .dtype = type, .access = -1, .node = -1,
                                          .number = tp_element_convert((tp_element){.whole = number}, TP_INT64, type)});
}

/* Applies an op to arguments of one type; the third is -1 if there is none. */
static int apply(Lowering *lowering, int op, int a, int b, int c) {
    tp_dtype type = tp_op_yields(op, instruction_at(lowering, a).type);
    return add(lowering, (tp_instruction){TP_DO_APPLY, op, type, type, .access = -1, .arg_count = c < 0 ? 2 : 3,
                                          .args = {a, b, c < 0 ? 0 : c}});
}

/* One part of a total in each column. Where the row is longer, the rest leave the total as it is. */
static int load_parts(Lowering *lowering, const tp_total_parts *parts, const tp_node *total) {
    tp_dtype type = total->compute;
    tp_map all = tp_map_identity(lowering->kernel->cols), first = tp_map_rows(1, lowering->kernel->cols);
    if (parts->count == lowering->kernel->cols)
        return add(lowering, (tp_instruction){TP_DO_LOAD, 0, type, type,
                                              .access = add_access(lowering, parts->value, type, &all, false, false)});
    int col = add(lowering, (tp_instruction){TP_DO_INDEX, 0, TP_INT64, TP_INT64,
                                             .access = add_access(lowering, -1, TP_INT64, &all, false, false)});
    col = convert(lowering, col, TP_INT32);
    int last = whole_number(lowering, parts->count - 1, TP_INT32), at = apply(lowering, TP_OP_minimum, col, last, -1);
    int x = add(lowering, (tp_instruction){TP_DO_GATHER, 0, type, type,
                                           .access = add_access(lowering, parts->value, type, &first, false, true),
                                           .arg_count = 1, .args = {at}, .number.whole = 1});
    if (total->op == TP_MAX || total->op == TP_MIN) return x;
    int inside = convert(lowering, apply(lowering, TP_OP_le, col, last, -1), type);
    return apply(lowering, TP_OP_where, inside, x, whole_number(lowering, total->op == TP_SUM ? 0 : 1, type));
}

/* Returns the instruction that holds the total. */
static int fold_parts(Lowering *lowering, const tp_total_parts *parts) {
    const tp_node *node = &lowering->fusion->graph->nodes.at[parts->node];
    const tp_operand *output = tp_node_output(node);
    int x = load_parts(lowering, parts, node);
    x = add(lowering, (tp_instruction){TP_DO_REDUCE, node->op, node->compute, node->compute, TP_PER_ROW, .access = -1,
                                       .arg_count = 1, .args = {x}});
    x = finish(lowering, x, output->dtype, true);
    if (!parts->stored) return x;
    tp_map first = tp_map_rows(1, lowering->kernel->cols);
    tp_instruction store = storing(lowering, TP_DO_STORE, x, output->dtype);
    store.access = add_access(lowering, output->value, output->dtype, &first, true, false);
    store.per_row = true;
    add(lowering, store);
    return x;
}

tp_kernel *tp_lower_scalars(tp_fusion *fusion, const tp_subkernel *subkernel, int count, const tp_total_parts *totals) {
    int64_t cols = 0;
    for (int i = 0; i < count; i++) cols = tp_max(cols, totals[i].count);
    Lowering lowering = {fresh_kernel(cols, cols, fusion->options.exact), fusion,
                         .group = tp_group_of(fusion, subkernel->nodes[0]), .grain = 1};
    lowering.kernel->folds_rows = lowering.kernel->in_order = true;
    for (int i = 0; i < count; i++) {
        fusion->nodes[totals[i].node].instruction = fold_parts(&lowering, &totals[i]);
        fusion->nodes[totals[i].node].in_parts = true;
    }
    tp_kernel *kernel = lower_nodes(&lowering, subkernel);
    for (int i = 0; i < count; i++) fusion->nodes[totals[i].node].in_parts = false;
    return kernel;
}

tp_kernel *tp_lower_finish(const tp_instruction *side_output, int64_t parts, int64_t cols, int from, int to,
                           tp_dtype dtype) {
    tp_operand operands[] = {{TP_BUFFER, side_output->type, .map = tp_map_identity(parts * cols)},
                             {TP_BUFFER, dtype, .map = tp_map_identity(cols)}};
    tp_node node = {TP_REDUCE,
                    side_output->op,
                    side_output->type,
                    parts * cols,
                    cols,
                    .axis = side_output->axis == TP_TOTAL ? TP_TOTAL : TP_PER_COLUMN,
                    .input_count = 1,
                    .output_count = 1,
                    .operands = operands};
    tp_kernel *kernel = tp_lower_node(&node, (char *[]){NULL, NULL});
    if (!kernel) return NULL;
    kernel->in_order = true;
    kernel->accesses.at[0].value = from;
    kernel->accesses.at[1].value = to;
    return kernel;
}
