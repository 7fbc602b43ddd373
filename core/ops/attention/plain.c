/* Plain or causal attention through the backend's library, and its gradient. */
#include "ops/attention/operands.h"

enum { SAVED = TP_STATS + 1 };

static tp_attention_problem problem_for(const tp_attention_settings *settings, tp_tensor *const *operands) {
    tp_extent extents[TP_QKV];
    for (int i = 0; i < TP_QKV; i++) extents[i] = tp_extent_of(operands[i]->layout.shape, operands[i]->layout.strides);
    return tp_attention_problem_of(settings, operands[0]->layout.dtype, extents);
}

/* ---- The gradient ---- */

static tp_attention_settings backward_settings(bool causal, double scale, tp_tensor *const *operands,
                                               const tp_layout *packed) {
    tp_attention_settings settings = {tp_mode.repeatable ? TP_BACKWARD_REPEATABLE : TP_BACKWARD, causal, scale,
                                      .packed = packed != NULL};
    for (int i = 0; packed && i < TP_QKV; i++) settings.offsets[i] = operands[i]->layout.offset - packed->offset;
    return settings;
}

static tp_status gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    tp_tensor *inputs[SAVED + 1], *g = grads[0];
    for (int i = 0; i < SAVED; i++) inputs[i] = tp_saved(node, i);
    const tp_layout *out = &inputs[TP_OUT]->layout, *packed = node->input_count == 1 ? &node->inputs->layout : NULL;
    bool as_out = tp_attention_can_read(g) && g->layout.stored == out->stored;
    for (int d = 0; d < 4; d++) as_out &= out->shape[d] == 1 || g->layout.strides[d] == out->strides[d];
    TP_TRY(tp_made(inputs[TP_D_OUT] = as_out ? g : tp_attention_copy(g)));

    tp_attention_settings settings = backward_settings(node->notes.op, node->notes.real, inputs, packed);
    tp_attention_problem problem = problem_for(&settings, inputs);
    for (int i = 0; i < node->input_count; i++) {
        tp_layout dense = tp_layout_dense(&node->inputs[i].layout, out->dtype);
        results[i] =
            packed ? tp_result(&dense) : tp_attention_result(&problem.arrays[TP_D_Q + i], out->dtype, out->device);
        TP_TRY(tp_made(results[i]));
    }
    return tp_emit_call(&(tp_call_request){tp_backend_for(g)->attention_gradient, SAVED + 1, node->input_count, inputs,
                                           results, &settings, sizeof settings, 0});
}

/* ---- The op ---- */

static bool has_kernel(const tp_attention_settings *settings, tp_tensor *const *operands) {
    tp_device device = tp_imitated(operands[0]->layout.device);
    tp_attention_problem problem = problem_for(settings, operands);
    return !tp_backend_of(device)->check_attention(device, &problem);
}

tp_tensor *tp_fused_attention(tp_tensor *q, tp_tensor *k, tp_tensor *v, bool causal, double scale) {
    tp_tensor *operands[] = {q, k, v}, *saved[SAVED];
    if (tp_attention_check(operands, scale)) return NULL;
    const char *why = tp_attention_obstacle(operands, scale);
    if (why) return tp_set_error(TP_UNAVAILABLE, "%s", why), NULL;
    for (int i = 0; i < TP_QKV; i++) {
        saved[i] = tp_attention_can_read(operands[i]) ? operands[i] : tp_attention_copy(operands[i]);
        if (!saved[i]) return NULL;
    }

    /* Both passes are planned now, while the caller can still choose another way. */
    bool taped = tp_tape_listens(TP_QKV, operands);
    tp_tensor *base = taped ? tp_attention_packed_base(operands) : NULL;
    tp_attention_settings forward = {TP_FORWARD, causal, .scale = scale};
    tp_attention_settings backward = backward_settings(causal, scale, saved, base ? &base->layout : NULL);
    if (!has_kernel(&forward, saved) || (taped && !has_kernel(&backward, saved))) return NULL;

    tp_attention_problem problem = problem_for(&forward, saved);
    saved[TP_OUT] = tp_attention_result(&problem.arrays[TP_OUT], q->layout.dtype, q->layout.device);
    saved[TP_STATS] =
        saved[TP_OUT] ? tp_attention_result(&problem.arrays[TP_STATS], TP_FLOAT32, q->layout.device) : NULL;
    if (!saved[TP_STATS] || tp_emit_call(&(tp_call_request){tp_backend_for(q)->attention, TP_QKV, 2, saved,
                                                            saved + TP_OUT, &forward, sizeof forward, 0}))
        return NULL;
    tp_tape_entry entry = {"attention",
                           gradient,
                           base ? 1 : TP_QKV,
                           1,
                           SAVED,
                           base ? &base : operands,
                           saved + TP_OUT,
                           saved,
                           &(tp_tape_notes){.op = causal, .real = scale}};
    return tp_tape_record(&entry) ? NULL : saved[TP_OUT];
}
