/* Kernels as C. Blocks depend on the sizes alone, so sums come out the same on any number of threads, and no size is
 * written into the source, so few functions serve many kernels. */
#include "backends/cpu/cpu.h"
#include "compiler/blocks.h"

enum {
    BLOCK_ELEMENTS = 1 << 14,
    TILE_COLS = 64,       /* of a transposing block: its strided lines stay in the first-level cache */
    SUMMED_COLS = 4096,   /* column results that a block keeps on its stack */
    SCANNED_COLS = 1024,  /* of a scan's block: its carries stay in the first-level cache */
    MOST_ROW_BLOCKS = 64, /* with column results */
    CARRIED_ROWS = 32     /* a column sum is carried once in so many */
};

/* The longest run of columns along which every access is a plain stride. */
static int64_t straight_cols(const tp_kernel *kernel) {
    int64_t cols = kernel->cols;
    for (int i = 0; i < kernel->accesses.count; i++) {
        const tp_map *map = &kernel->accesses.at[i].map;
        for (int64_t other = map->rank ? map->size[map->rank - 1] : 0; other;) {
            int64_t rest = cols % other;
            cols = other;
            other = rest;
        }
    }
    return cols;
}

void tp_cpu_schedule(tp_device device, tp_kernel *kernel) {
    (void)device;
    if (tp_blocks_claim(kernel)) {
        tp_cpu_schedule_blocks(kernel);
        return;
    }
    bool free_shape = kernel->rows == 1 && !kernel->folds_rows && !kernel->col_results && !kernel->scatters;
    tp_kernel_shape(kernel, free_shape ? straight_cols(kernel) : kernel->cols);
    bool transposes = free_shape && tp_kernel_transposed_cols(kernel);
    kernel->schedule.kind = kernel->folds_rows                                         ? TP_ROW
                            : kernel->col_results || kernel->scatters || kernel->scans ? TP_COLUMN
                            : transposes                                               ? TP_TILE
                                                                                       : TP_POINTWISE;
    int64_t width = kernel->folds_rows               ? kernel->cols
                    : transposes || kernel->scatters ? TILE_COLS
                    : kernel->scans                  ? SCANNED_COLS
                    : kernel->col_results            ? SUMMED_COLS
                                                     : BLOCK_ELEMENTS;
    kernel->col_blocks = kernel->in_order && kernel->totals ? 1 : tp_ceil_div(kernel->cols, width);
    int64_t height = tp_ceil_div(BLOCK_ELEMENTS, tp_min(kernel->cols, width));
    kernel->row_blocks = kernel->in_order || kernel->scatters
                             ? 1
                             : tp_ceil_div(kernel->rows, tp_max(height, kernel->col_results ? 64 : 1));
    if (kernel->col_results) kernel->row_blocks = tp_min(kernel->row_blocks, MOST_ROW_BLOCKS);
}

/* ---- The loop over a row's columns ---- */

static const char *position(tp_source *source, int access) {
    const tp_access *a = &source->kernel->accesses.at[access];
    if (a->split && a->by_col.rank <= 1) return tp_brief("r%d + col * %s", access, tp_source_step(source, access));
    tp_source_offset(source, tp_brief("c%d", access), access, true);
    return tp_brief("r%d + c%d", access, access);
}

static void write_element(tp_source *source, int i) {
    const tp_instruction *x = &source->kernel->instructions.at[i];
    const char *at = x->access < 0 || x->kind == TP_DO_REDUCE ? "" : position(source, x->access);
    if (x->kind == TP_DO_GATHER || x->kind == TP_DO_SCATTER) at = tp_brief("%s + %s", at, tp_source_pitch(source, x));
    const char *element = tp_brief(x->kind == TP_DO_INDEX ? "p%d + %s" : "p%d[%s]", x->access, at);
    if (x->kind < TP_DO_REDUCE)
        tp_source_define(source, i, element);
    else if (x->kind == TP_DO_SCATTER && x->op == TP_SUM)
        tp_line(source, "%s += v%d;", element, x->args[0]);
    else if (x->kind != TP_DO_REDUCE)
        tp_line(source, "%s = %s;", element, tp_source_stored(source, x));
    else if (x->axis != TP_PER_COLUMN)
        tp_line(source, "strip%d[j] = v%d;", i, x->args[0]);
    else
        tp_line(source, "v%d[col - col0] = %s(v%d[col - col0], v%d);", i, tp_source_folder(x), i, x->args[0]);
}

static bool folds_strips(const tp_source *source, int i) {
    const tp_instruction *x = &source->kernel->instructions.at[i];
    return source->needed[i] && x->kind == TP_DO_REDUCE && x->axis != TP_PER_COLUMN;
}

static void start_reduction(tp_source *source, int i) {
    const tp_instruction *x = &source->kernel->instructions.at[i];
    tp_line(source, "%s v%d = %s;", tp_source_type(x->type), i, tp_source_identity(x));
    if (tp_is_float_sum(x)) tp_line(source, "%s high%d = 0;", tp_source_type(x->type), i);
}

