/* What generated C includes. A function handles one block: some rows, and of each a run of columns in strips. */
#include <math.h>

#include "dtypes.h"
#include "float8.h"
#include "scalar.h"

#include "formats.h"

#define TP_GLOBAL(type, word) ((type *)(word))

enum { TP_STRIP = 256, TP_LANES = 16 };

/* Folds the first `count` values of `strip` into `total`, in an order that depends on `count` alone. The loop over
 * `first` is not unrolled: that is slow to compile, and no faster to run. */
#define TP_FOLD_STRIP(type, fold, identity, total, strip, count)                                                       \
    do {                                                                                                               \
        type lanes[TP_LANES];                                                                                          \
        for (int j = (count); j % TP_LANES; j++) (strip)[j] = identity;                                                \
        for (int j = 0; j < TP_LANES; j++) lanes[j] = (strip)[j];                                                      \
        _Pragma("GCC unroll 1") for (int first = TP_LANES; first < (count); first += TP_LANES)                         \
            _Pragma("omp simd") for (int j = 0; j < TP_LANES; j++) lanes[j] = fold(lanes[j], (strip)[first + j]);      \
        for (int j = 0; j < 8; j++) lanes[j] = fold(lanes[j], lanes[j + 8]);                                           \
        for (int j = 0; j < 4; j++) lanes[j] = fold(lanes[j], lanes[j + 4]);                                           \
        (total) = fold(total, fold(fold(lanes[0], lanes[2]), fold(lanes[1], lanes[3])));                               \
    } while (0)

/* Hands the flags that a block raised to the device. Blocks keep their own, so that their loops can vectorise. */
TP_INLINE void tp_publish_flags(const tp_long *raised, tp_long *device) {
    if (raised[TP_AT_OVERFLOW]) device[TP_AT_OVERFLOW] = 1;
    if (raised[TP_AT_BAD_INDEX]) tp_raise(raised[TP_AT_INDEX_VALUE], raised[TP_AT_INDEX_LIMIT], device);
}
