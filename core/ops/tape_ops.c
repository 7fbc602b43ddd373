/* Hands the tape the ops that a backward pass needs. */
#include "ops/ops.h"

static tp_tensor *add(tp_tensor *a, tp_tensor *b) { return tp_binary(add, a, b); }

static tp_status add_in_place(tp_tensor *target, tp_tensor *x) {
    return tp_apply_in_place(TP_OP_add, target, x, NULL, NULL);
}

static const tp_gradient_ops OPS = {tp_full_like, tp_sum_to,    tp_cast,        tp_clone,
                                    add,          add_in_place, tp_add_to_view, tp_strided_gradient};

TP_ON_LOAD static void install(void) { tp_tape_install(&OPS); }
