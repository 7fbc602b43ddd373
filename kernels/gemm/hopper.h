/* Hopper's instructions as functions: mbarriers, the copy engine (TMA) and warpgroup products (wgmma).
 *
 * Addresses in shared memory are 32-bit offsets. The generated prelude defines WATCHDOG, and the parts of the wgmma
 * instruction that must be text: TP_MMA_TYPES ("k16.f32.bf16.bf16") and TP_MMA_MAJORS (", 0, 1", or "" for FP8). */

#define TP_METHOD __device__ __forceinline__

TP_INLINE int lane() { return threadIdx.x & 31; }

/* True in one lane of a converged warp, always the same one. */
TP_INLINE bool elected() {
    unsigned chosen;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
    return chosen;
}

/* Spins until `done`. With the watchdog on, a wait of some seconds traps instead of hanging the card. */
template <class Done> TP_INLINE void spin(Done done) {
    long long start = WATCHDOG ? clock64() : 0;
    while (!done())
        if (WATCHDOG && clock64() - start > 1LL << 33) __trap();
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

/* Arrives on the same barrier in another block of the cluster. */
TP_INLINE void barrier_arrive_at(unsigned barrier, int block) {
    asm volatile("{ .reg .u32 far; mapa.shared::cluster.u32 far, %0, %1;"
                 "  mbarrier.arrive.shared::cluster.b64 _, [far]; }" ::"r"(barrier),
                 "r"(block)
                 : "memory");
}

/* Arrives, and holds the phase open until the copy engine has delivered `bytes`. */
TP_INLINE void barrier_expect(unsigned barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

TP_INLINE void warpgroup_sync(int warpgroup) { asm volatile("bar.sync %0, 128;" ::"r"(warpgroup + 1) : "memory"); }

TP_INLINE void cluster_sync() {
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/* ---- Flags in device memory ---- */

TP_INLINE void flag_raise(unsigned *flag) { asm volatile("st.release.gpu.global.u32 [%0], 1;" ::"l"(flag) : "memory"); }

TP_INLINE void flag_wait(const unsigned *flag) {
    spin([=] {
        unsigned raised;
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(raised) : "l"(flag) : "memory");
        return raised;
    });
}

/* ---- The copy engine. `x` runs along a map's contiguous axis. Loads fill in zeros past the edge; stores clip. ---- */

TP_INLINE void map_prefetch(const tp_gemm_map &map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

TP_INLINE void box_load(unsigned to, const tp_gemm_map &map, int x, int y, unsigned barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
                 "l"(&map), "r"(x), "r"(y), "r"(barrier)
                 : "memory");
}

/* Writes the box, and signals the barrier, at the same offsets in each block of the mask. */
TP_INLINE void box_multicast(unsigned to, const tp_gemm_map &map, int x, int y, unsigned barrier, unsigned blocks) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
                 "l"(&map), "r"(x), "r"(y), "r"(barrier), "h"((unsigned short)blocks)
                 : "memory");
}

TP_INLINE void box_prefetch(const tp_gemm_map &map, int x, int y) {
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(x), "r"(y));
}

TP_INLINE void box_store(const tp_gemm_map &map, int x, int y, unsigned from) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map), "r"(x),
                 "r"(y), "r"(from)
                 : "memory");
}

TP_INLINE void stores_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/* Waits until all but the latest PENDING groups of this thread's stores have left shared memory. */
template <int PENDING> TP_INLINE void stores_wait() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

/* Orders this thread's accesses to shared memory before the copy engine's. */
TP_INLINE void copy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/* ---- Four 8 x 8 matrices of 16-bit elements, between registers and shared memory. Each lane names one row. ---- */

TP_INLINE void matrices_load(unsigned *pairs, unsigned row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(row)
                 : "memory");
}

TP_INLINE void matrices_store(unsigned row, const unsigned *pairs) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(pairs[0]),
                 "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
}

/* ---- Warpgroup products ---- */

template <int COUNT> TP_INLINE void registers_shrink() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> TP_INLINE void registers_grow() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

/* An operand in rows of 128 swizzled bytes, with 1,024 bytes from one group of 8 rows to the next. If the rows run
 * along m or n, `panel_bytes` lie between one panel of 64 and the next. Adding bytes / 16 moves the operand. */
TP_INLINE tp_ulong mma_descriptor(unsigned address, unsigned panel_bytes) {
    return ((address & 0x3FFFF) >> 4 | panel_bytes >> 4 << 16) | (tp_ulong)(1024 >> 4) << 32 | 1ULL << 62;
}

TP_INLINE void mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TP_INLINE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> TP_INLINE void mma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* Keeps the compiler from moving a use of the sums across a wait that it knows nothing about. */
template <int COUNT> TP_INLINE void mma_pin(float (&sums)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

/* clang-format off */
#define TP_TEN(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define TP_THIRTY TP_TEN() TP_TEN(1) TP_TEN(2)
#define TP_SIXTY TP_THIRTY TP_TEN(3) TP_TEN(4) TP_TEN(5)
#define TP_NINETY TP_SIXTY TP_TEN(6) TP_TEN(7) TP_TEN(8)
#define TP_SUMS4(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3])
#define TP_SUMS16(i) TP_SUMS4(i), TP_SUMS4((i) + 4), TP_SUMS4((i) + 8), TP_SUMS4((i) + 12)
#define TP_SUMS32(i) TP_SUMS16(i), TP_SUMS16((i) + 16)

/* mma(sums, a, b, add): sums (64 x n) = a b, plus their old value if `add`. Warp w holds rows 16 w to 16 w + 15, and
 * sums[i] of lane l is at row l / 4 + 8 (i / 2 % 2), column 8 (i / 4) + 2 (l % 4) + i % 2. */
#define TP_DEFINE_MMA(n, SUMS, DESCRIPTORS, ADD, ...)                                                                  \
    TP_INLINE void mma(float (&sums)[(n) / 2], tp_ulong a, tp_ulong b, int add) {                                      \
        asm volatile("{ .reg .pred p; setp.ne.s32 p, " ADD ", 0; wgmma.mma_async.sync.aligned.m64n" #n TP_MMA_TYPES    \
                     " {" SUMS "}, " DESCRIPTORS ", p, 1, 1" TP_MMA_MAJORS "; }"                                       \
                     : __VA_ARGS__ : "l"(a), "l"(b), "r"(add));                                                        \
    }

TP_DEFINE_MMA(64, TP_THIRTY "%30,%31", "%32, %33", "%34", TP_SUMS32(0))
TP_DEFINE_MMA(128, TP_SIXTY "%60,%61,%62,%63", "%64, %65", "%66", TP_SUMS32(0), TP_SUMS32(32))
TP_DEFINE_MMA(192, TP_NINETY "%90,%91,%92,%93,%94,%95", "%96, %97", "%98", TP_SUMS32(0), TP_SUMS32(32), TP_SUMS32(64))
TP_DEFINE_MMA(256, TP_NINETY TP_TEN(9) TP_TEN(10) TP_TEN(11) "%120,%121,%122,%123,%124,%125,%126,%127", "%128, %129",
              "%130", TP_SUMS32(0), TP_SUMS32(32), TP_SUMS32(64), TP_SUMS32(96))
/* clang-format on */
