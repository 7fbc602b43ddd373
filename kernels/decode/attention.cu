/* Attention of a few queries over a cache, which is read once, straight into registers and in its own format.
 *
 * The queries of the heads that share a key head are rows, and a block takes 8 of them. The keys in range are dealt out
 * 16 at a time among the warps of several blocks. Each block leaves a part, and merge.cu joins those.
 *
 * The products are transposed, S' = K Q' and O' = V' P', so that the rows are the tensor cores' narrow side. Which
 * column of a head stands at which place in a product is ours to choose, so a lane holds runs of neighbours. Lane
 * 4 g + t has runs t, t + 4, ... of the keys g and g + 8, and runs g, g + 8, ... of the values 2 t, 2 t + 1 and those
 * plus 8. Its scores and sums are those of the rows 2 t and 2 t + 1.
 *
 * core/backends/cuda/decode/attention.c writes the constants and the user's functions. */
#include "decode/fields.cuh"

constexpr int WARPS = TP_DECODE_THREADS / 32, STEP = TP_DECODE_STEP;
constexpr int ROWS = HEADS / KEY_HEADS * QUERIES, TILES = (ROWS + TP_DECODE_ROWS - 1) / TP_DECODE_ROWS;
constexpr int KEY_RUNS = (KEY_SIZE + 4 * KEY_RUN - 1) / (4 * KEY_RUN);
constexpr int VALUE_RUNS = (VALUE_SIZE + 8 * VALUE_RUN - 1) / (8 * VALUE_RUN), SUMS = VALUE_RUNS * VALUE_RUN / 2;

/* Where a lane's run starts. Past the head's end it repeats the last one, which then counts for nothing. */
TP_INLINE int key_column(int run) { return (4 * run + threadIdx.x % 4) * KEY_RUN; }
TP_INLINE int value_column(int run) { return (8 * run + threadIdx.x % 32 / 4) * VALUE_RUN; }
TP_INLINE unsigned key_start(int run) { return min(key_column(run), KEY_SIZE - KEY_RUN); }
TP_INLINE unsigned value_start(int run) { return min(value_column(run), VALUE_SIZE - VALUE_RUN); }

/* Across the 8 lanes that have the same rows. */
template <class Fold> TP_INLINE float fold_keys(float x, Fold fold) {
    TP_UNROLL for (int away = 4; away < 32; away *= 2) x = fold(x, __shfl_xor_sync(~0U, x, away));
    return x;
}

TP_INLINE float finite(float peak) { return peak == -TP_INFINITY ? 0 : peak; }

struct Warp {
    const tp_decode_arguments &arguments;
    int part, first_row, key_head, batch, end;
    Position at[2]; /* of its two rows */
    uint2 q[KEY_RUNS][KEY_RUN / 4];
    Run<KEY_RUN> keys[2][KEY_RUNS];
    Run<VALUE_RUN> values[4][VALUE_RUNS];
    float peaks[2] = {-TP_INFINITY, -TP_INFINITY}, totals[2] = {}, sums[SUMS][4] = {};

    __device__ __forceinline__ Warp(const tp_decode_arguments &given) : arguments(given) {
        const unsigned block = blockIdx.x / TILES, plane = block / arguments.parts.count;
        first_row = blockIdx.x % TILES * TP_DECODE_ROWS;
        part = block - plane * arguments.parts.count, key_head = plane % KEY_HEADS, batch = plane / KEY_HEADS;
        TP_UNROLL for (int r = 0; r < 2; r++) at[r] = place_of(threadIdx.x % 4 * 2 + r);
    }

    /* Rows past the last repeat it. */
    __device__ __forceinline__ Position place_of(int row) const {
        const unsigned index = key_head * ROWS + min(first_row + row, ROWS - 1);
        return {batch, (int)(index / QUERIES), (int)(index % QUERIES), 0};
    }

