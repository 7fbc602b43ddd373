/* The user's functions, which core/backends/cuda/attention/source.c defines where they are given. `w` is the argument's
 * `words`, and a bad index is noted in `flags`. */
#include "attention/arguments.h"

struct Position {
    int batch, head, query, key;
};

#define TP_READ(type, address, offset) __ldg((const type *)(address) + (offset))
#define TP_USER __device__ __forceinline__
#define TP_AT_POSITION const tp_long *w, tp_long *flags, Position at

TP_USER int user_mask(TP_AT_POSITION);
TP_USER float user_dropout(TP_AT_POSITION); /* the factor of a weight */
TP_USER float user_score(TP_AT_POSITION, float score);
TP_USER float user_score_gradient(TP_AT_POSITION, float score, float gradient);
TP_USER float user_rounding(TP_AT_POSITION, float probability, float amax);

/* The element that the score function read from a tensor that needs a gradient, and what that gradient gains. */
template <int SOURCE> TP_USER tp_long user_source_position(TP_AT_POSITION, float score);
template <int SOURCE> TP_USER float user_source_gradient(TP_AT_POSITION, float score, float gradient);
