/* Applying a row of the op table: broadcasting, promotion and the gradient. */
#include "compiler/cache.h"
#include "ops/ops.h"

/* ---- Promotion ---- */

static int category(tp_dtype dtype) { return dtype < 0 ? -1 : dtype == TP_BOOL ? 0 : tp_dtype_is_float(dtype) ? 2 : 1; }

/* As in PyTorch: tensors outrank scalar tensors, which outrank numbers; a lower rank counts only by its category. */
static tp_dtype promote(int count, tp_tensor *const *operands) {
    tp_dtype ranks[3] = {-1, -1, -1};
    for (int i = 0; i < count; i++) {
        const tp_tensor *x = operands[i];
        tp_dtype *rank = &ranks[!x->storage ? 2 : x->layout.rank == 0];
        tp_dtype dtype = x->storage ? x->layout.dtype : x->layout.stored == TP_FLOAT64 ? TP_FLOAT32 : x->layout.stored;
        *rank = *rank < 0 ? dtype : tp_dtype_promote(*rank, dtype);
    }
    tp_dtype dtype = ranks[0];
    for (int i = 1; i < 3; i++)
        if (category(ranks[i]) > category(dtype)) dtype = ranks[i];
    return dtype;
}

static tp_status choose_dtype(const tp_op_row *row, tp_tensor *const *operands, tp_dtype *dtype) {
    int skipped = (row->traits & TP_TRAIT_SELECTS) != 0;
    if (skipped && operands[0]->storage && operands[0]->layout.dtype != TP_BOOL)
        return tp_fail(TP_INVALID, "%s: the condition must be bool, not %s", row->info.name,
                       tp_dtype_name(operands[0]->layout.dtype));
    *dtype = promote(row->info.arity - skipped, operands + skipped);
    if (row->domain == TP_DOMAIN_REAL && !tp_dtype_is_float(*dtype)) *dtype = TP_FLOAT32;
    if ((row->domain == TP_DOMAIN_BITS && tp_dtype_is_float(*dtype)) ||
        (row->traits & TP_TRAIT_SIGNED && *dtype == TP_BOOL))
        return tp_fail(TP_INVALID, "%s: not defined for %s", row->info.name, tp_dtype_name(*dtype));
    return TP_OK;
}

/* An op on numbers alone gives a number. */
static tp_tensor *fold_numbers(int op, tp_tensor *const *operands, tp_dtype dtype) {
    tp_dtype compute = tp_dtype_is_float(dtype) ? TP_FLOAT64 : TP_INT64;
    tp_element values[TP_MAX_ARITY] = {0};
    for (int i = 0; i < tp_op_table[op].info.arity; i++)
        values[i] = tp_element_convert(operands[i]->number, operands[i]->layout.dtype, compute);
    if (tp_op_table[op].traits & TP_TRAIT_RAISES) return tp_refuse("%s: expected a tensor", tp_op_table[op].info.name);
    tp_element result = tp_op_evaluate(op, compute, values, NULL);
    if ((tp_op_table[op].result < 0 ? dtype : tp_op_table[op].result) == TP_BOOL) return tp_boolean(result.whole);
    return tp_dtype_is_float(tp_op_yields(op, compute)) ? tp_scalar(result.real) : tp_integer(result.whole);
}

/* ---- The gradient ---- */

static const char *formula_for(const tp_op_row *row, int input) {
    const char *text = row->gradients;
    for (; text && input > 0; input--) text = (text = strchr(text, ';')) ? text + 1 : NULL;
    return text ? text + strspn(text, " ") : "";
}

/* Formulas work in float32 or wider, so that a 16-bit gradient is rounded once. */
static tp_tensor *widen(tp_tensor *x) {
    bool narrow = x && x->storage && tp_dtype_is_float(x->layout.dtype) && tp_dtype_size(x->layout.dtype) < 4;
    return narrow ? tp_cast(x, TP_FLOAT32) : x;
}

