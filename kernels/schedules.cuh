/* What generated CUDA includes. A block is WIDTH x HEIGHT threads in one dimension, x fastest; a thread moves vectors
 * of neighbouring columns. Blocks are whole warps, and a row's threads are a power of two or whole warps too. */
#include "dtypes.h"
#include "float8.h"
#include "scalar.h"

#include "formats.h"
#include "overlap.cuh"
#include "pairs.cuh"

/* Addresses arrive as integers, so the compiler is told which memory they are in. */
#ifdef __CUDA_ARCH__
#define TP_GLOBAL(type, word) ((type *)__cvta_global_to_generic((tp_ulong)(word)))
#else
#define TP_GLOBAL(type, word) ((type *)(word))
#endif
#define TP_UNROLL _Pragma("unroll")

template <int COUNT> struct tp_arguments { tp_long at[COUNT]; };

/* The subkernel of a list that a block belongs to. The table starts with each subkernel's first block. */
TP_INLINE int tp_list_subkernel(const tp_long *table, int subkernels, unsigned block) {
    int low = 0; /* each warp searches 32 ways at once */
    for (int span = subkernels; span > 1;) {
        int step = (span + 31) / 32, probe = low + (int)(threadIdx.x % 32) * step;
        int before = __popc(__ballot_sync(~0U, probe < low + span && table[probe] <= block)) - 1;
        span = span - before * step < step ? span - before * step : step;
        low += before * step;
    }
    return low;
}

/* ---- Vectors ---- */

template <bool FIRST, class A, class B> struct tp_choose { typedef A type; };
template <class A, class B> struct tp_choose<false, A, B> { typedef B type; };

/* COUNT elements that move in accesses of up to 16 bytes. Narrow ones stay packed in 32-bit registers. */
template <class T, int COUNT> struct alignas(sizeof(T) * COUNT < 16 ? sizeof(T) * COUNT : 16) tp_vector {
    typedef typename tp_choose<(sizeof(T) < 4 && sizeof(T) * COUNT >= 4), unsigned, T>::type Word;
    static constexpr int SHARE = sizeof(Word) / sizeof(T), BITS = 8 * sizeof(T);
    Word words[COUNT / SHARE];

    __device__ __forceinline__ T get(int j) const {
        if constexpr (SHARE == 1)
            return words[j];
        else
            return (T)(words[j / SHARE] >> j % SHARE * BITS);
    }
    /* In ascending order. */
    __device__ __forceinline__ void set(int j, T value) {
        if constexpr (SHARE == 1) {
            words[j] = value;
        } else {
            Word bits = sizeof(T) == 1 ? (unsigned char)value : (Word)value; /* an int8's sign must not spread */
            words[j / SHARE] = j % SHARE ? words[j / SHARE] | bits << j % SHARE * BITS : bits;
        }
    }
    __device__ __forceinline__ void load(const T *from) { *this = *(const tp_vector *)from; }
    __device__ __forceinline__ void store(T *to) const { *(tp_vector *)to = *this; }
    template <class I> __device__ __forceinline__ void load(const T *from, I step) {
        TP_UNROLL for (int j = 0; j < COUNT; j++) set(j, from[j * step]);
    }
    template <class I> __device__ __forceinline__ void store(T *to, I step) const {
        TP_UNROLL for (int j = 0; j < COUNT; j++) to[j * step] = get(j);
    }
};

/* One instruction rounds and packs two 16-bit floats. */
#ifdef __CUDA_ARCH__
#define TP_PAIR(name, format, word, low, high) TP_ROUND_PAIR(format, word, low, high)
#else
#define TP_PAIR(name, format, word, low, high) word = tp_encode_##name(low) | (unsigned)tp_encode_##name(high) << 16
#endif
#define TP_DEFINE_PACK(name, format)                                                                                   \
    template <int COUNT> TP_INLINE void tp_pack_##name(tp_vector<tp_##name, COUNT> &to, const float(&from)[COUNT]) {   \
        TP_UNROLL for (int j = 0; j < COUNT; j += 2) TP_PAIR(name, format, to.words[j / 2], from[j], from[j + 1]);     \
    }
TP_DEFINE_PACK(bfloat16, "bf16")
TP_DEFINE_PACK(float16, "f16")

TP_INLINE void tp_atomic_add(float *to, float x) { atomicAdd(to, x); }
TP_INLINE void tp_atomic_add(double *to, double x) { atomicAdd(to, x); }
TP_INLINE void tp_atomic_add(int *to, int x) { atomicAdd(to, x); }
TP_INLINE void tp_atomic_add(tp_long *to, tp_long x) { atomicAdd((tp_ulong *)to, (tp_ulong)x); }

