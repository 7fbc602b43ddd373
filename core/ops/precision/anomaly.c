/* Anomaly mode. Each op is followed by ordinary ops that compare its outputs with its inputs, so the check is traced
 * and replayed with the rest, and each device remembers the first op that failed it. */
#include "ops/ops.h"

static struct {
    bool busy; /* the ops being emitted are our own */
    char line[256];
    tp_tensor *first[TP_DEVICE_LIMIT]; /* counted: int64, twice the op's label, plus 1 for a NaN; 0 for none */
} anomaly;

static tp_dtype seen_as(tp_dtype stored) { return stored == TP_HIF8 ? TP_FLOAT32 : stored; }

/* 0 if all the operands are finite, 2 if there is a NaN, else 1. */
static tp_tensor *worst(const tp_operand *operands, int count) {
    tp_tensor *level = tp_integer(0);
    for (const tp_operand *x = operands; x < operands + count; x++) {
        if (!tp_dtype_is_float(seen_as(x->dtype))) continue;
        if (x->kind == TP_CONSTANT) {
            level = tp_binary(maximum, level, tp_unary(abnormality, tp_scalar(x->number.real)));
            continue;
        }
        tp_layout layout = {x->storage->device, seen_as(x->dtype), x->dtype, x->map.rank, x->map.offset, {0}, {0}};
        for (int d = 0; d < layout.rank; d++) {
            layout.shape[d] = x->map.stride[d] ? x->map.size[d] : 1;
            layout.strides[d] = x->map.stride[d];
        }
        tp_tensor *levels = tp_unary(abnormality, tp_tensor_new(x->storage, &layout));
        level = tp_binary(maximum, level, tp_reduce(TP_MAX, levels, ~0U, false, -1));
    }
    return level;
}

static tp_tensor *first_on(tp_device device) {
    if (anomaly.first[device]) return anomaly.first[device];
    tp_trace_suspend();
    anomaly.first[device] = tp_retain(tp_from_bytes(&(int64_t){0}, 0, NULL, TP_INT64, device));
    tp_trace_resume();
    return anomaly.first[device];
}

static tp_status check(const tp_node *node) {
    const tp_operand *outputs = tp_node_output(node);
    const char *place = tp_place_label(tp_mode.place);
    tp_text text = {0};
    tp_print(&text, "%s%s%s%s%s", anomaly.line, *anomaly.line ? ": " : "", place, *place ? ": " : "",
             tp_node_name(node));
    int64_t label = text.failed ? 0 : tp_place(text.at);
    free(text.at);
    if (label <= 0) return tp_fail(TP_OUT_OF_MEMORY, "anomaly mode: out of host memory");
    tp_tensor *first = first_on(outputs->storage->device), *made = worst(outputs, node->output_count);
    tp_tensor *given = worst(node->operands, node->input_count);
    return tp_write(first,
                    tp_formula("where(eq(a, 0) * gt(b, c), d + b - 1, a)", first, made, given, tp_integer(2 * label)),
                    false);
}

static tp_status observe(const tp_node *node) {
    bool moves = node->kind == TP_GATHER || node->kind == TP_SCATTER ||
                 (node->kind == TP_MAP && node->op == TP_OP_copy && !node->cast);
    if (anomaly.busy || moves || !node->output_count || !tp_dtype_is_float(seen_as(tp_node_output(node)->dtype)))
        return TP_OK;
    anomaly.busy = true;
    size_t scope = tp_scope_begin();
    tp_fuse_begin();
    tp_status status = tp_fuse_finish(scope, check(node));
    anomaly.busy = false;
    return status;
}

void tp_anomaly_begin(void) { tp_emit_observer = observe; }
void tp_anomaly_end(void) { tp_emit_observer = NULL; }

void tp_anomaly_locate(const char *line) {
    *anomaly.line = '\0';
    strncat(anomaly.line, line ? line : "", sizeof anomaly.line - 1);
}

tp_status tp_anomaly_take(const char **report) {
    static tp_text text;
    *report = NULL;
    for (tp_device device = 0; device < TP_DEVICE_LIMIT; device++) {
        int64_t found = 0;
        if (anomaly.first[device]) TP_TRY(tp_to_bytes(anomaly.first[device], &found));
        if (!found) continue;
        TP_TRY(tp_write(anomaly.first[device], tp_integer(0), false));
        if (*report) continue;
        text.count = 0;
        tp_print(&text, "%s made the first %s", tp_place_label((int)(found / 2)), found % 2 ? "NaN" : "infinity");
        if (text.failed) return text.failed = false, TP_OUT_OF_MEMORY;
        *report = text.at;
    }
    return TP_OK;
}
