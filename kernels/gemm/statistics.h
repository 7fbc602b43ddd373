/* A row's statistic that comes back to its row, as a norm's does. Comes after operands.h.
 *
 * The epilogue makes a pass over its patches for each statistic that waits for another, and a last for its outputs. The
 * blocks whose tiles have the same rows run side by side as a team. After a pass each warp posts its partial results in
 * device memory, and folds those of the same warp of every member. All fold in one order, and so get the same bits.
 *
 * A result goes in one word with a tag, which tells this launch and tile from earlier ones, so nothing is ever cleared.
 * Two places take turns: a warp posts again only after every member has posted for the tile between. */

/* The tag of a warp's first tile. Each launch adds the same to the count, whatever its grid. */
TP_INLINE unsigned first_tag(const tp_gemm_arguments &arguments, int warp, int warps) {
    constexpr unsigned PER_LAUNCH = 1 << 12;
    tp_ulong share = blockIdx.x || warp ? 1 : PER_LAUNCH + 1 - gridDim.x * warps;
    tp_ulong count = lane() ? 0 : atomicAdd(&arguments.exchange->launches, share);
    return __shfl_sync(~0U, (unsigned)(count / PER_LAUNCH + 1) << 2, 0);
}
TP_INLINE unsigned next_tag(unsigned tag) { return tag & ~3U | (tag + 1) % 4; }

/* Statistic number NUMBER, which is folded in that PASS. */
template <class Fold, int NUMBER, int PASS> struct Statistic : Operand {
    static constexpr int ROWS = GROUP_M / 32; /* of a lane. Each of the four lanes that share them moves one */
    float values[ROWS];

    TP_METHOD static int members(const Patch &at) { return at.arguments.work.columns * CLUSTER_N; }
    TP_METHOD static volatile tp_ulong &word(const Patch &at, int member, unsigned tag) {
        int team = blockIdx.x / (members(at) * CLUSTER_M) * CLUSTER_M + blockIdx.x % CLUSTER_M;
        return at.arguments.exchange->words[team * members(at) + member][at.warp][tag % 2][NUMBER][lane()];
    }

    TP_METHOD void begin_columns(const Patch &at) {
#pragma unroll
        for (int j = 0; j < ROWS; j++)
            if (at.pass == PASS && at.across == 0) values[j] = Fold::identity();
    }
    TP_METHOD void add(const Patch &at, int i, float value) {
        float &into = values[at.row_number(i)];
        into = Fold::fold(into, value);
    }
    TP_METHOD void post(const Patch &at, unsigned tag) {
        if (at.pass != PASS) return;
        float own;
#pragma unroll
        for (int j = 0; j < ROWS; j++) {
            float value = folded_in_row<Fold>(values[j]);
            if (j == 0 || lane() % ROWS == j) own = value;
        }
        word(at, at.column / WIDTH, tag) = (tp_ulong)tag << 32 | tp_bits(own);
    }
    TP_METHOD void collect(const Patch &at, unsigned tag) {
        if (at.pass != PASS) return;
        float whole;
        spin([&] {
            bool posted = true;
            whole = Fold::identity();
#pragma unroll 4
            for (int member = 0; member < members(at); member++) {
                tp_ulong found = word(at, member, tag);
                posted &= found >> 32 == tag;
                whole = Fold::fold(whole, tp_float((unsigned)found));
            }
            return __all_sync(~0U, posted);
        });
#pragma unroll
        for (int j = 0; j < ROWS; j++) values[j] = __shfl_sync(~0U, whole, j, 4);
    }
};