/* ---- A long row's copy in shared memory. Each thread reads back only what it fetched, so no barrier is needed. ----
 */

template <int BYTES> TP_INLINE void tp_fetch(void *shared, const void *global) {
    TP_UNROLL for (int at = 0; at < BYTES; at += 16) {
#ifdef __CUDA_ARCH__
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"((unsigned)__cvta_generic_to_shared(shared) + at),
                     "l"(__cvta_generic_to_global(global) + at)
                     : "memory");
#else
        *(tp_vector<unsigned, 4> *)((char *)shared + at) = *(const tp_vector<unsigned, 4> *)((const char *)global + at);
#endif
    }
}

TP_INLINE void tp_prefetch(const void *global) {
#ifdef __CUDA_ARCH__
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(global)));
#endif
}

TP_INLINE void tp_await_fetches() {
#ifdef __CUDA_ARCH__
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

/* ---- Reductions. Every thread of the block must call them; the order of folding is fixed. ---- */

/* Folds each run of WIDTH threads, and gives all of them the result. */
template <int WIDTH, int THREADS, auto FOLD, class T> TP_INLINE T tp_fold_row(T x) {
    TP_UNROLL for (int away = (WIDTH < 32 ? WIDTH : 32) / 2; away; away /= 2) x =
        FOLD(x, __shfl_xor_sync(~0U, x, away));
    if constexpr (WIDTH > 32) {
        __shared__ T warps[THREADS / 32];
        __syncthreads(); /* the last call's readers */
        if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = x;
        __syncthreads();
        const T *mine = warps + threadIdx.x / WIDTH * (WIDTH / 32);
        x = mine[0];
        TP_UNROLL for (int i = 1; i < WIDTH / 32; i++) x = FOLD(x, mine[i]);
    }
    return x;
}

template <class T, int COUNT> TP_INLINE T *tp_scratch() {
    __shared__ T scratch[COUNT];
    return scratch;
}

/* Folds the threads that share columns, and calls finish(column within the vectors' span, result) once for each. */
template <int WIDTH, int HEIGHT, auto FOLD, class T, int VECTOR, class Finish>
TP_INLINE void tp_fold_columns(const T (&x)[VECTOR], Finish finish) {
    T *all = tp_scratch<T, WIDTH * HEIGHT * VECTOR>();
    __syncthreads();
    TP_UNROLL for (int j = 0; j < VECTOR; j++) all[threadIdx.x * VECTOR + j] = x[j];
    __syncthreads();
    for (int col = threadIdx.x; col < WIDTH * VECTOR; col += WIDTH * HEIGHT) {
        T total{};
        for (int first = 0; first < HEIGHT; first += 16) { /* in runs, which round less than one long chain */
            T run = all[first * WIDTH * VECTOR + col];
            for (int y = first + 1; y < first + 16 && y < HEIGHT; y++) run = FOLD(run, all[y * WIDTH * VECTOR + col]);
            total = first ? FOLD(total, run) : run;
        }
        finish(col, total);
    }
}

/* ---- Tiles: ROWS x COLS elements, column after column. The padding keeps both directions off shared banks. ---- */

template <class T, int ROWS, int COLS, int VECTOR> struct tp_tile {
    static constexpr int PAD = sizeof(T) < 4 ? 4 / sizeof(T) : 1;
    alignas(8) T elements[COLS * (ROWS + PAD) + COLS / VECTOR * PAD];

    __device__ __forceinline__ T *at(int row, int col) {
        return elements + col * (ROWS + PAD) + col / VECTOR * PAD + row;
    }
    /* COUNT rows of one column, as the 32-bit words that the padding keeps aligned. */
    template <int COUNT> __device__ __forceinline__ void put(int row, int col, const tp_vector<T, COUNT> &x) {
        typedef typename tp_vector<T, COUNT>::Word Word;
        TP_UNROLL for (int i = 0; i < COUNT / x.SHARE; i++)((Word *)at(row, col))[i] = x.words[i];
    }
    template <int COUNT> __device__ __forceinline__ void take(int row, int col, tp_vector<T, COUNT> &x) {
        typedef typename tp_vector<T, COUNT>::Word Word;
        TP_UNROLL for (int i = 0; i < COUNT / x.SHARE; i++) x.words[i] = ((const Word *)at(row, col))[i];
    }
    static constexpr int STEP = ROWS + PAD; /* from a column to the next, within a vector */
};
