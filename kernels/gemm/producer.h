/* The producer: walks the tiles, and fills each stage once the consumers have released it. */

/* A tile's block scales for one operand, from row or column `first` of `count`, which is a multiple of 4. */
template <int EXTENT> struct Scales {
    const float *scales;
    int first, count;

    TP_METHOD int bytes() const { return B_BLOCK_ROWS ? 4 * max(min(count - first, EXTENT), 0) : 0; }
    TP_METHOD void load(unsigned to, int k, unsigned barrier) const {
        if (bytes()) bulk_load(to, scales + (tp_long)(k / TILE_K) * count + first, bytes(), barrier);
    }
};

/* One lane `drives` the TMA. The rest of the warpgroup comes along only to gather. */
TP_INLINE void produce(const tp_gemm_arguments &arguments, bool drives) {
    int down = cluster_rank() % CLUSTER_M, across = cluster_rank() / CLUSTER_M;
    unsigned same_columns = ((1 << CLUSTER_M) - 1) << across * CLUSTER_M;
    unsigned same_rows = ((1 << CLUSTER) - 1) / ((1 << CLUSTER_M) - 1) << down;
    Cursor cursor;
    Tiles tiles = {GATHERS};
    Gather gather;
    tp_tile_piece piece;
    for (int index = 0; tiles.next(arguments, worker(), index, piece); index++) {
        int row, column, a_k = tiles.a_k(arguments), b_k = tiles.b_k(arguments);
        tiles.locate(arguments, piece.tile, cluster_rank(), row, column);
        row += tiles.a_row(arguments), column += tiles.b_column(arguments);
        const Scales<TILE_M> a_scales = {arguments.a_scales, row, arguments.work.m};
        const int b_count = B_BLOCK_ROWS > 1 ? 0 : arguments.work.n * (BY_ROWS ? arguments.groups : 1);
        const Scales<TILE_N> b_scales = {arguments.b_scales, column, b_count};
        if (GATHERS && BY_ROWS) gather.find(arguments, row, tiles.is_rest(arguments) ? 0 : tiles.end);
#pragma unroll 1
        for (int k = piece.first * TILE_K; k < (piece.first + piece.count) * TILE_K; k += TILE_K, cursor.advance()) {
            unsigned stage = shared_address(cursor.stage * STAGE_BYTES), full = full_barrier(cursor.stage);
            unsigned step = k / TILE_K - piece.first;
            if (GATHERS && BY_DEPTH && step % Gather::STAGES_FOUND == 0) gather.find(arguments, a_k + k, tiles.end);
            barrier_wait(empty_barrier(cursor.stage), cursor.parity ^ 1);
            if (drives) {
                barrier_expect(full, STAGE_BYTES - GATHERED_BYTES + a_scales.bytes() + b_scales.bytes());
                unsigned scales = shared_address(SCALES_AT + cursor.stage * SCALE_BYTES);
                a_scales.load(scales, b_k + k, full);
                b_scales.load(scales + 4 * TILE_M, b_k + k, full);
                if (!GATHERS_A)
                    load_share<A_K_MAJOR, TILE_M, CLUSTER_N>(arguments.a, stage, row, a_k + k, across, same_rows, full);
                if (!GATHERS_B) load_b(arguments, stage + A_BYTES, column, b_k + k, down, same_columns, full);
            }
            if (GATHERS) gather.load(arguments, stage, step, BY_ROWS ? k : GATHERS_A ? row : column, full);
        }
    }
    if (GATHERS) Gather::finish();
    /* The block must outlive the arrivals that its neighbours still owe it. */
    for (int i = 0; CLUSTER > 1 && i < STAGES; i++, cursor.advance())
        barrier_wait(empty_barrier(cursor.stage), cursor.parity ^ 1);
}
