/* Runs a generated kernel as the epilogue of a product: checks that it can, and writes its source. */
#include "backends/cuda/gemm/gemm.h"

#include "backends/cuda/codegen/generate.h"
#include "compiler/source.h"

#include <stdio.h>

/* ---- Accesses ---- */

/* How an instruction reaches memory in the epilogue: through an operand of some kind, or as one of these. What does not
 * change along a row is HELD: each lane reads it for its own rows, by any map, and works on it while the product runs.
 */
enum { UNFIT = -1, PRODUCT = -2, HELD = -3, POSITION = -4, COMPUTED = -5 };

static bool is_transposed(const tp_access *access) {
    return access->by_row.rank == 1 && access->by_row.stride[0] == 1 && access->by_col.rank == 1;
}

/* From one row of a matrix in memory to the next. */
static int64_t row_stride(const tp_access *access) {
    const tp_map *rows = is_transposed(access) ? &access->by_col : &access->by_row;
    return rows->rank ? rows->stride[rows->rank - 1] : 0;
}

/* After how many positions a side of a table starts again; 0 if the map does not repeat like that. */
static int period_of(const tp_map *side) { return side->rank == 2 && !side->stride[0] ? (int)side->size[1] : 0; }

/* Whether it is rows of neighbours in memory. Those that it loads may repeat along either side, from a patch's start.
 */
static bool is_matrix(const tp_kernel *kernel, const tp_access *access) {
    int rows = access->written ? 0 : period_of(&access->by_row),
        cols = access->written ? 0 : period_of(&access->by_col);
    return access->by_row.rank == 1 + !!rows && access->by_col.rank == 1 + !!cols && rows % 16 == 0 &&
           row_stride(access) >= (cols ? cols : kernel->cols);
}

static bool is_statistic(const tp_instruction *x) { return x->kind == TP_DO_REDUCE && !tp_is_side_output(x); }

static bool is_held(const tp_instruction *x) {
    return (x->kind < TP_DO_REDUCE || is_statistic(x)) && x->kind != TP_DO_CONSTANT && !(x->level & TP_BY_COL);
}

/* Which of the kernel's loads of the product the instruction is, or -1. */
static int part_loaded(const tp_epilogue *fused, const tp_instruction *x) {
    for (int part = 0; part < tp_epilogue_loads(fused); part++)
        if (x->access == fused->accesses[part]) return part;
    return -1;
}

static int route_of(const tp_epilogue *fused, const tp_instruction *x) {
    static const int FOLDS[] = {
        [TP_PER_ROW] = TP_OPERAND_ROWS, [TP_PER_COLUMN] = TP_OPERAND_COLUMNS, [TP_TOTAL] = TP_OPERAND_TOTAL};
    if (is_statistic(x)) return x->type == TP_FLOAT32 ? TP_OPERAND_STATISTIC : UNFIT;
    if (x->access < 0) return COMPUTED;
    const tp_access *access = &fused->kernel->accesses.at[x->access];
    if (part_loaded(fused, x) >= 0) return PRODUCT;
    if (tp_is_side_output(x)) return x->type == TP_FLOAT32 ? FOLDS[x->axis] : UNFIT;
    if (is_held(x) || (x->per_row && fused->kernel->folds_rows)) return HELD;
    if (x->kind == TP_DO_INDEX && access->split) return POSITION;
    if ((x->kind != TP_DO_LOAD && x->kind != TP_DO_STORE) || !access->split) return UNFIT;
    if (is_transposed(access)) {
        bool bytes = x->kind == TP_DO_STORE && tp_dtype_size(access->dtype) == 1;
        return bytes && row_stride(access) >= fused->kernel->rows ? TP_OPERAND_TRANSPOSED : UNFIT;
    }
    if (tp_dtype_size(access->dtype) > 4 || access->pattern != TP_DENSE) return UNFIT;
    if (x->kind == TP_DO_LOAD && !access->by_row.rank && access->by_col.rank == 1) return TP_OPERAND_VECTOR;
    if (!is_matrix(fused->kernel, access)) return UNFIT;
    return x->kind == TP_DO_LOAD ? TP_OPERAND_INPUT : TP_OPERAND_OUTPUT;
}

