/* When our kernel is used without being asked for, and with which config. docs/performance.md has the figures. */
#include "backends/cuda/gemm/gemm.h"

enum {
    ELEMENTS_PER_SM = 1 << 16, /* of a result that keeps both consumers of every block busy */
    SHORTEST_SIDE = 256,
    SHORT_K = 1024,
    LONGEST_FUSED_K = 4096,
    FEWEST_TOTALLED = 1 << 20, /* elements, for which a pass of their own costs more than a few launches */
    LEAST_BUSY_PERCENT = 85,
    COSTLY_OP = 8,
    MOST_FUSED_COST = 64 /* an epilogue is unrolled over a hundred times, and has few warps to run on */
};

static struct {
    bool only_tuned;
    int epilogues;
    tp_gemm_config epilogue_config;
} settings;

void tp_gemm_set_automatic(bool on) { settings.only_tuned = !on; }

tp_status tp_gemm_set_epilogues(int mode, const tp_gemm_config *config) {
    if (mode == TP_GEMM_EPILOGUES_ALWAYS) {
        TP_TRY(tp_gemm_builds(config));
        settings.epilogue_config = *config;
    }
    settings.epilogues = mode;
    return TP_OK;
}

/* Whether the result has enough tiles to keep every multiprocessor busy. */
static bool fills_device(tp_device device, const tp_cuda_product *product) {
    int64_t m = product->out->shape[1], n = product->out->shape[2];
    return m * n >= (int64_t)ELEMENTS_PER_SM * tp_cuda_target_of(device)->sm_count && tp_min(m, n) >= SHORTEST_SIDE;
}

/* Whether FP8 sums are added up in float32, which doubles the registers that they take. */
static bool promotes(const tp_cuda_product *product) {
    return tp_dtype_size(product->a->dtype) == 1 && !product->fast_accumulation;
}

/* The k of a 16-bit product that takes as long. Promoted sums gain too little from FP8 to count. */
static int64_t depth_in_time(const tp_cuda_product *product) {
    return tp_gemm_depth(product) / (product->fast_accumulation && !product->grouped ? 2 : 1);
}

static tp_gemm_config adapted_to(tp_gemm_config config, const tp_cuda_product *product) {
    config = tp_gemm_config_for(config, product);
    config.tile[2] = 128 / tp_dtype_size(config.a);
    return config;
}

/* Ping-pong hides the epilogue under the next product. The wide tile is faster, but leaves few registers for operands.
 */
static tp_gemm_config pingpong(const tp_cuda_product *product, bool light_epilogue) {
    bool wide = !promotes(product) && product->out->shape[2] % (2L * 192) == 0 && light_epilogue;
    return adapted_to((tp_gemm_config){.tile = {promotes(product) ? 64 : 128, wide ? 192 : 128},
                                       .cluster = {wide ? 1 : 2, wide ? 2 : 1, 1},
                                       .schedule = TP_GEMM_TMA_PINGPONG,
                                       .epilogue_schedule = TP_GEMM_EPILOGUE_TMA},
                      product);
}

/* Whether cuBLASLt would leave many multiprocessors idle. With block scales it gives each a whole tile of 128 x 128,
 * and a weight's gradient has few tiles and a long k. Where its waves are full, it is the faster. */
static bool leaves_idle(tp_device device, const tp_cuda_product *product) {
    int64_t tiles = tp_ceil_div(product->out->shape[1], 128) * tp_ceil_div(product->out->shape[2], 128);
    return 100 * tiles < LEAST_BUSY_PERCENT * tp_round_up(tiles, tp_cuda_target_of(device)->sm_count);
}

static tp_gemm_config stream_k(const tp_cuda_product *product) {
    return adapted_to((tp_gemm_config){.tile = {128, promotes(product) ? 128 : 256},
                                       .cluster = {2, 1, 1},
                                       .schedule = TP_GEMM_TMA_COOPERATIVE,
                                       .epilogue_schedule = TP_GEMM_EPILOGUE_TMA,
                                       .tile_scheduler = TP_GEMM_STREAM_K},
                      product);
}

