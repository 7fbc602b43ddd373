/* The producer: walks the tiles, and fills each stage once the consumers have released it. */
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
            load_b(arguments, stage + A_BYTES, column, b_k + k, down, same_columns, full);
        }
    }
    /* The block must outlive the arrivals that its neighbours still owe it. */
    for (int i = 0; CLUSTER > 1 && i < STAGES; i++, cursor.advance())
        barrier_wait(empty_barrier(cursor.stage), cursor.parity ^ 1);
}
