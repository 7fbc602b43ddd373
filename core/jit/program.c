/* Replaying: checks that a program still fits the world, binds its slots, and runs it. */
#include "jit/program.h"
#include "ops/ops.h"

#include <limits.h>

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
    for (int i = 0; program->bindings && i < program->graph.slots.count; i++)
        if (program->bindings[i].kind == TP_BIND_CAPTURED || program->bindings[i].lasting)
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

/* ---- Does it fit? ---- */

static tp_tensor *owner_of(const tp_gradient *gradient, tp_tensor *const *arguments) {
    return gradient->owner ? gradient->owner : arguments[gradient->argument];
}

static const char *layout_text(const tp_layout *layout) {
    const char *strides =
        tp_layout_contiguous(layout) ? "" : tp_brief(" with strides %s", tp_shape_text(layout->rank, layout->strides));
    return tp_brief("%s %s%s on %s", tp_dtype_name(layout->stored), tp_shape_text(layout->rank, layout->shape), strides,
                    tp_device_name(layout->device));
}

static const char *input_name(const tp_input *input) {
    return input->argument < 0 ? "a gradient" : tp_brief("tensor argument %d", input->argument + 1);
}

/* Points the input's slot at `x`. */
static const char *bind_input(tp_program *program, const tp_input *input, tp_tensor *x) {
    tp_layout layout = x->layout;
    layout.offset = input->layout.offset;
    if (!tp_layout_equal(&layout, &input->layout))
        return tp_brief("%s was %s and is now %s", input_name(input), layout_text(&input->layout),
                        layout_text(&layout));
    if (input->argument >= 0 && tp_requires_grad(x) != input->requires_grad)
        return tp_brief("%s changed whether it requires gradients", input_name(input));
    if (input->slot < 0) return NULL;

    tp_binding *binding = &program->bindings[input->slot];
    int64_t start = (x->layout.offset - layout.offset) * tp_dtype_size(layout.stored);
    bool moved = binding->storage && (binding->storage != x->storage || binding->start != start);
    if (moved || (binding->pinned && (binding->pinned != x->storage->id || start)))
        return tp_brief("%s no longer shares memory as it did", input_name(input));
    binding->storage = x->storage;
    binding->start = start;
    bool aligned =
        (uintptr_t)(x->storage->data + start) % (unsigned)program->graph.slots.at[input->slot].alignment == 0;
    if (!aligned && binding->staged_at < 0 && layout.device != TP_CPU)
        return tp_brief("%s starts at a less aligned address", input_name(input));
    return NULL;
}

static bool is_bound(const tp_binding *binding) {
    return binding->kind == TP_BIND_INPUT || binding->kind == TP_BIND_CAPTURED;
}

/* Lists in `program->sharing` the slots whose storage is an input's and is bound more than once, and gives their count.
 * Without the memory to tell, it lists all that are bound. */
static int find_sharing(const tp_program *program) {
    tp_table bound = {0}; /* from an input's storage to 1 + how many slots have it */
    bool counted = true;
    for (int i = 0; i < program->graph.slots.count; i++)
        if (program->bindings[i].kind == TP_BIND_INPUT)
            counted &= !tp_table_put(&bound, tp_storage_key(program->bindings[i].storage), 1);
    int count = 0, shared = 0;
    for (int i = 0; i < program->graph.slots.count; i++) {
        if (!is_bound(&program->bindings[i])) continue;
        tp_hash key = tp_storage_key(program->bindings[i].storage);
        uintptr_t slots = tp_table_get(&bound, key);
        if (slots || !counted) program->sharing[count++] = i;
        if (slots) counted &= !tp_table_put(&bound, key, slots + 1);
    }
    for (int k = 0; k < count; k++)
        if (!counted || tp_table_get(&bound, tp_storage_key(program->bindings[program->sharing[k]].storage)) > 2)
            program->sharing[shared++] = program->sharing[k];
    free(bound.slots);
    return shared;
}

static int by_address(const void *left, const void *right, void *bindings) {
    const tp_binding *a = (tp_binding *)bindings + *(const int *)left,
                     *b = (tp_binding *)bindings + *(const int *)right;
    int64_t later = a->storage != b->storage ? a->storage->id - b->storage->id : a->start - b->start;
    return (later > 0) - (later < 0);
}

/* Slots are separate memory to the plan, which matters once one of them is written. Gives the first input that overlaps
 * another slot so, or NULL. */
static const tp_input *find_clash(const tp_program *program) {
    int count = find_sharing(program), *slots = program->sharing, first = INT_MAX;
    qsort_r(slots, (size_t)count, sizeof *slots, by_address, program->bindings);
    for (int i = 0; i < count; i++) {
        const tp_binding *a = &program->bindings[slots[i]];
        for (int k = i + 1; k < count; k++) {
            const tp_binding *b = &program->bindings[slots[k]];
            if (b->storage != a->storage || b->start >= a->start + a->bytes) break;
            if (!a->written && !b->written) continue;
            if (a->kind == TP_BIND_INPUT) first = (int)tp_min(first, slots[i]);
            if (b->kind == TP_BIND_INPUT) first = (int)tp_min(first, slots[k]);
        }
    }
    for (int i = 0; first < INT_MAX && i < program->inputs.count; i++)
        if (program->inputs.at[i].slot == first) return &program->inputs.at[i];
    return NULL;
}

