/* Kernels as CUDA, on top of kernels/schedules.cuh. A thread works on `items` vectors at once: it first issues the
 * loads of all of them, then computes. Items lie side by side along a row, or in the column and tile schedules one
 * below the other. Code for a lane is unrolled, so the compiler shares what lanes and phases have in common. */
#include "backends/cuda/codegen/generate.h"

enum { LOOP_ITEMS = 4 }; /* in each turn of a loop over a long row */

static const tp_instruction *instruction_at(const tp_source *source, int i) {
    return &source->kernel->instructions.at[i];
}
static const tp_access *access_of(const tp_source *source, const tp_instruction *x) {
    return &source->kernel->accesses.at[x->access];
}
static bool stacks_items(const tp_kernel *kernel) {
    return kernel->schedule.kind == TP_COLUMN || kernel->schedule.kind == TP_TILE;
}

static const char *vector_type(tp_dtype dtype, const char *count) {
    return tp_brief("tp_vector<tp_%s, %s>", tp_dtype_name(dtype), count);
}

/* Declares the access's column offset, and gives its address for the item at `row`, `col`. */
static const char *address(tp_source *source, int access) {
    tp_source_offset(source, tp_brief("c%d", access), access, true);
    if (source->kernel->schedule.kind != TP_ROW) tp_source_offset(source, tp_brief("r%d", access), access, false);
    return tp_brief("(p%d + (r%d + c%d))", access, access, access);
}

/* The argument that makes a vector's load or store strided. */
static const char *stepping(const tp_source *source, int access) {
    return source->kernel->accesses.at[access].pattern == TP_DENSE ? ""
                                                                   : tp_brief(", %s", tp_source_step(source, access));
}

/* ---- One item ---- */

/* Opens a loop over the items and, inside it, a test that the item exists. */
static void open_items(tp_source *source) {
    const tp_schedule *schedule = &source->kernel->schedule;
    tp_line(source, "TP_UNROLL for (int k = 0; k < ITEMS; k++) {");
    if (stacks_items(source->kernel))
        tp_line(source, "const index_t row = row0 + k * HEIGHT + y, col = col0 + x * VECTOR;");
    else
        tp_line(source, "const index_t col = col0 + (k * WIDTH + x) * VECTOR;");
    bool whole = source->kernel->specialized && schedule->items &&
                 source->kernel->cols % ((int64_t)schedule->width * schedule->vector *
                                         (stacks_items(source->kernel) ? 1 : schedule->items)) ==
                     0;
    bool full = source->kernel->specialized &&
                source->kernel->rows % ((int64_t)schedule->height * schedule->items + !schedule->items) == 0;
    tp_line(source, "if (%s%s) {", whole ? "true" : "col < cols",
            stacks_items(source->kernel) && !full ? " && row < rows" : "");
}

static void close_items(tp_source *source) {
    tp_line(source, "}");
    tp_line(source, "}");
}

/* What all rows share, such as a norm's weight, comes from the cache. So each item loads it just before its use, and it
 * takes no registers from the rows that wait for memory. */
static bool loads_late(const tp_source *source, const tp_instruction *x) {
    const tp_kernel *kernel = source->kernel;
    if (x->kind != TP_DO_LOAD || kernel->schedule.kind != TP_ROW || kernel->schedule.persistent) return false;
    const tp_access *access = access_of(source, x);
    return kernel->specialized && kernel->rows > 1 && access->split && !access->by_row.rank &&
           access->pattern == TP_DENSE && !access->cached;
}

static bool is_fetched(const tp_source *source, int i) {
    const tp_instruction *x = instruction_at(source, i);
    return source->needed[i] && x->kind == TP_DO_LOAD && !x->carry && !loads_late(source, x);
}

static void declare_loads(tp_source *source, const char *name) {
    for (int i = 0; i < source->kernel->instructions.count; i++) {
        const tp_instruction *x = instruction_at(source, i);
        if (is_fetched(source, i))
            tp_line(source, "%s %s%d[ITEMS];",
                    vector_type(x->dtype, access_of(source, x)->pattern == TP_SAME ? "1" : "VECTOR"), name, i);
    }
}

