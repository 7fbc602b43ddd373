/* Which valid configs we build, and how their kernels spend registers and shared memory. */
#include "backends/cuda/gemm/gemm.h"

enum { STEP_BYTES = 128, SLOT_ALIGNMENT = 1024, MOST_STAGES = 12, MOST_SLOTS = 4, PATCH_M = 16 };

#define unbuilt(format, ...) tp_fail(TP_INVALID, "this config is valid, but we do not build it: " format, __VA_ARGS__)

static bool is_half(tp_dtype dtype) { return dtype == TP_BFLOAT16 || dtype == TP_FLOAT16; }

static tp_status check_operands(const tp_gemm_config *config) {
    if (tp_gemm_kernel_arch(config) != 90 || config->arch != 90)
        return unbuilt("our kernel is for 90 alone, not a kernel of %d on %d; cuBLASLt serves other cards",
                       tp_gemm_kernel_arch(config), config->arch);
    bool fp8 = tp_dtype_is_fp8(config->a) && tp_dtype_is_fp8(config->b);
    if (!fp8 && !(is_half(config->a) && config->a == config->b))
        return unbuilt("the operands are both bfloat16, both float16 or both FP8, not %s and %s",
                       tp_dtype_name(config->a), tp_dtype_name(config->b));
    if (!is_half(config->out) && config->out != TP_FLOAT32)
        return unbuilt("the output is bfloat16, float16 or float32, not %s", tp_dtype_name(config->out));
    if (fp8 && !config->b_column_major) return unbuilt("FP8 needs b's k to be contiguous, and %s", "b is row-major");
    bool pingpong = config->schedule == TP_GEMM_TMA_PINGPONG;
    if (fp8 && config->a_column_major && (config->tile[0] != 128 || pingpong || config->fast_accumulation))
        return unbuilt("a column-major a in FP8 needs %s",
                       "tma_cooperative, a tile's m of 128, and no fast_accumulation");
    return TP_OK;
}

/* Divides the tile among warpgroups, and the registers among threads. */
static tp_status assign_warpgroups(tp_gemm_design *design) {
    tp_gemm_config *config = &design->config;
    int m = config->tile[0], n = config->tile[1], k = STEP_BYTES / tp_dtype_size(config->a);
    if (config->schedule == TP_GEMM_AUTO) config->schedule = m == 64 ? TP_GEMM_TMA_PINGPONG : TP_GEMM_TMA_COOPERATIVE;
    bool pingpong = config->schedule == TP_GEMM_TMA_PINGPONG;
    const char *schedule = tp_gemm_choice_name(TP_GEMM_KERNEL_SCHEDULES, config->schedule);
    if (!pingpong && config->schedule != TP_GEMM_TMA_COOPERATIVE)
        return unbuilt("our schedules are tma_cooperative and tma_pingpong, not %s", schedule);
    if (m % 64 || m < (pingpong ? 64 : 128) || m > (pingpong ? 128 : 256))
        return unbuilt("with %s a tile's m is %s, not %d", schedule, pingpong ? "64 or 128" : "128, 192 or 256", m);
    if (n % 64 || n > 256) return unbuilt("a tile's n is 64, 128, 192 or 256, not %d", n);
    if (config->tile[2] != k)
        return unbuilt("for %s a tile's k is %d, not %d", tp_dtype_name(config->a), k, config->tile[2]);
    if (8 % tp_gemm_cluster_size(config))
        return unbuilt("a cluster has 1, 2, 4 or 8 blocks, not %d", tp_gemm_cluster_size(config));
    if (n / design->traits.parts % (config->b_column_major ? 8 * config->cluster[0] : 64))
        return unbuilt("a tile's n of %d cannot be loaded in %d parts", n, design->traits.parts);

    design->groups = m == 192 ? 3 : 2;
    design->group_m = pingpong ? m : m / design->groups;
    design->threads = 128 * (design->groups + 1);
    design->promote = tp_dtype_is_fp8(config->a) && !config->fast_accumulation;
    int rough = design->promote ? (n == 256 ? 128 : n) / 2 : 0; /* see kernels/gemm/promote.h */
    int sums = design->group_m * n / 128 + rough, room = design->groups == 3 ? 128 : 192;
    if (sums > room)
        return unbuilt("with %s a tile of %d x %d needs %d registers a thread for its sums%s, and there is room for %d",
                       schedule, m, n, sums, design->promote ? " (fewer with fast_accumulation)" : "", room);
    design->producer_registers = design->groups == 3 ? 32 : sums > 128 ? 24 : 40;
    design->consumer_registers = (512 - design->producer_registers) / design->groups / 8 * 8;
    return TP_OK;
}

