/* The routines of tiled attention: chooses a pass's kernel, finds it in the kernel cache, and launches it. */
#include "backends/cuda/attention/tiled.h"

#include "backends/cuda/attention/attention.h"
#include "backends/cuda/driver/hopper.h"
#include "compiler/plan.h"

enum {
    PANEL = 64,
    ROW_BYTES = 128,
    RESULT_ROWS = 16,
    MOST_STAGES = 4,
    MOST_SHARED_BYTES = 227 << 10,
    SECTION_BYTES = 16 << 20
};
_Static_assert((int)TP_ATTENTION_SOURCES == (int)TP_LAMBDA_SOURCES, "the kernel takes each source's gradient");

/* ---- Choosing ---- */

static bool is_fp8(const tp_call *call) { return ((const tp_tiled_settings *)call->settings)->pass == TP_FP8_PASS; }

static int64_t value_size(const tp_call *call) { return call->inputs[TP_V].shape[is_fp8(call) ? 2 : 3]; }

static tp_attention_sizes sizes_of(const tp_call *call) {
    const tp_tiled_settings *s = call->settings;
    tp_attention_sizes sizes = {s->batch, s->heads, s->key_heads, s->queries, s->keys, s->ahead, s->behind, 1, 1};
    if (s->pass == TP_TILES_PASS) return sizes;
    int64_t group = s->heads / s->key_heads;
    int64_t row_bytes = tp_dtype_size(call->inputs->dtype) * (call->inputs[TP_K].shape[3] + value_size(call));
    bool by_keys = tp_is_pass_by_keys(s->pass);
    int64_t section =
        by_keys ? SECTION_BYTES / (group * s->queries * row_bytes) : SECTION_BYTES / (s->keys * row_bytes) * group;
    if (s->pass == TP_GRADIENT_PASS) section /= 2; /* for the queries' gradient */
    int64_t planes = (int64_t)s->batch * (by_keys ? s->key_heads : s->heads);
    int64_t tiles = tp_ceil_div(by_keys ? s->keys : s->queries, TP_ATTENTION_TILE);
    sizes.section = (int)tp_max(1, tp_min(section, planes));
    sizes.last_section = (int)tp_min(tp_ceil_div(2 * tp_cuda_target_of(call->device)->sm_count, tiles), planes);
    return sizes;
}

/* A step is a whole tile where a consumer's registers hold its scores beside the sums, and else half of one. Dropout's
 * random numbers need the room too. The rounding of weights is defined on whole tiles. */
static tp_tiled_design design_for(const tp_call *call) {
    const tp_tiled_settings *settings = call->settings;
    tp_tiled_design design = {settings->pass, .run = (int)settings->run, .specialized = call->specialize};
    if (call->specialize) design.sizes = sizes_of(call);
    if (settings->pass == TP_TILES_PASS) return design;
    design.dtype = is_fp8(call) ? call->outputs->dtype : call->inputs->dtype;
    design.ragged = settings->queries % TP_ATTENTION_TILE || settings->keys % TP_ATTENTION_TILE;
    design.qk_size = (int)tp_round_up(call->inputs[TP_K].shape[3], ROW_BYTES / tp_dtype_size(call->inputs->dtype));
    design.v_size = (int)tp_round_up(value_size(call), PANEL);
    int both = design.qk_size + design.v_size;
    bool narrow = tp_is_pass_by_keys(settings->pass) ? both <= 2 * PANEL : both <= 4 * PANEL;
    bool whole = design.run || (narrow && !tp_lambda_gives(settings->functions, TP_USER_DROPOUT));
    design.step = whole ? TP_ATTENTION_TILE : TP_ATTENTION_TILE / 2;
    design.finds_delta = settings->finds_delta;
    design.jobs = design.stages = 2;
    if (tp_tiled_shared_bytes(&design) > MOST_SHARED_BYTES) design.jobs = 1;
    design.stages = MOST_STAGES;
    while (tp_tiled_shared_bytes(&design) > MOST_SHARED_BYTES) design.stages--;
    return design;
}

