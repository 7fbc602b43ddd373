/* The guards of a program: it may run only if its arguments, captured tensors and gradients are as they were traced. */
#include "compiler/program.h"
#include "compiler/record.h"

#include <limits.h>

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
    if (input->argument >= 0 && tp_needs_grad(x) != input->requires_grad)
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
        tp_tensor *owner = tp_gradient_owner(gradient, arguments);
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
        tp_tensor *x = input->argument >= 0
                           ? arguments[input->argument]
                           : tp_gradient_owner(&program->gradients.at[input->gradient], arguments)->grad;
        const char *why = bind_input(program, input, x);
        if (why) return why;
    }
    const tp_input *clash = find_clash(program);
    if (clash)
        return tp_brief("%s overlaps another tensor that the function uses, and one of them is written; pass a clone",
                        input_name(clash));
    return NULL;
}
