/* A persistent, warp-specialised matrix product for Hopper: epilogue(a b), with a (m, k) and b (k, n).
 *
 * core/backends/cuda/gemm/source.c writes the constants that this file uses, and the `struct Epilogue` (see
 * operands.h).
 *
 * A block is GROUPS consumer warpgroups and then one producer warpgroup, in which one lane feeds a ring of STAGES
 * stages. A stage holds 128 bytes of k for the tile's rows of a and columns of b, swizzled. An operand whose k is
 * contiguous has a row for each m or n; the others come in panels of 64 m or n with a row for each k. Cooperative
 * consumers divide each tile's rows; ping-pong consumers take tiles in turn, so that one's epilogue runs under the
 * other's product. The blocks of a cluster lie CLUSTER_M by CLUSTER_N, and those that need the same operand each load a
 * share of it for all.
 *
 * With BLOCK_SCALED, each row of a and column of b has a float32 scale for every step of k, which comes with the stage.
 *
 * Shared memory: the stages; WARP_BYTES of slots for each consumer warp, inputs first; the scales; the barriers. */
#include "groups.h"

constexpr int ROW_BYTES = 128, PANEL_BYTES = 64 * ROW_BYTES;
constexpr int A_BYTES = TILE_M * ROW_BYTES, STAGE_BYTES = A_BYTES + TILE_N * ROW_BYTES;
constexpr int CLUSTER = CLUSTER_M * CLUSTER_N, WARPS = 4 * GROUPS;
constexpr int BLOCKS = GROUP_M / 64, SUMS = TILE_N / 2, PATCHES = BLOCKS * TILE_N / PATCH_N;
constexpr int SCALE_BYTES = BLOCK_SCALED ? 4 * (TILE_M + TILE_N) : 0;
constexpr int SLOTS_AT = STAGES * STAGE_BYTES, SCALES_AT = SLOTS_AT + WARPS * WARP_BYTES;
constexpr int BARRIERS_AT = SCALES_AT + STAGES * SCALE_BYTES;
constexpr bool STAGED_INPUTS = INPUT_DEPTH > 0, STAGED_OUTPUTS = OUTPUT_DEPTH > 0;

using Sums = float[BLOCKS][SUMS];

TP_INLINE unsigned turn_barrier(int group) { return shared_address(BARRIERS_AT + 8 * group); }
TP_INLINE unsigned full_barrier(int stage) { return shared_address(BARRIERS_AT + 16 + 16 * stage); }
TP_INLINE unsigned empty_barrier(int stage) { return full_barrier(stage) + 8; }
TP_INLINE unsigned input_barrier(int warp, int slot) { return full_barrier(STAGES) + 8 * (warp * INPUT_DEPTH + slot); }

TP_INLINE int worker() { return blockIdx.x / CLUSTER; }
TP_INLINE int cluster_rank() { return blockIdx.x % CLUSTER; }

using Cursor = RingCursor<STAGES>;

/* ---- The producer ---- */

/* Loads share number `share` of an operand's stage, for all the `blocks` that need it. */
template <bool K_MAJOR, int EXTENT, int SHARES>
TP_INLINE void load_share(const tp_tensor_map &map, unsigned to, int first, int k, int share, unsigned blocks,
                          unsigned barrier) {
    constexpr int ROWS = (K_MAJOR ? EXTENT : 64) / SHARES;
#pragma unroll
    for (int panel = 0; panel < (K_MAJOR ? 1 : EXTENT / 64); panel++) {
        unsigned at = to + panel * PANEL_BYTES + share * ROWS * ROW_BYTES;
        int x = K_MAJOR ? k : first + 64 * panel, y = (K_MAJOR ? first : k) + share * ROWS;
        if (SHARES > 1)
            box_multicast(at, map, x, y, barrier, blocks);
        else
            box_load(at, map, x, y, barrier);
    }
}

/* The bytes of a tile's scales for one step, from row or column `first` of `count`, which is a multiple of 4. */
template <int EXTENT> TP_INLINE int scale_bytes(int first, int count) {
    return BLOCK_SCALED ? 4 * max(min(count - first, EXTENT), 0) : 0;
}

