/* Chooses how threads cover a kernel's loop. The aim is always 16-byte accesses, with about 64 bytes of loads in flight
 * for each thread before the first is used. */
#include "backends/cuda/codegen/generate.h"
#include "backends/cuda/driver/target.h"
#include "compiler/blocks.h"

enum {
    WARP = 32,
    THREADS = 256,
    MOST_THREADS = 1024,
    BYTES_IN_FLIGHT = 64,
    MOST_ITEMS = 8,
    POINTWISE_ITEMS = 2,   /* with no sum to finish, short-lived blocks reach 1% to 2% more of the bandwidth */
    ROW_REGISTERS = 96,    /* that a thread may fill with its share of a row */
    WIDEST_HELD_ROW = 512, /* threads */
    CACHE_STEP = 4096,     /* columns: rows of about one length share a function */
    LONG_SUM = 256,        /* terms that a thread adds to a side output without compensation */
    TILE_BYTES = 128,      /* along each side of a tile: one cache line */
    MOST_TILE_BYTES = 40 << 10,
    SLAB_BYTES = 512,       /* of each gathered row */
    MANY_GATHERED = 1 << 25 /* elements, whose source may outgrow L2 */
};

/* Whether the access moves a different element at every position. */
static bool streams(const tp_kernel *kernel, const tp_access *access) {
    return access->value >= 0 && access->span == 1 &&
           (access->pattern != TP_SAME &&
            (kernel->rows == 1 || access->by_row.rank || access->indirect || !access->split));
}

typedef struct {
    int narrowest, widest, loaded; /* bytes an element, over the streaming accesses */
} Traffic;

static Traffic traffic_of(const tp_kernel *kernel) {
    Traffic traffic = {8, 1, 0};
    for (int i = 0; i < kernel->accesses.count; i++) {
        const tp_access *access = &kernel->accesses.at[i];
        if (!streams(kernel, access)) continue;
        int size = tp_dtype_size(access->dtype);
        traffic.narrowest = (int)tp_min(traffic.narrowest, size);
        traffic.widest = (int)tp_max(traffic.widest, size);
        traffic.loaded += access->written ? 0 : size;
    }
    return traffic;
}

bool tp_cuda_approximates(const tp_kernel *kernel) {
    Traffic traffic = traffic_of(kernel);
    return !kernel->exact && traffic.loaded && traffic.widest <= 2;
}

static int power_of_two_from(int64_t n, int most) {
    int power = 1;
    while (power < n && power < most) power *= 2;
    return power;
}

/* In deterministic mode, how threads share a row, and so the order of its sums, must not depend on what else the kernel
 * loads or stores: a forward pass that saves nothing for backward gives the bits of one that does. */
static bool fixed_row_order(const tp_kernel *kernel) {
    return tp_mode.repeatable && kernel->folds_rows && !kernel->in_order;
}

/* Lanes of an atomic add should be neighbours, so a scatter has no vectors. */
static void choose_vector(tp_kernel *kernel, Traffic traffic) {
    int most = kernel->scatters ? 1 : traffic.widest == 1 ? 16 : 16 / (int)tp_max(traffic.narrowest, 2);
    /* Where wide loads are many, as in an optimiser, they matter more than one narrow store. */
    bool loads_much = traffic.widest == 4 && traffic.loaded * most >= 2 * BYTES_IN_FLIGHT;
    if (loads_much && !kernel->folds_rows && !kernel->col_results) most = (int)tp_min(most, 4);
    if (fixed_row_order(kernel) && !kernel->scatters) most = 8;
    int vector = kernel->schedule.vector = tp_kernel_widest(kernel, most);
    for (int i = 0; i < kernel->accesses.count; i++) {
        tp_access *access = &kernel->accesses.at[i];
        if (access->pattern == TP_DENSE && !tp_access_aligned(access, &access->by_col, vector))
            access->pattern = TP_STRIDED;
    }
    for (int i = 0; i < kernel->instructions.count; i++) {
        const tp_instruction *x = &kernel->instructions.at[i];
        tp_access *access = x->kind == TP_DO_GATHER ? &kernel->accesses.at[x->access] : NULL;
        if (access && access->pattern == TP_DENSE && x->number.whole % vector) access->pattern = TP_STRIDED;
    }
}

