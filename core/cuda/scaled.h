/* cuBLASLt products whose scales are read on the device. This header needs no toolkit. */
#ifndef TP_CUDA_SCALED_H
#define TP_CUDA_SCALED_H

#include "jit/backend.h"

typedef struct {
    int a_block_rows, b_block_rows; /* 0: one scale for the matrix */
    bool fast;
} tp_fp8_settings;

/* Inputs: a (1, m, k) and b (1, k, n), each with a unit stride along k, their two scales, and perhaps a bias. Every
 * size is a multiple of TP_FP8_MULTIPLE. Blocks of one row have their scales as (k / 128, rows), and square ones as
 * (rows / 128, k / 128) with each row padded to a multiple of 4. */
extern const tp_routine tp_cuda_fp8_matmul;
enum { TP_FP8_MULTIPLE = 16 };

/* `matmul` times a factor. Inputs: a, b, the float32 pair {factor, 0}, and perhaps a bias. */
extern const tp_routine tp_cuda_scaled_matmul;

bool tp_cuda_has_fp8(tp_device device, bool blocks);

#endif
