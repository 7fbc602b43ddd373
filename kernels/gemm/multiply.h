/* The consumers' main loop: the products of a tile's steps of k. */
TP_INLINE void release(int stage) {
    if (CLUSTER == 1 && lane() == 0) barrier_arrive(empty_barrier(stage));
    if (CLUSTER > 1 && lane() < CLUSTER) barrier_arrive_at(empty_barrier(stage), lane());
}

TP_INLINE void pin(Sums &sums) {
#pragma unroll
    for (auto &block : sums) mma_pin(block);
}

TP_INLINE void scale(Sums &sums, float factor) {
#pragma unroll
    for (int i = 0; i < BLOCKS * SUMS; i++) sums[i / SUMS][i % SUMS] *= factor;
}

/* Whether a last step may load rows of k that are the next group's. Even times zero, a NaN there would spread. */
constexpr bool CLEARS = BY_DEPTH || (BY_ROWS && !B_K_MAJOR);

/* Zeroes the rows of k from `depth` on, in those panels of a stage. Every warpgroup writes all of them, so that it need
 * wait only for itself. A gather has zeroed its own. */
TP_INLINE void clear_past(int depth, int stage, int group) {
    constexpr int FIRST = BY_DEPTH && !GATHERS_A ? 0 : A_BYTES, END = GATHERS_B ? A_BYTES : STAGE_BYTES;
#pragma unroll 1
    for (int at = depth * ROW_BYTES + threadIdx.x % 128 * 16; at < PANEL_BYTES; at += 128 * 16)
#pragma unroll
        for (int panel = FIRST; panel < END; panel += PANEL_BYTES)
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
    if (CLEARS && depth < TILE_K) clear_past(depth, cursor.stage, group);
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

/* ---- Promotion. The tensor cores keep about 14 bits of an FP8 sum, so each step's sum is added in float32. ---- */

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

    /* Adds a finished step, and releases its stage. */
    TP_METHOD void add(Sums &sums, Sums &rough, int stage) const {
        pin(rough);
        if (B_BLOCK_ROWS) __syncwarp();
        if (B_BLOCK_ROWS != 1) release(stage);
#pragma unroll
        for (int i = 0; i < BLOCKS * SUMS; i += 2) {
            int block = i / SUMS, at = i % SUMS;
            float *two = &sums[block][at], x = rough[block][at], y = rough[block][at + 1];
            float factor = B_BLOCK_ROWS ? factors[2 * block + at / 2 % 2][at / 32] : 1;
            if (B_BLOCK_ROWS == 1) {
                float2 own = *(const float2 *)(columns + Patch::lane_column(at));
                two[0] = fmaf(x * factor, own.x, two[0]), two[1] = fmaf(y * factor, own.y, two[1]);
            } else {
                two[0] = fmaf(x, factor, two[0]), two[1] = fmaf(y, factor, two[1]);
            }
        }
        if (B_BLOCK_ROWS == 1) __syncwarp(), release(stage);
    }
};

TP_INLINE void multiply_promoting(const tp_gemm_arguments &arguments, Sums &sums, Cursor &cursor, int group,
                                  const tp_tile_piece &piece, int column) {
#pragma unroll
    for (int i = 0; i < BLOCKS * SUMS; i++) sums[i / SUMS][i % SUMS] = 0;
    int step = piece.first, end = piece.first + piece.count;
    auto start = [&](Sums &rough, StepScales &scales) {
        int stage = cursor.stage;
        start_step(rough, cursor, group, false);
        scales.load(arguments, stage, group, column, step);
        cursor.advance();
        if (++step == end) pass_turn(group);
        return stage;
    };
    Sums even, odd;
    StepScales even_scales, odd_scales;
    /* Where the registers allow it, the tensor cores work on one step while the last is added. */
    if constexpr (3 * BLOCKS * SUMS <= 192 && GROUPS == 2 && !GROUPED) {
        constexpr int OVERLAP = 4; /* steps; a longer unrolled loop is slower */
#pragma unroll 1
        while (end - step >= OVERLAP) {
            int stage = start(even, even_scales);
#pragma unroll
            for (int i = 1; i <= OVERLAP; i++) {
                int next = i == OVERLAP ? 0 : i % 2 ? start(odd, odd_scales) : start(even, even_scales);
                i == OVERLAP ? mma_wait<0>() : mma_wait<1>();
                i % 2 ? even_scales.add(sums, even, stage) : odd_scales.add(sums, odd, stage);
                pin(sums);
                stage = next;
            }
        }
    }
#pragma unroll 1
    while (step < end) {
        int stage = start(even, even_scales);
        mma_wait<0>();
        even_scales.add(sums, even, stage);
    }
}
