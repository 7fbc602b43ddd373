/* The interface of a backend: one table of functions, which it registers as the library loads. */
#ifndef TP_BACKEND_H
#define TP_BACKEND_H

#include "ir/graph.h"
#include "ir/routines.h"
#include "runtime/device.h"

/* ---- Routines: the ops that are not loops ---- */

typedef struct {
    char *data; /* the first element; NULL while preparing */
    tp_dtype dtype;
    int alignment; /* of `data` in every run, up to 16 bytes */
    int rank;
    int64_t shape[TP_MAX_RANK], strides[TP_MAX_RANK];
    bool constant; /* the run is captured into a graph that never writes it, so a kernel may read it early */
} tp_array;

/* Where entry `index` of the first dimension starts. */
static inline char *tp_array_at(const tp_array *x, int64_t index) {
    return x->data + index * x->strides[0] * tp_dtype_size(x->dtype);
}

typedef struct tp_kernel tp_kernel;
typedef struct tp_function tp_function;

/* A kernel that reads each element of a product once, and runs inside it. */
typedef struct {
    tp_kernel *kernel;
    int parts, accesses[2];   /* the kernel's loads of the result: all of it, or the two halves of its rows */
    int64_t swap;             /* if not 0, there is one part, and the second load is of its column ^ swap */
    bool divided;             /* the product is some columns of a wider one */
    bool keeps;               /* others read the product too, so it goes to the call's output as well */
    bool advances;            /* the kernel only takes totals, and runs where the product would */
    bool symmetric;           /* so is the product, and all that the kernel reads and writes */
    tp_function *function;    /* set by fuse_epilogue; permanent */
    int64_t blocks;           /* set by prepare: the grid */
    const int64_t *arguments; /* the kernel's, for this run */
} tp_epilogue;

static inline int tp_epilogue_loads(const tp_epilogue *epilogue) { return epilogue->parts + (epilogue->swap != 0); }

typedef struct {
    tp_device device;
    const tp_routine *routine;
    int input_count, output_count;
    tp_array *inputs, *outputs; /* never empty, and outputs never overlap inputs */
    const void *settings;
    void *plan;              /* set by prepare, for run */
    tp_function *function;   /* or this, if run launches a kernel from the kernel cache */
    int64_t workspace_bytes; /* set by prepare */
    char *workspace;         /* scratch for this run, aligned to 256 bytes */
    tp_epilogue *epilogue;   /* or NULL */
    bool specialize;         /* it will run many times, so a kernel is worth compiling for it */
    bool inexact, unfused;   /* the options of the program that it is part of */
    tp_function *to_load;    /* with `specialize`, prepare may set it; it is loaded, then prepare runs again */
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
    bool has_effects;  /* kept even if its outputs are unused, in order among its kind, and run as early as possible */
    bool communicates; /* it starts a collective */
    bool blocks;       /* it holds up the device until one is done, so in spite of its effects it does not run early */
    /* Optional. Takes the call's epilogue by scheduling its kernel and setting its function, or leaves it as it was. */
    tp_status (*fuse_epilogue)(tp_call *call);
    bool divisible;   /* some columns of b and of the bias give those of the result, and no other input has columns */
    bool sets_layout; /* what is computed from its output had better lie like it; see tp_graph_follow_layouts */
    double (*flops)(const tp_node *node); /* optional, for probes */
    /* Optional, for probes, and they need no prepare: the kernel that the call launches, with its grid, which is empty
     * if a library does the work; and why this routine serves. */
    tp_function *(*kernel)(const tp_call *call, int64_t *blocks);
    const char *(*why)(const tp_node *node);
    bool gathers_rows; /* it is a grouped_matmul that takes the setting `gathered` */
    bool shared;       /* equal calls in a graph are recorded once. It has one output, a whole vector */
    /* Optional, for settings that point at something counted. See tp_node_hold. */
    void (*hold)(const void *settings, int change);
};

/* What moves tensors between ranks. */
typedef struct {
    /* Joins the other ranks, the first time. All ranks call it together. */
    tp_status (*open)(tp_device device);
    /* Waits until every rank's host has come here, and fails on all unless they came for the same thing. `token` may be
     * NULL. It stays if all gave the same; else it becomes the least of theirs and 0. */
    tp_status (*meet)(const char *what, int64_t *token);
    /* `buffer` has one dimension. Both may be captured. A wait without a buffer is for all that have started. */
    tp_status (*start)(tp_device device, const tp_collective *request, const tp_array *buffer);
    tp_status (*wait)(tp_device device, const tp_array *buffer);
    /* Optional: hands the watchdog the collectives launched so far, under that name. In a capture it does nothing. */
    tp_status (*watch)(tp_device device, const char *what);
} tp_transport;

