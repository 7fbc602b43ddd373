/* What schedules, the cache and the launcher need to know about a kernel. */
#include "compiler/kernel.h"

#include "dtypes.h"

static int level_of(const tp_access *access) {
    if (!access->split) return TP_BY_ROW | TP_BY_COL;
    return (tp_map_distinct(&access->by_row) > 1 ? TP_BY_ROW : 0) |
           (tp_map_distinct(&access->by_col) > 1 ? TP_BY_COL : 0);
}

static int power_of_two_in(int64_t n) { return (int)((n | TP_LONGEST_RUN) & -(n | TP_LONGEST_RUN)); }

/* Takes the repeats at the end of by_col out of it, as the access's span. */
static void find_span(tp_access *access, int64_t cols) {
    tp_map *map = &access->by_col;
    access->span = map->rank ? 1 : TP_LONGEST_RUN;
    if (map->rank && !map->stride[map->rank - 1]) {
        access->span = power_of_two_in(map->size[map->rank - 1] | cols);
        map->size[map->rank - 1] /= access->span;
        map->rank -= map->size[map->rank - 1] == 1;
    }
    bool bends = map->rank > 1;
    access->straight = bends ? power_of_two_in(map->size[map->rank - 1] | cols / access->span) : TP_LONGEST_RUN;
}

static void shape_access(tp_access *access, int64_t cols, bool blocked) {
    access->split = tp_map_split(&access->map, cols, &access->by_row, &access->by_col);
    if (!access->split) {
        access->by_row.rank = 0;
        access->by_col = access->map;
    }
    if (tp_map_distinct(&access->by_row) == 1) access->by_row.rank = 0;
    if (tp_map_distinct(&access->by_col) == 1) access->by_col.rank = 0;
    access->span = access->straight = 1;
    if (blocked) find_span(access, cols);
    int64_t stride = access->by_col.rank ? access->by_col.stride[access->by_col.rank - 1] : 0;
    access->pattern = stride == 0 ? TP_SAME : stride == 1 ? TP_DENSE : TP_STRIDED;
}

static void shape_instruction(tp_kernel *kernel, tp_instruction *instruction) {
    instruction->level = instruction->access >= 0 ? level_of(&kernel->accesses.at[instruction->access]) : TP_UNIFORM;
    instruction->phase = 0;
    instruction->span = instruction->access >= 0 ? kernel->accesses.at[instruction->access].span : TP_LONGEST_RUN;
    for (int k = 0; k < instruction->arg_count; k++) {
        const tp_instruction *arg = &kernel->instructions.at[instruction->args[k]];
        instruction->level |= arg->level;
        instruction->phase = (int)tp_max(instruction->phase, arg->phase);
        instruction->span = (int)tp_min(instruction->span, arg->span);
    }
    if (instruction->kind == TP_DO_REDUCE && !tp_is_side_output(instruction)) {
        instruction->level = TP_BY_ROW;
        instruction->span = instruction->grain * instruction->run;
        kernel->phases = (int)tp_max(kernel->phases, ++instruction->phase);
    }
    tp_instruction_kind kind = instruction->kind;
    if (kind == TP_DO_TRANSPOSE || kind == TP_DO_HADAMARD || instruction->carry) {
        instruction->level = TP_BY_ROW | TP_BY_COL;
        instruction->span = 1;
    }
    if (kind == TP_DO_CONSTANT || kind == TP_DO_GATHER || kind == TP_DO_SCATTER)
        instruction->argument = kernel->argument_count++;
}

void tp_kernel_shape(tp_kernel *kernel, int64_t cols) {
    kernel->rows = kernel->rows * kernel->cols / cols;
    kernel->cols = cols;
    kernel->argument_count = TP_FIXED_ARGUMENTS;
    for (int i = 0; i < kernel->accesses.count; i++) {
        tp_access *access = &kernel->accesses.at[i];
        shape_access(access, access->side ? kernel->rows : cols, kernel->blocked);
        access->argument = kernel->argument_count;
        kernel->argument_count += 1 + 2 * (access->by_row.rank + access->by_col.rank);
    }
    for (int i = 0; i < kernel->instructions.count; i++) shape_instruction(kernel, &kernel->instructions.at[i]);
}

