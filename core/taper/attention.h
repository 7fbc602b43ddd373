/* Fused attention on a GPU. */

/* softmax(scale * q k^T) v without storing the scores, for q (B, H, T, D), k (B, G, S, D) and v (B, G, S, E), where G
 * divides H. With `causal`, query i sees keys 0 to i. The result is (B, H, T, E), laid out as (B, T, H, E).
 *
 * Fails with TP_UNAVAILABLE, and says why, where there is no fused kernel for the device, dtype or sizes.
 * When q, k and v are views that tile one tensor, their gradients go straight into that tensor's. */
tp_tensor *tp_fused_attention(tp_tensor *q, tp_tensor *k, tp_tensor *v, bool causal, double scale);

/* The parameters of attention's lambda: four int32 positions, then a score and its gradient in float32. */
enum { TP_GIVEN_BATCH, TP_GIVEN_HEAD, TP_GIVEN_QUERY, TP_GIVEN_KEY, TP_GIVEN_SCORE, TP_GIVEN_GRADIENT };
/* Its results, each optional: whether the key is visible; the factor of its weight; the new score, and the old one's
 * gradient; a rounded probability, from the last two parameters as the probability and the largest of its run; and for
 * each source a position in it, and what that element's gradient gains. */
enum { TP_USER_MASK, TP_USER_DROPOUT, TP_USER_SCORE, TP_USER_SCORE_GRADIENT, TP_USER_ROUNDING, TP_USER_SOURCES };

typedef struct {
    bool causal;
    int64_t window; /* query - key must be below it; 0 for none */
    double scale;
    const tp_lambda *functions;
    int read_count, source_count;
    tp_tensor *const *reads, *const *sources; /* from tp_lambda_end and tp_lambda_cut */
    int run;                                  /* with TP_USER_ROUNDING: 1, 8, 16, 32 or 64 keys */
    /* NULL, or four contiguous tensors with which the forward pass runs on FP8 tensor cores, and rounds the weights to
     * e4m3. The first three are e4m3, with S padded by zeros to a multiple of 16: q; k, whose key 4c + 2h + e of every
     * 16 lies at 8h + 2c + e; and v as (B, G, E, S). The last is three float32: a factor of the scores, one of the
     * output, and the logarithm to base 2 of the weights' scale. D and E are at most 128, and 16 divides D. */
    tp_tensor *const *fp8;
} tp_attention_options;

/* Attention as tp_fused_attention has it, in Taper's own kernels for Hopper, with the user's functions inside them.
 * `results` receives the output, and the float32 log-sum-exp (B, H, T) of each row of scores. Both have gradients. */
tp_status tp_tiled_attention(tp_tensor *q, tp_tensor *k, tp_tensor *v, const tp_attention_options *options,
                             tp_tensor **results);
/* TP_UNAVAILABLE, with the reason, if those kernels cannot serve these operands. */
tp_status tp_tiled_attention_check(tp_tensor *q, tp_tensor *k, tp_tensor *v, double scale);
