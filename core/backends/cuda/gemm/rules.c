/* What makes a GEMM's configuration valid, whether or not we build it. */
#include "backends/cuda/gemm/gemm.h"

enum { BARRIER_BYTES = 32, LARGEST_TILE = 1 << 16, LARGEST_CLUSTER = 8, WIDEST_ACCESS = 16 };

static const struct {
    const char *what, *names[7];
} choices[] = {
    {"kernel schedule", {"auto", "multistage", "tma", "tma_pingpong", "tma_cooperative", "cpasync_cooperative"}},
    {"epilogue schedule", {"auto", "direct", "tma"}},
    {"tile scheduler", {"default", "persistent", "stream_k"}},
};

const char *tp_gemm_choice_name(int kind, int choice) {
    bool known = kind >= 0 && kind < TP_LENGTH(choices) && choice >= 0 && choice < TP_LENGTH(choices->names);
    return known ? choices[kind].names[choice] : NULL;
}

int tp_gemm_kernel_arch(const tp_gemm_config *config) {
    return config->kernel_arch ? config->kernel_arch : config->arch;
}

/* ---- Shared memory ---- */

/* A device here speaks for its own architecture. The other figures are those of CUTLASS. */
tp_status tp_gemm_smem_limit(int arch, int64_t *bytes) {
    static const struct {
        int arch, kibibytes;
    } limits[] = {{70, 96}, {72, 96}, {75, 64}, {80, 163}, {86, 99}, {87, 163}, {89, 99}, {90, 227}, {100, 227}};
    *bytes = tp_cuda_shared_limit(arch);
    for (int i = 0; !*bytes && i < TP_LENGTH(limits); i++)
        if (limits[i].arch == arch) *bytes = limits[i].kibibytes * 1024LL;
    if (*bytes) return TP_OK;
    return tp_fail(TP_INVALID,
                   "the shared memory of architecture %d is unknown: it is not 70, 72, 75, 80, 86, 87, 89, 90 or 100, "
                   "nor that of a device here",
                   arch);
}

int64_t tp_gemm_smem_per_stage(const tp_gemm_config *config) {
    int64_t m = config->tile[0], n = config->tile[1], k = config->tile[2];
    return tp_dtype_size(config->a) * m * k + tp_dtype_size(config->b) * k * n + BARRIER_BYTES;
}

static tp_status check_tile(const tp_gemm_config *config) {
    const int *tile = config->tile;
    for (int d = 0; d < 3; d++)
        if (tile[d] < 1 || tile[d] > LARGEST_TILE)
            return tp_fail(TP_INVALID, "a tile's sizes are from 1 to %d, not {%d, %d, %d}", LARGEST_TILE, tile[0],
                           tile[1], tile[2]);
    for (int i = 0; i < 3; i++) {
        tp_dtype dtype = (tp_dtype[]){config->a, config->b, config->out}[i];
        if (dtype < 0 || dtype >= TP_DTYPE_COUNT) return tp_fail(TP_INVALID, "there is no dtype %d", dtype);
    }
    return TP_OK;
}

tp_status tp_gemm_smem(const tp_gemm_config *config, int64_t *bytes) {
    TP_TRY(check_tile(config));
    int64_t each = tp_gemm_smem_per_stage(config), stages = config->stages, limit = 0;
    bool automatic = stages == 0 && tp_gemm_kernel_arch(config) == 90;
    if (!automatic && stages < 1)
        return tp_fail(TP_INVALID, "stages must be positive, not %d (0 means automatic, for a kernel of 90 only)",
                       config->stages);
    if (automatic) TP_TRY(tp_gemm_smem_limit(config->arch, &limit));
    if (__builtin_mul_overflow(each, automatic ? tp_max(limit / each, 1) : stages, bytes)) *bytes = INT64_MAX;
    return TP_OK;
}

static tp_status check_stages(const tp_gemm_config *config) {
    int64_t bytes = 0, limit = 0;
    TP_TRY(tp_gemm_smem(config, &bytes));
    if (config->arch < 80 && config->stages != 2)
        return tp_fail(TP_INVALID, "a device below 80 takes exactly 2 stages, not %d on %d", config->stages,
                       config->arch);
    TP_TRY(tp_gemm_smem_limit(config->arch, &limit));
    if (bytes <= limit) return TP_OK;
    return tp_fail(TP_INVALID,
                   "shared memory: %lld bytes a stage times %d is %lld bytes, and architecture %d has %lld (%lld KiB)",
                   (long long)tp_gemm_smem_per_stage(config), (int)tp_max(config->stages, 1), (long long)bytes,
                   config->arch, (long long)limit, (long long)limit / 1024);
}