int tp_kernel_widest(const tp_kernel *kernel, int most) {
    int64_t sizes = kernel->cols | most;
    for (int i = 0; i < kernel->accesses.count; i++) {
        const tp_map *by_col = &kernel->accesses.at[i].by_col;
        if (by_col->rank) sizes |= by_col->size[by_col->rank - 1];
    }
    return (int)(sizes & -sizes);
}

bool tp_access_aligned(const tp_access *access, const tp_map *along, int count) {
    int64_t size = access->value < 0 ? 1 : tp_dtype_size(access->dtype), steps = access->map.offset;
    const tp_map *maps[] = {&access->by_row, &access->by_col};
    for (int m = 0; m < 2; m++)
        for (int d = 0; d < maps[m]->rank - (maps[m] == along); d++) steps |= maps[m]->stride[d];
    return ((steps * size | access->alignment) & (tp_min(count * size, 16) - 1)) == 0;
}

int64_t tp_kernel_transposed_cols(const tp_kernel *kernel) {
    enum { WORTH_A_TILE = 16 };
    for (int i = 0; i < kernel->accesses.count; i++) {
        const tp_access *access = &kernel->accesses.at[i];
        const tp_map *map = &access->map;
        if (access->value < 0 || access->indirect || map->rank < 2 || llabs(map->stride[map->rank - 1]) < 2) continue;
        int64_t cols = 1;
        for (int d = map->rank - 1; d >= 0; cols *= map->size[d--])
            if (map->stride[d] == 1 && map->size[d] >= WORTH_A_TILE && cols >= WORTH_A_TILE) return cols;
    }
    return 0;
}

bool tp_kernel_phase(const tp_kernel *kernel, int phase, bool by_rows, bool *needed) {
    memset(needed, 0, (size_t)kernel->instructions.count);
    for (int i = kernel->instructions.count - 1; i >= 0; i--) {
        const tp_instruction *instruction = &kernel->instructions.at[i];
        bool folds_row = instruction->kind == TP_DO_REDUCE && instruction->axis == TP_PER_ROW;
        bool outputs = instruction->kind >= TP_DO_REDUCE && !folds_row && !instruction->per_row;
        /* A flag must be raised even if nothing here reads the result. */
        bool raises = instruction->kind == TP_DO_APPLY && tp_op_table[instruction->op].traits & TP_TRAIT_RAISES;
        if (folds_row)
            needed[i] = instruction->phase == phase + 1;
        else if (outputs)
            needed[i] = phase == kernel->phases;
        else if (by_rows ? !(instruction->level & TP_BY_COL) : !instruction->level)
            needed[i] = false;
        else
            needed[i] |= raises && phase == kernel->phases;
        for (int k = 0; needed[i] && k < instruction->arg_count; k++) needed[instruction->args[k]] = true;
    }
    return memchr(needed, true, (size_t)kernel->instructions.count);
}

/* ---- Arguments and signature ---- */

static int64_t *put_dimensions(const tp_map *map, int64_t *arguments) {
    for (int d = 0; d < map->rank; d++) {
        *arguments++ = map->size[d];
        *arguments++ = map->stride[d];
    }
    return arguments;
}

int64_t tp_constant_argument(tp_element number, tp_dtype type) {
    return type == TP_FLOAT32 ? tp_bits((float)number.real) : number.whole;
}

