/* Joins the parts that attention.cu leaves. A block takes MERGE_THREADS columns of one (batch, query, head), and
 * issues all its loads at once. The source first defines TP_ENCODE and MERGE_THREADS. */
#include "schedules.cuh"

#include "decode/arguments.h"

extern "C" __global__ void __launch_bounds__(MERGE_THREADS) attention_merge(const tp_merge_arguments arguments) {
    tp_start_next_kernel();
    const int size = arguments.size, count = arguments.parts.count, across = (size + MERGE_THREADS - 1) / MERGE_THREADS;
    const int row = blockIdx.x / across, column = blockIdx.x % across * MERGE_THREADS + threadIdx.x;
    const float2 *peaks = (const float2 *)arguments.parts.peaks + (tp_long)row * count;
    const float *outputs = arguments.parts.outputs + (tp_long)row * count * size + min(column, size - 1);
    tp_await_last_kernel();

    float parts[TP_DECODE_PARTS], weights[TP_DECODE_PARTS / 32], peak = -TP_INFINITY, total = 0, sum = 0;
    float2 mine[TP_DECODE_PARTS / 32]; /* each lane has the peaks of a few parts */
    TP_UNROLL for (int i = 0; i < TP_DECODE_PARTS / 32; i++) {
        const int part = i * 32 + threadIdx.x % 32;
        mine[i] = part < count ? peaks[part] : float2{-TP_INFINITY, 0};
    }
    TP_UNROLL for (int part = 0; part < TP_DECODE_PARTS; part++) parts[part] = part < count ? outputs[part * size] : 0;

    for (float2 part : mine) peak = fmaxf(peak, part.x);
    peak = tp_fold_row<32, MERGE_THREADS, tp_maxf>(peak);
    TP_UNROLL for (int i = 0; i < TP_DECODE_PARTS / 32; i++) {
        weights[i] = mine[i].x == -TP_INFINITY ? 0 : __expf(mine[i].x - peak);
        total += weights[i] * mine[i].y;
    }
    for (int away = 16; away; away /= 2) total += __shfl_xor_sync(~0U, total, away);
    TP_UNROLL for (int part = 0; part < TP_DECODE_PARTS; part++) sum +=
        parts[part] * __shfl_sync(~0U, weights[part / 32], part % 32);

    if (column < size) arguments.output[(tp_long)row * size + column] = TP_ENCODE(total == 0 ? 0 : sum / total);
    const int head = row % arguments.heads, token = row / arguments.heads, queries = arguments.queries;
    if (column == 0)
        arguments.lse[(token / queries * arguments.heads + head) * queries + token % queries] = peak + logf(total);
}
