/* What the files of this folder share. */
#ifndef TP_PRECISION_H
#define TP_PRECISION_H

#include "ops/ops.h"

/* tp_unscale for eager code on a GPU: one launch, or two when saturating. It sets `done` if it can serve, which takes
 * valid gradients of 16 bits or more that each fill a stretch of memory. */
tp_status tp_unscale_at_once(int count, tp_tensor *const *grads, tp_tensor *found_inf, tp_tensor *inv_scale, int mode,
                             bool *done);

#endif
