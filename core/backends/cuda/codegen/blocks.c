/* The block schedule (compiler/blocks.h) on a GPU, on top of kernels/blocks.cuh. A block of threads takes one tile. A
 * thread holds one vector of a line, so a run lies in its registers or in a few neighbouring lanes. */
#include "compiler/blocks.h"
#include "backends/cuda/codegen/generate.h"

enum {
    THREADS = 256,
    LANES = 8,
    LONG_RUN = 64,
    TILE_ROWS = 128,
    TILE_COLS = 64,
    BYTES_IN_FLIGHT = 64, /* of a thread's loads */
    TILE_PADDING = 16     /* bytes, as in tp_staging */
};

static int lanes_of(const tp_kernel *kernel, int side) {
    return side ? kernel->schedule.across_vector : kernel->schedule.vector;
}

/* The bytes that a side loads for each position. */
static int loaded_bytes(const tp_kernel *kernel, int side) {
    int bytes = 0;
    for (const tp_access *a = kernel->accesses.at; a < kernel->accesses.at + kernel->accesses.count; a++)
        if (a->side == side && a->value >= 0 && !a->written && !a->indirect && a->span == 1 && a->by_col.rank &&
            tp_map_distinct(&a->map) > TP_LONGEST_RUN)
            bytes += tp_dtype_size(a->dtype);
    return bytes;
}

/* The vectors whose loads a thread issues together. */
static int batch_of(const tp_kernel *kernel, int side, int most) {
    int batch = 1, bytes = loaded_bytes(kernel, side) * lanes_of(kernel, side);
    while (bytes && batch < tp_min(most, 8) && 2 * batch * bytes <= BYTES_IN_FLIGHT) batch *= 2;
    return batch;
}

static bool stages(const tp_kernel *kernel) {
    for (int i = 0; i < kernel->instructions.count; i++)
        if (kernel->instructions.at[i].kind == TP_DO_STAGE) return true;
    return false;
}

/* A format's arithmetic, not memory, bounds its kernel. Twice the lanes halve the work on scales, which pays in long
 * runs and down columns, but not beside random numbers. */
static int most_lanes(const tp_kernel *kernel, int side) {
    bool wide = kernel->exact_ops && (side || tp_longest_run(kernel, 0) >= LONG_RUN);
    for (int i = 0; i < kernel->instructions.count; i++) {
        const tp_instruction *x = &kernel->instructions.at[i];
        wide &= x->kind != TP_DO_APPLY || !(tp_op_table[x->op].traits & TP_TRAIT_RANDOM);
    }
    return wide ? 2 * LANES : LANES;
}

void tp_cuda_schedule_blocks(tp_kernel *kernel) {
    tp_schedule *schedule = &kernel->schedule;
    schedule->vector = (int)tp_min(most_lanes(kernel, 0), kernel->cols & -kernel->cols);
    schedule->across_vector = stages(kernel) ? (int)tp_min(most_lanes(kernel, 1), kernel->rows & -kernel->rows) : 0;
    for (tp_access *a = kernel->accesses.at; a < kernel->accesses.at + kernel->accesses.count; a++) {
        int entries = tp_entries(lanes_of(kernel, a->side), a->span);
        if (a->pattern == TP_DENSE && (a->straight < entries || !tp_access_aligned(a, &a->by_col, entries)))
            a->pattern = TP_STRIDED;
    }
    schedule->items = batch_of(kernel, 0, 4);
    schedule->width =
        kernel->line ? (int)tp_max(TILE_COLS, tp_longest_run(kernel, 0)) : THREADS * schedule->vector * schedule->items;
    schedule->height = kernel->line ? (int)tp_max(TILE_ROWS, tp_longest_run(kernel, 1)) : 1;
    schedule->items = batch_of(kernel, 0, schedule->width * schedule->height / (THREADS * schedule->vector));
    kernel->row_blocks = tp_ceil_div(kernel->rows, schedule->height);
    kernel->col_blocks = tp_ceil_div(kernel->cols, schedule->width);
}

/* ---- One side ---- */

typedef struct {
    tp_source *source;
    const tp_instruction *all;
    int count, side, lanes;
} Side;

static const tp_access *access_of(const Side *side, int i) {
    return &side->source->kernel->accesses.at[side->all[i].access];
}

static int entries_of(const Side *side, int i) {
    return tp_entries(side->lanes, side->all[i].access >= 0 ? access_of(side, i)->span : 1);
}

static const char *vector_type(const Side *side, int i) {
    return tp_brief("tp_vector<tp_%s, %d>", tp_dtype_name(side->all[i].dtype), entries_of(side, i));
}

