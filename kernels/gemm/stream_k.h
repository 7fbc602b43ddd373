/* Stream-K. Partial sums go from a warp to the same warp of another worker, in register order. */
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
    __syncwarp(); /* or the compiler takes the main loop to be divergent, and keeps its descriptors in each lane */
}

TP_INLINE void add_partials(const tp_gemm_arguments &arguments, Sums &sums, const Tiles &tiles, int tile, int warp) {
#pragma unroll 1
    for (int number = 0, slot; (slot = tiles.partial(arguments, worker(), tile, number)) >= 0; number++) {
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
