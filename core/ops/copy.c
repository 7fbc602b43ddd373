/* Ops that move elements: casts, clones, writes and concatenation. */
#include "ops/ops.h"

/* The open conditions. Each flag is a bool scalar: its own condition and all those before it. */
typedef struct {
    tp_tensor *flag; /* counted */
    int suspensions;
    int64_t trace;
} Condition;

static TP_ARRAY(Condition) conditions;

static tp_tensor *condition(void) {
    const Condition *last = conditions.count ? &conditions.at[conditions.count - 1] : NULL;
    return last && last->suspensions == tp_suspensions() && last->trace == tp_trace_id() ? last->flag : NULL;
}

bool tp_conditional(void) { return condition(); }

tp_status tp_when_begin(tp_tensor *flag) {
    if (!tp_given("when", flag)) return tp_failure();
    if (tp_numel(flag) != 1)
        return tp_fail(TP_INVALID, "when: the flag must have one element, not shape %s", TP_SHAPE_TEXT(flag));
    flag = tp_binary(logical_and, tp_reshape(flag, 0, NULL), condition() ? condition() : tp_integer(1));
    if (!flag || !TP_PUSH(conditions, (Condition){flag, tp_suspensions(), tp_trace_id()})) return tp_failure();
    tp_record_condition(tp_retain(flag));
    return TP_OK;
}

void tp_when_end(void) {
    if (conditions.count) tp_release(conditions.at[--conditions.count].flag);
}

/* ---- Writes ---- */

tp_status tp_emit_copy(tp_tensor *target, const tp_layout *layout, tp_operand source, bool disjoint) {
    tp_operand operands[] = {source, tp_operand_of(target, layout)};
    tp_node node = {TP_MAP,
                    TP_OP_copy,
                    tp_dtype_compute(source.dtype),
                    tp_numel(target),
                    .cast = source.dtype != layout->stored,
                    .disjoint = disjoint,
                    .input_count = 1,
                    .output_count = 1,
                    .operands = operands};
    return node.count ? tp_emit(layout->device, &node) : TP_OK;
}

/* Loops in the order of the target's memory, so that writes are sequential. */
tp_status tp_write(tp_tensor *target, tp_tensor *source, bool disjoint) {
    if (!target || !source) return tp_failure();
    tp_layout from = source->layout;
    while (from.rank > target->layout.rank && from.shape[0] == 1) {
        from.rank--;
        memmove(from.shape, from.shape + 1, (size_t)from.rank * sizeof *from.shape);
        memmove(from.strides, from.strides + 1, (size_t)from.rank * sizeof *from.strides);
    }
    if (!tp_layout_expand(&from, target->layout.rank, target->layout.shape))
        return tp_fail(TP_INVALID, "copy_: shape %s does not broadcast to %s", TP_SHAPE_TEXT(source),
                       TP_SHAPE_TEXT(target));
    int order[TP_MAX_RANK];
    tp_layout_order(&target->layout, order);
    from = tp_layout_permuted(&from, order);
    tp_layout to = tp_layout_permuted(&target->layout, order);
    return tp_emit_copy(target, &to, tp_operand_of(source, &from), disjoint);
}

static tp_status write_values(tp_tensor *target, tp_tensor *source) {
    if (source->storage != target->storage) return tp_write(target, source, false);
    size_t scope = tp_scope_begin(); /* a graph reads the old values however the two overlap */
    tp_fuse_begin();
    return tp_fuse_finish(scope, tp_write(target, source, false));
}

/* `source` where the condition holds, else what the target has. */
static tp_tensor *conditional(tp_tensor *target, tp_tensor *source) {
    if (source->storage && source->layout.dtype != target->layout.dtype && target->layout.stored != TP_HIF8)
        source = tp_cast(source, target->layout.dtype);
    source = tp_apply(TP_OP_where, tp_to_device(condition(), target->layout.device), source, target, NULL);
    tp_record_condition(condition());
    return source;
}

tp_status tp_copy(tp_tensor *target, tp_tensor *source) {
    if (!tp_given("copy_", target) || !source) return tp_failure();
    if (!tp_layout_distinct(&target->layout))
        return tp_fail(TP_INVALID,
                       "copy_: cannot write a tensor whose elements overlap, such as an expanded one; clone it first");
    TP_TRY(tp_check_number("copy_", target->layout.stored, source));
    if (source->storage) source = tp_to_device(source, target->layout.device);
    if (source && condition()) source = conditional(target, source);
    if (!source) return tp_failure();
    tp_tape_node *node;
    TP_TRY(tp_tape_prepare_write(target, source, &node));
    tp_status status = write_values(target, source);
    if (status) return tp_tape_release(node), status;
    target->storage->writes++;
    tp_tape_attach_write(target, node);
    return TP_OK;
}

/* ---- Copies ---- */

static tp_tensor *copy_as(const char *op, tp_tensor *x, const tp_layout *layout) {
    tp_tensor *y = tp_result(layout);
    return !y || tp_write(y, x, false) ? NULL : tp_tape_simple(op, tp_identity_gradient, x, y, NULL);
}

