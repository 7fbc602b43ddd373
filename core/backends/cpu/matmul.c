/* Matrix products through OpenBLAS. It runs on one thread under our pool: two pools would spin against each other,
 * and pieces that depend on the sizes alone give the same bits on any number of cores. */
#include "backends/cpu/cpu.h"

#include <limits.h>

enum {
    PIECE_WORK = 1 << 22,
    PIECE_LINES = 128,
    MOST_PIECES = 64,
    PART_DEPTH = 256,
    ENOUGH_TASKS = 16,
    ADDED_ROWS = 32
};

/* The output is cut along its longer side into pieces of `lines`; a task takes one piece of `matrices` matrices. A
 * small output with a long sum, such as a weight's gradient, is also cut along the sum into `parts` of `depth`. All
 * parts but the first go to the workspace, and are then added to it in order. */
typedef struct {
    const tp_call *call;
    int side;
    int64_t lines, pieces, matrices, parts, depth;
} Cut;

static Cut cut_of(const tp_call *call) {
    const int64_t *shape = call->outputs->shape;
    int64_t k = call->inputs->shape[2], work = shape[1] * shape[2] * k;
    Cut cut = {call, .side = shape[1] >= shape[2] ? 1 : 2, .matrices = tp_ceil_div(PIECE_WORK / 4, work)};
    int64_t length = shape[cut.side];
    int64_t pieces = tp_min(tp_min(work / PIECE_WORK, tp_max(2, length / PIECE_LINES / 2)), MOST_PIECES / shape[0]);
    cut.lines = tp_round_up(tp_ceil_div(length, tp_max(pieces, 1)), 16);
    cut.pieces = tp_ceil_div(length, cut.lines);
    int64_t parts = tp_min(tp_min(work / PIECE_WORK, ENOUGH_TASKS) / cut.pieces, k / PART_DEPTH);
    cut.depth = tp_round_up(tp_ceil_div(k, shape[0] == 1 && k > length ? tp_max(parts, 1) : 1), 16);
    cut.parts = tp_ceil_div(k, cut.depth);
    return cut;
}

static int64_t matrix_bytes(const tp_array *x) { return x->shape[1] * x->strides[1] * tp_dtype_size(x->dtype); }

static tp_status prepare(tp_call *call) {
    for (int i = 0; i < 2; i++)
        for (int d = 1; d < 3; d++)
            if (call->inputs[i].shape[d] > INT_MAX || call->inputs[i].strides[d] > INT_MAX)
                return tp_fail(TP_INVALID, "matmul: on the CPU, sizes and strides must be below 2^31");
    call->workspace_bytes = (cut_of(call).parts - 1) * matrix_bytes(call->outputs);
    return tp_blas_load();
}

static char *part_of(const tp_call *call, int64_t part) {
    return part ? call->workspace + (part - 1) * matrix_bytes(call->outputs) : call->outputs->data;
}

static tp_blas_matrix matrix_of(const tp_array *x, const void *data) {
    bool row_major = x->strides[2] == 1 && x->strides[1] >= x->shape[2];
    return (tp_blas_matrix){data, x->strides[row_major ? 1 : 2], !row_major};
}

static void multiply_piece(const void *context, int64_t task) {
    const Cut *cut = context;
    const tp_array *a = &cut->call->inputs[0], *b = &cut->call->inputs[1], *c = cut->call->outputs;
    int64_t size = tp_dtype_size(c->dtype), first = task % cut->pieces * cut->lines;
    int64_t row = cut->side == 1 ? first : 0, col = cut->side == 2 ? first : 0;
    int64_t part = task / cut->pieces % cut->parts, term = part * cut->depth;
    int lines = (int)tp_min(cut->lines, c->shape[cut->side] - first), k = (int)tp_min(cut->depth, a->shape[2] - term);
    int m = cut->side == 1 ? lines : (int)c->shape[1], n = cut->side == 2 ? lines : (int)c->shape[2];
    int64_t begin = task / cut->pieces / cut->parts * cut->matrices, end = tp_min(begin + cut->matrices, c->shape[0]);
    for (int64_t i = begin; i < end; i++) {
        const char *left = a->data + (i * a->strides[0] + row * a->strides[1] + term * a->strides[2]) * size;
        const char *right = b->data + (i * b->strides[0] + term * b->strides[1] + col * b->strides[2]) * size;
        char *out = part_of(cut->call, part) + (i * c->strides[0] + row * c->strides[1] + col) * size;
        tp_blas_multiply(c->dtype, m, n, k, matrix_of(a, left), matrix_of(b, right), out, c->strides[1], false);
    }
}

static void add_parts(const void *context, int64_t task) {
    const Cut *cut = context;
    const tp_array *c = cut->call->outputs;
    for (int64_t row = task * ADDED_ROWS; row < tp_min((task + 1) * ADDED_ROWS, c->shape[1]); row++) {
        int64_t offset = row * c->strides[1] * tp_dtype_size(c->dtype);
        for (int64_t part = 1; part < cut->parts; part++)
            tp_blas_add(c->dtype, c->shape[2], part_of(cut->call, part) + offset, c->data + offset);
    }
}

static tp_status run(const tp_call *call) {
    const int64_t *shape = call->outputs->shape;
    Cut cut = cut_of(call);
    tp_parallel(cut.pieces * cut.parts * tp_ceil_div(shape[0], cut.matrices), multiply_piece, &cut);
    if (cut.parts > 1) tp_parallel(tp_ceil_div(shape[1], ADDED_ROWS), add_parts, &cut);
    return TP_OK;
}

const tp_routine tp_cpu_matmul = {"matmul", prepare, .run = run};

/* ---- Groups, one product each ---- */

static tp_status prepare_groups(tp_call *call) {
    tp_status status = prepare(call);
    call->workspace_bytes = 0;
    return status;
}

static void narrow(tp_array *x, int dim, int64_t start, int64_t end) {
    x->data += start * x->strides[dim] * tp_dtype_size(x->dtype);
    x->shape[dim] = end - start;
}

static tp_status run_groups(const tp_call *call) {
    bool by_depth = ((const tp_grouped_settings *)call->settings)->by_depth;
    const int32_t *ends = (const int32_t *)call->inputs[2].data;
    int64_t groups = call->inputs[2].shape[0];
    for (int64_t group = 0, start = 0, end; group < groups + !by_depth; group++, start = end) {
        tp_array a = call->inputs[0], b = call->inputs[1], c = *call->outputs;
        end = group < groups ? ends[group] : c.shape[1];
        narrow(&a, by_depth ? 2 : 1, start, end);
        narrow(by_depth ? &b : &c, 1, start, end);
        narrow(by_depth ? &c : &b, 0, group, group + 1);
        if (group == groups || start == end) {
            memset(c.data, 0, (size_t)matrix_bytes(&c));
            continue;
        }
        Cut cut = cut_of(&(tp_call){.inputs = (tp_array[]){a, b}, .outputs = &c});
        cut.parts = 1;
        cut.depth = a.shape[2];
        tp_parallel(cut.pieces, multiply_piece, &cut);
    }
    return TP_OK;
}

const tp_routine *tp_cpu_grouped(tp_device device, tp_dtype dtype, int64_t rows, const int64_t stack[3]) {
    static const tp_routine routine = {"grouped_matmul", prepare_groups, .run = run_groups};
    return (void)device, (void)dtype, (void)stack, rows <= INT32_MAX ? &routine : NULL;
}