TP_INLINE void produce(const tp_gemm_arguments &arguments) {
    int down = cluster_rank() % CLUSTER_M, across = cluster_rank() / CLUSTER_M;
    unsigned same_columns = ((1 << CLUSTER_M) - 1) << across * CLUSTER_M;
    unsigned same_rows = ((1 << CLUSTER) - 1) / ((1 << CLUSTER_M) - 1) << down;
    Cursor cursor;
    Tiles tiles;
    tp_tile_piece piece;
    for (int index = 0; tiles.next(arguments, worker(), index, piece); index++) {
        int row, column, a_k = tiles.a_k(arguments), b_k = tiles.b_k(arguments);
        tiles.locate(arguments, piece.tile, cluster_rank(), row, column);
        column += tiles.b_column(arguments);
        const tp_long m = arguments.work.m, n = arguments.work.n;
        const int a_bytes = scale_bytes<TILE_M>(row, m), b_bytes = scale_bytes<TILE_N>(column, n);
#pragma unroll 1
        for (int k = piece.first * TILE_K; k < (piece.first + piece.count) * TILE_K; k += TILE_K, cursor.advance()) {
            unsigned stage = shared_address(cursor.stage * STAGE_BYTES), full = full_barrier(cursor.stage);
            barrier_wait(empty_barrier(cursor.stage), cursor.parity ^ 1);
            barrier_expect(full, STAGE_BYTES + a_bytes + b_bytes);
            unsigned scales = shared_address(SCALES_AT + cursor.stage * SCALE_BYTES);
            if (a_bytes) bulk_load(scales, arguments.a_scales + k / TILE_K * m + row, a_bytes, full);
            if (b_bytes) bulk_load(scales + 4 * TILE_M, arguments.b_scales + k / TILE_K * n + column, b_bytes, full);
            load_share<A_K_MAJOR, TILE_M, CLUSTER_N>(arguments.a, stage, row, a_k + k, across, same_rows, full);
            load_share<B_K_MAJOR, TILE_N, CLUSTER_M>(arguments.b, stage + A_BYTES, column, b_k + k, down, same_columns,
                                                     full);
        }
    }
    /* The block must outlive the arrivals that its neighbours still owe it. */
    for (int i = 0; CLUSTER > 1 && i < STAGES; i++, cursor.advance())
        barrier_wait(empty_barrier(cursor.stage), cursor.parity ^ 1);
}

/* ---- The product ---- */

TP_INLINE void release(int stage) {
    if (CLUSTER == 1 && lane() == 0) barrier_arrive(empty_barrier(stage));
    if (CLUSTER > 1 && lane() < CLUSTER) barrier_arrive_at(empty_barrier(stage), lane());
}

TP_INLINE void pin(Sums &sums) {
#pragma unroll
    for (auto &block : sums) mma_pin(block);
}

/* Zeroes the rows of k from `depth` on, in each panel of a stage. Every warpgroup writes all of them, so that it need
 * wait only for itself. */
TP_INLINE void clear_past(int depth, int stage, int group) {
#pragma unroll 1
    for (int at = depth * ROW_BYTES + threadIdx.x % 128 * 16; at < PANEL_BYTES; at += 128 * 16)
#pragma unroll
        for (int panel = 0; panel < STAGE_BYTES; panel += PANEL_BYTES)
            *(uint4 *)(shared + stage * STAGE_BYTES + panel + at) = make_uint4(0, 0, 0, 0);
    copy_fence();
    warpgroup_sync(group);
}

/* Starts the products of one stage, once it is full. Each instruction takes 32 bytes of k, or 16 rows of a panel.
 * `depth` is what is left of a group's k. */
TP_INLINE void start_step(Sums &sums, const Cursor &cursor, int group, bool add, int depth = TILE_K) {
    unsigned stage = shared_address(cursor.stage * STAGE_BYTES);
    tp_ulong a = mma_descriptor(stage + (PINGPONG ? 0 : group * GROUP_M * ROW_BYTES), PANEL_BYTES);
    tp_ulong b = mma_descriptor(stage + A_BYTES, PANEL_BYTES);
    constexpr int A_STRIDE = A_K_MAJOR ? 32 : 16 * ROW_BYTES, B_STRIDE = B_K_MAJOR ? 32 : 16 * ROW_BYTES;
    barrier_wait(full_barrier(cursor.stage), cursor.parity);
    if (BY_DEPTH && depth < TILE_K) clear_past(depth, cursor.stage, group);
    mma_begin();
#pragma unroll
    for (int k = 0; k < 4; k++)
#pragma unroll
        for (int block = 0; block < BLOCKS; block++)
            mma(sums[block], a + (block * PANEL_BYTES + k * A_STRIDE) / 16, b + k * B_STRIDE / 16, add || k);
    mma_commit();
}

