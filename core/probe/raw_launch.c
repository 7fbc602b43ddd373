/* Launches a user's kernel: checks and converts its arguments, and emits it as a routine so that it can be traced. */
#include "ops/ops.h"
#include "probe/raw.h"

#include <inttypes.h>

/* One launch's grid and arguments. It is too large for a node's settings, so those hold a pointer to it. */
typedef struct {
    tp_raw_kernel *kernel;
    tp_raw_shape shape;
    int operands[TP_RAW_MOST_PARAMETERS];   /* a pointer's place among the inputs or the outputs, or -1 */
    int64_t values[TP_RAW_MOST_PARAMETERS]; /* a number, in the first bytes */
} Launch;

static const Launch *launch_in(const void *settings) { return *(const Launch *const *)settings; }

static const char *argument_text(const tp_raw_kernel *kernel, int index) {
    return tp_brief("%s: argument %d (%s)", kernel->name, index + 1, tp_raw_parameter_text(&kernel->parameters[index]));
}

static tp_status not_on_gpu(const tp_raw_kernel *kernel) {
    return tp_fail(TP_INVALID, "%s: a CUDA kernel needs tensors on a GPU, and these are on the cpu", kernel->name);
}

/* ---- The routine ---- */

static const tp_array *array_for(const tp_call *call, int index) {
    const Launch *launch = launch_in(call->settings);
    if (launch->operands[index] < 0) return NULL;
    bool written = launch->kernel->parameters[index].access == TP_RAW_WRITTEN;
    return &(written ? call->outputs : call->inputs)[launch->operands[index]];
}

tp_status tp_raw_prepare(tp_call *call) {
    const Launch *launch = launch_in(call->settings);
    tp_raw_kernel *kernel = launch->kernel;
    for (int i = 0; i < kernel->parameter_count; i++) {
        const tp_array *array = array_for(call, i);
        if (array && array->alignment < tp_min(kernel->parameters[i].alignment, 16))
            return tp_fail(TP_INVALID, "%s must be aligned to %d bytes, and this view is aligned to %d; pass a clone",
                           argument_text(kernel, i), kernel->parameters[i].alignment, array->alignment);
    }
    if (call->device == TP_CPU || call->device == TP_CUDA_OFFLINE) return TP_OK; /* such a trace can be explained */

    int index = call->device - TP_CUDA;
    if (!kernel->functions[index]) {
        tp_cuda_code code;
        TP_TRY(tp_raw_kernel_build(kernel, call->device, &code));
        kernel->functions[index] = tp_cuda_load(call->device, &code, 1, 0);
        tp_cuda_code_free(&code);
        if (!kernel->functions[index]) return tp_failure();
    }
    if (launch->shape.shared_bytes <= kernel->allowed_shared[index]) return TP_OK;
    TP_TRY(tp_cuda_allow_shared(kernel->functions[index], launch->shape.shared_bytes));
    kernel->allowed_shared[index] = launch->shape.shared_bytes;
    return TP_OK;
}

tp_status tp_raw_run(const tp_call *call) {
    const Launch *launch = launch_in(call->settings);
    const tp_raw_kernel *kernel = launch->kernel;
    if (call->device == TP_CPU) return not_on_gpu(kernel);
    void *addresses[TP_RAW_MOST_PARAMETERS];
    for (int i = 0; i < kernel->parameter_count; i++) {
        const tp_array *array = array_for(call, i);
        addresses[i] = array ? (void *)&array->data : (void *)&launch->values[i];
    }
    tp_cuda_shape shape = {.shared_bytes = launch->shape.shared_bytes};
    memcpy(shape.grid, launch->shape.grid, sizeof shape.grid);
    memcpy(shape.block, launch->shape.block, sizeof shape.block);
    memcpy(shape.cluster, launch->shape.cluster, sizeof shape.cluster);
    tp_status status = tp_cuda_launch(kernel->functions[call->device - TP_CUDA], &shape, addresses);
    return status ? tp_fail(status, "%s: %s", kernel->name, tp_last_error()) : TP_OK;
}

static int64_t volume(const unsigned sizes[3]) { return (int64_t)sizes[0] * sizes[1] * sizes[2]; }

tp_status tp_raw_describe_call(json_t *object, tp_device device, const void *settings) {
    const Launch *launch = launch_in(settings);
    if (device == TP_CPU) return TP_OK;
    tp_cuda_code code;
    TP_TRY(tp_raw_kernel_build(launch->kernel, device, &code));
    tp_describe_code(object, &code);
    tp_describe_launch(object, &code, device, volume(launch->shape.grid), (int)volume(launch->shape.block),
                       launch->shape.shared_bytes, 0);
    tp_cuda_code_free(&code);
    return TP_OK;
}

