#include "compiler/blocks.h"

int tp_longest_run(const tp_kernel *kernel, int side) {
    int longest = 1;
    for (const tp_instruction *x = kernel->instructions.at; x < kernel->instructions.at + kernel->instructions.count;
         x++)
        if (x->side == side) longest = (int)tp_max(longest, (int64_t)x->grain * tp_max(x->run, 1));
    return longest;
}

static bool repeats_briefly(const tp_kernel *kernel) {
    enum { BRIEF = 4 };
    if (kernel->folds_rows || kernel->col_results || kernel->scatters || kernel->in_order) return false;
    bool found = false;
    for (int i = 0; i < kernel->accesses.count && !tp_kernel_transposed_cols(kernel); i++) {
        const tp_map *map = &kernel->accesses.at[i].map;
        int64_t size = map->rank > 1 && !map->stride[map->rank - 1] ? map->size[map->rank - 1] : 0;
        found |= size == 2 || size == BRIEF;
    }
    return found;
}

bool tp_blocks_claim(tp_kernel *kernel) {
    if (!kernel->blocked && !repeats_briefly(kernel)) return false;
    kernel->blocked = true;
    kernel->schedule.kind = TP_BLOCK;
    tp_kernel_shape(kernel, kernel->line ? kernel->line : kernel->rows * kernel->cols);
    return true;
}

bool tp_blocks_reads(const tp_instruction *x, int side) {
    return x->side == side && x->level && x->kind < TP_DO_REDUCE && (x->access >= 0 || x->kind == TP_DO_TRANSPOSE);
}

bool tp_blocks_writes(const tp_instruction *x, int side) {
    return x->side == side && x->kind >= TP_DO_REDUCE && (x->access >= 0 || x->kind == TP_DO_STAGE);
}

void tp_blocks_open_offset(tp_source *source, int access, const char *entry) {
    int span = source->kernel->accesses.at[access].span;
    tp_line(source, "{");
    tp_line(source, "const index_t row = line, col = (column >> %d) + %s, cols = length >> %d;", __builtin_ctz(span),
            entry, __builtin_ctz(span));
    tp_source_offset(source, "down", access, false);
    tp_source_offset(source, "along", access, true);
    tp_line(source, "const index_t at = down + along;");
}

/* ---- The body. Neighbouring instructions of one span share a loop, and values pass between loops in arrays. ---- */

typedef struct {
    tp_source *source;
    const tp_instruction *all;
    int side, lanes;
    bool wide_halves;
    int first, end; /* the instructions of the loop being written, among those of other sides and uniform ones */
} Body;

/* It leaves its operand in an array: for the backend, or to be folded or transformed when the loop has ended. */
static bool collects(const tp_instruction *x) { return x->kind >= TP_DO_HADAMARD; }

static bool belongs(const Body *body, int i) {
    return body->all[i].side == body->side && (body->all[i].level || collects(&body->all[i]));
}

static int entries_of(const Body *body, int i) {
    const tp_instruction *x = &body->all[i];
    return tp_entries(body->lanes, collects(x) ? x->grain : x->span);
}

/* What encodes a rounded value takes the value from before the rounding. */
static bool reads(const Body *body, int reader, int value) {
    const tp_instruction *x = &body->all[reader];
    bool encodes = x->kind == TP_DO_BITCAST || x->kind == TP_DO_STORE || x->kind == TP_DO_STAGE;
    for (int k = 0; k < x->arg_count && x->kind != TP_DO_TRANSPOSE; k++) {
        const tp_instruction *arg = &body->all[x->args[k]];
        if (x->args[k] == value || (encodes && arg->kind == TP_DO_ROUND && arg->args[0] == value)) return true;
    }
    return false;
}

static bool read_between(const Body *body, int value, int first, int end) {
    for (int i = first; i < end; i++)
        if (belongs(body, i) && reads(body, i, value)) return true;
    return false;
}

static int end_of_loop(const Body *body) {
    int count = body->source->kernel->instructions.count;
    for (int i = body->first + 1; i < count; i++) {
        if (!belongs(body, i)) continue;
        if (entries_of(body, i) != entries_of(body, body->first)) return i;
        for (int made = body->first; made < i; made++)
            if (collects(&body->all[made]) && reads(body, i, made)) return i;
    }
    return count;
}

static bool stays_wide(const Body *body, const tp_instruction *x) {
    return body->wide_halves && tp_dtype_size(x->dtype) == 2 && tp_source_encodes(body->source, x);
}

/* The conversion to FP8 in this loop whose codes the store takes, if the backend would rather do that itself; or NULL.
 */
static const tp_instruction *deferred_conversion(const Body *body, const tp_instruction *store) {
    if (!body->wide_halves || (store->kind != TP_DO_STORE && store->kind != TP_DO_STAGE) || store->dtype != TP_UINT8)
        return NULL;
    const tp_instruction *x = &body->all[store->args[0]];
    while (x->kind == TP_DO_ROUND && x->dtype == TP_UINT8) x = &body->all[x->args[0]];
    bool converts = x->kind == TP_DO_APPLY && (x->op == TP_OP_saturate_e4m3 || x->op == TP_OP_saturate_e5m2);
    return converts && x - body->all >= body->first && belongs(body, (int)(x - body->all)) ? x : NULL;
}

