/* The CPU backend: an evaluator for short loops, generated C for long ones, OpenBLAS for products and MPI between
 * ranks. It uses compiler/ and the layers below, and is reached only through the table that backend.c registers. */
#ifndef TP_CPU_H
#define TP_CPU_H

#include "compiler/source.h"

void tp_cpu_evaluate(const tp_node *node, char *const *data, int64_t *flags);

void tp_cpu_schedule(tp_device device, tp_kernel *kernel);
tp_status tp_cpu_generate(const tp_kernel *kernel, tp_module *module);
/* The same for the block schedule (blocks.c). */
void tp_cpu_schedule_blocks(tp_kernel *kernel);
tp_status tp_cpu_generate_blocks(const tp_kernel *kernel, tp_module *module);
/* The start and the end of any generated function. */
void tp_cpu_write_entry(tp_source *source, const tp_module *module);
tp_status tp_cpu_end_source(tp_source *source, tp_module *module);

/* OpenBLAS, opened on first use and set to one thread. NULL, with the error set, if it is missing. */
void *tp_openblas(void);
void tp_openblas_set_threads(int count);

/* Row-major, with rows `pitch` elements apart. */
typedef struct {
    const void *data;
    int64_t pitch;
    bool transposed;
} tp_blas_matrix;

/* Call it before the two below, which work on float32 or float64, on the caller's thread. */
tp_status tp_blas_load(void);
/* Writes the product (m, n) of a (m, k) and b (k, n) to `c`, or with `adds`, adds it. */
void tp_blas_multiply(tp_dtype dtype, int64_t m, int64_t n, int64_t k, tp_blas_matrix a, tp_blas_matrix b, void *c,
                      int64_t pitch, bool adds);
void tp_blas_add(tp_dtype dtype, int64_t count, const void *source, void *target);

const tp_routine *tp_cpu_grouped(tp_device device, tp_dtype dtype, int64_t rows, const int64_t stack[3]);
const tp_routine *tp_cpu_linalg(tp_linalg_kind kind);
extern const tp_routine tp_cpu_matmul, tp_cpu_argsort, tp_cpu_cumsum, tp_cpu_convolutions[];
extern const tp_transport tp_mpi_transport;

#endif
