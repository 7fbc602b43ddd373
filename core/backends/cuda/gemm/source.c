/* A design's CUDA source: its constants and its epilogue, around the files of kernels/gemm. */
#include "backends/cuda/gemm/gemm.h"

#include <stdio.h>

static const char *ptx_type(tp_dtype dtype) {
    return dtype == TP_BFLOAT16 ? "bf16" : dtype == TP_FLOAT16 ? "f16" : tp_dtype_name(dtype);
}

static void print_constants(tp_text *text, const tp_gemm_design *design) {
    const tp_gemm_config *config = &design->config;
    const struct {
        const char *name;
        int value;
    } constants[] = {
        {"TILE_M", config->tile[0]},
        {"TILE_N", config->tile[1]},
        {"TILE_K", config->tile[2]},
        {"STAGES", config->stages},
        {"CLUSTER_M", config->cluster[0]},
        {"CLUSTER_N", config->cluster[1]},
        {"A_K_MAJOR", !config->a_column_major},
        {"B_K_MAJOR", config->b_column_major},
        {"PINGPONG", config->schedule == TP_GEMM_TMA_PINGPONG},
        {"STREAM_K", config->tile_scheduler == TP_GEMM_STREAM_K},
        {"STAGED", config->epilogue_schedule == TP_GEMM_EPILOGUE_TMA},
        {"WATCHDOG", config->watchdog},
        {"GROUPED", design->traits.grouped},
        {"PROMOTE", design->promote},
        {"BFLOAT16_RESULT", config->out == TP_BFLOAT16},
        {"NARROWS", design->narrows},
        {"RELAYS", design->relays},
        {"B_BLOCK_ROWS", design->traits.b_block_rows},
        {"GROUPS", design->groups},
        {"GROUP_M", design->group_m},
        {"PRODUCER_REGISTERS", design->producer_registers},
        {"CONSUMER_REGISTERS", design->consumer_registers},
        {"FINISHER_REGISTERS", design->finisher_registers},
        {"PAIRED", design->traits.paired},
        {"FOLDS_COLUMNS", tp_gemm_has_operand(&design->traits, TP_OPERAND_COLUMNS)},
        {"PARTS", design->traits.parts},
        {"SWAP", design->traits.swap},
        {"RUN", design->traits.run},
        {"PASSES", design->traits.passes},
        {"PIECE", tp_gemm_piece(design)},
        {"PATCH_N", design->patch_n},
        {"INPUT_BYTES", design->input_bytes},
        {"INPUT_SLOT_BYTES", design->input_slot_bytes},
        {"INPUT_DEPTH", design->input_depth},
        {"OUTPUT_SLOT_BYTES", design->output_slot_bytes},
        {"OUTPUT_DEPTH", design->output_depth},
        {"WARP_BYTES", design->warp_bytes},
    };
    for (int i = 0; i < TP_LENGTH(constants); i++)
        tp_print(text, "constexpr int %s = %d;\n", constants[i].name, constants[i].value);
    int size = tp_dtype_size(config->a);
    tp_print(text, "#define TP_MMA_TYPES \"k%d.f32.%s.%s\"\n", 32 / size, ptx_type(config->a), ptx_type(config->b));
    tp_print(text, "#define TP_MMA_MAJORS \"%s\"\n",
             size == 1 ? "" : tp_brief(", %d, %d", config->a_column_major, !config->b_column_major));
}

const char *tp_gemm_rounding(tp_dtype dtype) { return dtype == TP_BFLOAT16 ? "Rounded<true>" : "Rounded<false>"; }

static int statistics_before(const tp_gemm_design *design, int index) {
    int count = 0;
    for (int i = 0; i < index; i++) count += design->traits.operands[i].kind == TP_OPERAND_STATISTIC;
    return count;
}