static void issue_loads(tp_source *source, const char *name) {
    open_items(source);
    for (int i = 0; i < source->kernel->instructions.count; i++) {
        const tp_instruction *x = instruction_at(source, i);
        if (!is_fetched(source, i) || access_of(source, x)->pattern == TP_ACROSS) continue;
        const char *from =
            access_of(source, x)->cached ? tp_brief("cache%d + col", x->access) : address(source, x->access);
        tp_line(source, "%s%d[k].load(%s%s);", name, i, from, stepping(source, x->access));
    }
    close_items(source);
}

static void write_loads(tp_source *source) {
    declare_loads(source, "in");
    issue_loads(source, "in");
}

/* Whether the value can differ between the lanes of a vector. */
static bool varies(const tp_source *source, int i) {
    const tp_instruction *x = instruction_at(source, i);
    if (!(x->level & TP_BY_COL)) return false;
    bool found = x->access >= 0 && access_of(source, x)->pattern != TP_SAME;
    for (int k = 0; k < x->arg_count && !found; k++) found = varies(source, x->args[k]);
    return found;
}

/* A gather of whole rows, such as an embedding, loads vectors. */
static bool gathers_vectors(const tp_source *source, const tp_instruction *x) {
    return x->kind == TP_DO_GATHER && access_of(source, x)->pattern == TP_DENSE && !varies(source, x->args[0]);
}

/* Each item would wait for its gather after the stores of the last, so all are issued first. In a row, none are stored
 * before its reductions. */
static bool gathers_early(const tp_source *source, const tp_instruction *x) {
    return gathers_vectors(source, x) && source->kernel->schedule.kind != TP_ROW && !source->kernel->scans;
}

static const char *indexed_element(const tp_source *source, const tp_instruction *x) {
    return tp_brief("at%d[%s + j * %s]", x->access, tp_source_pitch(source, x), tp_source_step(source, x->access));
}

static bool packs(const tp_source *source, const tp_instruction *x) {
    bool half = x->dtype == TP_BFLOAT16 || x->dtype == TP_FLOAT16;
    return half && source->kernel->schedule.vector > 1 && tp_source_encodes(source, x);
}

/* An index that starts each vector at a multiple of its length says so, and four lanes then share a Philox block. */
static const char *index_at_lane(const tp_source *source, int access) {
    const tp_access *a = &source->kernel->accesses.at[access];
    const char *first = tp_brief("at%d", access);
    return a->pattern == TP_DENSE ? tp_brief("((%s & -VECTOR) | j)", first)
                                  : tp_brief("%s + j * %s", first, tp_source_step(source, access));
}

static void write_lane(tp_source *source, int i) {
    const tp_instruction *x = instruction_at(source, i);
    const char *element = NULL, *live = source->kernel->schedule.kind == TP_ROW ? "if (live) " : "";
    if (x->kind == TP_DO_GATHER || x->kind == TP_DO_SCATTER) element = indexed_element(source, x);
    switch (x->kind) {
    case TP_DO_LOAD:
        if (x->carry)
            element = tp_brief("carry%d.get(j)", i);
        else if (access_of(source, x)->pattern == TP_ACROSS)
            element = tp_brief("*tile%d.at(k * HEIGHT + y, x * VECTOR + j)", x->access);
        else if (loads_late(source, x))
            element = tp_brief("in%d.get(j)", i);
        else
            element = tp_brief("in%d[k].get(%s)", i, access_of(source, x)->pattern == TP_SAME ? "0" : "j");
        break;
    case TP_DO_INDEX: element = index_at_lane(source, x->access); break;
    case TP_DO_GATHER:
        if (!gathers_vectors(source, x)) break;
        if (!gathers_early(source, x)) tp_line(source, "if (j == 0) in%d.load(&%s);", i, element);
        element = tp_brief("in%d%s.get(j)", i, gathers_early(source, x) ? "[k]" : "");
        break;
    case TP_DO_REDUCE:
        element = x->axis != TP_PER_COLUMN ? tp_brief("v%d", i)
                                           : tp_brief("v%d[%s][j]", i, stacks_items(source->kernel) ? "0" : "k");
        tp_line(source, "%s%s = %s(%s, v%d);", x->axis == TP_PER_ROW ? "" : live, element, tp_source_folder(x), element,
                x->args[0]);
        return;
    case TP_DO_STORE:
        if (packs(source, x))
            tp_line(source, "wide%d[j] = v%d;", i, x->args[0]);
        else
            tp_line(source, "out%d.set(j, %s);", i, tp_source_stored(source, x));
        return;
    case TP_DO_SCATTER:
        if (x->op == TP_SUM)
            tp_line(source, "tp_atomic_add(&%s, v%d);", element, x->args[0]);
        else
            tp_line(source, "%s = %s;", element, tp_source_stored(source, x));
        return;
    default: break;
    }
    tp_source_define(source, i, element);
}

