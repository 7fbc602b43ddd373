/* The copies that fill a stage. */
/* Loads share number `share` of an operand's stage, for all the `blocks` that need it. */
template <bool K_MAJOR, int EXTENT, int SHARES>
TP_INLINE void load_share(const tp_tensor_map &map, unsigned to, int first, int k, int share, unsigned blocks,
                          unsigned barrier) {
    constexpr int ROWS = (K_MAJOR ? EXTENT : TILE_K) / SHARES;
#pragma unroll
    for (int panel = 0; panel < (K_MAJOR ? 1 : EXTENT / TILE_K); panel++) {
        unsigned at = to + (panel * TILE_K + share * ROWS) * ROW_BYTES;
        int x = K_MAJOR ? k : first + TILE_K * panel, y = (K_MAJOR ? first : k) + share * ROWS;
        if (SHARES > 1)
            box_multicast(at, map, x, y, barrier, blocks);
        else
            box_load(at, map, x, y, barrier);
    }
}

/* Loads a stage of b, from `k` and from `column` of each part. */
TP_INLINE void load_b(const tp_gemm_arguments &arguments, unsigned to, int column, int k, int share, unsigned blocks,
                      unsigned barrier) {
#pragma unroll
    for (int part = 0; part < PARTS; part++)
        load_share<B_K_MAJOR, WIDTH, CLUSTER_M>(arguments.b, to + part * WIDTH * ROW_BYTES,
                                                column + part * (arguments.work.n / PARTS), k, share, blocks, barrier);
}
