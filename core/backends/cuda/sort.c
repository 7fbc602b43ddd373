/* The routines that walk a dimension in order: launches of kernels/argsort.cu and kernels/cumsum.cu. */
#include "backends/cuda/driver/code.h"
#include "backends/cuda/routines.h"

enum { THREADS = 256 };

static tp_status load(tp_call *call, const char *name) {
    static const char *const types[TP_DTYPE_COUNT] = {
        [TP_INT32] = "int", [TP_INT64] = "long long", [TP_FLOAT32] = "float", [TP_FLOAT64] = "double"};
    tp_dtype dtype = call->inputs->dtype;
    const char *source = tp_brief("typedef %s Element;\ntypedef %s Wide;\n#include \"%s.cu\"\n", types[dtype],
                                  types[tp_dtype_is_float(dtype) ? TP_FLOAT64 : TP_INT64], name);
    call->plan = (void *)tp_cuda_builtin(call->device, source, name, THREADS);
    return call->plan ? TP_OK : tp_failure();
}

static int64_t power_of_two_from(int64_t least) { return least <= 1 ? 1 : 2LL << (63 - __builtin_clzll(least - 1)); }

/* ---- argsort ---- */

enum { TILE = 4 * THREADS };

/* Rows longer than a tile are merged back and forth: two arrays of keys, and one of positions beside the output. */
static tp_status prepare_argsort(tp_call *call) {
    const int64_t *shape = call->inputs->shape;
    call->workspace_bytes = shape[1] > TILE ? 3 * shape[0] * shape[1] * (int64_t)sizeof(int64_t) : 0;
    return load(call, "argsort");
}

static tp_status argsort(const tp_call *call) {
    int64_t rows = call->inputs->shape[0], cols = call->inputs->shape[1], count = rows * cols;
    int64_t width = tp_min(power_of_two_from(cols), TILE), bytes = count * (int64_t)sizeof(int64_t);
    int64_t scratch = (intptr_t)call->workspace, keys[] = {scratch, scratch + bytes};
    int64_t positions[] = {(intptr_t)call->outputs->data, scratch + 2 * bytes};
    int side = __builtin_ctzll(power_of_two_from(cols) / width) % 2; /* so that the last merge fills the output */

    int64_t descending = ((const tp_argsort_settings *)call->settings)->descending;
    int64_t sort[] = {rows, cols, width, descending, (intptr_t)call->inputs->data, 0, keys[side], positions[side]};
    int64_t tiles = tp_ceil_div(rows * tp_round_up(cols, width), TILE);
    TP_TRY(tp_cuda_launch_module(call->device, call->plan, tiles, sort, TP_LENGTH(sort)));
    for (; width < cols; width *= 2, side = !side) {
        int64_t merge[] = {rows, cols, width, descending, keys[side], positions[side], keys[!side], positions[!side]};
        TP_TRY(tp_cuda_launch_module(call->device, call->plan, tp_ceil_div(count, THREADS), merge, TP_LENGTH(merge)));
    }
    return TP_OK;
}

const tp_routine tp_cuda_argsort = {"argsort", prepare_argsort, .run = argsort};

/* ---- cumsum ---- */

enum { ITEMS = 8, WARP = 32, BUSY_BLOCKS = 512, LEAST_STEPS = 4 };

/* It depends on the shape alone, so that the order of the sums does too. */
typedef struct {
    int64_t lines, lanes, groups, span, chunks;
} Cut;

static Cut cut_of(const int64_t *shape) {
    Cut cut = {.lines = shape[0] * shape[2]};
    int64_t side_by_side = tp_min(power_of_two_from(shape[2]), WARP);
    cut.lanes = tp_min(power_of_two_from(tp_ceil_div(shape[1], ITEMS)), THREADS / side_by_side);
    cut.groups = tp_ceil_div(cut.lines, THREADS / cut.lanes);
    int64_t step = cut.lanes * ITEMS, wanted = tp_ceil_div(BUSY_BLOCKS, cut.groups);
    cut.span = step * tp_max(tp_ceil_div(shape[1], step * wanted), LEAST_STEPS);
    cut.chunks = tp_ceil_div(shape[1], cut.span);
    return cut;
}

static tp_status prepare_cumsum(tp_call *call) {
    Cut cut = cut_of(call->inputs->shape);
    call->workspace_bytes = cut.chunks > 1 ? cut.lines * cut.chunks * (int64_t)sizeof(double) : 0;
    return load(call, "cumsum");
}

static tp_status cumsum(const tp_call *call) {
    const tp_array *x = call->inputs;
    Cut cut = cut_of(x->shape);
    for (int last = cut.chunks == 1; last <= 1; last++) {
        int64_t out = last ? (intptr_t)call->outputs->data : 0;
        int64_t words[] = {cut.lines,         x->shape[1], x->shape[2],
                           cut.lanes,         cut.span,    cut.chunks,
                           (intptr_t)x->data, out,         (intptr_t)call->workspace};
        TP_TRY(tp_cuda_launch_module(call->device, call->plan, cut.groups * cut.chunks, words, TP_LENGTH(words)));
    }
    return TP_OK;
}

const tp_routine tp_cuda_cumsum = {"cumsum", prepare_cumsum, .run = cumsum};
