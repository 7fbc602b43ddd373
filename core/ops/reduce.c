/* Reductions, running sums and sorting. */
#include "compiler/lambda.h"
#include "ops/ops.h"

static const char *const NAMES[] = {"sum", "prod", "amax", "amin"};

/* A single row this long is better shared among all the device's threads than kept by one block. */
enum { LONGEST_LONE_ROW = 1 << 16 };

/* ---- Gradients ---- */

static tp_tensor *with_kept_dims(tp_tensor *y, const tp_tape_node *node) {
    const tp_layout *x = &node->inputs->layout;
    int64_t shape[TP_MAX_RANK];
    for (int d = 0; d < x->rank; d++) shape[d] = node->notes.dims >> d & 1 ? 1 : x->shape[d];
    return tp_reshape(y, x->rank, shape);
}

/* For each element, the product of the others along `dims`, which zeros hide from a division. */
static tp_tensor *product_of_others(tp_tensor *x, unsigned dims) {
    tp_dtype dtype = x ? x->layout.dtype : 0;
    tp_tensor *zeros = tp_reduce(TP_SUM, tp_binary(eq, x, tp_integer(0)), dims, true, TP_INT64);
    tp_tensor *nonzero = tp_formula("where(eq(a, 0), 1, a)", x, NULL, NULL, NULL);
    tp_tensor *rest = tp_reduce(TP_PRODUCT, nonzero, dims, true, dtype);
    if (!tp_mode.grad)
        return tp_formula("where(eq(a, 0), where(eq(b, 1), c, 0), where(eq(b, 0), c / a, 0))", x, zeros, rest, NULL);
    /* The same values, but where one other element is zero, the result keeps its derivative with respect to that. */
    tp_tensor *zero = tp_formula("where(eq(a, 0), a, 0)", x, NULL, NULL, NULL);
    tp_tensor *other = tp_binary(sub, tp_reduce(TP_SUM, zero, dims, true, dtype), zero);
    return tp_formula("where(eq(b - eq(a, 0), 0), c, where(eq(b - eq(a, 0), 1), d * c, 0)) / where(eq(a, 0), 1, a)", x,
                      zeros, rest, other);
}

static tp_status reduce_gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    const tp_layout *input = &node->inputs->layout;
    unsigned dims = node->notes.dims;
    tp_tensor *g = with_kept_dims(grads[0], node);
    if (node->notes.op == TP_SUM)
        return tp_made(results[0] = tp_expand(tp_cast(g, input->dtype), input->rank, input->shape));
    tp_dtype wide = tp_dtype_compute(input->dtype);
    tp_tensor *x = tp_cast(tp_saved(node, 0), wide);
    if (node->notes.op == TP_PRODUCT) return tp_made(results[0] = tp_binary(mul, g, product_of_others(x, dims)));
    tp_tensor *y = tp_cast(with_kept_dims(tp_saved(node, 1), node), wide); /* ties share the gradient */
    tp_tensor *hit = tp_formula("logical_or(eq(a, b), isnan(a))", x, y, NULL, NULL);
    return tp_made(results[0] =
                       tp_formula("where(a, b / c, 0)", hit, g, tp_reduce(TP_SUM, hit, dims, true, wide), NULL));
}

/* ---- Reducing ---- */

/* Orders the loop so that it walks memory: reduced dimensions last if the finest stride is theirs, else first. */
static tp_axis arrange(const tp_layout *x, unsigned dims, tp_layout *loop) {
    int by_stride[TP_MAX_RANK], order[TP_MAX_RANK], count = 0;
    tp_layout_order(x, by_stride);
    bool reduced_last = true;
    for (int i = 0; i < x->rank; i++)
        if (x->shape[by_stride[i]] > 1 && x->strides[by_stride[i]]) reduced_last = dims >> by_stride[i] & 1;
    for (int half = 0; half < 2; half++) {
        bool reduced = half == reduced_last;
        for (int i = 0; i < x->rank; i++) {
            int d = reduced ? by_stride[i] : i;
            if ((dims >> d & 1) == reduced) order[count++] = d;
        }
    }
    *loop = tp_layout_permuted(x, order);
    return reduced_last ? TP_PER_ROW : TP_PER_COLUMN;
}

static tp_status emit_reduction(int reducer, tp_tensor *x, unsigned dims, bool keepdim, tp_tensor *y) {
    int64_t results = tp_numel(y), count = tp_numel(x);
    if (!results) return TP_OK;
    if (!count && reducer >= TP_MAX)
        return tp_fail(TP_INVALID, "%s: no elements to choose from in shape %s", NAMES[reducer], TP_SHAPE_TEXT(x));
    if (!count) return tp_write(y, tp_integer(reducer == TP_PRODUCT), false);
    if (count == results) return tp_write(y, tp_reshape(tp_detach(x), y->layout.rank, y->layout.shape), false);

    tp_layout loop;
    tp_axis axis = arrange(&x->layout, dims, &loop);
    if (results == 1 && (!keepdim || count > LONGEST_LONE_ROW)) axis = TP_TOTAL;
    tp_operand operands[] = {tp_operand_of(x, &loop), tp_operand_of(y, &y->layout)};
    tp_dtype compute = tp_dtype_compute(tp_dtype_promote(x->layout.dtype, y->layout.dtype));
    tp_node node = {TP_REDUCE,
                    reducer,
                    compute,
                    count,
                    axis == TP_PER_COLUMN ? results : count / results,
                    .axis = axis,
                    .input_count = 1,
                    .output_count = 1,
                    .operands = operands};
    return tp_emit(x->layout.device, &node);
}

