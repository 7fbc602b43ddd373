/* Timing, profiling, explaining and raw kernels. */

/* A function that describes something gives JSON, which lasts until the next such call; NULL on failure. */

/* ---- Timing ---- */

/* Moments in a device's own order of work. */
typedef struct tp_timeline tp_timeline;

tp_timeline *tp_timeline_new(tp_device device);
void tp_timeline_free(tp_timeline *timeline);
/* The moment at which the work given so far will have finished. */
tp_status tp_timeline_mark(tp_timeline *timeline);
/* Waits, and gives the seconds from one mark to a later one. Marks count from 0. */
tp_status tp_timeline_between(tp_timeline *timeline, int first, int last, double *seconds);

/* Keeps a GPU busy, so that work given meanwhile then runs without waiting for the host. Does nothing on the CPU. */
tp_status tp_stall(tp_device device, double seconds);
/* The size of the device's last cache before memory. */
int64_t tp_last_cache_bytes(tp_device device);
/* The device's plain copy between two contiguous tensors of one size, as the ceiling for bandwidth. */
tp_status tp_plain_copy(tp_tensor *target, tp_tensor *source);

/* ---- Explaining and profiling ---- */

/* Describes the program's steps, with their code, and its memory plan. With `options`, it first plans the program anew
 * for TP_CUDA_OFFLINE. */
const char *tp_explain(const tp_program *program, const tp_compile_options *options);

/* While on, traces of CPU tensors shape their products for a GPU. Such a trace is good for tp_explain alone. */
void tp_imitate_gpu(bool on);
/* The device whose library calls a trace is shaped for. */
tp_device tp_imitated(tp_device device);

/* Times all work on all devices, launch by launch, until tp_watch_end. Programs run step by step meanwhile. With
 * `code`, the descriptions have the kernels' code too. */
tp_status tp_watch_begin(bool code);
/* Stops, waits, and describes the launches. */
const char *tp_watch_end(void);

/* ---- Kernels that users write in CUDA ---- */

/* Lasts as long as the process, since traces refer to it. Equal definitions give the same one. */
typedef struct tp_raw_kernel tp_raw_kernel;

typedef struct {
    unsigned grid[3], block[3], cluster[3]; /* all positive */
    int shared_bytes;
} tp_raw_shape;

/* Compiles the __global__ function `name` for the device, which may be TP_CUDA_OFFLINE. `options` for NVRTC end in
 * NULL. */
tp_raw_kernel *tp_raw_kernel_new(tp_device device, const char *name, const char *source, const char *const *options);
const char *tp_raw_kernel_describe(const tp_raw_kernel *kernel);
/* Runs or records a launch. An argument is a tp_scalar or tp_integer, or for a pointer a contiguous tensor. Tensors
 * behind pointers that are not const are written, with no gradient and whatever tp_when_begin says. */
tp_status tp_raw_kernel_launch(tp_raw_kernel *kernel, const tp_raw_shape *shape, int count,
                               tp_tensor *const *arguments);

/* ---- Diagnosis ---- */

/* Opens a shared library as the core would, and gives the file that it came from, until the next call. */
const char *tp_library_file(const char *name);
/* The threads that work on the CPU uses. */
int tp_thread_count(void);
/* Fails if the kernel cache must not be used, or cannot be written. */
tp_status tp_cache_check(void);

/* ---- Ctrl-C ---- */

/* Makes SIGINT call tp_interrupt. With `fatal`, a second one, or one that no op has met after a second, ends the
 * process. */
tp_status tp_catch_interrupts(bool fatal);
/* Whether an interrupt was waiting for the next op. It no longer is. */
bool tp_take_interrupt(void);
