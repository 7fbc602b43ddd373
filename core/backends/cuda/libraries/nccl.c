/* NCCL's collectives, on a stream of their own that forks from the current one and joins it again, in a capture too.
 * The few declarations of its stable interface are here, so that a build needs no nccl.h. */
#include "backends/cuda/libraries/nccl.h"
#include "backends/cuda/driver/driver.h"
#include "base/library.h"
#include "base/watchdog.h"

#include <stdio.h>

typedef struct {
    char bytes[128];
} UniqueId;

enum { NCCL_UINT8 = 1, NCCL_INT32 = 2, NCCL_INT64 = 4, NCCL_FLOAT32 = 7, NCCL_FLOAT64 = 8, NCCL_BFLOAT16 = 9 };
enum { NCCL_SUM = 0, NCCL_MAX = 2, NCCL_MIN = 3 };
enum { NCCL_IN_PROGRESS = 7, KEPT_NAMES = 256, KEPT_ENDS = 64 };

/* The last but two argument is the reducer, or the root of a broadcast. */
typedef int Collective(const void *source, void *target, size_t count, int type, int how, void *ranks, CUstream stream);

static struct {
    const char *(*GetErrorString)(int result);
    const char *(*GetLastError)(void *ranks);
    int (*GetUniqueId)(UniqueId *id);
    int (*CommInitRank)(void **ranks, int size, UniqueId id, int rank);
    int (*CommGetAsyncError)(void *ranks, int *result);
    int (*CommAbort)(void *ranks);
    int (*Reduce)(const void *source, void *target, size_t count, int type, int how, int root, void *ranks,
                  CUstream stream);
    Collective *AllReduce, *ReduceScatter, *Broadcast;
    int (*AllGather)(const void *source, void *target, size_t count, int type, void *ranks, CUstream stream);

    void *ranks; /* the communicator; NULL until all else is set */
    tp_device device;
    CUstream stream;
    CUevent event;

    /* The ends of the latest collectives, by number, so that a wait for one is not held up by those after it. */
    uint32_t started;
    struct {
        const void *buffer;
        CUevent event;
    } ends[KEPT_ENDS];

    /* For the watchdog: work is numbered as it is launched, and the device writes each number once that is done. */
    _Atomic uint32_t launched;
    volatile uint32_t *finished; /* in pinned memory */
    char names[KEPT_NAMES][120]; /* of the latest, by number */
} nccl;

static tp_status load(void) {
    static const char *const NAMES[] = {"libnccl.so.2", NULL};
    void *library = tp_library_open(NAMES, "collectives on GPUs need NCCL 2.13 or later: install libnccl2, or put "
                                           "libnccl.so.2 on LD_LIBRARY_PATH");
    if (!library) return tp_failure();
#define LOAD(name) TP_TRY(tp_library_symbol(library, "nccl" #name, (void *)&nccl.name))
    LOAD(GetErrorString);
    LOAD(GetLastError);
    LOAD(GetUniqueId);
    LOAD(CommInitRank);
    LOAD(CommGetAsyncError);
    LOAD(CommAbort);
    LOAD(Reduce);
    LOAD(AllReduce);
    LOAD(ReduceScatter);
    LOAD(Broadcast);
    LOAD(AllGather);
#undef LOAD
    return TP_OK;
}

static tp_status check(int result) {
    return result ? tp_fail(TP_FAILED, "NCCL: %s. %s", nccl.GetErrorString(result), nccl.GetLastError(NULL)) : TP_OK;
}

/* ---- On the watchdog's thread ---- */

static uint32_t oldest(const char **what) {
    uint32_t finished = *nccl.finished, pending = nccl.launched - finished;
    *what = pending < KEPT_NAMES ? nccl.names[(finished + 1) % KEPT_NAMES] : "a collective";
    return pending ? finished + 1 : 0;
}

static const char *fault(void) {
    int state = 0, result = nccl.CommGetAsyncError(nccl.ranks, &state);
    return check(result ? result : state == NCCL_IN_PROGRESS ? 0 : state) ? tp_last_error() : NULL;
}

static void abort_ranks(void) { nccl.CommAbort(nccl.ranks); }

/* ---- Starting ---- */

static const char START[] = "the start of NCCL";

static tp_status meet(const char *what, int64_t *token) { return tp_backend_of(TP_CPU)->transport->meet(what, token); }

static tp_status share_id(UniqueId *id) {
    if (tp_dist_rank() == 0) TP_TRY(check(nccl.GetUniqueId(id)));
    tp_array bytes = {id->bytes, TP_UINT8, .rank = 1, .shape = {sizeof id->bytes}};
    return tp_backend_of(TP_CPU)->transport->start(TP_CPU, &(tp_collective){TP_BROADCAST, 0}, &bytes);
}