/* A transposed matrix stays transposed, as in PyTorch, so a product can read it without another copy. */
tp_tensor *tp_cast(tp_tensor *x, tp_dtype dtype) {
    tp_layout layout;
    if (!tp_given("to", x) || tp_layout_make(&layout, x->layout.rank, x->layout.shape, dtype, x->layout.device))
        return NULL;
    if (x->layout.stored == dtype) return x;
    if (!tp_is_contiguous(x) && tp_layout_span(&x->layout) == tp_numel(x) && tp_layout_distinct(&x->layout))
        memcpy(layout.strides, x->layout.strides, sizeof layout.strides);
    return copy_as("to", x, &layout);
}

tp_tensor *tp_clone(tp_tensor *x) {
    if (!tp_given("clone", x)) return NULL;
    tp_layout layout = tp_layout_dense(&x->layout, x->layout.dtype);
    layout.stored = x->layout.stored;
    return copy_as("clone", x, &layout);
}

tp_tensor *tp_contiguous(tp_tensor *x) {
    return !tp_given("contiguous", x) ? NULL : tp_is_contiguous(x) ? x : tp_clone(x);
}

static tp_status flip_gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    return tp_made(results[0] = tp_flip(grads[0], node->notes.dims));
}

tp_tensor *tp_flip(tp_tensor *x, unsigned dims) {
    if (!tp_given("flip", x)) return NULL;
    tp_layout from = x->layout, to = tp_layout_dense(&x->layout, x->layout.dtype);
    for (int d = 0; d < from.rank; d++) {
        if (!(dims >> d & 1)) continue;
        from.offset += (from.shape[d] - 1) * from.strides[d];
        from.strides[d] = -from.strides[d];
    }
    tp_tensor *y = tp_result(&to);
    if (!y || tp_emit_copy(y, &to, tp_operand_of(x, &from), false)) return NULL;
    return tp_tape_simple("flip", flip_gradient, x, y, &(tp_tape_notes){.dims = dims});
}

/* ---- Concatenation ---- */

static tp_status cat_gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    int64_t first = 0;
    for (int i = 0; i < node->input_count; i++) {
        int64_t length = node->inputs[i].layout.shape[node->notes.dim];
        if (tp_wanted(node, i)) TP_TRY(tp_made(results[i] = tp_slice(grads[0], node->notes.dim, first, length, 1)));
        first += length;
    }
    return TP_OK;
}

static tp_tensor *join(int count, tp_tensor *const *parts, int dim, const tp_layout *layout) {
    tp_tensor *y = tp_empty(layout->rank, layout->shape, layout->dtype, layout->device);
    int64_t first = 0;
    for (int i = 0; y && i < count; first += parts[i++]->layout.shape[dim])
        if (tp_write(tp_slice(y, dim, first, parts[i]->layout.shape[dim], 1), parts[i], true)) return NULL;
    return y;
}

tp_tensor *tp_cat(int count, tp_tensor *const *parts, int dim) {
    if (count < 1) return tp_refuse("cat: the list is empty");
    if (!tp_given_dim("cat", parts[0], dim)) return NULL;
    tp_layout layout = parts[0]->layout;
    for (int i = 1; i < count; i++) {
        if (!tp_given("cat", parts[i]) || !tp_same_device("cat", parts[0], parts[i])) return NULL;
        tp_layout other = parts[i]->layout;
        other.shape[dim] = layout.shape[dim];
        if (!tp_layout_same_shape(&layout, &other))
            return tp_refuse("cat: shapes %s and %s differ outside the joined dimension", TP_SHAPE_TEXT(parts[0]),
                             TP_SHAPE_TEXT(parts[i]));
        layout.shape[dim] += parts[i]->layout.shape[dim];
        layout.dtype = tp_dtype_promote(layout.dtype, other.dtype);
    }
    size_t scope = tp_scope_begin();
    tp_fuse_begin();
    tp_tensor *y = tp_fuse_leave(scope, join(count, parts, dim, &layout));
    tp_tape_notes notes = {.dim = dim, .second_order = true};
    return !y || tp_tape_record(&(tp_tape_entry){"cat", cat_gradient, count, 1, 0, parts, &y, NULL, &notes}) ? NULL : y;
}

tp_status tp_rebind(tp_tensor *x, tp_tensor *source) {
    if (!tp_given("rebind", x) || !tp_given("rebind", source)) return tp_failure();
    if (tp_tracing() && !x->traced)
        return tp_fail(TP_INVALID, "a compiled function cannot replace a captured tensor's storage; use copy_");
    if (x->wants_grad && !tp_dtype_is_float(source->layout.dtype))
        return tp_fail(TP_INVALID, "a tensor that requires gradients cannot become %s",
                       tp_dtype_name(source->layout.dtype));
    const tp_layout *was = &x->layout, *now = &source->layout;
    if (!tp_layout_same_shape(was, now) || was->device != now->device || was->dtype != now->dtype) {
        TP_TRY(tp_set_grad(x, NULL));
        x->leaf = NULL;
    }
    source->storage->references++;
    tp_storage_release(x->storage);
    x->storage = source->storage;
    x->layout = source->layout;
    tp_release(x->base);
    x->base = NULL;
    return TP_OK;
}
