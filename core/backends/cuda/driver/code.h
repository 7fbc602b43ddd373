/* driver/ wraps the CUDA driver and NVRTC: devices, memory, streams, compiling and launching. It uses nothing else of
 * this backend.
 *
 * This header takes CUDA source to a launch. It needs no toolkit, and compiling needs no driver. */
#ifndef TP_CUDA_CODE_H
#define TP_CUDA_CODE_H

#include "backends/cuda/driver/target.h"
#include "ir/backend.h"

/* Checks that `device` is a GPU, and opens it. For public functions. */
tp_status tp_cuda_ready(tp_device device);

/* ---- Compiling (nvrtc.c) ---- */

typedef struct {
    const char *source; /* may include files of kernels/ */
    const char *name;   /* of the entry point, which is extern "C" */
    int arch;
    bool specific;              /* for sm_90a and the like, which run on that very architecture alone */
    bool exact;                 /* no FMA contraction */
    bool fast_compile;          /* never run, so it may be optimised less */
    bool uncached;              /* not worth storing in the disk cache */
    const char *const *options; /* more for NVRTC, ending in NULL; or NULL */

    /* Set by tp_cuda_build. `log` owns the memory of all three. */
    char *log;         /* NVRTC's and the assembler's */
    const char *ptx;   /* text */
    const char *cubin; /* NULL where NVRTC does not know the architecture, and the driver assembles the PTX */
    size_t cubin_bytes;
    char target[16];                                       /* "sm_90a" */
    int registers, spill_bytes, stack_bytes, shared_bytes; /* from the log; shared_bytes is the static part */
} tp_cuda_code;

/* Compiles in parallel, through the disk cache. A failure carries the log and the source, and leaves nothing to free.
 */
tp_status tp_cuda_build(int count, tp_cuda_code *codes);
void tp_cuda_code_free(tp_cuda_code *code);
/* The code's key in the disk cache. */
tp_status tp_cuda_code_key(tp_cuda_code *code, tp_hash *key);
/* Sets the registers and bytes of the entry point `name`, from the log. */
void tp_cuda_read_usage(tp_cuda_code *code);
/* What the backend builds for a module. On Hopper that is sm_90a, so that it may use wgmma. */
tp_cuda_code tp_cuda_code_of(tp_device device, const tp_module *module);
tp_cuda_code tp_cuda_code_for(const tp_cuda_target *target, const tp_module *module);

/* ---- Loading and launching (launch.c) ---- */

typedef struct {
    tp_device device;
    void *module, *handle; /* a CUmodule and a CUfunction */
    int blocks_per_sm;
} tp_cuda_function;

/* Allows the function `shared_bytes` of dynamic shared memory, and finds its occupancy with that and `threads`. */
tp_cuda_function *tp_cuda_load(tp_device device, const tp_cuda_code *code, int threads, int shared_bytes);
/* Waits for the device first. */
void tp_cuda_unload(tp_cuda_function *function);
/* Raises the function's limit on dynamic shared memory. */
tp_status tp_cuda_allow_shared(const tp_cuda_function *function, int shared_bytes);

typedef struct {
    unsigned grid[3], block[3], cluster[3]; /* a 0 stands for 1 */
    int shared_bytes;
    bool overlaps; /* as a module does */
} tp_cuda_shape;

/* On the device's current stream. `arguments` points at each parameter's value. May be captured. */
tp_status tp_cuda_launch(const tp_cuda_function *function, const tp_cuda_shape *shape, void **arguments);

/* Stores any other function of the driver, such as cuFuncGetParamInfo, in the pointer at `target`. */
tp_status tp_cuda_driver_symbol(const char *name, void *target);

/* ---- The backend's modules (module.c) ---- */

/* The entries of tp_backend. A module's `function` is a tp_cuda_function, or NULL on TP_CUDA_OFFLINE. */
tp_status tp_cuda_compile_modules(tp_device device, int count, tp_module *const *modules);
void tp_cuda_unload_module(tp_device device, tp_module *module);
tp_status tp_cuda_launch_module(tp_device device, const tp_module *module, int64_t blocks, const int64_t *arguments,
                                int count);
/* The module of a routine's own kernel, which stays loaded. */
const tp_module *tp_cuda_builtin(tp_device device, const char *source, const char *name, int threads);
/* The blocks of a compiled module that one multiprocessor holds, estimated without a driver. */
int tp_cuda_estimate_blocks(const tp_cuda_target *target, const tp_module *module, const tp_cuda_code *code);
/* The error for a module of which it holds none. */
tp_status tp_cuda_no_fit(const tp_module *module, const tp_cuda_code *code);

/* ---- Rehearsal (rehearsal.c): two more entries of tp_backend ---- */

tp_status tp_cuda_rehearse(tp_device device, const tp_module *module);
tp_status tp_cuda_finish_rehearsal(void);

#endif
