/* Emits the loop over a body. Work that need not wait for the step before leaves the loop:
 *
 *   - What is the same in every step runs once, before it.
 *   - If the path from a carry to the next is pointwise, the loop is one kernel. Whatever does not fit that kernel,
 * such as a sum, runs before or after it, for all steps at once: its maps gain the steps as a first dimension. */
#include "compiler/batch.h"
#include "compiler/body.h"
#include "compiler/subgraph.h"

enum { MOST_KERNEL_NODES = 256 };

/* Where a node runs, and so where its values come from. */
typedef enum { NOWHERE, ONCE, BEFORE, INSIDE, AFTER } Stage;

typedef struct {
    Stage stage;
    bool live, feeds;     /* an output needs it; the next carry does */
    bool leaves, crosses; /* something outside the loop reads it; something inside does, which it is not made in */
    bool misread;         /* a reader keeps it out of the kernel */
    tp_dtype dtype;
    tp_storage *storage;    /* outside the loop; a scope holds it */
    int64_t offset, stride; /* bytes: to step 0, and between steps */
} Value;

typedef struct {
    const tp_graph *graph;
    int64_t length;
    int count;
    const tp_loop_operand *operands;
    tp_device device;
    Value *values;
    Stage *stages; /* per node */
    TP_ARRAY(tp_slot_values) slots;
    TP_ARRAY(tp_operand) arrays; /* the call's, beside the slots */
} Loop;

static bool is_carried(const tp_loop_operand *operand) { return operand->input >= 0 && operand->output >= 0; }

static Value *output_of(const Loop *loop, const tp_node *node, int i) {
    return &loop->values[tp_node_output(node)[i].value];
}

static void set_stage(const Loop *loop, int n, Stage stage) {
    const tp_node *node = &loop->graph->nodes.at[n];
    loop->stages[n] = stage;
    for (int i = 0; i < node->output_count; i++) output_of(loop, node, i)->stage = stage;
}

/* ---- Stages ---- */

static Value placed(tp_tensor *x, bool steps) {
    int size = tp_dtype_size(x->layout.stored);
    tp_trace_note(x, false);
    return (Value){
        .dtype = x->layout.stored, x->storage, x->layout.offset * size, steps ? x->layout.strides[0] * size : 0};
}

/* Leaves INSIDE all that depends on a carry. */
static void find_dependencies(const Loop *loop) {
    for (const tp_loop_operand *operand = loop->operands; operand < loop->operands + loop->count; operand++) {
        if (operand->input < 0) continue;
        Value *value = &loop->values[operand->input];
        *value = is_carried(operand) ? (Value){.dtype = operand->tensor->layout.stored}
                                     : placed(operand->tensor, operand->steps);
        value->stage = is_carried(operand) ? INSIDE : operand->steps ? BEFORE : ONCE;
    }
    for (const tp_loop_operand *operand = loop->operands; operand < loop->operands + loop->count; operand++) {
        if (operand->output < 0) continue;
        loop->values[operand->output].live = true;
        loop->values[operand->output].feeds |= is_carried(operand);
    }
    for (int n = loop->graph->nodes.count - 1; n >= 0; n--) {
        const tp_node *node = &loop->graph->nodes.at[n];
        for (int i = 0; i < node->output_count; i++) {
            const Value *output = output_of(loop, node, i);
            if (output->live) loop->stages[n] = ONCE;
            TP_EACH_SOURCE(loop->graph, node, source) {
                loop->values[source].live |= output->live;
                loop->values[source].feeds |= output->feeds;
            }
        }
    }
    for (int n = 0; n < loop->graph->nodes.count; n++) {
        const tp_node *node = &loop->graph->nodes.at[n];
        Stage stage = loop->stages[n] && node->flags_read ? INSIDE : loop->stages[n];
        if (!stage) continue;
        TP_EACH_SOURCE(loop->graph, node, source) stage = (Stage)tp_max(stage, loop->values[source].stage);
        set_stage(loop, n, stage);
        for (int i = 0; i < node->output_count; i++) output_of(loop, node, i)->dtype = tp_node_output(node)[i].dtype;
    }
}

static bool is_whole(const Loop *loop, const tp_operand *operand, int64_t width) {
    return tp_map_is_identity(&operand->map) && operand->dtype == loop->values[operand->value].dtype &&
           loop->graph->values.at[operand->value].bytes == width * tp_dtype_size(operand->dtype);
}