static tp_status generate(const void *context, tp_function *function) {
    const tp_call *call = context;
    tp_tiled_design design = design_for(call);
    return tp_tiled_generate(&design, ((const tp_tiled_settings *)call->settings)->functions, call->routine->name,
                             &function->module);
}

static tp_function *function_for(const tp_call *call) {
    tp_tiled_design design = design_for(call);
    tp_hash key = tp_lambda_signature(((const tp_tiled_settings *)call->settings)->functions, call->specialize);
    tp_hash_bytes(&key, &design, sizeof design);
    return tp_function_cached(call->device, key, sizeof(tp_function), generate, call);
}

static tp_status prepare(tp_call *call) {
    const tp_tiled_settings *settings = call->settings;
    if (call->device == TP_CPU) return TP_OK; /* such a trace can be explained */
    if (settings->functions->kernel.argument_count > TP_ATTENTION_WORDS)
        return tp_fail(TP_INVALID, "attention: its functions use too many numbers and tensors: %d, and %d fit",
                       settings->functions->kernel.argument_count, TP_ATTENTION_WORDS);
    for (int i = 0; settings->pass != TP_TILES_PASS && i < TP_QKV; i++)
        if (call->inputs[i].alignment < 16)
            return tp_fail(TP_INVALID, "attention: an operand does not start at a multiple of 16 bytes; pass a clone");
    tp_function *function = function_for(call);
    if (!function) return tp_failure();
    if (call->specialize && !function->loaded) return call->to_load = function, TP_OK;
    call->function = function;
    return tp_functions_load(1, &function);
}

/* ---- Launching ---- */

static tp_status map_rows(const tp_call *call, const tp_array *x, int rows, tp_tensor_map *map) {
    tp_extent e = tp_extent_of(x->shape, x->strides);
    int size = tp_dtype_size(x->dtype);
    tp_cuda_boxes boxes = {x->data,
                           size,
                           e.shape[3],
                           e.shape[2],
                           e.strides[2],
                           ROW_BYTES / size,
                           rows,
                           {e.shape[1], e.shape[0]},
                           {e.strides[1], e.strides[0]}};
    return tp_cuda_map_encode(call->device, &boxes, map);
}

/* See the table in kernels/attention/pipeline.h. */
static tp_status set_operands(const tp_call *call, int pass, tp_attention_arguments *arguments) {
    const tp_array *in = call->inputs;
    bool forward = tp_is_forward_pass(pass), by_keys = tp_is_pass_by_keys(pass);
    const tp_array *of_queries[] = {&in[TP_Q], &in[forward ? TP_Q : TP_TILED_D_OUT]},
                   *of_keys[] = {&in[TP_K], &in[TP_V]};
    tp_tiled_design design = design_for(call);
    int results = by_keys ? call->output_count : pass != TP_DELTA_PASS;
    for (int i = 0; i < 2; i++) {
        TP_TRY(map_rows(call, (by_keys ? of_keys : of_queries)[i], TP_ATTENTION_TILE, &arguments->kept[i]));
        int rows = i && is_fp8(call) ? design.v_size : design.step;
        TP_TRY(map_rows(call, (by_keys ? of_queries : of_keys)[i], rows, &arguments->streamed[i]));
    }
    for (int i = 0; i < results; i++) TP_TRY(map_rows(call, &call->outputs[i], RESULT_ROWS, &arguments->results[i]));
    arguments->tiles = (unsigned char *)in[TP_TILED_KINDS].data;
    arguments->lse = (float *)(forward ? call->outputs[1].data : in[TP_TILED_LSE].data);
    if (is_fp8(call)) arguments->factors = (const float *)in[TP_TILED_FACTORS].data;
    if (forward) return TP_OK;
    if (design.finds_delta) {
        arguments->out = in[TP_TILED_DELTA].data, arguments->out_vectors = (int)value_size(call) / TP_ATTENTION_VECTOR;
        arguments->delta = (float *)call->outputs[1].data;
        return TP_OK;
    }
    arguments->delta = (float *)(pass == TP_DELTA_PASS ? call->outputs->data : in[TP_TILED_DELTA].data);
    for (int i = results; pass == TP_QUERY_GRADIENT_PASS && i < call->output_count; i++)
        arguments->source_gradients[i - results] = (float *)call->outputs[i].data;
    return TP_OK;
}