    __device__ __forceinline__ void load_queries(const char *row) {
        TP_UNROLL for (int run = 0; run < KEY_RUNS; run++) {
            TP_UNROLL for (int i = 0; i < KEY_RUN / 8; i++) {
                const uint4 x = key_column(run) < KEY_SIZE ? ((const uint4 *)row)[key_column(run) / 8 + i] : uint4{};
                q[run][2 * i] = {x.x, x.y}, q[run][2 * i + 1] = {x.z, x.w};
            }
        }
    }

    /* Keys past the end repeat the last one, and get no weight. */
    __device__ __forceinline__ void load_keys(int start) {
        TP_UNROLL for (int i = 0; i < 2; i++) {
            const int key = min(start + 8 * i + (int)threadIdx.x % 32 / 4, end - 1);
            TP_UNROLL for (int run = 0; run < KEY_RUNS; run++) keys[i][run].load(arguments.keys, batch, key_head, key,
                                                                                 key_start(run));
        }
    }

    __device__ __forceinline__ void load_values(int start) {
        TP_UNROLL for (int i = 0; i < 4; i++) {
            const int key = min(start + i / 2 * 8 + (int)threadIdx.x % 4 * 2 + i % 2, end - 1);
            TP_UNROLL for (int run = 0; run < VALUE_RUNS; run++) values[i][run].load(arguments.values, batch, key_head,
                                                                                     key, value_start(run));
        }
    }

    __device__ __forceinline__ void multiply_keys(float (&scores)[4]) const {
        TP_UNROLL for (int run = 0; run < KEY_RUNS; run++) {
            const auto pair = [&](int i, int j) { return keys[i][run].pair(arguments, key_start(run), j); };
            TP_UNROLL for (int j = 0; j < KEY_RUN; j += 4)
                tp_mma(scores, {pair(0, j), pair(1, j), pair(0, j + 2), pair(1, j + 2)}, q[run][j / 4]);
        }
    }

    /* The online softmax. It gives the weights as the second product takes them. */
    __device__ __forceinline__ uint2 weigh(float (&scores)[4], int start) {
        TP_UNROLL for (int i = 0; i < 4; i++) {
            const int key = start + i / 2 * 8 + threadIdx.x % 32 / 4;
            const Position here = {batch, at[i % 2].head, at[i % 2].query, min(key, end - 1)};
            scores[i] *= arguments.scale;
            if (SCORED) scores[i] = user_score(arguments.words, arguments.flags, here, scores[i]);
            const bool hidden = MASKED && !user_mask(arguments.words, arguments.flags, here);
            if (hidden | (key >= end)) scores[i] = -TP_INFINITY;
        }
        TP_UNROLL for (int r = 0; r < 2; r++) {
            const float peak = fmaxf(peaks[r], fold_keys(fmaxf(scores[r], scores[r + 2]), tp_maxf));
            const float fade = __expf(peaks[r] - finite(peak));
            scores[r] = __expf(scores[r] - finite(peak)), scores[r + 2] = __expf(scores[r + 2] - finite(peak));
            peaks[r] = peak, totals[r] = totals[r] * fade + scores[r] + scores[r + 2];
            TP_UNROLL for (int i = 0; i < SUMS; i++) sums[i][r] *= fade, sums[i][r + 2] *= fade;
        }
        return {tp_transpose_matrix(tp_element_pair(scores[0], scores[1])),
                tp_transpose_matrix(tp_element_pair(scores[2], scores[3]))};
    }

    __device__ __forceinline__ void multiply_values(uint2 weights) {
        TP_UNROLL for (int run = 0; run < VALUE_RUNS; run++) {
            const auto pair = [&](int i, int j) {
                return values[i][run].pair_with(values[i + 1][run], arguments, value_start(run), j);
            };
            TP_UNROLL for (int j = 0; j < VALUE_RUN; j += 2) tp_mma(
                sums[(run * VALUE_RUN + j) / 2], {pair(0, j), pair(0, j + 1), pair(2, j), pair(2, j + 1)}, weights);
        }
    }

