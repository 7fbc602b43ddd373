/* Attention in our own kernels, with the user's functions inside them, and its gradient. */
#include "compiler/lambda.h"
#include "ops/attention/operands.h"

enum { MOST_INPUTS = TP_TILED_INPUTS + TP_LAMBDA_READS, LARGEST_HEAD_WITH_GRADIENT = 128, FEW_KEYS = 512 };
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

/* ---- The gradient ---- */

/* What softmax's gradient subtracts from each weight's: rowsum(g out), less the gradient of the log-sum-exp. It is
 * summed token by token, as the product that makes g goes, and so can ride on that. */
static tp_tensor *delta_of(tp_tensor *g, tp_tensor *out, tp_tensor *lse_grad) {
    size_t scope = tp_scope_begin();
    tp_fuse_begin();
    tp_tensor *products = tp_binary(mul, tp_cast(g, TP_FLOAT32), tp_cast(out, TP_FLOAT32));
    tp_tensor *delta = tp_transpose(tp_reduce(TP_SUM, tp_transpose(products, 1, 2), 1U << 3, false, TP_FLOAT32), 1, 2);
    return tp_fuse_leave(scope, tp_contiguous(lse_grad ? tp_binary(sub, delta, lse_grad) : delta));
}

/* The same from the scores, which the gradients of sources need; see kernels/attention/delta.cu. */
static tp_tensor *exact_delta_of(tp_tiled_settings settings, tp_tensor *const *given, tp_tensor *const *reads,
                                 tp_tensor *lse_grad) {
    const tp_layout *q = &given[TP_Q]->layout;
    tp_tensor *delta = dense_result(3, q->shape, TP_FLOAT32, q->device);
    if (emit(settings, TP_DELTA_PASS, TP_TILED_DELTA, given, reads, 1, &delta)) return NULL;
    return lse_grad ? tp_contiguous(tp_binary(sub, delta, lse_grad)) : delta;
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

/* Whether one pass makes all three gradients. It saves two products of seven, but adds up the queries' gradient in
 * float32 and in no fixed order. Clearing and casting those sums is repaid only where a query sees many keys. */
static bool in_one_pass(const tp_tape_node *node, const tp_tiled_settings *settings) {
    /* Each consumer's share of dQ must be 64 x 64: half the columns of half a tile, or half the rows of a whole one. */
    bool wide = tp_saved(node, TP_Q)->layout.shape[3] > 64;
    bool whole_tiles =
        tp_saved(node, TP_V)->layout.shape[3] <= 64 && !tp_lambda_gives(settings->functions, TP_USER_DROPOUT);
    bool many = tp_scores_in_band(settings) > (int64_t)FEW_KEYS * settings->queries;
    return !tp_mode.repeatable && node->input_count == node->notes.dim && many && (wide || whole_tiles);
}

/* Zeros for the sums of the queries' gradient, laid out by token. They are 0 g, which joins the kernel that finds
 * delta. The layers of a compiled step would share a constant, and each would copy it. */
static tp_tensor *cleared_sums(const tp_tensor *q, tp_tensor *g) {
    tp_extent extent = tp_extent_by_token(q->layout.shape, q->layout.shape[3]);
    tp_layout read = g->layout;
    if (read.shape[3] != q->layout.shape[3]) read.shape[3] = 1;
    size_t scope = tp_scope_begin();
    tp_fuse_begin();
    tp_tensor *sums = tp_attention_result(&extent, TP_FLOAT32, q->layout.device);
    tp_tensor *zeros = tp_binary(mul, tp_alias(g, &read), tp_scalar(0));
    return tp_fuse_leave(scope, sums && zeros && !tp_write(sums, zeros, false) ? sums : NULL);
}

/* Unless the gradients are packed, the queries' is left to be cast by the kernel that reads it. */
static tp_status one_pass(tp_tiled_settings settings, tp_tensor *const *given, tp_tensor *const *reads,
                          tp_tensor *const *places, tp_tensor **unpacked) {
    tp_tensor *outputs[] = {places[TP_K], places[TP_V], cleared_sums(given[TP_Q], given[TP_TILED_D_OUT])};
    TP_TRY(emit(settings, TP_GRADIENT_PASS, TP_TILED_INPUTS, given, reads, 3, outputs));
    size_t scope = tp_scope_begin();
    tp_fuse_begin();
    tp_tensor *scaled = tp_binary(mul, outputs[2], tp_scalar(settings.scale));
    if (unpacked) return tp_made(*unpacked = tp_fuse_leave(scope, tp_cast(scaled, given[TP_Q]->layout.dtype)));
    return tp_fuse_finish(scope, scaled ? tp_write(places[TP_Q], scaled, false) : tp_failure());
}

/* `outputs` has the place of the queries' gradient and then the sources', or room for delta. */
static tp_status two_passes(tp_tiled_settings settings, tp_tensor **given, tp_tensor *const *reads, int count,
                            tp_tensor **outputs, tp_tensor *const *places) {
    const tp_layout *q = &given[TP_Q]->layout;
    if (settings.finds_delta) outputs[count++] = dense_result(3, q->shape, TP_FLOAT32, q->device);
    TP_TRY(emit(settings, TP_QUERY_GRADIENT_PASS, TP_TILED_INPUTS, given, reads, count, outputs));
    if (settings.finds_delta) given[TP_TILED_DELTA] = outputs[1];
    settings.finds_delta = false;
    return emit(settings, TP_KEY_GRADIENT_PASS, TP_TILED_INPUTS, given, reads, 2, places + TP_K);
}

/* The node's first `notes.dim` inputs are q, k and v, or the tensor that holds them. The rest are sources. */
static tp_status gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    tp_tensor *given[TP_TILED_INPUTS], *reads[TP_LAMBDA_READS], *out = tp_saved(node, SAVED_OUT);
    for (int i = 0; i < SAVED_READS; i++) given[i] = tp_saved(node, i);
    for (int i = SAVED_READS; i < node->saved_count; i++) reads[i - SAVED_READS] = tp_saved(node, i);
    tp_tensor *g = grads[0] ? grads[0] : tp_full_like(&out->layout, 0, out->layout.dtype);
    TP_TRY(tp_made(given[TP_TILED_D_OUT] = tp_attention_readable(g)));
    tp_tiled_settings settings = settings_for(given, &node->notes);

    tp_tensor *places[TP_QKV], *outputs[1 + TP_LAMBDA_SOURCES];
    TP_TRY(place_gradients(node, results, places));
    int count = 0;
    outputs[count++] = places[TP_Q];
    for (int i = node->notes.dim; i < node->input_count; i++) {
        tp_layout dense = tp_layout_dense(&node->inputs[i].layout, TP_FLOAT32);
        outputs[count++] = results[i] = tp_full_like(&dense, 0, TP_FLOAT32);
    }

    /* If the weights were rounded, it is the rounded result that their sum divides. */
    bool exact = count > 1 && !tp_lambda_gives(settings.functions, TP_USER_ROUNDING);
    bool together = in_one_pass(node, &settings);
    settings.finds_delta = count == 1 && !grads[1] && !together;
    given[TP_TILED_DELTA] = settings.finds_delta ? out
                            : exact              ? exact_delta_of(settings, given, reads, grads[1])
                                                 : delta_of(g, out, grads[1]);
    if (together) return one_pass(settings, given, reads, places, node->notes.dim == 1 ? NULL : results);
    return two_passes(settings, given, reads, count, outputs, places);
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
    TP_TRY(tp_attention_check_beside(q, options->read_count, options->reads));
    if (options->source_count && tp_mode.repeatable)
        return tp_fail(TP_UNAVAILABLE, "Taper's attention kernels add up the gradient of a tensor that the scores read "
                                       "in no fixed order, which tp.deterministic forbids");
    return TP_OK;
}