static tp_status open_nccl(tp_device device) {
    if (nccl.ranks && device != nccl.device)
        return tp_fail(TP_INVALID, "a rank has one GPU: its collectives run on %s, not %s", tp_device_name(nccl.device),
                       tp_device_name(device));
    if (nccl.ranks) return TP_OK;
    TP_TRY(load());
    TP_ON_DEVICE(device);
    /* With a higher priority, its few blocks need not queue behind the many of backward's kernels. */
    __typeof__(cuStreamCreateWithPriority) *create = NULL;
    TP_TRY(tp_cuda_driver_symbol("cuStreamCreateWithPriority", (void *)&create));
    if (!nccl.stream) TP_TRY(tp_cuda_check(create(&nccl.stream, CU_STREAM_NON_BLOCKING, -1), "making a stream"));
    if (!nccl.event) TP_TRY(TP_DRIVER(cuEventCreate, &nccl.event, CU_EVENT_DISABLE_TIMING));
    for (int i = 0; i < KEPT_ENDS; i++)
        if (!nccl.ends[i].event) TP_TRY(TP_DRIVER(cuEventCreate, &nccl.ends[i].event, CU_EVENT_DISABLE_TIMING));
    if (!nccl.finished) TP_TRY(TP_DRIVER(cuMemAllocHost, (void **)&nccl.finished, sizeof *nccl.finished));
    *nccl.finished = 0;
    nccl.device = device;

    TP_TRY(tp_backend_of(TP_CPU)->transport->open(TP_CPU));
    TP_TRY(meet(START, NULL));
    UniqueId id = {0};
    tp_watchdog_await(START, -1);
    tp_status status = share_id(&id);
    if (!status) status = check(nccl.CommInitRank(&nccl.ranks, tp_dist_size(), id, tp_dist_rank()));
    tp_watchdog_rest();
    static const tp_watched_device WATCHED = {oldest, fault, abort_ranks};
    if (!status) tp_watchdog_add(&WATCHED);
    return status;
}

/* ---- Collectives ---- */

static tp_status follow(CUstream follower, CUstream leader) {
    TP_TRY(TP_DRIVER(cuEventRecord, nccl.event, leader));
    return TP_DRIVER(cuStreamWaitEvent, follower, nccl.event, 0);
}

static tp_status launch(const tp_collective *request, const tp_array *buffer) {
    static const int TYPES[] = {[TP_BFLOAT16] = NCCL_BFLOAT16,
                                [TP_INT32] = NCCL_INT32,
                                [TP_INT64] = NCCL_INT64,
                                [TP_FLOAT32] = NCCL_FLOAT32,
                                [TP_FLOAT64] = NCCL_FLOAT64};
    static const int OPS[] = {[TP_SUM] = NCCL_SUM, [TP_MAX] = NCCL_MAX, [TP_MIN] = NCCL_MIN};
    size_t count = (size_t)buffer->shape[0], bytes = count * (size_t)tp_dtype_size(buffer->dtype);
    size_t size = (size_t)tp_dist_size();
    char *all = buffer->data, *own = all + bytes / size * (size_t)tp_dist_rank();
    if (request->collective == TP_BROADCAST)
        return check(nccl.Broadcast(all, all, bytes, NCCL_UINT8, request->argument, nccl.ranks, nccl.stream));
    if (request->collective == TP_ALL_GATHER)
        return check(nccl.AllGather(own, all, bytes / size, NCCL_UINT8, nccl.ranks, nccl.stream));
    int type = TYPES[buffer->dtype], op = OPS[tp_collective_reducer(request)];
    if (request->collective == TP_SUM_TO_RANK)
        return check(nccl.Reduce(all, all, count, type, op, request->argument, nccl.ranks, nccl.stream));
    if (request->collective == TP_ALL_REDUCE)
        return check(nccl.AllReduce(all, all, count, type, op, nccl.ranks, nccl.stream));
    return check(nccl.ReduceScatter(all, own, count / size, type, op, nccl.ranks, nccl.stream));
}

static tp_status start(tp_device device, const tp_collective *request, const tp_array *buffer) {
    TP_ON_DEVICE(device);
    TP_TRY(follow(nccl.stream, tp_gpu_of(device)->stream));
    TP_TRY(launch(request, buffer));
    uint32_t slot = ++nccl.started % KEPT_ENDS;
    nccl.ends[slot].buffer = buffer->data;
    return TP_DRIVER(cuEventRecord, nccl.ends[slot].event, nccl.stream);
}

static tp_status join(tp_device device, const tp_array *buffer) {
    TP_ON_DEVICE(device);
    for (uint32_t age = 0; buffer && age < KEPT_ENDS; age++) {
        uint32_t slot = (nccl.started - age) % KEPT_ENDS;
        if (nccl.ends[slot].buffer == buffer->data)
            return TP_DRIVER(cuStreamWaitEvent, tp_gpu_of(device)->stream, nccl.ends[slot].event, 0);
    }
    return follow(tp_gpu_of(device)->stream, nccl.stream);
}

static tp_status watch(tp_device device, const char *what) {
    TP_ON_DEVICE(device);
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    TP_TRY(TP_DRIVER(cuStreamIsCapturing, tp_gpu_of(device)->stream, &capture));
    if (capture != CU_STREAM_CAPTURE_STATUS_NONE) return TP_OK;
    TP_TRY(follow(nccl.stream, tp_gpu_of(device)->stream));
    snprintf(nccl.names[(nccl.launched + 1) % KEPT_NAMES], sizeof *nccl.names, "%s", what);
    return TP_DRIVER(cuMemsetD32Async, (CUdeviceptr)(uintptr_t)nccl.finished, ++nccl.launched, 1, nccl.stream);
}

const tp_transport tp_nccl_transport = {open_nccl, meet, start, join, watch};
