/* The routine store_rows: kernels/decode/store.cu. */
#include "backends/cuda/decode/decode.h"

static tp_status prepare(tp_call *call) {
    if (call->device == TP_CPU) return TP_OK; /* such a trace can be explained */
    call->plan = tp_decode_builtin(call->device, "#include \"decode/store.cu\"", "store_rows", 32 * TP_SMALL_WARPS);
    return call->plan ? TP_OK : tp_failure();
}

static tp_status run(const tp_call *call) {
    const tp_array *rows = call->inputs + 1;
    tp_store_arguments arguments = {.position = (tp_long *)call->inputs->data,
                                    .flags = (tp_long *)tp_device_flags(call->device),
                                    .capacity = call->outputs->shape[2],
                                    .count = call->output_count,
                                    .batch = (int)rows->shape[0],
                                    .heads = (int)rows->shape[1],
                                    .length = (int)rows->shape[2]};
    for (int i = 0; i < call->output_count; i++) {
        arguments.caches[i].from = tp_rows_of(&rows[i]);
        arguments.caches[i].to = call->outputs[i].data;
        arguments.caches[i].bytes = (int)rows[i].shape[3] * tp_dtype_size(rows[i].dtype);
    }
    int64_t warps = rows->shape[0] * rows->shape[1] * rows->shape[2] * call->output_count;
    if (warps > INT32_MAX) return tp_fail(TP_INVALID, "store_rows: there are too many rows for one launch");
    return TP_DECODE_LAUNCH(call, call->plan, tp_ceil_div(warps, TP_SMALL_WARPS), arguments);
}

const tp_routine tp_cuda_store_rows = {"store_rows", prepare, .run = run};