static int items_in_flight(const tp_kernel *kernel, Traffic traffic) {
    int most = kernel->schedule.vector > 1 ? MOST_ITEMS / 2 : MOST_ITEMS;
    return power_of_two_from(BYTES_IN_FLIGHT / (tp_max(traffic.loaded, traffic.widest) * kernel->schedule.vector),
                             most);
}

/* ---- Rows ---- */

/* Keeps in shared memory the inputs that more than one pass over the row reads, as far as they fit. */
static void cache_long_row(tp_kernel *kernel, const tp_cuda_target *target) {
    tp_schedule *schedule = &kernel->schedule;
    int64_t cols = tp_round_up(kernel->cols, CACHE_STEP), bytes = 0, room = target->shared_per_block - 1024;
    for (int i = 0; i < kernel->instructions.count; i++) {
        const tp_instruction *x = &kernel->instructions.at[i];
        tp_access *access = x->kind == TP_DO_LOAD ? &kernel->accesses.at[x->access] : NULL;
        int size = tp_dtype_size(x->dtype);
        if (!access || access->pattern != TP_DENSE || !streams(kernel, access) || size * schedule->vector < 16 ||
            bytes + cols * size > room)
            continue;
        access->cached = true;
        schedule->cached_cols = (int)cols;
        bytes += cols * size;
    }
    bool two_fit = bytes && 2 * (bytes + 2048) <= target->shared_per_sm; /* they overlap loads and arithmetic */
    schedule->width = two_fit ? MOST_THREADS / 2 : MOST_THREADS;
    schedule->height = 1;
}

/* The fewest warps that hold the row, or a few more if that leaves fewer threads idle. */
static int64_t row_width(int64_t vectors, int64_t most_items) {
    if (vectors <= WARP) return power_of_two_from(vectors, WARP);
    int64_t fewest = tp_round_up(tp_ceil_div(vectors, most_items), WARP), best = fewest;
    for (int64_t width = fewest; width <= tp_min(2 * fewest, WIDEST_HELD_ROW); width += WARP)
        if (tp_round_up(vectors, width) < tp_round_up(vectors, best)) best = width;
    return best;
}

static void schedule_rows(tp_kernel *kernel, Traffic traffic, const tp_cuda_target *target) {
    tp_schedule *schedule = &kernel->schedule;
    int64_t vectors = kernel->cols / schedule->vector;
    int registers = schedule->vector * (2 * traffic.loaded + 4 * kernel->col_results) / 4;
    int64_t items = tp_max(1, tp_min(ROW_REGISTERS / tp_max(registers, 1), schedule->vector > 2 ? 4 : 16));
    int64_t width = row_width(vectors, fixed_row_order(kernel) ? 16 / schedule->vector : items);
    if (kernel->in_order) {
        /* The parts of totals: one pass, and one function for any number of them, so that lists stay whole. */
        schedule->width = traffic.loaded > 8 ? MOST_THREADS / 2 : MOST_THREADS; /* fewer have more registers each */
        schedule->height = 1;
    } else if (width > WIDEST_HELD_ROW && !kernel->col_results) {
        cache_long_row(kernel, target);
    } else {
        schedule->width = (int)tp_min(width, WIDEST_HELD_ROW);
        schedule->height = (int)tp_max(1, THREADS / schedule->width);
        schedule->items = (int)tp_ceil_div(vectors, schedule->width);
    }
    schedule->kind = TP_ROW;
    kernel->col_blocks = 1;
    kernel->row_blocks = tp_ceil_div(kernel->rows, schedule->height);
}

/* ---- Columns and tiles ---- */

/* Marks the accesses that go through shared memory, and returns their narrowest element, or 0 if there are none. */
static int find_transposed(tp_kernel *kernel) {
    int narrowest = 0, bytes = 0;
    for (int i = 0; i < kernel->accesses.count; i++) {
        tp_access *access = &kernel->accesses.at[i];
        const tp_map *by_row = &access->by_row;
        int size = tp_dtype_size(access->dtype);
        bool across = access->value >= 0 && !access->indirect && access->pattern == TP_STRIDED && by_row->rank &&
                      by_row->stride[by_row->rank - 1] == 1 && by_row->size[by_row->rank - 1] >= 16;
        if (!across || (bytes += size) > 8) continue;
        access->pattern = TP_ACROSS;
        narrowest = narrowest ? (int)tp_min(narrowest, size) : size;
    }
    return narrowest;
}

