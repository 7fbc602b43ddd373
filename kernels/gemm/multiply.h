/* The consumers' main loop: the products of a tile's steps of k. */
TP_INLINE void release(int stage) {
    if (CLUSTER == 1 && lane() == 0) barrier_arrive(empty_barrier(stage));
    if (CLUSTER > 1 && lane() < CLUSTER) barrier_arrive_at(empty_barrier(stage), lane());
}

TP_INLINE void pin(Sums &sums) {
#pragma unroll
    for (int block = 0; block < BLOCKS; block++) mma_pin(sums[block]);
}

TP_INLINE void scale(Sums &sums, float factor) {
#pragma unroll
    for (int i = 0; i < BLOCKS * SUMS; i++) sums[i / SUMS][i % SUMS] *= factor;
}

/* Whether a last step may load rows of k that are the next group's. Even times zero, a NaN there would spread. */
constexpr bool CLEARS = BY_DEPTH || (GROUPED && !(A_K_MAJOR && B_K_MAJOR));

/* Zeroes the rows of k from `depth` on, in those panels of a stage. Every warpgroup writes all of them, so that it need
 * wait only for itself. A gather has zeroed its own. */
TP_INLINE void clear_past(int depth, int stage, int group) {
    constexpr int FIRST = (BY_DEPTH || !A_K_MAJOR) && !GATHERS_A ? 0 : A_BYTES;
    constexpr int END = (BY_DEPTH || !B_K_MAJOR) && !GATHERS_B ? STAGE_BYTES : A_BYTES;
#pragma unroll 1
    for (int at = depth * ROW_BYTES + threadIdx.x % 128 * 16; at < PANEL_BYTES; at += 128 * 16)
#pragma unroll
        for (int panel = FIRST; panel < END; panel += PANEL_BYTES)
            *(uint4 *)(shared + stage * STAGE_BYTES + panel + at) = make_uint4(0, 0, 0, 0);
    copy_fence();
    warpgroup_sync(group);
}

TP_INLINE tp_ulong a_descriptor(int stage, int group) {
    return mma_descriptor(shared_address(stage * STAGE_BYTES) + (PINGPONG ? 0 : group * GROUP_M * ROW_BYTES),
                          PANEL_BYTES);
}
TP_INLINE tp_ulong b_descriptor(int stage) {
    return mma_descriptor(shared_address(stage * STAGE_BYTES) + A_BYTES, PANEL_BYTES);
}

/* Starts the products of one stage, once it is full. Each instruction takes 32 bytes of k, or 16 rows of a panel.
 * `depth` is what is left of a group's k. */
TP_INLINE void start_step(Sums &sums, const Cursor &cursor, int group, bool add, int depth) {
    tp_ulong a = a_descriptor(cursor.stage, group), b = b_descriptor(cursor.stage);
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
