/* With RELAYS, the consumers leave each tile's sums in shared memory and go on to the next. A warpgroup of its own runs
 * the epilogue, and its warp w takes the rows of both consumers' warps w. The sums lie in register order. */
TP_INLINE float4 *relayed(int warp) { return (float4 *)(shared + RELAY_AT) + warp * (SUMS / 4 * 32) + lane(); }

/* Hands over a consumer's tile number `index`, once the last has been finished. */
TP_INLINE void relay(const Sums &sums, int warp, int index) {
    barrier_wait(relay_empty_barrier(), ~index & 1);
#pragma unroll
    for (int i = 0; i < SUMS; i += 4)
        relayed(warp)[8 * i] = make_float4(sums[0][i], sums[0][i + 1], sums[0][i + 2], sums[0][i + 3]);
    barrier_arrive(relay_full_barrier());
}

/* A finishing warp's sums. The compiler keeps only the loads that a patch needs. */
struct RelayedSums {
    int warp;
    __align__(16) float block[SUMS];

    TP_METHOD const float *operator[](int down) {
#pragma unroll
        for (int i = 0; i < SUMS; i += 4) *(float4 *)(block + i) = relayed(4 * down + warp)[8 * i];
        return block;
    }
};
