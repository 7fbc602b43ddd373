/* Choosing among a library's candidates by timing them. */
#ifndef TP_CUDA_TUNE_H
#define TP_CUDA_TUNE_H

#include "base/base.h"

/* Fills memory, aligned to 8 bytes and a multiple of that long, with values of `dtype` near 1 whose signs and low bits
 * vary as those of real data do. */
tp_status tp_cuda_fill_noise(tp_device device, void *data, int64_t bytes, tp_dtype dtype);
/* Finds the fastest of at most 8 candidates, and says so on stderr. The first, the library's choice, wins a near tie.
 */
tp_status tp_cuda_race(tp_device device, const char *label, int count, tp_status (*launch)(void *context, int index),
                       void *context, int *winner);

#endif
