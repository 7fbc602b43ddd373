/* The routines attention and attention_gradient. */
#include "backends/cuda/attention/attention.h"

static tp_status prepare(tp_call *call) {
    if (call->device == TP_CUDA_OFFLINE || call->device == TP_CPU) return TP_OK;
    for (int i = 0; i < call->input_count; i++)
        if (call->inputs[i].alignment < 16)
            return tp_fail(TP_INVALID, "attention: an operand does not start at a multiple of 16 bytes; pass a clone");
    tp_extent extents[TP_QKV];
    for (int i = 0; i < TP_QKV; i++) extents[i] = tp_extent_of(call->inputs[i].shape, call->inputs[i].strides);
    tp_attention_problem problem = tp_attention_problem_of(call->settings, call->inputs->dtype, extents);
    call->plan = tp_attention_find_plan(call->device, &problem, &call->workspace_bytes);
    return call->plan ? TP_OK : tp_failure();
}

static tp_status run(const tp_call *call) {
    const tp_attention_settings *settings = call->settings;
    void *data[TP_ATTENTION_ARRAYS] = {0};
    for (int i = 0; i < call->input_count; i++) data[i] = call->inputs[i].data;
    for (int i = 0; i < call->output_count; i++) data[call->input_count + i] = call->outputs[i].data;
    for (int i = 0; settings->packed && i < TP_QKV; i++)
        data[TP_D_Q + i] = call->outputs->data + settings->offsets[i] * tp_dtype_size(call->outputs->dtype);
    return tp_attention_execute(call->plan, data, (float)settings->scale, call->workspace);
}

static const char *why(const tp_node *node) {
    (void)node;
    return "plain and causal attention go to cuDNN";
}

const tp_routine tp_cuda_attention = {"attention", prepare, .run = run, .flops = tp_attention_flops, .why = why};
const tp_routine tp_cuda_attention_gradient = {"attention_gradient", prepare, .run = run, .flops = tp_attention_flops};

tp_status tp_cuda_check_attention(tp_device device, const tp_attention_problem *problem) {
    int64_t workspace_bytes = 0;
    return device == TP_CUDA_OFFLINE || tp_attention_find_plan(device, problem, &workspace_bytes) ? TP_OK
                                                                                                  : tp_failure();
}
