/* With RELAYS, each consumer warp leaves its narrowed sums in shared memory and goes on to the next tile. A warp of its
 * own, in a warpgroup after the producer's, runs the epilogue on them. They lie in register order. */
TP_INLINE uint4 *relayed(int warp) { return (uint4 *)(shared + RELAY_AT) + warp * (SUMS / 8 * 32) + lane(); }

/* Hands over the consumer's tile number `index`, once the last has been finished. */
TP_INLINE void relay(const NarrowSums &sums, int warp, int index) {
    const unsigned *pairs = sums.pairs[0];
    barrier_wait(relay_empty_barrier(warp / 4), ~index & 1);
#pragma unroll
    for (int i = 0; i < SUMS / 2; i += 4) relayed(warp)[8 * i] = {pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]};
    barrier_arrive(relay_full_barrier(warp / 4));
}

/* The compiler keeps only the loads that a patch needs. */
struct RelayedSums : NarrowSums {
    int warp;

    TP_METHOD explicit RelayedSums(int warp) : warp(warp) {}
    TP_METHOD const float *operator[](int) {
#pragma unroll
        for (int i = 0; i < SUMS / 2; i += 4) {
            uint4 four = relayed(warp)[8 * i];
            pairs[0][i] = four.x, pairs[0][i + 1] = four.y, pairs[0][i + 2] = four.z, pairs[0][i + 3] = four.w;
        }
        return NarrowSums::operator[](0);
    }
};
