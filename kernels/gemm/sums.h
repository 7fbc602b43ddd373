/* The sums as an epilogue reads them: number `i` of block `down`, scaled. `forget` keeps the compiler from holding on
 * to what one pass made of them, for the next. */
struct WideSums {
    Sums &sums;
    float scale;

    TP_METHOD float operator()(int down, int i) const { return sums[down][i] * scale; }
    TP_METHOD void forget() { pin(sums); }
};

/* An epilogue begins by rounding the product to its 16 bits. With NARROWS that is done first for the whole tile, which
 * frees half of the sums' registers for the operands. */
struct NarrowSums {
    unsigned pairs[BLOCKS * SUMS / 2];

    TP_METHOD explicit NarrowSums(const WideSums &wide) {
#pragma unroll
        for (int i = 0; i < BLOCKS * SUMS; i += 2)
            pairs[i / 2] = Product::pack(wide(i / SUMS, i % SUMS), wide(i / SUMS, i % SUMS + 1));
        forget();
    }
    TP_METHOD float operator()(int down, int i) const { return Product::unpack(pairs[(down * SUMS + i) / 2], i); }
    TP_METHOD void forget() { mma_pin(pairs); }
};

/* With RELAYS, each consumer warp leaves its narrow sums in shared memory and goes on to the next tile. A warp of its
 * own, in a warpgroup after the producer's, runs the epilogue on them. */
struct RelayedSums {
    int warp;

    TP_METHOD unsigned &pair(int number) const {
        return ((unsigned *)(shared + RELAY_AT))[(warp * SUMS / 2 + number) * 32 + lane()];
    }
    /* Takes the consumer's tile number `index`, once the last has been finished. */
    TP_METHOD void fill(const NarrowSums &sums, int index) const {
        barrier_wait(relay_empty_barrier(warp / 4), ~index & 1);
#pragma unroll
        for (int i = 0; i < SUMS / 2; i++) pair(i) = sums.pairs[i];
        barrier_arrive(relay_full_barrier(warp / 4));
    }
    TP_METHOD float operator()(int, int i) const { return Product::unpack(pair(i / 2), i); }
    TP_METHOD void forget() {}
};
