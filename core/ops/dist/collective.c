/* Collectives as routines, so that a trace records them like any other op. */
#include "base/watchdog.h"
#include "ops/ops.h"

static const tp_transport *transport_of(tp_device device) { return tp_backend_of(device)->transport; }

/* Such as "all_reduce (sum) of 128 float32 on cuda". */
static const char *describe(const tp_call *call) {
    static const char *const REDUCERS[] = {[TP_SUM] = " (sum)", [TP_MAX] = " (max)", [TP_MIN] = " (min)"};
    const tp_collective *request = call->settings;
    const char *how = request->collective == TP_BROADCAST     ? tp_brief(" from rank %d", request->argument)
                      : request->collective == TP_SUM_TO_RANK ? tp_brief(" to rank %d", request->argument)
                      : request->collective == TP_ALL_GATHER  ? ""
                                                              : REDUCERS[request->argument];
    return tp_brief("%s%s of %lld %s on %s", call->routine->name, how, (long long)call->outputs->shape[0],
                    tp_dtype_name(call->outputs->dtype), tp_device_api_of(call->device)->type);
}

static tp_status run_start(const tp_call *call) {
    const tp_transport *transport = transport_of(call->device);
    const char *what = describe(call);
    TP_TRY(transport->meet(what, NULL));
    tp_watchdog_await(what, -1);
    tp_status status = transport->start(call->device, call->settings, call->outputs);
    tp_watchdog_rest();
    return status || !transport->watch ? status : transport->watch(call->device, what);
}

/* Its argument says whether it was traced, and may thus have been passed by later starts. */
static tp_status run_wait(const tp_call *call) {
    const tp_collective *request = call->settings;
    return transport_of(call->device)->wait(call->device, request->argument ? call->outputs : NULL);
}

#define START(name)                                                                                                    \
    { name, .run = run_start, .has_effects = true, .communicates = true }
static const tp_routine STARTS[] = {
    [TP_ALL_REDUCE] = START("all_reduce"), [TP_BROADCAST] = START("broadcast"),
    [TP_ALL_GATHER] = START("all_gather"), [TP_REDUCE_SCATTER] = START("reduce_scatter"),
    [TP_SUM_TO_RANK] = START("reduce"),
};
#undef START

/* It counts as writing the buffer, which keeps that alive until then and puts its readers after it. */
static const tp_routine WAIT = {"wait", .run = run_wait, .has_effects = true, .blocks = true};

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
    tp_collective request = {collective, argument};
    int reducer = tp_collective_reducer(&request);
    if (tp_collective_reduces(collective) && reducer != TP_SUM && reducer != TP_MAX && reducer != TP_MIN)
        return tp_fail(TP_INVALID, "%s: %d is not a reducer that ranks can share", op, argument);
    if (tp_collective_reduces(collective) && dtype != tp_dtype_compute(dtype) &&
        (dtype != TP_BFLOAT16 || reducer != TP_SUM))
        return tp_fail(TP_INVALID, "%s: cannot reduce %s; widen it first", op, tp_dtype_name(dtype));
    if ((collective == TP_BROADCAST || collective == TP_SUM_TO_RANK) && (argument < 0 || argument >= size))
        return tp_fail(TP_INVALID, "%s: there is no rank %d among %d; ranks count from 0", op, argument, size);
    if ((collective == TP_ALL_GATHER || collective == TP_REDUCE_SCATTER) && tp_numel(buffer) % size)
        return tp_fail(TP_INVALID, "%s: shape %s does not split among %d ranks", op, TP_SHAPE_TEXT(buffer), size);
    return emit(&STARTS[collective], buffer, request);
}

tp_status tp_dist_wait(tp_tensor *buffer) {
    return tp_given("wait", buffer) ? emit(&WAIT, buffer, (tp_collective){.argument = tp_tracing()}) : tp_failure();
}
