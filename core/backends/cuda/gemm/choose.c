/* When our kernel is used without being asked for, and with which config. docs/performance.md has the figures. */
#include "backends/cuda/gemm/gemm.h"

enum {
    ELEMENTS_PER_SM = 1 << 16, /* of a result that keeps both consumers of every block busy */
    SHORTEST_SIDE = 256,
    SHORT_K = 1024,
    LONG_K = 4096, /* past which an epilogue is not worth hiding */
    LONGEST_FUSED_K = 8192,
    FEWEST_TOTALLED = 1 << 20, /* elements, for which a pass of their own costs more than a few launches */
    FEWEST_IN_WIDE_TILES = 1 << 20,
    LEAST_BUSY_PERCENT = 85,
    MOST_WASTED_PERCENT = 4,
    LARGEST_TEAM = 32, /* blocks */
    COSTLY_OP = 8,
    MOST_FUSED_COST = 64 /* an epilogue is unrolled over a hundred times, and has few warps to run on */
};

static struct {
    bool only_tuned;
    int epilogues;
    tp_gemm_config epilogue_config;
} settings;

void tp_gemm_set_automatic(bool on) { settings.only_tuned = !on; }

bool tp_gemm_transposes_fp8(tp_device device) { return tp_cuda_target_of(device)->arch == 90 && !settings.only_tuned; }

tp_status tp_gemm_set_epilogues(int mode, const tp_gemm_config *config) {
    if (mode == TP_GEMM_EPILOGUES_ALWAYS) {
        TP_TRY(tp_gemm_builds(config));
        settings.epilogue_config = *config;
    }
    settings.epilogues = mode;
    return TP_OK;
}

/* ---- What a product is like ---- */

/* Whether the result has enough tiles to keep every multiprocessor busy. A batch needs a quarter of them, as
 * cuBLASLt is slower on those, and a share of a divided product half. */
static bool fills_device(const tp_call *call, const tp_cuda_product *product) {
    const int64_t *shape = product->out->shape;
    int64_t elements = shape[1] * shape[2] * (product->grouped & TP_GEMM_BATCHED ? 4 * shape[0] : 1);
    if (call->epilogue && call->epilogue->divided) elements *= 2;
    return elements >= (int64_t)ELEMENTS_PER_SM * tp_cuda_target_of(call->device)->sm_count &&
           tp_min(shape[1], shape[2]) >= SHORTEST_SIDE;
}

/* Whether FP8 sums are added up in float32, which takes more registers. */
static bool promotes(const tp_cuda_product *product) {
    return tp_dtype_size(product->a->dtype) == 1 && !product->fast_accumulation;
}

/* Whether a is FP8 with a contiguous m, which only our kernel takes. */
static bool transposes_a(const tp_cuda_product *product) {
    return tp_dtype_size(product->a->dtype) == 1 && tp_gemm_is_column_major(product->a);
}

/* The k of a 16-bit product that takes as long. Promoted sums gain too little from FP8 to count. */
static int64_t depth_in_time(const tp_cuda_product *product) {
    return tp_gemm_depth(product) / (product->fast_accumulation && !product->grouped ? 2 : 1);
}

/* ---- Configs ---- */

static tp_gemm_config adapted_to(tp_gemm_config config, const tp_cuda_product *product) {
    config = tp_gemm_config_for(config, product);
    config.tile[2] = 128 / tp_dtype_size(config.a);
    return config;
}

/* A tile of m x n, in a cluster of `down` x `across`. */
static tp_gemm_config config_of(const tp_cuda_product *product, int schedule, int m, int n, int down, int across) {
    tp_gemm_config config = {.tile = {m, n}, .cluster = {down, across, 1}, .schedule = schedule};
    config.epilogue_schedule = TP_GEMM_EPILOGUE_TMA;
    return adapted_to(config, product);
}

static tp_gemm_config with_stream_k(tp_gemm_config config) {
    config.tile_scheduler = TP_GEMM_STREAM_K;
    return config;
}

/* Blocks pair up along a side if its tiles do so evenly. */
static int pairs(int64_t side, int tile) { return 2 - (int)(tp_ceil_div(side, tile) % 2); }

/* Whether tiles of this width waste little of a side. */
static bool covers(int64_t side, int tile) {
    return 100 * tp_round_up(side, tile) <= (100 + MOST_WASTED_PERCENT) * side;
}

