/* Ops that only make a new layout over the same storage. */
#include "ops/ops.h"

#include <inttypes.h>

static tp_tensor *linked(tp_tensor *x, const tp_layout *layout) {
    tp_tensor *y = tp_alias(x, layout);
    if (y) tp_tape_link_view(y, x);
    return y;
}

/* A view of some or all of x's elements, with its gradient rule. */
static tp_tensor *view_of(const char *op, tp_gradient_rule *rule, tp_tensor *x, tp_tape_notes notes) {
    notes.view = true;
    return tp_tape_simple(op, rule, x, linked(x, &notes.layout), &notes);
}

tp_tensor *tp_reinterpret(tp_tensor *x, tp_dtype stored, tp_dtype dtype) {
    if (!tp_given("view", x)) return NULL;
    bool nominal = dtype == TP_FLOAT32 || dtype == TP_FLOAT16 || dtype == TP_BFLOAT16;
    if (!tp_dtype_name(stored) || (stored == TP_HIF8 ? !nominal : dtype != stored))
        return tp_refuse("view: only HiF8 codes present another dtype, which is float32, float16 or bfloat16");
    if (tp_dtype_size(stored) != tp_dtype_size(x->layout.stored))
        return tp_refuse("view: %s and %s differ in width", tp_dtype_name(x->layout.stored), tp_dtype_name(stored));
    tp_layout layout = x->layout;
    layout.stored = stored;
    layout.dtype = dtype;
    return tp_alias(x, &layout);
}

/* ---- Reshaping ---- */

static tp_status reshape_gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    return tp_made(results[0] = tp_reshape(grads[0], node->inputs->layout.rank, node->inputs->layout.shape));
}

/* The row-major layout for `shape` with its -1 worked out. */
static tp_status infer(const char *op, const tp_tensor *x, int rank, const int64_t *shape, tp_layout *layout) {
    int64_t sizes[TP_MAX_RANK] = {0};
    int unknown = -1;
    for (int d = 0; d < rank && d < TP_MAX_RANK; d++) {
        if (shape[d] == -1 && unknown < 0) unknown = d;
        sizes[d] = d == unknown ? 1 : shape[d];
    }
    if (tp_layout_make(layout, rank, sizes, x->layout.dtype, x->layout.device))
        return tp_fail(TP_INVALID, "%s: %s", op, tp_last_error());
    int64_t known = tp_layout_count(layout);
    if (unknown >= 0 && known) layout->shape[unknown] = tp_numel(x) / known;
    if (tp_layout_count(layout) != tp_numel(x) || (unknown >= 0 && !known))
        return tp_fail(TP_INVALID, "%s: cannot give shape %s to a tensor of shape %s", op, tp_shape_text(rank, shape),
                       TP_SHAPE_TEXT(x));
    *layout = tp_layout_dense(layout, x->layout.dtype);
    layout->stored = x->layout.stored;
    layout->offset = x->layout.offset;
    return TP_OK;
}

/* Sets the strides that walk x's elements in order; false if a dimension would straddle a jump. */
static bool restride(const tp_tensor *x, tp_layout *layout) {
    if (tp_is_contiguous(x)) return true;
    tp_map runs = tp_map_of(&x->layout);
    int run = runs.rank - 1;
    int64_t used = 1;
    for (int d = layout->rank - 1; d >= 0; d--) {
        if (used == runs.size[run] && run > 0) run--, used = 1;
        layout->strides[d] = runs.stride[run] * used;
        used *= layout->shape[d];
        if (runs.size[run] % used) return false;
    }
    return true;
}

tp_tensor *tp_view(tp_tensor *x, int rank, const int64_t *shape) {
    tp_layout layout;
    if (!tp_given("view", x) || infer("view", x, rank, shape, &layout)) return NULL;
    if (!restride(x, &layout))
        return tp_refuse("view: shape %s with strides %s cannot be seen as %s without a copy; use reshape",
                         TP_SHAPE_TEXT(x), tp_shape_text(x->layout.rank, x->layout.strides),
                         tp_shape_text(rank, shape));
    return view_of("view", reshape_gradient, x, (tp_tape_notes){.layout = layout});
}

