/* Gradients through views that are written. A write through a view rewrites the history of its base; the base's other
 * views notice at their next use, and become plain strided views of the new history. */
#include "ops/ops.h"

tp_status tp_identity_gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    for (int i = 0; i < node->input_count; i++) results[i] = grads[0];
    return TP_OK;
}

/* Zeros that stand for the storage from `start` to `end`. `within` makes views of them. */
static tp_tensor *zeroed_stretch(const tp_layout *like, int64_t start, int64_t end) {
    return tp_full(1, (int64_t[]){end - start}, tp_integer(0), like->dtype, like->device);
}

static tp_tensor *within(tp_tensor *stretch, const tp_layout *layout, int64_t start) {
    return tp_as_strided(stretch, layout->rank, layout->shape, layout->strides, layout->offset - start);
}

/* The storage offset of each element, flattened. */
static tp_tensor *offsets_of(const tp_layout *layout, int64_t start, int64_t end) {
    return tp_reshape(within(tp_iota(end - start, layout->device), layout, start), 1, (int64_t[]){-1});
}

tp_status tp_strided_gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    const tp_layout *input = &node->inputs->layout, *view = &node->notes.layout;
    if (!tp_layout_count(view) || !tp_layout_count(input))
        return tp_made(results[0] = tp_full_like(input, 0, input->dtype));
    if (!tp_layout_distinct(input))
        return tp_fail(TP_INVALID, "%s: no gradient for a tensor whose elements overlap; call contiguous first",
                       node->name);
    int64_t start = tp_min(input->offset, view->offset);
    int64_t end = tp_max(input->offset + tp_layout_span(input), view->offset + tp_layout_span(view));
    tp_tensor *stretch = zeroed_stretch(input, start, end);
    if (tp_layout_distinct(view))
        TP_TRY(tp_write_recorded(within(stretch, view, start), grads[0], false));
    else
        stretch = tp_scatter(stretch, 0, offsets_of(view, start, end), tp_reshape(grads[0], 1, (int64_t[]){-1}), true);
    return tp_made(results[0] = within(stretch, input, start));
}

/* A tensor with the values of `grad` (NULL: zeros) and the strides of `like`, which the caller may write: `grad` itself
 * if the pass alone holds it. In a graph it is a copy, which the planner turns into a write in place. */
static tp_tensor *writable(tp_tensor *grad, const tp_layout *like) {
    tp_layout wanted = *like;
    wanted.offset = 0;
    wanted.stored = like->dtype;
    if (grad && !tp_mode.grad && grad->references == 1 && grad->storage->references == 1 && !grad->storage->release &&
        tp_layout_equal(&grad->layout, &wanted))
        return grad;
    tp_tensor *copy = within(zeroed_stretch(like, 0, tp_layout_span(like)), &wanted, 0);
    return grad && tp_write_recorded(copy, grad, false) ? NULL : copy;
}

tp_tensor *tp_add_to_view(tp_tensor *total, const tp_layout *whole, const tp_layout *view, tp_tensor *grad) {
    tp_tensor *sum = writable(total, whole), *part = within(sum, view, whole->offset);
    return tp_write(part, total ? tp_binary(add, part, grad) : grad, false) ? NULL : sum;
}

static tp_status check_write(tp_tensor *target, tp_tensor *source) {
    const tp_tensor *base = target->base ? target->base : target;
    if (!tp_tape_listens(2, (tp_tensor *[]){target, source})) return TP_OK;
    if (base->wants_grad && !base->history.node)
        return tp_fail(TP_INVALID,
                       "an in-place op cannot change a leaf tensor that requires gradients, or a view of one; "
                       "use tp.no_grad");
    if (tp_tracing() && !base->traced && tp_dtype_is_float(base->layout.dtype))
        return tp_fail(TP_INVALID,
                       "a compiled function cannot leave history in a captured tensor; write a detached value");
    if (!tp_layout_distinct(&base->layout))
        return tp_fail(TP_INVALID, "an in-place op has no gradient through a tensor whose elements overlap");
    return TP_OK;
}

/* Inputs: the base as it was, and the source. The notes hold the view that was written. */
static tp_status write_gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    const tp_layout *base = &node->inputs->layout, *view = &node->notes.layout;
    results[0] = writable(grads[0], base);
    tp_tensor *part = within(results[0], view, base->offset);
    TP_TRY(tp_made(results[1] = tp_clone(part)));
    return tp_write_recorded(part, tp_integer(0), false);
}

/* The target's old history gets zeros rather than nothing, so that its leaves still get a gradient. */
static tp_status overwrite_gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    results[1] = grads[0];
    return tp_wanted(node, 0) ? tp_made(results[0] = tp_full_like(&grads[0]->layout, 0, grads[0]->layout.dtype))
                              : TP_OK;
}

tp_status tp_tape_prepare_write(tp_tensor *target, tp_tensor *source, tp_tape_node **node) {
    *node = NULL;
    TP_TRY(check_write(target, source));
    tp_tensor *base = target->base ? target->base : target, *inputs[] = {base, source};
    bool whole = tp_layout_equal(&base->layout, &target->layout);
    if (!tp_dtype_is_float(base->layout.dtype) || !(whole || tp_numel(target)) || !tp_tape_listens(2, inputs))
        return TP_OK;
    tp_gradient_rule *rule = whole ? overwrite_gradient : write_gradient;
    tp_tape_notes notes = {.layout = target->layout, .second_order = true};
    *node = tp_tape_prepare(&(tp_tape_entry){"copy_", rule, 2, 1, 0, inputs, &base, NULL, &notes});
    return *node ? TP_OK : tp_failure();
}

void tp_tape_attach_write(tp_tensor *target, tp_tape_node *node) {
    if (!node) return;
    tp_tensor *base = target->base ? target->base : target;
    tp_tape_attach(node, &base);
    base->rewrites++;
}

tp_status tp_write_recorded(tp_tensor *target, tp_tensor *source, bool disjoint) {
    if (!target || !source) return tp_failure();
    tp_tape_node *node;
    TP_TRY(tp_tape_prepare_write(target, source, &node));
    tp_status status = tp_write(target, source, disjoint);
    if (status) return tp_tape_release(node), status;
    tp_tape_attach_write(target, node);
    return TP_OK;
}
