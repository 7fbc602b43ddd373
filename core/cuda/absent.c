/* The CUDA backend of a build that had no toolkit headers. It can still compile for TP_CUDA_OFFLINE. */
#include "cuda/code.h"
#include "cuda/compiling.h"
#include "cuda/toolkit.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

static tp_status absent(void) {
    return tp_fail(TP_UNAVAILABLE, "cuda: this build has no CUDA support, because cuda.h or cublasLt.h was not found. "
                                   "Install the CUDA Toolkit 12 or 13, set CUDA_HOME, and run make again");
}

static int count(void) { return absent(), 0; }

const tp_backend tp_cuda_backend = {
    .type = "cuda",
    .count = count,
    TP_CUDA_COMPILING,
};

/* NOLINTBEGIN(misc-unused-parameters, readability-non-const-parameter) */
tp_status tp_cuda_ready(tp_device device) { return absent(); }
tp_status tp_cuda_describe(tp_device device, tp_cuda_properties *properties) { return absent(); }
tp_status tp_cuda_driver_version(int version[3]) { return absent(); }
tp_status tp_cuda_driver_symbol(const char *name, void *target) { return absent(); }
tp_status tp_cublas_version(int version[3]) { return absent(); }

tp_status tp_cuda_current_stream(tp_device device, void **stream) { return absent(); }
tp_status tp_cuda_stream_new(tp_device device, void **stream) { return absent(); }
tp_status tp_cuda_set_stream(tp_device device, void *stream) { return absent(); }
tp_status tp_cuda_stream_wait(tp_device device, void *waiter, void *stream) { return absent(); }
tp_status tp_cuda_stream_synchronize(tp_device device, void *stream) { return absent(); }

tp_cuda_event *tp_cuda_event_new(tp_device device) { return absent(), NULL; }
void tp_cuda_event_free(tp_cuda_event *event) {}
tp_status tp_cuda_event_record(tp_cuda_event *event) { return absent(); }
tp_status tp_cuda_event_query(tp_cuda_event *event, bool *reached) { return absent(); }
tp_status tp_cuda_event_synchronize(tp_cuda_event *event) { return absent(); }
tp_status tp_cuda_event_elapsed(tp_cuda_event *start, tp_cuda_event *end, double *milliseconds) { return absent(); }

tp_cuda_function *tp_cuda_load(tp_device device, const tp_cuda_code *code, int threads, int shared_bytes) {
    return absent(), NULL;
}
void tp_cuda_unload(tp_cuda_function *function) {}
tp_status tp_cuda_allow_shared(const tp_cuda_function *function, int shared_bytes) { return absent(); }
tp_status tp_cuda_launch(const tp_cuda_function *function, const tp_cuda_shape *shape, void **arguments) {
    return absent();
}

tp_status tp_cuda_product_prepare(tp_call *call, const tp_cuda_product *product) { return TP_OK; }
tp_status tp_cuda_product_run(const tp_call *call, const tp_cuda_product *product) { return absent(); }
/* NOLINTEND(misc-unused-parameters, readability-non-const-parameter) */
