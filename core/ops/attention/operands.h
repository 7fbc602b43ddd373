/* Fused attention as ops: plain.c calls the backend's library, and tiled.c our own kernels. This is what they share.
 * `operands` are q, k and v. */
#ifndef TP_ATTENTION_OPERANDS_H
#define TP_ATTENTION_OPERANDS_H

#include "ops/ops.h"

tp_status tp_attention_check(tp_tensor *const *operands, double scale);
/* Why no fused kernel fits, as far as that is known without asking the backend; or NULL. */
const char *tp_attention_obstacle(tp_tensor *const *operands, double scale);

tp_tensor *tp_attention_result(const tp_extent *extent, tp_dtype dtype, tp_device device);
/* Whether kernels can read `x` where it lies. If not, they can read its copy. */
bool tp_attention_can_read(const tp_tensor *x);
tp_tensor *tp_attention_copy(tp_tensor *x);
/* The contiguous tensor that q, k and v cover exactly once, or NULL. */
tp_tensor *tp_attention_packed_base(tp_tensor *const *operands);
/* `x` itself if kernels can read it, and else a copy. */
tp_tensor *tp_attention_readable(tp_tensor *x);
/* Fails unless all these are there, and on the device of `q`. */
tp_status tp_attention_check_beside(const tp_tensor *q, int count, tp_tensor *const *tensors);

#endif
