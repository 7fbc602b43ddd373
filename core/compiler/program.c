/* Replaying: binds a program's slots, and runs it. */
#include "compiler/program.h"
#include "base/watchdog.h"
#include "compiler/precompute.h"
#include "compiler/record.h"

#include <stdio.h>

tp_arena *tp_arena_new(void) {
    tp_arena *arena = tp_calloc(1, sizeof *arena);
    if (arena) arena->references = 1;
    return arena;
}

void tp_arena_release(tp_arena *arena) {
    if (!arena || --arena->references) return;
    for (int i = 0; i < TP_DEVICE_LIMIT; i++) tp_deallocate(arena->blocks[i]);
    free(arena);
}

static tp_status grow_arena(tp_arena *arena, tp_device device, int64_t bytes) {
    if (bytes <= arena->bytes[device]) return TP_OK;
    tp_deallocate(arena->blocks[device]);
    arena->stamps[device] = (tp_hash){0};
    arena->blocks[device] = tp_allocate(device, bytes);
    arena->bytes[device] = arena->blocks[device] ? bytes : 0;
    return arena->blocks[device] ? TP_OK : tp_failure();
}

void tp_program_free(tp_program *program) {
    if (!program) return;
    for (int i = 0; i < TP_KEPT_GRAPHS; i++)
        if (program->graphs[i].graph)
            tp_backend_of(program->graph.device)->graph_free(program->graph.device, program->graphs[i].graph);
    tp_plan_free(program->plan);
    tp_precomputed_free(program->precomputed);
    for (int i = 0; program->bindings && i < program->graph.slots.count; i++)
        if (program->bindings[i].kind == TP_BIND_CAPTURED || program->bindings[i].reused)
            tp_storage_release(program->bindings[i].storage);
    for (int i = 0; i < program->captures.count; i++) tp_release(program->captures.at[i].tensor);
    for (int i = 0; i < program->gradients.count; i++) tp_release(program->gradients.at[i].owner);
    tp_graph_clear(&program->graph);
    tp_arena_release(program->arena);
    tp_deallocate(program->staging);
    free(program->inputs.at);
    free(program->captures.at);
    free(program->gradients.at);
    free(program->results.at);
    free(program->bindings);
    free(program->addresses);
    free(program->sharing);
    free(program);
}

void tp_program_describe(const tp_program *program, tp_program_stats *stats) {
    *stats = program->plan->stats;
    stats->captures = program->graphs_made;
}

/* ---- Running ---- */

/* Gives a fresh slot a storage, which `held` keeps alive for the current scope. */
static tp_status make_storage(tp_binding *binding, tp_device device) {
    if (binding->reused && binding->storage && binding->storage->references == 1) return TP_OK;
    tp_layout bytes = {device, TP_UINT8, TP_UINT8, 1, 0, {binding->bytes}, {1}};
    tp_tensor *held = tp_result(&bytes);
    if (!held || tp_storage_allocate(held->storage)) return tp_failure();
    if (binding->reused) {
        tp_storage_release(binding->storage);
        held->storage->references++;
    }
    binding->storage = held->storage;
    return TP_OK;
}

static tp_status find_addresses(tp_program *program, tp_hash *hash) {
    tp_device device = program->graph.device;
    TP_TRY(grow_arena(program->arena, device, program->plan->stats.arena_bytes));
    if (program->staging_bytes && !program->staging) program->staging = tp_allocate(device, program->staging_bytes);
    if (program->staging_bytes && !program->staging) return tp_failure();
    for (int i = 0; i < program->graph.slots.count; i++) {
        tp_binding *binding = &program->bindings[i];
        if (binding->kind == TP_BIND_ARENA)
            program->addresses[i] = tp_block_data(program->arena->blocks[device]) + binding->start;
        if (binding->kind == TP_BIND_NOTHING || binding->kind == TP_BIND_ARENA) continue;
        if (binding->kind == TP_BIND_FRESH) TP_TRY(make_storage(binding, device));
        if (binding->storage->deferred) return tp_graph_escaped();
        if (!program->plan->slot_used[i]) continue;
        bool staged = binding->staged_at >= 0 && program->staging;
        program->addresses[i] =
            staged ? tp_block_data(program->staging) + binding->staged_at : binding->storage->data + binding->start;
    }
    tp_hash_bytes(hash, program->addresses, (size_t)program->graph.slots.count * sizeof *program->addresses);
    return TP_OK;
}

static tp_status stage(const tp_program *program, bool inward) {
    tp_device device = program->graph.device;
    for (int i = 0; program->staging && i < program->graph.slots.count; i++) {
        const tp_binding *binding = &program->bindings[i];
        if (binding->staged_at < 0 || !program->plan->slot_used[i]) continue;
        char *real = binding->storage->data + binding->start, *staged = program->addresses[i];
        if (inward ? binding->kind == TP_BIND_INPUT : binding->kind == TP_BIND_FRESH || binding->written)
            TP_TRY(
                tp_device_api_of(device)->copy(device, inward ? staged : real, inward ? real : staged, binding->bytes));
    }
    return TP_OK;
}

/* The kept graph that has these addresses, or -1. A device graph freezes them, so a few are kept for tensors that
 * alternate between some. */
static int find_graph(const tp_program *program, tp_hash addresses) {
    for (int i = 0; i < TP_KEPT_GRAPHS; i++)
        if (program->graphs[i].graph && tp_hash_equal(program->graphs[i].addresses, addresses)) return i;
    return -1;
}

