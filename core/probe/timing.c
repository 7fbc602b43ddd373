/* What tp.bench measures with: timelines, a stall, and a plain copy for the memory's bandwidth. A timeline's marks are
 * events on a GPU, and the host's clock on the CPU, whose work is done when a call returns. */
#include "backends/cuda/driver/code.h"
#include "compiler/record.h"
#include "ops/ops.h"

#include <unistd.h>

typedef struct {
    tp_cuda_event *event;
    double clock;
} Mark;

struct tp_timeline {
    tp_device device;
    TP_ARRAY(Mark) marks;
};

tp_timeline *tp_timeline_new(tp_device device) {
    tp_timeline *timeline = tp_device_ready(device) ? NULL : tp_calloc(1, sizeof *timeline);
    if (timeline) timeline->device = device;
    return timeline;
}

void tp_timeline_free(tp_timeline *timeline) {
    if (!timeline) return;
    for (int i = 0; i < timeline->marks.count; i++)
        if (timeline->marks.at[i].event) tp_cuda_event_free(timeline->marks.at[i].event);
    free(timeline->marks.at);
    free(timeline);
}

tp_status tp_timeline_mark(tp_timeline *timeline) {
    if (!TP_PUSH(timeline->marks, (Mark){NULL, tp_clock()})) return tp_failure();
    if (timeline->device == TP_CPU) return TP_OK;
    tp_cuda_event *event = tp_cuda_event_new(timeline->device);
    if (!event) return timeline->marks.count--, tp_failure();
    timeline->marks.at[timeline->marks.count - 1].event = event;
    return tp_cuda_event_record(event);
}

tp_status tp_timeline_between(tp_timeline *timeline, int first, int last, double *seconds) {
    if (first < 0 || last < first || last >= timeline->marks.count)
        return tp_fail(TP_INVALID, "a timeline with %d marks has none from %d to %d", timeline->marks.count, first,
                       last);
    const Mark *start = &timeline->marks.at[first], *end = &timeline->marks.at[last];
    double milliseconds = 1e3 * (end->clock - start->clock);
    if (start->event) TP_TRY(tp_cuda_event_elapsed(start->event, end->event, &milliseconds));
    *seconds = 1e-3 * milliseconds;
    return TP_OK;
}

tp_status tp_stall(tp_device device, double seconds) {
    if (device == TP_CPU) return TP_OK;
    TP_TRY(tp_device_ready(device));
    const tp_module *module = tp_cuda_builtin(device, tp_embedded("probe/stall.cu"), "tp_stall", 1);
    int64_t cycles = (int64_t)(2e9 * seconds); /* about the fastest clock there is; a slower one waits longer */
    return module ? tp_cuda_launch_module(device, module, 1, &cycles, 1) : tp_failure();
}

int64_t tp_last_cache_bytes(tp_device device) {
    enum { IF_UNKNOWN = 64 << 20 };
    tp_cuda_properties gpu;
    if (device != TP_CPU) return tp_cuda_describe(device, &gpu) ? IF_UNKNOWN : gpu.l2_bytes;
    int64_t bytes = tp_max(sysconf(_SC_LEVEL2_CACHE_SIZE), sysconf(_SC_LEVEL3_CACHE_SIZE));
    return bytes > 0 ? bytes : IF_UNKNOWN;
}

typedef struct {
    char *target;
    const char *source;
    int64_t bytes, piece;
} Copy;

static void copy_piece(const void *context, int64_t index) {
    const Copy *copy = context;
    int64_t at = index * copy->piece;
    memcpy(copy->target + at, copy->source + at, (size_t)tp_min(copy->piece, copy->bytes - at));
}

static int64_t bytes_of(const tp_tensor *x) { return tp_numel(x) * tp_dtype_size(x->layout.stored); }

tp_status tp_plain_copy(tp_tensor *target, tp_tensor *source) {
    TP_TRY(tp_materialize("copy", target));
    TP_TRY(tp_materialize("copy", source));
    if (!tp_same_device("copy", target, source)) return tp_failure();
    int64_t bytes = bytes_of(target);
    if (!bytes || bytes != bytes_of(source) || !tp_is_contiguous(target) || !tp_is_contiguous(source) ||
        target->storage == source->storage)
        return tp_fail(TP_INVALID, "copy: expected two separate contiguous tensors of one size");
    target->storage->writes++;
    tp_device device = target->layout.device;
    if (device != TP_CPU) return tp_device_api_of(device)->copy(device, tp_address(target), tp_address(source), bytes);
    Copy copy = {tp_address(target), tp_address(source), bytes, tp_ceil_div(bytes, tp_thread_count())};
    tp_parallel(tp_ceil_div(bytes, copy.piece), copy_piece, &copy);
    return TP_OK;
}
