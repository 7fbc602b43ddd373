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
 * wait only for itself. */
TP_INLINE void clear_past(int depth, int stage, int group) {
#pragma unroll 1
    for (int at = depth * ROW_BYTES + threadIdx.x % 128 * 16; at < PANEL_BYTES; at += 128 * 16)
#pragma unroll
        for (int panel = BY_DEPTH ? 0 : A_BYTES; panel < STAGE_BYTES; panel += PANEL_BYTES)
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

/* Past the matrix's edge the scales are stale, and so are sums that nothing stores. */
TP_INLINE void add_scaled(Sums &sums, const Sums &rough, int stage, int group) {
    const float *scales = (const float *)(shared + SCALES_AT + stage * SCALE_BYTES);
    const float *rows = scales + (PINGPONG ? 0 : group * GROUP_M) + threadIdx.x / 32 % 4 * 16;
#pragma unroll
    for (int i = 0; i < BLOCKS * SUMS; i += 2) {
        int block = i / SUMS, at = i % SUMS;
        float row = rows[64 * block + Patch::lane_row(at)];
        float2 columns = *(const float2 *)(scales + TILE_M + Patch::lane_column(at));
        sums[block][at] = fmaf(rough[block][at] * row, columns.x, sums[block][at]);
        sums[block][at + 1] = fmaf(rough[block][at + 1] * row, columns.y, sums[block][at + 1]);
    }
    __syncwarp();
}

/* The tensor cores keep about 14 bits of an FP8 sum, so this adds each step's sum in float32. */
TP_INLINE void multiply_promoting(Sums &sums, Cursor &cursor, int group, int steps) {
#pragma unroll
    for (int i = 0; i < BLOCKS * SUMS; i++) sums[i / SUMS][i % SUMS] = 0;
#pragma unroll 1
    for (int step = 0; step < steps; step++, cursor.advance()) {
        Sums rough;
        start_step(rough, cursor, group, false);
        if (step == steps - 1) pass_turn(group);
        mma_wait<0>();
        pin(rough);
        if (BLOCK_SCALED) add_scaled(sums, rough, cursor.stage, group);
        release(cursor.stage);
        if (BLOCK_SCALED) continue;
#pragma unroll
        for (int i = 0; i < BLOCKS * SUMS; i++) sums[i / SUMS][i % SUMS] += rough[i / SUMS][i % SUMS];
    }
}
