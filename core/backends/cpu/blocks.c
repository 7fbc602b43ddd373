/* The block schedule (compiler/blocks.h) on a CPU, on top of kernels/blocks.h. A call takes one tile, and works on one
 * strip of a line at a time, in arrays that stay in the first-level cache. */
#include "compiler/blocks.h"
#include "backends/cpu/cpu.h"

enum { TILE = 128, FLAT_TILE = 1 << 14 };

void tp_cpu_schedule_blocks(tp_kernel *kernel) {
    kernel->schedule.width = kernel->line ? TILE : FLAT_TILE;
    kernel->schedule.height = kernel->line ? TILE : 1;
    kernel->row_blocks = tp_ceil_div(kernel->rows, kernel->schedule.height);
    kernel->col_blocks = tp_ceil_div(kernel->cols, kernel->schedule.width);
}

static int lanes_of(const tp_kernel *kernel) { return kernel->line ? TILE : TP_LONGEST_RUN; }

/* The entries of a value with that span that lie inside the matrix. */
static const char *filled(int span) { return tp_brief("(count + %d) / %d", span - 1, span); }

/* Does `statement` for each entry j of an access that lies inside the matrix, whose offset is `place`. */
static void each_entry(tp_source *source, int access, const char *statement) {
    const tp_access *a = &source->kernel->accesses.at[access];
    int entries = tp_entries(lanes_of(source->kernel), a->span), straight = (int)tp_min(a->straight, entries);
    tp_line(source, "for (int from = 0; from < %s; from += %d)", filled(a->span), straight);
    tp_blocks_open_offset(source, access, "from");
    tp_line(source, "TP_EACH(step, %s) {", straight < entries ? tp_brief("%d", straight) : filled(a->span));
    tp_line(source, "const index_t j = from + step, place = at + step * %s;", tp_source_step(source, access));
    tp_line(source, "%s", statement);
    tp_line(source, "}");
    tp_line(source, "}");
}

static void write_input(tp_source *source, int i, const tp_instruction *x) {
    int span = x->access >= 0 ? source->kernel->accesses.at[x->access].span : 1;
    int entries = tp_entries(lanes_of(source->kernel), span);
    bool bits = x->kind == TP_DO_LOAD || x->kind == TP_DO_TRANSPOSE;
    tp_line(source, "tp_%s in%d[%d];", bits ? tp_dtype_name(x->dtype) : "long", i, entries);
    if (x->kind == TP_DO_TRANSPOSE)
        tp_line(source, "TP_EACH(j, count) in%d[j] = staged%d[j][line - line0];", i, x->args[0]);
    else
        each_entry(source, x->access,
                   x->kind == TP_DO_GATHER
                       ? tp_brief("in%d[j] = place;", i)
                       : tp_brief(bits ? "in%d[j] = p%d[place];" : "in%d[j] = p%d + place;", i, x->access));
    tp_line(source, "TP_FILL_OUT(in%d, %s, %d);", i, filled(span), entries);
}

static void write_output(tp_source *source, int i, const tp_instruction *x) {
    if (x->kind == TP_DO_STAGE) {
        tp_line(source, "TP_EACH(j, %d) staged%d[line - line0][j] = a%d[j];", TILE, i, i);
    } else if (x->kind == TP_DO_STORE) {
        each_entry(source, x->access, tp_brief("p%d[place] = a%d[j];", x->access, i));
    } else if (x->axis == TP_PER_COLUMN) {
        tp_line(source, "TP_EACH(j, count) v%d[j] = %s(v%d[j], a%d[j]);", i, tp_source_folder(x), i, i);
    } else {
        const char *type = tp_source_type(x->type);
        tp_line(source, "%s strip%d[TP_STRIP];", type, i);
        tp_line(source, "TP_EACH(j, %s) strip%d[j] = a%d[j];", filled(x->grain), i, i);
        tp_line(source, "TP_FOLD_STRIP(%s, %s, %s, v%d, strip%d, %s);", type, tp_source_folder(x),
                tp_source_identity(x), i, i, filled(x->grain));
    }
}

static void write_side(tp_source *source, int side) {
    const tp_kernel *kernel = source->kernel;
    const tp_instruction *all = kernel->instructions.at;
    int lanes = lanes_of(kernel);
    tp_line(source, "{");
    tp_line(source, side ? "const index_t length = rows, line0 = col0, line1 = col1, column0 = row0, column1 = row1;"
                         : "const index_t length = cols, line0 = row0, line1 = row1, column0 = col0, column1 = col1;");
    tp_line(source, "for (index_t line = line0; line < line1; line++)");
    tp_line(source, "for (index_t column = column0; column < column1; column += %d) {", lanes);
    tp_line(source, "const int count = (int)(column1 - column < %d ? column1 - column : %d);", lanes, lanes);
    for (int i = 0; i < kernel->instructions.count; i++)
        if (tp_blocks_reads(&all[i], side)) write_input(source, i, &all[i]);
    tp_blocks_write_body(source, side, lanes, false);
    for (int i = 0; i < kernel->instructions.count; i++)
        if (tp_blocks_writes(&all[i], side)) write_output(source, i, &all[i]);
    tp_line(source, "}");
    tp_line(source, "}");
}

static void start_side_output(tp_source *source, int i, const tp_instruction *x) {
    const char *type = tp_source_type(x->type), *identity = tp_source_identity(x);
    if (x->axis == TP_TOTAL)
        tp_line(source, "%s v%d = %s;", type, i, identity);
    else
        tp_line(source, "%s v%d[%d]; TP_EACH(j, %d) v%d[j] = %s;", type, i, TILE, TILE, i, identity);
}

static void finish_side_output(tp_source *source, int i, const tp_instruction *x) {
    if (x->axis == TP_TOTAL)
        tp_line(source, "p%d[block] = %s;", x->access, tp_source_result(source, x, tp_brief("v%d", i)));
    else
        tp_line(source, "for (index_t j = 0; j < col1 - col0; j++) p%d[block / col_blocks * cols + col0 + j] = %s;",
                x->access, tp_source_result(source, x, tp_brief("v%d[j]", i)));
}

tp_status tp_cpu_generate_blocks(const tp_kernel *kernel, tp_module *module) {
    tp_source text, *source = &text;
    int height = kernel->schedule.height, width = kernel->schedule.width;
    bool stages = false;
    TP_TRY(tp_source_begin(source, kernel, module, "#include \"blocks.h\"\n"));
    tp_cpu_write_entry(source, module);
    tp_line(source, "const index_t row0 = block / col_blocks * %d, row1 = row0 + %d < rows ? row0 + %d : rows;", height,
            height, height);
    tp_line(source, "const index_t col0 = block %% col_blocks * %d, col1 = col0 + %d < cols ? col0 + %d : cols;", width,
            width, width);
    for (int i = 0; i < kernel->instructions.count; i++) {
        const tp_instruction *x = &kernel->instructions.at[i];
        /* The padding keeps a column's elements out of one another's cache sets. */
        if (x->kind == TP_DO_STAGE)
            tp_line(source, "tp_%s staged%d[%d][%d];", tp_dtype_name(x->dtype), i, TILE, TILE + 16);
        stages |= x->kind == TP_DO_STAGE;
    }
    tp_source_scalars(source, TP_UNIFORM, 0);
    tp_source_each_side_output(source, start_side_output);
    for (int side = 0; side <= stages; side++) write_side(source, side);
    tp_source_each_side_output(source, finish_side_output);
    return tp_cpu_end_source(source, module);
}
