/* The tuner: it times candidates for a product, and keeps winners in the disk cache. Both cuBLASLt's algorithms
 * (TAPER_TUNE) and our own configs (tp.gemm.tune) go through it. This header needs no toolkit. */
#ifndef TP_CUDA_TUNE_H
#define TP_CUDA_TUNE_H

#include "base/base.h"

/* Fills memory, aligned to 8 bytes and a multiple of that long, with values of `dtype` near 1 whose signs and low bits
 * vary as those of real data do. */
tp_status tp_cuda_fill_noise(tp_device device, void *data, int64_t bytes, tp_dtype dtype);

typedef struct {
    tp_device device;
    int count;      /* of candidates. The first is the default: it is always a finalist, and wins a near tie. */
    double seconds; /* of load for each; the finalists then run four times as long */
    tp_status (*launch)(void *context, int candidate);
    void *context;
} tp_cuda_race;

/* Fills `ranking` with all the candidates, the winner first. One that the device refuses takes infinitely long. */
tp_status tp_cuda_run_race(const tp_cuda_race *race, tp_gemm_timing *ranking);

/* The winner saved under `key`, or NULL. A process reads the disk once for each key. The cache must be open. */
const void *tp_cuda_saved_winner(tp_hash key, size_t *bytes);
/* False if it could not be written. */
bool tp_cuda_save_winner(tp_hash key, const void *winner, size_t bytes);

#endif
