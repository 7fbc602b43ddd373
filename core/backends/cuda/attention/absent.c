/* Fused attention and convolutions in a build that had no cuDNN headers. */
#include "backends/cuda/attention/attention.h"
#include "backends/cuda/driver/toolkit.h"
#include "backends/cuda/libraries/convolution.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

static tp_status absent(void) {
    return tp_fail(TP_UNAVAILABLE, "cuda: this build has no cuDNN support, because cudnn_graph.h was not found. "
                                   "Install cuDNN 9 with its headers, and run make again");
}

/* NOLINTBEGIN(misc-unused-parameters, readability-non-const-parameter) */
tp_status tp_cudnn_version(int version[3]) { return absent(); }

tp_attention_plan *tp_attention_find_plan(tp_device device, const tp_attention_problem *problem,
                                          int64_t *workspace_bytes) {
    return absent(), NULL;
}

tp_status tp_attention_execute(const tp_attention_plan *plan, void *const data[TP_ATTENTION_ARRAYS], float scale,
                               char *workspace) {
    return absent();
}

tp_convolution_plan *tp_convolution_find_plan(tp_device device, const tp_convolution_settings *settings, int alignment,
                                              int64_t *workspace_bytes) {
    return absent(), NULL;
}

tp_status tp_convolution_execute(const tp_convolution_plan *plan, void *const parts[TP_CONVOLUTION_PARTS],
                                 void *workspace) {
    return absent();
}
/* NOLINTEND(misc-unused-parameters, readability-non-const-parameter) */
