/* What C for the block schedule includes; core/compiler/blocks.h explains its terms. Arrays hold a whole strip of a
 * line, so every run lies within one. The loops over a tree's levels are unrolled, which makes each level's sizes
 * constants that the compiler can vectorise for. */
#include "strips.h"

#define TP_EACH(j, count) _Pragma("omp simd") for (int j = 0; j < (count); j++)
#define TP_EACH_LEVEL(half, run) _Pragma("GCC unroll 8") for (int half = 1; half < (run); half *= 2)

#define TP_SPREAD(to, from, count, times)                                                                              \
    for (int i = 0; i < (count); i++) TP_EACH(j, times)(to)[i * (times) + j] = (from)[i]

/* Past the `filled` entries that a strip at the matrix's edge has, it repeats them. */
#define TP_FILL_OUT(array, filled, count)                                                                              \
    for (int j = (filled); j < (count); j++) (array)[j] = (array)[j - (filled)]

/* Folds each `run` entries as a tree of neighbours, as a GPU does. The results come first in the array. */
#define TP_FOLD_RUNS(type, array, lanes, grain, run, fold)                                                             \
    TP_EACH_LEVEL(half, run) {                                                                                         \
        type halves[(lanes) / (grain) / 2];                                                                            \
        TP_EACH(j, (lanes) / (grain) / 2 / half) halves[j] = fold((array)[2 * j], (array)[2 * j + 1]);                 \
        TP_EACH(j, (lanes) / (grain) / 2 / half)(array)[j] = halves[j];                                                \
    }

#define TP_HADAMARD(type, array, lanes, run)                                                                           \
    TP_EACH_LEVEL(half, run) for (int first = 0; first < (lanes); first += 2 * half) {                                 \
        for (int j = first; j < first + half; j++) {                                                                   \
            const type low = (array)[j], high = (array)[j + half];                                                     \
            (array)[j] = low + high, (array)[j + half] = low - high;                                                   \
        }                                                                                                              \
    }
