/* The main loop with promotion. The tensor cores keep about 14 bits of an FP8 sum, so each step's sum is added in
 * float32. The rough sums take registers of their own, so a large tile makes them one chunk of 64 rows at a time. */
constexpr int CHUNK_N = TILE_N == 256 ? 128 : TILE_N, CHUNKS_ACROSS = TILE_N / CHUNK_N, CHUNKS = BLOCKS * CHUNKS_ACROSS;

using Rough = float[CHUNK_N / 2];

TP_INLINE void clear(Sums &sums) {
#pragma unroll
    for (int i = 0; i < BLOCKS * SUMS; i++) sums[i / SUMS][i % SUMS] = 0;
}

TP_INLINE tp_ulong b_chunk(int stage, int chunk) {
    return b_descriptor(stage) + chunk % CHUNKS_ACROSS * CHUNK_N * ROW_BYTES / 16;
}

TP_INLINE void start_chunk(Rough &rough, int stage, int group, int chunk) {
    tp_ulong a = a_descriptor(stage, group) + chunk / CHUNKS_ACROSS * PANEL_BYTES / 16;
    mma_begin();
#pragma unroll
    for (int k = 0; k < 4; k++) mma(rough, a + 2 * k, b_chunk(stage, chunk) + 2 * k, k);
    mma_commit();
}

/* What a lane multiplies a step's sums by. Past the matrix's edge these are stale, and so are sums that nothing stores.
 */
struct StepScales {
    static constexpr int PANELS = TILE_N / 64;
    float factors[2 * BLOCKS][PANELS]; /* for each of its rows, with b's scale if that has square blocks */
    const float *columns;

    TP_METHOD void load(const tp_gemm_arguments &arguments, int stage, int group, int column, int step) {
        if (!B_BLOCK_ROWS) return;
        const float *scales = (const float *)(shared + SCALES_AT + stage * SCALE_BYTES);
        const float *rows = scales + (PINGPONG ? 0 : group * GROUP_M) + threadIdx.x / 32 % 4 * 16;
        columns = scales + TILE_M;
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++) {
            int block = min(column + 64 * panel, arguments.work.n - 1) / 128, pitch = (arguments.work.steps + 3) & -4;
            float square = B_BLOCK_ROWS > 1 ? __ldg(arguments.b_scales + block * pitch + step) : 1;
#pragma unroll
            for (int row = 0; row < 2 * BLOCKS; row++)
                factors[row][panel] = rows[row / 2 * 64 + Patch::lane_row(row % 2 * 2)] * square;
        }
    }

    /* Adds a finished chunk. The last releases its stage. */
    TP_METHOD void add(Sums &sums, Rough &rough, int stage, int chunk) const {
        bool last = chunk == CHUNKS - 1;
        mma_pin(rough);
        if (last && B_BLOCK_ROWS) __syncwarp();
        if (last && B_BLOCK_ROWS != 1) release(stage);
#pragma unroll
        for (int i = 0; i < CHUNK_N / 2; i += 2) {
            int block = chunk / CHUNKS_ACROSS, at = chunk % CHUNKS_ACROSS * CHUNK_N / 2 + i;
            float *two = &sums[block][at], x = rough[i], y = rough[i + 1];
            float factor = B_BLOCK_ROWS ? factors[2 * block + at / 2 % 2][at / 32] : 1;
            if (B_BLOCK_ROWS == 1) {
                float2 own = *(const float2 *)(columns + Patch::lane_column(at));
                two[0] = fmaf(x * factor, own.x, two[0]), two[1] = fmaf(y * factor, own.y, two[1]);
            } else {
                two[0] = fmaf(x, factor, two[0]), two[1] = fmaf(y, factor, two[1]);
            }
        }
        if (last && B_BLOCK_ROWS == 1) __syncwarp(), release(stage);
    }
};

TP_INLINE void multiply_promoting(const tp_gemm_arguments &arguments, Sums &sums, Cursor &cursor, int group,
                                  const tp_tile_piece &piece, int column) {
    clear(sums);
    int step = piece.first, end = piece.first + piece.count;
    auto start = [&](Rough &rough, StepScales &scales) {
        int stage = cursor.stage;
        barrier_wait(full_barrier(stage), cursor.parity);
        start_chunk(rough, stage, group, 0);
        scales.load(arguments, stage, group, column, step);
        cursor.advance();
        if (++step == end) pass_turn(group);
        return stage;
    };
    Rough even, odd;
    StepScales even_scales, odd_scales;
    /* Where the registers allow it, the tensor cores work on one step while the last is added. */
    if constexpr (CHUNKS == 1 && 3 * SUMS <= 192 && GROUPS == 2 && !GROUPED && !RELAYS) {
        constexpr int OVERLAP = 4; /* steps; a longer unrolled loop is slower */
#pragma unroll 1
        while (end - step >= OVERLAP) {
            int stage = start(even, even_scales);
#pragma unroll
            for (int i = 1; i <= OVERLAP; i++) {
                int next = i == OVERLAP ? 0 : i % 2 ? start(odd, odd_scales) : start(even, even_scales);
                i == OVERLAP ? mma_wait<0>() : mma_wait<1>();
                i % 2 ? even_scales.add(sums, even, stage, 0) : odd_scales.add(sums, odd, stage, 0);
                pin(sums);
                stage = next;
            }
        }
    }
#pragma unroll 1
    while (step < end) {
        int stage = start(even, even_scales);
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            if (chunk) start_chunk(even, stage, group, chunk);
            mma_wait<0>();
            even_scales.add(sums, even, stage, chunk);
            if (CHUNKS > 1) pin(sums);
        }
    }
}
