/* An epilogue begins by rounding the product to its 16 bits. With NARROWS that is done first for the whole tile, which
 * frees half of the sums' registers for the operands. */
struct NarrowSums {
    unsigned pairs[BLOCKS][SUMS / 2];
    float block[SUMS];

    TP_METHOD NarrowSums() {}
    TP_METHOD NarrowSums(const Sums &sums, float scale) {
#pragma unroll
        for (int i = 0; i < BLOCKS * SUMS; i += 2)
            pairs[i / SUMS][i % SUMS / 2] =
                Product::pack(sums[i / SUMS][i % SUMS] * scale, sums[i / SUMS][i % SUMS + 1] * scale);
    }
    /* The compiler keeps only the values that a patch needs. */
    TP_METHOD const float *operator[](int down) {
#pragma unroll
        for (int i = 0; i < SUMS; i++) block[i] = Product::unpack(pairs[down][i / 2], i);
        return block;
    }
};
