/* The CPU backend's table. Its work is finished when a call returns. */
#include "backends/cpu/compile.h"
#include "backends/cpu/cpu.h"

#include <sys/mman.h>
#include <unistd.h>

static int count(void) { return 1; }
static tp_status nothing(tp_device device) { return (void)device, TP_OK; }

/* The system would promise more than it has and kill the process later, so refuse what can never fit. */
static tp_status allocate(tp_device device, int64_t bytes, void **data) {
    enum { HUGE_PAGE = 2 << 20 };
    tp_memory_stats stats;
    tp_memory(device, &stats);
    bool fits = stats.reserved + bytes <= (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    if (!fits || posix_memalign(data, bytes < HUGE_PAGE ? 512 : HUGE_PAGE, (size_t)bytes))
        return tp_fail(TP_OUT_OF_MEMORY, "out of memory on cpu");
    if (bytes > HUGE_PAGE) madvise(*data, (size_t)bytes, MADV_HUGEPAGE);
    return TP_OK;
}

static void release(tp_device device, void *data) { (void)device, free(data); }

static tp_status copy(tp_device device, void *target, const void *source, int64_t bytes) {
    (void)device;
    memcpy(target, source, (size_t)bytes);
    return TP_OK;
}

static const tp_backend BACKEND = {
    .api =
        {
            .type = "cpu",
            .count = count,
            .open = nothing,
            .allocate = allocate,
            .free = release,
            .upload = copy,
            .download = copy,
            .copy = copy,
            .synchronize = nothing,
        },
    .transport = &tp_mpi_transport,
    .evaluate = tp_cpu_evaluate,
    .schedule = tp_cpu_schedule,
    .generate = tp_cpu_generate,
    .compile = tp_cpu_compile,
    .unload = tp_cpu_unload,
    .launch = tp_cpu_launch,
    .matmul = &tp_cpu_matmul,
    .argsort = &tp_cpu_argsort,
    .cumsum = &tp_cpu_cumsum,
    .grouped_matmul = tp_cpu_grouped,
    .convolutions = tp_cpu_convolutions,
    .linalg = tp_cpu_linalg,
    .matmul_dtypes = 1U << TP_FLOAT32 | 1U << TP_FLOAT64,
};

TP_ON_LOAD static void install(void) { tp_register_backend(TP_CPU, &BACKEND); }
