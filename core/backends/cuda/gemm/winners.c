/* The configs that tuning chose, as the tuner saves them. The key is the format's version, the card and the product;
 * the entry is the config's choices as a list of int32, or empty for cuBLASLt. */
#include "backends/cuda/gemm/gemm.h"

#include "backends/cuda/libraries/tune.h"
#include "compiler/cache.h"

enum { FORMAT = 1 };

typedef struct {
    int32_t tile[3], stages, cluster[3], schedule, epilogue_schedule, tile_scheduler;
} Entry;

static tp_status key_of(tp_device device, const int64_t sizes[3], bool bias, const tp_gemm_config *config,
                        tp_hash *key) {
    static tp_hash cards[TP_DEVICES_PER_TYPE];
    if (device < TP_CUDA || device >= TP_DEVICE_LIMIT) return tp_fail(TP_INVALID, "gemm: tuning is for GPUs");
    tp_hash *card = &cards[device - TP_CUDA];
    if (tp_hash_equal(*card, (tp_hash){0})) {
        tp_cuda_properties properties;
        TP_TRY(tp_cuda_describe(device, &properties));
        tp_hash_text(card, tp_brief("gemm winner %d, %d SMs", FORMAT, properties.sm_count));
        tp_hash_text(card, properties.name);
    }
    *key = *card;
    bool fast = config->fast_accumulation && tp_dtype_size(config->a) == 1;
    int64_t traits[] = {config->a, config->b, config->out, config->a_column_major, config->b_column_major, fast, bias};
    tp_hash_bytes(key, traits, sizeof traits);
    tp_hash_bytes(key, sizes, 3 * sizeof *sizes);
    return tp_cache_open();
}

tp_status tp_gemm_saved(tp_device device, const int64_t sizes[3], bool bias, tp_gemm_config *config, int *winner) {
    tp_hash key;
    TP_TRY(key_of(device, sizes, bias, config, &key));
    size_t bytes = 0;
    const Entry *entry = tp_cuda_saved_winner(key, &bytes);
    *winner = entry && bytes == sizeof *entry ? TP_GEMM_OURS_WON
              : entry && !bytes               ? TP_GEMM_LIBRARY_WON
                                              : TP_GEMM_UNTUNED;
    if (*winner != TP_GEMM_OURS_WON) return TP_OK;
    memcpy(config->tile, entry->tile, sizeof entry->tile);
    memcpy(config->cluster, entry->cluster, sizeof entry->cluster);
    config->stages = entry->stages;
    config->schedule = entry->schedule;
    config->epilogue_schedule = entry->epilogue_schedule;
    config->tile_scheduler = entry->tile_scheduler;
    return TP_OK;
}

tp_status tp_gemm_save(tp_device device, const int64_t sizes[3], bool bias, const tp_gemm_config *config,
                       bool library) {
    tp_hash key;
    if (!library) TP_TRY(tp_gemm_builds(config));
    TP_TRY(key_of(device, sizes, bias, config, &key));
    Entry entry = {.stages = config->stages,
                   .schedule = config->schedule,
                   .epilogue_schedule = config->epilogue_schedule,
                   .tile_scheduler = config->tile_scheduler};
    memcpy(entry.tile, config->tile, sizeof entry.tile);
    memcpy(entry.cluster, config->cluster, sizeof entry.cluster);
    if (tp_cuda_save_winner(key, &entry, library ? 0 : sizeof entry)) return TP_OK;
    return tp_fail(TP_FAILED, "gemm: the winner could not be saved in %s", tp_cache_folder());
}