static tp_dtype default_dtype(int reducer, tp_dtype dtype) {
    if (reducer >= TP_MAX) return dtype;
    if (!tp_dtype_is_float(dtype)) return TP_INT64;
    return tp_mode.autocast >= 0 ? tp_dtype_compute(dtype) : dtype;
}

static tp_tensor *reduce(int reducer, tp_tensor *x, unsigned dims, bool keepdim, tp_dtype dtype) {
    if (!tp_given(NAMES[reducer], x)) return NULL;
    int64_t shape[TP_MAX_RANK];
    int rank = 0;
    for (int d = 0; d < x->layout.rank; d++)
        if (keepdim || !(dims >> d & 1)) shape[rank++] = dims >> d & 1 ? 1 : x->layout.shape[d];
    tp_layout layout;
    if (tp_layout_make(&layout, rank, shape, dtype < 0 ? default_dtype(reducer, x->layout.dtype) : dtype,
                       x->layout.device))
        return NULL;
    if (tp_dtype_is_float(x->layout.dtype) && !tp_dtype_is_float(layout.dtype)) x = tp_cast(x, layout.dtype);
    tp_tensor *y = x ? tp_result(&layout) : NULL;
    if (!y || emit_reduction(reducer, x, dims, keepdim, y)) return NULL;
    int saved_count = reducer == TP_SUM ? 0 : reducer == TP_PRODUCT ? 1 : 2;
    tp_tape_entry entry = {NAMES[reducer],
                           reduce_gradient,
                           1,
                           1,
                           saved_count,
                           &x,
                           &y,
                           (tp_tensor *[]){x, y},
                           &(tp_tape_notes){.op = reducer, .dims = dims, .second_order = true}};
    return tp_tape_record(&entry) ? NULL : y;
}

tp_tensor *tp_reduce(int reducer, tp_tensor *x, unsigned dims, bool keepdim, tp_dtype dtype) {
    if (reducer < 0 || reducer >= TP_LENGTH(NAMES)) return tp_refuse("%d is not a reducer", reducer);
    /* A lambda's one element stands for many, so reducing it alone would give another result. */
    if (x && tp_lambda_owns(x->storage)) return tp_refuse("%s is not an op on single elements", NAMES[reducer]);
    return reduce(reducer, x, dims, keepdim, dtype);
}

tp_tensor *tp_sum_to(tp_tensor *x, const tp_layout *like) {
    if (!x) return NULL;
    if (tp_layout_same_shape(&x->layout, like)) return tp_cast(x, like->dtype);
    tp_layout shape = x->layout; /* a formula need not use every operand, so it may also be smaller than `like` */
    tp_layout_broadcast(&shape, like);
    int added = shape.rank - like->rank;
    unsigned dims = 0;
    for (int d = 0; d < shape.rank; d++) dims |= (unsigned)(d < added || like->shape[d - added] != shape.shape[d]) << d;
    return tp_reshape(reduce(TP_SUM, tp_expand(x, shape.rank, shape.shape), dims, false, like->dtype), like->rank,
                      like->shape);
}

/* ---- Routines along a dimension ---- */

/* Runs `routine` on a row-major copy of `x` in its compute dtype, seen as `shape`, and gives the result x's shape. */
static tp_tensor *along(const tp_routine *routine, tp_tensor *x, tp_dtype compute, const tp_layout *shape,
                        const tp_argsort_settings *settings) {
    tp_tensor *input = tp_view(tp_contiguous(tp_cast(tp_detach(x), compute)), shape->rank, shape->shape);
    tp_layout layout = tp_layout_dense(shape, shape->dtype);
    tp_tensor *y = input ? tp_result(&layout) : NULL;
    if (!y || (tp_numel(y) && tp_emit_call(&(tp_call_request){routine, 1, 1, &input, &y, settings,
                                                              settings ? sizeof *settings : 0, 0})))
        return NULL;
    layout = tp_layout_dense(&x->layout, shape->dtype);
    return tp_alias(y, &layout);
}

static tp_status cumsum_gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    unsigned dims = 1U << node->notes.dim;
    return tp_made(results[0] = tp_flip(tp_cumsum(tp_flip(grads[0], dims), node->notes.dim), dims));
}

tp_tensor *tp_cumsum(tp_tensor *x, int dim) {
    if (!tp_given_dim("cumsum", x, dim)) return NULL;
    tp_dtype dtype = default_dtype(TP_SUM, x->layout.dtype), compute = tp_dtype_compute(dtype);
    tp_layout shape = {x->layout.device, compute, .rank = 3, .shape = {1, 1, 1}};
    for (int d = 0; d < x->layout.rank; d++) shape.shape[(d >= dim) + (d > dim)] *= x->layout.shape[d];
    tp_tensor *y = tp_cast(along(tp_backend_of(shape.device)->cumsum, x, compute, &shape, NULL), dtype);
    return tp_tape_simple("cumsum", cumsum_gradient, x, y, &(tp_tape_notes){.dim = dim});
}

tp_tensor *tp_argsort(tp_tensor *x, int dim, bool descending) {
    if (!tp_given_dim("sort", x, dim)) return NULL;
    int last = x->layout.rank - 1;
    int64_t cols = x->layout.shape[dim];
    tp_layout shape = {x->layout.device, TP_INT64, .rank = 2, .shape = {cols ? tp_numel(x) / cols : 0, cols}};
    tp_tensor *order = along(tp_backend_of(shape.device)->argsort, tp_transpose(x, dim, last),
                             tp_dtype_compute(x->layout.dtype), &shape, &(tp_argsort_settings){descending});
    return tp_transpose(order, dim, last);
}