static void schedule_tiles(tp_kernel *kernel, int narrowest) {
    tp_schedule *schedule = &kernel->schedule;
    int bytes = 0, across = 16 / narrowest;
    for (int i = 0; i < kernel->accesses.count; i++) {
        const tp_access *access = &kernel->accesses.at[i];
        if (access->pattern != TP_ACROSS) continue;
        bytes += tp_dtype_size(access->dtype);
        while (access->by_row.size[access->by_row.rank - 1] % across ||
               !tp_access_aligned(access, &access->by_row, across))
            across /= 2;
    }
    schedule->kind = TP_TILE;
    schedule->across_vector = across;
    schedule->width = schedule->vector >= 4 ? 8 : WARP / schedule->vector;
    schedule->height = THREADS / schedule->width;
    schedule->items = (int)tp_min(MOST_ITEMS, tp_max(TILE_BYTES / narrowest / schedule->height, 2));
    while (schedule->items > 1 && THREADS * schedule->vector * schedule->items * bytes > MOST_TILE_BYTES - 8192)
        schedule->items /= 2;
}

static void schedule_columns(tp_kernel *kernel, Traffic traffic) {
    tp_schedule *schedule = &kernel->schedule;
    bool serial = kernel->scatters && kernel->in_order; /* one thread's atomics to one address keep their order */
    int narrowest = kernel->scatters ? 0 : find_transposed(kernel);
    schedule->kind = TP_COLUMN;
    int beside = THREADS / power_of_two_from(kernel->rows, WARP); /* when one block walks all the rows */
    schedule->width = serial             ? WARP
                      : kernel->in_order ? beside
                                         : power_of_two_from(kernel->cols / schedule->vector, WARP);
    schedule->height = serial ? 1 : THREADS / schedule->width;
    schedule->items = items_in_flight(kernel, traffic);
    if (narrowest) schedule_tiles(kernel, narrowest);
    kernel->col_blocks = tp_ceil_div(kernel->cols, (int64_t)schedule->width * schedule->vector);
    int64_t sweeps = tp_ceil_div(kernel->rows, (int64_t)schedule->height * schedule->items);
    kernel->row_blocks = kernel->in_order ? 1 : kernel->col_results ? tp_ceil_div(sweeps, 4) : sweeps;
}

/* A gather may take each row several times, far apart, as routing to experts does. A narrow slab of all the source's
 * rows stays in L2 where the whole would not. Gives the access of such a gather, or NULL. */
static const tp_access *gathered_rows(const tp_kernel *kernel) {
    for (int i = 0; i < kernel->instructions.count && kernel->rows * kernel->cols >= MANY_GATHERED; i++) {
        const tp_instruction *x = &kernel->instructions.at[i];
        const tp_access *access = x->kind == TP_DO_GATHER ? &kernel->accesses.at[x->access] : NULL;
        if (!access || access->map.rank != 2 || access->map.stride[0] || access->map.stride[1] != 1) continue;
        int64_t bytes = access->map.size[1] * tp_dtype_size(access->dtype);
        if (bytes > SLAB_BYTES && bytes % SLAB_BYTES == 0) return access;
    }
    return NULL;
}

/* ---- Scans ---- */

/* A thread walks all the rows of its columns, so only the columns give parallel work. Vectors shrink until every
 * multiprocessor has enough threads, and each thread loads many rows ahead to keep the memory busy. */
