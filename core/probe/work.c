#include "probe/work.h"

#include "probe/raw.h"

#include <inttypes.h>

/* ---- Ops ---- */

typedef struct {
    const tp_graph *graph;
    const tp_kernel *kernel;
    tp_table visited;
    json_t *ops;
} Walk;

static bool is_loaded(const tp_kernel *kernel, int value) {
    for (int i = 0; i < kernel->accesses.count; i++)
        if (kernel->accesses.at[i].value == value && !kernel->accesses.at[i].written) return true;
    return false;
}

/* Lists a node's op, after those of the nodes that are inlined into it. Of a total that another kernel leaves in parts,
 * only the `last_fold` is done here. */
static void list_ops(Walk *walk, int index, bool last_fold) {
    tp_hash key = {0};
    tp_hash_word(&key, (uint64_t)index);
    if (tp_table_get(&walk->visited, key) || tp_table_put(&walk->visited, key, 1)) return;
    const tp_node *node = &walk->graph->nodes.at[index];
    for (int i = 0; node->kind != TP_CALL && !last_fold && i < node->input_count; i++) {
        const tp_operand *input = &node->operands[i];
        int producer = input->kind == TP_BUFFER ? walk->graph->values.at[input->value].producer : -1;
        if (producer >= 0 && !is_loaded(walk->kernel, input->value))
            list_ops(walk, producer, walk->graph->nodes.at[producer].kind == TP_REDUCE);
    }
    json_array_append_new(walk->ops, json_string(tp_node_name(node)));
}

static json_t *ops_of(const tp_graph *graph, const tp_subkernel *subkernel) {
    Walk walk = {graph, &subkernel->kernel, .ops = json_array()};
    for (int i = 0; i < subkernel->node_count; i++) list_ops(&walk, subkernel->nodes[i], false);
    free(walk.visited.slots);
    return walk.ops;
}

/* ---- Traffic and arithmetic ---- */

/* The bytes that a kernel reads and writes. An access counts each element once, however often it repeats. A reduction's
 * partial results are too small to count. */
static int64_t kernel_bytes(const tp_kernel *kernel, const tp_plan *plan) {
    int64_t total = 0;
    for (int i = 0; i < kernel->accesses.count; i++) {
        const tp_access *access = &kernel->accesses.at[i];
        if (access->value < 0 || (access->indirect && access->written && !kernel->scatters)) continue;
        int64_t count = access->indirect ? kernel->rows * kernel->cols : tp_map_distinct(&access->map);
        int64_t bytes = count * tp_dtype_size(access->dtype);
        total += plan ? tp_min(bytes, plan->buffers.at[access->value].bytes) : bytes;
    }
    return total;
}

static int64_t operand_bytes(const tp_operand *operand) {
    return operand->kind == TP_BUFFER ? tp_map_distinct(&operand->map) * tp_dtype_size(operand->dtype) : 0;
}

static int64_t node_bytes(const tp_node *node) {
    int64_t total = 0;
    for (int i = 0; i < node->input_count + node->output_count; i++) total += operand_bytes(&node->operands[i]);
    return total;
}

/* Every routine for products takes (..., m, k) and (..., k, n) first. */
static bool is_product(const tp_node *node) {
    const char *name = node->routine->name;
    return node->routine->run != tp_raw_run && (strstr(name, "matmul") || strstr(name, "gemm")) &&
           node->input_count > 1 && node->operands[0].map.rank > 1 && node->operands[1].map.rank > 1;
}

static void describe_node(json_t *work, const tp_node *node) {
    const tp_operand *first = node->operands;
    const char *shape = tp_brief("%" PRId64, node->count);
    double flops = 0;
    if (node->kind == TP_CALL && is_product(node)) {
        const tp_map *a = &first[0].map, *b = &first[1].map;
        int64_t m = a->size[a->rank - 2], k = a->size[a->rank - 1], n = b->size[b->rank - 1];
        int64_t batch = tp_map_count(a) / (m * k);
        if (node->routine->gathers_rows && ((const tp_grouped_settings *)node->settings)->gathered == 1)
            m = tp_node_output(node)->map.size[1], k = b->size[1]; /* a is the gather's source */
        flops = 2.0 * (double)(batch * m * k) * (double)n;
        shape =
            tp_brief("%s%" PRId64 "x%" PRId64 "x%" PRId64 " %c%c", batch > 1 ? tp_brief("%" PRId64 " of ", batch) : "",
                     m, n, k, a->stride[a->rank - 1] == 1 ? 'n' : 't', b->stride[b->rank - 1] == 1 ? 'n' : 't');
    } else if (node->kind == TP_CALL) {
        flops = node->routine->flops ? node->routine->flops(node) : 0;
        shape = tp_shape_text(first->map.rank, first->map.size);
        if (node->routine->why) json_object_set_new(work, "why", json_string(node->routine->why(node)));
    }
    json_object_set_new(work, "shape", json_string(shape));
    json_object_set_new(work, "dtype", json_string(tp_dtype_name(first->dtype)));
    json_object_set_new(work, "flops", json_real(flops));
    json_object_set_new(work, "ops", json_pack("[s]", tp_node_name(node)));
    tp_json_set_integer(work, "bytes", node_bytes(node));
}