static void write_store(tp_source *source, int i) {
    const tp_instruction *x = instruction_at(source, i);
    if (packs(source, x)) tp_line(source, "tp_pack_%s(out%d, wide%d);", tp_dtype_name(x->dtype), i, i);
    if (x->carry)
        tp_line(source, "carry%d = out%d;", x->carry - 1, i);
    else if (access_of(source, x)->pattern == TP_ACROSS)
        tp_line(source, "out%d.store(tile%d.at(k * HEIGHT + y, x * VECTOR), tile%d.STEP);", i, x->access, x->access);
    else
        tp_line(source, "%sout%d.store(at%d%s);", source->kernel->schedule.kind == TP_ROW ? "if (live) " : "", i,
                x->access, stepping(source, x->access));
}

/* Issues the early gathers, each after the instructions that find its index. */
static void write_gathers(tp_source *source) {
    int count = source->kernel->instructions.count, gathers = 0;
    bool *wanted = tp_calloc((size_t)count, sizeof *wanted);
    source->text.failed |= !wanted;
    for (int i = count - 1; wanted && i >= 0; i--) {
        const tp_instruction *x = instruction_at(source, i);
        if (source->needed[i] && gathers_early(source, x)) {
            tp_line(source, "%s in%d[ITEMS];", vector_type(x->dtype, "VECTOR"), i);
            wanted[i] = ++gathers;
        }
        for (int k = 0; wanted[i] && k < x->arg_count; k++) wanted[x->args[k]] = source->needed[x->args[k]];
    }
    if (gathers) open_items(source), tp_line(source, "constexpr int j = 0;");
    for (int i = 0; gathers && i < count; i++) {
        const tp_instruction *x = instruction_at(source, i);
        if (!wanted[i]) continue;
        if (x->access >= 0 && x->kind != TP_DO_LOAD)
            tp_line(source, "const auto at%d = %s;", x->access, address(source, x->access));
        if (gathers_early(source, x))
            tp_line(source, "in%d[k].load(&%s);", i, indexed_element(source, x));
        else
            write_lane(source, i);
    }
    if (gathers) close_items(source);
    free(wanted);
}

static void write_work(tp_source *source) {
    int count = source->kernel->instructions.count;
    open_items(source);
    for (int i = 0; i < count; i++) {
        const tp_instruction *x = instruction_at(source, i);
        if (source->needed[i] && loads_late(source, x)) {
            tp_line(source, "%s in%d;", vector_type(x->dtype, "VECTOR"), i);
            tp_line(source, "in%d.load(%s);", i, address(source, x->access));
        }
        if (!source->needed[i] || x->access < 0 || x->kind == TP_DO_LOAD || x->kind == TP_DO_REDUCE) continue;
        if (access_of(source, x)->pattern != TP_ACROSS)
            tp_line(source, "const auto at%d = %s;", x->access, address(source, x->access));
        if (gathers_vectors(source, x) && !gathers_early(source, x))
            tp_line(source, "%s in%d;", vector_type(x->dtype, "VECTOR"), i);
        if (x->kind == TP_DO_STORE) tp_line(source, "%s out%d;", vector_type(x->dtype, "VECTOR"), i);
        if (x->kind == TP_DO_STORE && packs(source, x)) tp_line(source, "float wide%d[VECTOR];", i);
    }
    tp_line(source, "TP_UNROLL for (int j = 0; j < VECTOR; j++) {");
    for (int i = 0; i < count; i++)
        if (source->needed[i]) write_lane(source, i);
    tp_line(source, "}");
    for (int i = 0; i < count; i++)
        if (source->needed[i] && instruction_at(source, i)->kind == TP_DO_STORE) write_store(source, i);
    close_items(source);
}

