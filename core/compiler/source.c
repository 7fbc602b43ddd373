#include "compiler/source.h"

#include <inttypes.h>
#include <stdio.h>

static const char *const REDUCERS[] = {"sum", "prod", "amax", "amin"};
static const int FOLDS[] = {TP_OP_add, TP_OP_mul, TP_OP_maximum, TP_OP_minimum};

void tp_line(tp_source *source, const char *format, ...) {
    tp_text line = {0};
    va_list args;
    va_start(args, format);
    tp_vprint(&line, format, args);
    va_end(args);
    source->text.failed |= line.failed;
    if (line.failed) return;
    source->indent -= line.at[0] == '}';
    tp_print(&source->text, "%*s%s\n", line.at[0] == '#' ? 0 : 4 * source->indent, "", line.at);
    source->indent += line.count && line.at[line.count - 1] == '{';
    free(line.at);
}

const char *tp_source_type(tp_dtype dtype) {
    tp_dtype compute = tp_dtype_compute(dtype);
    return compute == TP_FLOAT32 ? "float" : compute == TP_FLOAT64 ? "double" : compute == TP_INT64 ? "tp_long" : "int";
}

/* ---- The head of the file ---- */

/* The schedule, then the first few distinct ops: "row_add_sum_rsqrt". */
static void name_module(const tp_kernel *kernel, tp_module *module) {
    char *name = module->name;
    int length = snprintf(name, sizeof module->name, "%s%s", kernel->listed ? "list_" : "",
                          tp_schedule_name(kernel->schedule.kind));
    int bare = length;
    for (int costly = 1; costly >= 0; costly--) {
        for (int i = 0; i < kernel->instructions.count; i++) {
            const tp_instruction *x = &kernel->instructions.at[i];
            const char *op = x->kind == TP_DO_APPLY      ? tp_op_table[x->op].info.name
                             : x->kind == TP_DO_REDUCE   ? REDUCERS[x->op]
                             : x->kind == TP_DO_HADAMARD ? "hadamard"
                             : x->kind == TP_DO_GATHER   ? "gather"
                             : x->kind == TP_DO_SCATTER  ? "scatter"
                                                         : NULL;
            bool notable = x->kind != TP_DO_APPLY ||
                           tp_op_table[x->op].traits & ~(TP_TRAIT_SIGNED | TP_TRAIT_STEPS | TP_TRAIT_SELECTS);
            if (!op || notable != costly || strstr(name + bare, op) || length + 1 + (int)strlen(op) >= 48) continue;
            length += snprintf(name + length, sizeof module->name - (size_t)length, "_%s", op);
        }
    }
    if (length == bare) snprintf(name + length, sizeof module->name - (size_t)length, "_copy");
}

static void define_op(tp_source *source, int op, tp_dtype compute, bool exact, bool defined[][TP_DTYPE_COUNT][2]) {
    const tp_op_row *row = &tp_op_table[op];
    if (defined[op][compute][exact]) return;
    defined[op][compute][exact] = true;
    const char *type = tp_source_type(compute), *parameters = tp_brief("%s a", type);
    for (int k = 1; k < row->info.arity; k++) parameters = tp_brief("%s, %s %c", parameters, type, 'a' + k);
    tp_line(source, "TP_INLINE %s %s%s_%s(%s%s) { %stypedef %s T; return %s; }",
            tp_source_type(tp_op_yields(op, compute)), exact ? "exact_" : "", row->info.name, type, parameters,
            row->traits & TP_TRAIT_RAISES ? ", tp_long *flags" : "", exact ? "TP_EXACTLY " : "", type, row->expression);
}

