/* Device memory, and copies to and from it. A device's streams run one after another (see tp_cuda_set_stream), so an
 * event on the current one covers all earlier work. */
#include "backends/cuda/driver/driver.h"

static CUdeviceptr address(const void *data) { return (CUdeviceptr)(uintptr_t)data; }

tp_status tp_cuda_allocate(tp_device device, int64_t bytes, void **data) {
    TP_ON_DEVICE(device);
    CUdeviceptr memory = 0;
    TP_TRY(TP_DRIVER(cuMemAlloc, &memory, (size_t)bytes));
    *data = (void *)(uintptr_t)memory;
    return TP_OK;
}

void tp_cuda_free(tp_device device, void *data) {
    TP_ON_DEVICE(device);
    tp_driver.cuStreamSynchronize(tp_gpu_of(device)->stream);
    tp_driver.cuMemFree(address(data));
}

tp_status tp_cuda_synchronize(tp_device device) {
    TP_ON_DEVICE(device);
    return tp_cuda_check(tp_driver.cuStreamSynchronize(tp_gpu_of(device)->stream), "waiting for the device");
}

tp_status tp_cuda_copy(tp_device device, void *target, const void *source, int64_t bytes) {
    TP_ON_DEVICE(device);
    return TP_DRIVER(cuMemcpyDtoDAsync, address(target), address(source), (size_t)bytes, tp_gpu_of(device)->stream);
}

static tp_status start_download(tp_device device, void *host, const void *data, int64_t bytes) {
    return tp_cuda_check(tp_driver.cuMemcpyDtoHAsync(host, address(data), (size_t)bytes, tp_gpu_of(device)->stream),
                         "reading from the device");
}

tp_status tp_cuda_download(tp_device device, void *host, const void *data, int64_t bytes) {
    TP_ON_DEVICE(device);
    TP_TRY(start_download(device, host, data, bytes));
    return tp_cuda_synchronize(device);
}

/* ---- Uploads. They fill a ring of pinned pages, and wait only when the device is a whole ring behind. ---- */

enum { PAGES = 8, PAGE_BYTES = 2 << 20, UPLOAD_ALIGNMENT = 256 };

typedef struct {
    struct {
        void *memory;
        CUevent drained;
    } pages[PAGES];
    int current;
    int64_t used;
} Ring;

static Ring rings[TP_DEVICES_PER_TYPE];

/* Leaves the current page with room. */
static tp_status make_room(Ring *ring, CUstream stream) {
    if (ring->used >= PAGE_BYTES) {
        int next = (ring->current + 1) % PAGES;
        TP_TRY(TP_DRIVER(cuEventRecord, ring->pages[ring->current].drained, stream));
        if (ring->pages[next].drained) TP_TRY(TP_DRIVER(cuEventSynchronize, ring->pages[next].drained));
        ring->current = next;
        ring->used = 0;
    }
    if (!ring->pages[ring->current].drained)
        TP_TRY(TP_DRIVER(cuEventCreate, &ring->pages[ring->current].drained, CU_EVENT_DISABLE_TIMING));
    if (ring->pages[ring->current].memory) return TP_OK;
    return TP_DRIVER(cuMemAllocHost, &ring->pages[ring->current].memory, PAGE_BYTES);
}

tp_status tp_cuda_upload(tp_device device, void *data, const void *host, int64_t bytes) {
    TP_ON_DEVICE(device);
    Ring *ring = &rings[device - TP_CUDA];
    CUstream stream = tp_gpu_of(device)->stream;
    for (int64_t done = 0; done < bytes;) {
        TP_TRY(make_room(ring, stream));
        int64_t piece = tp_min(bytes - done, PAGE_BYTES - ring->used);
        char *staged = (char *)ring->pages[ring->current].memory + ring->used;
        memcpy(staged, (const char *)host + done, (size_t)piece);
        TP_TRY(TP_DRIVER(cuMemcpyHtoDAsync, address(data) + (CUdeviceptr)done, staged, (size_t)piece, stream));
        ring->used += tp_round_up(piece, UPLOAD_ALIGNMENT);
        done += piece;
    }
    return TP_OK;
}

/* ---- Reads that do not wait. A ticket is pinned memory, and is never freed: it goes back on the device's list. ----
 */

typedef struct Ticket {
    char bytes[64];
    CUevent arrived;
    struct Ticket *next;
} Ticket;

enum { TICKETS_AT_ONCE = 256 };

static Ticket *free_tickets[TP_DEVICES_PER_TYPE];

static void give_back(tp_device device, Ticket *ticket) {
    ticket->next = free_tickets[device - TP_CUDA];
    free_tickets[device - TP_CUDA] = ticket;
}

tp_status tp_cuda_fetch_begin(tp_device device, const void *data, int bytes, void **ticket) {
    TP_ON_DEVICE(device);
    if (!free_tickets[device - TP_CUDA]) {
        void *more = NULL;
        TP_TRY(TP_DRIVER(cuMemAllocHost, &more, TICKETS_AT_ONCE * sizeof(Ticket)));
        memset(more, 0, TICKETS_AT_ONCE * sizeof(Ticket));
        for (int i = 0; i < TICKETS_AT_ONCE; i++) give_back(device, (Ticket *)more + i);
    }
    Ticket *spare = free_tickets[device - TP_CUDA];
    if (!spare->arrived) TP_TRY(TP_DRIVER(cuEventCreate, &spare->arrived, CU_EVENT_DISABLE_TIMING));
    TP_TRY(start_download(device, spare->bytes, data, bytes));
    TP_TRY(TP_DRIVER(cuEventRecord, spare->arrived, tp_gpu_of(device)->stream));
    free_tickets[device - TP_CUDA] = spare->next;
    *ticket = spare;
    return TP_OK;
}

/* A fault counts as ready, so that tp_cuda_fetch_end gets to report it. */
bool tp_cuda_fetch_ready(tp_device device, void *ticket) {
    TP_ON_DEVICE(device);
    return tp_driver.cuEventQuery(((Ticket *)ticket)->arrived) != CUDA_ERROR_NOT_READY;
}

tp_status tp_cuda_fetch_end(tp_device device, void *ticket, void *host, int bytes) {
    give_back(device, ticket);
    if (!host) return TP_OK;
    TP_ON_DEVICE(device);
    TP_TRY(tp_cuda_check(tp_driver.cuEventSynchronize(((Ticket *)ticket)->arrived), "reading from the device"));
    memcpy(host, ((Ticket *)ticket)->bytes, (size_t)bytes);
    return TP_OK;
}