/* A scan's carries stay in registers, from their loads before the first row to their stores after the last. */
static void move_carries(tp_source *source, tp_instruction_kind kind) {
    for (int i = 0; i < source->kernel->instructions.count; i++) {
        const tp_instruction *x = instruction_at(source, i);
        if (!x->carry || x->kind != kind) continue;
        if (kind == TP_DO_LOAD) tp_line(source, "%s carry%d;", vector_type(x->dtype, "VECTOR"), i);
        tp_line(source, "if (const index_t row = 0, col = (block * WIDTH + x) * VECTOR; col < cols) {");
        tp_line(source, "carry%d.%s(%s%s);", x->carry - 1, kind == TP_DO_LOAD ? "load" : "store",
                address(source, x->access), stepping(source, x->access));
        tp_line(source, "}");
    }
}

/* With few threads, the loads of the next rows must be under way while these are computed. */
static void write_scan(tp_source *source) {
    tp_kernel_phase(source->kernel, 0, false, source->needed);
    move_carries(source, TP_DO_LOAD);
    declare_loads(source, "next");
    tp_line(source, "const index_t col0 = block * (WIDTH * VECTOR);");
    tp_line(source, "for (index_t ahead = 0; ahead - ITEMS < rows; ahead += ITEMS) {");
    declare_loads(source, "in");
    for (int i = 0; i < source->kernel->instructions.count; i++)
        if (is_fetched(source, i))
            tp_line(source, "TP_UNROLL for (int k = 0; k < ITEMS; k++) in%d[k] = next%d[k];", i, i);
    tp_line(source, "if (const index_t row0 = ahead; row0 < rows) {");
    issue_loads(source, "next");
    tp_line(source, "}");
    tp_line(source, "if (const index_t row0 = ahead - ITEMS; row0 >= 0) {");
    write_work(source);
    tp_line(source, "}");
    tp_line(source, "}");
    move_carries(source, TP_DO_STORE);
    tp_line(source, "}");
}

/* ---- Shared memory ---- */

/* Moves the tiles of transposed inputs in, or those of transposed outputs out, with vectors that run down a column. */
static void move_tiles(tp_source *source, bool out) {
    const tp_kernel *kernel = source->kernel;
    bool any = false;
    for (int i = 0; i < kernel->accesses.count; i++) {
        const tp_access *access = &kernel->accesses.at[i];
        if (access->pattern != TP_ACROSS || access->written != out) continue;
        if (!any && (out || kernel->schedule.persistent || kernel->in_order || kernel->col_results))
            tp_line(source, "__syncthreads();");
        any = true;
        tp_line(source, "TP_UNROLL for (int at = 0; at < HEIGHT * ITEMS * WIDTH * VECTOR; at += THREADS * ACROSS) {");
        tp_line(source, "const int mine = at + threadIdx.x * ACROSS, down = mine %% (HEIGHT * ITEMS), along = mine / "
                        "(HEIGHT * ITEMS);");
        tp_line(source, "const index_t row = row0 + down, col = col0 + along;");
        tp_line(source, "if (along >= WIDTH * VECTOR || row >= rows || col >= cols) continue;");
        tp_line(source, "%s moved;", vector_type(access->dtype, "ACROSS"));
        const char *place = address(source, i);
        tp_line(source,
                out ? "tile%2$d.take(down, along, moved), moved.store(%1$s);"
                    : "moved.load(%1$s), tile%2$d.put(down, along, moved);",
                place, i);
        tp_line(source, "}");
    }
    if (any) tp_line(source, "__syncthreads();");
}

static int declare_shared(tp_source *source) {
    const tp_kernel *kernel = source->kernel;
    int bytes = 0;
    if (kernel->schedule.cached_cols) tp_line(source, "extern __shared__ __align__(16) char shared[];");
    for (int i = 0; i < kernel->accesses.count; i++) {
        const tp_access *access = &kernel->accesses.at[i];
        const char *type = tp_dtype_name(access->dtype);
        if (access->pattern == TP_ACROSS)
            tp_line(source, "__shared__ tp_tile<tp_%s, HEIGHT * ITEMS, WIDTH * VECTOR, VECTOR> tile%d;", type, i);
        if (!access->cached) continue;
        tp_line(source, "tp_%s *const cache%d = (tp_%s *)(shared + %d);", type, i, type, bytes);
        bytes += kernel->schedule.cached_cols * tp_dtype_size(access->dtype);
    }
    return bytes;
}

