/* Fused attention as an op: its checks, layouts, routines and gradient. */
#include "cuda/attention.h"

#include "ops/ops.h"

#include <math.h>

enum { VECTOR = 8 }; /* elements in the 16 bytes that the kernels load at once */
enum { OPERANDS = 3, SAVED = TP_STATS + 1 };

/* ---- Layouts ---- */

/* The stride of a dimension of size 1 means nothing to us, but the library checks it. */
static tp_extent extent_of(const int64_t *shape, const int64_t *strides) {
    tp_extent extent;
    for (int d = 0; d < 4; d++) {
        bool valid = strides[d] > 0 && strides[d] % VECTOR == 0;
        extent.shape[d] = shape[d];
        extent.strides[d] = shape[d] > 1 || d == 3 || valid ? strides[d] : shape[3];
    }
    return extent;
}

/* (B, H, T, D) over memory that is (B, T, H, D). */
static tp_extent by_token(const int64_t *shape, int64_t width) {
    return (tp_extent){{shape[0], shape[1], shape[2], width},
                       {shape[2] * shape[1] * width, width, shape[1] * width, 1}};
}

static tp_tensor *result_with(const tp_extent *extent, tp_dtype dtype, tp_device device) {
    tp_layout layout;
    tp_tensor *dense = tp_layout_make(&layout, 4, extent->shape, dtype, device) ? NULL : tp_result(&layout);
    memcpy(layout.strides, extent->strides, sizeof extent->strides);
    return dense ? tp_alias(dense, &layout) : NULL;
}

static bool is_readable(const tp_tensor *x) {
    const tp_layout *layout = &x->layout;
    for (int d = 0; d < 3; d++)
        if (layout->shape[d] > 1 && (layout->strides[d] <= 0 || layout->strides[d] % VECTOR)) return false;
    return layout->strides[3] == 1 && layout->offset % VECTOR == 0 && (uintptr_t)x->storage->data % 16 == 0;
}

static tp_tensor *copy_by_token(tp_tensor *x) {
    tp_extent extent = by_token(x->layout.shape, x->layout.shape[3]);
    tp_tensor *copy = result_with(&extent, x->layout.dtype, x->layout.device);
    return copy && !tp_write(copy, x, false) ? copy : NULL;
}

/* ---- The routines. Their inputs are the arrays from TP_Q on, and their outputs those that follow. ---- */

typedef struct {
    int64_t pass, causal;
    double scale;
    int64_t packed;            /* the gradients are one output, in which each lies like its operand */
    int64_t offsets[OPERANDS]; /* where, in elements */
} Settings;

static tp_attention_problem problem_of(const Settings *settings, tp_dtype dtype, const tp_extent operands[OPERANDS]) {
    tp_attention_problem problem = {settings->pass, dtype, .causal = settings->causal};
    const int64_t *q = operands[TP_Q].shape;
    memcpy(problem.arrays, operands, OPERANDS * sizeof *operands);
    problem.arrays[TP_OUT] = by_token(q, operands[TP_V].shape[3]);
    problem.arrays[TP_STATS] = (tp_extent){{q[0], q[1], q[2], 1}, {q[1] * q[2], q[2], 1, 1}};
    if (settings->pass == TP_FORWARD) return problem;
    problem.arrays[TP_D_OUT] = problem.arrays[TP_OUT];
    for (int i = 0; i < OPERANDS; i++)
        problem.arrays[TP_D_Q + i] = settings->packed ? operands[i] : by_token(operands[i].shape, operands[i].shape[3]);
    return problem;
}

static tp_attention_problem problem_for(const Settings *settings, tp_tensor *const *operands) {
    tp_extent extents[OPERANDS];
    for (int i = 0; i < OPERANDS; i++) extents[i] = extent_of(operands[i]->layout.shape, operands[i]->layout.strides);
    return problem_of(settings, operands[0]->layout.dtype, extents);
}

static tp_status prepare(tp_call *call) {
    if ((call->device == TP_CUDA_OFFLINE || call->device == TP_CPU)) return TP_OK;
    for (int i = 0; i < call->input_count; i++)
        if (call->inputs[i].alignment < 16)
            return tp_fail(TP_INVALID, "attention: an operand does not start at a multiple of 16 bytes; pass a clone");
    tp_extent extents[OPERANDS];
    for (int i = 0; i < OPERANDS; i++) extents[i] = extent_of(call->inputs[i].shape, call->inputs[i].strides);
    tp_attention_problem problem = problem_of(call->settings, call->inputs->dtype, extents);
    call->plan = tp_attention_find_plan(call->device, &problem, &call->workspace_bytes);
    return call->plan ? TP_OK : tp_failure();
}

