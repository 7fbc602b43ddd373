/* Opens OpenBLAS, which has both BLAS and LAPACK, and calls its BLAS. */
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

/* ---- BLAS ---- */

enum { ROW_MAJOR = 101, AS_STORED = 111, TRANSPOSED = 112 };

static struct {
    void (*sgemm)(int, int, int, int, int, int, float, const void *, int, const void *, int, float, void *, int);
    void (*dgemm)(int, int, int, int, int, int, double, const void *, int, const void *, int, double, void *, int);
    void (*saxpy)(int, float, const void *, int, void *, int);
    void (*daxpy)(int, double, const void *, int, void *, int);
} blas;

tp_status tp_blas_load(void) {
    if (blas.dgemm) return TP_OK;
    void *library = tp_openblas();
    if (!library) return TP_UNAVAILABLE;
    TP_TRY(tp_library_symbol(library, "cblas_saxpy", &blas.saxpy));
    TP_TRY(tp_library_symbol(library, "cblas_daxpy", &blas.daxpy));
    TP_TRY(tp_library_symbol(library, "cblas_sgemm", &blas.sgemm));
    return tp_library_symbol(library, "cblas_dgemm", &blas.dgemm);
}

void tp_blas_multiply(tp_dtype dtype, int64_t m, int64_t n, int64_t k, tp_blas_matrix a, tp_blas_matrix b, void *c,
                      int64_t pitch, bool adds) {
    int form_a = a.transposed ? TRANSPOSED : AS_STORED, form_b = b.transposed ? TRANSPOSED : AS_STORED;
    if (dtype == TP_FLOAT32)
        blas.sgemm(ROW_MAJOR, form_a, form_b, (int)m, (int)n, (int)k, 1, a.data, (int)a.pitch, b.data, (int)b.pitch,
                   adds, c, (int)pitch);
    else
        blas.dgemm(ROW_MAJOR, form_a, form_b, (int)m, (int)n, (int)k, 1, a.data, (int)a.pitch, b.data, (int)b.pitch,
                   adds, c, (int)pitch);
}

void tp_blas_add(tp_dtype dtype, int64_t count, const void *source, void *target) {
    if (dtype == TP_FLOAT32)
        blas.saxpy((int)count, 1, source, 1, target, 1);
    else
        blas.daxpy((int)count, 1, source, 1, target, 1);
}