/* Threads past the matrix's edge repeat positions inside it and write nothing, so that all take part in shuffles. */
static void open_items(const Side *side) {
    const tp_kernel *kernel = side->source->kernel;
    bool whole_rows = !kernel->line || (kernel->specialized && kernel->rows % kernel->schedule.height == 0);
    bool whole_cols = kernel->specialized && kernel->cols % kernel->schedule.width == 0;
    bool whole_lines = side->side ? whole_cols : whole_rows, whole_length = side->side ? whole_rows : whole_cols;
    tp_line(side->source, "TP_UNROLL for (int k = 0; k < BATCH; k++) {");
    tp_line(side->source, "const unsigned item = (first + k) * THREADS + threadIdx.x;");
    tp_line(side->source,
            "const int y = LINES == 1 ? 0 : item / (LENGTH / LANES), x = item %% (LENGTH / LANES) * LANES;");
    tp_line(side->source, "const bool has_line = %s, has_column = %s, live = has_line && has_column;",
            whole_lines ? "true" : "line0 + y < lines", whole_length ? "true" : "column0 + x < length");
    tp_line(side->source,
            "const index_t line = has_line ? line0 + y : 0, column = has_column ? column0 + x : x %% RUN;");
}

/* Does `statement` for each entry j of an access, whose offset is `at`. */
static void each_entry(const Side *side, int i, const char *statement) {
    tp_source *source = side->source;
    int access = side->all[i].access, straight = (int)tp_min(access_of(side, i)->straight, entries_of(side, i));
    tp_line(source, "TP_UNROLL for (int from = 0; from < %d; from += %d)", entries_of(side, i), straight);
    tp_blocks_open_offset(source, access, "from");
    tp_line(source, "TP_UNROLL for (int j = from; j < from + %d; j++) {", straight);
    /* An index that starts each vector at a multiple of its length says so, and lanes then share a Philox block. */
    if (access_of(side, i)->value < 0 && access_of(side, i)->pattern == TP_DENSE)
        tp_line(source, "const tp_long place = ((p%d + at) & -%d) | j;", access, straight);
    else
        tp_line(source, "const auto place = %sat + (j - from) * %s;",
                access_of(side, i)->value < 0 ? tp_brief("p%d + ", access) : "", tp_source_step(source, access));
    tp_line(source, "%s", statement);
    tp_line(source, "}");
    tp_line(source, "}");
}

static void move_vector(const Side *side, int i, const char *vector, bool out) {
    int access = side->all[i].access;
    if (access_of(side, i)->pattern != TP_DENSE) {
        each_entry(side, i,
                   out ? tp_brief("p%d[place] = %s.get(j);", access, vector)
                       : tp_brief("%s.set(j, p%d[place]);", vector, access));
        return;
    }
    tp_blocks_open_offset(side->source, access, "0");
    tp_line(side->source, "%s.%s(p%d + at);", vector, out ? "store" : "load", access);
    tp_line(side->source, "}");
}

static bool loads(const Side *side, int i) {
    return tp_blocks_reads(&side->all[i], side->side) && side->all[i].kind == TP_DO_LOAD;
}

static void write_loads(const Side *side) {
    for (int i = 0; i < side->count; i++)
        if (loads(side, i)) tp_line(side->source, "%s loaded%d[BATCH];", vector_type(side, i), i);
    open_items(side);
    for (int i = 0; i < side->count; i++)
        if (loads(side, i)) move_vector(side, i, tp_brief("loaded%d[k]", i), false);
    tp_line(side->source, "}");
}

static void write_input(const Side *side, int i) {
    const tp_instruction *x = &side->all[i];
    const char *type = x->kind == TP_DO_INDEX    ? "tp_long"
                       : x->kind == TP_DO_GATHER ? "index_t"
                                                 : tp_brief("tp_%s", tp_dtype_name(x->dtype));
    tp_line(side->source, "%s in%d[%d];", type, i, entries_of(side, i));
    if (x->kind == TP_DO_LOAD)
        tp_line(side->source, "TP_EACH(j, %d) in%d[j] = loaded%d[k].get(j);", entries_of(side, i), i, i);
    else if (x->kind == TP_DO_TRANSPOSE)
        tp_line(side->source, "TP_EACH(j, LANES) in%d[j] = staged%d.at(x, y)[j * TILE_COLS];", i, x->args[0]);
    else
        each_entry(side, i, tp_brief("in%d[j] = place;", i));
}

static void write_output(const Side *side, int i) {
    tp_source *source = side->source;
    const tp_instruction *x = &side->all[i];
    const char *writes = x->grain > side->lanes ? tp_brief("live && x %% %d == 0", x->grain) : "live";
    if (x->kind == TP_DO_REDUCE) {
        const char *total = x->axis == TP_TOTAL ? tp_brief("v%d", i) : tp_brief("v%d[j]", i);
        tp_line(source, "if (%s) TP_EACH(j, %d) %s = %s(%s, a%d[j]);", writes, tp_entries(side->lanes, x->grain), total,
                tp_source_folder(x), total, i);
        return;
    }
    tp_line(source, "%s out%d;", vector_type(side, i), i);
    tp_line(source, "tp_fill_%s(out%d, a%d);", x->dtype == TP_FLOAT16 ? "float16" : "vector", i, i);
    if (x->kind == TP_DO_STAGE) {
        tp_line(source, "out%d.store(staged%d.at(y, x));", i, i);
        return;
    }
    if (x->grain > side->lanes) tp_line(source, "__syncwarp(); /* other lanes may have read what this overwrites */");
    tp_line(source, "if (%s) {", writes);
    move_vector(side, i, tp_brief("out%d", i), true);
    tp_line(source, "}");
}

