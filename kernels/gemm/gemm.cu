/* A persistent, warp-specialised matrix product for Hopper: epilogue(a b), with a (m, k) and b (k, n).
 *
 * core/backends/cuda/gemm/source.c writes the constants that this file uses, and the `struct Epilogue` (see
 * operands.h).
 *
 * A block is GROUPS consumer warpgroups and then one producer warpgroup, in which one lane feeds a ring of STAGES
 * stages. A stage holds 128 bytes of k for the tile's rows of a and columns of b, swizzled. An operand whose k is
 * contiguous has a row for each m or n; the others come in panels of 128 bytes of m or n, with a row for each k.
 * Cooperative consumers divide each tile's rows; ping-pong consumers take tiles in turn, so that one's epilogue runs
 * under the other's product. With RELAYS, further warpgroups run the epilogues; see sums.h. The blocks of a cluster
 * lie CLUSTER_M by CLUSTER_N, and those that need the same operand each load a share of it for all.
 *
 * Unless B_BLOCK_ROWS is 0, each row of a has a float32 scale for every step of k, which comes with the stage. So has
 * each column of b if it is 1; if it is 128, the consumers read the scale of so many columns from memory.
 */
#include "groups.h"
#include "overlap.cuh"
#include "stages.h"

#include "gather.h"
#include "loads.h"
#include "multiply.h"
#include "producer.h"
#include "promote.h"
#include "stream_k.h"
#include "sums.h"
#include "transpose.h"

#include "finisher.h"

TP_INLINE void consume(const tp_gemm_arguments &arguments, int warp) {
    const tp_tile_schedule &work = arguments.work;
    int group = warp / 4;
    Finisher finisher = {arguments, warp};
    if (!RELAYS) finisher.begin_kernel();
    float factor = product_scale(arguments.args);
    Cursor cursor;
    Tiles tiles;
    tp_tile_piece piece;
    if (PINGPONG && group) cursor.skip(work.steps);
    for (int index = PINGPONG ? group : 0; tiles.next(arguments, worker(), index, piece); index += PINGPONG ? 2 : 1) {
        Sums sums;
        /* The epilogue gets ready when the tensor cores have other work. */
        constexpr bool EARLY = PINGPONG || PROMOTE;
        if (EARLY && !RELAYS && piece.slot < 0) finisher.begin(tiles, piece.tile);
        if (PINGPONG) barrier_wait(turn_barrier(group), (index / 2 ^ group ^ 1) & 1);
        int row, column = 0;
        if (B_BLOCK_ROWS > 1) tiles.locate(arguments, piece.tile, cluster_rank(), row, column);
        if constexpr (TRANSPOSES_A)
            multiply_transposing(sums, cursor, warp, piece.count);
        else if constexpr (PROMOTE)
            multiply_promoting(arguments, sums, cursor, group, piece, column);
        else
            multiply(sums, cursor, group, piece.count, tiles.depth(arguments, piece), [&] {
                if (!EARLY && piece.slot < 0) finisher.begin(tiles, piece.tile);
            });
        if (PINGPONG) cursor.skip(work.steps);
        if (piece.slot >= 0) {
            post_partial(arguments, sums, piece.slot, warp);
            continue;
        }
        if (STREAM_K) add_partials(arguments, sums, tiles, piece.tile, warp);
        if (GROUPED && arguments.group_scales && !tiles.is_rest(arguments))
            scale(sums, __ldg(arguments.group_scales + tiles.group));
        WideSums wide = {sums, factor};
        if constexpr (RELAYS)
            RelayedSums{warp}.fill(NarrowSums(wide), index);
        else if constexpr (NARROWS)
            finisher.finish(NarrowSums(wide));
        else
            finisher.finish(wide);
    }
    if (!RELAYS) finisher.end_kernel();
}

TP_INLINE void finish_relayed(const tp_gemm_arguments &arguments, int warp) {
    registers_shrink<FINISHER_REGISTERS>();
    Finisher finisher = {arguments, warp};
    finisher.begin_kernel();
    Tiles tiles;
    tp_tile_piece piece;
    for (int index = 0; tiles.next(arguments, worker(), index, piece); index++) {
        finisher.begin(tiles, piece.tile);
        barrier_wait(relay_full_barrier(warp / 4), index & 1);
        finisher.finish(RelayedSums{warp});
        barrier_arrive(relay_empty_barrier(warp / 4));
    }
    finisher.end_kernel();
}

TP_INLINE void initialize(const tp_gemm_arguments &arguments) {
    map_prefetch(arguments.a);
    map_prefetch(arguments.b);
    for (int group = 0; RELAYS && group < GROUPS; group++)
        barrier_init(relay_full_barrier(group), 128), barrier_init(relay_empty_barrier(group), 128);
    for (int group = 0; PINGPONG && group < 2; group++) barrier_init(turn_barrier(group), 4);
    for (int stage = 0; stage < STAGES; stage++) {
        barrier_init(full_barrier(stage), GATHERS ? 1 + 128 : 1);
        barrier_init(empty_barrier(stage), (PINGPONG ? 4 : WARPS) * CLUSTER);
    }
    for (int slot = 0; slot < WARPS * INPUT_DEPTH; slot++) barrier_init(input_barrier(0, slot), 1);
    copy_fence();
}

extern "C" __global__ void __launch_bounds__(128 * (GROUPS * (1 + RELAYS) + 1), 1) __cluster_dims__(CLUSTER, 1, 1)
    TP_GEMM_NAME(const __grid_constant__ tp_gemm_arguments arguments) {
    /* The shuffle tells the compiler that this is the same in every lane. */
    int warp = __shfl_sync(~0U, threadIdx.x / 32, 0);
    if (threadIdx.x == 0) initialize(arguments);
    if (CLUSTER > 1)
        cluster_sync();
    else
        __syncthreads();
    tp_start_next_kernel();
    tp_await_last_kernel();
    if (RELAYS && warp >= WARPS + 4) {
        if constexpr (RELAYS) finish_relayed(arguments, warp - WARPS - 4);
    } else if (warp >= WARPS) {
        registers_shrink<PRODUCER_REGISTERS>();
        bool drives = warp == WARPS && elected();
        if (drives || GATHERS) produce(arguments, drives);
    } else {
        registers_grow<CONSUMER_REGISTERS>();
        consume(arguments, warp);
    }
}
