/* Warpgroup matrix products (wgmma), with both operands in shared memory and float32 sums in registers.
 *
 * The kernel first defines the parts of the instruction that must be text: TP_MMA_TYPES ("k16.f32.bf16.bf16") and
 * TP_MMA_MAJORS (", 0, 1", or "" for FP8). */
#include "warp.h"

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

template <int COUNT> TP_INLINE void mma_pin(unsigned (&pairs)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) asm volatile("" : "+r"(pairs[i])::"memory");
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

/* The same for 16-bit types whose rows in shared memory run along m and along n, whatever TP_MMA_MAJORS says. */
TP_INLINE void mma_transposed(float (&sums)[32], tp_ulong a, tp_ulong b, int add) {
    asm volatile("{ .reg .pred p; setp.ne.s32 p, %34, 0; wgmma.mma_async.sync.aligned.m64n64" TP_MMA_TYPES
                 " {" TP_THIRTY "%30,%31}, %32, %33, p, 1, 1, 1, 1; }" : TP_SUMS32(0) : "l"(a), "l"(b), "r"(add));
}

/* mma_from_registers<TRANSPOSE_B>(sums, a, b, add): the same for 16-bit types, with `a` (64 x 16) in four registers. Those
 * are laid out as eight sums of an earlier product are, two to a register, so one product can feed the next. */
#define TP_DEFINE_MMA_FROM_REGISTERS(n, SUMS, OPERANDS, ADD, TRANSPOSE, ...)                                           \
    template <int TRANSPOSE_B>                                                                                         \
    TP_INLINE void mma_from_registers(float (&sums)[(n) / 2], const unsigned *a, tp_ulong b, int add) {                \
        asm volatile("{ .reg .pred p; setp.ne.s32 p, " ADD ", 0; wgmma.mma_async.sync.aligned.m64n" #n TP_MMA_TYPES    \
                     " {" SUMS "}, " OPERANDS ", p, 1, 1, " TRANSPOSE "; }"                                            \
                     : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add), "n"(TRANSPOSE_B));  \
    }

TP_DEFINE_MMA_FROM_REGISTERS(64, TP_THIRTY "%30,%31", "{%32,%33,%34,%35}, %36", "%37", "%38", TP_SUMS32(0))
TP_DEFINE_MMA_FROM_REGISTERS(128, TP_SIXTY "%60,%61,%62,%63", "{%64,%65,%66,%67}, %68", "%69", "%70", TP_SUMS32(0),
                             TP_SUMS32(32))
TP_DEFINE_MMA_FROM_REGISTERS(192, TP_NINETY "%90,%91,%92,%93,%94,%95", "{%96,%97,%98,%99}, %100", "%101", "%102",
                             TP_SUMS32(0), TP_SUMS32(32), TP_SUMS32(64))
TP_DEFINE_MMA_FROM_REGISTERS(256, TP_NINETY TP_TEN(9) TP_TEN(10) TP_TEN(11) "%120,%121,%122,%123,%124,%125,%126,%127",
                             "{%128,%129,%130,%131}, %132", "%133", "%134", TP_SUMS32(0), TP_SUMS32(32), TP_SUMS32(64),
                             TP_SUMS32(96))

/* The same for FP8, which has no transposes. `a` is 64 x 32: register i of lane l holds four elements of row
 * l / 4 + 8 (i % 2), from column 16 (i / 2) + 4 (l % 4). */
#define TP_DEFINE_FP8_MMA_FROM_REGISTERS(n, SUMS, OPERANDS, ADD, ...)                                                  \
    TP_INLINE void mma_fp8_from_registers(float (&sums)[(n) / 2], const unsigned *a, tp_ulong b, int add) {            \
        asm volatile("{ .reg .pred p; setp.ne.s32 p, " ADD ", 0; wgmma.mma_async.sync.aligned.m64n" #n TP_MMA_TYPES    \
                     " {" SUMS "}, " OPERANDS ", p, 1, 1; }"                                                           \
                     : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add));                    \
    }

TP_DEFINE_FP8_MMA_FROM_REGISTERS(64, TP_THIRTY "%30,%31", "{%32,%33,%34,%35}, %36", "%37", TP_SUMS32(0))
TP_DEFINE_FP8_MMA_FROM_REGISTERS(128, TP_SIXTY "%60,%61,%62,%63", "{%64,%65,%66,%67}, %68", "%69", TP_SUMS32(0),
                                 TP_SUMS32(32))
TP_DEFINE_FP8_MMA_FROM_REGISTERS(192, TP_NINETY "%90,%91,%92,%93,%94,%95", "{%96,%97,%98,%99}, %100", "%101",
                                 TP_SUMS32(0), TP_SUMS32(32), TP_SUMS32(64))
/* clang-format on */