/* ---- Arguments ---- */

static tp_status convert_integer(const tp_raw_kernel *kernel, int index, const tp_tensor *number, int64_t *value) {
    const tp_raw_parameter *parameter = &kernel->parameters[index];
    bool whole = number->layout.dtype == TP_INT64;
    if (!whole && number->number.real != 0)
        return tp_fail(TP_INVALID, "%s must be a whole number in its range, not %.17g", argument_text(kernel, index),
                       number->number.real);
    *value = whole ? number->number.whole : 0;
    int bits = parameter->kind == TP_RAW_BOOL ? 1 : 8 * parameter->size - (parameter->kind == TP_RAW_SIGNED);
    int64_t most = bits >= 63 ? INT64_MAX : ((int64_t)1 << bits) - 1;
    int64_t least = parameter->kind == TP_RAW_SIGNED ? -most - 1 : 0;
    if (*value >= least && *value <= most) return TP_OK;
    return tp_fail(TP_INVALID, "%s must be from %" PRId64 " to %" PRId64 ", not %" PRId64, argument_text(kernel, index),
                   least, most, *value);
}

static tp_status convert_number(const tp_raw_kernel *kernel, int index, const tp_tensor *number, int64_t *value) {
    if (number->storage)
        return tp_fail(TP_INVALID, "%s must be a number, not a tensor; use :item(), or make the parameter a pointer",
                       argument_text(kernel, index));
    tp_dtype dtype = tp_raw_parameter_dtype(&kernel->parameters[index]);
    if (dtype < 0 || !tp_dtype_is_float(dtype)) return convert_integer(kernel, index, number, value);
    tp_element_store(value, 0, dtype, tp_element_convert(number->number, number->layout.dtype, dtype));
    return TP_OK;
}

/* CUDA has no built-in 8-bit or 16-bit floats, so integers of those widths take them as bits. */
static bool points_at(const tp_raw_parameter *parameter, tp_dtype stored) {
    if (parameter->kind == TP_RAW_OTHER || tp_raw_parameter_dtype(parameter) == stored) return true;
    bool integer = parameter->kind == TP_RAW_SIGNED || parameter->kind == TP_RAW_UNSIGNED;
    return integer && parameter->size == tp_dtype_size(stored) && stored != TP_FLOAT32 && stored != TP_FLOAT64;
}

static tp_status check_tensor(const tp_raw_kernel *kernel, int index, const tp_tensor *x, const tp_tensor *first) {
    if (!x->storage) return tp_fail(TP_INVALID, "%s must be a tensor, not a number", argument_text(kernel, index));
    if (!points_at(&kernel->parameters[index], x->layout.stored))
        return tp_fail(TP_INVALID, "%s cannot point at a tensor of %s", argument_text(kernel, index),
                       tp_dtype_name(x->layout.stored));
    if (!tp_is_contiguous(x)) return tp_fail(TP_INVALID, "%s must be contiguous", argument_text(kernel, index));
    return !first || tp_same_device(kernel->name, first, x) ? TP_OK : tp_failure();
}

static tp_status check_shape(const tp_raw_kernel *kernel, const tp_raw_shape *shape) {
    const unsigned *grid = shape->grid, *block = shape->block;
    if (!volume(grid) || grid[0] > INT32_MAX || grid[1] > UINT16_MAX || grid[2] > UINT16_MAX)
        return tp_fail(TP_INVALID, "%s: a grid is from 1 to (2^31 - 1, 65535, 65535), not (%u, %u, %u)", kernel->name,
                       grid[0], grid[1], grid[2]);
    if (block[0] > 1024 || block[1] > 1024 || block[2] > 64 || !volume(block) || volume(block) > 1024)
        return tp_fail(TP_INVALID, "%s: a block has 1 to 1024 threads, at most 64 deep, not (%u, %u, %u)", kernel->name,
                       block[0], block[1], block[2]);
    for (int i = 0; i < 3; i++)
        if (!shape->cluster[i] || grid[i] % shape->cluster[i])
            return tp_fail(TP_INVALID, "%s: the cluster's size %u does not divide the grid's, %u", kernel->name,
                           shape->cluster[i], grid[i]);
    return TP_OK;
}

/* ---- Launching ---- */

typedef struct {
    tp_tensor *inputs[TP_RAW_MOST_PARAMETERS], *outputs[TP_RAW_MOST_PARAMETERS];
    int input_count, output_count;
    tp_device device;
    tp_hash sizes;
} Operands;

