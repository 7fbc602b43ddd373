/* Generated C, through the system's compiler. A module defines `void NAME(const long long *arguments, long long
 * block)`. */
#ifndef TP_CPU_COMPILE_H
#define TP_CPU_COMPILE_H

#include "ir/backend.h"

tp_status tp_cpu_compile(tp_device device, int count, tp_module *const *modules);
void tp_cpu_unload(tp_device device, tp_module *module);
/* Calls the function once for each block, on all threads. */
tp_status tp_cpu_launch(tp_device device, const tp_module *module, int64_t blocks, const int64_t *words, int count);

#endif