/* Ping-pong hides the epilogue under the next product. The wide tile takes less from L2, which at the power limit makes
 * it up to a tenth faster, but leaves few registers for operands. */
static tp_gemm_config pingpong(const tp_cuda_product *product, bool light_epilogue, bool whole_tiles) {
    int64_t n = product->out->shape[2];
    int down = product->grouped ? pairs(product->out->shape[1], 128) : 2;
    if (promotes(product)) return config_of(product, TP_GEMM_TMA_PINGPONG, 64, 128, down, 1);
    if (light_epilogue && n % (2L * 192) == 0) return config_of(product, TP_GEMM_TMA_PINGPONG, 128, 192, 1, 2);
    bool wide = light_epilogue && !whole_tiles && covers(n, 192);
    return config_of(product, TP_GEMM_TMA_PINGPONG, 128, wide ? 192 : 128, down, 1);
}

static tp_gemm_config stream_k(const tp_cuda_product *product) {
    return with_stream_k(config_of(product, TP_GEMM_TMA_COOPERATIVE, 128, product->a_block_rows ? 128 : 256, 2, 1));
}

/* A small result takes narrow tiles, which reach more multiprocessors and leave smaller partial sums. */
static tp_gemm_config transposing(const tp_cuda_product *product) {
    int64_t m = product->out->shape[1], n = product->out->shape[2];
    int width = m * n < FEWEST_IN_WIDE_TILES ? 128 : covers(n, 256) ? 256 : covers(n, 192) ? 192 : 128;
    return with_stream_k(config_of(product, TP_GEMM_TMA_COOPERATIVE, 128, width, pairs(m, 128), 1));
}

/* The time of a symmetric product's tiles up to the diagonal, in elements for each multiprocessor at full speed. They
 * have no cluster, so L2 holds back the smaller ones. */
static int64_t triangle_cost(tp_device device, const tp_cuda_product *product, int tile) {
    const int64_t *shape = product->out->shape, side = tp_ceil_div(shape[1], tile);
    int64_t waves = tp_ceil_div(shape[0] * side * (side + 1) / 2, tp_cuda_target_of(device)->sm_count);
    return waves * tile * tile * (tile == 128 ? 13 : 11) / 10;
}

static tp_gemm_config triangle(tp_device device, const tp_cuda_product *product) {
    if (triangle_cost(device, product, 192) <= triangle_cost(device, product, 128))
        return config_of(product, TP_GEMM_TMA_COOPERATIVE, 192, 192, 1, 1);
    return config_of(product, TP_GEMM_TMA_PINGPONG, 128, 128, 1, 1);
}

/* Ping-pong hides the stores of a short product. Clusters share a, which pads the groups least, unless it is gathered.
 */
static tp_gemm_config by_rows(const tp_cuda_product *product, bool fused) {
    bool gathers = product->grouped & TP_GEMM_GATHERS_A, widest = !fused && !product->a_block_rows;
    int64_t n = product->out->shape[2];
    int width = !promotes(product) ? 128 : widest && n % 256 == 0 ? 256 : n % 192 == 0 ? 192 : 128;
    return config_of(product, promotes(product) ? TP_GEMM_TMA_COOPERATIVE : TP_GEMM_TMA_PINGPONG, 128, width,
                     gathers ? 2 : 1, gathers ? 1 : pairs(n, width));
}

/* Clusters share the operand with the long side of the tile, so a gathered one gets the short side. */
static tp_gemm_config by_depth(const tp_cuda_product *product) {
    int64_t m = product->out->shape[1], n = product->out->shape[2];
    bool tall = product->grouped & TP_GEMM_GATHERS_B;
    int length = product->a_block_rows || (tall ? m : n) <= 128 ? 128 : 256;
    if (!tall && length == 256 && tp_round_up(n, 192) < tp_round_up(n, 256)) length = 192;
    return with_stream_k(tall ? config_of(product, TP_GEMM_TMA_COOPERATIVE, length, 128, 1, pairs(n, 128))
                              : config_of(product, TP_GEMM_TMA_COOPERATIVE, 128, length, pairs(m, 128), 1));
}

tp_gemm_config tp_gemm_choose_grouped(const tp_cuda_product *product, bool fused) {
    return product->grouped & TP_GEMM_BY_DEPTH ? by_depth(product) : by_rows(product, fused);
}

/* ---- Products with no epilogue ---- */

static bool stores_aligned(const tp_array *out) {
    return (out->alignment | out->strides[1] * tp_dtype_size(out->dtype)) % 16 == 0;
}