/* What an epilogue reads beside its own element must be in its thread, or in its team. */
static tp_status check_reach(const tp_gemm_design *design) {
    const tp_gemm_config *config = &design->config;
    if (design->traits.swap &&
        (design->traits.swap == 2 || design->traits.swap == 4 || config->tile[1] % (2 * design->traits.swap)))
        return unbuilt("in a tile of %d, no thread holds columns that are %d apart", config->tile[1],
                       design->traits.swap);
    if (design->traits.passes > 1 && (design->groups > 2 || config->tile_scheduler == TP_GEMM_STREAM_K))
        return unbuilt("a row's statistic needs %s", "two consumers, and no stream_k");
    return TP_OK;
}

/* Narrows sums that leave inputs too few registers, and those that are relayed.
 *
 * Promotion needs both consumers on the tensor cores, so that each adds under the other's products, and neither has
 * time for a long epilogue. A small tile leaves the registers and the memory for warpgroups that do nothing else. */
static void narrow_sums(tp_gemm_design *design) {
    const tp_gemm_config *config = &design->config;
    bool has_inputs = tp_gemm_has_operand(&design->traits, TP_OPERAND_INPUT);
    design->relays = design->promote && config->schedule == TP_GEMM_TMA_COOPERATIVE &&
                     config->tile[0] == TP_GEMM_RELAYED_TILE && config->tile[1] == TP_GEMM_RELAYED_TILE &&
                     config->tile_scheduler != TP_GEMM_STREAM_K && !config->a_column_major &&
                     !(design->traits.grouped & TP_GEMM_GATHERS_A);
    design->narrows = design->relays || (has_inputs && design->group_m * config->tile[1] > 128 * 128);
    if (!design->relays) return;
    /* Five warpgroups start with 96 registers each. A consumer has 64 sums, and as many rough ones. */
    design->threads += 128 * design->groups;
    design->producer_registers = 32, design->consumer_registers = 144, design->finisher_registers = 80;
}

static bool folds_columns(const tp_gemm_design *design) {
    return tp_gemm_has_operand(&design->traits, TP_OPERAND_COLUMNS);
}

/* Decides whether matrices are staged, and lays out one slot of inputs and one of outputs. */
static tp_status place_operands(tp_gemm_design *design) {
    const tp_gemm_traits *traits = &design->traits;
    int widest = 2, matrices = 0, cuts = design->config.tile[1] / traits->parts | traits->run; /* no patch crosses */
    for (int i = 0; i < traits->count; i++) {
        int size = tp_dtype_size(traits->operands[i].dtype);
        cuts |= traits->operands[i].column_period;
        if (!tp_gemm_is_matrix(traits->operands[i].kind)) continue;
        widest = (int)tp_max(widest, size);
        matrices += tp_gemm_copies(traits->operands[i].kind);
    }
    int *schedule = &design->config.epilogue_schedule;
    bool stageable = traits->stageable && matrices <= TP_GEMM_MAPS;
    if (*schedule == TP_GEMM_AUTO) *schedule = stageable ? TP_GEMM_EPILOGUE_TMA : TP_GEMM_EPILOGUE_DIRECT;
    if (*schedule == TP_GEMM_EPILOGUE_TMA && !stageable)
        return unbuilt("the tma epilogue takes up to %d matrices, with rows aligned to 16 bytes", TP_GEMM_MAPS);
    /* Many matrices take narrow patches, which leave more registers and more stages. */
    bool many =
        matrices > (traits->parts > 1 ? 2 : 3) || design->relays || (traits->passes > 1 && folds_columns(design));
    design->patch_n = many || cuts % 64 ? 32 : 128 / widest;
    if (cuts % 32) return unbuilt("the epilogue's runs and tables must be multiples of %d columns", 32);
    for (int i = 0, maps = 0; i < traits->count; i++) {
        bool staged = *schedule == TP_GEMM_EPILOGUE_TMA && tp_gemm_is_matrix(traits->operands[i].kind);
        design->places[i].map = staged ? maps : -1;
        if (!staged) continue;
        int copies = tp_gemm_copies(traits->operands[i].kind);
        maps += copies;
        bool input = traits->operands[i].kind == TP_OPERAND_INPUT;
        int *slot = input ? &design->input_slot_bytes : &design->output_slot_bytes;
        int bytes = PATCH_M * design->patch_n * tp_dtype_size(traits->operands[i].dtype);
        design->places[i].offset = *slot;
        *slot += (int)tp_round_up((int64_t)copies * bytes, SLOT_ALIGNMENT);
        if (input) design->input_bytes += bytes;
    }
    return TP_OK;
}