static void write_side(tp_source *source, int number) {
    const tp_kernel *kernel = source->kernel;
    const Side side = {source, kernel->instructions.at, kernel->instructions.count, number, lanes_of(kernel, number)};
    tp_line(source, "{");
    tp_line(source, "constexpr int LANES = %d, RUN = %d, BATCH = %d, LINES = %s, LENGTH = %s;", side.lanes,
            tp_longest_run(kernel, number), number ? 1 : kernel->schedule.items, number ? "TILE_COLS" : "TILE_ROWS",
            number ? "TILE_ROWS" : "TILE_COLS");
    tp_line(source, number ? "const index_t lines = cols, length = rows, line0 = col0, column0 = row0;"
                           : "const index_t lines = rows, length = cols, line0 = row0, column0 = col0;");
    tp_line(source, "TP_ROLLED for (int first = 0; first < LINES * LENGTH / (THREADS * LANES); first += BATCH) {");
    write_loads(&side);
    open_items(&side);
    for (int i = 0; i < side.count; i++)
        if (tp_blocks_reads(&side.all[i], number)) write_input(&side, i);
    tp_blocks_write_body(source, number, side.lanes, true);
    for (int i = 0; i < side.count; i++)
        if (tp_blocks_writes(&side.all[i], number)) write_output(&side, i);
    tp_line(source, "}");
    tp_line(source, "}");
    tp_line(source, "}");
}

/* ---- The kernel ---- */

static int declare_staging(tp_source *source) {
    const tp_kernel *kernel = source->kernel;
    const tp_schedule *schedule = &kernel->schedule;
    int bytes = 0;
    if (!schedule->across_vector) return 0;
    tp_line(source, "extern __shared__ __align__(16) char shared[];");
    for (int i = 0; i < kernel->instructions.count; i++) {
        const tp_instruction *x = &kernel->instructions.at[i];
        if (x->kind != TP_DO_STAGE) continue;
        const char *type = tp_dtype_name(x->dtype);
        tp_line(source, "const tp_staging<tp_%s, TILE_COLS, %d> staged%d = {(tp_%s *)(shared + %d)};", type,
                schedule->across_vector, i, type, bytes);
        bytes += schedule->height * schedule->width * tp_dtype_size(x->dtype) +
                 schedule->height / schedule->across_vector * TILE_PADDING;
    }
    return bytes;
}

static void start_side_output(tp_source *source, int i, const tp_instruction *x) {
    const char *type = tp_source_type(x->type), *identity = tp_source_identity(x);
    int lanes = source->kernel->schedule.vector;
    if (x->axis == TP_TOTAL)
        tp_line(source, "%s v%d = %s;", type, i, identity);
    else
        tp_line(source, "%s v%d[%d]; TP_EACH(j, %d) v%d[j] = %s;", type, i, lanes, lanes, i, identity);
}

static void finish_side_output(tp_source *source, int i, const tp_instruction *x) {
    if (x->axis == TP_TOTAL) {
        tp_cuda_finish_total(source, i);
        return;
    }
    int across = source->kernel->schedule.width / source->kernel->schedule.vector;
    tp_line(source, "tp_fold_columns<%d, %d, %s>(v%d, [=](int along, %s total) {", across, THREADS / across,
            tp_source_folder(x), i, tp_source_type(x->type));
    tp_line(source, "if (col0 + along < cols) p%d[block / col_blocks * cols + col0 + along] = %s;", x->access,
            tp_source_result(source, x, "total"));
    tp_line(source, "});");
}

tp_status tp_cuda_generate_blocks(const tp_kernel *kernel, tp_module *module) {
    tp_source text, *source = &text;
    TP_TRY(tp_cuda_begin_source(source, kernel, module, "blocks.cuh"));
    tp_line(source, "constexpr int THREADS = %d, TILE_ROWS = %d, TILE_COLS = %d;\n", THREADS, kernel->schedule.height,
            kernel->schedule.width);
    /* An optimiser's threads load one vector of each input and then compute for long. More of them hide the loads, and
     * that is worth a few spills. */
    bool crowded = kernel->listed && !kernel->line && kernel->schedule.items == 1;
    tp_cuda_write_entry(source, module, crowded ? "THREADS, 4" : "THREADS");
    module->threads = THREADS;
    module->shared_bytes = declare_staging(source);
    tp_source_scalars(source, TP_UNIFORM, 0);
    tp_source_each_side_output(source, start_side_output);
    tp_line(source, kernel->line
                        ? "const index_t row0 = block / col_blocks * TILE_ROWS, col0 = block %% col_blocks * TILE_COLS;"
                        : "const index_t row0 = 0, col0 = block * TILE_COLS;");
    write_side(source, 0);
    if (kernel->schedule.across_vector) {
        tp_line(source, "__syncthreads();");
        write_side(source, 1);
    }
    tp_source_each_side_output(source, finish_side_output);
    tp_line(source, "}");
    return tp_source_end(source, module);
}