static void fetch_row(tp_source *source) {
    tp_line(source, "for (index_t col = x * VECTOR; col < cols; col += WIDTH * VECTOR) {");
    for (int i = 0; i < source->kernel->accesses.count; i++)
        if (source->kernel->accesses.at[i].cached)
            tp_line(source, "tp_fetch<VECTOR * sizeof *p%d>(cache%d + col, %s);", i, i, address(source, i));
    tp_line(source, "}");
}

/* A persistent block waits for each row's loads and then computes, so it asks for its next row ahead of time. */
static void prefetch_next_row(tp_source *source) {
    const tp_kernel *kernel = source->kernel;
    tp_line(source, "if (row + row_blocks * HEIGHT < rows) {");
    tp_line(source, "const index_t row = row0 + y + row_blocks * HEIGHT;");
    open_items(source);
    for (int i = 0; i < kernel->accesses.count; i++) {
        const tp_access *access = &kernel->accesses.at[i];
        if (access->value < 0 || access->written || access->indirect || !access->by_row.rank ||
            access->pattern == TP_STRIDED)
            continue;
        tp_source_offset(source, tp_brief("r%d", i), i, false);
        tp_line(source, "tp_prefetch(%s);", address(source, i));
    }
    close_items(source);
    tp_line(source, "}");
}

/* ---- Long sums, which a thread keeps in two parts: see tp_source_carry ---- */

static bool is_long_sum(const tp_source *source, const tp_instruction *x) {
    const tp_schedule *schedule = &source->kernel->schedule;
    return tp_is_float_sum(x) && (x->axis == TP_PER_ROW ? !schedule->items : schedule->long_sums);
}

/* Opens a loop over a thread's accumulators for one reduction, and gives the subscript of each. */
static const char *open_accumulators(tp_source *source, const tp_instruction *x) {
    if (x->axis != TP_PER_COLUMN) return tp_line(source, "{"), "";
    tp_line(source, "TP_UNROLL for (int j = 0; j < %s * VECTOR; j++) {", stacks_items(source->kernel) ? "1" : "ITEMS");
    return "[j / VECTOR][j % VECTOR]";
}

static void start_long_sum(tp_source *source, int i) {
    if (is_long_sum(source, instruction_at(source, i))) tp_line(source, "decltype(v%d) high%d = {};", i, i);
}

static void carry_long_sums(tp_source *source) {
    for (int i = 0; i < source->kernel->instructions.count; i++) {
        if (!source->needed[i] || !is_long_sum(source, instruction_at(source, i))) continue;
        tp_source_carry(source, i, open_accumulators(source, instruction_at(source, i)));
        tp_line(source, "}");
    }
}

static void finish_long_sum(tp_source *source, int i) {
    if (!is_long_sum(source, instruction_at(source, i))) return;
    const char *index = open_accumulators(source, instruction_at(source, i));
    tp_line(source, "v%d%s += high%d%s;", i, index, i, index);
    tp_line(source, "}");
}

/* ---- Schedules ---- */

/* One pass over the thread's share of a row. A share held in registers is loaded before the first. */
static void write_pass(tp_source *source) {
    bool loops = !source->kernel->schedule.items;
    if (loops) tp_line(source, "for (index_t col0 = 0; col0 < cols; col0 += ITEMS * WIDTH * VECTOR) {");
    if (loops || source->kernel->schedule.kind != TP_ROW) write_loads(source);
    move_tiles(source, false);
    write_gathers(source);
    write_work(source);
    carry_long_sums(source);
    move_tiles(source, true);
    if (loops) tp_line(source, "}");
}