static tp_status check_fp8(const tp_attention_options *options, tp_tensor *const *operands) {
    const int64_t *q = operands[TP_Q]->layout.shape, *v = operands[TP_V]->layout.shape;
    int64_t keys = tp_round_up(v[2], 16);
    const int64_t shapes[][4] = {{q[0], q[1], q[2], q[3]}, {v[0], v[1], keys, q[3]}, {v[0], v[1], v[3], keys}, {3}};
    bool fit = q[3] % 16 == 0 && tp_max(q[3], v[3]) <= 128 && options->run == 1 &&
               tp_lambda_gives(options->functions, TP_USER_ROUNDING) &&
               !tp_lambda_gives(options->functions, TP_USER_DROPOUT);
    for (int i = 0; fit && i <= TP_QKV; i++) {
        const tp_tensor *x = options->fp8[i];
        if (!tp_given("attention", x) || !tp_same_device("attention", operands[0], x)) return tp_failure();
        int rank = i < TP_QKV ? 4 : 1;
        fit = x->layout.dtype == (i < TP_QKV ? TP_E4M3 : TP_FLOAT32) && tp_is_contiguous(x) && x->layout.rank == rank &&
              !memcmp(x->layout.shape, shapes[i], (size_t)rank * sizeof *q);
    }
    return fit ? TP_OK : tp_fail(TP_INVALID, "attention: the FP8 tensors do not fit the operands and options");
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
    if (options->fp8) TP_TRY(check_fp8(options, inputs));
    for (int i = 0; i < TP_QKV; i++) TP_TRY(tp_made(saved[i] = tp_attention_readable(inputs[i])));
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
    settings.run = tp_lambda_gives(options->functions, TP_USER_ROUNDING) ? options->run : 0;
    tp_tensor *const *fp8 = options->fp8;
    if (fp8) {
        tp_tensor *given[] = {fp8[TP_Q], fp8[TP_K], fp8[TP_V], masked ? saved[TP_TILED_KINDS] : fp8[TP_Q], fp8[TP_QKV]};
        TP_TRY(emit(settings, TP_FP8_PASS, TP_LENGTH(given), given, options->reads, 2, results));
    } else {
        TP_TRY(emit(settings, TP_FORWARD_PASS, SAVED_OUT, saved, options->reads, 2, results));
    }

    if (base) inputs[0] = base;
    for (int i = 0; i < options->source_count; i++) inputs[notes.dim + i] = options->sources[i];
    return tp_tape_record(&(tp_tape_entry){"attention", gradient, notes.dim + options->source_count, 2,
                                           SAVED_READS + options->read_count, inputs, results, saved, &notes});
}
