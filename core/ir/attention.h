/* The routines attention and attention_gradient. Their inputs are the arrays from TP_Q on, and their outputs those that
 * follow. */
#ifndef TP_ATTENTION_H
#define TP_ATTENTION_H

#include "ir/graph.h"

/* The arrays of a pass. The gradient of OUT has OUT's layout. STATS is the log-sum-exp of each row of scores:
 * (B, H, T, 1), float32, contiguous. */
enum { TP_Q, TP_K, TP_V, TP_OUT, TP_STATS, TP_D_OUT, TP_D_Q, TP_D_K, TP_D_V, TP_ATTENTION_ARRAYS };
enum { TP_FORWARD, TP_BACKWARD, TP_BACKWARD_REPEATABLE };
enum { TP_QKV = 3 };
enum { TP_ATTENTION_VECTOR = 8 }; /* elements in the 16 bytes that kernels load at once */

typedef struct {
    int64_t shape[4], strides[4];
} tp_extent;

/* It is hashed, so it has no padding, and what a pass does not use is zero. */
typedef struct {
    int64_t pass, dtype, causal;
    tp_extent arrays[TP_ATTENTION_ARRAYS];
} tp_attention_problem;

typedef struct {
    int64_t pass, causal;
    double scale;
    int64_t packed;          /* the gradients are one output, in which each lies like its operand */
    int64_t offsets[TP_QKV]; /* where, in elements */
} tp_attention_settings;

/* The routines of tiled attention. Each takes its inputs below, then the reads of the user's functions.
 *
 *   tiles            -> the kind of each tile, uint8 (batch or 1, heads or 1, query tiles, key tiles), flattened
 *   forward          q, k, v, tiles -> out, lse
 *   FP8              the codes of q, k and v, tiles, factors (see tp_attention_options) -> the same
 *   delta            q, k, v, tiles, out's gradient, lse -> delta
 *   query gradient   those and delta -> q's gradient; adds to each source's. See also `finds_delta`
 *   key gradient     the same -> k's gradient, v's
 *   gradient         the same -> k's gradient, v's; adds q's, unscaled, to a float32 array
 *
 * Without a mask, any tensor stands for the tiles. lse and delta are contiguous float32 (B, H, T), and a
 * source's gradient is float32 too. */
enum {
    TP_TILES_PASS,
    TP_FORWARD_PASS,
    TP_FP8_PASS,
    TP_DELTA_PASS,
    TP_QUERY_GRADIENT_PASS,
    TP_KEY_GRADIENT_PASS,
    TP_GRADIENT_PASS
};
enum { TP_TILED_KINDS = TP_QKV, TP_TILED_D_OUT, TP_TILED_LSE, TP_TILED_DELTA, TP_TILED_INPUTS };
enum { TP_TILED_FACTORS = TP_TILED_KINDS + 1 };
enum { TP_ATTENTION_TILE = 128, TP_ATTENTION_LONGEST = 1 << 29 };

typedef struct {
    const tp_lambda *functions;
    double scale;
    int pass, batch, heads, key_heads, queries, keys;
    int ahead, behind; /* how far from its own position a query may look; at most TP_ATTENTION_LONGEST */
    int run;           /* of rounded weights, in a forward pass; else 0 */
    int finds_delta;   /* a query gradient pass takes `out` in delta's place, and gives delta after q's gradient */
} tp_tiled_settings;

static inline bool tp_is_forward_pass(int pass) { return pass == TP_FORWARD_PASS || pass == TP_FP8_PASS; }
static inline bool tp_is_pass_by_keys(int pass) { return pass == TP_KEY_GRADIENT_PASS || pass == TP_GRADIENT_PASS; }

tp_extent tp_extent_of(const int64_t *shape, const int64_t *strides);
/* (B, H, T, width) over memory that is (B, T, H, width). */
tp_extent tp_extent_by_token(const int64_t *shape, int64_t width);
/* The layouts of all the arrays of a pass, given those of q, k and v. */
tp_attention_problem tp_attention_problem_of(const tp_attention_settings *settings, tp_dtype dtype,
                                             const tp_extent operands[TP_QKV]);
double tp_attention_flops(const tp_node *node);
/* Of one head. */
int64_t tp_scores_in_band(const tp_tiled_settings *settings);
/* Counts the whole band, whatever the mask hides of it. */
double tp_tiled_attention_flops(const tp_node *node);

#endif