static const char *array_type(const Body *body, int i) {
    const tp_instruction *x = &body->all[i], *conversion = deferred_conversion(body, x);
    if (conversion) return conversion->op == TP_OP_saturate_e4m3 ? "tp_pending_e4m3" : "tp_pending_e5m2";
    bool bits = x->kind == TP_DO_STORE || x->kind == TP_DO_STAGE ? !stays_wide(body, x) : tp_source_has_bits(x);
    return bits ? tp_brief("tp_%s", tp_dtype_name(x->dtype)) : tp_source_type(x->type);
}

static bool is_imported(const Body *body, int i) {
    return belongs(body, i) && read_between(body, i, body->first, body->end);
}

static bool is_exported(const Body *body, int i) {
    return belongs(body, i) &&
           (collects(&body->all[i]) || read_between(body, i, body->end, body->source->kernel->instructions.count));
}

/* A gather's indices may differ where its map repeats, and several entries then share one offset of in<i>. */
static const char *gathered(const Body *body, int i) {
    const tp_instruction *x = &body->all[i];
    int offsets = tp_entries(body->lanes, body->source->kernel->accesses.at[x->access].span);
    return tp_brief("p%d[in%d[j / %d] + %s]", x->access, i, entries_of(body, i) / offsets,
                    tp_source_pitch(body->source, x));
}

static void write_instruction(const Body *body, int i) {
    tp_source *source = body->source;
    const tp_instruction *x = &body->all[i], *conversion = deferred_conversion(body, x);
    if (conversion) {
        tp_line(source, "a%d[j] = {(float)v%d};", i, conversion->args[0]);
    } else if (x->kind == TP_DO_STORE || x->kind == TP_DO_STAGE) {
        tp_line(source, "a%d[j] = %s;", i,
                stays_wide(body, x) ? tp_brief("v%d", x->args[0]) : tp_source_stored(source, x));
    } else if (collects(x)) {
        tp_line(source, "a%d[j] = v%d;", i, x->args[0]);
    } else {
        tp_source_define(source, i, x->kind == TP_DO_GATHER ? gathered(body, i) : tp_brief("in%d[j]", i));
        if (is_exported(body, i)) tp_line(source, "a%d[j] = %c%d;", i, tp_source_has_bits(x) ? 'e' : 'v', i);
    }
}

/* A value with a longer span is first spread out to one entry for each of the loop's. */
static void write_imports(const Body *body, bool inside) {
    int entries = entries_of(body, body->first);
    for (int i = 0; i < body->first; i++) {
        if (!is_imported(body, i)) continue;
        int own = tp_entries(body->lanes, body->all[i].span);
        const char *array = own == entries ? tp_brief("a%d", i) : tp_brief("a%d_%d", i, body->first);
        if (!inside && own != entries)
            tp_line(body->source, "%s %s[%d]; TP_SPREAD(%s, a%d, %d, %d);", array_type(body, i), array, entries, array,
                    i, own, entries / own);
        if (inside) tp_source_restore(body->source, i, tp_brief("%s[j]", array));
    }
}

static void write_loop(const Body *body) {
    tp_source *source = body->source;
    int entries = entries_of(body, body->first);
    write_imports(body, false);
    for (int i = body->first; i < body->end; i++)
        if (is_exported(body, i)) tp_line(source, "%s a%d[%d];", array_type(body, i), i, entries);
    tp_line(source, "TP_EACH(j, %d) {", entries);
    write_imports(body, true);
    for (int i = body->first; i < body->end; i++)
        if (belongs(body, i)) write_instruction(body, i);
    tp_line(source, "}");
    for (int i = body->first; i < body->end; i++) {
        const tp_instruction *x = &body->all[i];
        if (!belongs(body, i) || !x->run) continue;
        if (x->kind == TP_DO_HADAMARD)
            tp_line(source, "TP_HADAMARD(%s, a%d, %d, %d);", tp_source_type(x->type), i, body->lanes, x->run);
        else
            tp_line(source, "TP_FOLD_RUNS(%s, a%d, %d, %d, %d, %s);", tp_source_type(x->type), i, body->lanes, x->grain,
                    x->run, tp_source_folder(x));
    }
}

void tp_blocks_write_body(tp_source *source, int side, int lanes, bool wide_halves) {
    Body body = {source, source->kernel->instructions.at, side, lanes, .wide_halves = wide_halves};
    while (body.first < source->kernel->instructions.count) {
        body.end = belongs(&body, body.first) ? end_of_loop(&body) : body.first + 1;
        if (belongs(&body, body.first)) write_loop(&body);
        body.first = body.end;
    }
}