static int64_t blocks_for(const tp_call *call) {
    const tp_tiled_settings *s = call->settings;
    const int64_t *shape = call->outputs->shape;
    if (s->pass == TP_TILES_PASS) return shape[0];
    int64_t jobs = shape[0] * shape[1] * tp_ceil_div(shape[2], TP_ATTENTION_TILE);
    return tp_min(jobs, tp_cuda_target_of(call->device)->sm_count);
}

static tp_status run(const tp_call *call) {
    const tp_tiled_settings *settings = call->settings;
    tp_attention_arguments arguments = {.tiles = (unsigned char *)call->outputs->data,
                                        .flags = (tp_long *)tp_device_flags(call->device),
                                        .sizes = sizes_of(call),
                                        .scale = (float)settings->scale};
    if (settings->pass != TP_TILES_PASS) TP_TRY(set_operands(call, settings->pass, &arguments));
    const tp_array *reads = call->inputs + call->input_count - settings->functions->read_count;
    tp_lambda_arguments(settings->functions, reads, (int64_t *)arguments.words);
    return tp_cuda_launch_module(call->device, &call->function->module, blocks_for(call), (const int64_t *)&arguments,
                                 sizeof arguments / sizeof(int64_t));
}

/* ---- The routines ---- */

static tp_function *kernel_of(const tp_call *call, int64_t *blocks) {
    *blocks = blocks_for(call);
    return function_for(call);
}

static const char *why(const tp_node *node) {
    const tp_tiled_settings *settings = (const tp_tiled_settings *)node->settings;
    const char *extra = tp_lambda_gives(settings->functions, TP_USER_ROUNDING)  ? "rounded probabilities"
                        : tp_lambda_gives(settings->functions, TP_USER_MASK)    ? "masks"
                        : tp_lambda_gives(settings->functions, TP_USER_SCORE)   ? "changed scores"
                        : tp_lambda_gives(settings->functions, TP_USER_DROPOUT) ? "dropout"
                        : settings->behind < TP_ATTENTION_LONGEST               ? "windows"
                                                                                : NULL;
    return extra ? tp_brief("only Taper's own kernel takes %s", extra)
                 : "Taper's own kernel is the faster at this size, or was asked for, or cuDNN's cannot serve";
}

const tp_routine *tp_cuda_tiled_attention(tp_device device, int pass) {
    static const tp_routine ROUTINES[] = {
        {"attention_tiles", prepare, run, .kernel = kernel_of, .shared = true},
        {"attention_forward", prepare, run, .flops = tp_tiled_attention_flops, kernel_of, why},
        {"attention_fp8_forward", prepare, run, .flops = tp_tiled_attention_flops, kernel_of, why},
        {"attention_delta", prepare, run, .flops = tp_tiled_attention_flops, kernel_of},
        {"attention_query_gradient", prepare, run, .flops = tp_tiled_attention_flops, kernel_of},
        {"attention_key_gradient", prepare, run, .flops = tp_tiled_attention_flops, kernel_of},
        {"attention_gradients", prepare, run, .flops = tp_tiled_attention_flops, kernel_of}};
    int arch = tp_cuda_target_of(device)->arch;
    if (arch == 90) return &ROUTINES[pass];
    return tp_set_error(TP_UNAVAILABLE, "Taper's attention kernels need a Hopper GPU (sm_90), not sm_%d", arch), NULL;
}