static tp_status gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    for (int i = 0; i < node->input_count; i++) {
        const char *text = formula_for(&tp_op_table[node->notes.op], i);
        unsigned used = tp_formula_operands(text);
        if (!tp_wanted(node, i) || !used) continue;
        bool plain = text[0] == 'g' && (text[1] == ';' || !text[1]);
        tp_tensor *operands[TP_FORMULA_OPERANDS] = {0};
        for (int k = 0; k < TP_FORMULA_OPERANDS && !plain; k++)
            if (used >> k & 1) TP_TRY(tp_made(operands[k] = widen(k == TP_FORMULA_G ? grads[0] : tp_saved(node, k))));
        TP_TRY(tp_made(results[i] = plain ? grads[0] : tp_formula_evaluate(text, operands)));
    }
    return TP_OK;
}

/* The operands that the wanted gradients use, as tp_formula_operands gives them. */
static unsigned needed(const tp_op_row *row, tp_tensor *const *operands) {
    unsigned used = 0;
    for (int i = 0; tp_mode.grad && i < row->info.arity; i++)
        if (tp_requires_grad(operands[i])) used |= tp_formula_operands(formula_for(row, i));
    return used;
}

static tp_tensor *record(int op, tp_tensor *const *operands, tp_tensor *y) {
    const tp_op_row *row = &tp_op_table[op];
    unsigned used = needed(row, operands);
    if (!used) return y;
    tp_tensor *saved[TP_FORMULA_G] = {0};
    for (int k = 0; k < TP_FORMULA_G; k++)
        if (used >> k & 1) saved[k] = k == TP_FORMULA_Y ? y : operands[k];
    int saved_count = used == 1U << TP_FORMULA_G ? 0 : TP_FORMULA_G;
    tp_tape_entry entry = {row->info.name,
                           gradient,
                           row->info.arity,
                           1,
                           saved_count,
                           operands,
                           &y,
                           saved,
                           &(tp_tape_notes){.op = op, .second_order = true}};
    return tp_tape_record(&entry) ? NULL : y;
}

/* ---- Applying ---- */

static bool compares(int op) { return tp_op_table[op].result == TP_BOOL; }

/* Comparing with a number compares with its nearest value of the tensor's dtype. Integers may need a wider type. */
static void convert_constant(tp_node *node, tp_operand *operand, tp_dtype dtype) {
    if (compares(node->op) && tp_dtype_is_float(dtype)) {
        int64_t room = 0;
        tp_element_store(&room, 0, dtype, tp_element_convert(operand->number, operand->dtype, dtype));
        operand->number = tp_element_load(&room, 0, dtype);
        operand->dtype = TP_FLOAT64;
    } else if (node->compute == TP_INT32 && operand->number.whole != (int32_t)operand->number.whole) {
        node->compute = TP_INT64;
    }
}

/* The row that raises a float to a constant power without calling pow, or -1. */
static int cheap_power(const tp_tensor *base, const tp_tensor *exponent) {
    static const struct {
        double exponent;
        int op;
    } forms[] = {{1, TP_OP_copy},   {2, TP_OP_square},   {3, TP_OP_cube},
                 {0.5, TP_OP_sqrt}, {-0.5, TP_OP_rsqrt}, {-1, TP_OP_reciprocal}};
    if (!base || !exponent || exponent->storage || !tp_dtype_is_float(base->layout.dtype)) return -1;
    double value = tp_element_convert(exponent->number, exponent->layout.dtype, TP_FLOAT64).real;
    for (int i = 0; i < TP_LENGTH(forms); i++)
        if (forms[i].exponent == value) return forms[i].op;
    return -1;
}

static tp_operand expanded_operand(tp_tensor *x, const tp_layout *shape) {
    if (!x->storage || tp_layout_same_shape(&x->layout, shape)) return tp_operand_of(x, &x->layout);
    tp_layout layout = x->layout;
    tp_layout_expand(&layout, shape->rank, shape->shape);
    return tp_operand_of(x, &layout);
}

