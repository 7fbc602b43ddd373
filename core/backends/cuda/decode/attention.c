/* The routine decode_attention: writes the source around kernels/decode/attention.cu, and launches it and merge.cu. */
#include "backends/cuda/decode/decode.h"

#include "compiler/lambda.h"
#include "compiler/plan.h"
#include "ir/decode.h"

#include <stdio.h>

enum { WARPS = TP_DECODE_THREADS / 32, REGISTERS_FOR_TWO_BLOCKS = 80, WAVES = 4 };
_Static_assert((int)TP_STREAMS == (int)TP_DECODE_STREAMS, "the kernel takes every stream");

/* ---- Choosing ---- */

/* All that the source depends on, beside the user's functions. It is hashed, so it has no padding. */
typedef struct {
    int dtype, heads, key_heads, queries, key_size, value_size, key_run, value_run, blocks_per_sm;
    int bits[TP_STREAMS], spans[TP_STREAMS], tabled[TP_STREAMS];
} Design;

/* The neighbours that one of a row's `lanes` loads at once: up to 16 bytes, which no field's span cuts. */
static int run_for(const Design *design, int size, int lanes) {
    int run = 8;
    for (bool fits = true; fits; run *= 1 + fits) {
        fits = 2 * run * design->bits[0] <= 128 && size % (2 * run * lanes) == 0;
        for (int i = 1; i < TP_STREAMS && design->bits[i]; i++)
            fits &= design->spans[i] % (2 * run) == 0 || 2 * run % design->spans[i] == 0;
    }
    return run;
}

static const tp_array *first_keys(const tp_call *call) { return &call->inputs[tp_stream_input(0, TP_STREAM_KEYS)]; }

static Design design_for(const tp_call *call) {
    const tp_decode_settings *settings = call->settings;
    const int64_t *q = call->inputs->shape;
    Design design = {call->inputs->dtype, (int)q[1], (int)first_keys(call)->shape[1],
                     (int)q[2],           (int)q[3], .value_size = (int)call->outputs->shape[3]};
    memcpy(design.bits, settings->bits, sizeof design.bits);
    memcpy(design.spans, settings->spans, sizeof design.spans);
    memcpy(design.tabled, settings->tabled, sizeof design.tabled);
    design.key_run = run_for(&design, design.key_size, 4);
    design.value_run = run_for(&design, design.value_size, 8);
    int held = (design.key_size + design.value_size) * design.bits[0] / 64; /* and then the sums and the queries */
    design.blocks_per_sm = held + (design.value_size + design.key_size) / 4 <= REGISTERS_FOR_TWO_BLOCKS ? 2 : 1;
    return design;
}

/* The blocks that each part of the keys takes. */
static int64_t jobs_of(const tp_call *call) {
    const int64_t *q = call->inputs->shape, key_heads = first_keys(call)->shape[1];
    return q[0] * key_heads * tp_ceil_div(q[1] / key_heads * q[2], TP_DECODE_ROWS);
}

/* One wave of blocks if that fills the device, and else several, so that the last one matters little. */
static int parts_of(const tp_call *call) {
    int64_t room = (int64_t)design_for(call).blocks_per_sm * tp_cuda_target_of(call->device)->sm_count;
    int64_t jobs = jobs_of(call), parts = 8 * (room % jobs) <= room ? room / jobs : tp_ceil_div(WAVES * room, jobs);
    int64_t useful = tp_ceil_div(first_keys(call)->shape[2], (int64_t)WARPS * TP_DECODE_STEP);
    return (int)tp_min(tp_min(parts, useful), TP_DECODE_PARTS);
}

/* ---- The source ---- */

static void print_list(tp_source *source, const char *name, const int *list) {
    tp_line(source, "constexpr int %s[] = {%d, %d, %d, %d};", name, list[0], list[1], list[2], list[3]);
}

static void print_functions(tp_source *source, const tp_lambda *functions) {
    static const char *const PARAMETERS[] = {"at.batch", "at.head", "at.query", "at.key", "score", "a", "b", "c", "d"};
    static const char *const FUNCTIONS[][3] = {
        [TP_DECODE_MASK] = {"MASKED", "int user_mask", "Position at"},
        [TP_DECODE_SCORE] = {"SCORED", "float user_score", "Position at, float score"},
        [TP_DECODE_FIRST] = {"HAS_FIRST", "int user_first", "Position at"},
        [TP_DECODE_END] = {"HAS_END", "int user_end", "Position at"},
        [TP_DECODE_RESTORE] = {"RESTORES", "float user_restore", "float a, float b, float c, float d"}};
    tp_line(source, "struct Position { int batch, head, query, key; };");
    tp_line(source, "#define TP_READ(type, address, offset) TP_GLOBAL(const type, address)[offset]");
    for (int i = 0; i < TP_DECODE_RESULTS; i++) {
        bool given = tp_lambda_gives(functions, i);
        tp_line(source, "constexpr bool %s = %d;", FUNCTIONS[i][0], given);
        tp_line(source, "TP_INLINE %s(const tp_long *w, tp_long *flags, %s) {", FUNCTIONS[i][1], FUNCTIONS[i][2]);
        tp_line(source, "return %s;", given ? tp_lambda_print(source, functions, i, PARAMETERS) : "0");
        tp_line(source, "}");
    }
}

