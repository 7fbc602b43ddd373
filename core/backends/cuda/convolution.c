/* The convolution routines. */
#include "backends/cuda/libraries/convolution.h"
#include "backends/cuda/routines.h"

static bool runs(tp_device device) { return device != TP_CUDA_OFFLINE && device != TP_CPU; }

static tp_status prepare(tp_call *call) {
    if (!runs(call->device)) return TP_OK;
    int alignment = (int)tp_min(tp_min(call->inputs[0].alignment, call->inputs[1].alignment), call->outputs->alignment);
    call->plan = tp_convolution_find_plan(call->device, call->settings, alignment, &call->workspace_bytes);
    return call->plan ? TP_OK : tp_failure();
}

static tp_status run(const tp_call *call) {
    int part = ((const tp_convolution_settings *)call->settings)->part;
    void *parts[TP_CONVOLUTION_PARTS];
    parts[part] = call->outputs->data;
    for (int i = 0; i < 2; i++) parts[tp_convolution_input(part, i)] = call->inputs[i].data;
    return tp_convolution_execute(call->plan, parts, call->workspace);
}

const tp_routine tp_cuda_convolutions[] = TP_CONVOLUTION_ROUTINES(prepare, run);

tp_status tp_cuda_check_convolution(tp_device device, const tp_convolution_settings *settings) {
    return !runs(device) || tp_convolution_find_plan(device, settings, 16, &(int64_t){0}) ? TP_OK : tp_failure();
}
