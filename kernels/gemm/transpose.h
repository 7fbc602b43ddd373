/* The main loop for an FP8 a whose m is contiguous, as a gradient's is in the product that gives a weight's.
 *
 * The tensor cores transpose only 16-bit operands, so a goes through registers. A stage has a row for each k, with the
 * tile's 128 m, and each warp takes 16 bytes of every row. ldmatrix transposes pairs of bytes, which gives a lane two
 * neighbouring m. Those become its two rows of the sums: see Patch::lane_row. Sums are always promoted. */

/* A warp's 16 x 128 of each stage. */
struct Transposer {
    unsigned place, evens; /* of the row that the lane names in stage 0; and the bytes that have its first m */
    unsigned pairs[16];    /* each has two m of two k */

    /* The shuffle keeps the compiler from working `x` out again at every step. */
    TP_METHOD static unsigned kept(unsigned x) { return __shfl_sync(~0U, x, lane()); }

    /* Two matrices give a lane its four k. Half of the lanes get them in the other order, so that the rows of a matrix
     * lie in different banks. */
    TP_METHOD explicit Transposer(int warp) {
        int row = lane() % 8, matrix = lane() / 8;
        int k = matrix / 2 * 16 + row / 2 * 4 + (matrix ^ row / 4) % 2 * 2 + row % 2;
        place = kept(shared_address(k * ROW_BYTES + (warp ^ k % 8) * 16));
        evens = kept(lane() % 4 < 2 ? 0x6420 : 0x2064);
    }

    TP_METHOD void load(const Cursor &cursor) {
        barrier_wait(full_barrier(cursor.stage), cursor.parity);
#pragma unroll
        for (int i = 0; i < 16; i += 4)
            matrices_load_transposed(pairs + i, place + cursor.stage * STAGE_BYTES + 8 * i * ROW_BYTES);
    }

    /* Gives registers with four k of one m. */
    TP_METHOD void sort(unsigned (&fours)[16]) const {
#pragma unroll
        for (int i = 0; i < 16; i++) fours[i] = __byte_perm(pairs[i & -2], pairs[i | 1], evens + i % 2 * 0x1111);
    }
};

/* The next step's a is loaded under this step's last chunk. */
TP_INLINE void multiply_transposing(Sums &sums, Cursor &cursor, int warp, int steps) {
    clear(sums);
    Transposer transposer(warp);
    if (steps > 0) transposer.load(cursor);
#pragma unroll 1
    for (; steps > 0; steps--) {
        unsigned a[16];
        transposer.sort(a);
        int stage = cursor.stage;
        cursor.advance();
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            Rough rough;
            mma_pin(a);
            mma_begin();
#pragma unroll
            for (int k = 0; k < 4; k++) mma_fp8_from_registers(rough, a + 4 * k, b_chunk(stage, chunk) + 2 * k, k);
            mma_commit();
            if (chunk == CHUNKS - 1 && steps > 1) transposer.load(cursor);
            mma_wait<0>();
            mma_pin(a);
            StepScales().add(sums, rough, stage, chunk);
            pin(sums);
        }
    }
}
