/* Collectives as routines, so that a trace records them like any other op. */
#include "ops/ops.h"

static const tp_transport *transport_of(tp_device device) { return tp_backend_of(device)->transport; }

static tp_status run_start(const tp_call *call) {
    return transport_of(call->device)->start(call->device, call->settings, call->outputs);
}

static tp_status run_wait(const tp_call *call) { return transport_of(call->device)->wait(call->device); }

static const tp_routine STARTS[] = {
    [TP_ALL_REDUCE] = {"all_reduce", .run = run_start, .has_effects = true},
    [TP_BROADCAST] = {"broadcast", .run = run_start, .has_effects = true},
    [TP_ALL_GATHER] = {"all_gather", .run = run_start, .has_effects = true},
    [TP_REDUCE_SCATTER] = {"reduce_scatter", .run = run_start, .has_effects = true},
};

/* It counts as writing the buffer, which keeps that alive until then and puts its readers after it. */
static const tp_routine WAIT = {"wait", .run = run_wait, .has_effects = true};

static tp_status emit(const tp_routine *routine, tp_tensor *buffer, tp_collective request) {
    if (!tp_is_contiguous(buffer)) return tp_fail(TP_INVALID, "%s: the buffer must be contiguous", routine->name);
    TP_TRY(tp_dist_check_launcher());
    if (!tp_dist_launched() || !tp_numel(buffer)) return TP_OK;
    TP_TRY(transport_of(buffer->layout.device)->open(buffer->layout.device));
    tp_tensor *flat = tp_view(tp_detach(buffer), 1, (int64_t[]){-1});
    if (!flat) return tp_failure();
    buffer->storage->writes++;
    return tp_emit_call(&(tp_call_request){routine, 0, 1, NULL, &flat, &request, sizeof request, 0});
}

tp_status tp_dist_start(int collective, tp_tensor *buffer, int argument) {
    if (collective < 0 || collective >= TP_LENGTH(STARTS))
        return tp_fail(TP_INVALID, "%d is not a collective", collective);
    const char *op = STARTS[collective].name;
    if (!tp_given(op, buffer)) return tp_failure();
    int size = tp_dist_size();
    tp_dtype dtype = buffer->layout.stored;
    if (tp_collective_reduces(collective) && argument != TP_SUM && argument != TP_MAX && argument != TP_MIN)
        return tp_fail(TP_INVALID, "%s: %d is not a reducer that ranks can share", op, argument);
    if (tp_collective_reduces(collective) && dtype != tp_dtype_compute(dtype))
        return tp_fail(TP_INVALID, "%s: cannot reduce %s; widen it first", op, tp_dtype_name(dtype));
    if (collective == TP_BROADCAST && (argument < 0 || argument >= size))
        return tp_fail(TP_INVALID, "%s: there is no rank %d among %d; ranks count from 0", op, argument, size);
    if (collective >= TP_ALL_GATHER && tp_numel(buffer) % size)
        return tp_fail(TP_INVALID, "%s: shape %s does not split among %d ranks", op, TP_SHAPE_TEXT(buffer), size);
    return emit(&STARTS[collective], buffer, (tp_collective){collective, argument});
}

tp_status tp_dist_wait(tp_tensor *buffer) {
    return tp_given("wait", buffer) ? emit(&WAIT, buffer, (tp_collective){0}) : tp_failure();
}
