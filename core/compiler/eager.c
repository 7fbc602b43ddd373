/* Runs one node at once. A loop is a kernel like any other, found by its signature with no graph or plan around it. */
#include "compiler/eager_cache.h"
#include "compiler/passes.h"

static const tp_node *running;

static void observe(tp_device device, const tp_kernel *kernel, const tp_function *function, bool after) {
    if (!tp_observer) return;
    const char *name = function ? function->module.name : tp_node_name(running);
    tp_observer(&(tp_event){device, name, tp_mode.place, NULL, NULL, running, kernel, function}, after);
}

/* A lone node's function is never specialized, so the cache keeps it. */
static tp_function *loaded_function(tp_device device, const tp_kernel *kernel) {
    tp_function *function = tp_function_for(device, kernel);
    tp_status status = !function ? tp_failure() : function->loaded ? TP_OK : tp_functions_load(1, &function);
    tp_function_release(function);
    return status ? NULL : function;
}

static tp_status launch(tp_device device, const tp_function *function, const tp_kernel *kernel, char *const *data) {
    int64_t arguments[TP_MAX_ARGUMENTS];
    tp_kernel_arguments(kernel, data, tp_device_flags(device), arguments);
    observe(device, kernel, function, false);
    tp_status status = tp_backend_of(device)->launch(device, &function->module, tp_kernel_blocks(kernel), arguments,
                                                     kernel->argument_count);
    observe(device, kernel, function, true);
    return status;
}

/* A column or total reduction over several blocks: the parts go to scratch, and a second kernel finishes them. */
static tp_status reduce_in_parts(tp_device device, tp_kernel *kernel, char *const *data) {
    tp_instruction side_output = kernel->instructions.at[kernel->instructions.count - 1];
    tp_dtype dtype = kernel->accesses.at[side_output.access].dtype;
    kernel->accesses.at[side_output.access].dtype = side_output.type;
    const tp_function *function = loaded_function(device, kernel);
    if (!function) return tp_failure();
    if (kernel->schedule.persistent) tp_kernel_limit_grid(kernel, function->module.resident_blocks);
    int64_t parts = tp_kernel_parts(kernel, side_output.axis), cols = side_output.axis == TP_TOTAL ? 1 : kernel->cols;
    tp_block *scratch = tp_allocate(device, parts * cols * tp_dtype_size(side_output.type));
    if (!scratch) return tp_failure();
    char *values[] = {data[0], tp_block_data(scratch), data[1]};
    tp_status status = launch(device, function, kernel, values);
    if (!status) {
        kernel = tp_lower_finish(&side_output, parts, cols, 1, 2, dtype);
        if (kernel) tp_backend_of(device)->schedule(device, kernel);
        function = kernel ? loaded_function(device, kernel) : NULL;
        status = function ? launch(device, function, kernel, values) : tp_failure();
    }
    tp_deallocate(scratch);
    return status;
}

static tp_status run_loop(tp_device device, const tp_node *node, const tp_op_key *op_key) {
    const tp_backend *backend = tp_backend_of(device);
    char *data[TP_MAX_ARITY + 1] = {0};
    for (int i = 0; i <= node->input_count; i++)
        data[i] = node->operands[i].storage ? node->operands[i].storage->data : NULL;
    TP_TRY(tp_cross_compile_node(node, data));
    if (backend->evaluate && node->count <= TP_EVALUATE_UP_TO) {
        observe(device, NULL, NULL, false);
        backend->evaluate(node, data, tp_device_flags(device));
        observe(device, NULL, NULL, true);
        return TP_OK;
    }
    bool cacheable = node->kind == TP_MAP && !tp_observer;
    tp_op_key key = op_key ? *op_key : (tp_op_key){0};
    if (cacheable && !op_key) {
        key.hash = tp_node_key(device, node);
        const tp_cached_launch *cached = tp_cached_launch_find(key.hash);
        tp_element numbers[TP_MAX_ARITY];
        for (int i = 0; i < node->input_count; i++) numbers[i] = node->operands[i].number;
        if (cached) return tp_cached_launch_run(cached, data, numbers);
    }

    tp_kernel *kernel = tp_lower_node(node, data);
    if (!kernel) return tp_failure();
    backend->schedule(device, kernel);
    if (node->kind == TP_REDUCE && node->axis != TP_PER_ROW && tp_kernel_parts(kernel, node->axis) > 1)
        return reduce_in_parts(device, kernel, data);
    const tp_function *function = loaded_function(device, kernel);
    if (function && cacheable) TP_TRY(tp_cached_launch_add(&key, node, function, kernel));
    return function ? launch(device, function, kernel, data) : tp_failure();
}

tp_array tp_array_of(const tp_operand *operand, char *data, int alignment) {
    int64_t offset = operand->map.offset * tp_dtype_size(operand->dtype);
    tp_array array = {data ? data + offset : NULL, operand->dtype, 1 << __builtin_ctzll((uint64_t)(offset | alignment)),
                      .rank = operand->map.rank};
    memcpy(array.shape, operand->map.size, sizeof array.shape);
    memcpy(array.strides, operand->map.stride, sizeof array.strides);
    return array;
}

static tp_status run_prepared(const tp_routine *routine, tp_call *call) {
    tp_block *workspace = call->workspace_bytes ? tp_allocate(call->device, call->workspace_bytes) : NULL;
    if (call->workspace_bytes && !workspace) return tp_failure();
    if (workspace) call->workspace = tp_block_data(workspace);
    observe(call->device, NULL, NULL, false);
    tp_status status = routine->run(call);
    observe(call->device, NULL, NULL, true);
    tp_deallocate(workspace);
    return status;
}

static tp_status run_call(tp_device device, const tp_node *node) {
    int count = node->input_count + node->output_count;
    tp_array *arrays = tp_calloc((size_t)count, sizeof *arrays);
    if (!arrays) return TP_OUT_OF_MEMORY;
    for (int i = 0; i < count; i++) {
        char *data = node->operands[i].storage->data;
        arrays[i] = tp_array_of(&node->operands[i], data, 1 << __builtin_ctzll((uintptr_t)data | 16));
    }
    tp_call call = {device,
                    node->routine,
                    node->input_count,
                    node->output_count,
                    arrays,
                    arrays + node->input_count,
                    .settings = node->settings};
    tp_status status = node->routine->prepare ? node->routine->prepare(&call) : TP_OK;
    if (!status) {
        status = run_prepared(node->routine, &call);
        if (node->routine->finish) node->routine->finish(&call);
    }
    free(arrays);
    return status;
}

tp_status tp_run_node(tp_device device, const tp_node *node, const tp_op_key *key) {
    for (int i = 0; i < node->input_count + node->output_count; i++) {
        tp_storage *storage = node->operands[i].storage;
        if (storage && storage->deferred) TP_TRY(storage->graphed ? tp_graph_escaped() : tp_storage_allocate(storage));
    }
    running = node;
    return node->kind == TP_CALL ? run_call(device, node) : run_loop(device, node, key);
}