tp_tensor *tp_reshape(tp_tensor *x, int rank, const int64_t *shape) {
    tp_layout layout;
    if (!tp_given("reshape", x) || infer("reshape", x, rank, shape, &layout)) return NULL;
    return tp_view(restride(x, &layout) ? x : tp_clone(x), rank, layout.shape);
}

tp_tensor *tp_unsqueeze(tp_tensor *x, int dim) {
    if (!tp_given("unsqueeze", x)) return NULL;
    if (dim < 0 || dim > x->layout.rank)
        return tp_refuse("unsqueeze: the dimension is out of range for shape %s", TP_SHAPE_TEXT(x));
    int64_t shape[TP_MAX_RANK + 1];
    for (int d = 0; d <= x->layout.rank; d++) shape[d] = d == dim ? 1 : x->layout.shape[d - (d > dim)];
    return tp_view(x, x->layout.rank + 1, shape);
}

/* ---- Reordering and repeating ---- */

static tp_status permute_gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    return tp_made(results[0] = tp_permute(grads[0], node->notes.order));
}

tp_tensor *tp_permute(tp_tensor *x, const int *order) {
    if (!tp_given("permute", x)) return NULL;
    tp_tape_notes notes = {0};
    for (int d = 0; d < x->layout.rank; d++) {
        if (order[d] < 0 || order[d] >= x->layout.rank || notes.dims >> order[d] & 1)
            return tp_refuse("permute: each dimension of shape %s must appear once", TP_SHAPE_TEXT(x));
        notes.dims |= 1U << order[d];
        notes.order[order[d]] = d;
    }
    notes.layout = tp_layout_permuted(&x->layout, order);
    return view_of("permute", permute_gradient, x, notes);
}

tp_tensor *tp_transpose(tp_tensor *x, int a, int b) {
    if (!tp_given_dim("transpose", x, a) || !tp_given_dim("transpose", x, b)) return NULL;
    int order[TP_MAX_RANK];
    for (int d = 0; d < TP_MAX_RANK; d++) order[d] = d == a ? b : d == b ? a : d;
    return tp_permute(x, order);
}

tp_tensor *tp_expand(tp_tensor *x, int rank, const int64_t *shape) {
    if (!tp_given("expand", x)) return NULL;
    int64_t sizes[TP_MAX_RANK] = {0};
    int added = rank - x->layout.rank;
    for (int d = 0; d < rank && d < TP_MAX_RANK; d++)
        sizes[d] = shape[d] == -1 && added >= 0 && d >= added ? x->layout.shape[d - added] : shape[d];
    tp_layout checked, layout = x->layout;
    if (tp_layout_make(&checked, rank, sizes, layout.dtype, layout.device))
        return tp_refuse("expand: %s", tp_last_error());
    if (!tp_layout_expand(&layout, rank, sizes))
        return tp_refuse("expand: shape %s does not broadcast to %s", TP_SHAPE_TEXT(x), tp_shape_text(rank, shape));
    return view_of("expand", tp_identity_gradient, x, (tp_tape_notes){.layout = layout});
}

/* ---- Parts ---- */

static tp_layout sliced(tp_layout layout, int dim, int64_t first, int64_t length, int64_t step) {
    if (length) layout.offset += first * layout.strides[dim];
    if (length > 1) layout.strides[dim] *= step;
    layout.shape[dim] = length;
    return layout;
}

static tp_status slice_gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    const tp_tape_notes *notes = &node->notes;
    results[0] = tp_full_like(&node->inputs->layout, 0, grads[0]->layout.dtype);
    return tp_write_recorded(
        tp_slice(results[0], notes->dim, notes->first, grads[0]->layout.shape[notes->dim], notes->step), grads[0],
        false);
}

