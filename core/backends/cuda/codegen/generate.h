/* The CUDA code generator: schedule.c chooses how threads cover a kernel's loop, and generate.c writes its source. It
 * uses compiler/ and the description of the target in driver/, and needs no toolkit header or GPU. */
#ifndef TP_CUDA_GENERATE_H
#define TP_CUDA_GENERATE_H

#include "compiler/source.h"

void tp_cuda_schedule(tp_device device, tp_kernel *kernel);
tp_status tp_cuda_generate(const tp_kernel *kernel, tp_module *module);

/* Whether a kernel may use the approximate exp, tanh and division: it is not exact, and what it reads and writes for
 * each element has 16 bits or fewer, which their errors stay well below. */
bool tp_cuda_approximates(const tp_kernel *kernel);

/* The block schedule's share of the first two (blocks.c). */
void tp_cuda_schedule_blocks(tp_kernel *kernel);
tp_status tp_cuda_generate_blocks(const tp_kernel *kernel, tp_module *module);

/* What the source of every schedule has: its start, which includes a header of kernels/; the start of its function,
 * with these launch bounds; and the end of a total. */
tp_status tp_cuda_begin_source(tp_source *source, const tp_kernel *kernel, tp_module *module, const char *header);
void tp_cuda_write_entry(tp_source *source, tp_module *module, const char *bounds);
void tp_cuda_finish_total(tp_source *source, int i);

#endif
