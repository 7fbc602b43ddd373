/* The kernel around a pass's own `consume`: its barriers, and the role of each warp. */
#include "attention/pipeline.h"
#include "overlap.cuh"

TP_INLINE void consume(const tp_attention_arguments &arguments, int warp);

/* Has the TMA add each share that a consumer leaves in its slots (query_gradient.h). Starting those copies takes some
 * hundreds of cycles, for which the consumer would be off the tensor cores. */
TP_INLINE void send_shares(const tp_attention_arguments &arguments, int consumer) {
    Channel &channel = mailbox().slots[consumer];
    for (unsigned parity = 0;; parity ^= 1) {
        barrier_wait(address_of(&channel.full), parity);
        Share share = mailbox().shares[consumer];
        if (share.batch < 0) return;
        copy_fence();
#pragma unroll
        for (int i = 0; i < 8; i++)
            box_add(arguments.results[2], share.column + i % 2 * 32, share.query + i / 2 * 16, share.head, share.batch,
                    slot_at(4 * consumer + i / 2, i % 2));
        stores_commit();
        stores_wait<0>();
        barrier_arrive(address_of(&channel.empty));
    }
}

TP_INLINE void open_channel(Channel &channel, int fillers, int emptiers = WARPS * WARP_ARRIVALS) {
    barrier_init(address_of(&channel.full), fillers);
    barrier_init(address_of(&channel.empty), emptiers);
}

TP_INLINE void open_mailbox() {
    for (Channel &channel : mailbox().kept) open_channel(channel, 1);
    for (auto &stage : mailbox().streamed)
        open_channel(stage[0], 1 + (EVERY_LANE_ARRIVES ? WARP_ARRIVALS : 0)), open_channel(stage[1], 1);
    barrier_init(address_of(&mailbox().slopes), WARPS * WARP_ARRIVALS);
    for (Channel &channel : mailbox().slots) open_channel(channel, 4 * WARP_ARRIVALS, 1);
    copy_fence();
}

extern "C" __global__ void __launch_bounds__(32 * WARPS + 128, 1)
    TP_ATTENTION_NAME(const __grid_constant__ tp_attention_arguments arguments) {
    int warp = uniform(threadIdx.x / 32);
    if (threadIdx.x == 0) open_mailbox();
    __syncthreads();
    tp_start_next_kernel();
    tp_await_last_kernel();
    if (warp >= WARPS) {
        registers_shrink<40>();
        if (warp == WARPS) produce(arguments);
        if (ADDS_QUERIES && warp >= WARPS + 2 && elected()) send_shares(arguments, warp % 2);
    } else {
        registers_grow<232>();
        consume(arguments, warp);
    }
}