static tp_status run(const tp_call *call) {
    const Settings *settings = call->settings;
    void *data[TP_ATTENTION_ARRAYS] = {0};
    for (int i = 0; i < call->input_count; i++) data[i] = call->inputs[i].data;
    for (int i = 0; i < call->output_count; i++) data[call->input_count + i] = call->outputs[i].data;
    for (int i = 0; settings->packed && i < OPERANDS; i++)
        data[TP_D_Q + i] = call->outputs->data + settings->offsets[i] * tp_dtype_size(call->outputs->dtype);
    return tp_attention_execute(call->plan, data, (float)settings->scale, call->workspace);
}

static const tp_routine forward_routine = {"attention", prepare, .run = run};
static const tp_routine backward_routine = {"attention_gradient", prepare, .run = run};

/* The gradient has five products to the forward pass's two. */
double tp_attention_flops(const tp_node *node) {
    if (node->routine != &forward_routine && node->routine != &backward_routine) return 0;
    const int64_t *q = node->operands[TP_Q].map.size, *v = node->operands[TP_V].map.size;
    double seen = (double)(q[0] * q[1] * q[2] * v[2]) / (((const Settings *)node->settings)->causal ? 2 : 1);
    return 2 * seen * (double)(q[3] + v[3]) * (node->routine == &backward_routine ? 2.5 : 1);
}

/* ---- Operands that are packed in one tensor ---- */

/* Whether the history of `x` is nothing but views of `base`, with no hook that must see a gradient on the way. */
static bool is_plain_view(const tp_tensor *x, const tp_tensor *base) {
    if (x->base != base || x->storage != base->storage || x->rewrites != base->rewrites) return false;
    const tp_tape_node *node = x->history.node, *origin = base->history.node ? base->history.node : base->leaf;
    while (node && node != origin && node->input_count == 1 && !node->hooks.count) node = node->inputs->edge.node;
    return node && node == origin;
}

/* The length of the piece that `x` takes from each of `*rows` equal rows of `base`; 0 if it is no such thing. */
static int64_t piece_of_rows(const tp_tensor *x, const tp_tensor *base, int64_t *rows) {
    int order[TP_MAX_RANK];
    tp_layout_order(&x->layout, order);
    tp_layout sorted = tp_layout_permuted(&x->layout, order);
    tp_map map = tp_map_of(&sorted);
    *rows = map.rank == 2 ? map.size[0] : 1;
    if (map.rank < 1 || map.rank > 2 || map.stride[map.rank - 1] != 1) return 0;
    return map.rank == 1 || map.stride[0] * map.size[0] == tp_numel(base) ? map.size[map.rank - 1] : 0;
}

/* The contiguous tensor that q, k and v cover exactly once, or NULL. */
static tp_tensor *tiled_base(tp_tensor *const *operands) {
    tp_tensor *base = operands[0]->base;
    if (!base || !tp_is_contiguous(base) || base->layout.stored != operands[0]->layout.stored) return NULL;
    int64_t rows[OPERANDS], lengths[OPERANDS], end = base->layout.offset;
    for (int i = 0; i < OPERANDS; i++) {
        lengths[i] = is_readable(operands[i]) && is_plain_view(operands[i], base)
                         ? piece_of_rows(operands[i], base, &rows[i])
                         : 0;
        if (!lengths[i] || rows[i] != rows[0]) return NULL;
    }
    for (int placed = 0; placed < OPERANDS; placed++) {
        int next = 0;
        while (next < OPERANDS && operands[next]->layout.offset != end) next++;
        if (next == OPERANDS) return NULL;
        end += lengths[next];
    }
    return base->layout.offset % VECTOR == 0 && (end - base->layout.offset) * rows[0] == tp_numel(base) ? base : NULL;
}

/* ---- The gradient ---- */

static Settings backward_settings(bool causal, double scale, tp_tensor *const *operands, const tp_layout *packed) {
    Settings settings = {tp_mode.repeatable ? TP_BACKWARD_REPEATABLE : TP_BACKWARD, causal, scale,
                         .packed = packed != NULL};
    for (int i = 0; packed && i < OPERANDS; i++) settings.offsets[i] = operands[i]->layout.offset - packed->offset;
    return settings;
}

static tp_status gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    tp_tensor *inputs[SAVED + 1], *g = grads[0];
    for (int i = 0; i < SAVED; i++) inputs[i] = tp_saved(node, i);
    const tp_layout *out = &inputs[TP_OUT]->layout, *packed = node->input_count == 1 ? &node->inputs->layout : NULL;
    bool as_out = is_readable(g) && g->layout.stored == out->stored;
    for (int d = 0; d < 4; d++) as_out &= out->shape[d] == 1 || g->layout.strides[d] == out->strides[d];
    TP_TRY(tp_made(inputs[TP_D_OUT] = as_out ? g : copy_by_token(g)));

    Settings settings = backward_settings(node->notes.op, node->notes.real, inputs, packed);
    tp_attention_problem problem = problem_for(&settings, inputs);
    for (int i = 0; i < node->input_count; i++) {
        tp_layout dense = tp_layout_dense(&node->inputs[i].layout, out->dtype);
        results[i] = packed ? tp_result(&dense) : result_with(&problem.arrays[TP_D_Q + i], out->dtype, out->device);
        TP_TRY(tp_made(results[i]));
    }
    return tp_emit_call(&(tp_call_request){&backward_routine, SAVED + 1, node->input_count, inputs, results, &settings,
                                           sizeof settings, 0});
}

