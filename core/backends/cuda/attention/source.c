/* An attention kernel's CUDA source: its constants and the user's functions, before a file of kernels/attention. */
#include "backends/cuda/attention/tiled.h"

#include <stdio.h>

enum { THREADS = 384, SLOTS_BYTES = 32 << 10, MAILBOX_BYTES = 512 };

int tp_tiled_shared_bytes(const tp_tiled_design *design) {
    if (design->pass == TP_TILES_PASS) return 0;
    int both = design->qk_size + design->v_size, statistics = tp_is_pass_by_keys(design->pass) ? 8 : 0;
    int size = design->pass == TP_FP8_PASS ? 1 : 2;
    int kept = size * TP_ATTENTION_TILE * (tp_is_forward_pass(design->pass) ? design->qk_size : both);
    int slopes = design->pass == TP_GRADIENT_PASS ? 4 * TP_ATTENTION_TILE * design->step : 0;
    return design->jobs * kept + slopes + design->stages * design->step * (size * both + statistics) + SLOTS_BYTES +
           MAILBOX_BYTES;
}

static int source_count(const tp_lambda *functions) { return (functions->result_count - TP_USER_SOURCES) / 2; }

/* A bit for each source whose element changes along a row of scores. */
static int sources_by_key(const tp_lambda *functions) {
    int bits = 0;
    for (int i = 0; i < source_count(functions); i++)
        if (functions->uses[TP_USER_SOURCES + 2 * i] & (1U << TP_GIVEN_KEY | 1U << TP_GIVEN_SCORE)) bits |= 1 << i;
    return bits;
}

static void print_constants(tp_source *source, const tp_tiled_design *design, const tp_lambda *functions) {
    const struct {
        const char *name;
        int value;
    } constants[] = {
        {"FORWARD", tp_is_forward_pass(design->pass)},
        {"BY_KEYS", tp_is_pass_by_keys(design->pass)},
        {"ADDS_QUERIES", design->pass == TP_GRADIENT_PASS},
        {"FINDS_DELTA", design->finds_delta},
        {"JOBS", design->jobs},
        {"QK_SIZE", design->qk_size},
        {"V_SIZE", design->v_size},
        {"STEP", design->step},
        {"STAGES", design->stages},
        {"SHARED_BYTES", tp_tiled_shared_bytes(design)},
        {"RAGGED", design->ragged},
        {"WATCHDOG", getenv("TAPER_WATCHDOG") != NULL},
        {"EVERY_LANE_ARRIVES", getenv("TAPER_RACECHECK") != NULL},
        {"MASKED", tp_lambda_gives(functions, TP_USER_MASK)},
        {"MASK_BY_BATCH", (int)(functions->uses[TP_USER_MASK] >> TP_GIVEN_BATCH & 1)},
        {"MASK_BY_HEAD", (int)(functions->uses[TP_USER_MASK] >> TP_GIVEN_HEAD & 1)},
        {"DROPS", tp_lambda_gives(functions, TP_USER_DROPOUT)},
        {"SCORED", tp_lambda_gives(functions, TP_USER_SCORE)},
        {"RUN", design->run},
        {"FP8", design->pass == TP_FP8_PASS},
        {"SOURCES", design->pass == TP_QUERY_GRADIENT_PASS ? source_count(functions) : 0},
        {"SOURCES_BY_KEY", sources_by_key(functions)},
    };
    for (int i = 0; i < TP_LENGTH(constants); i++)
        tp_line(source, "constexpr int %s = %d;", constants[i].name, constants[i].value);
    tp_line(source, "#define TP_ELEMENT \"%s\"", design->dtype == TP_BFLOAT16 ? "bf16" : "f16");
    bool fp8 = design->pass == TP_FP8_PASS;
    tp_line(source, "#define TP_MMA_TYPES %s",
            fp8 ? "\"k32.f32.e4m3.e4m3\"" : "\"k16.f32.\" TP_ELEMENT \".\" TP_ELEMENT");
    tp_line(source, "#define TP_MMA_MAJORS \"%s\"", fp8 ? "" : ", 0, 0");
    const tp_attention_sizes *n = &design->sizes;
    tp_line(source, "TP_INLINE tp_attention_sizes sizes_of(const tp_attention_arguments &arguments) { return %s; }",
            design->specialized ? tp_brief("{%d, %d, %d, %d, %d, %d, %d, %d, %d}", n->batch, n->heads, n->key_heads,
                                           n->queries, n->keys, n->ahead, n->behind, n->section, n->last_section)
                                : "arguments.sizes");
}

