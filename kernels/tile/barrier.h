/* Waiting, between warps, blocks and the TMA. The kernel first defines the constant WATCHDOG, as 0 or 1. */
#include "warp.h"

/* Spins until `done`. With the watchdog on, a wait of some seconds faults instead of hanging the card. It stores to
 * address 0, because a trap here makes ptxas spill registers and serialise the products. */
template <class Done> TP_INLINE void spin(Done done) {
    long long start = WATCHDOG ? clock64() : 0;
    while (!done())
        if (WATCHDOG && clock64() - start > 1LL << 33) return (void)(*(volatile int *)0 = 0);
}

/* ---- Barriers ---- */

TP_INLINE void barrier_init(unsigned barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

/* Waits for the end of the phase with this parity. A new barrier counts as having ended phase 1. */
TP_INLINE void barrier_wait(unsigned barrier, unsigned parity) {
    spin([=] {
        unsigned ended;
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(ended)
                     : "r"(barrier), "r"(parity)
                     : "memory");
        return ended;
    });
}

TP_INLINE void barrier_arrive(unsigned barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/* Arrives once for a whole warp. It takes no branch, after which ptxas might doubt that the warp is converged. */
TP_INLINE void barrier_arrive_for_warp(unsigned barrier) {
    __syncwarp();
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
                 :
                 : "r"(barrier)
                 : "memory");
}

/* Arrives on the same barrier in another block of the cluster. */
TP_INLINE void barrier_arrive_at(unsigned barrier, int block) {
    asm volatile("{ .reg .u32 far; mapa.shared::cluster.u32 far, %0, %1;"
                 "  mbarrier.arrive.shared::cluster.b64 _, [far]; }" ::"r"(barrier),
                 "r"(block)
                 : "memory");
}

/* Arrives, and holds the phase open until the TMA has delivered `bytes`. */
TP_INLINE void barrier_expect(unsigned barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

TP_INLINE void cluster_sync() {
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/* A position in a ring of stages, with the parity of its barriers' phase. */
template <int STAGES> struct RingCursor {
    int stage = 0;
    unsigned parity = 0;

    TP_METHOD void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
    TP_METHOD void skip(unsigned steps) {
        parity ^= (stage + steps) / STAGES & 1;
        stage = (stage + steps) % STAGES;
    }
};

/* ---- Flags in device memory ---- */

TP_INLINE void flag_raise(unsigned *flag) { asm volatile("st.release.gpu.global.u32 [%0], 1;" ::"l"(flag) : "memory"); }

TP_INLINE void flag_wait(const unsigned *flag) {
    spin([=] {
        unsigned raised;
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(raised) : "l"(flag) : "memory");
        return raised;
    });
}
