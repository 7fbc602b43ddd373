/* Joins the parts that attention.cu leaves. A warp takes 8 columns of one (batch, query, head): each pair of lanes has
 * a few of the parts, and issues all its loads at once. The source first defines TP_ELEMENT. */
#include "decode/mma.cuh"

constexpr int PAIRS = 16, SHARE = TP_DECODE_PARTS / PAIRS;

TP_INLINE float sum_over_pairs(float x) {
    TP_UNROLL for (int away = 2; away < 32; away *= 2) x += __shfl_xor_sync(~0U, x, away);
    return x;
}

extern "C" __global__ void __launch_bounds__(32 * TP_SMALL_WARPS, 8)
    attention_merge(const tp_merge_arguments arguments) {
    tp_start_next_kernel();
    const unsigned size = arguments.size, count = arguments.parts.count, pair = threadIdx.x % 32 / 2;
    const unsigned warp = blockIdx.x * TP_SMALL_WARPS + threadIdx.x / 32;
    const unsigned row = warp / (size / 8), column = warp % (size / 8) * 8 + threadIdx.x % 2 * 4;
    const unsigned head = row % arguments.heads, token = row / arguments.heads, queries = arguments.queries;
    float *lse = arguments.lse + (token / queries * arguments.heads + head) * queries + token % queries;
    unsigned short *output = arguments.output + (tp_long)row * size + column;
    const float2 *all_peaks = (const float2 *)arguments.parts.peaks + (tp_long)row * count;
    const float *all_outputs = arguments.parts.outputs + (tp_long)row * count * size + column;
    tp_await_last_kernel(all_peaks, all_outputs, lse, output);
    if (row >= arguments.rows) return;

    float2 peaks[SHARE];
    float4 outputs[SHARE], sums = {};
    TP_UNROLL for (int i = 0; i < SHARE; i++) {
        const unsigned part = i * PAIRS + pair;
        peaks[i] = {-TP_INFINITY, 0}, outputs[i] = {};
        if (part < count) peaks[i] = all_peaks[part], outputs[i] = *(const float4 *)(all_outputs + part * size);
    }
    __syncwarp(); /* or the assembler moves loads down to their uses */
    float peak = -TP_INFINITY, total = 0;
    for (float2 part : peaks) peak = fmaxf(peak, part.x);
    TP_UNROLL for (int away = 2; away < 32; away *= 2) peak = fmaxf(peak, __shfl_xor_sync(~0U, peak, away));
    TP_UNROLL for (int i = 0; i < SHARE; i++) {
        const float weight = peaks[i].x == -TP_INFINITY ? 0 : __expf(peaks[i].x - peak);
        total += weight * peaks[i].y;
        sums.x += weight * outputs[i].x, sums.y += weight * outputs[i].y;
        sums.z += weight * outputs[i].z, sums.w += weight * outputs[i].w;
    }
    total = sum_over_pairs(total);
    const float share = total == 0 ? 0 : __fdividef(1, total);
    const auto mean = [&](float sum) { return sum_over_pairs(sum) * share; };
    const uint2 result = {tp_element_pair(mean(sums.x), mean(sums.y)), tp_element_pair(mean(sums.z), mean(sums.w))};
    if (pair == 0) *(uint2 *)output = result;
    if (pair == 0 && column == 0) *lse = peak + logf(total);
}