tp_status tp_source_begin(tp_source *source, const tp_kernel *kernel, tp_module *module, const char *defines) {
    *source = (tp_source){kernel, .arguments = tp_calloc((size_t)kernel->argument_count, sizeof *source->arguments),
                          .needed = tp_calloc((size_t)kernel->instructions.count, sizeof *source->needed)};
    if (!source->arguments || !source->needed) return free(source->arguments), free(source->needed), TP_OUT_OF_MEMORY;
    tp_kernel_arguments(kernel, NULL, NULL, source->arguments);
    name_module(kernel, module);
    tp_print(&source->text, "%s\ntypedef %s index_t;\n\n", defines, kernel->schedule.narrow ? "int" : "tp_long");
    bool defined[TP_OP_COUNT][TP_DTYPE_COUNT][2] = {0};
    for (int i = 0; i < kernel->instructions.count; i++) {
        const tp_instruction *x = &kernel->instructions.at[i];
        if (x->kind == TP_DO_APPLY)
            define_op(source, x->op, kernel->instructions.at[x->args[0]].type, x->exact, defined);
        if (x->kind == TP_DO_REDUCE) define_op(source, FOLDS[x->op], x->type, false, defined);
    }
    tp_line(source, "%s", "");
    return TP_OK;
}

tp_status tp_source_end(tp_source *source, tp_module *module) {
    free(source->arguments);
    free(source->needed);
    module->source = source->text.at;
    return source->text.failed ? TP_OUT_OF_MEMORY : TP_OK;
}

/* ---- Addresses ---- */

/* A size or stride, of type index_t. */
static const char *size_argument(const tp_source *source, int argument) {
    bool known = source->kernel->specialized && argument != TP_ARG_ROW_BLOCKS;
    return known ? tp_brief("(index_t)%" PRId64, source->arguments[argument]) : tp_brief("(index_t)w[%d]", argument);
}

static const char *long_argument(const tp_source *source, int argument, bool known) {
    return known ? tp_brief("(tp_long)0x%" PRIx64 "ULL", source->arguments[argument]) : tp_brief("w[%d]", argument);
}

void tp_source_declare(tp_source *source) {
    const tp_kernel *kernel = source->kernel;
    tp_line(source, "const index_t rows = %s, cols = %s, row_blocks = %s, col_blocks = %s;",
            size_argument(source, TP_ARG_ROWS), size_argument(source, TP_ARG_COLS),
            size_argument(source, TP_ARG_ROW_BLOCKS), size_argument(source, TP_ARG_COL_BLOCKS));
    for (int i = 0; i < kernel->accesses.count; i++) {
        const tp_access *access = &kernel->accesses.at[i];
        const char *type = tp_brief("%stp_%s", access->written ? "" : "const ", tp_dtype_name(access->dtype));
        if (access->value < 0)
            tp_line(source, "const tp_long p%d = %s;", i, long_argument(source, access->argument, kernel->specialized));
        else
            tp_line(source, "%s *const p%d = TP_GLOBAL(%s, w[%d]);", type, i, type, access->argument);
    }
}

/* Positions are never negative, and unsigned division is the cheaper. */
void tp_source_offset(tp_source *source, const char *name, int access, bool by_col) {
    const tp_access *a = &source->kernel->accesses.at[access];
    const tp_map *map = by_col ? &a->by_col : &a->by_row;
    int argument = a->argument + 1 + (by_col ? 2 * a->by_row.rank : 0);
    const char *type = source->kernel->schedule.narrow ? "unsigned" : "tp_ulong";
    tp_text position = {0}, sum = {0};
    tp_print(&position, map->rank > 1 ? "(%s)(%s)" : "%.0s(%s)", type,
             !by_col    ? "row"
             : a->split ? "col"
                        : "row * cols + col");
    for (int d = map->rank - 1; d >= 0 && !position.failed; d--) {
        const char *size = tp_brief("(%s)%s", type, size_argument(source, argument + 2 * d));
        if (map->stride[d])
            tp_print(&sum, "%s(index_t)(%s%s%s)%s%s", sum.count ? " + " : "", position.at, d ? " % " : "",
                     d ? size : "", map->stride[d] == 1 ? "" : " * ",
                     map->stride[d] == 1 ? "" : size_argument(source, argument + 2 * d + 1));
        tp_print(&position, " / %s", size);
    }
    tp_print(&source->text, "%*sconst index_t %s = %s;\n", 4 * source->indent, "", name, sum.count ? sum.at : "0");
    source->text.failed |= position.failed || sum.failed;
    free(position.at);
    free(sum.at);
}