/* The result, with no history yet. With a `key`, its launch is cached for the next call like it. */
static tp_tensor *compute(int op, int arity, tp_tensor *const *operands, const tp_hash *key) {
    const tp_op_row *row = &tp_op_table[op];
    tp_tensor *first = NULL;
    tp_layout shape = {0};
    for (int i = 0; i < arity; i++) {
        tp_tensor *x = operands[i];
        if (!x->storage) continue;
        if (!first) first = x;
        if (!tp_same_device(row->info.name, first, x)) return NULL;
        if (!tp_layout_broadcast(&shape, &x->layout))
            return tp_refuse("%s: shapes %s and %s do not broadcast", row->info.name,
                             tp_shape_text(shape.rank, shape.shape), TP_SHAPE_TEXT(x));
    }
    tp_dtype dtype = 0;
    if (choose_dtype(row, operands, &dtype)) return NULL;
    if (!first) return fold_numbers(op, operands, dtype);

    if (tp_layout_make(&shape, shape.rank, shape.shape, row->result < 0 ? dtype : row->result, first->layout.device))
        return NULL;
    tp_tensor *y = tp_result(&shape);
    if (!y) return NULL;
    tp_operand views[TP_MAX_ARITY + 1];
    tp_node node = {TP_MAP,           op, tp_dtype_compute(dtype), tp_numel(y), .input_count = arity, .output_count = 1,
                    .operands = views};
    for (int i = 0; i < arity; i++) {
        views[i] = expanded_operand(operands[i], &shape);
        if (!operands[i]->storage) convert_constant(&node, &views[i], dtype);
    }
    views[arity] = tp_operand_of(y, &shape);
    return node.count && tp_emit_keyed(shape.device, &node, key ? &(tp_op_key){*key, &shape} : NULL) ? NULL : y;
}

/* Hashes all that `compute` depends on, or is false if the op must make its node, as when that is recorded. Of a number
 * that is only whether it fits 32 bits, except in a comparison, where convert_constant may round it. */
static bool key_of(int op, int arity, tp_tensor *const *operands, tp_hash *key) {
    if (!tp_emit_is_plain()) return false;
    tp_hasher hasher = {0};
    tp_hasher_add(&hasher, (uint64_t)op << 16 | (uint64_t)tp_cross_compiling() << 8 | TP_KEY_OP);
    for (int i = 0; i < arity; i++) {
        const tp_tensor *x = operands[i];
        const tp_layout *layout = &x->layout;
        if (x->storage && x->storage->deferred) return false;
        uint64_t misalignment = x->storage ? (uintptr_t)x->storage->data % 16 : UINT8_MAX;
        tp_hasher_add(&hasher, (uint64_t)layout->device << 32 | (uint64_t)layout->dtype << 24 |
                                   (uint64_t)layout->stored << 16 | (uint64_t)layout->rank << 8 | misalignment);
        tp_hasher_add(&hasher, (uint64_t)(x->storage     ? layout->offset
                                          : compares(op) ? x->number.whole
                                                         : x->number.whole == (int32_t)x->number.whole));
        for (int d = 0; d < layout->rank; d++) {
            tp_hasher_add(&hasher, (uint64_t)layout->shape[d]);
            tp_hasher_add(&hasher, (uint64_t)layout->strides[d]);
        }
    }
    *key = tp_hasher_digest(&hasher);
    return true;
}

/* Operands with the key of an earlier call pass the same checks and give the same layout, so none of that is redone. */
static tp_tensor *compute_cached(int op, int arity, tp_tensor *const *operands, const tp_cached_launch *launch) {
    tp_tensor *y = tp_result(&launch->result);
    if (!y || tp_storage_allocate(y->storage)) return NULL;
    char *data[TP_MAX_ARITY + 1];
    tp_element numbers[TP_MAX_ARITY];
    for (int i = 0; i < arity; i++) {
        data[i] = operands[i]->storage ? operands[i]->storage->data : NULL;
        numbers[i] = operands[i]->number;
    }
    data[arity] = y->storage->data;
    return tp_emit_cached(launch, data, compares(op) ? NULL : numbers) ? NULL : y;
}

/* Whether a number, as operand `at`, can give right results in `dtype` although that cannot hold it. Floats are
 * computed in a wider type, and a limit on the far side is never reached. */