static tp_status generate(const void *context, tp_function *function) {
    const tp_call *call = context;
    const tp_lambda *functions = ((const tp_decode_settings *)call->settings)->functions;
    Design design = design_for(call);
    int64_t table = design.bits[0] > 8 ? 0 : 2 * 32 * sizeof(float) << design.bits[0]; /* see fields.cuh */
    int64_t sums = tp_round_up(design.value_size, 8LL * design.value_run) * WARPS * TP_DECODE_ROWS * sizeof(float);
    tp_module *module = &function->module;
    *module = (tp_module){.exact = functions->kernel.exact_ops,
                          .overlaps = true,
                          .threads = TP_DECODE_THREADS,
                          .shared_bytes = (int)tp_max(table, sums)};
    tp_source source;
    TP_TRY(tp_source_begin(
        &source, &functions->kernel, module,
        tp_brief("#pragma nv_diag_suppress declared_but_not_referenced\n%s#include \"decode/mma.cuh\"\n",
                 tp_decode_element(design.dtype))));
    snprintf(module->name, sizeof module->name, "%s", call->routine->name);
    tp_line(&source, "constexpr int KEY_SIZE = %d, VALUE_SIZE = %d, KEY_RUN = %d, VALUE_RUN = %d, BLOCKS_PER_SM = %d;",
            design.key_size, design.value_size, design.key_run, design.value_run, design.blocks_per_sm);
    tp_line(&source, "constexpr int HEADS = %d, KEY_HEADS = %d, QUERIES = %d;", design.heads, design.key_heads,
            design.queries);
    print_list(&source, "BITS", design.bits);
    print_list(&source, "SPANS", design.spans);
    print_list(&source, "TABLED", design.tabled);
    print_functions(&source, functions);
    tp_line(&source, "#include \"decode/attention.cu\"");
    return tp_source_end(&source, module);
}

static tp_function *kernel_of(const tp_call *call, int64_t *blocks) {
    Design design = design_for(call);
    tp_hash key = tp_lambda_signature(((const tp_decode_settings *)call->settings)->functions, false);
    tp_hash_bytes(&key, &design, sizeof design);
    *blocks = jobs_of(call) * parts_of(call);
    return tp_function_cached(call->device, key, sizeof(tp_function), generate, call);
}

/* ---- Running ---- */

static int64_t rows_of(const tp_call *call) {
    return call->inputs->shape[0] * call->inputs->shape[1] * call->inputs->shape[2];
}

static tp_status prepare(tp_call *call) {
    const tp_decode_settings *settings = call->settings;
    if (call->device == TP_CPU) return TP_OK; /* such a trace can be explained */
    if (settings->functions->kernel.argument_count > TP_DECODE_WORDS)
        return tp_fail(TP_INVALID, "attention: its functions use too many numbers and tensors: %d, and %d fit",
                       settings->functions->kernel.argument_count, TP_DECODE_WORDS);
    for (int i = 0; i <= tp_stream_input(0, TP_STREAM_VALUES); i++)
        if (call->inputs[i].alignment < 16)
            return tp_fail(TP_INVALID, "attention: an operand does not start at a multiple of 16 bytes; pass a clone");
    int64_t blocks = 0;
    tp_function *function = kernel_of(call, &blocks);
    if (!function) return tp_failure();
    if (call->specialize && !function->loaded) return call->to_load = function, TP_OK;
    call->function = function;
    call->workspace_bytes = rows_of(call) * parts_of(call) * (call->outputs->shape[3] + 2) * (int64_t)sizeof(float);
    const char *merge = tp_brief("%s#include \"decode/merge.cu\"", tp_decode_element(call->inputs->dtype));
    call->plan = tp_decode_builtin(call->device, merge, "attention_merge", 32 * TP_SMALL_WARPS);
    return call->plan ? tp_functions_load(1, &function) : tp_failure();
}

static tp_status run(const tp_call *call) {
    const tp_decode_settings *settings = call->settings;
    const int64_t *q = call->inputs->shape, *keys = first_keys(call)->shape, size = call->outputs->shape[3];
    tp_decode_parts parts = {(float *)call->workspace, .count = parts_of(call)};
    parts.peaks = parts.outputs + rows_of(call) * parts.count * size;
    tp_decode_arguments arguments = {tp_rows_of(call->inputs), .parts = parts,
                                     .flags = (tp_long *)tp_device_flags(call->device), .length = (int)keys[2],
                                     .scale = (float)settings->scale};
    for (int i = 0; i < TP_STREAMS && settings->bits[i]; i++) {
        arguments.keys[i] = tp_rows_of(&call->inputs[tp_stream_input(i, TP_STREAM_KEYS)]);
        arguments.values[i] = tp_rows_of(&call->inputs[tp_stream_input(i, TP_STREAM_VALUES)]);
        arguments.tables[i] = (const float *)call->inputs[tp_stream_input(i, TP_STREAM_TABLE)].data;
    }
    const tp_array *reads = call->inputs + call->input_count - settings->functions->read_count;
    tp_lambda_arguments(settings->functions, reads, (int64_t *)arguments.words);
    TP_TRY(TP_DECODE_LAUNCH(call, &call->function->module, jobs_of(call) * parts.count, arguments));

    tp_merge_arguments merge = {.parts = parts,
                                .output = (unsigned short *)call->outputs->data,
                                .lse = (float *)call->outputs[1].data,
                                .rows = (int)rows_of(call),
                                .heads = (int)q[1],
                                .queries = (int)q[2],
                                .size = (int)size};
    return TP_DECODE_LAUNCH(call, call->plan, tp_ceil_div(rows_of(call) * size / 8, TP_SMALL_WARPS), merge);
}

static const char *why(const tp_node *node) {
    int bits = ((const tp_decode_settings *)node->settings)->bits[0];
    return tp_brief("a few queries need no gradient, so their keys are split, and read once in %d bits", bits);
}

const tp_routine tp_cuda_decode_attention = {"attention_decode", prepare, run, .kernel = kernel_of, why};
