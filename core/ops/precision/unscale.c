/* Checking and unscaling gradients, as a composition that fuses with the rest of a step. */
#include "ops/precision/precision.h"

static tp_status check_scalar(const char *name, const tp_tensor *x, tp_device device) {
    if (!tp_given("unscale_", x)) return tp_failure();
    if (tp_numel(x) != 1)
        return tp_fail(TP_INVALID, "unscale_: %s must have one element, not shape %s", name, TP_SHAPE_TEXT(x));
    if (x->layout.stored != TP_FLOAT32)
        return tp_fail(TP_INVALID, "unscale_: %s must be float32, not %s", name, tp_dtype_name(x->layout.stored));
    if (x->layout.device != device)
        return tp_fail(TP_INVALID, "unscale_: %s must be on the gradients' device, %s, not on %s", name,
                       tp_device_name(device), tp_device_name(x->layout.device));
    return TP_OK;
}

static tp_status check_gradients(int count, tp_tensor *const *grads, int mode) {
    for (int i = 0; i < count; i++) {
        if (!tp_given("unscale_", grads[i])) return tp_failure();
        const tp_layout *layout = &grads[i]->layout, *first = &grads[0]->layout;
        if (layout->device != first->device)
            return tp_fail(TP_INVALID, "unscale_: the gradients must share a device, but are on %s and %s",
                           tp_device_name(first->device), tp_device_name(layout->device));
        if (!tp_dtype_is_float(layout->dtype))
            return tp_fail(TP_INVALID, "unscale_: gradients must be floating, not %s", tp_dtype_name(layout->dtype));
        if (mode == TP_UNSCALE_SATURATING && layout->stored != first->stored)
            return tp_fail(TP_INVALID,
                           "unscale_: in saturating mode the gradients must share a dtype, but are %s and %s",
                           tp_dtype_name(first->stored), tp_dtype_name(layout->stored));
        if (!tp_layout_distinct(layout))
            return tp_fail(TP_INVALID, "unscale_: a gradient's elements overlap, as in an expanded tensor; clone it");
    }
    return TP_OK;
}

/* What the gradient would hold after unscaling. Whatever is not finite before is not finite after. */
static tp_tensor *unscaled(tp_tensor *grad, tp_tensor *inverse) {
    tp_tensor *y = tp_binary(mul, tp_detach(grad), inverse);
    if (!y || y->layout.stored == grad->layout.stored) return y;
    tp_layout layout = tp_layout_dense(&grad->layout, grad->layout.dtype);
    layout.stored = grad->layout.stored;
    tp_tensor *narrow = tp_result(&layout);
    return tp_write(narrow, y, false) ? NULL : narrow;
}

/* The whole of tp_unscale as ordinary ops. `values` and `faults` have room for `count` tensors. */
static tp_status compose(int count, tp_tensor *const *grads, tp_tensor *found_inf, tp_tensor *inv_scale, int mode,
                         tp_tensor **values, tp_tensor **faults) {
    tp_tensor *inverse = tp_reshape(tp_detach(inv_scale), 0, NULL);
    for (int i = 0; i < count; i++) {
        values[i] = unscaled(grads[i], inverse);
        tp_tensor *fault = tp_unary(logical_not, tp_unary(isfinite, values[i]));
        fault = tp_reduce(tp_numel(grads[i]) ? TP_MAX : TP_SUM, fault, ~0U, false, TP_FLOAT32);
        TP_TRY(tp_made(faults[i] = tp_unsqueeze(fault, 0)));
    }
    tp_tensor *fault = tp_binary(ne, tp_reduce(TP_MAX, tp_cat(count, faults, 0), 1, false, -1), tp_integer(0));
    if (mode == TP_UNSCALE_SATURATING)
        fault = tp_binary(logical_or, fault, tp_flag_read(found_inf->layout.device, TP_FLAG_OVERFLOW, true));
    for (int i = 0; i < count; i++) {
        tp_tensor *grad = tp_detach(grads[i]);
        TP_TRY(
            tp_copy(grad, mode == TP_UNSCALE_IEEE ? values[i] : tp_apply(TP_OP_where, fault, grad, values[i], NULL)));
    }
    found_inf = tp_detach(found_inf);
    return tp_copy(found_inf, tp_apply(TP_OP_where, fault, tp_integer(1), found_inf, NULL));
}

tp_status tp_unscale(int count, tp_tensor *const *grads, tp_tensor *found_inf, tp_tensor *inv_scale, int mode,
                     bool *slow) {
    if (slow) *slow = false;
    if (mode != TP_UNSCALE_IEEE && mode != TP_UNSCALE_SATURATING)
        return tp_fail(TP_INVALID, "unscale_: %d is not a mode", mode);
    if (count <= 0) return TP_OK;
    if (!tp_given("unscale_", grads[0])) return tp_failure();
    TP_TRY(check_scalar("found_inf", found_inf, grads[0]->layout.device));
    TP_TRY(check_scalar("inv_scale", inv_scale, grads[0]->layout.device));
    bool eager = !tp_tracing() && !tp_conditional() && !tp_emit_observer, done = false;
    if (eager && found_inf->layout.device != TP_CPU) {
        TP_TRY(tp_unscale_by_table(count, grads, found_inf, inv_scale, mode, &done));
        if (slow) *slow = !done;
    }
    if (done) return TP_OK;
    TP_TRY(check_gradients(count, grads, mode));

    tp_tensor **lists = (tp_tensor **)tp_calloc(2 * (size_t)count, sizeof *lists);
    if (!lists) return TP_OUT_OF_MEMORY;
    size_t scope = tp_scope_begin();
    tp_fuse_begin();
    tp_status status = compose(count, grads, found_inf, inv_scale, mode, lists, lists + count);
    free((void *)lists);
    return tp_fuse_finish(scope, status);
}