/* ---- The op ---- */

static tp_status check_shapes(tp_tensor *const *operands, double scale) {
    for (int i = 0; i < OPERANDS; i++)
        if (!tp_given("attention", operands[i]) || !tp_same_device("attention", operands[0], operands[i]))
            return tp_failure();
    const tp_layout *q = &operands[TP_Q]->layout, *k = &operands[TP_K]->layout, *v = &operands[TP_V]->layout;
    bool fit = q->rank == 4 && k->rank == 4 && v->rank == 4 && q->shape[0] == k->shape[0] &&
               q->shape[3] == k->shape[3] && !memcmp(k->shape, v->shape, 3 * sizeof *k->shape) && k->shape[1] &&
               q->shape[1] % k->shape[1] == 0;
    if (!fit)
        return tp_fail(TP_INVALID,
                       "attention: needs q (B, H, T, D), k (B, G, S, D) and v (B, G, S, E) where G divides H, got %s, "
                       "%s and %s",
                       TP_SHAPE_TEXT(operands[TP_Q]), TP_SHAPE_TEXT(operands[TP_K]), TP_SHAPE_TEXT(operands[TP_V]));
    return isfinite(scale) ? TP_OK : tp_fail(TP_INVALID, "attention: the scale must be finite, not %g", scale);
}

/* Why no kernel fits, as far as that is known without asking the library; or NULL. */
static const char *obstacle(tp_tensor *const *operands, double scale) {
    tp_dtype dtype = operands[0]->layout.stored;
    if (tp_imitated(operands[0]->layout.device) == TP_CPU) return "fused attention needs a GPU";
    if (scale <= 0) return "fused attention needs a positive scale";
    for (int i = 0; i < OPERANDS; i++) {
        const tp_layout *x = &operands[i]->layout;
        if (x->stored != TP_BFLOAT16 && x->stored != TP_FLOAT16)
            return tp_brief("fused attention needs bfloat16 or float16, not %s", tp_dtype_name(x->stored));
        if (x->stored != dtype) return "fused attention needs q, k and v of one dtype";
        if (!tp_layout_count(x)) return "fused attention needs tensors that are not empty";
        if (x->shape[3] % VECTOR || x->shape[3] > 256)
            return tp_brief("fused attention needs heads whose size is a multiple of 8 up to 256, not %lld",
                            (long long)x->shape[3]);
    }
    return NULL;
}

static bool has_kernel(const Settings *settings, tp_tensor *const *operands) {
    tp_device device = tp_imitated(operands[0]->layout.device);
    tp_attention_problem problem = problem_for(settings, operands);
    int64_t workspace_bytes = 0;
    return device == TP_CUDA_OFFLINE || tp_attention_find_plan(device, &problem, &workspace_bytes);
}

tp_tensor *tp_fused_attention(tp_tensor *q, tp_tensor *k, tp_tensor *v, bool causal, double scale) {
    tp_tensor *operands[] = {q, k, v}, *saved[SAVED];
    if (check_shapes(operands, scale)) return NULL;
    const char *why = obstacle(operands, scale);
    if (why) return tp_set_error(TP_UNAVAILABLE, "%s", why), NULL;
    for (int i = 0; i < OPERANDS; i++) {
        saved[i] = is_readable(operands[i]) ? operands[i] : copy_by_token(operands[i]);
        if (!saved[i]) return NULL;
    }

    /* Both passes are planned now, while the caller can still choose another way. */
    bool taped = tp_tape_listens(OPERANDS, operands);
    tp_tensor *base = taped ? tiled_base(operands) : NULL;
    Settings forward = {TP_FORWARD, causal, .scale = scale};
    Settings backward = backward_settings(causal, scale, saved, base ? &base->layout : NULL);
    if (!has_kernel(&forward, saved) || (taped && !has_kernel(&backward, saved))) return NULL;

    tp_attention_problem problem = problem_for(&forward, saved);
    saved[TP_OUT] = result_with(&problem.arrays[TP_OUT], q->layout.dtype, q->layout.device);
    saved[TP_STATS] = saved[TP_OUT] ? result_with(&problem.arrays[TP_STATS], TP_FLOAT32, q->layout.device) : NULL;
    if (!saved[TP_STATS] || tp_emit_call(&(tp_call_request){&forward_routine, OPERANDS, 2, saved, saved + TP_OUT,
                                                            &forward, sizeof forward, 0}))
        return NULL;
    tp_tape_entry entry = {"attention",
                           gradient,
                           base ? 1 : OPERANDS,
                           1,
                           SAVED,
                           base ? &base : operands,
                           saved + TP_OUT,
                           saved,
                           &(tp_tape_notes){.op = causal, .real = scale}};
    return tp_tape_record(&entry) ? NULL : saved[TP_OUT];
}