TP_INLINE void pass_turn(int group) {
    if (PINGPONG && lane() == 0) barrier_arrive(turn_barrier(group ^ 1));
}

/* One step is always in flight: a stage is released when the next has been started. `meanwhile` runs under the first.
 */
template <class Task>
TP_INLINE void multiply(Sums &sums, Cursor &cursor, int group, int steps, int depth, Task meanwhile) {
    start_step(sums, cursor, group, false, depth);
    meanwhile();
#pragma unroll 1
    for (int step = 1; step < steps; step++) {
        int previous = cursor.stage;
        cursor.advance();
        start_step(sums, cursor, group, true, depth - step * TILE_K);
        mma_wait<1>();
        release(previous);
    }
    pass_turn(group);
    mma_wait<0>();
    pin(sums);
    release(cursor.stage);
    cursor.advance();
}

/* Past the matrix's edge the scales are stale, and so are sums that nothing stores. */
TP_INLINE void add_scaled(Sums &sums, const Sums &rough, int stage, int group) {
    const float *scales = (const float *)(shared + SCALES_AT + stage * SCALE_BYTES);
    const float *rows = scales + (PINGPONG ? 0 : group * GROUP_M) + threadIdx.x / 32 % 4 * 16;
#pragma unroll
    for (int i = 0; i < BLOCKS * SUMS; i += 2) {
        int block = i / SUMS, at = i % SUMS;
        float row = rows[64 * block + Patch::lane_row(at)];
        float2 columns = *(const float2 *)(scales + TILE_M + Patch::lane_column(at));
        sums[block][at] = fmaf(rough[block][at] * row, columns.x, sums[block][at]);
        sums[block][at + 1] = fmaf(rough[block][at + 1] * row, columns.y, sums[block][at + 1]);
    }
    __syncwarp();
}

/* The tensor cores keep about 14 bits of an FP8 sum, so this adds each step's sum in float32. */
TP_INLINE void multiply_promoting(Sums &sums, Cursor &cursor, int group, int steps) {
#pragma unroll
    for (int i = 0; i < BLOCKS * SUMS; i++) sums[i / SUMS][i % SUMS] = 0;
#pragma unroll 1
    for (int step = 0; step < steps; step++, cursor.advance()) {
        Sums rough;
        start_step(rough, cursor, group, false);
        if (step == steps - 1) pass_turn(group);
        mma_wait<0>();
        pin(rough);
        if (BLOCK_SCALED) add_scaled(sums, rough, cursor.stage, group);
        release(cursor.stage);
        if (BLOCK_SCALED) continue;
#pragma unroll
        for (int i = 0; i < BLOCKS * SUMS; i++) sums[i / SUMS][i % SUMS] += rough[i / SUMS][i % SUMS];
    }
}

/* ---- Stream-K. Partial sums go from a warp to the same warp of another worker, in register order. ---- */

TP_INLINE int partial_index(int slot, int warp) { return (slot * CLUSTER + cluster_rank()) * WARPS + warp; }

TP_INLINE float4 *partial_sums(const tp_gemm_arguments &arguments, int index) {
    return (float4 *)arguments.partials + (tp_long)index * (BLOCKS * SUMS / 4 * 32) + lane();
}

TP_INLINE void post_partial(const tp_gemm_arguments &arguments, const Sums &sums, int slot, int warp) {
    int index = partial_index(slot, warp);
#pragma unroll
    for (int i = 0; i < BLOCKS * SUMS; i += 4) {
        const float *four = &sums[i / SUMS][i % SUMS];
        __stcg(partial_sums(arguments, index) + 8 * i, make_float4(four[0], four[1], four[2], four[3]));
    }
    __syncwarp();
    if (lane() == 0) flag_raise(arguments.posted + index);
}

