/* Instructions on two narrow elements that share a register, the first in its low half. */
#include "dtypes.h"

/* Rounds two floats to `format`, which is "bf16" or "f16". */
#define TP_ROUND_PAIR(format, pair, low, high)                                                                         \
    asm("cvt.rn." format "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low))

/* The same for "e4m3" or "e5m2", saturating, into 16 bits. It needs compute capability 8.9. */
#define TP_SATURATE_PAIR(format, pair, low, high)                                                                      \
    asm("cvt.rn.satfinite." format "x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low))

#ifdef __CUDA_ARCH__
/* Of an 8 x 8 matrix of 16-bit elements, of which lane 4 g + t holds row g at the columns 2 t and 2 t + 1. */
TP_INLINE unsigned tp_transpose_matrix(unsigned pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}
#endif
