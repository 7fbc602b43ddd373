#include "backends/cuda/libraries/tune.h"

#include "backends/cuda/driver/driver.h"

#include <math.h>
#include <stdio.h>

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
    int64_t words[] = {(intptr_t)data, bytes / 8, (int64_t)patterns[dtype][0], (int64_t)patterns[dtype][1]};
    return tp_cuda_launch_module(device, noise, noise->resident_blocks, words, TP_LENGTH(words));
}

enum { MOST_CANDIDATES = 8, ROUNDS = 6, MOST_CALLS = 32 };
static const float BURST_MS = 2, HOPELESS = 1.3F, MARGIN = 0.99F;

typedef struct {
    const char *label;
    tp_status (*launch)(void *context, int index);
    void *context;
    CUstream stream;
    CUevent start, end;
} Race;

/* One call goes before the clock starts, to load the kernel and to give the host a lead. */
static tp_status time_burst(const Race *race, int index, int calls, float *each_ms) {
    for (int call = 0; call <= calls; call++) {
        TP_TRY(race->launch(race->context, index));
        if (!call) TP_TRY(TP_DRIVER(cuEventRecord, race->start, race->stream));
    }
    TP_TRY(TP_DRIVER(cuEventRecord, race->end, race->stream));
    TP_TRY(TP_DRIVER(cuEventSynchronize, race->end));
    TP_TRY(TP_DRIVER(cuEventElapsedTime, each_ms, race->start, race->end));
    *each_ms /= (float)calls;
    return TP_OK;
}

/* A card slows as it heats, so the candidates take turns, forwards and then backwards. */
static tp_status run_race(const Race *race, int count, int *winner) {
    float first[MOST_CANDIDATES] = {0}, totals[MOST_CANDIDATES] = {0}, least = INFINITY;
    for (int i = 0; i < count; i++) {
        if (time_burst(race, i, 2, &first[i])) first[i] = INFINITY;
        least = fminf(least, first[i]);
    }
    if (isinf(least)) return tp_failure();
    int calls = (int)fminf(ceilf(BURST_MS / least), MOST_CALLS);
    for (int turn = 0; turn < ROUNDS * count; turn++) {
        int i = turn / count % 2 ? count - 1 - turn % count : turn % count;
        float each_ms = INFINITY;
        if (first[i] <= HOPELESS * least) TP_TRY(time_burst(race, i, calls, &each_ms));
        totals[i] += each_ms;
    }
    *winner = 0;
    for (int i = 1; i < count; i++)
        if (totals[i] < totals[*winner] && totals[i] < MARGIN * totals[0]) *winner = i;
    fprintf(stderr, "taper: tuned %s: candidate %d of %d takes %.1f us, the first %.1f us\n", race->label, *winner + 1,
            count, 1e3 * totals[*winner] / ROUNDS, 1e3 * totals[0] / ROUNDS);
    return TP_OK;
}

tp_status tp_cuda_race(tp_device device, const char *label, int count, tp_status (*launch)(void *context, int index),
                       void *context, int *winner) {
    TP_ON_DEVICE(device);
    Race race = {label, launch, context, .stream = tp_gpu_of(device)->stream};
    tp_status status = TP_DRIVER(cuEventCreate, &race.start, CU_EVENT_DEFAULT);
    if (!status) status = TP_DRIVER(cuEventCreate, &race.end, CU_EVENT_DEFAULT);
    if (!status) status = run_race(&race, (int)tp_min(count, MOST_CANDIDATES), winner);
    if (race.start) tp_driver.cuEventDestroy(race.start);
    if (race.end) tp_driver.cuEventDestroy(race.end);
    return status;
}
