/* Records lambdas. Each node is lowered alone, and its instructions are spliced onto those before it. */
#include "compiler/lambda.h"

#include "compiler/passes.h"
#include "compiler/record.h"

static struct {
    bool open;
    tp_lambda made;
    tp_table values;                   /* from a storage to its instruction + 1 */
    tp_tensor *reads[TP_LAMBDA_READS]; /* counted; each is a whole storage */
} now;

bool tp_lambda_is_open(void) { return now.open; }

static int value_of(const tp_storage *storage) {
    return now.open && storage ? (int)tp_table_get(&now.values, tp_storage_key(storage)) - 1 : -1;
}

bool tp_lambda_owns(const tp_storage *storage) { return value_of(storage) >= 0; }

bool tp_lambda_takes(const tp_node *node) {
    for (int i = 0; now.open && i < node->input_count + node->output_count; i++)
        if (tp_lambda_owns(node->operands[i].storage)) return true;
    return false;
}

/* ---- Instructions. Each of these returns an index, or -1 on failure. ---- */

static int append(tp_instruction instruction) {
    tp_kernel *kernel = &now.made.kernel;
    return TP_PUSH(kernel->instructions, instruction) ? kernel->instructions.count - 1 : -1;
}

static int append_access(tp_dtype dtype, int value, int64_t offset) {
    tp_kernel *kernel = &now.made.kernel;
    tp_access access = {value, dtype, .map.offset = offset};
    return TP_PUSH(kernel->accesses, access) ? kernel->accesses.count - 1 : -1;
}

static int read_of(tp_storage *storage, tp_dtype dtype) {
    int read = 0;
    while (read < now.made.read_count && now.reads[read]->storage != storage) read++;
    if (read < now.made.read_count) return read;
    if (read == TP_LAMBDA_READS) return tp_set_error(TP_INVALID, "it reads over %d tensors", read), -1;
    tp_layout whole = {storage->device, dtype, dtype, 1, 0, {storage->bytes / tp_dtype_size(dtype)}, {1}};
    now.reads[read] = tp_retain(tp_tensor_new(storage, &whole));
    return now.reads[read] ? now.made.read_count++ : -1;
}

/* A load or a gather. What the lambda computed has one element, so any index into it finds that. */
static int append_read(tp_instruction x, const tp_operand *operand) {
    int known = value_of(operand->storage);
    if (known >= 0) return known;
    int read = read_of(operand->storage, operand->dtype);
    x.access = read < 0 ? -1 : append_access(operand->dtype, now.made.parameter_count + read, operand->map.offset);
    return x.access < 0 ? -1 : append(x);
}

/* What a store would leave in memory. */
static int append_rounding(const tp_instruction *store) {
    tp_dtype dtype = store->dtype;
    if (dtype == tp_dtype_compute(dtype) || dtype == TP_BOOL) return store->args[0];
    return append((tp_instruction){TP_DO_ROUND, 0, tp_dtype_compute(dtype), dtype, .access = -1, .arg_count = 1,
                                   .args = {store->args[0]}});
}

static int splice(const tp_node *node, const tp_kernel *lone, int *spliced) {
    int last = -1;
    for (int i = 0; i < lone->instructions.count; i++) {
        tp_instruction x = lone->instructions.at[i];
        for (int k = 0; k < x.arg_count; k++) x.args[k] = spliced[x.args[k]];
        x.exact = x.kind == TP_DO_APPLY && tp_mode.exact;
        spliced[i] = last = x.kind == TP_DO_STORE ? append_rounding(&x)
                            : x.access >= 0       ? append_read(x, &node->operands[lone->accesses.at[x.access].value])
                                                  : append(x);
        if (last < 0) break;
    }
    return last;
}

static tp_status define(tp_storage *storage, int instruction) {
    if (instruction < 0) return tp_failure();
    storage->graphed = true; /* it never gets memory, so a use outside is reported */
    return tp_table_put(&now.values, tp_storage_key(storage), (uintptr_t)instruction + 1);
}

tp_status tp_lambda_record(const tp_node *node) {
    const char *name = tp_node_name(node);
    const tp_operand *output = tp_node_output(node);
    if (node->kind != TP_MAP && node->kind != TP_GATHER)
        return tp_fail(TP_INVALID, "%s is not an op on single elements", name);
    if (node->count > 1 || output->storage->bytes > tp_dtype_size(output->dtype))
        return tp_fail(TP_INVALID, "%s gives more than one element; index a tensor by position before using it", name);
    if (!tp_lambda_owns(output->storage) && (!output->storage->deferred || output->storage->graphed))
        return tp_fail(TP_INVALID, "it writes into a tensor from outside");
    const tp_kernel *lone = tp_lower_node(node, (char * [TP_MAX_ARITY + 1]){0});
    int *spliced = lone ? tp_calloc((size_t)lone->instructions.count, sizeof *spliced) : NULL;
    int last = spliced ? splice(node, lone, spliced) : -1;
    free(spliced);
    now.made.kernel.exact_ops |= tp_mode.exact;
    return define(output->storage, last);
}

/* ---- Beginning and ending ---- */

void tp_lambda_abandon(void) {
    for (int i = 0; i < now.made.read_count; i++) tp_release(now.reads[i]);
    free(now.made.kernel.instructions.at);
    free(now.made.kernel.accesses.at);
    free(now.values.slots);
    memset(&now, 0, sizeof now);
}

