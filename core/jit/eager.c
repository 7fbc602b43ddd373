/* Runs one node at once. A loop is a kernel like any other, found by its form with no graph or plan around it. */
#include "jit/fusion.h"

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
    int64_t words[TP_MOST_WORDS];
    tp_kernel_words(kernel, data, tp_device_flags(device), words);
    observe(device, kernel, function, false);
    tp_status status =
        tp_backend_of(device)->launch(device, &function->module, tp_kernel_blocks(kernel), words, kernel->word_count);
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
    if (kernel->schedule.persistent) tp_kernel_fit_grid(kernel, function->module.resident_blocks);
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

/* ---- Recent launches. Lowering a small pointwise op again would cost more than launching it. ---- */

enum { RECENT_LAUNCHES = 512, RECENT_WORDS = 32 };

typedef struct {
    tp_hash key;
    const tp_function *function;
    int64_t blocks;
    int word_count;
    signed char operands[RECENT_WORDS]; /* the one whose address each word counts from, or -1 */
    int64_t words[RECENT_WORDS];
} Recent;

/* Of all that a pointwise node's kernel and words depend on, but for addresses. */
static tp_hash key_of(tp_device device, const tp_node *node, char *const *data) {
    tp_hash key = {0};
    tp_hash_word(&key, (uint64_t)device << 48 | (uint64_t)node->op << 16 | (uint64_t)node->compute << 1 | node->cast);
    tp_hash_word(&key, (uint64_t)node->count);
    for (int i = 0; i <= node->input_count; i++) {
        const tp_operand *operand = &node->operands[i];
        tp_hash_word(&key, (uint64_t)operand->kind << 16 | (uint64_t)operand->dtype << 8 | (uintptr_t)data[i] % 16);
        if (operand->kind == TP_CONSTANT)
            tp_hash_word(&key, (uint64_t)operand->number.whole);
        else
            tp_map_hash(&operand->map, &key);
    }
    return key;
}

static Recent *recent_place(tp_hash key) {
    static Recent recent[RECENT_LAUNCHES];
    return &recent[key.high % RECENT_LAUNCHES];
}

static void remember(tp_device device, tp_hash key, const tp_function *function, const tp_kernel *kernel,
                     char *const *data) {
    if (kernel->word_count > RECENT_WORDS) return;
    Recent *recent = recent_place(key);
    *recent = (Recent){key, function, tp_kernel_blocks(kernel), .word_count = kernel->word_count};
    memset(recent->operands, -1, sizeof recent->operands);
    tp_kernel_words(kernel, data, tp_device_flags(device), recent->words);
    for (const tp_access *access = kernel->accesses.at; access < kernel->accesses.at + kernel->accesses.count;
         access++) {
        if (access->value < 0) continue;
        recent->operands[access->word] = (signed char)access->value;
        recent->words[access->word] -= (intptr_t)data[access->value];
    }
}

static tp_status launch_again(tp_device device, const Recent *recent, char *const *data) {
    int64_t words[RECENT_WORDS];
    for (int i = 0; i < recent->word_count; i++)
        words[i] = recent->words[i] + (recent->operands[i] < 0 ? 0 : (intptr_t)data[recent->operands[i]]);
    return tp_backend_of(device)->launch(device, &recent->function->module, recent->blocks, words, recent->word_count);
}

/* ---- Nodes ---- */

static tp_status run_loop(tp_device device, const tp_node *node) {
    const tp_backend *backend = tp_backend_of(device);
    char *data[TP_MAX_ARITY + 1] = {0};
    for (int i = 0; i <= node->input_count; i++)
        data[i] = node->operands[i].storage ? node->operands[i].storage->data : NULL;
    TP_TRY(tp_rehearse_node(node, data));
    if (backend->evaluate && node->count <= TP_EVALUATE_UP_TO) {
        observe(device, NULL, NULL, false);
        backend->evaluate(node, data, tp_device_flags(device));
        observe(device, NULL, NULL, true);
        return TP_OK;
    }
    bool memorable = node->kind == TP_MAP && !tp_observer;
    tp_hash key = memorable ? key_of(device, node, data) : (tp_hash){0};
    if (memorable && tp_hash_equal(recent_place(key)->key, key)) return launch_again(device, recent_place(key), data);

    tp_kernel *kernel = tp_lower_node(node, data);
    if (!kernel) return tp_failure();
    backend->schedule(device, kernel);
    if (node->kind == TP_REDUCE && node->axis != TP_PER_ROW && tp_kernel_parts(kernel, node->axis) > 1)
        return reduce_in_parts(device, kernel, data);
    const tp_function *function = loaded_function(device, kernel);
    if (function && memorable) remember(device, key, function, kernel, data);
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
    tp_call call = {device, node->input_count,          node->output_count,
                    arrays, arrays + node->input_count, .settings = node->settings};
    tp_status status = node->routine->prepare ? node->routine->prepare(&call) : TP_OK;
    if (!status) {
        status = run_prepared(node->routine, &call);
        if (node->routine->finish) node->routine->finish(&call);
    }
    free(arrays);
    return status;
}

tp_status tp_run_node(tp_device device, const tp_node *node) {
    for (int i = 0; i < node->input_count + node->output_count; i++) {
        tp_storage *storage = node->operands[i].storage;
        if (storage && storage->deferred) TP_TRY(storage->graphed ? tp_graph_escaped() : tp_storage_allocate(storage));
    }
    running = node;
    return node->kind == TP_CALL ? run_call(device, node) : run_loop(device, node);
}
