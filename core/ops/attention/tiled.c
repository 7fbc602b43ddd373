/* Attention in our own kernels, with the user's functions inside them, and its gradient. */
#include "compiler/lambda.h"
#include "ops/attention/operands.h"

enum { MOST_INPUTS = TP_TILED_INPUTS + TP_LAMBDA_READS, LARGEST_HEAD_WITH_GRADIENT = 128 };
/* The tape saves the forward pass's inputs, its two results, and then the reads. */
enum { SAVED_OUT = TP_TILED_D_OUT, SAVED_LSE = TP_TILED_LSE, SAVED_READS };

static tp_tiled_settings settings_for(tp_tensor *const *operands, const tp_tape_notes *notes) {
    const int64_t *q = operands[TP_Q]->layout.shape, *k = operands[TP_K]->layout.shape;
    return (tp_tiled_settings){
        (const tp_lambda *)notes->first, /* NOLINT(performance-no-int-to-ptr) */
        notes->real,
        .batch = (int)q[0],
        .heads = (int)q[1],
        .key_heads = (int)k[1],
        .queries = (int)q[2],
        .keys = (int)k[2],
        .ahead = notes->op ? 0 : TP_ATTENTION_LONGEST,
        .behind = (int)(notes->step ? tp_min(notes->step - 1, TP_ATTENTION_LONGEST) : TP_ATTENTION_LONGEST)};
}

static const tp_routine *routine_for(const tp_tensor *x, int pass) {
    return tp_backend_for(x)->tiled_attention(tp_imitated(x->layout.device), pass);
}

/* The pass takes `count` of `given`, and then the reads. */
static tp_status emit(tp_tiled_settings settings, int pass, int count, tp_tensor *const *given, tp_tensor *const *reads,
                      int output_count, tp_tensor *const *outputs) {
    tp_tensor *inputs[MOST_INPUTS];
    for (int i = 0; i < count; i++) TP_TRY(tp_made(inputs[i] = given[i]));
    for (int i = 0; i < settings.functions->read_count; i++) inputs[count++] = reads[i];
    for (int i = 0; i < output_count; i++) TP_TRY(tp_made(outputs[i]));
    settings.pass = pass;
    return tp_emit_call(&(tp_call_request){routine_for(outputs[0], pass), count, output_count, inputs, outputs,
                                           &settings, sizeof settings, 0});
}

static tp_tensor *dense_result(int rank, const int64_t *shape, tp_dtype dtype, tp_device device) {
    tp_layout layout;
    return tp_layout_make(&layout, rank, shape, dtype, device) ? NULL : tp_result(&layout);
}

static tp_tensor *result_by_token(const tp_tensor *like, int64_t width) {
    tp_extent extent = tp_extent_by_token(like->layout.shape, width);
    return tp_attention_result(&extent, like->layout.dtype, like->layout.device);
}

static tp_tensor *readable(tp_tensor *x) { return !x || tp_attention_can_read(x) ? x : tp_attention_copy(x); }

/* ---- The gradient ---- */

/* What softmax's gradient subtracts from each weight's: rowsum(g out), less the gradient of the log-sum-exp. */
static tp_tensor *delta_of(tp_tensor *g, tp_tensor *out, tp_tensor *lse_grad) {
    size_t scope = tp_scope_begin();
    tp_fuse_begin();
    tp_tensor *products = tp_binary(mul, tp_cast(g, TP_FLOAT32), tp_cast(out, TP_FLOAT32));
    tp_tensor *delta = tp_reduce(TP_SUM, products, 1U << 3, false, TP_FLOAT32);
    return tp_fuse_leave(scope, tp_contiguous(lse_grad ? tp_binary(sub, delta, lse_grad) : delta));
}

/* Where the gradients of q, k and v go: into one tensor, in which each lies like its operand, or into three. */
static tp_status place_gradients(const tp_tape_node *node, tp_tensor **results, tp_tensor **places) {
    const tp_layout *packed = &node->inputs->layout;
    tp_layout dense = tp_layout_dense(packed, packed->dtype);
    if (node->notes.dim == 1) TP_TRY(tp_made(results[0] = tp_result(&dense)));
    for (int i = 0; i < TP_QKV; i++) {
        tp_layout layout = tp_saved(node, i)->layout;
        layout.offset -= packed->offset;
        places[i] = node->notes.dim == 1 ? tp_alias(results[0], &layout)
                                         : (results[i] = result_by_token(tp_saved(node, i), layout.shape[3]));
    }
    return TP_OK;
}