const char *tp_source_step(const tp_source *source, int access) {
    const tp_access *a = &source->kernel->accesses.at[access];
    int64_t stride = a->by_col.rank ? a->by_col.stride[a->by_col.rank - 1] : 0;
    return stride == 0   ? "0"
           : stride == 1 ? "1"
                         : size_argument(source, a->argument + 2 * (a->by_row.rank + a->by_col.rank));
}

/* ---- Values ---- */

static const char *converted(const char *x, tp_dtype from, tp_dtype to) {
    if (to == TP_BOOL) return tp_brief("(%s != 0)", x);
    if (tp_dtype_is_float(from) && !tp_dtype_is_float(to))
        return tp_brief("(%s)tp_truncate(%s)", tp_source_type(to), x);
    if (from == TP_FLOAT64 && to != TP_FLOAT64 && to != TP_FLOAT32) return tp_brief("tp_narrow(%s)", x);
    return tp_brief("(%s)%s", tp_source_type(to), x);
}

static const char *constant(const tp_source *source, const tp_instruction *x) {
    bool known = source->kernel->specialized || x->literal;
    const char *argument = long_argument(source, x->argument, known);
    if (!tp_dtype_is_float(x->type))
        return known && x->number.whole > INT64_MIN ? tp_brief("%" PRId64, x->number.whole) : argument;
    return tp_brief("%s%s)%s", x->type == TP_FLOAT32 ? "tp_float((unsigned)" : "tp_double(", argument,
                    known ? tp_brief(" /* %.9g */", x->number.real) : "");
}

static const char *applied(const tp_source *source, const tp_instruction *x) {
    const char *args = tp_brief("v%d", x->args[0]);
    for (int k = 1; k < x->arg_count; k++) args = tp_brief("%s, v%d", args, x->args[k]);
    return tp_brief("%s%s_%s(%s%s)", x->exact ? "exact_" : "", tp_op_table[x->op].info.name,
                    tp_source_type(source->kernel->instructions.at[x->args[0]].type), args,
                    tp_op_table[x->op].traits & TP_TRAIT_RAISES ? ", flags" : "");
}

/* The bits of instruction `i` stored as `dtype`, or NULL if that takes rounding. */
static const char *bits_of(const tp_source *source, int i, tp_dtype dtype) {
    const tp_instruction *x = &source->kernel->instructions.at[i];
    return tp_source_has_bits(x) && x->dtype == dtype && dtype != TP_BOOL ? tp_brief("e%d", i) : NULL;
}

static const char *encoded(const tp_source *source, int i, tp_dtype dtype) {
    const tp_instruction *x = &source->kernel->instructions.at[i];
    if (x->kind == TP_DO_ROUND && x->dtype == dtype) i = x->args[0];
    const char *bits = bits_of(source, i, dtype);
    return bits ? bits : tp_brief("tp_encode_%s(v%d)", tp_dtype_name(dtype), i);
}

void tp_source_define(tp_source *source, int i, const char *value) {
    const tp_instruction *x = &source->kernel->instructions.at[i];
    const char *dtype = tp_dtype_name(x->dtype);
    switch (x->kind) {
    case TP_DO_CONSTANT: value = constant(source, x); break;
    case TP_DO_APPLY: value = applied(source, x); break;
    case TP_DO_CONVERT:
        value = converted(tp_brief("v%d", x->args[0]), source->kernel->instructions.at[x->args[0]].type, x->dtype);
        break;
    case TP_DO_ROUND:
        if (x->dtype == TP_BFLOAT16 || x->dtype == TP_HIF8)
            value = tp_brief("tp_round_%s(v%d)", dtype, x->args[0]);
        else
            value = tp_brief("tp_decode_%s(tp_encode_%s(v%d))", dtype, dtype, x->args[0]);
        break;
    case TP_DO_BITCAST: value = encoded(source, x->args[0], x->op); break;
    default: break;
    }
    tp_source_restore(source, i, value);
}