/* Threads past the last row repeat it and write nothing, so that all reach every barrier. */
static void write_row(tp_source *source) {
    const tp_kernel *kernel = source->kernel;
    int count = kernel->instructions.count;
    bool full = kernel->schedule.height == 1 || (kernel->specialized && kernel->rows % kernel->schedule.height == 0);
    tp_line(source, "const bool live = %s;", full ? "true" : "row0 + y < rows");
    tp_line(source, "const index_t row = live ? row0 + y : rows - 1;");
    for (int i = 0; i < kernel->accesses.count; i++) tp_source_offset(source, tp_brief("r%d", i), i, false);
    for (int i = 0; i < count; i++) source->needed[i] = instruction_at(source, i)->level & TP_BY_COL;
    if (kernel->schedule.items) write_loads(source);
    if (kernel->schedule.items && kernel->schedule.persistent) prefetch_next_row(source);
    if (kernel->schedule.cached_cols) fetch_row(source);
    for (int phase = 0; phase <= kernel->phases; phase++) {
        tp_source_scalars(source, TP_BY_ROW, phase);
        if (!phase && kernel->schedule.cached_cols) tp_line(source, "tp_await_fetches();");
        if (!tp_kernel_phase(kernel, phase, true, source->needed)) continue;
        for (int step = 0; step < 2; step++) {
            for (int i = 0; i < count; i++) {
                const tp_instruction *x = instruction_at(source, i);
                if (!source->needed[i] || x->kind != TP_DO_REDUCE || x->axis != TP_PER_ROW) continue;
                if (step) {
                    finish_long_sum(source, i);
                    tp_line(source, "v%d = tp_fold_row<WIDTH, THREADS, %s>(v%d);", i, tp_source_folder(x), i);
                } else {
                    tp_line(source, "%s v%d = %s;", tp_source_type(x->type), i, tp_source_identity(x));
                    start_long_sum(source, i);
                }
            }
            if (!step) write_pass(source);
        }
    }
    tp_line(source, "if (live && x == 0) {");
    tp_source_row_stores(source);
    tp_line(source, "}");
}

static void start_side_output(tp_source *source, int i) {
    const tp_instruction *x = instruction_at(source, i);
    const char *type = tp_source_type(x->type), *identity = tp_source_identity(x),
               *items = stacks_items(source->kernel) ? "1" : "ITEMS";
    if (x->axis == TP_TOTAL) {
        tp_line(source, "%s v%d = %s;", type, i, identity);
    } else {
        tp_line(source, "%s v%d[%s][VECTOR];", type, i, items);
        tp_line(source, "TP_UNROLL for (int j = 0; j < %s * VECTOR; j++) v%d[j / VECTOR][j %% VECTOR] = %s;", items, i,
                identity);
    }
    start_long_sum(source, i);
}

void tp_cuda_finish_total(tp_source *source, int i) {
    const tp_instruction *x = instruction_at(source, i);
    tp_line(source, "v%d = tp_fold_row<THREADS, THREADS, %s>(v%d);", i, tp_source_folder(x), i);
    tp_line(source, "if (threadIdx.x == 0) p%d[block] = %s;", x->access,
            tp_source_result(source, x, tp_brief("v%d", i)));
}

static void finish_side_output(tp_source *source, int i) {
    const tp_instruction *x = instruction_at(source, i);
    finish_long_sum(source, i);
    if (x->axis == TP_TOTAL) {
        tp_cuda_finish_total(source, i);
        return;
    }
    tp_line(source, "TP_UNROLL for (int k = 0; k < %s; k++) {", stacks_items(source->kernel) ? "1" : "ITEMS");
    tp_line(source, "tp_fold_columns<WIDTH, HEIGHT, %s>(v%d[k], [=](int along, %s total) {", tp_source_folder(x), i,
            tp_source_type(x->type));
    tp_line(source, "const index_t col = col0 + k * WIDTH * VECTOR + along;");
    tp_line(source, "if (col < cols) p%d[block / col_blocks * cols + col] = %s;", x->access,
            tp_source_result(source, x, "total"));
    tp_line(source, "});");
    tp_line(source, "}");
}

tp_status tp_cuda_begin_source(tp_source *source, const tp_kernel *kernel, tp_module *module, const char *header) {
    const char *approximate = tp_cuda_approximates(kernel) ? "#define TP_APPROXIMATE\n" : "";
    return tp_source_begin(source, kernel, module, tp_brief("%s#include \"%s\"\n", approximate, header));
}

