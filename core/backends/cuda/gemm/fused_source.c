/* The source of a generated kernel as an epilogue. The product is rounded to its dtype, as if it had been through
 * memory, so that fusing changes no result. */
#include "backends/cuda/gemm/fused.h"

#include "backends/cuda/codegen/generate.h"
#include "compiler/source.h"

#include <stdio.h>

typedef struct {
    tp_source source;
    const tp_epilogue *fused;
    int first_operand;
} Printer;

static int operand_of(const Printer *printer, int i) {
    int operand = printer->first_operand;
    while (i--) operand += tp_gemm_route(printer->fused, &printer->fused->kernel->instructions.at[i]) >= 0;
    return operand;
}

/* ---- Folds ---- */

static const char *rounded(const char *value, tp_dtype dtype) {
    return dtype == TP_FLOAT32 ? value : tp_brief("%s::round(%s)", tp_gemm_rounding(dtype), value);
}

/* The value of instruction `i`, but for a last rounding to 16 bits, whose dtype it sets. Rounding keeps the order of
 * numbers, so a maximum or a minimum needs it only once, at the end. */
static const char *unrounded(const tp_epilogue *fused, int i, tp_dtype *dtype) {
    const tp_instruction *x = &fused->kernel->instructions.at[i];
    if (x->type != TP_FLOAT32 || is_held(x)) return tp_brief("v%d", i);
    if (x->kind == TP_DO_APPLY && x->op == TP_OP_abs) return tp_brief("fabsf(%s)", unrounded(fused, x->args[0], dtype));
    if (x->kind == TP_DO_APPLY && x->op == TP_OP_as_float32) return unrounded(fused, x->args[0], dtype);
    int part = x->access < 0 ? -1 : part_loaded(fused, x);
    if (tp_dtype_size(x->dtype) != 2 || (x->kind != TP_DO_ROUND && part < 0)) return tp_brief("v%d", i);
    *dtype = x->dtype;
    return part < 0 ? tp_brief("v%d", x->args[0]) : tp_brief("product%d", part);
}

/* What a reduction folds, and the dtype to which that leaves its result to be rounded. */
static const char *folded(const tp_epilogue *fused, const tp_instruction *x, tp_dtype *dtype) {
    *dtype = TP_FLOAT32;
    bool defers = tp_is_side_output(x) && (x->op == TP_MAX || x->op == TP_MIN);
    return defers ? unrounded(fused, x->args[0], dtype) : tp_brief("v%d", x->args[0]);
}

static void print_folds(Printer *printer) {
    const tp_kernel *kernel = printer->fused->kernel;
    for (int i = 0; i < kernel->instructions.count; i++) {
        const tp_instruction *x = &kernel->instructions.at[i];
        tp_dtype dtype;
        if (x->kind != TP_DO_REDUCE) continue;
        folded(printer->fused, x, &dtype);
        tp_print(&printer->source.text,
                 "struct Fold%d {\n    TP_METHOD static float identity() { return %s; }\n"
                 "    TP_METHOD static float fold(float a, float b) { return %s(a, b); }\n"
                 "    TP_METHOD static float rounded(float a) { return %s; }\n};\n",
                 operand_of(printer, i), tp_source_identity(x), tp_source_folder(x), rounded("a", dtype));
    }
}

/* ---- Rows ---- */

static void restore_held(tp_source *source, int i, const char *number) {
    tp_source_restore(source, i, tp_brief("held%d[%s]", i, source->kernel->instructions.at[i].level ? number : "0"));
}

/* Works out and keeps the held values that are known once `pass` is about to begin. */
static void print_held(Printer *printer, int pass) {
    tp_source *source = &printer->source;
    const tp_kernel *kernel = source->kernel;
    for (int i = 0; pass && i < kernel->instructions.count; i++) {
        const tp_instruction *x = &kernel->instructions.at[i];
        if (x->kind == TP_DO_CONSTANT)
            tp_source_define(source, i, NULL);
        else if (is_held(x) && x->phase < pass)
            restore_held(source, i, "number");
        else if (is_statistic(x) && x->phase == pass)
            tp_source_restore(source, i, tp_brief("operand%d.values[number]", operand_of(printer, i)));
    }
    tp_source_scalars(source, TP_UNIFORM, pass);
    tp_source_scalars(source, TP_BY_ROW, pass);
    for (int i = 0; i < kernel->instructions.count; i++) {
        const tp_instruction *x = &kernel->instructions.at[i];
        if (is_held(x) && x->phase == pass)
            tp_line(source, "%sheld%d[number] = %c%d;", x->level ? "" : "if (number == 0) ", i,
                    tp_source_has_bits(x) ? 'e' : 'v', i);
    }
    if (!pass || pass < kernel->phases) return;
    tp_line(source, "if (stores) {");
    tp_source_row_stores(source);
    tp_line(source, "}");
}

/* Declares the held values as members, and where the row has those that are in memory. */
static void declare_held(Printer *printer, tp_text *members) {
    tp_source *source = &printer->source;
    const tp_kernel *kernel = source->kernel;
    if (kernel->raises) tp_line(source, "tp_long *const flags = (tp_long *)w[%d];", TP_GEMM_FLAGS_ARG);
    for (int i = 0, arg = TP_GEMM_FREE_ARG; i < kernel->instructions.count; i++) {
        const tp_instruction *x = &kernel->instructions.at[i];
        const char *bits = tp_brief("tp_%s", tp_dtype_name(x->dtype));
        if (is_held(x))
            tp_print(members, "    %s held%d[GROUP_M / 32];\n", tp_source_has_bits(x) ? bits : tp_source_type(x->type),
                     i);
        if (tp_gemm_route(printer->fused, x) != HELD) continue;
        const char *type = x->kind == TP_DO_INDEX ? "tp_long" : tp_brief("%s%s *", x->per_row ? "" : "const ", bits);
        tp_line(source, "const auto p%d = (%s)w[%d];", x->access, type, arg++);
        tp_source_offset(source, tp_brief("r%d", x->access), x->access, false);
    }
}