/* Operands and held values are numbered in the order of their instructions, here and in the text and the args below. */
static bool add_operands(tp_gemm_epilogue *epilogue, const tp_epilogue *fused) {
    const tp_kernel *kernel = fused->kernel;
    for (int i = 0, arg = TP_GEMM_FREE_ARG, statistics = 0; i < kernel->instructions.count; i++) {
        const tp_instruction *x = &kernel->instructions.at[i];
        int route = route_of(fused, x);
        if (route == UNFIT || (route == HELD && ++arg > TP_GEMM_ARGS)) return false;
        if (route == TP_OPERAND_STATISTIC) {
            tp_gemm_operand statistic = {TP_OPERAND_STATISTIC, TP_FLOAT32, .pass = x->phase - 1};
            if (++statistics > TP_GEMM_STATISTICS || tp_gemm_add_operand(epilogue, statistic, 16) < 0) return false;
        }
        if (route < 0 || x->access < 0) continue;
        const tp_access *access = &kernel->accesses.at[x->access];
        int64_t alignment =
            access->alignment | (access->map.offset | row_stride(access)) * tp_dtype_size(access->dtype);
        tp_gemm_operand operand = {(tp_gemm_operand_kind)route, tp_is_side_output(x) ? TP_FLOAT32 : access->dtype,
                                   period_of(&access->by_row), .column_period = period_of(&access->by_col)};
        if (operand.row_period && epilogue->grouped) return false; /* a group's patches start anywhere */
        if (route == TP_OPERAND_ROWS && x->run < kernel->cols) epilogue->run = x->run;
        if (tp_gemm_add_operand(epilogue, operand, alignment) < 0) return false;
    }
    return true;
}

void tp_gemm_fused_args(const tp_epilogue *fused, int first_operand, tp_long *args) {
    const tp_kernel *kernel = fused->kernel;
    tp_long *operand = args + 2L * first_operand, *held = args + TP_GEMM_FREE_ARG;
    args[TP_GEMM_FLAGS_ARG] = fused->arguments[TP_ARG_FLAGS];
    for (int i = 0; i < kernel->instructions.count; i++) {
        const tp_instruction *x = &kernel->instructions.at[i];
        int route = route_of(fused, x);
        if (route == HELD) *held++ = fused->arguments[kernel->accesses.at[x->access].argument];
        if (route < 0) continue;
        *operand++ = x->access < 0 ? 0 : fused->arguments[kernel->accesses.at[x->access].argument];
        *operand++ = x->access < 0 ? 0 : row_stride(&kernel->accesses.at[x->access]);
    }
}

/* ---- Text ---- */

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

static void print_fold(tp_source *source, tp_gemm_epilogue *epilogue, const tp_epilogue *fused, int i, int operand) {
    const tp_instruction *x = &fused->kernel->instructions.at[i];
    tp_dtype dtype = TP_FLOAT32;
    bool defers = tp_is_side_output(x) && (x->op == TP_MAX || x->op == TP_MIN);
    const char *value = defers ? unrounded(fused, x->args[0], &dtype) : tp_brief("v%d", x->args[0]);
    long long cols = fused->kernel->cols;
    const char *inside = x->axis == TP_PER_COLUMN ? "" : tp_brief("if (%lld %% WIDTH == 0 || col < %lld) ", cols, cols);
    tp_line(source, "%soperand%d.add(at, i, %s);", inside, operand, value);
    tp_print(&epilogue->prelude,
             "struct Fold%d {\n    TP_METHOD static float identity() { return %s; }\n"
             "    TP_METHOD static float fold(float a, float b) { return %s(a, b); }\n"
             "    TP_METHOD static float rounded(float a) { return %s; }\n};\n",
             operand, tp_source_identity(x), tp_source_folder(x), rounded("a", dtype));
}

static void print_operand(tp_source *source, int i, int operand) {
    const tp_instruction *x = &source->kernel->instructions.at[i];
    if (x->kind == TP_DO_LOAD) {
        tp_source_define(source, i, tp_brief("operand%d[i]", operand));
    } else {
        const char *value = tp_dtype_size(x->dtype) == 2 ? tp_brief("v%d", x->args[0]) : tp_source_stored(source, x);
        tp_line(source, "operand%d.set(i, %s);", operand, value);
    }
}

