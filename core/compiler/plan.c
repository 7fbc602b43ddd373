/* Builds a plan through the passes of passes.h, and runs it. */
#include "compiler/passes.h"

void (*tp_observer)(const tp_event *event, bool after);

/* ---- Building ---- */

void *tp_plan_allocate(tp_plan *plan, size_t count, size_t size) {
    void *memory = TP_RESERVE(plan->owned, 1) ? tp_calloc(count, size) : NULL;
    if (memory) plan->owned.at[plan->owned.count++] = memory;
    return memory;
}

int tp_plan_value(tp_plan *plan, int64_t bytes) {
    int value = plan->buffers.count;
    return TP_PUSH(plan->buffers, (tp_buffer){bytes, value, -1, 0, -1, -1}) ? value : -1;
}

static const tp_node *node_of(const tp_plan *plan, const tp_step *step) {
    const tp_subkernel *subkernel = step->subkernels[0];
    return subkernel->product ? subkernel->product : &plan->graph->nodes.at[subkernel->nodes[0]];
}

static void describe_arrays(const tp_plan *plan, const tp_node *node, const tp_call *call) {
    for (int i = 0; i < node->input_count + node->output_count; i++) {
        int value = node->operands[i].value, slot = plan->buffers.at[plan->buffers.at[value].owner].slot;
        call->inputs[i] = tp_array_of(&node->operands[i], plan->addresses ? plan->addresses[value] : NULL,
                                      slot < 0 ? 16 : plan->graph->slots.at[slot].alignment);
    }
}

static tp_call call_of(const tp_plan *plan, const tp_node *node, tp_array *arrays) {
    tp_call call = {plan->device,
                    node->routine,
                    node->input_count,
                    node->output_count,
                    arrays,
                    arrays + node->input_count,
                    .settings = node->settings,
                    .inexact = !plan->options.exact,
                    .unfused = plan->options.unfused && plan->options.specialize};
    describe_arrays(plan, node, &call);
    return call;
}

tp_status tp_plan_describe_call(tp_plan *plan, const tp_node *node, tp_call *call) {
    tp_array *arrays = tp_plan_allocate(plan, (size_t)node->input_count + (size_t)node->output_count, sizeof *arrays);
    if (!arrays) return TP_OUT_OF_MEMORY;
    *call = call_of(plan, node, arrays);
    return TP_OK;
}

static tp_status prepare_call(tp_plan *plan, tp_step *step, bool specialize) {
    const tp_node *node = node_of(plan, step);
    TP_TRY(tp_plan_describe_call(plan, node, &step->call));
    if (step->subkernels[0]->product) step->call.epilogue = &step->subkernels[0]->epilogue;
    step->call.specialize = specialize;
    if (plan->device != plan->graph->device) return TP_OK;
    if (node->routine->prepare) TP_TRY(node->routine->prepare(&step->call));
    step->prepared = true;
    if (step->call.epilogue) step->blocks = step->call.epilogue->blocks;
    if (step->call.workspace_bytes) step->workspace = tp_plan_value(plan, step->call.workspace_bytes);
    return step->call.workspace_bytes && step->workspace < 0 ? TP_OUT_OF_MEMORY : TP_OK;
}

/* Marks the numbers that all kernels of a list share. Rounding to a format has many, and is far shorter once they
 * fold. The first kernel gives the list its source. */
static void find_literals(const tp_step *step) {
    const tp_kernel *first = &step->subkernels[0]->kernel;
    for (int i = 0; i < first->instructions.count; i++) {
        tp_instruction *x = &first->instructions.at[i];
        x->literal = x->argument;
        for (int m = 1; x->literal && m < step->subkernel_count; m++)
            x->literal = step->subkernels[m]->kernel.instructions.at[i].number.whole == x->number.whole;
    }
}