/* Returns whether ours is the faster for a product with block scales. */
static bool choose_block_scaled(tp_device device, const tp_cuda_product *product, tp_gemm_config *config) {
    *config = stream_k(product);
    if (product->a->shape[2] > SHORT_K) return product->b_block_rows == 1 && leaves_idle(device, product);
    config->tile[1] = 192;
    config->tile_scheduler = TP_GEMM_PERSISTENT;
    return product->b_block_rows > 1 && fills_device(device, product);
}

/* With a short k, writing the result is a large part of the work, and cuBLASLt hides less of it. */
tp_status tp_gemm_choose_plain(const tp_call *call, const tp_cuda_product *product, tp_gemm_config *config,
                               bool *ours) {
    const tp_array *out = product->out;
    int64_t sizes[] = {out->shape[1], out->shape[2], product->a->shape[2]};
    bool aligned = (out->alignment | out->strides[1] * tp_dtype_size(out->dtype)) % 16 == 0;
    if (product->a_block_rows) {
        *ours =
            choose_block_scaled(call->device, product, config) && aligned && call->specialize && !settings.only_tuned;
        return TP_OK;
    }
    int winner = TP_GEMM_UNTUNED;
    *config = pingpong(product, true);
    TP_TRY(tp_gemm_saved(call->device, sizes, product->bias, config, &winner));
    bool known_faster = aligned && depth_in_time(product) <= SHORT_K && fills_device(call->device, product) &&
                        !promotes(product) && tp_dtype_size(out->dtype) == 2;
    *ours = winner == TP_GEMM_UNTUNED ? known_faster && call->specialize && !settings.only_tuned
                                      : winner == TP_GEMM_OURS_WON;
    if (config->epilogue_schedule && !aligned) config->epilogue_schedule = TP_GEMM_EPILOGUE_DIRECT;
    return TP_OK;
}

static int cost_of(const tp_kernel *kernel) {
    int cost = 0;
    for (int i = 0; i < kernel->instructions.count; i++) {
        const tp_instruction *x = &kernel->instructions.at[i];
        if (x->kind == TP_DO_APPLY) cost += tp_op_table[x->op].traits & TP_TRAIT_COSTLY ? COSTLY_OP : 1;
    }
    return cost;
}

/* Whether the epilogue only takes totals of a long product, such as the norm of a weight's gradient. In 16 bits,
 * Stream-K is then as fast as cuBLASLt; in FP8 it loses as much as fusing gains. */
static bool totals_long_product(const tp_call *call, const tp_cuda_product *product) {
    return call->epilogue->advances && tp_gemm_depth(product) > SHORT_K && tp_dtype_size(product->a->dtype) == 2;
}

/* Fusing spares the product one or two trips through memory, which outweigh a slower product while k is short. */
bool tp_gemm_worth_fusing(const tp_call *call, const tp_cuda_product *product) {
    if (product->a_block_rows) return false;
    if (settings.epilogues != TP_GEMM_EPILOGUES_AUTO) return settings.epilogues == TP_GEMM_EPILOGUES_ALWAYS;
    const int64_t *shape = product->out->shape;
    if (totals_long_product(call, product)) return shape[0] * shape[1] * shape[2] >= FEWEST_TOTALLED;
    return fills_device(call->device, product) &&
           depth_in_time(product) <= LONGEST_FUSED_K / (call->epilogue->keeps ? 2 : 1) &&
           cost_of(call->epilogue->kernel) <= MOST_FUSED_COST;
}

tp_gemm_config tp_gemm_choose_fused(const tp_call *call, const tp_cuda_product *product,
                                    const tp_gemm_epilogue *epilogue) {
    bool given = settings.epilogues == TP_GEMM_EPILOGUES_ALWAYS && !(product->grouped & TP_GEMM_BY_DEPTH);
    if (given) return adapted_to(settings.epilogue_config, product);
    if (product->grouped) return tp_gemm_choose_grouped(product);
    bool light = epilogue->count <= 3 && epilogue->parts == 1;
    return totals_long_product(call, product) ? stream_k(product) : pingpong(product, light);
}