const char *tp_program_mismatch(tp_program *program, int count, tp_tensor *const *arguments) {
    if (count != program->argument_count) return "the number of tensor arguments changed";
    for (int i = 0; i < program->captures.count; i++) {
        const tp_capture *was = &program->captures.at[i];
        if (was->tensor->storage->id != was->storage || !tp_layout_equal(&was->tensor->layout, &was->layout))
            return tp_brief("a captured tensor, %s, got new storage", layout_text(&was->layout));
        if (was->tensor->wants_grad != was->requires_grad)
            return tp_brief("a captured tensor, %s, changed whether it requires gradients", layout_text(&was->layout));
    }
    for (int i = 0; i < program->gradients.count; i++) {
        const tp_gradient *gradient = &program->gradients.at[i];
        tp_tensor *owner = owner_of(gradient, arguments);
        if (!gradient->owner && gradient->on_exit == TP_GRAD_REPLACED && !tp_is_leaf(owner))
            return tp_brief("a backward pass inside the function cannot go on through tensor argument %d, which is a "
                            "result of ops; detach it",
                            gradient->argument + 1);
        if (gradient->on_entry != (owner->grad != NULL))
            return tp_brief("a tensor, %s, %s .grad now", layout_text(&owner->layout),
                            owner->grad ? "has a" : "has no");
    }
    for (int i = 0; i < program->inputs.count; i++)
        if (program->inputs.at[i].slot >= 0) program->bindings[program->inputs.at[i].slot].storage = NULL;
    for (int i = 0; i < program->inputs.count; i++) {
        const tp_input *input = &program->inputs.at[i];
        tp_tensor *x = input->argument >= 0 ? arguments[input->argument]
                                            : owner_of(&program->gradients.at[input->gradient], arguments)->grad;
        const char *why = bind_input(program, input, x);
        if (why) return why;
    }
    const tp_input *clash = find_clash(program);
    if (clash)
        return tp_brief("%s overlaps another tensor that the function uses, and one of them is written; pass a clone",
                        input_name(clash));
    return NULL;
}

/* ---- Running ---- */

/* Gives a fresh slot a storage, which `held` keeps alive for the current scope. */
static tp_status make_storage(tp_binding *binding, tp_device device) {
    if (binding->lasting && binding->storage && binding->storage->references == 1) return TP_OK;
    tp_layout bytes = {device, TP_UINT8, TP_UINT8, 1, 0, {binding->bytes}, {1}};
    tp_tensor *held = tp_result(&bytes);
    if (!held || tp_storage_allocate(held->storage)) return tp_failure();
    if (binding->lasting) {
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
        if (binding->kind == TP_BIND_NOTHING) continue;
        if (binding->kind == TP_BIND_FRESH) TP_TRY(make_storage(binding, device));
        if (binding->storage->deferred) return tp_graph_escaped();
        bool staged = binding->staged_at >= 0 && program->staging;
        program->addresses[i] =
            staged ? tp_block_data(program->staging) + binding->staged_at : binding->storage->data + binding->start;
        if (program->plan->slot_used[i]) tp_hash_word(hash, (uintptr_t)program->addresses[i]);
    }
    return TP_OK;
}

static tp_status stage(const tp_program *program, bool inward) {
    tp_device device = program->graph.device;
    for (int i = 0; program->staging && i < program->graph.slots.count; i++) {
        const tp_binding *binding = &program->bindings[i];
        if (binding->staged_at < 0 || !program->plan->slot_used[i]) continue;
        char *real = binding->storage->data + binding->start, *staged = program->addresses[i];
        if (inward ? binding->kind == TP_BIND_INPUT : binding->kind == TP_BIND_FRESH || binding->written)
            TP_TRY(tp_backend_of(device)->copy(device, inward ? staged : real, inward ? real : staged, binding->bytes));
    }
    return TP_OK;
}

/* A device graph freezes addresses, so a few are kept for tensors that alternate between some. */
static tp_status launch(tp_program *program, tp_hash addresses) {
    tp_device device = program->graph.device;
    const tp_backend *backend = tp_backend_of(device);
    if (!backend->capture_begin || program->plan->steps.count < 2 || tp_observer) return tp_plan_run(program->plan);
    for (int i = 0; i < TP_KEPT_GRAPHS; i++)
        if (program->graphs[i].graph && tp_hash_equal(program->graphs[i].addresses, addresses))
            return backend->replay(device, program->graphs[i].graph);
    int oldest = (int)(program->graphs_made % TP_KEPT_GRAPHS);
    program->graphs[oldest].addresses = (tp_hash){0};
    TP_TRY(backend->capture_begin(device));
    tp_status status = tp_plan_run(program->plan);
    if (status) return backend->capture_end(device, NULL), status;
    TP_TRY(backend->capture_end(device, &program->graphs[oldest].graph));
    program->graphs[oldest].addresses = addresses;
    program->graphs_made++;
    return backend->replay(device, program->graphs[oldest].graph);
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
        if (program->bindings[i].written) program->bindings[i].storage->version++;
    for (int i = 0; i < program->gradients.count; i++) {
        const tp_gradient *gradient = &program->gradients.at[i];
        if (gradient->on_exit == TP_GRAD_KEPT) continue;
        tp_tensor *owner = owner_of(gradient, arguments);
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
    char *arena = program->arena->blocks[device] ? tp_block_data(program->arena->blocks[device]) : NULL;
    tp_hash_word(&addresses, (uintptr_t)arena);
    if (!tp_hash_equal(addresses, program->bound)) {
        program->bound = (tp_hash){0};
        TP_TRY(tp_plan_bind(program->plan, program->addresses, arena));
        program->bound = addresses;
    }
    TP_TRY(make_outputs(program, results));
    TP_TRY(stage(program, true));
    TP_TRY(launch(program, addresses));
    TP_TRY(stage(program, false));
    publish(program, arguments);
    return tp_record_report(device);
}