/* Whether the kernel can compute the node, given the stages of what it reads. */
static bool fits_kernel(const Loop *loop, const tp_node *node, int64_t width) {
    if (node->kind != TP_MAP || node->count != width || !is_whole(loop, tp_node_output(node), width)) return false;
    for (const tp_operand *input = node->operands; input < tp_node_output(node); input++) {
        if (input->kind != TP_BUFFER) continue;
        Stage stage = loop->values[input->value].stage;
        if (stage == NOWHERE || stage == AFTER || (stage == INSIDE && !is_whole(loop, input, width))) return false;
    }
    return true;
}

/* The size that all carries have, or 0. */
static int64_t common_width(const Loop *loop) {
    int64_t width = 0;
    for (const tp_loop_operand *operand = loop->operands; operand < loop->operands + loop->count; operand++) {
        if (!is_carried(operand)) continue;
        if ((width && tp_numel(operand->tensor) != width) || !loop->values[operand->output].stage) return 0;
        width = tp_numel(operand->tensor);
    }
    return width;
}

/* Leaves INSIDE only what one kernel can do. False if the carries need more. */
static bool split_for_kernel(const Loop *loop) {
    int64_t width = common_width(loop), inside = 0;
    if (!width || loop->length == 1) return false;
    for (int n = 0; n < loop->graph->nodes.count; n++) {
        const tp_node *node = &loop->graph->nodes.at[n];
        if (loop->stages[n] > ONCE && !tp_node_batches(node)) return false;
        if (loop->stages[n] != INSIDE || fits_kernel(loop, node, width)) continue;
        if (output_of(loop, node, 0)->feeds) return false;
        set_stage(loop, n, AFTER);
    }
    for (int n = loop->graph->nodes.count - 1; n >= 0; n--) {
        const tp_node *node = &loop->graph->nodes.at[n];
        if (loop->stages[n] == BEFORE && !output_of(loop, node, 0)->misread && fits_kernel(loop, node, width))
            set_stage(loop, n, INSIDE);
        for (int i = 0; loop->stages[n] && i < node->input_count + node->output_count; i++) {
            int source = tp_node_source(loop->graph, node, i);
            if (source >= 0)
                loop->values[source].misread |= loop->stages[n] != INSIDE || !is_whole(loop, &node->operands[i], width);
        }
        inside += loop->stages[n] == INSIDE;
    }
    return inside <= MOST_KERNEL_NODES;
}

/* ---- Outside the loop ---- */

static tp_status give_memory(const Loop *loop, int v, bool steps) {
    int64_t bytes = loop->graph->values.at[v].bytes;
    tp_tensor *x =
        tp_result(&(tp_layout){loop->device, TP_UINT8, TP_UINT8, 1, 0, {steps ? loop->length * bytes : bytes}, {1}});
    if (!x) return tp_failure();
    loop->values[v].storage = x->storage;
    loop->values[v].stride = steps ? bytes : 0;
    return TP_OK;
}

/* Points a node's operand i at a value's memory. */
static void bind(tp_node *node, int i, const Value *value, int64_t *strides) {
    tp_operand *operand = &node->operands[i];
    operand->storage = value->storage;
    operand->map.offset += value->offset / tp_dtype_size(operand->dtype);
    if (node->kind != TP_CALL) strides[i] = value->stride;
}

static tp_status emit_copy(const Loop *loop, const Value *from, const Value *to, int64_t bytes, int64_t steps) {
    int64_t count = bytes / tp_dtype_size(to->dtype), strides[2];
    tp_operand whole = {TP_BUFFER, to->dtype, .map = tp_map_identity(count)}, operands[] = {whole, whole};
    tp_node node = {TP_MAP,           TP_OP_copy,        tp_dtype_compute(to->dtype), count,
                    .input_count = 1, .output_count = 1, .operands = operands};
    bind(&node, 0, from, strides);
    bind(&node, 1, to, strides);
    tp_node_batch(&node, steps, strides);
    return tp_emit(loop->device, &node);
}