static tp_status prepare_launch(tp_plan *plan, tp_step *step) {
    const tp_kernel *kernel = &step->subkernels[0]->kernel;
    if (kernel->listed && plan->options.specialize) find_literals(step);
    step->argument_count = kernel->listed ? 2 : kernel->argument_count;
    step->arguments = tp_plan_allocate(plan, (size_t)step->argument_count, sizeof *step->arguments);
    if (!step->arguments) return TP_OUT_OF_MEMORY;
    tp_epilogue *epilogue = &step->subkernels[0]->epilogue;
    epilogue->arguments = step->arguments;
    if (epilogue->function) epilogue->function->references++;
    step->function = epilogue->function ? epilogue->function : tp_function_for(plan->device, kernel);
    if (!step->function) return tp_failure();
    for (int m = 0; m < step->subkernel_count; m++) step->blocks += tp_kernel_blocks(&step->subkernels[m]->kernel);
    step->table_at = plan->table_length;
    if (kernel->listed) plan->table_length += (int64_t)step->subkernel_count * (1 + kernel->argument_count);
    plan->stats.kernels++;
    return TP_OK;
}

tp_status tp_plan_load(tp_plan *plan, bool specialize) {
    tp_function **functions = tp_plan_allocate(plan, (size_t)plan->steps.count, sizeof(tp_function *));
    if (!functions) return TP_OUT_OF_MEMORY;
    for (int s = 0; s < plan->steps.count; s++) {
        tp_step *step = &plan->steps.at[s];
        if (step->kind == TP_STEP_KERNEL) TP_TRY(prepare_launch(plan, step));
        if (step->kind == TP_STEP_CALL) TP_TRY(prepare_call(plan, step, specialize));
        plan->stats.calls += step->kind == TP_STEP_CALL;
        plan->stats.kernels += step->kind == TP_STEP_EVALUATE;
        functions[s] = step->function ? step->function : step->call.to_load;
        if (plan->options.rehearsal && step->function && !step->function->loaded &&
            !step->subkernels[0]->epilogue.function) {
            TP_TRY(tp_backend_of(plan->device)->rehearse(plan->device, &step->function->module));
            functions[s] = NULL;
        }
    }
    TP_TRY(tp_functions_load(plan->steps.count, functions));
    for (int s = 0; s < plan->steps.count; s++)
        if (plan->steps.at[s].call.to_load || (functions[s] && plan->steps.at[s].subkernels[0]->product))
            TP_TRY(prepare_call(plan, &plan->steps.at[s], specialize));
    return TP_OK;
}

tp_status tp_fusion_begin(tp_fusion *fusion, const tp_graph *graph, const tp_plan_options *options) {
    *fusion = (tp_fusion){tp_calloc(1, sizeof(tp_plan)),
                          graph,
                          *options,
                          .nodes = tp_calloc((size_t)graph->nodes.count, sizeof *fusion->nodes),
                          .groups = tp_calloc((size_t)graph->nodes.count, sizeof *fusion->groups),
                          .wanted = tp_calloc((size_t)graph->values.count, sizeof *fusion->wanted)};
    if (!fusion->plan || !fusion->nodes || !fusion->groups || !fusion->wanted) return TP_OUT_OF_MEMORY;
    *fusion->plan =
        (tp_plan){graph, .options = *options, .device = options->offline ? options->offline : graph->device};
    return TP_OK;
}

void tp_fusion_free(tp_fusion *fusion) {
    free(fusion->nodes);
    free(fusion->groups);
    free(fusion->wanted);
    free(fusion->reads.at);
    free(fusion->links.at);
    free(fusion->first_copies.at);
    free(fusion->last_copies.at);
}

static tp_status run_passes(tp_fusion *fusion) {
    tp_plan *plan = fusion->plan;
    plan->slot_used = tp_plan_allocate(plan, (size_t)plan->graph->slots.count, sizeof *plan->slot_used);
    if (!plan->slot_used) return TP_OUT_OF_MEMORY;
    TP_TRY(tp_materialize_nodes(fusion));
    TP_TRY(tp_assign_buffers(fusion));
    TP_TRY(tp_find_groups(fusion));
    TP_TRY(tp_divide_products(fusion));
    TP_TRY(tp_order_steps(fusion));
    TP_TRY(tp_place_values(plan));
    plan->addresses = tp_plan_allocate(plan, (size_t)plan->buffers.count, sizeof *plan->addresses);
    return plan->addresses ? TP_OK : TP_OUT_OF_MEMORY;
}

