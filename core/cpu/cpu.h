/* The parts of the CPU backend. */
#ifndef TP_CPU_H
#define TP_CPU_H

#include "jit/backend.h"

void tp_cpu_evaluate(const tp_node *node, char *const *data, int64_t *flags);

void tp_cpu_schedule(tp_device device, tp_kernel *kernel);
tp_status tp_cpu_generate(const tp_kernel *kernel, tp_module *module);

extern const tp_routine tp_cpu_matmul, tp_cpu_argsort, tp_cpu_cumsum;

/* ---- Threads ---- */

/* TAPER_THREADS, or else the cores that this process may use. */
int tp_cpu_threads(void);
/* Calls task(context, i) for every i below `count`, on all threads, and returns when they have finished. */
void tp_cpu_parallel(int64_t count, void (*task)(const void *context, int64_t index), const void *context);

#endif
