#include "backends/cuda/libraries/tune.h"

#include "backends/cuda/driver/code.h"
#include "compiler/cache.h"

#include <math.h>

tp_status tp_cuda_fill_noise(tp_device device, void *data, int64_t bytes, tp_dtype dtype) {
    /* The sign, the mantissa and the exponent's two lowest bits vary. */
    static const uint64_t patterns[TP_DTYPE_COUNT][2] = {[TP_E4M3] = {0x9F9F9F9F9F9F9F9F, 0x2020202020202020},
                                                         [TP_E5M2] = {0x8F8F8F8F8F8F8F8F, 0x3030303030303030},
                                                         [TP_FLOAT16] = {0x8FFF8FFF8FFF8FFF, 0x3000300030003000},
                                                         [TP_BFLOAT16] = {0x81FF81FF81FF81FF, 0x3E003E003E003E00},
                                                         [TP_FLOAT32] = {0x81FFFFFF81FFFFFF, 0x3E0000003E000000},
                                                         [TP_FLOAT64] = {0x803FFFFFFFFFFFFF, 0x3FC0000000000000}};
    const tp_module *noise = tp_cuda_builtin(device, "#include \"noise.cu\"", "noise", 256);
    if (!noise) return tp_failure();
    int64_t args[] = {(intptr_t)data, bytes / 8, (int64_t)patterns[dtype][0], (int64_t)patterns[dtype][1]};
    return tp_cuda_launch_module(device, noise, noise->resident_blocks, args, TP_LENGTH(args));
}

/* ---- Timing ---- */

enum { FINALISTS = 4, TRIAL_CALLS = 3, MOST_CALLS = 1 << 20, WARM_UP = 8, FINAL = 4 };
static const double NEAR_TIE = 0.99;

typedef struct {
    const tp_cuda_race *race;
    tp_cuda_event *start, *end;
} Clock;

/* Sets the time of one call from about `seconds` of them; from a few, if there is no estimate yet. One more goes before
 * the clock starts, to load the kernel and to give the host a lead. */
static tp_status time_burst(const Clock *clock, tp_gemm_timing *timing, double seconds) {
    int calls = timing->seconds > 0 ? (int)fmin(ceil(seconds / timing->seconds), MOST_CALLS) : TRIAL_CALLS;
    for (int call = 0; call <= calls; call++) {
        TP_TRY(clock->race->launch(clock->race->context, timing->candidate));
        if (!call) TP_TRY(tp_cuda_event_record(clock->start));
    }
    double milliseconds = 0;
    TP_TRY(tp_cuda_event_record(clock->end));
    TP_TRY(tp_cuda_event_elapsed(clock->start, clock->end, &milliseconds));
    timing->seconds = 1e-3 * milliseconds / calls;
    return TP_OK;
}

static int faster_first(const void *left, const void *right) {
    const tp_gemm_timing *a = left, *b = right;
    return a->seconds != b->seconds ? (a->seconds > b->seconds ? 1 : -1) : a->candidate - b->candidate;
}

/* Times and sorts them. A card slows as it heats, so they take turns, forwards and then backwards. */
static tp_status run_round(const Clock *clock, int count, tp_gemm_timing *timings, double seconds) {
    for (int i = 0; i < count; i++) TP_TRY(time_burst(clock, &timings[i], seconds / 2));
    for (int i = count - 1; i >= 0; i--) {
        double forwards = timings[i].seconds;
        TP_TRY(time_burst(clock, &timings[i], seconds / 2));
        timings[i].seconds = (forwards + timings[i].seconds) / 2;
    }
    qsort(timings, (size_t)count, sizeof *timings, faster_first);
    return TP_OK;
}

/* Moves the default candidate to the front if it is among the first `count` and takes at most `seconds`. */
static void promote_default(int count, tp_gemm_timing *timings, double seconds) {
    for (int i = 1; i < count; i++) {
        tp_gemm_timing timing = timings[i];
        if (timing.candidate != 0 || timing.seconds > seconds) continue;
        memmove(timings + 1, timings, (size_t)i * sizeof *timings);
        timings[0] = timing;
    }
}

static tp_status rank(const Clock *clock, tp_gemm_timing *ranking) {
    const tp_cuda_race *race = clock->race;
    int running = 0;
    for (int i = 0; i < race->count; i++) {
        ranking[i] = (tp_gemm_timing){.candidate = i};
        tp_status status = time_burst(clock, &ranking[i], 0);
        if (status && status != TP_FAILED) return status;
        if (status) ranking[i].seconds = INFINITY;
        running += !status;
    }
    if (!running) return tp_failure();
    qsort(ranking, (size_t)race->count, sizeof *ranking, faster_first);
    TP_TRY(time_burst(clock, ranking, WARM_UP * race->seconds));
    TP_TRY(run_round(clock, running, ranking, race->seconds));
    promote_default(running, ranking, INFINITY);
    int finalists = (int)tp_min(running, FINALISTS);
    TP_TRY(run_round(clock, finalists, ranking, FINAL * race->seconds));
    promote_default(finalists, ranking, ranking[0].seconds / NEAR_TIE);
    return TP_OK;
}

tp_status tp_cuda_run_race(const tp_cuda_race *race, tp_gemm_timing *ranking) {
    Clock clock = {race, tp_cuda_event_new(race->device), tp_cuda_event_new(race->device)};
    tp_status status = clock.start && clock.end ? rank(&clock, ranking) : tp_failure();
    if (clock.start) tp_cuda_event_free(clock.start);
    if (clock.end) tp_cuda_event_free(clock.end);
    return status;
}

/* ---- Winners ---- */

typedef struct {
    char *contents; /* NULL if nothing is saved */
    size_t bytes;
} Saved;

static tp_table known; /* from a key to its Saved */

static Saved *recall(tp_hash key) { return (Saved *)tp_table_get(&known, key); /* NOLINT(performance-no-int-to-ptr) */ }

const void *tp_cuda_saved_winner(tp_hash key, size_t *bytes) {
    Saved *saved = recall(key);
    if (!saved) {
        saved = tp_calloc(1, sizeof *saved);
        if (!saved || tp_table_put(&known, key, (uintptr_t)saved)) return free(saved), NULL;
        saved->contents = tp_cache_load(key, &saved->bytes);
    }
    *bytes = saved->bytes;
    return saved->contents;
}

bool tp_cuda_save_winner(tp_hash key, const void *winner, size_t bytes) {
    Saved *stale = recall(key);
    if (stale) free(stale->contents);
    free(stale);
    tp_table_remove(&known, key);
    return tp_cache_store(key, winner, bytes);
}