static void write_phase(tp_source *source, int phase) {
    const tp_kernel *kernel = source->kernel;
    const tp_instruction *all = kernel->instructions.at;
    int count = kernel->instructions.count;
    tp_source_scalars(source, TP_BY_ROW, phase);
    if (!tp_kernel_phase(kernel, phase, true, source->needed)) return;
    for (int i = 0; i < count; i++)
        if (folds_strips(source, i) && all[i].axis == TP_PER_ROW) start_reduction(source, i);
    tp_line(source, "for (index_t first = col0; first < col1; first += TP_STRIP) {");
    tp_line(source, "const int count = (int)(col1 - first < TP_STRIP ? col1 - first : TP_STRIP);");
    for (int i = 0; i < count; i++)
        if (folds_strips(source, i)) tp_line(source, "%s strip%d[TP_STRIP];", tp_source_type(all[i].type), i);
    if (!kernel->scatters) tp_line(source, kernel->raises ? "#pragma GCC ivdep" : "#pragma omp simd");
    tp_line(source, "for (index_t j = 0; j < count; j++) {");
    tp_line(source, "const index_t col = first + j;");
    for (int stores = 0; stores < 2; stores++) /* last, since an output may have the memory of any input */
        for (int i = 0; i < count; i++)
            if (source->needed[i] && (all[i].kind == TP_DO_STORE) == stores) write_element(source, i);
    tp_line(source, "}");
    for (int i = 0; i < count; i++) {
        if (!folds_strips(source, i)) continue;
        if (tp_is_float_sum(&all[i])) { /* before the fold, so that a row of one strip skips it */
            tp_line(source, "if (first > col0%s) {", all[i].axis == TP_TOTAL ? " || row > row0" : "");
            tp_source_carry(source, i, "");
            tp_line(source, "}");
        }
        tp_line(source, "TP_FOLD_STRIP(%s, %s, %s, v%d, strip%d, count);", tp_source_type(all[i].type),
                tp_source_folder(&all[i]), tp_source_identity(&all[i]), i, i);
    }
    tp_line(source, "}");
    for (int i = 0; i < count; i++)
        if (folds_strips(source, i) && all[i].axis == TP_PER_ROW && tp_is_float_sum(&all[i]))
            tp_line(source, "v%d += high%d;", i, i);
}

/* ---- Side outputs ---- */

#define EACH_COLUMN "for (index_t j = 0; j < col1 - col0; j++)"

static void start_side_output(tp_source *source, int i, const tp_instruction *x) {
    const char *type = tp_source_type(x->type);
    if (x->axis == TP_TOTAL) {
        start_reduction(source, i);
        return;
    }
    tp_line(source, "%s v%d[%d]; " EACH_COLUMN " v%d[j] = %s;", type, i, SUMMED_COLS, i, tp_source_identity(x));
    if (tp_is_float_sum(x)) tp_line(source, "%s high%d[%d]; " EACH_COLUMN " high%d[j] = 0;", type, i, SUMMED_COLS, i);
}

static void carry_columns(tp_source *source, int i, const tp_instruction *x) {
    if (x->axis != TP_PER_COLUMN || !tp_is_float_sum(x)) return;
    tp_line(source, "if ((row + 1 - row0) %% %d == 0) " EACH_COLUMN " {", CARRIED_ROWS);
    tp_source_carry(source, i, "[j]");
    tp_line(source, "}");
}

static void finish_side_output(tp_source *source, int i, const tp_instruction *x) {
    const char *index = x->axis == TP_TOTAL ? "" : "[j]", *total = tp_brief("v%d%s", i, index);
    if (tp_is_float_sum(x)) total = tp_brief("(high%d%s + %s)", i, index, total);
    tp_line(source,
            x->axis == TP_TOTAL ? "p%d[block] = %s;" : EACH_COLUMN " p%d[block / col_blocks * cols + col0 + j] = %s;",
            x->access, tp_source_result(source, x, total));
}

/* ---- The function ---- */

void tp_cpu_write_entry(tp_source *source, const tp_module *module) {
    tp_line(source, "void %s(const tp_long *w, tp_long block) {", module->name);
    tp_source_declare(source);
    if (source->kernel->raises) tp_line(source, "tp_long flags[TP_FLAG_WORDS] = {0};");
}

tp_status tp_cpu_end_source(tp_source *source, tp_module *module) {
    if (source->kernel->raises) tp_line(source, "tp_publish_flags(flags, TP_GLOBAL(tp_long, w[%d]));", TP_ARG_FLAGS);
    tp_line(source, "}");
    return tp_source_end(source, module);
}

tp_status tp_cpu_generate(const tp_kernel *kernel, tp_module *module) {
    if (kernel->blocked) return tp_cpu_generate_blocks(kernel, module);
    tp_source text, *source = &text;
    TP_TRY(tp_source_begin(source, kernel, module, "#include \"strips.h\"\n"));
    tp_cpu_write_entry(source, module);
    tp_line(source, "const index_t height = (rows - 1) / row_blocks + 1, width = ((cols - 1) / col_blocks / TP_LANES + "
                    "1) * TP_LANES;");
    tp_line(source,
            "const index_t row0 = block / col_blocks * height, row1 = row0 + height < rows ? row0 + height : rows;");
    tp_line(source,
            "const index_t col0 = block %% col_blocks * width, col1 = col0 + width < cols ? col0 + width : cols;");
    tp_source_scalars(source, TP_UNIFORM, 0);
    tp_source_each_side_output(source, start_side_output);
    tp_line(source, "for (index_t row = row0; row < row1; row++) {");
    for (int i = 0; i < kernel->accesses.count; i++) tp_source_offset(source, tp_brief("r%d", i), i, false);
    for (int phase = 0; phase <= kernel->phases; phase++) write_phase(source, phase);
    tp_source_row_stores(source);
    tp_source_each_side_output(source, carry_columns);
    tp_line(source, "}");
    tp_source_each_side_output(source, finish_side_output);
    return tp_cpu_end_source(source, module);
}
