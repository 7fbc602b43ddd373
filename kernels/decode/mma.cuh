/* For kernels that read much and compute little: one warp's matrix product. The source first defines TP_ELEMENT as
 * "bf16" or "f16". */
#include "schedules.cuh"

#include "decode/arguments.h"

/* sums (16, 8) += a (16, 16) b (16, 8), of TP_ELEMENT. Lane 4 g + t holds a's rows g and g + 8 at the depths 2 t and
 * 2 t + 1 and then at those plus 8; b's column g at the same depths; and those two rows of the sums at the columns 2 t
 * and 2 t + 1. */
TP_INLINE void tp_mma(float (&sums)[4], uint4 a, uint2 b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TP_ELEMENT "." TP_ELEMENT ".f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

/* Two floats as TP_ELEMENTs, the first in the low half. */
TP_INLINE unsigned tp_element_pair(float first, float second) {
    unsigned pair;
    TP_ROUND_PAIR(TP_ELEMENT, pair, first, second);
    return pair;
}