tp_cuda_product tp_gemm_halved(tp_device device, const tp_cuda_product *product) {
    const tp_array *out = product->out;
    tp_cuda_product own = *product;
    if (!product->symmetric || settings.only_tuned || tp_dtype_size(out->dtype) != 2 || !stores_aligned(out))
        return own;
    int64_t cost = tp_min(triangle_cost(device, product, 128), triangle_cost(device, product, 192));
    if (cost * tp_cuda_target_of(device)->sm_count < out->shape[0] * out->shape[1] * out->shape[2])
        own.grouped = TP_GEMM_BATCHED | TP_GEMM_SYMMETRIC;
    return own;
}

/* Whether cuBLASLt would leave many multiprocessors idle. With block scales it gives each a whole tile of 128 x 128,
 * and a weight's gradient has few tiles and a long k. Where its waves are full, it is the faster. */
static bool leaves_idle(tp_device device, const tp_cuda_product *product) {
    int64_t tiles = tp_ceil_div(product->out->shape[1], 128) * tp_ceil_div(product->out->shape[2], 128);
    return 100 * tiles < LEAST_BUSY_PERCENT * tp_round_up(tiles, tp_cuda_target_of(device)->sm_count);
}

/* Returns whether ours is the faster for a product with block scales. */
static bool choose_block_scaled(const tp_call *call, const tp_cuda_product *product, tp_gemm_config *config) {
    *config = stream_k(product);
    if (product->a->shape[2] > SHORT_K) return product->b_block_rows == 1 && leaves_idle(call->device, product);
    config->tile[1] = 192;
    config->tile_scheduler = TP_GEMM_PERSISTENT;
    return product->b_block_rows > 1 && fills_device(call, product);
}

/* With a short k, writing the result is a large part of the work, and cuBLASLt hides less of it. Where it promotes, its
 * tiles are smaller than ours. */
static bool known_faster(const tp_call *call, const tp_cuda_product *product) {
    if (!stores_aligned(product->out) || !fills_device(call, product)) return false;
    if (promotes(product)) return tp_gemm_depth(product) > SHORT_K && covers(product->out->shape[2], 256);
    return depth_in_time(product) <= SHORT_K && tp_dtype_size(product->out->dtype) == 2;
}

tp_status tp_gemm_choose_plain(const tp_call *call, const tp_cuda_product *product, tp_gemm_config *config,
                               bool *ours) {
    const tp_array *out = product->out;
    int64_t sizes[] = {out->shape[1], out->shape[2], product->a->shape[2]};
    bool aligned = stores_aligned(out);
    if (product->grouped & TP_GEMM_SYMMETRIC) {
        *config = triangle(call->device, product);
        return *ours = true, TP_OK;
    }
    if (transposes_a(product)) {
        *config = transposing(product);
        if (!aligned) config->epilogue_schedule = TP_GEMM_EPILOGUE_DIRECT;
        return *ours = true, TP_OK;
    }
    if (product->a_block_rows) {
        *ours = choose_block_scaled(call, product, config) && aligned && call->specialize && !settings.only_tuned;
        return TP_OK;
    }
    int winner = TP_GEMM_UNTUNED;
    *config = promotes(product) ? stream_k(product) : pingpong(product, true, false);
    if (!product->grouped) TP_TRY(tp_gemm_saved(call->device, sizes, product->bias, config, &winner));
    *ours = winner == TP_GEMM_UNTUNED ? known_faster(call, product) && call->specialize && !settings.only_tuned
                                      : winner == TP_GEMM_OURS_WON;
    if (config->epilogue_schedule && !aligned) config->epilogue_schedule = TP_GEMM_EPILOGUE_DIRECT;
    return TP_OK;
}

/* ---- Epilogues ---- */

static int cost_of(const tp_kernel *kernel) {
    int cost = 0;
    for (int i = 0; i < kernel->instructions.count; i++) {
        const tp_instruction *x = &kernel->instructions.at[i];
        if (x->kind == TP_DO_APPLY) cost += tp_op_table[x->op].traits & TP_TRAIT_COSTLY ? COSTLY_OP : 1;
    }
    return cost;
}

/* Whether the epilogue only takes totals of a long product, such as the norm of a weight's gradient. Stream-K is then
 * as fast as cuBLASLt. */
