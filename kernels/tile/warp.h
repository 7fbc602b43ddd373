/* kernels/tile/ is what tensor-core kernels for Hopper share. It may use only dtypes.h.
 *
 *   warp.h       lanes, warpgroups, their registers, and 8 x 8 matrices in shared memory
 *   barrier.h    mbarriers, a ring of stages, and flags in device memory
 *   tma.h        the Tensor Memory Accelerator, which copies boxes between device and shared memory
 *   wgmma.h      warpgroup matrix products
 *   scheduler.h  persistent and Stream-K tile schedulers, for C11 too
 *
 * Addresses in shared memory are 32-bit offsets. */
#include "dtypes.h"

#define TP_METHOD __device__ __forceinline__

TP_INLINE int lane() { return threadIdx.x & 31; }

/* True in one lane of a converged warp, always the same one. */
TP_INLINE bool elected() {
    unsigned chosen;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
    return chosen;
}

TP_INLINE void warpgroup_sync(int warpgroup) { asm volatile("bar.sync %0, 128;" ::"r"(warpgroup + 1) : "memory"); }

template <int COUNT> TP_INLINE void registers_shrink() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> TP_INLINE void registers_grow() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

/* ---- Four 8 x 8 matrices of 16-bit elements, between registers and shared memory. Each lane names one row. ---- */

TP_INLINE void matrices_load(unsigned *pairs, unsigned row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(row)
                 : "memory");
}

/* A lane then gets two elements of a column. */
TP_INLINE void matrices_load_transposed(unsigned *pairs, unsigned row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(row)
                 : "memory");
}

TP_INLINE void matrices_store(unsigned row, const unsigned *pairs) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(pairs[0]),
                 "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
}

/* A lane then names a row of its matrix's transpose. */
TP_INLINE void matrices_store_transposed(unsigned row, const unsigned *pairs) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(pairs[0]),
                 "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
}