/* Captures the plan in place of graph `*kept`, or for -1 in place of the oldest; or finds it `uncapturable`. */
static tp_status capture(tp_program *program, tp_hash addresses, int *kept) {
    tp_device device = program->graph.device;
    const tp_backend *backend = tp_backend_of(device);
    if (*kept < 0) *kept = (int)(program->graphs_made % TP_KEPT_GRAPHS);
    program->graphs[*kept].addresses = (tp_hash){0};
    TP_TRY(backend->capture_begin(device));
    tp_status status = tp_plan_run_captured(program->plan);
    if (status) return backend->capture_end(device, NULL), status;
    status = backend->capture_end(device, &program->graphs[*kept].graph);
    program->uncapturable = status == TP_UNAVAILABLE;
    if (program->uncapturable)
        fprintf(stderr, "taper: warning: a compiled function runs launch by launch, which is slower: %s\n",
                tp_last_error());
    if (status) return program->uncapturable ? TP_OK : status;
    program->graphs[*kept].addresses = addresses;
    program->graphs_made++;
    return TP_OK;
}

/* NCCL needs the graphs that the ranks launch together to have been captured together. So they replay only if they all
 * have one from the same meeting; else all capture, or if one of them is being observed, none does. */
static tp_status launch_together(tp_program *program, tp_hash addresses) {
    static int64_t meetings;
    tp_device device = program->graph.device;
    const tp_backend *backend = tp_backend_of(device);
    char what[96];
    snprintf(what, sizeof what, "a compiled function with %d collectives (%08x)", program->collective_count,
             program->collectives);
    int kept = find_graph(program, addresses);
    int64_t captured_at = tp_observer || program->uncapturable ? -1 : kept < 0 ? 0 : program->graphs[kept].meeting;
    meetings++;
    TP_TRY(backend->transport->meet(what, &captured_at));
    if (!captured_at) {
        TP_TRY(capture(program, addresses, &kept));
        program->graphs[kept].meeting = meetings;
    }
    if (captured_at < 0 || program->uncapturable) return tp_plan_run(program->plan);
    tp_watchdog_await(what, -1);
    tp_status status = backend->replay(device, program->graphs[kept].graph);
    tp_watchdog_rest();
    return status ? status : backend->transport->watch(device, what);
}

static tp_status launch(tp_program *program, tp_hash addresses) {
    const tp_backend *backend = tp_backend_of(program->graph.device);
    if (backend->capture_begin && program->collective_count) return launch_together(program, addresses);
    if (!backend->capture_begin || program->plan->steps.count < 2 || tp_observer) return tp_plan_run(program->plan);
    int kept = find_graph(program, addresses);
    if (kept < 0 && !program->uncapturable) TP_TRY(capture(program, addresses, &kept));
    if (program->uncapturable) return tp_plan_run(program->plan);
    return backend->replay(program->graph.device, program->graphs[kept].graph);
}

static tp_tensor *make_output(const tp_program *program, const tp_output *output) {
    if (output->slot < 0) return tp_result(&output->layout);
    const tp_binding *binding = &program->bindings[output->slot];
    tp_layout layout = output->layout;
    layout.offset += binding->start / tp_dtype_size(layout.stored);
    return tp_tensor_new(binding->storage, &layout);
}

/* Comes before the launch: a caller that ran out of memory after it would repeat the step. */
static tp_status make_outputs(tp_program *program, tp_tensor **results) {
    for (int i = 0; i < program->results.count; i++)
        TP_TRY(tp_made(results[i] = make_output(program, &program->results.at[i])));
    for (int i = 0; i < program->gradients.count; i++) {
        tp_gradient *gradient = &program->gradients.at[i];
        if (gradient->on_exit == TP_GRAD_REPLACED)
            TP_TRY(tp_made(gradient->next = make_output(program, &gradient->output)));
    }
    return TP_OK;
}

static void publish(tp_program *program, tp_tensor *const *arguments) {
    for (int i = 0; i < program->graph.slots.count; i++)
        if (program->bindings[i].written) program->bindings[i].storage->writes++;
    for (int i = 0; i < program->gradients.count; i++) {
        const tp_gradient *gradient = &program->gradients.at[i];
        if (gradient->on_exit == TP_GRAD_KEPT) continue;
        tp_tensor *owner = tp_gradient_owner(gradient, arguments);
        tp_release(owner->grad);
        owner->grad = tp_retain(gradient->next);
    }
}

tp_status tp_program_run(tp_program *program, tp_tensor *const *arguments, tp_tensor **results) {
    TP_TRY(tp_check_interrupt());
    if (tp_tracing()) return tp_fail(TP_INVALID, "compile: a program cannot be replayed inside a trace");
    TP_TRY(tp_record_flush());
    const char *why = tp_program_mismatch(program, program->argument_count, arguments);
    if (why) return tp_fail(TP_INVALID, "compile: %s", why);

    tp_device device = program->graph.device;
    tp_hash addresses = {0};
    TP_TRY(find_addresses(program, &addresses));
    const tp_block *block = program->arena->blocks[device];
    char *arena = block ? tp_block_data(block) : NULL;
    tp_hash_word(&addresses, (uintptr_t)arena);
    if (!tp_hash_equal(addresses, program->bound)) {
        program->bound = (tp_hash){0};
        TP_TRY(tp_plan_bind(program->plan, program->addresses, arena));
        program->bound = addresses;
    }
    TP_TRY(make_outputs(program, results));
    tp_hash *stamp = &program->arena->stamps[device], found = *stamp;
    *stamp = (tp_hash){0};
    TP_TRY(tp_precomputed_refresh(program, found, arena));
    TP_TRY(stage(program, true));
    TP_TRY(launch(program, addresses));
    TP_TRY(stage(program, false));
    publish(program, arguments);
    *stamp = tp_precomputed_stamp(program);
    return tp_record_report(device);
}