/* Works out and keeps the held values that so many passes make known. `operand` is the kernel's first. */
static void print_held_phase(tp_source *source, const tp_epilogue *fused, int phase, int operand) {
    const tp_kernel *kernel = fused->kernel;
    for (int i = 0; phase && i < kernel->instructions.count; i++) {
        const tp_instruction *x = &kernel->instructions.at[i];
        if (x->kind == TP_DO_CONSTANT)
            tp_source_define(source, i, NULL);
        else if (is_held(x) && x->phase < phase)
            tp_source_restore(source, i, tp_brief("held%d[%s]", i, x->level ? "number" : "0"));
        else if (is_statistic(x) && x->phase == phase)
            tp_source_restore(source, i, tp_brief("operand%d.values[number]", operand));
        operand += route_of(fused, x) >= 0;
    }
    tp_source_scalars(source, TP_UNIFORM, phase);
    tp_source_scalars(source, TP_BY_ROW, phase);
    for (int i = 0; i < kernel->instructions.count; i++) {
        const tp_instruction *x = &kernel->instructions.at[i];
        if (is_held(x) && x->phase == phase)
            tp_line(source, "%sheld%d[number] = %c%d;", x->level ? "" : "if (number == 0) ", i,
                    tp_source_has_bits(x) ? 'e' : 'v', i);
    }
    if (!phase || phase < kernel->phases) return;
    tp_line(source, "if (stores) {");
    tp_source_row_stores(source);
    tp_line(source, "}");
}

static void print_held(tp_source *source, tp_gemm_epilogue *epilogue, const tp_epilogue *fused, int operand) {
    const tp_kernel *kernel = fused->kernel;
    if (kernel->raises) tp_line(source, "tp_long *const flags = (tp_long *)w[%d];", TP_GEMM_FLAGS_ARG);
    for (int i = 0, arg = TP_GEMM_FREE_ARG; i < kernel->instructions.count; i++) {
        const tp_instruction *x = &kernel->instructions.at[i];
        const char *dtype = tp_dtype_name(x->dtype);
        if (is_held(x))
            tp_print(&epilogue->members, "    %s held%d[GROUP_M / 32];\n",
                     tp_source_has_bits(x) ? tp_brief("tp_%s", dtype) : tp_source_type(x->type), i);
        if (route_of(fused, x) != HELD) continue;
        const char *type =
            x->kind == TP_DO_INDEX ? "tp_long" : tp_brief("%stp_%s *", x->per_row ? "" : "const ", dtype);
        tp_line(source, "const auto p%d = (%s)w[%d];", x->access, type, arg++);
        tp_source_offset(source, tp_brief("r%d", x->access), x->access, false);
    }
    for (int phase = 0; phase <= kernel->phases; phase++) {
        tp_line(source, "if (pass == %d) {", phase);
        print_held_phase(source, fused, phase, operand);
        tp_line(source, "}");
    }
}

static void print_position(tp_source *source, int i) {
    int access = source->kernel->instructions.at[i].access;
    tp_source_offset(source, tp_brief("r%d", access), access, false);
    tp_source_offset(source, tp_brief("c%d", access), access, true);
    long long offset = source->kernel->accesses.at[access].map.offset;
    tp_source_define(source, i, tp_brief("%lldLL + r%d + c%d", offset, access, access));
}

/* The product is rounded to its dtype, as if it had been through memory, so that fusing changes no result. */
static tp_status print_kernel(tp_gemm_epilogue *epilogue, const tp_epilogue *fused, int operand) {
    const tp_kernel *kernel = fused->kernel;
    tp_source text, *source = &text;
    tp_module module = {0};
    TP_TRY(tp_cuda_begin_source(source, kernel, &module, "schedules.cuh"));
    size_t named = strlen(epilogue->name);
    snprintf(epilogue->name + named, sizeof epilogue->name - named, "%.32s", strchr(module.name, '_'));
    epilogue->prelude = source->text;
    source->indent = 2;
    source->text = epilogue->begin_row;
    print_held(source, epilogue, fused, operand);
    epilogue->begin_row = source->text;
    source->text = epilogue->apply;
    tp_line(source, "const int row = at.row_of(i), col = at.column_of(i);");
    if (kernel->raises) tp_line(source, "tp_long *const flags = (tp_long *)at.arguments.args[%d];", TP_GEMM_FLAGS_ARG);
    for (int i = 0; i < kernel->instructions.count; i++) {
        const tp_instruction *x = &kernel->instructions.at[i];
        const char *dtype = tp_dtype_name(x->dtype);
        if (x->per_row) continue;
        if (is_held(x)) {
            tp_source_restore(source, i, tp_brief("held%d[%s]", i, x->level ? "at.row_number(i)" : "0"));
            if (is_statistic(x)) print_fold(source, epilogue, fused, i, operand++);
        } else if (x->kind == TP_DO_ROUND && tp_dtype_size(x->dtype) == 2) {
            tp_line(source, "const float v%d = %s;", i, rounded(tp_brief("v%d", x->args[0]), x->dtype));
        } else if (x->access < 0) {
            tp_source_define(source, i, NULL);
        } else if (route_of(fused, x) == PRODUCT) {
            const char *product = tp_brief("product%d", part_loaded(fused, x));
            tp_line(source, "const float v%d = %s;", i, rounded(product, x->dtype));
            tp_line(source, "const tp_%s e%d = tp_encode_%s(%s);", dtype, i, dtype, product);
        } else if (route_of(fused, x) == POSITION) {
            print_position(source, i);
        } else if (tp_is_side_output(x)) {
            print_fold(source, epilogue, fused, i, operand++);
        } else {
            print_operand(source, i, operand++);
        }
    }
    epilogue->apply = source->text;
    return tp_source_end(source, &module);
}