static bool may_exceed(int op, int at, double number, tp_dtype dtype) {
    if (op == TP_OP_where) return at == 0;
    if (tp_dtype_is_float(dtype)) return true;
    switch (op) {
    case TP_OP_add:
    case TP_OP_mul: return tp_dtype_holds(dtype, -number);
    case TP_OP_sub: return tp_dtype_holds(dtype, at == 0 ? number / 2 : -number);
    case TP_OP_maximum:
    case TP_OP_clamp_min: return number < 0;
    case TP_OP_minimum:
    case TP_OP_clamp_max: return number > 0;
    case TP_OP_clamp_between: return (at == 1) == (number < 0);
    default: return true;
    }
}

static tp_status check_numbers(int op, int arity, tp_tensor *const *operands, tp_dtype dtype) {
    for (int i = 0; i < arity; i++)
        if (!operands[i]->storage && !may_exceed(op, i, tp_number_of(operands[i]), dtype))
            TP_TRY(tp_check_number(tp_op_table[op].info.name, dtype, operands[i]));
    return TP_OK;
}

tp_tensor *tp_apply(int op, tp_tensor *a, tp_tensor *b, tp_tensor *c, tp_tensor *d) {
    if (!tp_op_describe(op)) return tp_refuse("%d is not an op", op);
    if (op == TP_OP_pow && cheap_power(a, b) >= 0) op = cheap_power(a, b);
    tp_tensor *operands[TP_MAX_ARITY] = {a, b, c, d};
    int arity = (int)tp_min(tp_op_table[op].info.arity, TP_MAX_ARITY);
    for (int i = 0; i < arity; i++)
        if (!operands[i]) return NULL;
    tp_hash key;
    bool keyed = key_of(op, arity, operands, &key);
    const tp_cached_launch *launch = keyed ? tp_cached_launch_find(key) : NULL;
    tp_tensor *y =
        launch ? compute_cached(op, arity, operands, launch) : compute(op, arity, operands, keyed ? &key : NULL);
    return !y || check_numbers(op, arity, operands, y->layout.dtype) ? NULL : record(op, operands, y);
}

static tp_status apply_in_place(int op, tp_tensor *const *given) {
    const tp_op_row *row = &tp_op_table[op];
    tp_tensor *target = given[0], *operands[TP_MAX_ARITY] = {0};
    unsigned used = needed(row, given);
    for (int i = 0; i < row->info.arity; i++) /* the gradient needs them as they were */
        operands[i] = used >> i & 1 && given[i]->storage == target->storage ? tp_clone(given[i]) : given[i];
    tp_tensor *y = tp_apply(op, operands[0], operands[1], operands[2], operands[3]);
    if (!y) return tp_failure();
    if (!tp_layout_same_shape(&y->layout, &target->layout) ||
        category(y->layout.dtype) > category(target->layout.dtype))
        return tp_fail(TP_INVALID, "%s_: the result, %s %s, does not fit the tensor, %s %s", row->info.name,
                       tp_dtype_name(y->layout.dtype), TP_SHAPE_TEXT(y), tp_dtype_name(target->layout.dtype),
                       TP_SHAPE_TEXT(target));
    return tp_copy(target, y);
}

tp_status tp_apply_in_place(int op, tp_tensor *a, tp_tensor *b, tp_tensor *c, tp_tensor *d) {
    if (!tp_op_describe(op)) return tp_fail(TP_INVALID, "%d is not an op", op);
    tp_tensor *operands[TP_MAX_ARITY] = {a, b, c, d};
    if (!tp_given(tp_op_table[op].info.name, a)) return tp_failure();
    for (int i = 1; i < tp_op_table[op].info.arity && i < TP_MAX_ARITY; i++) TP_TRY(tp_made(operands[i]));
    size_t scope = tp_scope_begin();
    /* With history, the result is made first: a write that then failed would leave the tape ahead of the values. */
    if (tp_tape_listens(tp_op_table[op].info.arity, operands)) {
        tp_status status = apply_in_place(op, operands);
        return tp_scope_end(scope), status;
    }
    tp_fuse_begin();
    return tp_fuse_finish(scope, apply_in_place(op, operands));
}
