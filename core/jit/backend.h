/* What a type of device provides. Every function takes the device, works on its current stream, and leaves the
 * caller's current device as it was. */
#ifndef TP_BACKEND_H
#define TP_BACKEND_H

#include "jit/graph.h"

/* ---- Routines: the ops that are not loops ---- */

typedef struct {
    char *data; /* the first element; NULL while preparing */
    tp_dtype dtype;
    int alignment; /* of `data` in every run, up to 16 bytes */
    int rank;
    int64_t shape[TP_MAX_RANK], strides[TP_MAX_RANK];
} tp_array;

typedef struct tp_kernel tp_kernel;
typedef struct tp_function tp_function;

/* A kernel that reads a product element for element, and runs inside it. */
typedef struct {
    tp_kernel *kernel;
    int access;            /* the kernel's, to the product */
    bool keeps;            /* others read the product too, so it goes to the call's output as well */
    tp_function *function; /* set by take; uncounted, since it lasts as long as the process */
    int64_t blocks;        /* set by prepare: the grid */
    const int64_t *words;  /* the kernel's, for this run */
} tp_epilogue;

typedef struct {
    tp_device device;
    int input_count, output_count;
    tp_array *inputs, *outputs; /* never empty, and outputs never overlap inputs */
    const void *settings;
    void *plan;              /* set by prepare, for run */
    int64_t workspace_bytes; /* set by prepare */
    char *workspace;         /* scratch for this run, aligned to 256 bytes */
    tp_epilogue *epilogue;   /* or NULL */
    bool lasting;            /* it will run many times, so a kernel is worth compiling for it */
    tp_function *awaited; /* a lasting call's prepare may set it: that is loaded with the rest, then prepare repeats */
} tp_call;

struct tp_routine {
    const char *name;
    /* Optional. Chooses, compiles and allocates what `run` needs. Eager code calls it before every run, so it caches.
     */
    tp_status (*prepare)(tp_call *call);
    /* May be captured into a graph: no allocation, wait or read-back. */
    tp_status (*run)(const tp_call *call);
    /* Optional. Undoes prepare. */
    void (*finish)(tp_call *call);
    bool urgent; /* kept even if its outputs are unused, in order among its kind, and run as early as possible */
    /* Optional. Takes the call's epilogue by scheduling its kernel and setting its function, or leaves it as it was. */
    tp_status (*take)(tp_call *call);
};

/* matmul. Inputs: a (batch, m, k), b (batch, k, n), and with `fuses_bias` perhaps a bias (n) of the output's dtype.
 * Output: (batch, m, n), row-major. Each input matrix has one stride of 1 and another that spans it. */
typedef struct {
    bool tf32;
} tp_matmul_settings;

/* argsort. Input: (rows, cols), contiguous, of dtype int32, int64, float32 or float64. Output: the same shape, int64.
 */
typedef struct {
    bool descending;
} tp_argsort_settings;

/* cumsum. Input and output: (outer, length, inner), contiguous, of one of those four dtypes; sums run along length. */

/* ---- Generated kernels ---- */

typedef struct tp_launch tp_launch;

/* Source on its way to a loaded function. */
typedef struct {
    char *source;
    char name[64];       /* of the entry point */
    bool exact;          /* no FMA contraction */
    int threads;         /* a block's */
    int shared_bytes;    /* dynamic shared memory */
    void *function;      /* set by compile; the backend's own */
    int resident_blocks; /* set by compile: how many blocks the whole device runs at once */
} tp_module;

typedef struct {
    const char *type; /* "cpu" */
    /* 0 with the error set if there is none. */
    int (*count)(void);
    tp_status (*open)(tp_device device);

    tp_status (*allocate)(tp_device device, int64_t bytes, void **data);
    void (*free)(tp_device device, void *data);
    /* Returns once `host` may be reused, without waiting for the device. */
    tp_status (*upload)(tp_device device, void *data, const void *host, int64_t bytes);
    /* Waits. */
    tp_status (*download)(tp_device device, void *host, const void *data, int64_t bytes);
    /* Within the device. May be captured. */
    tp_status (*copy)(tp_device device, void *target, const void *source, int64_t bytes);
    tp_status (*synchronize)(tp_device device);

    /* Optional, as a set: a download of at most 64 bytes that does not wait. `host` may be NULL to give it up. */
    tp_status (*fetch_begin)(tp_device device, const void *data, int bytes, void **ticket);
    bool (*fetch_ready)(tp_device device, void *ticket);
    tp_status (*fetch_end)(tp_device device, void *ticket, void *host, int bytes);

    /* Optional: runs one loop node without compiling. data[i] is the start of operand i's storage. */
    void (*evaluate)(const tp_node *node, char *const *data, int64_t *flags);

    /* Picks a kernel's schedule; then writes its source, name, threads and shared_bytes. */
    void (*schedule)(tp_device device, tp_kernel *kernel);
    tp_status (*generate)(const tp_kernel *kernel, tp_module *module);
    /* Compiles in parallel, through the disk cache, and loads. On failure none stays loaded. */
    tp_status (*compile)(tp_device device, int count, tp_module *const *modules);
    void (*unload)(tp_device device, tp_module *module);
    /* `words` is the function's one argument: a struct of `count` 64-bit words. May be captured. */
    tp_status (*launch)(tp_device device, const tp_module *module, int64_t blocks, const int64_t *words, int count);
    bool lists;       /* kernels of one form are worth merging into one launch */
    bool specializes; /* a program's kernels are worth compiling for their sizes */

    /* Optional, as a set: records what is launched in between as one graph. End always ends the capture; it is given
     * NULL to discard it, or a graph to update or replace. */
    tp_status (*capture_begin)(tp_device device);
    tp_status (*capture_end)(tp_device device, void **graph);
    tp_status (*replay)(tp_device device, void *graph);
    void (*graph_free)(tp_device device, void *graph);

    const tp_routine *matmul, *argsort, *cumsum;
    unsigned matmul_dtypes; /* a bit per operand dtype; the output has that dtype, or float32 for a narrower one */
    bool fuses_bias;
} tp_backend;

extern const tp_backend tp_cpu_backend, tp_cuda_backend;

const tp_backend *tp_backend_of(tp_device device);
/* Checks the device and opens it if need be. */
tp_status tp_device_ready(tp_device device);
/* The address of an open device's flags: TP_FLAG_WORDS int64 words, laid out in kernels/scalar.h. */
int64_t *tp_device_flags(tp_device device);
/* The storage of an open device's random stream. */
tp_storage *tp_device_stream(tp_device device);
/* Waits, then reports and lowers the bad-index flag. */
tp_status tp_device_check(tp_device device);

#endif