static tp_tensor *new_parameter(tp_dtype dtype, int rank, tp_device device) {
    tp_layout layout;
    int64_t ones[TP_MAX_RANK];
    for (int d = 0; d < TP_MAX_RANK; d++) ones[d] = 1;
    tp_tensor *x = tp_layout_make(&layout, rank, ones, dtype, device) ? NULL : tp_result(&layout);
    int access = x ? append_access(dtype, now.made.parameter_count++, 0) : -1;
    if (access < 0) return NULL;
    tp_instruction load = {TP_DO_LOAD, 0, tp_dtype_compute(dtype), dtype, .access = access};
    return define(x->storage, append(load)) ? NULL : x;
}

tp_status tp_lambda_begin(int count, const tp_dtype *dtypes, int rank, tp_device device, tp_tensor **parameters) {
    if (now.open) return tp_fail(TP_INVALID, "lambda: another is open");
    if (count > TP_LAMBDA_READS) return tp_fail(TP_INVALID, "lambda: %d parameters are too many", count);
    now.open = true;
    now.made.kernel = (tp_kernel){.rows = 1, .cols = 1};
    for (int i = 0; i < count; i++) {
        parameters[i] = new_parameter(dtypes[i], rank, device);
        if (!parameters[i]) return tp_lambda_abandon(), tp_failure();
    }
    return TP_OK;
}

/* Marks the instructions that `result` needs. */
static void find_needed(const tp_kernel *kernel, int result, bool *needed) {
    memset(needed, 0, (size_t)kernel->instructions.count * sizeof *needed);
    needed[result] = true;
    for (int i = result; i >= 0; i--)
        for (int k = 0; needed[i] && k < kernel->instructions.at[i].arg_count; k++)
            needed[kernel->instructions.at[i].args[k]] = true;
}

static tp_status set_result(int index, tp_tensor *x) {
    tp_lambda *made = &now.made;
    made->results[index] = -1;
    if (!x) return TP_OK;
    if (!x->storage || tp_numel(x) != 1) return tp_fail(TP_INVALID, "its result is not a tensor of one element");
    tp_operand operand = tp_operand_of(x, &x->layout);
    int result =
        append_read((tp_instruction){TP_DO_LOAD, 0, tp_dtype_compute(operand.dtype), .dtype = operand.dtype}, &operand);
    bool *needed = result < 0 ? NULL : tp_calloc((size_t)made->kernel.instructions.count, sizeof *needed);
    if (!needed) return tp_failure();
    find_needed(&made->kernel, made->results[index] = result, needed);
    for (int i = 0; i < made->parameter_count; i++) made->uses[index] |= (unsigned)needed[i] << i;
    free(needed);
    return TP_OK;
}

/* The lasting copy of the open lambda. */
static const tp_lambda *interned(void) {
    static tp_table known;
    tp_hash key = tp_lambda_signature(&now.made, true);
    for (int i = 0; i < now.made.kernel.accesses.count; i++) {
        tp_hash_word(&key, (uint64_t)now.made.kernel.accesses.at[i].value);
        tp_hash_word(&key, (uint64_t)now.made.kernel.accesses.at[i].map.offset);
    }
    tp_lambda *kept = (tp_lambda *)tp_table_get(&known, key); /* NOLINT(performance-no-int-to-ptr) */
    if (kept) return kept;
    kept = tp_calloc(1, sizeof *kept);
    if (!kept || tp_table_put(&known, key, (uintptr_t)kept)) return free(kept), NULL;
    *kept = now.made;
    now.made.kernel = (tp_kernel){0};
    return kept;
}

tp_status tp_lambda_end(int count, tp_tensor *const *results, const tp_lambda **lambda, tp_tensor **reads) {
    if (!now.open) return tp_fail(TP_INVALID, "lambda: none is open");
    if (count > TP_LAMBDA_RESULTS) return tp_fail(TP_INVALID, "lambda: %d results are too many", count);
    now.made.result_count = count;
    for (int i = 0; i < count; i++) TP_TRY(set_result(i, results[i]));
    tp_kernel_shape(&now.made.kernel, 1);
    *lambda = interned();
    if (!*lambda) return tp_failure();
    for (int i = 0; i < TP_LAMBDA_READS; i++) reads[i] = now.reads[i] ? tp_scoped(tp_retain(now.reads[i])) : NULL;
    tp_lambda_abandon();
    return TP_OK;
}

/* ---- For backends ---- */

tp_hash tp_lambda_signature(const tp_lambda *lambda, bool specialized) {
    tp_kernel kernel = lambda->kernel;
    kernel.specialized = specialized;
    tp_hash key = tp_kernel_signature(&kernel);
    tp_hash_bytes(&key, lambda->results, (size_t)lambda->result_count * sizeof *lambda->results);
    return key;
}

void tp_lambda_arguments(const tp_lambda *lambda, const tp_array *reads, int64_t *words) {
    char *addresses[2 * TP_LAMBDA_READS] = {0};
    for (int i = 0; i < lambda->read_count; i++) addresses[lambda->parameter_count + i] = reads[i].data;
    tp_kernel_arguments(&lambda->kernel, addresses, NULL, words);
}

const char *tp_lambda_print(tp_source *source, const tp_lambda *lambda, int result, const char *const *parameters) {
    const tp_kernel *kernel = source->kernel;
    find_needed(kernel, lambda->results[result], source->needed);
    for (int i = 0; i < kernel->instructions.count; i++) {
        const tp_instruction *x = &kernel->instructions.at[i];
        if (!source->needed[i]) continue;
        const char *value = i < lambda->parameter_count ? parameters[i] : NULL;
        if (!value && x->access >= 0)
            value =
                tp_brief("TP_READ(tp_%s, w[%d], %s)", tp_dtype_name(x->dtype), kernel->accesses.at[x->access].argument,
                         x->kind == TP_DO_GATHER ? tp_source_pitch(source, x) : "0");
        tp_source_define(source, i, value);
    }
    return tp_brief("v%d", lambda->results[result]);
}