void tp_cuda_write_entry(tp_source *source, tp_module *module, const char *bounds) {
    const tp_kernel *kernel = source->kernel;
    tp_line(source, "extern \"C\" __global__ void __launch_bounds__(%s) %s(const tp_arguments<%d> arguments) {", bounds,
            module->name, kernel->listed ? 2 : kernel->argument_count);
    tp_line(source, "tp_start_next_kernel();");
    tp_line(source, "tp_await_last_kernel();");
    module->overlaps = true;
    if (kernel->listed) {
        tp_line(source, "const tp_long *const table = TP_GLOBAL(const tp_long, arguments.at[0]);");
        tp_line(source, "const int subkernel = tp_list_subkernel(table, (int)arguments.at[1], blockIdx.x);");
        tp_line(source, "const tp_long *const w = table + arguments.at[1] + (tp_long)subkernel * %d;",
                kernel->argument_count);
    } else {
        tp_line(source, "const auto &w = arguments.at;");
    }
    tp_line(source, "const index_t block = blockIdx.x%s;", kernel->listed ? " - table[subkernel]" : "");
    tp_source_declare(source);
    if (kernel->raises) tp_line(source, "tp_long *const flags = TP_GLOBAL(tp_long, w[%d]);", TP_ARG_FLAGS);
}

/* Declares the first column and row of a block that takes `sweep` rows at a time. */
static void place_block(tp_source *source, const char *sweep) {
    const tp_schedule *schedule = &source->kernel->schedule;
    const char *across = "block % col_blocks", *down = "block / col_blocks";
    if (schedule->kind == TP_ROW) across = "0", down = "block";
    if (schedule->slab) {
        tp_line(source, "constexpr int SLAB = %d;", schedule->slab);
        across = "(block / SLAB / row_blocks * SLAB + block % SLAB)", down = "block / SLAB % row_blocks";
    }
    tp_line(source, "const index_t col0 = %s * (WIDTH * VECTOR);", across);
    tp_line(source, "index_t row0 = %s * (%s);", down, sweep);
}

tp_status tp_cuda_generate(const tp_kernel *kernel, tp_module *module) {
    if (kernel->blocked) return tp_cuda_generate_blocks(kernel, module);
    tp_source text, *source = &text;
    const tp_schedule *schedule = &kernel->schedule;
    TP_TRY(tp_cuda_begin_source(source, kernel, module, "schedules.cuh"));
    tp_line(source,
            "constexpr int WIDTH = %d, HEIGHT = %d, THREADS = WIDTH * HEIGHT, VECTOR = %d, ITEMS = %d, ACROSS = %d;\n",
            schedule->width, schedule->height, schedule->vector, schedule->items ? schedule->items : LOOP_ITEMS,
            schedule->across_vector);
    tp_cuda_write_entry(source, module, schedule->cached_cols && schedule->width < 1024 ? "THREADS, 2" : "THREADS");
    tp_line(source, "const int x = threadIdx.x %% WIDTH, y = HEIGHT == 1 ? 0 : threadIdx.x / WIDTH;");
    module->threads = schedule->width * schedule->height;
    module->shared_bytes = declare_shared(source);
    tp_source_scalars(source, TP_UNIFORM, 0);
    if (kernel->scans) return write_scan(source), tp_source_end(source, module);
    for (int i = 0; i < kernel->instructions.count; i++)
        if (tp_is_side_output(instruction_at(source, i))) start_side_output(source, i);

    const char *sweep = stacks_items(kernel) ? "HEIGHT * ITEMS" : "HEIGHT";
    if (schedule->kind == TP_POINTWISE) {
        tp_line(source, "const index_t row = 0, col0 = block * (ITEMS * WIDTH * VECTOR);");
        tp_line(source, "{");
    } else {
        place_block(source, sweep);
        if (schedule->persistent || kernel->in_order || kernel->col_results)
            tp_line(source, "for (; row0 < rows; row0 += row_blocks * (%s)) {", sweep);
        else
            tp_line(source, "{");
    }
    if (schedule->kind == TP_ROW)
        write_row(source);
    else if (tp_kernel_phase(kernel, 0, false, source->needed))
        write_pass(source);
    tp_line(source, "}");

    for (int i = 0; i < kernel->instructions.count; i++)
        if (tp_is_side_output(instruction_at(source, i))) finish_side_output(source, i);
    tp_line(source, "}");
    return tp_source_end(source, module);
}