static const char *operand_type(const tp_gemm_design *design, int index) {
    const tp_gemm_operand *operand = &design->traits.operands[index];
    const char *dtype = tp_dtype_name(operand->dtype);
    const char *place = tp_brief("%d, %d, %d", 2 * index, design->places[index].map, design->places[index].offset);
    switch (operand->kind) {
    case TP_OPERAND_INPUT:
        return tp_brief("Input<tp_%s, %s, %d, %d>", dtype, place, operand->row_period, operand->column_period);
    case TP_OPERAND_VECTOR: return tp_brief("Vector<tp_%s, %d>", dtype, 2 * index);
    case TP_OPERAND_TRANSPOSED: return tp_brief("Transposed<%s>", place);
    case TP_OPERAND_MIRRORED: return tp_brief("Mirrored<%s, %s>", tp_gemm_rounding(operand->dtype), place);
    case TP_OPERAND_ROWS: return tp_brief("Rows<Fold%d, %d>", index, 2 * index);
    case TP_OPERAND_COLUMNS: return tp_brief("Columns<Fold%d, %d>", index, 2 * index);
    case TP_OPERAND_TOTAL: return tp_brief("Total<Fold%d, %d>", index, 2 * index);
    case TP_OPERAND_STATISTIC:
        return tp_brief("Statistic<Fold%d, %d, %d>", index, statistics_before(design, index), operand->pass);
    default:
        return tp_dtype_size(operand->dtype) == 2 ? tp_brief("Output<%s, %s>", tp_gemm_rounding(operand->dtype), place)
                                                  : tp_brief("Output<Encoded<tp_%s>, %s>", dtype, place);
    }
}

static const char *text_of(const tp_text *text) { return text->at ? text->at : ""; }

static void print_epilogue(tp_text *text, const tp_gemm_design *design, const tp_gemm_epilogue *epilogue) {
    tp_print(text, "%s\nTP_INLINE float product_scale(const tp_long *w) { return 1", text_of(&epilogue->prelude));
    for (int i = 0; i < TP_GEMM_SCALES; i++)
        if (epilogue->traits.scales >> i & 1) tp_print(text, " * __ldg((float *)w[%d])", TP_GEMM_SCALE_ARG + i);
    tp_print(text, "; }\n\nstruct Epilogue {\n");
    for (int i = 0; i < epilogue->traits.count; i++) tp_print(text, "    %s operand%d;\n", operand_type(design, i), i);
    tp_print(text, "%s\n", text_of(&epilogue->members));
    tp_print(text,
             "    template <int PASS> TP_METHOD void begin_row(const tp_long *w, int number, int row, bool stores) "
             "{\n%s    }\n",
             text_of(&epilogue->begin_row));
    tp_print(
        text,
        "    template <int PASS> TP_METHOD void apply(const Patch &at, int i, float product0, float product1) {\n%s",
        text_of(&epilogue->apply));
    tp_print(text, "    }\n};\n#define TP_EACH_OPERAND(epilogue, event) ((void)0");
    for (int i = 0; i < epilogue->traits.count; i++) tp_print(text, ", epilogue.operand%d.event", i);
    tp_print(text, ")\n");
    text->failed |=
        epilogue->prelude.failed || epilogue->members.failed || epilogue->begin_row.failed || epilogue->apply.failed;
}

static const char *prefix_of(int grouped) {
    if (grouped & TP_GEMM_BATCHED) return grouped & TP_GEMM_SYMMETRIC ? "symmetric_" : "batched_";
    return grouped ? "grouped_" : "";
}

tp_status tp_gemm_generate(const tp_gemm_design *design, const tp_gemm_epilogue *epilogue, tp_module *module) {
    const tp_gemm_config *config = &design->config;
    *module = (tp_module){.overlaps = true, .threads = design->threads, .shared_bytes = design->shared_bytes};
    const char *name = tp_brief("%sgemm_%s_%dx%d%s%s%s", prefix_of(design->traits.grouped), ptx_type(config->a),
                                config->tile[0], config->tile[1],
                                config->schedule == TP_GEMM_TMA_PINGPONG ? "_pingpong"
                                : design->relays                         ? "_relay"
                                                                         : "",
                                config->tile_scheduler == TP_GEMM_STREAM_K ? "_stream_k" : "", epilogue->name);
    snprintf(module->name, sizeof module->name, "%.63s", name);
    tp_text text = {0};
    tp_print(&text, "#pragma nv_diag_suppress declared_but_not_referenced\n");
    tp_print(&text, "#define TP_GEMM_NAME %s\n", module->name);
    print_constants(&text, design);
    tp_print(&text, "\n#include \"gemm/operands.h\"\n#include \"gemm/statistics.h\"\n");
    print_epilogue(&text, design, epilogue);
    tp_print(&text, "\n#include \"gemm/gemm.cu\"\n");
    if (text.failed) return free(text.at), TP_OUT_OF_MEMORY;
    module->source = text.at;
    return TP_OK;
}