TP_INLINE void add_partials(const tp_gemm_arguments &arguments, Sums &sums, int tile, int warp) {
#pragma unroll 1
    for (int number = 0, slot; (slot = tp_tile_partial(&arguments.work, tile, number)) >= 0; number++) {
        int index = partial_index(slot, warp);
        flag_wait(arguments.posted + index);
        __syncwarp();
        if (lane() == 0) arguments.posted[index] = 0;
#pragma unroll
        for (int i = 0; i < BLOCKS * SUMS; i += 4) {
            float4 other = __ldcg(partial_sums(arguments, index) + 8 * i);
            float *four = &sums[i / SUMS][i % SUMS];
            four[0] += other.x, four[1] += other.y, four[2] += other.z, four[3] += other.w;
        }
    }
}

/* ---- The epilogue ---- */

/* Takes a warp's operands through its patches, down each column of patches and then across. */
struct Finisher {
    const tp_gemm_arguments &arguments;
    int warp; /* within the block */
    int row, column, end;
    unsigned parities; /* a bit for each input slot */
    Epilogue epilogue;

    TP_METHOD Patch patch(int number, int offset = 0) const {
        int across = number / BLOCKS * PATCH_N;
        return {arguments, row + number % BLOCKS * 64, column + across, across, SLOTS_AT + warp * WARP_BYTES + offset,
                end};
    }
    TP_METHOD static int input_slot(int number) { return number % (STAGED_INPUTS ? INPUT_DEPTH : 1); }
    TP_METHOD Patch input_patch(int number) const { return patch(number, input_slot(number) * INPUT_SLOT_BYTES); }
    TP_METHOD Patch output_patch(int number) const {
        int slot = number % (STAGED_OUTPUTS ? OUTPUT_DEPTH : 1);
        return patch(number, INPUT_DEPTH * INPUT_SLOT_BYTES + slot * OUTPUT_SLOT_BYTES);
    }

    TP_METHOD void request(int number) {
        unsigned barrier = input_barrier(warp, input_slot(number));
        barrier_expect(barrier, INPUT_BYTES);
        TP_EACH_OPERAND(epilogue, request(input_patch(number), barrier));
    }

    /* The product hides the wait for these: the first patches come to their slots and the rest to L2. */
    TP_METHOD void begin(const Tiles &tiles, int tile) {
        tiles.locate(arguments, tile, cluster_rank(), row, column);
        end = tiles.result_end(arguments);
        row += tiles.result_row(arguments) + (PINGPONG ? 0 : warp / 4 * GROUP_M) + warp % 4 * 16;
        TP_EACH_OPERAND(epilogue, begin_tile(patch(0)));
        if (STAGED_INPUTS && elected()) {
#pragma unroll
            for (int number = 0; number < PATCHES; number++) {
                if (number < INPUT_DEPTH) request(number);
                if (number >= INPUT_DEPTH) TP_EACH_OPERAND(epilogue, prefetch(patch(number)));
            }
        }
        __syncwarp();
    }

    TP_METHOD void read(int number) {
        if (STAGED_INPUTS) {
            barrier_wait(input_barrier(warp, input_slot(number)), parities >> input_slot(number) & 1);
            parities ^= 1 << input_slot(number);
        }
        TP_EACH_OPERAND(epilogue, read(input_patch(number)));
        if (!STAGED_INPUTS) return;
        copy_fence();
        __syncwarp();
        if (number + INPUT_DEPTH < PATCHES && elected()) request(number + INPUT_DEPTH);
    }

    TP_METHOD void write(int number) {
        if (STAGED_OUTPUTS) {
            if (number == 0) stores_wait<0>();
            if (number >= OUTPUT_DEPTH) stores_wait<STAGED_OUTPUTS ? OUTPUT_DEPTH - 1 : 0>();
            __syncwarp();
        }
        TP_EACH_OPERAND(epilogue, write(output_patch(number)));
        if (!STAGED_OUTPUTS) return;
        copy_fence();
        __syncwarp();
        if (elected()) {
            TP_EACH_OPERAND(epilogue, send(output_patch(number)));
            stores_commit();
        }
    }