/* Gives each warp this many slots, or as many as a tile has patches. Returns the epilogue's bytes. */
static int set_depths(tp_gemm_design *design, int inputs, int outputs) {
    int patches = design->group_m / 64 * design->config.tile[1] / design->traits.parts / design->patch_n;
    design->input_depth = design->input_slot_bytes ? (int)tp_min(inputs, patches) : 0;
    design->output_depth = design->output_slot_bytes ? (int)tp_min(outputs, patches) : 0;
    int slots = design->input_depth * design->input_slot_bytes + design->output_depth * design->output_slot_bytes;
    design->warp_bytes = (int)tp_max(slots, folds_columns(design) ? SLOT_ALIGNMENT : 0);
    int relayed = design->relays ? 2 * design->config.tile[0] * design->config.tile[1] + 16 * design->groups : 0;
    return relayed + 4 * design->groups * (design->warp_bytes + 8 * design->input_depth);
}

/* Stages come first; what they leave deepens the epilogue's slots, inputs before outputs. */
static tp_status divide_shared_memory(tp_gemm_design *design) {
    tp_gemm_config *config = &design->config;
    int64_t limit = 0, scales = design->traits.b_block_rows ? 4 * (config->tile[0] + config->tile[1]) : 0;
    int64_t each = tp_gemm_smem_per_stage(config) + scales, least = set_depths(design, 1, 1);
    TP_TRY(tp_gemm_smem_limit(config->arch, &limit));
    if (config->stages == 1) return unbuilt("our kernel needs 2 stages or more, not %d", config->stages);
    if (!config->stages) config->stages = (int)tp_max(tp_min((limit - least) / each, MOST_STAGES), 2);
    int64_t stages = config->stages * each;
    if (stages + least > limit)
        return unbuilt("%d stages take %lld bytes of shared memory and the epilogue %lld, and there are %lld",
                       config->stages, (long long)stages, (long long)least, (long long)limit);
    int slots = 2 * MOST_SLOTS;
    while (stages + set_depths(design, (slots + 1) / 2, slots / 2) > limit) slots--;
    design->shared_bytes = (int)stages + set_depths(design, (slots + 1) / 2, slots / 2);
    return TP_OK;
}

tp_status tp_gemm_design_make(const tp_gemm_config *config, const tp_gemm_traits *traits, tp_gemm_design *design) {
    TP_TRY(tp_gemm_check(config));
    TP_TRY(check_operands(config));
    *design = (tp_gemm_design){.config = *config, .traits = *traits};
    TP_TRY(assign_warpgroups(design));
    TP_TRY(check_reach(design));
    if (traits->may_narrow) narrow_sums(design);
    TP_TRY(place_operands(design));
    return divide_shared_memory(design);
}

int tp_gemm_piece(const tp_gemm_design *design) {
    int width = design->config.tile[1] / design->traits.parts, piece = width;
    while (design->traits.run % piece || width % piece) piece -= design->patch_n;
    return piece;
}