/* The node's first `notes.dim` inputs are q, k and v, or the tensor that holds them. The rest are sources. */
static tp_status gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    tp_tensor *given[TP_TILED_INPUTS], *reads[TP_LAMBDA_READS], *out = tp_saved(node, SAVED_OUT);
    for (int i = 0; i < SAVED_READS; i++) given[i] = tp_saved(node, i);
    for (int i = SAVED_READS; i < node->saved_count; i++) reads[i - SAVED_READS] = tp_saved(node, i);
    tp_tensor *g = grads[0] ? grads[0] : tp_full_like(&out->layout, 0, out->layout.dtype);
    TP_TRY(tp_made(given[TP_TILED_D_OUT] = readable(g)));
    given[TP_TILED_DELTA] = delta_of(g, out, grads[1]);

    tp_tensor *places[TP_QKV], *with_sources[1 + TP_LAMBDA_SOURCES];
    TP_TRY(place_gradients(node, results, places));
    int count = 0;
    with_sources[count++] = places[TP_Q];
    for (int i = node->notes.dim; i < node->input_count; i++) {
        tp_layout dense = tp_layout_dense(&node->inputs[i].layout, TP_FLOAT32);
        with_sources[count++] = results[i] = tp_full_like(&dense, 0, TP_FLOAT32);
    }
    tp_tiled_settings settings = settings_for(given, &node->notes);
    TP_TRY(emit(settings, TP_QUERY_GRADIENT_PASS, TP_TILED_INPUTS, given, reads, count, with_sources));
    return emit(settings, TP_KEY_GRADIENT_PASS, TP_TILED_INPUTS, given, reads, 2, places + TP_K);
}

/* ---- The op ---- */

static tp_status check_fits(tp_tensor *const *operands, double scale, bool taped) {
    TP_TRY(tp_attention_check(operands, scale));
    const char *why = tp_attention_obstacle(operands, scale);
    if (why) return tp_fail(TP_UNAVAILABLE, "%s", why);
    const int64_t *q = operands[TP_Q]->layout.shape, *v = operands[TP_V]->layout.shape;
    int64_t tiles = q[0] * q[1] * tp_ceil_div(q[2], TP_ATTENTION_TILE) * tp_ceil_div(v[2], TP_ATTENTION_TILE);
    if (tp_max(tp_max(q[2], v[2]), tiles) >= TP_ATTENTION_LONGEST)
        return tp_fail(TP_UNAVAILABLE, "Taper's attention kernels take fewer than 2^29 positions and tiles");
    if (taped && tp_max(q[3], v[3]) > LARGEST_HEAD_WITH_GRADIENT)
        return tp_fail(TP_UNAVAILABLE, "Taper's attention kernels have gradients for heads of up to %d, not %lld",
                       LARGEST_HEAD_WITH_GRADIENT, (long long)tp_max(q[3], v[3]));
    return routine_for(operands[0], TP_FORWARD_PASS) ? TP_OK : tp_failure();
}

tp_status tp_tiled_attention_check(tp_tensor *q, tp_tensor *k, tp_tensor *v, double scale) {
    tp_tensor *operands[] = {q, k, v};
    return check_fits(operands, scale, tp_tape_listens(TP_QKV, operands));
}

