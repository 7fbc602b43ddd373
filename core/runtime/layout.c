/* Arithmetic on shapes and strides. */
#include "runtime/tensor.h"

/* Keeps every byte offset far from overflow. */
static const int64_t MOST_ELEMENTS = (int64_t)1 << 56;

tp_status tp_layout_make(tp_layout *layout, int rank, const int64_t *shape, tp_dtype dtype, tp_device device) {
    if (rank < 0 || rank > TP_MAX_RANK)
        return tp_fail(TP_INVALID, "a tensor has at most %d dimensions, not %d", TP_MAX_RANK, rank);
    if (!tp_dtype_name(dtype) || dtype == TP_HIF8) return tp_fail(TP_INVALID, "%d is not a dtype of tensors", dtype);
    tp_layout made = {.device = device, .rank = rank};
    int64_t count = 1;
    for (int d = 0; d < rank; d++) {
        if (shape[d] < 0) return tp_fail(TP_INVALID, "shape %s has a negative size", tp_shape_text(rank, shape));
        if (__builtin_mul_overflow(count, tp_max(shape[d], 1), &count) || count > MOST_ELEMENTS)
            return tp_fail(TP_INVALID, "shape %s has too many elements", tp_shape_text(rank, shape));
        made.shape[d] = shape[d];
    }
    *layout = tp_layout_dense(&made, dtype);
    return TP_OK;
}

tp_layout tp_layout_dense(const tp_layout *like, tp_dtype dtype) {
    tp_layout dense = {.device = like->device, .dtype = dtype, .stored = dtype, .rank = like->rank};
    int64_t stride = 1;
    for (int d = like->rank - 1; d >= 0; d--) {
        dense.shape[d] = like->shape[d];
        dense.strides[d] = stride;
        stride *= tp_max(like->shape[d], 1);
    }
    return dense;
}

int64_t tp_layout_count(const tp_layout *layout) {
    int64_t count = 1;
    for (int d = 0; d < layout->rank; d++) count *= layout->shape[d];
    return count;
}

int64_t tp_layout_span(const tp_layout *layout) {
    int64_t span = 1;
    for (int d = 0; d < layout->rank; d++) {
        if (!layout->shape[d]) return 0;
        span += (layout->shape[d] - 1) * layout->strides[d];
    }
    return span;
}

bool tp_layout_addressable(const tp_layout *layout) {
    double last = (double)layout->offset;
    for (int d = 0; d < layout->rank; d++) last += (double)tp_max(layout->shape[d] - 1, 0) * (double)layout->strides[d];
    return layout->offset >= 0 && last < (double)MOST_ELEMENTS;
}

bool tp_layout_contiguous(const tp_layout *layout) {
    int64_t stride = 1;
    for (int d = layout->rank - 1; d >= 0; d--) {
        if (layout->shape[d] != 1 && layout->strides[d] != stride) return tp_layout_count(layout) == 0;
        stride *= layout->shape[d];
    }
    return true;
}

void tp_layout_order(const tp_layout *layout, int order[TP_MAX_RANK]) {
    for (int d = 0; d < layout->rank; d++) {
        int at = d;
        for (; at > 0 && layout->strides[order[at - 1]] < layout->strides[d]; at--) order[at] = order[at - 1];
        order[at] = d;
    }
}

tp_layout tp_layout_permuted(const tp_layout *layout, const int *order) {
    tp_layout permuted = *layout;
    for (int d = 0; d < layout->rank; d++) {
        permuted.shape[d] = layout->shape[order[d]];
        permuted.strides[d] = layout->strides[order[d]];
    }
    return permuted;
}

bool tp_layout_distinct(const tp_layout *layout) {
    int order[TP_MAX_RANK];
    tp_layout_order(layout, order);
    int64_t span = 1;
    for (int i = layout->rank - 1; i >= 0; i--) {
        int64_t size = layout->shape[order[i]], stride = layout->strides[order[i]];
        if (size > 1 && stride < span) return tp_layout_count(layout) == 0;
        span += (size - 1) * stride;
    }
    return true;
}

bool tp_layout_same_shape(const tp_layout *a, const tp_layout *b) {
    return a->rank == b->rank && !memcmp(a->shape, b->shape, (size_t)a->rank * sizeof *a->shape);
}

bool tp_layout_equal(const tp_layout *a, const tp_layout *b) {
    return a->device == b->device && a->dtype == b->dtype && a->stored == b->stored && a->offset == b->offset &&
           tp_layout_same_shape(a, b) && !memcmp(a->strides, b->strides, (size_t)a->rank * sizeof *a->strides);
}

bool tp_layout_broadcast(tp_layout *shape, const tp_layout *other) {
    int rank = (int)tp_max(shape->rank, other->rank);
    int64_t sizes[TP_MAX_RANK];
    for (int back = 1; back <= rank; back++) {
        int64_t a = back <= shape->rank ? shape->shape[shape->rank - back] : 1;
        int64_t b = back <= other->rank ? other->shape[other->rank - back] : 1;
        if (a != b && a != 1 && b != 1) return false;
        sizes[rank - back] = a == 1 ? b : a;
    }
    shape->rank = rank;
    memcpy(shape->shape, sizes, (size_t)rank * sizeof *sizes);
    return true;
}

bool tp_layout_expand(tp_layout *layout, int rank, const int64_t *shape) {
    int added = rank - layout->rank;
    if (added < 0) return false;
    for (int d = 0; d < layout->rank; d++)
        if (layout->shape[d] != 1 && layout->shape[d] != shape[d + added]) return false;
    for (int d = rank - 1; d >= 0; d--) {
        layout->strides[d] = d >= added && layout->shape[d - added] == shape[d] ? layout->strides[d - added] : 0;
        layout->shape[d] = shape[d];
    }
    layout->rank = rank;
    return true;
}
