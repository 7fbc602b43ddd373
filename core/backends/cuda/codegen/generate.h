/* Kernels as CUDA. Needs no toolkit header. */
#ifndef TP_CUDA_GENERATE_H
#define TP_CUDA_GENERATE_H

#include "compiler/kernel.h"

void tp_cuda_schedule(tp_device device, tp_kernel *kernel);
tp_status tp_cuda_generate(const tp_kernel *kernel, tp_module *module);

/* Whether a kernel may use the approximate exp, tanh and division: it is not exact, and what it reads and writes for
 * each element has 16 bits or fewer, which their errors stay well below. */
bool tp_cuda_approximates(const tp_kernel *kernel);

#endif
