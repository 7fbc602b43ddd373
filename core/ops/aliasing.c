/* Gradients through views that are written. A write through a view rewrites the history of its base; the base's other
 * views notice at their next use, and become plain strided views of the new history. */
#include "ops/ops.h"

tp_status tp_identity_gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    for (int i = 0; i < node->input_count; i++) results[i] = grads[0];
    return TP_OK;
}

/* A scratch copy of the stretch of storage from `start` to `end`, and views of it. */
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
        TP_TRY(tp_write(within(stretch, view, start), grads[0], false));
    else
        stretch = tp_scatter(stretch, 0, offsets_of(view, start, end), tp_reshape(grads[0], 1, (int64_t[]){-1}), true);
    return tp_made(results[0] = within(stretch, input, start));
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
    tp_tensor *stretch = zeroed_stretch(base, base->offset, base->offset + tp_layout_span(base));
    tp_tensor *whole = within(stretch, base, base->offset), *part = within(stretch, view, base->offset);
    TP_TRY(tp_write(whole, grads[0], false));
    TP_TRY(tp_made(results[1] = tp_clone(part)));
    results[0] = whole;
    return tp_write(part, tp_integer(0), false);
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
    if (!tp_dtype_is_float(base->layout.dtype) || !tp_numel(target) || !tp_tape_listens(2, inputs)) return TP_OK;
    tp_gradient_rule *rule = tp_layout_equal(&base->layout, &target->layout) ? overwrite_gradient : write_gradient;
    *node = tp_tape_prepare(
        &(tp_tape_entry){"copy_", rule, 2, 1, 0, inputs, &base, NULL, &(tp_tape_notes){.layout = target->layout}});
    return *node ? TP_OK : tp_failure();
}

void tp_tape_attach_write(tp_tensor *target, tp_tape_node *node) {
    if (!node) return;
    tp_tensor *base = target->base ? target->base : target;
    tp_tape_attach(node, &base);
    base->rewrites++;
}