tp_plan *tp_plan_build(const tp_graph *graph, const tp_plan_options *options) {
    if (!options->offline && tp_cross_compile_graph(graph, options)) return NULL;
    tp_fusion fusion;
    tp_status status = tp_fusion_begin(&fusion, graph, options);
    if (!status) status = run_passes(&fusion);
    tp_fusion_free(&fusion);
    if (!status) return fusion.plan;
    tp_plan_free(fusion.plan);
    return NULL;
}

void tp_plan_detach(tp_plan *plan) {
    for (int s = 0; s < plan->steps.count; s++) {
        tp_step *step = &plan->steps.at[s];
        if (step->prepared && step->call.routine->finish) step->call.routine->finish(&step->call);
        step->prepared = false;
    }
    tp_deallocate(plan->table);
    plan->table = NULL;
    plan->graph = NULL;
}

static void take_constants(const tp_graph *graph, const tp_kernel *kernel) {
    for (int i = 0; i < kernel->instructions.count; i++) {
        tp_instruction *x = &kernel->instructions.at[i];
        if (x->kind != TP_DO_CONSTANT || x->node < 0) continue;
        const tp_operand *operand = &graph->nodes.at[x->node].operands[x->input];
        x->number = tp_element_convert(operand->number, operand->dtype, x->type);
    }
}

bool tp_plan_attach(tp_plan *plan, const tp_graph *graph) {
    plan->graph = graph;
    memset(plan->addresses, 0, (size_t)plan->buffers.count * sizeof *plan->addresses); /* as prepare expects */
    for (int s = 0; s < plan->steps.count; s++) {
        tp_step *step = &plan->steps.at[s];
        for (int i = 0; i < step->subkernel_count; i++) take_constants(graph, &step->subkernels[i]->kernel);
        if (step->kind != TP_STEP_CALL) continue;
        step->call = call_of(plan, node_of(plan, step), step->call.inputs);
        step->prepared = !step->call.routine->prepare || !step->call.routine->prepare(&step->call);
        int64_t reserved = step->workspace < 0 ? 0 : plan->buffers.at[step->workspace].bytes;
        if (!step->prepared || step->call.workspace_bytes > reserved) return false;
    }
    return true;
}

void tp_plan_free(tp_plan *plan) {
    if (!plan) return;
    tp_plan_detach(plan);
    for (int s = 0; s < plan->steps.count; s++) tp_function_release(plan->steps.at[s].function);
    for (int i = 0; i < plan->owned.count; i++) free(plan->owned.at[i]);
    free(plan->owned.at);
    free(plan->steps.at);
    free(plan->buffers.at);
    free(plan);
}

/* ---- Running ---- */

static void bind_list(const tp_plan *plan, tp_step *step, int64_t *table) {
    int64_t first_block = 0, *arguments = table + step->table_at + step->subkernel_count;
    for (int m = 0; m < step->subkernel_count; m++) {
        const tp_kernel *kernel = &step->subkernels[m]->kernel;
        table[step->table_at + m] = first_block;
        first_block += tp_kernel_blocks(kernel);
        tp_kernel_arguments(kernel, plan->addresses, tp_device_flags(plan->device), arguments);
        arguments += kernel->argument_count;
    }
    step->arguments[0] = (intptr_t)tp_block_data(plan->table) + step->table_at * (int64_t)sizeof *table;
    step->arguments[1] = step->subkernel_count;
}

