/* Stands in for the driver in a build that had no toolkit headers. */
#include "backends/cuda/driver/code.h"
#include "backends/cuda/driver/hopper.h"
#include "backends/cuda/driver/toolkit.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

static tp_status absent(void) {
    return tp_fail(TP_UNAVAILABLE, "cuda: this build has no CUDA support, because cuda.h or cublasLt.h was not found. "
                                   "Install the CUDA Toolkit 12 or 13, set CUDA_HOME, and run make again");
}

/* NOLINTBEGIN(misc-unused-parameters, readability-non-const-parameter) */
tp_status tp_cuda_ready(tp_device device) { return absent(); }
tp_status tp_cuda_describe(tp_device device, tp_cuda_properties *properties) { return absent(); }
tp_status tp_cuda_driver_version(int version[3]) { return absent(); }
tp_status tp_cuda_driver_symbol(const char *name, void *target) { return absent(); }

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

tp_status tp_cuda_map_encode(tp_device device, const tp_cuda_boxes *boxes, void *map) { return absent(); }
tp_status tp_cuda_resident_clusters(const tp_module *module, int blocks, int *clusters) { return absent(); }
int tp_cuda_shared_limit(int arch) { return 0; }
/* NOLINTEND(misc-unused-parameters, readability-non-const-parameter) */