static void describe_kernel(json_t *work, const tp_event *event, const tp_kernel *kernel) {
    const tp_step *step = event->step;
    int subkernels = step ? step->subkernel_count : 1;
    int64_t bytes = 0;
    for (int m = 0; m < subkernels; m++)
        bytes += kernel_bytes(step ? &step->subkernels[m]->kernel : kernel, event->plan);
    const tp_node *product = step ? step->subkernels[0]->product : NULL;
    if (product)
        bytes +=
            node_bytes(product) - (step->subkernels[0]->epilogue.keeps ? 0 : operand_bytes(tp_node_output(product)));
    const char *shape = subkernels > 1     ? tp_brief("list of %d", subkernels)
                        : kernel->rows > 1 ? tp_brief("%" PRId64 "x%" PRId64, kernel->rows, kernel->cols)
                                           : tp_brief("%" PRId64, kernel->cols);
    json_object_set_new(work, "shape", json_string(shape));
    if (product) describe_node(work, product);
    json_object_set_new(work, "schedule", json_string(product ? "epilogue" : tp_schedule_name(kernel->schedule.kind)));
    json_object_set_new(work, "ops",
                        step ? ops_of(event->plan->graph, step->subkernels[0])
                             : json_pack("[s]", tp_node_name(event->node)));
    tp_json_set_integer(work, "members", subkernels);
    tp_json_set_integer(work, "vector", kernel->schedule.vector);
    tp_json_set_integer(work, "bytes", bytes);
    tp_json_set_integer(work, "blocks", step ? step->blocks : tp_kernel_blocks(kernel));
    if (step && step->subkernels[0]->why_unfused)
        json_object_set_new(work, "ended", json_string(step->subkernels[0]->why_unfused));
}

/* ---- Code ---- */

static tp_status describe_function(json_t *work, size_t position, const tp_function *function, tp_table *seen) {
    uintptr_t earlier = tp_table_get(seen, function->key);
    if (earlier) return tp_json_set_integer(work, "code_of", (int64_t)earlier), TP_OK;
    TP_TRY(tp_table_put(seen, function->key, position));
    const tp_module *module = &function->module;
    if (function->device == TP_CPU) return json_object_set_new(work, "source", tp_json_string(module->source)), TP_OK;
    tp_cuda_code code = tp_cuda_code_of(function->device, module);
    TP_TRY(tp_cuda_build(1, &code));
    tp_describe_code(work, &code);
    tp_describe_launch(work, &code, function->device, json_integer_value(json_object_get(work, "blocks")),
                       module->threads, module->shared_bytes,
                       module->resident_blocks / tp_cuda_target_of(function->device)->sm_count);
    tp_cuda_code_free(&code);
    return TP_OK;
}

static tp_status describe_own_kernel(json_t *work, size_t position, const tp_call *call, tp_table *seen) {
    int64_t blocks = 0;
    const tp_function *function = call->routine->kernel(call, &blocks);
    if (!blocks) return TP_OK;
    tp_json_set_integer(work, "blocks", blocks);
    return function ? describe_function(work, position, function, seen) : tp_failure();
}

/* The node of a routine's call or of an op that the evaluator runs; NULL for a generated kernel or a copy. */
static const tp_node *lone_node(const tp_event *event) {
    const tp_step *step = event->step;
    if (!step) return event->function ? NULL : event->node;
    return step->function || step->kind == TP_STEP_COPY ? NULL
                                                        : &event->plan->graph->nodes.at[step->subkernels[0]->nodes[0]];
}

tp_status tp_describe_work(json_t *list, const tp_event *event, tp_table *seen) {
    const tp_step *step = event->step;
    const tp_function *function = step ? step->function : event->function;
    const tp_node *node = lone_node(event);
    const char *kind = function ? "kernel" : !node ? "copy" : node->kind == TP_CALL ? "call" : "evaluated";
    json_t *work =
        json_pack("{sssssssosisf}", "kind", kind, "name", event->name, "device", tp_device_name(event->device), "place",
                  tp_json_string(tp_place_label(event->place)), "bytes", 0, "flops", 0.0);
    if (json_array_append_new(list, work)) return tp_fail(TP_OUT_OF_MEMORY, "out of host memory");
    if (function) {
        describe_kernel(work, event, step ? &step->subkernels[0]->kernel : event->kernel);
        return seen ? describe_function(work, json_array_size(list), function, seen) : TP_OK;
    }
    if (node) {
        describe_node(work, node);
        bool raw = node->kind == TP_CALL && node->routine->run == tp_raw_run;
        if (seen && step && node->kind == TP_CALL && node->routine->kernel && event->device != TP_CPU)
            return describe_own_kernel(work, json_array_size(list), &step->call, seen);
        return raw && seen ? tp_raw_describe_call(work, event->device, node->settings) : TP_OK;
    }
    int64_t bytes = step ? event->plan->buffers.at[step->to].bytes : 0;
    json_object_set_new(work, "shape", json_string(tp_brief("%" PRId64 " bytes", bytes)));
    json_object_set_new(work, "ops", json_pack("[s]", "copy"));
    tp_json_set_integer(work, "bytes", 2 * bytes);
    return TP_OK;
}