tp_status tp_plan_bind(tp_plan *plan, char *const *slots, char *arena) {
    int64_t table_bytes = plan->table_length * (int64_t)sizeof(int64_t);
    if (table_bytes && !plan->table) plan->table = tp_allocate(plan->device, table_bytes);
    int64_t *table = table_bytes && !plan->table ? NULL : tp_calloc((size_t)plan->table_length, sizeof *table);
    if (!table) return tp_failure();
    for (int v = 0; v < plan->buffers.count; v++) {
        const tp_buffer *buffer = &plan->buffers.at[plan->buffers.at[v].owner];
        plan->addresses[v] = buffer->slot >= 0   ? slots[buffer->slot]
                             : buffer->born >= 0 ? arena + buffer->offset
                                                 : NULL;
    }
    for (int s = 0; s < plan->steps.count; s++) {
        tp_step *step = &plan->steps.at[s];
        if (step->prepared) {
            describe_arrays(plan, node_of(plan, step), &step->call);
            step->call.workspace = step->workspace < 0 ? NULL : plan->addresses[step->workspace];
        }
        if (step->kind == TP_STEP_KERNEL && step->subkernels[0]->kernel.listed) {
            bind_list(plan, step, table);
        } else if (step->kind == TP_STEP_KERNEL) {
            tp_kernel_arguments(&step->subkernels[0]->kernel, plan->addresses, tp_device_flags(plan->device),
                                step->arguments);
        }
    }
    tp_status status =
        table_bytes
            ? tp_device_api_of(plan->device)->upload(plan->device, tp_block_data(plan->table), table, table_bytes)
            : TP_OK;
    free(table);
    return status;
}

static tp_status run_step(const tp_plan *plan, const tp_step *step) {
    const tp_backend *backend = tp_backend_of(plan->device);
    switch (step->call.epilogue ? TP_STEP_CALL : step->kind) {
    case TP_STEP_KERNEL:
        return backend->launch(plan->device, &step->function->module, step->blocks, step->arguments,
                               step->argument_count);
    case TP_STEP_CALL: return node_of(plan, step)->routine->run(&step->call);
    case TP_STEP_COPY:
        return backend->api.copy(plan->device, plan->addresses[step->to], plan->addresses[step->from],
                                 plan->buffers.at[step->to].bytes);
    default: break;
    }
    const tp_node *node = node_of(plan, step);
    char *data[TP_MAX_ARITY + 1];
    for (int i = 0; i <= node->input_count; i++)
        data[i] = node->operands[i].kind == TP_BUFFER ? plan->addresses[node->operands[i].value] : NULL;
    backend->evaluate(node, data, tp_device_flags(plan->device));
    return TP_OK;
}

const char *tp_step_name(const tp_plan *plan, const tp_step *step) {
    return step->kind == TP_STEP_COPY ? "copy"
           : step->function           ? step->function->module.name
                                      : tp_node_name(node_of(plan, step));
}

tp_status tp_plan_run(tp_plan *plan) {
    for (int s = 0; s < plan->steps.count; s++) {
        const tp_step *step = &plan->steps.at[s];
        tp_event event = {plan->device, tp_observer ? tp_step_name(plan, step) : NULL, step->place, plan, .step = step};
        if (tp_observer) tp_observer(&event, false);
        tp_status status = run_step(plan, step);
        if (tp_observer) tp_observer(&event, true);
        TP_TRY(status);
    }
    return TP_OK;
}

static void mark_constants(const tp_plan *plan, bool captured) {
    for (const tp_step *step = plan->steps.at; step < plan->steps.at + plan->steps.count; step++) {
        for (int i = 0; step->prepared && i < step->call.input_count; i++) {
            int value = node_of(plan, step)->operands[i].value, slot = plan->graph->values.at[value].slot;
            step->call.inputs[i].constant = captured && slot >= 0 && plan->graph->slots.at[slot].last == value;
        }
    }
}

tp_status tp_plan_run_captured(tp_plan *plan) {
    mark_constants(plan, true);
    tp_status status = tp_plan_run(plan);
    mark_constants(plan, false);
    return status;
}
