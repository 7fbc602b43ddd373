/* What CUDA for the block schedule includes; core/compiler/blocks.h explains its terms. A thread holds LANES
 * neighbouring positions of a line, and its neighbour the next LANES. A run starts at a multiple of its length and lies
 * within one warp, all of whose threads take part in every shuffle. */
#include "schedules.cuh"

#define TP_ROLLED _Pragma("unroll 1")
#define TP_EACH(j, count) TP_UNROLL for (int j = 0; j < (count); j++)
#define TP_SPREAD(to, from, count, times) TP_EACH(j, (count) * (times))(to)[j] = (from)[j / (times)]
#define TP_FOLD_RUNS(type, array, lanes, grain, run, fold) tp_fold_runs<lanes, grain, run, fold>(array)
#define TP_HADAMARD(type, array, lanes, run) tp_hadamard<run>(array)

/* Folds each RUN entries, which are GRAIN positions apart, as a tree of neighbours. The results come first in `x`. */
template <int LANES, int GRAIN, int RUN, auto FOLD, class T, int COUNT> TP_INLINE void tp_fold_runs(T (&x)[COUNT]) {
    TP_UNROLL for (int size = 2; size <= RUN && size <= COUNT; size *= 2) {
        TP_EACH(j, COUNT / 2) if (j < COUNT / size) x[j] = FOLD(x[2 * j], x[2 * j + 1]);
    }
    TP_UNROLL for (int away = GRAIN > LANES ? GRAIN / LANES : 1; away < GRAIN * RUN / LANES; away *= 2) {
        x[0] = FOLD(x[0], __shfl_xor_sync(~0U, x[0], away));
    }
}

template <int RUN, class T, int LANES> TP_INLINE void tp_hadamard(T (&x)[LANES]) {
    TP_UNROLL for (int half = 1; half < RUN && half < LANES; half *= 2) {
        TP_EACH(j, LANES) {
            if (j & half) continue;
            const T low = x[j], high = x[j | half];
            x[j] = low + high, x[j | half] = low - high;
        }
    }
    TP_UNROLL for (int away = 1; away < RUN / LANES; away *= 2) {
        const T sign = threadIdx.x & away ? -1 : 1;
        TP_EACH(j, LANES) x[j] = fma(sign, x[j], __shfl_xor_sync(~0U, x[j], away));
    }
}

/* A vector from the bits of its elements, or a 16-bit one from floats, which round two at a time. */
template <class T, int COUNT> TP_INLINE void tp_fill_vector(tp_vector<T, COUNT> &to, const T (&from)[COUNT]) {
    TP_EACH(j, COUNT) to.set(j, from[j]);
}
template <int COUNT> TP_INLINE void tp_fill_vector(tp_vector<tp_bfloat16, COUNT> &to, const float (&from)[COUNT]) {
    if constexpr (COUNT > 1)
        tp_pack_bfloat16(to, from);
    else
        to.set(0, tp_encode_bfloat16(from[0]));
}
template <class T, int COUNT> TP_INLINE void tp_fill_float16(tp_vector<tp_float16, COUNT> &to, const T (&from)[COUNT]) {
    if constexpr (sizeof(T) == 2)
        tp_fill_vector(to, from);
    else if constexpr (COUNT > 1)
        tp_pack_float16(to, from);
    else
        to.set(0, tp_encode_float16(from[0]));
}

/* Floats on their way to FP8 codes, which one instruction makes for two. */
#if __CUDA_ARCH__ >= 890
#define TP_FP8_PAIR(format, pair, low, high) TP_SATURATE_PAIR(#format, pair, low, high)
#else
#define TP_FP8_PAIR(format, pair, low, high) pair = tp_saturate_##format(low) | tp_saturate_##format(high) << 8
#endif
#define TP_DEFINE_PENDING(format)                                                                                      \
    struct tp_pending_##format {                                                                                       \
        float x;                                                                                                       \
    };                                                                                                                 \
    template <int N> TP_INLINE void tp_fill_vector(tp_vector<tp_uint8, N> &to, const tp_pending_##format(&from)[N]) {  \
        if constexpr (N < 4) {                                                                                         \
            TP_EACH(j, N) to.set(j, tp_saturate_##format(from[j].x));                                                  \
        } else {                                                                                                       \
            unsigned short pairs[N / 2];                                                                               \
            TP_EACH(j, N / 2) TP_FP8_PAIR(format, pairs[j], from[2 * j].x, from[2 * j + 1].x);                         \
            TP_EACH(j, N / 4) to.words[j] = pairs[2 * j] | (unsigned)pairs[2 * j + 1] << 16;                           \
        }                                                                                                              \
    }
TP_DEFINE_PENDING(e4m3)
TP_DEFINE_PENDING(e5m2)

/* A tile in shared memory, row after row. It is read down its columns, DOWN rows a thread, and 16 bytes of padding
 * after each DOWN rows keep those threads on different banks. */
template <class T, int COLS, int DOWN> struct tp_staging {
    T *elements;

    __device__ __forceinline__ T *at(unsigned row, unsigned col) const {
        return elements + (row * COLS + row / DOWN * (16 / sizeof(T)) + col);
    }
};
