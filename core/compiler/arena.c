/* The memory plan: walks the steps, giving each buffer the best-fitting gap of the arena from its first step to its
 * last. A kernel's output takes the very place of an input that it reads last, element for element. */
#include "compiler/passes.h"

enum { ALIGNMENT = 512 };

typedef struct {
    int64_t start, end;
} Gap;

typedef struct {
    tp_plan *plan;
    int step;
    TP_ARRAY(Gap) gaps; /* in order */
    bool *placed;       /* per buffer: it holds arena memory now */
    bool failed;
} Placing;

typedef void Visit(Placing *placing, tp_buffer *buffer);

static tp_buffer *buffer_of(const tp_plan *plan, int value) { return &plan->buffers.at[plan->buffers.at[value].owner]; }
static bool *placed(const Placing *placing, const tp_buffer *buffer) {
    return &placing->placed[buffer - placing->plan->buffers.at];
}

static void visit_step(Placing *placing, Visit *visit) {
    const tp_plan *plan = placing->plan;
    const tp_step *step = &plan->steps.at[placing->step];
    if (step->kind == TP_STEP_COPY) {
        visit(placing, buffer_of(plan, step->from));
        visit(placing, buffer_of(plan, step->to));
        return;
    }
    if (step->workspace >= 0) visit(placing, buffer_of(plan, step->workspace));
    for (int m = 0; m < step->subkernel_count; m++) {
        const tp_kernel *kernel = &step->subkernels[m]->kernel;
        for (int i = 0; i < kernel->accesses.count; i++)
            if (kernel->accesses.at[i].value >= 0) visit(placing, buffer_of(plan, kernel->accesses.at[i].value));
    }
    const tp_subkernel *subkernel = step->subkernels[0];
    const tp_node *node =
        step->kind == TP_STEP_KERNEL ? subkernel->product : &plan->graph->nodes.at[subkernel->nodes[0]];
    bool outputs = !subkernel->product || subkernel->epilogue.keeps;
    for (int i = 0; node && i < node->input_count + (outputs ? node->output_count : 0); i++)
        if (node->operands[i].kind == TP_BUFFER) visit(placing, buffer_of(plan, node->operands[i].value));
}

static void note_life(Placing *placing, tp_buffer *buffer) {
    if (buffer->born < 0) buffer->born = placing->step;
    buffer->dies = placing->step;
    if (buffer->slot >= 0) placing->plan->slot_used[buffer->slot] = true;
}

static void remove_gap(Placing *placing, int at) {
    memmove(placing->gaps.at + at, placing->gaps.at + at + 1, (size_t)(--placing->gaps.count - at) * sizeof(Gap));
}

static void allocate(Placing *placing, tp_buffer *buffer) {
    if (buffer->slot >= 0 || buffer->born != placing->step || *placed(placing, buffer)) return;
    *placed(placing, buffer) = true;
    int64_t bytes = tp_round_up(buffer->bytes, ALIGNMENT), *top = &placing->plan->stats.arena_bytes;
    Gap *gaps = placing->gaps.at;
    int best = -1, last = placing->gaps.count - 1;
    for (int i = 0; i <= last; i++) {
        int64_t room = gaps[i].end - gaps[i].start;
        if (room >= bytes && (best < 0 || room < gaps[best].end - gaps[best].start)) best = i;
    }
    if (best < 0 && last >= 0 && gaps[last].end == *top) best = last;
    buffer->offset = best < 0 ? *top : gaps[best].start;
    *top = tp_max(*top, buffer->offset + bytes);
    if (best >= 0) gaps[best].start += bytes;
    if (best >= 0 && gaps[best].start >= gaps[best].end) remove_gap(placing, best);
}

static void release(Placing *placing, tp_buffer *buffer) {
    if (buffer->dies != placing->step || !*placed(placing, buffer)) return;
    *placed(placing, buffer) = false;
    if (!TP_PUSH(placing->gaps, (Gap){0})) {
        placing->failed = true;
        return;
    }
    Gap *gaps = placing->gaps.at;
    int at = placing->gaps.count - 1;
    for (; at && gaps[at - 1].start > buffer->offset; at--) gaps[at] = gaps[at - 1];
    gaps[at] = (Gap){buffer->offset, buffer->offset + tp_round_up(buffer->bytes, ALIGNMENT)};
    for (int left = at; left >= at - 1 && left >= 0; left--) {
        if (left + 1 == placing->gaps.count || gaps[left].end != gaps[left + 1].start) continue;
        gaps[left].end = gaps[left + 1].end;
        remove_gap(placing, left + 1);
    }
}

/* Whether every access of the kernel to `buffer` is element for element on one side, and either all write or all read.
 */
static bool elementwise(const tp_plan *plan, const tp_kernel *kernel, const tp_buffer *buffer, int side, bool written) {
    for (int i = 0; i < kernel->accesses.count; i++) {
        const tp_access *access = &kernel->accesses.at[i];
        if (access->value < 0 || buffer_of(plan, access->value) != buffer) continue;
        bool whole = kernel->rows * kernel->cols * tp_dtype_size(access->dtype) == buffer->bytes;
        if (access->written != written || access->side != side || access->indirect || !whole ||
            !tp_map_is_identity(&access->map))
            return false;
    }
    return true;
}

static bool feeds_product(const tp_plan *plan, const tp_node *product, const tp_buffer *buffer) {
    for (int i = 0; product && i < product->input_count; i++)
        if (buffer_of(plan, product->operands[i].value) == buffer) return true;
    return false;
}

static void reuse_inputs(Placing *placing, const tp_subkernel *subkernel) {
    const tp_plan *plan = placing->plan;
    const tp_kernel *kernel = &subkernel->kernel;
    for (int o = 0; o < kernel->accesses.count; o++) {
        if (!kernel->accesses.at[o].written) continue;
        tp_buffer *output = buffer_of(plan, kernel->accesses.at[o].value);
        int side = kernel->accesses.at[o].side;
        if (output->slot >= 0 || output->born != placing->step || !elementwise(plan, kernel, output, side, true))
            continue;
        for (int i = 0; i < kernel->accesses.count && !*placed(placing, output); i++) {
            tp_buffer *input = kernel->accesses.at[i].value < 0 ? NULL : buffer_of(plan, kernel->accesses.at[i].value);
            if (!input || !*placed(placing, input) || input->dies != placing->step || input->bytes != output->bytes)
                continue;
            if (!elementwise(plan, kernel, input, side, false) || feeds_product(plan, subkernel->product, input))
                continue;
            output->offset = input->offset;
            *placed(placing, input) = false;
            *placed(placing, output) = true;
        }
    }
}

tp_status tp_place_values(tp_plan *plan) {
    Placing placing = {plan, .placed = tp_calloc((size_t)plan->buffers.count, sizeof(bool))};
    if (!placing.placed) return TP_OUT_OF_MEMORY;
    for (placing.step = 0; placing.step < plan->steps.count; placing.step++) visit_step(&placing, note_life);
    for (placing.step = 0; placing.step < plan->steps.count; placing.step++) {
        const tp_step *step = &plan->steps.at[placing.step];
        if (step->kind == TP_STEP_KERNEL && step->subkernel_count == 1) reuse_inputs(&placing, step->subkernels[0]);
        visit_step(&placing, allocate);
        visit_step(&placing, release);
    }
    free(placing.gaps.at);
    free(placing.placed);
    return placing.failed ? TP_OUT_OF_MEMORY : TP_OK;
}
