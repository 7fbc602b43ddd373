/* Opens OpenBLAS, which has both BLAS and LAPACK. */
#include "backends/cpu/cpu.h"
#include "base/library.h"

static void (*set_threads)(int);

/* OpenBLAS picks its kernels by the processor's model, and takes one newer than itself for a Pentium 4. */
static const char *suitable_core(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw")) return "SkylakeX";
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return "Haswell";
#endif
    return NULL;
}

/* It reads these as it loads. The first keeps it from starting threads. */
static void *open_blas(void) {
    static const char *const names[] = {"libopenblas.so.0", "libopenblas.so", NULL};
    const char *variables[] = {"OPENBLAS_NUM_THREADS", "OPENBLAS_CORETYPE"}, *values[] = {"1", suitable_core()};
    for (int i = 0; i < TP_LENGTH(variables); i++) {
        if (getenv(variables[i])) values[i] = NULL;
        if (values[i]) setenv(variables[i], values[i], 0);
    }
    void *library = tp_library_open(names, "matrix products on the CPU need OpenBLAS: install libopenblas0-pthread");
    for (int i = 0; i < TP_LENGTH(variables); i++)
        if (values[i]) unsetenv(variables[i]);
    return library;
}

void *tp_openblas(void) {
    static void *library;
    if (set_threads) return library;
    library = open_blas();
    if (!library || tp_library_symbol(library, "openblas_set_num_threads", &set_threads)) return NULL;
    set_threads(1);
    return library;
}

void tp_openblas_set_threads(int count) { set_threads(count); }