    /* Joins the warps' sums through shared memory, where the table was, and writes the block's part. */
    __device__ __forceinline__ void finish() {
        extern __shared__ char shared[];
        __shared__ float2 all_peaks[WARPS][TP_DECODE_ROWS];
        const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
        TP_UNROLL for (int r = 0; r < 2; r++) {
            const float total = fold_keys(totals[r], [](float a, float b) { return a + b; });
            if (lane < 4) all_peaks[warp][2 * lane + r] = {peaks[r], total};
        }
        __syncthreads();

        float fades[2];
        tp_long places[2];
        TP_UNROLL for (int r = 0; r < 2; r++) {
            const int row = lane % 4 * 2 + r;
            const float2 other = all_peaks[lane / 4][row];
            const float peak = fold_keys(other.x, tp_maxf);
            const float total =
                fold_keys(other.y * __expf(other.x - finite(peak)), [](float a, float b) { return a + b; });
            fades[r] = __expf(peaks[r] - finite(peak));
            const tp_long token = (tp_long)batch * QUERIES + at[r].query;
            places[r] = first_row + row < ROWS ? (token * HEADS + at[r].head) * arguments.parts.count + part : -1;
            if (threadIdx.x < 4 && places[r] >= 0) ((float2 *)arguments.parts.peaks)[places[r]] = {peak, total};
        }
        auto all_sums = (float4(*)[SUMS][32])shared;
        TP_UNROLL for (int i = 0; i < SUMS; i++) all_sums[warp][i][lane] = {
            sums[i][0] * fades[0], sums[i][1] * fades[1], sums[i][2] * fades[0], sums[i][3] * fades[1]};
        __syncthreads();

        for (int i = warp; i < SUMS; i += WARPS) {
            float2 pairs[2] = {};
            TP_UNROLL for (int other = 0; other < WARPS; other++) {
                const float4 x = all_sums[other][i][lane];
                pairs[0].x += x.x, pairs[1].x += x.y, pairs[0].y += x.z, pairs[1].y += x.w;
            }
            const int column = value_column(2 * i / VALUE_RUN) + 2 * i % VALUE_RUN;
            TP_UNROLL for (int r = 0; r < 2; r++) if (column < VALUE_SIZE && places[r] >= 0) *
                (float2 *)(arguments.parts.outputs + places[r] * VALUE_SIZE + column) = pairs[r];
        }
    }
};
static_assert(WARPS == 8, "`finish` gives each of the lanes that have the same rows one warp's peak");

extern "C" __global__ void __launch_bounds__(TP_DECODE_THREADS, BLOCKS_PER_SM)
    attention_decode(const __grid_constant__ tp_decode_arguments arguments) {
    tp_start_next_kernel();
    Warp warp(arguments);
    const Position mine = warp.place_of(threadIdx.x % 32 / 4);
    const tp_rows &q = arguments.q;
    const char *query = q.data + mine.batch * q.by_batch + mine.head * q.by_head + mine.query * q.by_row;
    tp_await_last_kernel(query);

    warp.load_queries(query);
    const int first = HAS_FIRST ? max(user_first(arguments.words, arguments.flags, mine), 0) : 0;
    warp.end = HAS_END ? min(user_end(arguments.words, arguments.flags, mine), arguments.length) : arguments.length;
    const int stride = WARPS * arguments.parts.count * STEP;
    int start = min(first, arguments.length) + ((int)threadIdx.x / 32 * arguments.parts.count + warp.part) * STEP;
    if (start < warp.end) warp.load_keys(start), warp.load_values(start);
    fill_table(arguments);

    for (; start < warp.end; start += stride) { /* each operand's next load starts as soon as its registers are free */
        float scores[4] = {};
        warp.multiply_keys(scores);
        if (start + stride < warp.end) warp.load_keys(start + stride);
        warp.multiply_values(warp.weigh(scores, start));
        if (start + stride < warp.end) warp.load_values(start + stride);
    }
    warp.finish();
}