static tp_status check_options(const tp_attention_options *options, const tp_tensor *q) {
    const tp_lambda *functions = options->functions;
    if (!functions || functions->parameter_count != TP_GIVEN_GRADIENT + 1 ||
        functions->read_count != options->read_count ||
        functions->result_count != TP_USER_SOURCES + 2 * options->source_count ||
        options->source_count > TP_LAMBDA_SOURCES)
        return tp_fail(TP_INVALID, "attention: the lambda does not fit the options");
    int run = options->run;
    if (tp_lambda_gives(functions, TP_USER_ROUNDING) && run != 1 && (run < 8 || run > 64 || run & (run - 1)))
        return tp_fail(TP_INVALID, "attention: a run of probabilities cannot be %d long", run);
    if (options->window < 0) return tp_fail(TP_INVALID, "attention: the window must not be negative");
    for (int i = 0; i < options->read_count; i++)
        if (!tp_given("attention", options->reads[i]) || !tp_same_device("attention", q, options->reads[i]))
            return tp_failure();
    if (options->source_count && tp_mode.repeatable)
        return tp_fail(TP_UNAVAILABLE, "Taper's attention kernels add up the gradient of a tensor that the scores read "
                                       "in no fixed order, which tp.deterministic forbids");
    return TP_OK;
}

static tp_tensor *kinds_of_tiles(tp_tiled_settings settings, tp_tensor *const *reads, tp_device device) {
    unsigned uses = settings.functions->uses[TP_USER_MASK];
    int64_t count = tp_ceil_div(settings.queries, TP_ATTENTION_TILE) * tp_ceil_div(settings.keys, TP_ATTENTION_TILE);
    count *=
        (int64_t)(uses >> TP_GIVEN_BATCH & 1 ? settings.batch : 1) * (uses >> TP_GIVEN_HEAD & 1 ? settings.heads : 1);
    tp_tensor *kinds = dense_result(1, &count, TP_UINT8, device);
    return emit(settings, TP_TILES_PASS, 0, NULL, reads, 1, &kinds) ? NULL : kinds;
}

tp_status tp_tiled_attention(tp_tensor *q, tp_tensor *k, tp_tensor *v, const tp_attention_options *options,
                             tp_tensor **results) {
    tp_tensor *inputs[TP_QKV + TP_LAMBDA_SOURCES] = {q, k, v}, *saved[SAVED_READS + TP_LAMBDA_READS];
    bool taped = tp_tape_listens(TP_QKV, inputs) || options->source_count;
    TP_TRY(check_fits(inputs, options->scale, taped));
    TP_TRY(check_options(options, q));
    for (int i = 0; i < TP_QKV; i++) TP_TRY(tp_made(saved[i] = readable(inputs[i])));
    for (int i = 0; i < options->read_count; i++) saved[SAVED_READS + i] = options->reads[i];
    tp_tensor *base = taped ? tp_attention_packed_base(inputs) : NULL;
    tp_tape_notes notes = {.op = options->causal,
                           .dim = base ? 1 : TP_QKV,
                           .first = (intptr_t)options->functions,
                           .step = options->window,
                           .real = options->scale};

    tp_tiled_settings settings = settings_for(saved, &notes);
    tp_device device = q->layout.device;
    bool masked = tp_lambda_gives(options->functions, TP_USER_MASK);
    saved[TP_TILED_KINDS] = masked ? kinds_of_tiles(settings, options->reads, device) : saved[TP_Q];
    results[0] = saved[SAVED_OUT] = result_by_token(q, v->layout.shape[3]);
    results[1] = saved[SAVED_LSE] = dense_result(3, q->layout.shape, TP_FLOAT32, device);
    TP_TRY(emit(settings, TP_FORWARD_PASS, SAVED_OUT, saved, options->reads, 2, results));

    if (base) inputs[0] = base;
    for (int i = 0; i < options->source_count; i++) inputs[notes.dim + i] = options->sources[i];
    TP_TRY(tp_tape_record(&(tp_tape_entry){"attention", gradient, notes.dim + options->source_count, 2,
                                           SAVED_READS + options->read_count, inputs, results, saved, &notes}));
    if (!tp_lambda_gives(options->functions, TP_USER_ROUNDING)) return TP_OK;

    /* A probability is known only once its row's sum is, so rounding takes a second pass. */
    tp_tensor *rounded = result_by_token(q, v->layout.shape[3]);
    settings.run = options->run;
    TP_TRY(emit(settings, TP_ROUNDED_PASS, SAVED_READS, saved, options->reads, 1, &rounded));
    return tp_made(results[0] = tp_straight_through(results[0], rounded));
}
