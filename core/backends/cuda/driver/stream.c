/* Streams and events. */
#include "backends/cuda/driver/driver.h"
#include "compiler/plan.h"
#include "compiler/record.h"

enum { POOLED_STREAMS = 32 };

static struct {
    CUstream streams[POOLED_STREAMS];
    unsigned handed_out;
    CUevent handover;
} pools[TP_DEVICES_PER_TYPE];

/* Work that a fused region still holds comes first. */
static tp_status flush_region(const char *op, tp_device device) {
    if (tp_tracing()) return tp_fail(TP_INVALID, "cuda: %s cannot be part of a compiled function; do it outside", op);
    TP_TRY(tp_cuda_ready(device));
    return tp_record_flush();
}

tp_status tp_cuda_current_stream(tp_device device, void **stream) {
    TP_TRY(tp_cuda_ready(device));
    *stream = tp_gpu_of(device)->stream;
    return TP_OK;
}

tp_status tp_cuda_stream_new(tp_device device, void **stream) {
    TP_TRY(tp_cuda_ready(device));
    TP_ON_DEVICE(device);
    CUstream *pooled = &pools[device - TP_CUDA].streams[pools[device - TP_CUDA].handed_out++ % POOLED_STREAMS];
    if (!*pooled) TP_TRY(TP_DRIVER(cuStreamCreate, pooled, CU_STREAM_NON_BLOCKING));
    *stream = *pooled;
    return TP_OK;
}

tp_status tp_cuda_stream_wait(tp_device device, void *waiter, void *stream) {
    TP_TRY(flush_region("waiting for a stream", device));
    if (waiter == stream) return TP_OK;
    TP_ON_DEVICE(device);
    CUevent *handover = &pools[device - TP_CUDA].handover;
    if (!*handover) TP_TRY(TP_DRIVER(cuEventCreate, handover, CU_EVENT_DISABLE_TIMING));
    TP_TRY(TP_DRIVER(cuEventRecord, *handover, stream));
    return TP_DRIVER(cuStreamWaitEvent, waiter, *handover, 0);
}

tp_status tp_cuda_set_stream(tp_device device, void *stream) {
    TP_TRY(flush_region("changing the stream", device));
    if (!stream || stream == CU_STREAM_LEGACY)
        return tp_fail(TP_INVALID, "cuda: the legacy stream cannot be the current one, as graphs cannot capture it");
    TP_TRY(tp_cuda_stream_wait(device, stream, tp_gpu_of(device)->stream));
    tp_gpu_of(device)->stream = stream;
    return TP_OK;
}

tp_status tp_cuda_stream_synchronize(tp_device device, void *stream) {
    TP_TRY(flush_region("waiting for a stream", device));
    TP_ON_DEVICE(device);
    return tp_cuda_check(tp_driver.cuStreamSynchronize(stream), "waiting for a stream");
}

/* ---- Events ---- */

struct tp_cuda_event {
    tp_device device;
    CUevent handle;
    bool recorded;
};

tp_cuda_event *tp_cuda_event_new(tp_device device) {
    tp_cuda_event *event = tp_cuda_ready(device) ? NULL : tp_calloc(1, sizeof *event);
    if (!event) return NULL;
    TP_ON_DEVICE(device);
    event->device = device;
    if (!TP_DRIVER(cuEventCreate, &event->handle, CU_EVENT_DEFAULT)) return event;
    free(event);
    return NULL;
}

void tp_cuda_event_free(tp_cuda_event *event) {
    if (!event) return;
    TP_ON_DEVICE(event->device);
    tp_driver.cuEventDestroy(event->handle);
    free(event);
}

tp_status tp_cuda_event_record(tp_cuda_event *event) {
    /* A profiler records events between the launches of a region that is already being run. */
    if (!tp_observer) TP_TRY(flush_region("recording an event", event->device));
    TP_ON_DEVICE(event->device);
    TP_TRY(TP_DRIVER(cuEventRecord, event->handle, tp_gpu_of(event->device)->stream));
    event->recorded = true;
    return TP_OK;
}

tp_status tp_cuda_event_query(tp_cuda_event *event, bool *reached) {
    TP_ON_DEVICE(event->device);
    CUresult result = tp_driver.cuEventQuery(event->handle);
    *reached = result == CUDA_SUCCESS;
    return result == CUDA_ERROR_NOT_READY ? TP_OK : tp_cuda_check(result, "asking about an event");
}

tp_status tp_cuda_event_synchronize(tp_cuda_event *event) {
    TP_ON_DEVICE(event->device);
    return tp_cuda_check(tp_driver.cuEventSynchronize(event->handle), "waiting for an event");
}

tp_status tp_cuda_event_elapsed(tp_cuda_event *start, tp_cuda_event *end, double *milliseconds) {
    if (!start->recorded || !end->recorded) return tp_fail(TP_INVALID, "cuda: record both events before timing them");
    if (start->device != end->device)
        return tp_fail(TP_INVALID, "cuda: the events are on different devices, %s and %s",
                       tp_device_name(start->device), tp_device_name(end->device));
    TP_TRY(tp_cuda_event_synchronize(start));
    TP_TRY(tp_cuda_event_synchronize(end));
    TP_ON_DEVICE(start->device);
    float elapsed = 0;
    TP_TRY(TP_DRIVER(cuEventElapsedTime, &elapsed, start->handle, end->handle));
    *milliseconds = elapsed;
    return TP_OK;
}
