/* CUDA devices, streams and events; NVTX; the compilers behind both backends. */

typedef struct {
    char name[256];
    int arch; /* the compute capability: 90 for 9.0 */
    int sm_count, threads_per_sm, registers_per_sm;
    int shared_per_block, shared_per_sm, l2_bytes; /* per block: the most that a kernel can ask for */
    int clock_khz, memory_clock_khz, memory_bus_bits;
    int64_t total_bytes, free_bytes;
} tp_cuda_properties;

tp_status tp_cuda_describe(tp_device device, tp_cuda_properties *properties);

/* Opens "driver", "nvrtc", "cublaslt" or "cudnn", and gives its version as major, minor and patch. If it is missing,
 * the error says how to get it. */
tp_status tp_cuda_version(const char *library, int version[3]);

/* Launches a kernel that does nothing, `count` times: the least that an op can cost. */
tp_status tp_cuda_launch_empty(tp_device device, int64_t count);

/* While tuning is on, a product of new sizes times the library's candidates, and the winner is kept in the disk cache.
 * It starts on if TAPER_TUNE is 1. */
bool tp_cuda_tuning(void);
void tp_cuda_set_tuning(bool on);

/* ---- Streams. A stream is a CUstream. Ours last as long as the process, and one from outside must too. ---- */

tp_status tp_cuda_current_stream(tp_device device, void **stream);
/* One of 32 that the device hands out in turn. */
tp_status tp_cuda_stream_new(tp_device device, void **stream);
/* Later work goes to `stream`, and starts after the work given so far: freed memory is reused in that one order. */
tp_status tp_cuda_set_stream(tp_device device, void *stream);
/* Makes `waiter` wait for the work that `stream` has now. Either may be the legacy stream. */
tp_status tp_cuda_stream_wait(tp_device device, void *waiter, void *stream);
tp_status tp_cuda_stream_synchronize(tp_device device, void *stream);

/* ---- Events ---- */

typedef struct tp_cuda_event tp_cuda_event;

tp_cuda_event *tp_cuda_event_new(tp_device device);
void tp_cuda_event_free(tp_cuda_event *event);
/* On the device's current stream. */
tp_status tp_cuda_event_record(tp_cuda_event *event);
tp_status tp_cuda_event_query(tp_cuda_event *event, bool *reached);
tp_status tp_cuda_event_synchronize(tp_cuda_event *event);
/* Waits for both. */
tp_status tp_cuda_event_elapsed(tp_cuda_event *start, tp_cuda_event *end, double *milliseconds);

/* ---- NVTX ranges, which cost next to nothing unless a profiler listens ---- */

void tp_range_push(const char *name);
void tp_range_pop(void);
void tp_range_mark(const char *name);

/* ---- Compiling ---- */

/* Where compiled kernels and plans are kept: TAPER_CACHE_DIR, or else "taper" in the user's cache folder. */
const char *tp_cache_folder(void);

/* A device that cannot hold or run anything, and only compiles: for the compute capability last set, 90 at first. */
enum { TP_CUDA_OFFLINE = TP_CUDA + TP_DEVICES_PER_TYPE - 1 };
tp_status tp_cuda_set_offline_target(int arch);
/* What NVRTC compiles to for a compute capability, such as "sm_90", or "compute_121" for a GPU newer than itself. The
 * text lasts until the next call. */
const char *tp_cuda_target_name(int arch);
