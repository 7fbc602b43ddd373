/* From a problem's sizes to the kernel's argument: who computes what (see kernels/tile/scheduler.h), and the tensor
 * maps. */
#include "backends/cuda/gemm/gemm.h"

#include <math.h>

enum {
    BAND_ROWS = 2048,  /* makes a wave of tiles about square, which needs the fewest operand bytes */
    PARTIAL_STEPS = 3, /* about what it costs to write a partial sum, or to read one */
};

/* Cuts the tiles that do not fill a last wave, if that shortens it. */
static void split_last_wave(tp_tile_schedule *work, int workers) {
    int64_t split = work->whole % workers, steps = work->steps;
    if (!split) return;
    /* One worker reads all of a tile's partial sums, so many short slices cost more than they save. */
    int64_t useful = tp_max((int64_t)sqrt((double)steps / PARTIAL_STEPS), 1), slices = tp_min(workers / split, useful);
    int64_t helpers = slices < useful ? workers - slices * split : 0, length = tp_ceil_div(steps, slices), share = 0;
    /* Shortens the slices for as long as the helpers would still finish first. */
    for (; helpers && length > 1; length--) {
        int64_t longer = tp_ceil_div(split * (steps - slices * (length - 1)), helpers);
        if (longer + PARTIAL_STEPS * tp_ceil_div(split, helpers) > length - 1) break;
        share = longer;
    }
    if (length + PARTIAL_STEPS * (slices + 1) >= steps) return;
    work->whole -= (int)split;
    work->split = (int)split;
    work->slices = (int)tp_min(slices, tp_ceil_div(steps, length));
    work->slice_steps = (int)length;
    work->tail_steps = (int)tp_max(steps - slices * length, 0);
    work->helper_steps = (int)share;
    work->workers = work->whole ? workers : (int)(work->slices * split + (share ? helpers : 0));
}

/* Divides the workers into teams for the tiles of groups along k (see kernels/gemm/groups.h). A larger team reads fewer
 * bytes, by the root of its size, but may leave workers over, or idle in a group's last round. */
static void form_teams(tp_tile_schedule *work, int workers) {
    double best = 0;
    for (int team = 1; team <= tp_min(workers, work->whole); team++) {
        int teams = workers / team;
        double speed = (double)teams / (double)tp_ceil_div(work->whole, team) / (1 + 0.4 / sqrt(team));
        if (speed > best) best = speed, work->split = team, work->workers = teams * team;
    }
}

tp_tile_schedule tp_gemm_share(const tp_gemm_config *config, const tp_gemm_problem *problem, int workers) {
    int height = config->tile[0] * config->cluster[0], width = config->tile[1] * config->cluster[1];
    tp_tile_schedule work = {.m = (int)problem->m,
                             .n = (int)problem->n,
                             .steps = (int)tp_ceil_div(problem->k, config->tile[2]),
                             .rows = (int)tp_ceil_div(problem->m, height),
                             .columns = (int)tp_ceil_div(problem->n, width),
                             .band = (int)tp_ceil_div(BAND_ROWS, height)};
    work.whole = problem->grouped & TP_GEMM_SYMMETRIC ? work.rows * (work.rows + 1) / 2 : work.rows * work.columns;
    work.workers = problem->grouped ? workers : (int)tp_min(workers, work.whole);
    if (problem->in_teams) work.band = 1, work.workers -= work.workers % work.columns;
    if (problem->grouped & TP_GEMM_BY_DEPTH) form_teams(&work, workers);
    if (!problem->grouped && config->tile_scheduler == TP_GEMM_STREAM_K) split_last_wave(&work, workers);
    return work;
}

int64_t tp_gemm_workspace_bytes(const tp_gemm_config *config, const tp_tile_schedule *work) {
    int64_t tile_bytes = (int64_t)sizeof(float) * config->tile[0] * config->tile[1] * tp_gemm_cluster_size(config);
    return work->split ? work->workers * tile_bytes : 0;
}

/* An operand of `extent` rows or columns, of which a block loads a stage's share of `tile`. */
static tp_cuda_boxes operand_boxes(tp_cuda_boxes boxes, bool k_major, int64_t extent, int64_t k, int tile, int shares) {
    boxes.width = k_major ? k : extent;
    boxes.height = k_major ? extent : k;
    boxes.box_width = 128 / boxes.size;
    boxes.box_height = (k_major ? tile : boxes.box_width) / shares;
    return boxes;
}

tp_status tp_gemm_arguments_fill(const tp_gemm_design *design, const tp_gemm_problem *problem, int workers,
                                 tp_gemm_arguments *arguments) {
    const tp_gemm_config *config = &design->config;
    arguments->work = tp_gemm_share(config, problem, workers);
    int size = tp_dtype_size(config->a);
    tp_cuda_boxes a = {.data = problem->a, .size = size, .stride = problem->a_stride};
    tp_cuda_boxes b = {.data = problem->b, .size = size, .stride = problem->b_stride};
    a = operand_boxes(a, !config->a_column_major, problem->m, problem->k, config->tile[0], config->cluster[1]);
    b = operand_boxes(b, config->b_column_major, problem->n, problem->k, config->tile[1] / design->traits.parts,
                      config->cluster[0]);
    a.height += (problem->groups - 1) * problem->a_pitch;
    b.height += (problem->groups - 1) * problem->b_pitch;
    int64_t result_rows = problem->m * (problem->grouped & TP_GEMM_STACKS_RESULTS ? problem->groups : 1);
    TP_TRY(tp_cuda_map_encode(problem->device, &a, &arguments->a));
    TP_TRY(tp_cuda_map_encode(problem->device, &b, &arguments->b));
    const tp_long *args = arguments->args;
    for (int i = 0; i < design->traits.count; i++, args += 2) {
        if (design->places[i].map < 0) continue;
        char *data = (char *)args[0]; /* NOLINT(performance-no-int-to-ptr) */
        const tp_gemm_operand *operand = &design->traits.operands[i];
        tp_cuda_boxes patches = {data,
                                 tp_dtype_size(operand->dtype),
                                 operand->column_period ? operand->column_period : problem->n / design->traits.parts,
                                 operand->row_period ? operand->row_period : result_rows,
                                 args[1],
                                 design->patch_n,
                                 .box_height = 16};
        tp_gemm_operand_kind kind = operand->kind;
        tp_tensor_map *map = &arguments->maps[design->places[i].map];
        if (kind == TP_OPERAND_MIRRORED) TP_TRY(tp_cuda_map_encode(problem->device, &patches, map++));
        if (kind == TP_OPERAND_MIRRORED) patches.box_width = patches.box_height, patches.box_height = design->patch_n;
        if (kind == TP_OPERAND_TRANSPOSED)
            patches =
                (tp_cuda_boxes){data, 1, result_rows, patches.width, args[1], 64, .box_height = design->patch_n / 4};
        TP_TRY(tp_cuda_map_encode(problem->device, &patches, map));
    }
    return TP_OK;
}