static tp_status collect_operands(Launch *launch, tp_tensor *const *arguments, Operands *operands) {
    const tp_raw_kernel *kernel = launch->kernel;
    const tp_tensor *first = NULL;
    for (int i = 0; i < kernel->parameter_count; i++) {
        tp_tensor *x = arguments[i];
        launch->operands[i] = -1;
        TP_TRY(tp_made(x));
        if (kernel->parameters[i].access == TP_RAW_VALUE) {
            TP_TRY(convert_number(kernel, i, x, &launch->values[i]));
            continue;
        }
        TP_TRY(check_tensor(kernel, i, x, first));
        first = x;
        tp_hash_word(&operands->sizes, (uint64_t)tp_numel(x));
        if (!tp_numel(x)) continue; /* a null pointer */
        bool written = kernel->parameters[i].access == TP_RAW_WRITTEN;
        launch->operands[i] = written ? operands->output_count++ : operands->input_count++;
        (written ? operands->outputs : operands->inputs)[launch->operands[i]] = x;
    }
    operands->device = first ? first->layout.device : TP_CUDA;
    for (int i = 0; i < operands->input_count; i++)
        for (int j = 0; j < operands->output_count; j++)
            if (operands->inputs[i]->storage == operands->outputs[j]->storage)
                TP_TRY(tp_made(operands->inputs[i] = tp_clone(tp_detach(operands->inputs[i]))));
    return TP_OK;
}

/* Copies a launch to memory that outlives its node. Traced launches are kept for good, one for each distinct set of
 * numbers. Eager ones share one slot, since each has run before the next is made. */
static const Launch *intern_launch(const Launch *launch) {
    static Launch latest;
    static tp_table traced;
    if (!tp_tracing()) return memcpy(&latest, launch, sizeof latest);
    tp_hash key = {0};
    tp_hash_bytes(&key, launch, sizeof *launch);
    Launch *kept = (Launch *)tp_table_get(&traced, key);
    if (kept) return kept;
    kept = tp_calloc(1, sizeof *kept);
    if (kept && !tp_table_put(&traced, key, (uintptr_t)kept)) return memcpy(kept, launch, sizeof *kept);
    free(kept);
    return NULL;
}

/* Waits for the first launch with each set of sizes, so that a fault is blamed on this kernel and not on a later op. */
static tp_status check_first_launch(const Launch *launch, const Operands *operands) {
    tp_raw_kernel *kernel = launch->kernel;
    tp_hash key = operands->sizes;
    tp_hash_bytes(&key, &launch->shape, sizeof launch->shape);
    if (tp_table_get(&kernel->checked_launches, key)) return TP_OK;
    tp_status status = tp_device_api_of(operands->device)->synchronize(operands->device);
    if (!status) return tp_table_put(&kernel->checked_launches, key, 1);
    return tp_fail(status, "%s failed on the GPU; check its indices against the sizes of its tensors. %s", kernel->name,
                   tp_last_error());
}

tp_status tp_raw_kernel_launch(tp_raw_kernel *kernel, const tp_raw_shape *shape, int count,
                               tp_tensor *const *arguments) {
    if (count != kernel->parameter_count)
        return tp_fail(TP_INVALID, "%s: expected %d arguments, got %d", kernel->name, kernel->parameter_count, count);
    TP_TRY(check_shape(kernel, shape));
    Launch launch = {kernel, *shape, {0}, {0}};
    Operands operands = {0};
    TP_TRY(collect_operands(&launch, arguments, &operands));
    bool eager = !tp_tracing(), writes = operands.output_count;
    if (eager && operands.device == TP_CPU) return not_on_gpu(kernel);
    if (!writes)
        TP_TRY(tp_made(operands.outputs[operands.output_count++] = tp_empty(0, NULL, TP_UINT8, operands.device)));

    if (eager) TP_TRY(tp_record_flush());
    const Launch *kept = intern_launch(&launch);
    if (!kept) return tp_failure();
    TP_TRY(tp_emit_call(&(tp_call_request){writes ? &kernel->routine : &kernel->effectful, operands.input_count,
                                           operands.output_count, operands.inputs, operands.outputs, &kept,
                                           sizeof(void *), 0}));
    for (int i = 0; i < operands.output_count; i++) operands.outputs[i]->storage->writes++;
    if (!eager) return TP_OK;
    TP_TRY(tp_record_flush());
    return check_first_launch(kept, &operands);
}
