/* Describes a program's plan as JSON for tp.explain: its steps, and where its buffers lie in the arena. */
#include "compiler/program.h"
#include "probe/work.h"

static json_t *describe_buffers(const tp_plan *plan) {
    json_t *buffers = json_array();
    for (int v = 0; v < plan->buffers.count; v++) {
        const tp_buffer *buffer = &plan->buffers.at[v];
        if (buffer->owner != v || buffer->slot >= 0 || buffer->born < 0) continue;
        json_array_append_new(buffers, json_pack("{sIsIsisi}", "offset", (json_int_t)buffer->offset, "bytes",
                                                 (json_int_t)buffer->bytes, "first", buffer->born + 1, "last",
                                                 buffer->dies + 1));
    }
    return buffers;
}

static json_t *describe_plan(const tp_plan *plan) {
    json_t *steps = json_array();
    tp_table seen = {0};
    tp_status status = TP_OK;
    for (int s = 0; !status && s < plan->steps.count; s++) {
        const tp_step *step = &plan->steps.at[s];
        tp_event event = {plan->device, tp_step_name(plan, step), step->place, .plan = plan, .step = step};
        status = tp_describe_work(steps, &event, &seen);
    }
    free(seen.slots);
    if (status) return json_decref(steps), NULL;
    return json_pack("{sososisI}", "steps", steps, "buffers", describe_buffers(plan), "ops", plan->stats.ops,
                     "arena_bytes", (json_int_t)plan->stats.arena_bytes);
}

const char *tp_explain(const tp_program *program, const tp_compile_options *options) {
    if (!options) return tp_json_text(describe_plan(program->plan));
    tp_plan *plan = tp_plan_build(&program->graph, &(tp_plan_options){.exact = options->exact,
                                                                      .unfused = options->unfused,
                                                                      .specialize = true,
                                                                      .offline = TP_CUDA_OFFLINE});
    const char *text = plan ? tp_json_text(describe_plan(plan)) : NULL;
    tp_plan_free(plan);
    return text;
}