/* ---- Generated kernels ---- */

typedef struct tp_launch tp_launch;

/* Source on its way to a loaded function. */
typedef struct {
    char *source;
    char name[64];       /* of the entry point */
    bool exact;          /* no FMA contraction */
    bool overlaps;       /* it may start before the last launch ends, and itself waits for that */
    int threads;         /* a block's */
    int shared_bytes;    /* dynamic shared memory */
    void *function;      /* set by compile; the backend's own */
    int resident_blocks; /* set by compile: how many blocks the whole device runs at once */
} tp_module;

typedef struct {
    tp_device_api api;

    /* Optional: runs one loop node without compiling. data[i] is the start of operand i's storage. */
    void (*evaluate)(const tp_node *node, char *const *data, int64_t *flags);

    /* Picks a kernel's schedule; then writes its source, name, threads and shared_bytes. */
    void (*schedule)(tp_device device, tp_kernel *kernel);
    tp_status (*generate)(const tp_kernel *kernel, tp_module *module);
    /* Compiles in parallel, through the disk cache, and loads. On failure none stays loaded. */
    tp_status (*compile)(tp_device device, int count, tp_module *const *modules);
    void (*unload)(tp_device device, tp_module *module);
    /* The function gets the `count` arguments as one struct. May be captured. */
    tp_status (*launch)(tp_device device, const tp_module *module, int64_t blocks, const int64_t *arguments, int count);
    bool lists;       /* kernels of one signature are worth merging into one launch */
    bool specializes; /* a program's kernels are worth compiling for their sizes */

    /* Optional, as a pair. The first queues a copy of a generated module that will never run. The second empties the
     * queue, and fails if `compile` would have failed for any of them. */
    tp_status (*rehearse)(tp_device device, const tp_module *module);
    tp_status (*finish_rehearsal)(void);

    /* Optional, as a set: records what is launched in between as one graph. End always ends the capture; it is given
     * NULL to discard it, or a graph to update or replace. It gives TP_UNAVAILABLE if no graph can hold the work. */
    tp_status (*capture_begin)(tp_device device);
    tp_status (*capture_end)(tp_device device, void **graph);
    tp_status (*replay)(tp_device device, void *graph);
    void (*graph_free)(tp_device device, void *graph);

    /* Optional, as a pair, where the host cannot read the device's memory. Runs `work` if the call's first input, a
     * bool, is true; running it anyway is slower but not wrong. May be captured. */
    tp_status (*prepare_branch)(tp_device device);
    tp_status (*branch)(const tp_call *call, tp_status (*work)(const tp_call *call));

    const tp_transport *transport;

    /* The routines of routines.h. Every backend has these. */
    const tp_routine *matmul, *argsort, *cumsum;
    const tp_routine *convolutions; /* by tp_convolution_part */
    unsigned matmul_dtypes; /* a bit per operand dtype; the output has that dtype, or float32 for a narrower one */
    bool fuses_bias;
    /* The routine for a kind of factorisation or solve. NULL, with the reason, if the device has none that suits. */
    const tp_routine *(*linalg)(tp_linalg_kind kind);
    /* Optional: faster forms of what the ops otherwise compose. */
    const tp_routine *scaled_matmul, *fp8_matmul, *attention, *attention_gradient;
    const tp_routine *store_rows, *decode_attention; /* see decode.h */
    /* NULL if there is no kernel for `rows` rows and a stack of (groups, k, n). */
    const tp_routine *(*grouped_matmul)(tp_device device, tp_dtype dtype, int64_t rows, const int64_t stack[3]);
    bool (*has_fp8)(tp_device device, bool blocks);
    bool (*transposes_fp8)(tp_device device); /* see routines.h */
    /* TP_UNAVAILABLE, with the reason, if there is no kernel for the problem. */
    tp_status (*check_attention)(tp_device device, const tp_attention_problem *problem);
    tp_status (*check_convolution)(tp_device device, const tp_convolution_settings *settings); /* NULL: it has all */
    /* Optional: the routine for a pass of tiled attention. NULL, with the reason, if the device has none. */
    const tp_routine *(*tiled_attention)(tp_device device, int pass);
} tp_backend;

/* Makes `backend` serve the TP_DEVICES_PER_TYPE devices from `first` on. */
void tp_register_backend(tp_device first, const tp_backend *backend);
const tp_backend *tp_backend_of(tp_device device);
#endif