/* ---- Fusing ---- */

static bool raises_by_column(const tp_kernel *kernel) {
    for (int i = 0; i < kernel->instructions.count; i++) {
        const tp_instruction *x = &kernel->instructions.at[i];
        if (x->kind == TP_DO_APPLY && tp_op_table[x->op].traits & TP_TRAIT_RAISES && !is_held(x)) return true;
    }
    return false;
}

/* A side output must come in parts; and a flag must not be raised for the zeros past the matrix's edge. */
static bool suits(const tp_gemm_design *design, const tp_gemm_epilogue *epilogue, const tp_kernel *kernel) {
    const tp_gemm_config *config = &design->config;
    int64_t height = (int64_t)config->tile[0] * config->cluster[0],
            width = (int64_t)config->tile[1] / design->parts * config->cluster[1];
    bool ragged = design->grouped || kernel->rows % height || kernel->cols % width;
    return !(ragged && epilogue->whole_tiles) &&
           (kernel->rows > design->group_m || !(kernel->col_results || kernel->totals));
}

static tp_status fuse(tp_call *call, const tp_cuda_product *product, tp_gemm_epilogue *epilogue) {
    tp_kernel *kernel = call->epilogue->kernel;
    int first_operand = epilogue->count;
    if (kernel->argument_count > TP_MAX_ARGUMENTS || !add_operands(epilogue, call->epilogue)) return TP_OK;
    epilogue->whole_tiles = raises_by_column(kernel);
    tp_gemm_config config = tp_gemm_choose_fused(call, product, epilogue);
    tp_gemm_design design;
    if (tp_gemm_design_make(&config, epilogue, &design) || !suits(&design, epilogue, kernel) ||
        !tp_gemm_teams_fit(call, &design, kernel->cols))
        return TP_OK;
    kernel->specialized = true;
    kernel->schedule.kind = TP_TILE;
    kernel->row_blocks = tp_ceil_div(kernel->rows, design.group_m);
    if (product->grouped) kernel->row_blocks = kernel->rows / design.group_m + tp_gemm_groups(product) + 1;
    kernel->row_parts = tp_ceil_div(design.run ? design.run : kernel->cols, tp_gemm_piece(&design));
    kernel->col_blocks = 4 * tp_ceil_div(kernel->cols, config.tile[1] / design.parts);
    TP_TRY(print_kernel(epilogue, call->epilogue, first_operand));
    call->epilogue->function = tp_gemm_function_for(call->device, &design, epilogue);
    return call->epilogue->function ? TP_OK : tp_failure();
}

/* Whether the kernel's rows are the product's, and it may run several times over them. */
static bool holds_rows(const tp_call *call, const tp_cuda_product *product) {
    const tp_kernel *kernel = call->epilogue->kernel;
    return kernel->cols == product->out->shape[2] && call->epilogue->parts == 1 && !product->grouped &&
           !product->symmetric && !kernel->raises;
}

tp_status tp_gemm_fuse_epilogue(tp_call *call, const tp_cuda_product *product) {
    tp_kernel *kernel = call->epilogue->kernel;
    int64_t n = product->out->shape[2] / call->epilogue->parts;
    if (!tp_gemm_can_read(call->device, product) || kernel->exact || kernel->exact_ops || kernel->blocked ||
        (kernel->folds_rows && !holds_rows(call, product)) || kernel->scatters ||
        (kernel->col_results && kernel->cols != n) || (kernel->row_results && n % kernel->cols) ||
        !tp_gemm_worth_fusing(call, product))
        return TP_OK;
    int64_t cols = kernel->cols;
    tp_kernel_shape(kernel, n);
    tp_cuda_product own = call->epilogue->symmetric ? tp_gemm_halved(call->device, product) : *product;
    tp_gemm_epilogue epilogue = tp_gemm_epilogue_begin(&own, call->epilogue);
    tp_status status = fuse(call, &own, &epilogue);
    tp_gemm_epilogue_free(&epilogue);
    if (!call->epilogue->function) tp_kernel_shape(kernel, cols);
    return status;
}