static tp_status emit_node(const Loop *loop, tp_node node, int64_t steps, tp_operand *operands) {
    int64_t strides[TP_MAX_ARITY + 1] = {0};
    node.operands =
        memcpy(operands, node.operands, ((size_t)node.input_count + (size_t)node.output_count) * sizeof *operands);
    for (int i = 0; i < node.input_count + node.output_count; i++) {
        if (operands[i].kind != TP_BUFFER) continue;
        const Value *value = &loop->values[operands[i].value];
        const tp_value *made = &loop->graph->values.at[operands[i].value];
        if (!value->storage) {
            TP_TRY(give_memory(loop, operands[i].value, steps > 1 && i >= node.input_count));
            if (made->base >= 0) TP_TRY(emit_copy(loop, &loop->values[made->base], value, made->bytes, steps));
        }
        bind(&node, i, value, strides);
    }
    if (steps > 1) tp_node_batch(&node, steps, strides);
    tp_mode.place = node.place;
    tp_mode.exact = node.exact;
    return tp_emit(loop->device, &node);
}

static tp_status emit_stage(const Loop *loop, Stage stage) {
    tp_mode_set modes = tp_mode;
    tp_status status = TP_OK;
    for (int n = 0; n < loop->graph->nodes.count && !status; n++) {
        const tp_node *node = &loop->graph->nodes.at[n];
        if (loop->stages[n] != stage) continue;
        tp_operand *operands = tp_calloc((size_t)node->input_count + (size_t)node->output_count, sizeof *operands);
        status = operands ? emit_node(loop, *node, stage == ONCE ? 1 : loop->length, operands) : TP_OUT_OF_MEMORY;
        free(operands);
    }
    tp_mode = modes;
    return status;
}

/* ---- The loop itself ---- */

static tp_status add_slot(Loop *loop, tp_slot_values slot, const Value *memory) {
    int size = tp_dtype_size(memory->dtype);
    int64_t elements = loop->graph->values.at[tp_max(slot.input, slot.output)].bytes / size;
    tp_operand array = {TP_BUFFER, memory->dtype, .storage = memory->storage,
                        .map = {2, memory->offset / size, {loop->length, elements}, {memory->stride / size, 1}}};
    return TP_PUSH(loop->slots, slot) && TP_PUSH(loop->arrays, array) ? TP_OK : TP_OUT_OF_MEMORY;
}

static tp_status find_slots(Loop *loop, int *inputs) {
    for (int n = 0; n < loop->graph->nodes.count; n++) {
        TP_EACH_SOURCE(loop->graph, &loop->graph->nodes.at[n], source) {
            loop->values[source].crosses |= loop->stages[n] == INSIDE;
            loop->values[source].leaves |= loop->stages[n] == AFTER;
        }
    }
    for (const tp_loop_operand *operand = loop->operands; operand < loop->operands + loop->count; operand++)
        if (is_carried(operand)) loop->values[operand->output].crosses = true;
    for (int v = 0; v < loop->graph->values.count; v++)
        if (loop->values[v].crosses && loop->values[v].stage && loop->values[v].stage != INSIDE)
            TP_TRY(add_slot(loop, (tp_slot_values){v, -1}, &loop->values[v]));
    *inputs = loop->slots.count;
    for (const tp_loop_operand *operand = loop->operands; operand < loop->operands + loop->count; operand++) {
        if (operand->output < 0 || !(is_carried(operand) || loop->values[operand->output].stage == INSIDE)) continue;
        Value memory = placed(operand->tensor, operand->steps), *value = &loop->values[operand->output];
        TP_TRY(add_slot(loop, (tp_slot_values){operand->input, operand->output}, &memory));
        if (!operand->steps) continue;
        value->storage = memory.storage;
        value->stride = memory.stride;
    }
    for (int v = 0; v < loop->graph->values.count; v++) {
        if (!loop->values[v].leaves || loop->values[v].stage != INSIDE || loop->values[v].storage) continue;
        TP_TRY(give_memory(loop, v, true));
        TP_TRY(add_slot(loop, (tp_slot_values){-1, v}, &loop->values[v]));
    }
    return TP_OK;
}