void tp_kernel_arguments(const tp_kernel *kernel, char *const *addresses, const int64_t *flags, int64_t *arguments) {
    arguments[TP_ARG_FLAGS] = (intptr_t)flags;
    arguments[TP_ARG_ROWS] = kernel->rows;
    arguments[TP_ARG_COLS] = kernel->cols;
    arguments[TP_ARG_ROW_BLOCKS] = kernel->row_blocks;
    arguments[TP_ARG_COL_BLOCKS] = kernel->col_blocks;
    for (int i = 0; i < kernel->accesses.count; i++) {
        const tp_access *access = &kernel->accesses.at[i];
        int64_t *argument = &arguments[access->argument];
        if (access->value < 0)
            *argument = access->map.offset;
        else
            *argument =
                addresses ? (intptr_t)addresses[access->value] + access->map.offset * tp_dtype_size(access->dtype) : 0;
        put_dimensions(&access->by_col, put_dimensions(&access->by_row, argument + 1));
    }
    for (int i = 0; i < kernel->instructions.count; i++) {
        const tp_instruction *instruction = &kernel->instructions.at[i];
        if (!instruction->argument) continue;
        arguments[instruction->argument] = instruction->kind == TP_DO_CONSTANT
                                               ? tp_constant_argument(instruction->number, instruction->type)
                                               : instruction->number.whole;
    }
}

/* Two bits a dimension: sources leave out a stride of 0 and the multiplication by a stride of 1. */
static uint64_t stride_kinds(const tp_map *map) {
    uint64_t kinds = 0;
    for (int d = 0; d < map->rank; d++) kinds = kinds << 2 | (map->stride[d] == 0 ? 1 : map->stride[d] == 1 ? 2 : 3);
    return kinds;
}

tp_hash tp_kernel_signature(const tp_kernel *kernel) {
    tp_hasher hasher = {0};
    tp_hasher_add(&hasher,
                  (uint64_t)(kernel->exact | kernel->in_order << 1 | kernel->specialized << 2 | kernel->listed << 3));
    int64_t sizes[] = {kernel->rows, kernel->cols, kernel->col_blocks};
    for (int i = 0; kernel->specialized && i < TP_LENGTH(sizes); i++) tp_hasher_add(&hasher, (uint64_t)sizes[i]);
    for (int i = 0; i < kernel->accesses.count; i++) {
        const tp_access *a = &kernel->accesses.at[i];
        uint64_t traits = (uint64_t)(a->dtype << 8 | (int)a->pattern << 4 | (a->value < 0) << 3 | a->written << 2 |
                                     a->split << 1 | a->cached);
        tp_hasher_add(&hasher, stride_kinds(&a->by_row) << 40 | stride_kinds(&a->by_col) << 16 | traits);
        if (kernel->blocked)
            tp_hasher_add(&hasher, (uint64_t)a->span << 32 | (uint64_t)a->straight << 1 | (uint64_t)a->side);
        if (!kernel->specialized) continue;
        tp_map map = a->map;
        if (a->value >= 0) map.offset = 0;
        tp_map_hash(&map, &hasher);
    }
    for (int i = 0; i < kernel->instructions.count; i++) {
        const tp_instruction *x = &kernel->instructions.at[i];
        uint64_t head = (uint64_t)(x->kind << 16 |
                                   (unsigned)(x->type << 12 | x->dtype << 8 | x->exact << 6 | x->side << 5 |
                                              x->per_row << 4) |
                                   x->axis),
                 args = 0;
        for (int k = 0; k < x->arg_count; k++) args = args << 16 | (uint64_t)x->args[k];
        tp_hasher_add(&hasher, (uint64_t)(x->access + 1) << 44 | (uint64_t)(x->op + 1) << 24 | head);
        tp_hasher_add(&hasher, args);
        if (kernel->blocked) tp_hasher_add(&hasher, (uint64_t)x->grain << 32 | (uint64_t)x->run);
        if (kernel->scans) tp_hasher_add(&hasher, (uint64_t)x->carry);
        if (x->literal) tp_hasher_add(&hasher, (uint64_t)i);
        if (kernel->specialized || x->literal) tp_hasher_add(&hasher, (uint64_t)x->number.whole);
    }
    tp_hash hash = tp_hasher_digest(&hasher);
    tp_hash_bytes(&hash, &kernel->schedule, sizeof kernel->schedule);
    return hash;
}