tp_tensor *tp_slice(tp_tensor *x, int dim, int64_t first, int64_t length, int64_t step) {
    if (!tp_given_dim("slice", x, dim)) return NULL;
    int64_t size = x->layout.shape[dim];
    if (step < 1) return tp_refuse("slice: the step must be positive, not %" PRId64 "; flip reverses", step);
    if (first < 0 || length < 0 || first > size || length > (size > first ? (size - first - 1) / step + 1 : 0))
        return tp_refuse("slice: the range does not fit a dimension of size %" PRId64, size);
    tp_layout layout = sliced(x->layout, dim, first, length, step);
    return view_of("slice", slice_gradient, x,
                   (tp_tape_notes){.dim = dim, .first = first, .step = step, .layout = layout});
}

tp_tensor *tp_select(tp_tensor *x, int dim, int64_t index) {
    tp_tensor *part = tp_slice(x, dim, index, 1, 1);
    if (!part) return NULL;
    int64_t shape[TP_MAX_RANK];
    for (int d = 0; d + 1 < x->layout.rank; d++) shape[d] = x->layout.shape[d + (d >= dim)];
    return tp_view(part, x->layout.rank - 1, shape);
}

/* The saved numbers are the parts' lengths. */
static tp_status split_gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    const tp_layout *whole = &node->inputs->layout;
    TP_TRY(tp_made(results[0] = tp_empty(whole->rank, whole->shape, whole->dtype, whole->device)));
    int64_t first = 0;
    for (int i = 0; i < node->output_count; i++) {
        int64_t length = tp_saved(node, i)->number.whole;
        TP_TRY(tp_write_recorded(tp_slice(results[0], node->notes.dim, first, length, 1),
                                 grads[i] ? grads[i] : tp_integer(0), true));
        first += length;
    }
    return TP_OK;
}

tp_status tp_split(tp_tensor *x, int dim, int count, const int64_t *lengths, tp_tensor **parts) {
    if (!tp_given_dim("split", x, dim)) return tp_failure();
    int64_t left = x->layout.shape[dim];
    for (int i = 0; i < count && left >= 0; i++) left = lengths[i] < 0 ? -1 : left - lengths[i];
    if (left)
        return tp_fail(TP_INVALID, "split: the lengths must add up to the dimension's size, %" PRId64,
                       x->layout.shape[dim]);
    tp_tensor **saved = tp_calloc((size_t)count, sizeof(tp_tensor *));
    tp_status status = saved ? TP_OK : TP_OUT_OF_MEMORY;
    int64_t first = 0;
    for (int i = 0; i < count && !status; first += lengths[i++]) {
        tp_layout layout = sliced(x->layout, dim, first, lengths[i], 1);
        parts[i] = linked(x, &layout);
        saved[i] = tp_integer(lengths[i]);
        if (!parts[i] || !saved[i]) status = tp_failure();
    }
    if (!status)
        status = tp_tape_record(&(tp_tape_entry){"split", split_gradient, 1, count, count, &x, parts, saved,
                                                 &(tp_tape_notes){.dim = dim, .second_order = true}});
    free(saved);
    return status;
}

tp_tensor *tp_as_strided(tp_tensor *x, int rank, const int64_t *shape, const int64_t *strides, int64_t offset) {
    tp_layout layout;
    if (!tp_given("as_strided", x) || tp_layout_make(&layout, rank, shape, x->layout.dtype, x->layout.device))
        return NULL;
    layout.stored = x->layout.stored;
    layout.offset = offset;
    int64_t room = x->storage->bytes / tp_dtype_size(layout.stored), left = offset < 0 ? -1 : room - 1 - offset;
    for (int d = 0; d < rank; d++) {
        layout.strides[d] = strides[d];
        if (strides[d] < 0) return tp_refuse("as_strided: strides must not be negative");
        if (shape[d] > 1 && left >= 0)
            left = strides[d] > left / (shape[d] - 1) ? -1 : left - strides[d] * (shape[d] - 1);
    }
    if (left < 0 && tp_layout_count(&layout))
        return tp_refuse("as_strided: shape %s with strides %s at offset %" PRId64 " leaves a storage of %" PRId64
                         " elements",
                         tp_shape_text(rank, shape), tp_shape_text(rank, strides), offset, room);
    tp_tape_notes notes = tp_strided_notes(x, &layout);
    return tp_tape_simple("as_strided", tp_strided_gradient, x, linked(x, &layout), &notes);
}