void tp_source_restore(tp_source *source, int i, const char *kept) {
    const tp_instruction *x = &source->kernel->instructions.at[i];
    if (tp_source_has_bits(x)) {
        tp_line(source, "const tp_%s e%d = %s;", tp_dtype_name(x->dtype), i, kept);
        kept = tp_brief("tp_decode_%s(e%d)", tp_dtype_name(x->dtype), i);
    }
    tp_line(source, "const %s v%d = %s;", tp_source_type(x->type), i, kept);
}

const char *tp_source_pitch(const tp_source *source, const tp_instruction *x) {
    return tp_brief("v%d * %s", x->args[x->kind == TP_DO_SCATTER],
                    long_argument(source, x->argument, source->kernel->specialized || x->literal));
}

void tp_source_scalars(tp_source *source, int level, int phase) {
    for (int i = 0; i < source->kernel->instructions.count; i++) {
        const tp_instruction *x = &source->kernel->instructions.at[i];
        if (x->level != level || x->phase != phase || x->kind >= TP_DO_REDUCE) continue;
        const char *offset = level ? tp_brief("r%d", x->access) : "0";
        if (x->kind == TP_DO_GATHER) offset = tp_brief("%s + %s", offset, tp_source_pitch(source, x));
        tp_source_define(source, i, tp_brief(x->kind == TP_DO_INDEX ? "p%d + %s" : "p%d[%s]", x->access, offset));
    }
}

void tp_source_row_stores(tp_source *source) {
    for (int i = 0; i < source->kernel->instructions.count; i++) {
        const tp_instruction *x = &source->kernel->instructions.at[i];
        if (x->per_row) tp_line(source, "p%d[r%d] = %s;", x->access, x->access, tp_source_stored(source, x));
    }
}

const char *tp_source_stored(const tp_source *source, const tp_instruction *store) {
    return encoded(source, store->args[0], store->dtype);
}
bool tp_source_encodes(const tp_source *source, const tp_instruction *store) {
    return !bits_of(source, store->args[0], store->dtype);
}

const char *tp_source_identity(const tp_instruction *reduction) {
    if (reduction->op < TP_MAX) return reduction->op == TP_SUM ? "0" : "1";
    const char *largest = tp_dtype_is_float(reduction->type) ? "TP_INFINITY"
                          : reduction->type == TP_INT32      ? "0x7FFFFFFF"
                                                             : "0x7FFFFFFFFFFFFFFFLL";
    return reduction->op == TP_MIN ? largest : tp_brief("(-%s - 1)", largest);
}

const char *tp_source_folder(const tp_instruction *reduction) {
    return tp_brief("%s_%s", tp_op_table[FOLDS[reduction->op]].info.name, tp_source_type(reduction->type));
}

void tp_source_carry(tp_source *source, int i, const char *index) {
    const char *type = tp_source_type(source->kernel->instructions.at[i].type);
    tp_line(source, "TP_CARRY(%s, high%d%s, v%d%s);", type, i, index, i, index);
}

const char *tp_source_result(const tp_source *source, const tp_instruction *reduction, const char *total) {
    tp_dtype dtype = source->kernel->accesses.at[reduction->access].dtype;
    return tp_brief("tp_encode_%s(%s)", tp_dtype_name(dtype), converted(total, reduction->type, dtype));
}

void tp_source_each_side_output(tp_source *source, void (*write)(tp_source *source, int i, const tp_instruction *x)) {
    const tp_instruction *all = source->kernel->instructions.at;
    for (int i = 0; i < source->kernel->instructions.count; i++)
        if (tp_is_side_output(&all[i])) write(source, i, &all[i]);
}