static void schedule_scan(tp_kernel *kernel, Traffic traffic, const tp_cuda_target *target) {
    enum {
        SCAN_WIDTH = 64,
        SM_THREADS = 256,
        SM_BYTES = 64 << 10, /* in flight, and at most so many for each thread: */
        THREAD_BYTES = 512,
        MOST_UNROLLED = 4096 /* instructions */
    };
    tp_schedule *schedule = &kernel->schedule;
    while (schedule->vector * traffic.narrowest > 4 && schedule->vector > 1 &&
           kernel->cols / schedule->vector < (int64_t)SM_THREADS * target->sm_count)
        schedule->vector /= 2;
    int64_t loaded = tp_max(traffic.loaded, 1),
            wanted = tp_ceil_div((int64_t)SM_BYTES * target->sm_count, kernel->cols * loaded);
    int64_t most = tp_min(THREAD_BYTES / tp_max(loaded * schedule->vector, 4),
                          MOST_UNROLLED / (kernel->instructions.count * schedule->vector));
    schedule->kind = TP_COLUMN;
    schedule->width = SCAN_WIDTH;
    schedule->height = 1;
    schedule->items = 1;
    while (schedule->items < tp_max(wanted, 2) && 2LL * schedule->items <= most) schedule->items *= 2;
    kernel->row_blocks = 1;
    kernel->col_blocks = tp_ceil_div(kernel->cols, (int64_t)SCAN_WIDTH * schedule->vector);
}

/* ---- All ---- */

static bool fits_32_bits(const tp_kernel *kernel) {
    int64_t largest = kernel->rows * kernel->cols;
    for (int i = 0; i < kernel->accesses.count; i++) {
        const tp_map *map = &kernel->accesses.at[i].map;
        int64_t reach = 0;
        for (int d = 0; d < map->rank; d++) reach += (map->size[d] - 1) * llabs(map->stride[d]);
        largest = tp_max(largest, reach);
    }
    return largest < INT32_MAX - (1 << 26); /* a loop's counter runs a little past its end */
}

/* The most terms that a thread adds to a side output. A persistent grid keeps at least a block a multiprocessor. */
static int64_t terms_per_thread(const tp_kernel *kernel, const tp_cuda_target *target) {
    tp_kernel fewest = *kernel;
    tp_kernel_limit_grid(&fewest, target->sm_count);
    int64_t rows = tp_ceil_div(kernel->rows, fewest.row_blocks * kernel->schedule.height);
    return kernel->totals ? rows * tp_ceil_div(kernel->cols, kernel->col_blocks * kernel->schedule.width) : rows;
}

void tp_cuda_schedule(tp_device device, tp_kernel *kernel) {
    tp_schedule *schedule = &kernel->schedule;
    schedule->narrow = fits_32_bits(kernel);
    if (tp_blocks_claim(kernel)) {
        tp_cuda_schedule_blocks(kernel);
        return;
    }
    bool fixed = kernel->folds_rows || kernel->col_results || kernel->scatters || kernel->scans;
    int64_t transposed = fixed ? 0 : tp_kernel_transposed_cols(kernel);
    const tp_access *gathered = fixed || kernel->totals ? NULL : gathered_rows(kernel);
    tp_kernel_shape(kernel, transposed ? transposed : gathered ? gathered->map.size[1] : kernel->cols);
    Traffic traffic = traffic_of(kernel);
    choose_vector(kernel, traffic);
    if (kernel->folds_rows) {
        schedule_rows(kernel, traffic, tp_cuda_target_of(device));
    } else if (kernel->scans) {
        schedule_scan(kernel, traffic, tp_cuda_target_of(device));
    } else if (fixed || transposed || gathered) {
        schedule_columns(kernel, traffic);
        int slab = gathered ? SLAB_BYTES / (schedule->width * schedule->vector * tp_dtype_size(gathered->dtype)) : 0;
        schedule->slab = slab && kernel->col_blocks % slab == 0 ? slab : 0;
    } else {
        schedule->width = kernel->in_order ? MOST_THREADS : THREADS; /* one block finishes a total */
        schedule->height = 1;
        schedule->items = kernel->in_order ? 0 : items_in_flight(kernel, traffic);
        if (schedule->vector > 1 && !kernel->totals) schedule->items = (int)tp_min(schedule->items, POINTWISE_ITEMS);
        kernel->row_blocks = 1;
        kernel->col_blocks =
            kernel->in_order ? 1 : tp_ceil_div(kernel->cols, (int64_t)THREADS * schedule->vector * schedule->items);
    }
    bool side_outputs = kernel->col_results || kernel->totals;
    schedule->persistent = side_outputs && kernel->row_blocks > 1;
    schedule->long_sums = side_outputs && terms_per_thread(kernel, tp_cuda_target_of(device)) > LONG_SUM;
}