    /* A template, because registers need constant indices and a compiler may decline to unroll so long a loop. */
    template <int NUMBER> TP_METHOD void finish_from(const Sums &sums) {
        Patch at = patch(NUMBER);
        if (NUMBER % BLOCKS == 0) TP_EACH_OPERAND(epilogue, begin_columns(at));
        read(NUMBER);
#pragma unroll
        for (int i = 0; i < PATCH_SUMS; i++) epilogue.apply(at, i, sums[NUMBER % BLOCKS][at.across / 2 + i]);
        write(NUMBER);
        if (NUMBER % BLOCKS == BLOCKS - 1) TP_EACH_OPERAND(epilogue, end_columns(at));
        if constexpr (NUMBER + 1 < PATCHES) finish_from<NUMBER + 1>(sums);
    }

    TP_METHOD void finish(const Sums &sums) {
        epilogue.prepare(arguments.args);
        finish_from<0>(sums);
        /* Column folds borrow the start of the slots, which is an output's if there is no input. */
        if (FOLDS_COLUMNS && STAGED_OUTPUTS && !STAGED_INPUTS) stores_wait<0>();
        __syncwarp();
        TP_EACH_OPERAND(epilogue, end_tile(patch(0), warp / 4, warp % 4));
    }
};

TP_INLINE void consume(const tp_gemm_arguments &arguments, int warp) {
    const tp_tile_schedule &work = arguments.work;
    int group = warp / 4;
    Finisher finisher = {arguments, warp};
    Cursor cursor;
    Tiles tiles;
    tp_tile_piece piece;
    if (PINGPONG && group) cursor.skip(work.steps);
    for (int index = PINGPONG ? group : 0; tiles.next(arguments, worker(), index, piece); index += PINGPONG ? 2 : 1) {
        Sums sums;
        /* The epilogue gets ready when the tensor cores have other work. */
        constexpr bool EARLY = PINGPONG || PROMOTE;
        if (EARLY && piece.slot < 0) finisher.begin(tiles, piece.tile);
        if (PINGPONG) barrier_wait(turn_barrier(group), (index / 2 ^ group ^ 1) & 1);
        if constexpr (PROMOTE)
            multiply_promoting(sums, cursor, group, piece.count);
        else
            multiply(sums, cursor, group, piece.count, tiles.end - tiles.start, [&] {
                if (!EARLY && piece.slot < 0) finisher.begin(tiles, piece.tile);
            });
        if (PINGPONG) cursor.skip(work.steps);
        if (piece.slot >= 0) {
            post_partial(arguments, sums, piece.slot, warp);
            continue;
        }
        if (STREAM_K) add_partials(arguments, sums, piece.tile, warp);
        finisher.finish(sums);
    }
    if (STAGED_OUTPUTS) stores_wait<0>();
}

/* ---- The kernel ---- */

TP_INLINE void initialize(const tp_gemm_arguments &arguments) {
    map_prefetch(arguments.a);
    map_prefetch(arguments.b);
    for (int group = 0; group < 2; group++) barrier_init(turn_barrier(group), 4);
    for (int stage = 0; stage < STAGES; stage++) {
        barrier_init(full_barrier(stage), 1);
        barrier_init(empty_barrier(stage), (PINGPONG ? 4 : WARPS) * CLUSTER);
    }
    for (int slot = 0; slot < WARPS * INPUT_DEPTH; slot++) barrier_init(input_barrier(0, slot), 1);
    copy_fence();
}

extern "C" __global__ void __launch_bounds__(128 * (GROUPS + 1), 1) __cluster_dims__(CLUSTER, 1, 1)
    TP_GEMM_NAME(const __grid_constant__ tp_gemm_arguments arguments) {
    /* The shuffle tells the compiler that this is the same in every lane. */
    int warp = __shfl_sync(~0U, threadIdx.x / 32, 0);
    if (threadIdx.x == 0) initialize(arguments);
    if (CLUSTER > 1)
        cluster_sync();
    else
        __syncthreads();
    if (warp >= WARPS) {
        registers_shrink<PRODUCER_REGISTERS>();
        if (warp == WARPS && elected()) produce(arguments);
    } else {
        registers_grow<CONSUMER_REGISTERS>();
        consume(arguments, warp);
    }
}