/* ---- Elements ---- */

static void print_position(tp_source *source, int i) {
    int access = source->kernel->instructions.at[i].access;
    tp_source_offset(source, tp_brief("r%d", access), access, false);
    tp_source_offset(source, tp_brief("c%d", access), access, true);
    long long offset = source->kernel->accesses.at[access].map.offset;
    tp_source_define(source, i, tp_brief("%lldLL + r%d + c%d", offset, access, access));
}

/* Leaves out the columns past the edge. A cluster may have a whole tile of those, which a statistic would count. */
static void print_addition(Printer *printer, int i) {
    const tp_kernel *kernel = printer->fused->kernel;
    const tp_instruction *x = &kernel->instructions.at[i];
    long long cols = kernel->cols;
    const char *inside =
        x->axis == TP_PER_COLUMN ? "" : tp_brief("if (%lld %% (WIDTH * CLUSTER_N) == 0 || col < %lld) ", cols, cols);
    tp_line(&printer->source, "%soperand%d.add(at, i, %s);", inside, operand_of(printer, i),
            folded(printer->fused, x, &(tp_dtype){0}));
}

static void print_instruction(Printer *printer, int i) {
    tp_source *source = &printer->source;
    const tp_instruction *x = &source->kernel->instructions.at[i];
    const char *dtype = tp_dtype_name(x->dtype);
    int route = tp_gemm_route(printer->fused, x);
    if (x->kind == TP_DO_ROUND && tp_dtype_size(x->dtype) == 2) {
        tp_line(source, "const float v%d = %s;", i, rounded(tp_brief("v%d", x->args[0]), x->dtype));
    } else if (route == COMPUTED) {
        tp_source_define(source, i, NULL);
    } else if (route == PRODUCT) {
        const char *product = tp_brief("product%d", part_loaded(printer->fused, x));
        tp_line(source, "const float v%d = NARROWS ? %s : %s;", i, product, rounded(product, x->dtype));
        tp_line(source, "const tp_%s e%d = tp_encode_%s(%s);", dtype, i, dtype, product);
    } else if (route == POSITION) {
        print_position(source, i);
    } else if (x->kind == TP_DO_REDUCE) {
        print_addition(printer, i);
    } else if (x->kind == TP_DO_LOAD) {
        tp_source_define(source, i, tp_brief("operand%d[i]", operand_of(printer, i)));
    } else {
        const char *value = tp_dtype_size(x->dtype) == 2 ? tp_brief("v%d", x->args[0]) : tp_source_stored(source, x);
        tp_line(source, "operand%d.set(i, %s);", operand_of(printer, i), value);
    }
}

/* An early pass has only what its statistics need: it is unrolled, and the compiler is slow to drop the rest. */
static void print_pass(Printer *printer, int pass) {
    tp_source *source = &printer->source;
    const tp_kernel *kernel = source->kernel;
    bool last = pass == kernel->phases;
    if (!last) tp_kernel_phase(kernel, pass, true, source->needed);
    for (int i = 0; i < kernel->instructions.count; i++) {
        const tp_instruction *x = &kernel->instructions.at[i];
        if (is_held(x) && x->phase <= pass)
            restore_held(source, i, "at.row_number(i)");
        else if (last ? !x->per_row : source->needed[i] || x->kind == TP_DO_CONSTANT)
            print_instruction(printer, i);
    }
}

static void print_each_pass(Printer *printer, void (*print)(Printer *printer, int pass)) {
    for (int pass = 0; pass <= printer->fused->kernel->phases; pass++) {
        tp_line(&printer->source, "if constexpr (PASS == %d) {", pass);
        print(printer, pass);
        tp_line(&printer->source, "}");
    }
}

tp_status tp_gemm_print_fused(tp_gemm_epilogue *epilogue, const tp_epilogue *fused, int first_operand) {
    Printer printer = {.fused = fused, .first_operand = first_operand};
    tp_source *source = &printer.source;
    tp_module module = {0};
    TP_TRY(tp_cuda_begin_source(source, fused->kernel, &module, "schedules.cuh"));
    size_t named = strlen(epilogue->name);
    snprintf(epilogue->name + named, sizeof epilogue->name - named, "%.32s", strchr(module.name, '_'));
    print_folds(&printer);
    epilogue->prelude = source->text;

    source->indent = 2;
    source->text = epilogue->begin_row;
    declare_held(&printer, &epilogue->members);
    print_each_pass(&printer, print_held);
    epilogue->begin_row = source->text;

    source->text = epilogue->apply;
    tp_line(source, "const int row = at.row_of(i), col = at.column_of(i);");
    if (fused->kernel->raises)
        tp_line(source, "tp_long *const flags = (tp_long *)at.arguments.args[%d];", TP_GEMM_FLAGS_ARG);
    print_each_pass(&printer, print_pass);
    epilogue->apply = source->text;
    return tp_source_end(source, &module);
}
