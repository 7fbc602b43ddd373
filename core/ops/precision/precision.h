/* Low-precision ops: rounding to formats, scaled products, loss scaling and anomaly mode. They are written in the ops
 * of ops/, and may use those and everything below them. */
#ifndef TP_PRECISION_H
#define TP_PRECISION_H

#include "ops/ops.h"

/* tp_unscale for eager code on a GPU: one launch, or two when saturating. It sets `done` if it did the work, for which
 * every gradient must have 16 bits or more and no gaps between its elements. */
tp_status tp_unscale_by_table(int count, tp_tensor *const *grads, tp_tensor *found_inf, tp_tensor *inv_scale, int mode,
                              bool *done);

#endif
