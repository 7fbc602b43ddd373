/* Fused attention on a GPU. */

/* softmax(scale * q k^T) v without storing the scores, for q (B, H, T, D), k (B, G, S, D) and v (B, G, S, E), where G
 * divides H. With `causal`, query i sees keys 0 to i. The result is (B, H, T, E), laid out as (B, T, H, E).
 *
 * Fails with TP_UNAVAILABLE, and says why, where there is no fused kernel for the device, dtype or sizes.
 * When q, k and v are views that tile one tensor, their gradients go straight into that tensor's. */
tp_tensor *tp_fused_attention(tp_tensor *q, tp_tensor *k, tp_tensor *v, bool causal, double scale);