static bool totals_long_product(const tp_call *call, const tp_cuda_product *product) {
    return call->epilogue->advances && tp_gemm_depth(product) > SHORT_K && !(product->grouped & TP_GEMM_BATCHED);
}

/* Whether the epilogue's operands fit beside the sums of a wide tile. Narrowed sums leave room for more. */
static bool is_light(const tp_gemm_traits *traits) {
    bool heavy = false;
    int matrices = 0;
    for (int i = 0; i < traits->count; i++) {
        tp_gemm_operand_kind kind = traits->operands[i].kind;
        heavy |= kind == TP_OPERAND_INPUT || kind == TP_OPERAND_TRANSPOSED || kind == TP_OPERAND_COLUMNS;
        matrices += tp_gemm_is_matrix(kind);
    }
    if (traits->swap) return false;
    if (traits->may_narrow && tp_gemm_has_operand(traits, TP_OPERAND_INPUT)) return matrices <= 4;
    return traits->count <= (!heavy ? 4 : traits->parts == 1 ? 3 : 0);
}

/* Whether the product is long enough to hide every pass of a norm. In a narrow tile, which a bias needs, it gains no
 * more than it loses; and each pass would draw its random numbers again. */
static bool hides_passes(const tp_cuda_product *product, const tp_kernel *kernel) {
    bool draws = false;
    for (int i = 0; i < kernel->instructions.count; i++) {
        const tp_instruction *x = &kernel->instructions.at[i];
        draws |= x->kind == TP_DO_APPLY && tp_op_table[x->op].traits & TP_TRAIT_RANDOM;
    }
    return !kernel->phases || (!product->bias && !draws && depth_in_time(product) >= SHORT_K * (kernel->phases + 1L));
}

/* Fusing spares the product one or two trips through memory, which outweigh a slower product while k is short. */
bool tp_gemm_worth_fusing(const tp_call *call, const tp_cuda_product *product) {
    if (product->a_block_rows) return false;
    if (settings.epilogues != TP_GEMM_EPILOGUES_AUTO) return settings.epilogues == TP_GEMM_EPILOGUES_ALWAYS;
    const int64_t *shape = product->out->shape;
    if (totals_long_product(call, product)) return shape[0] * shape[1] * shape[2] >= FEWEST_TOTALLED;
    int64_t longest = call->epilogue->keeps ? LONG_K / 2 : product->grouped ? LONG_K : LONGEST_FUSED_K;
    return fills_device(call, product) && depth_in_time(product) <= longest &&
           hides_passes(product, call->epilogue->kernel) && cost_of(call->epilogue->kernel) <= MOST_FUSED_COST;
}

tp_gemm_config tp_gemm_choose_fused(const tp_call *call, const tp_cuda_product *product, const tp_gemm_traits *traits) {
    if (product->grouped & TP_GEMM_SYMMETRIC) return triangle(call->device, product);
    bool given = settings.epilogues == TP_GEMM_EPILOGUES_ALWAYS && !(product->grouped & TP_GEMM_BY_DEPTH);
    if (given) return adapted_to(settings.epilogue_config, product);
    if (product->ends) return tp_gemm_choose_grouped(product, true);
    if (transposes_a(product)) return transposing(product);
    bool is_long = totals_long_product(call, product) || depth_in_time(product) > LONG_K;
    if (is_long && traits->passes == 1) return stream_k(product);
    if (promotes(product) && traits->may_narrow)
        return config_of(product, TP_GEMM_TMA_COOPERATIVE, TP_GEMM_RELAYED_TILE, TP_GEMM_RELAYED_TILE, 2, 1);
    /* A row-major b comes in panels of 64 columns, and half of a wide tile has 96. */
    bool may_widen = traits->parts == 1 || tp_gemm_is_column_major(product->b);
    return pingpong(product, may_widen && is_light(traits), traits->whole_tiles);
}

bool tp_gemm_teams_fit(const tp_call *call, const tp_gemm_design *design, int64_t n) {
    const tp_gemm_config *config = &design->config;
    int64_t team = tp_ceil_div(n, (int64_t)config->tile[1] * config->cluster[1]) * tp_gemm_cluster_size(config);
    int blocks = tp_cuda_target_of(call->device)->sm_count;
    int wasted = settings.epilogues == TP_GEMM_EPILOGUES_ALWAYS ? 100 : MOST_WASTED_PERCENT;
    return design->traits.passes == 1 || (team <= LARGEST_TEAM && 100 * (blocks % team) <= (int64_t)wasted * blocks);
}