/* Ends each output in a copy of its own, which joins the kernel that makes the value. Two outputs often share one. */
static tp_status separate_outputs(const Loop *loop, tp_graph *graph) {
    for (int s = 0; s < graph->slots.count; s++) {
        tp_slot *slot = &graph->slots.at[s];
        int producer = graph->values.at[slot->last].producer;
        if (!slot->wanted || (producer >= 0 && graph->nodes.at[producer].kind != TP_MAP)) continue;
        const tp_operand *array = &loop->arrays.at[s];
        tp_operand *operands =
            TP_RESERVE(graph->nodes, 1) && TP_RESERVE(graph->values, 1) ? tp_calloc(2, sizeof *operands) : NULL;
        if (!operands) return TP_OUT_OF_MEMORY;
        operands[0] = operands[1] =
            (tp_operand){TP_BUFFER, array->dtype, slot->last, .map = tp_map_identity(array->map.size[1])};
        operands[1].value = slot->last = graph->values.count++;
        graph->values.at[slot->last] =
            (tp_value){graph->values.at[operands[0].value].bytes, graph->nodes.count, -1, -1, false};
        graph->nodes.at[graph->nodes.count++] = (tp_node){TP_MAP,
                                                          TP_OP_copy,
                                                          tp_dtype_compute(array->dtype),
                                                          array->map.size[1],
                                                          .input_count = 1,
                                                          .output_count = 1,
                                                          .operands = operands,
                                                          .epoch = producer < 0 ? 0 : graph->nodes.at[producer].epoch};
    }
    return TP_OK;
}

static tp_status emit_inside(Loop *loop, bool reversed, bool pointwise, int *nodes) {
    int inputs = 0, count = 0;
    TP_TRY(find_slots(loop, &inputs));
    if (loop->slots.count == inputs) return TP_OK;
    for (int n = 0; n < loop->graph->nodes.count; n++)
        if (loop->stages[n] == INSIDE) nodes[count++] = n;
    tp_subgraph *subgraph = tp_subgraph_new(loop->graph, count, nodes, loop->slots.count, loop->slots.at);
    if (!subgraph) return tp_failure();
    subgraph->reversed = reversed;
    subgraph->pointwise = pointwise;
    tp_status status = separate_outputs(loop, &subgraph->graph);
    tp_node call = tp_subgraph_call(subgraph, false);
    call.input_count = inputs;
    call.output_count = loop->slots.count - inputs;
    call.operands = loop->arrays.at;
    if (!status) status = tp_emit(loop->device, &call);
    tp_subgraph_release(subgraph);
    return status;
}

static tp_status emit(Loop *loop, bool reversed, int *nodes) {
    find_dependencies(loop);
    bool pointwise = split_for_kernel(loop);
    for (int n = 0; !pointwise && n < loop->graph->nodes.count; n++)
        if (loop->stages[n] > ONCE) set_stage(loop, n, INSIDE);
    TP_TRY(emit_stage(loop, ONCE));
    TP_TRY(emit_stage(loop, BEFORE));
    TP_TRY(emit_inside(loop, reversed, pointwise, nodes));
    TP_TRY(emit_stage(loop, AFTER));
    for (const tp_loop_operand *operand = loop->operands; operand < loop->operands + loop->count; operand++) {
        if (operand->output < 0 || !operand->steps) continue;
        Value memory = placed(operand->tensor, true), *value = &loop->values[operand->output];
        if (value->stage && value->stage != INSIDE)
            TP_TRY(emit_copy(loop, value, &memory, loop->graph->values.at[operand->output].bytes, loop->length));
    }
    return TP_OK;
}

tp_status tp_body_loop(const tp_body *body, int64_t length, bool reversed, int count, const tp_loop_operand *operands) {
    const tp_graph *graph = &body->graph;
    if (!length || graph->device < 0) return TP_OK;
    Loop loop = {graph,
                 length,
                 count,
                 operands,
                 graph->device,
                 .values = tp_calloc((size_t)graph->values.count, sizeof *loop.values),
                 .stages = tp_calloc((size_t)graph->nodes.count, sizeof *loop.stages)};
    int *nodes = tp_calloc((size_t)graph->nodes.count, sizeof *nodes);
    size_t scope = tp_scope_begin();
    tp_fuse_begin();
    tp_status status =
        tp_fuse_finish(scope, loop.values && loop.stages && nodes ? emit(&loop, reversed, nodes) : TP_OUT_OF_MEMORY);
    free(loop.values);
    free(loop.stages);
    free(loop.slots.at);
    free(loop.arrays.at);
    free(nodes);
    return status;
}