/* `head` is the function's declaration in kernels/attention/user.h. One that was not given is never called. */
static void print_function(tp_source *source, const tp_lambda *functions, int result, const char *head) {
    static const char *const PARAMETERS[] = {"at.batch", "at.head", "at.query", "at.key", "score", "gradient"};
    tp_line(source, "%s {", head);
    bool given = tp_lambda_gives(functions, result);
    tp_line(source, "return %s;", given ? tp_lambda_print(source, functions, result, PARAMETERS) : "0");
    tp_line(source, "}");
}

static void print_functions(tp_source *source, const tp_lambda *functions) {
    static const char *const HEADS[] = {
        [TP_USER_MASK] = "TP_USER int user_mask(TP_AT_POSITION)",
        [TP_USER_DROPOUT] = "TP_USER float user_dropout(TP_AT_POSITION)",
        [TP_USER_SCORE] = "TP_USER float user_score(TP_AT_POSITION, float score)",
        [TP_USER_SCORE_GRADIENT] = "TP_USER float user_score_gradient(TP_AT_POSITION, float score, float gradient)",
        [TP_USER_ROUNDING] = "TP_USER float user_rounding(TP_AT_POSITION, float score, float gradient)"};
    for (int i = 0; i < TP_USER_SOURCES; i++) print_function(source, functions, i, HEADS[i]);
    for (int i = 0; i < source_count(functions); i++) {
        print_function(
            source, functions, TP_USER_SOURCES + 2 * i,
            tp_brief("template <> TP_USER tp_long user_source_position<%d>(TP_AT_POSITION, float score)", i));
        print_function(
            source, functions, TP_USER_SOURCES + 2 * i + 1,
            tp_brief("template <> TP_USER float user_source_gradient<%d>(TP_AT_POSITION, float score, float gradient)",
                     i));
    }
}

static const char *file_of(int pass) {
    if (tp_is_forward_pass(pass)) return "forward.cu";
    return pass == TP_TILES_PASS ? "tiles.cu" : pass == TP_DELTA_PASS ? "delta.cu" : "backward.cu";
}

tp_status tp_tiled_generate(const tp_tiled_design *design, const tp_lambda *functions, const char *name,
                            tp_module *module) {
    tp_kernel kernel = functions->kernel;
    kernel.specialized = design->specialized;
    *module = (tp_module){.exact = kernel.exact_ops,
                          .overlaps = design->pass != TP_TILES_PASS,
                          .threads = design->pass == TP_TILES_PASS ? TP_ATTENTION_TILE : THREADS,
                          .shared_bytes = tp_tiled_shared_bytes(design)};
    tp_source source;
    TP_TRY(tp_source_begin(&source, &kernel, module,
                           "#pragma nv_diag_suppress declared_but_not_referenced\n#define TP_APPROXIMATE\n#include "
                           "\"schedules.cuh\"\n#include \"attention/user.h\"\n"));
    snprintf(module->name, sizeof module->name, "%s", name);
    tp_line(&source, "#define TP_ATTENTION_NAME %s", name);
    print_constants(&source, design, functions);
    print_functions(&source, functions);
    tp_line(&source, "#include \"attention/%s\"", file_of(design->pass));
    return tp_source_end(&source, module);
}