/* ---- Clusters and schedules ---- */

static tp_status check_cluster(const tp_gemm_config *config) {
    const int *size = config->cluster;
    const char *given = tp_brief("{%d, %d, %d}", size[0], size[1], size[2]);
    int arch = tp_gemm_kernel_arch(config);
    if (arch < 90 && (size[0] != 1 || size[1] != 1 || size[2] != 1))
        return tp_fail(TP_INVALID, "a cluster is {1, 1, 1} before 90, not %s on %d", given, arch);
    if (size[0] < 1 || size[1] < 1 || size[2] < 1)
        return tp_fail(TP_INVALID, "a cluster's entries must be positive, not %s", given);
    if (size[2] != 1) return tp_fail(TP_INVALID, "a cluster's third entry must be 1, not %d in %s", size[2], given);
    long long blocks = (long long)size[0] * size[1];
    if (blocks <= LARGEST_CLUSTER) return TP_OK;
    return tp_fail(TP_INVALID, "a cluster has at most %d blocks, and %s has %lld", LARGEST_CLUSTER, given, blocks);
}

static tp_status check_schedules(const tp_gemm_config *config) {
    int chosen[] = {config->schedule, config->epilogue_schedule, config->tile_scheduler};
    int arch = tp_gemm_kernel_arch(config);
    const char *names[TP_LENGTH(chosen)];
    for (int kind = 0; kind < TP_LENGTH(chosen); kind++) {
        names[kind] = tp_gemm_choice_name(kind, chosen[kind]);
        if (!names[kind]) return tp_fail(TP_INVALID, "there is no %s %d", choices[kind].what, chosen[kind]);
        if (chosen[kind] != TP_GEMM_AUTO && arch < 90)
            return tp_fail(TP_INVALID, "the %s %s needs 90, not %d", choices[kind].what, names[kind], arch);
    }
    if ((config->schedule == TP_GEMM_AUTO) != (config->epilogue_schedule == TP_GEMM_AUTO))
        return tp_fail(TP_INVALID, "the kernel and epilogue schedules are both auto or neither, not %s and %s",
                       names[0], names[1]);
    if (config->tile_scheduler == TP_GEMM_STREAM_K && config->schedule != TP_GEMM_TMA_COOPERATIVE &&
        config->schedule != TP_GEMM_CPASYNC_COOPERATIVE)
        return tp_fail(TP_INVALID, "stream_k needs the schedule tma_cooperative or cpasync_cooperative, not %s",
                       names[0]);
    return TP_OK;
}

tp_status tp_gemm_check(const tp_gemm_config *config) {
    int kernel_arch = tp_gemm_kernel_arch(config);
    if (kernel_arch < 1 || kernel_arch > config->arch)
        return tp_fail(TP_INVALID, "a kernel for %d does not run on a device of %d", kernel_arch, config->arch);
    TP_TRY(check_stages(config));
    TP_TRY(check_cluster(config));
    return check_schedules(config);
}

/* ---- Alignment, in elements ---- */

int tp_gemm_default_alignment(tp_dtype dtype, int64_t leading) {
    int alignment = WIDEST_ACCESS / tp_dtype_size(dtype);
    while (leading % alignment) alignment /= 2;
    return alignment;
}

tp_status tp_gemm_alignment(int asked, int widest, bool fit, int *alignment) {
    if (asked < 0 || widest < 1)
        return tp_fail(TP_INVALID, "alignments must be positive, not %d and a default of %d", asked, widest);
    if (asked > widest && !fit)
        return tp_fail(TP_INVALID, "an alignment of %d is more than the %d that dtype and layout allow", asked, widest);
    if (asked > widest && asked % widest)
        return tp_fail(TP_INVALID, "an alignment of %d is more than the default of %d, and no multiple of it", asked,
                       widest);
    *alignment = asked && asked < widest ? asked : widest;
    return TP_OK;
}
