/* The memory plan: which buffers live in the arena, from which step to which. A kernel's output takes the very place
 * of an input that it reads last, element for element, and the two are then one tenant for packing.c to place.
 *
 * Slots that one run leaves for the next lie at the start. Tenants may use a slot's bytes between the last read of its
 * first value and the write of its last. */
#include "compiler/packing.h"
#include "compiler/passes.h"

enum { ALIGNMENT = 512 };

typedef struct {
    tp_plan *plan;
    int step;
    int *tenant_of; /* per buffer: its tenant + 1, or 0 */
    tp_tenant *tenants;
    const tp_buffer **holders; /* per tenant: the latest of its buffers */
    int tenant_count;
} Placing;

typedef void Visit(Placing *placing, tp_buffer *buffer);

static tp_buffer *buffer_of(const tp_plan *plan, int value) { return &plan->buffers.at[plan->buffers.at[value].owner]; }
static int *tenant_of(const Placing *placing, const tp_buffer *buffer) {
    return &placing->tenant_of[buffer - placing->plan->buffers.at];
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

static void admit(Placing *placing, tp_buffer *buffer) {
    if (buffer->slot >= 0 || *tenant_of(placing, buffer)) return;
    placing->tenants[placing->tenant_count] =
        (tp_tenant){.bytes = tp_round_up(buffer->bytes, ALIGNMENT), .first = buffer->born, .last = buffer->dies};
    placing->holders[placing->tenant_count] = buffer;
    *tenant_of(placing, buffer) = ++placing->tenant_count;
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

/* Whether the kernel is the last to need the buffer, and no output has taken its place yet. */
static bool can_give_way(const Placing *placing, const tp_buffer *input) {
    int tenant = *tenant_of(placing, input);
    return tenant && input->dies == placing->step && placing->holders[tenant - 1] == input;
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
        for (int i = 0; i < kernel->accesses.count && !*tenant_of(placing, output); i++) {
            tp_buffer *input = kernel->accesses.at[i].value < 0 ? NULL : buffer_of(plan, kernel->accesses.at[i].value);
            if (!input || input->born == placing->step || !can_give_way(placing, input) ||
                input->bytes != output->bytes)
                continue;
            if (!elementwise(plan, kernel, input, side, false) || feeds_product(plan, subkernel->product, input))
                continue;
            *tenant_of(placing, output) = *tenant_of(placing, input);
            placing->tenants[*tenant_of(placing, input) - 1].last = output->dies;
            placing->holders[*tenant_of(placing, input) - 1] = output;
        }
    }
}

static bool is_carried(const tp_plan *plan, const tp_buffer *buffer) {
    return buffer->slot >= 0 && plan->graph->slots.at[buffer->slot].in_arena;
}

/* The last step that reads what the slot starts with. One that starts blank counts as needed throughout. */
static int needed_until(const tp_plan *plan, const tp_buffer *buffer) {
    int first = plan->graph->slots.at[buffer->slot].first;
    return first < 0 ? plan->steps.count : plan->buffers.at[first].dies;
}

static int longest_needed_first(const void *left, const void *right, void *plan) {
    const tp_buffer *a = *(tp_buffer *const *)left, *b = *(tp_buffer *const *)right;
    int longer = needed_until(plan, b) - needed_until(plan, a);
    return longer ? longer : a->slot - b->slot;
}

/* Places the slots so that the part in use shrinks as a run goes on, and keeps each tenant out of that part. */
static tp_status place_slots(const Placing *placing) {
    tp_plan *plan = placing->plan;
    tp_buffer **carried = tp_calloc((size_t)plan->buffers.count, sizeof(tp_buffer *));
    if (!carried) return TP_OUT_OF_MEMORY;
    size_t count = 0;
    for (tp_buffer *buffer = plan->buffers.at; buffer < plan->buffers.at + plan->buffers.count; buffer++)
        if (is_carried(plan, buffer)) carried[count++] = buffer;
    qsort_r((void *)carried, count, sizeof(tp_buffer *), longest_needed_first, plan);
    for (size_t i = 0; i < count; i++) {
        tp_buffer *buffer = carried[i];
        bool known = i && carried[i - 1]->slot == buffer->slot;
        buffer->offset = known ? carried[i - 1]->offset : plan->carried_bytes;
        plan->carried_bytes = buffer->offset + tp_round_up(buffer->bytes, ALIGNMENT);
        bool first = buffer - plan->buffers.at == plan->graph->slots.at[buffer->slot].first;
        for (tp_tenant *tenant = placing->tenants; tenant < placing->tenants + placing->tenant_count; tenant++)
            if (first ? tenant->first <= buffer->dies : tenant->last >= buffer->born)
                tenant->headroom = plan->carried_bytes;
    }
    free((void *)carried);
    return TP_OK;
}

static tp_status place(Placing *placing) {
    tp_plan *plan = placing->plan;
    for (placing->step = 0; placing->step < plan->steps.count; placing->step++) visit_step(placing, note_life);
    for (placing->step = 0; placing->step < plan->steps.count; placing->step++) {
        const tp_step *step = &plan->steps.at[placing->step];
        if (step->kind == TP_STEP_KERNEL && step->subkernel_count == 1) reuse_inputs(placing, step->subkernels[0]);
        visit_step(placing, admit);
    }
    int64_t *size = &plan->stats.arena_bytes;
    TP_TRY(place_slots(placing));
    TP_TRY(tp_pack_tenants(placing->tenants, placing->tenant_count, size));
    *size = tp_max(*size, plan->carried_bytes);
    for (int t = 0; plan->carried_bytes && t < placing->tenant_count; t++) /* turns the headroom to the start */
        placing->tenants[t].offset = *size - placing->tenants[t].offset - placing->tenants[t].bytes;
    for (int i = 0; i < plan->buffers.count; i++)
        if (placing->tenant_of[i]) plan->buffers.at[i].offset = placing->tenants[placing->tenant_of[i] - 1].offset;
    return TP_OK;
}

tp_status tp_place_values(tp_plan *plan) {
    size_t count = (size_t)plan->buffers.count;
    Placing placing = {plan, .tenant_of = tp_calloc(count, sizeof(int)), .tenants = tp_calloc(count, sizeof(tp_tenant)),
                       .holders = tp_calloc(count, sizeof(tp_buffer *))};
    tp_status status = placing.tenant_of && placing.tenants && placing.holders ? place(&placing) : TP_OUT_OF_MEMORY;
    free(placing.tenant_of);
    free(placing.tenants);
    free((void *)placing.holders);
    return status;
}
