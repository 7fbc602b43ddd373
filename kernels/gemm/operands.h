/* The parts that an epilogue is made of. An Operand moves one input or output between memory and the layout of the
 * sums.
 *
 * A warp finishes its rows of a tile patch by patch: 16 rows by PATCH_N columns, PATCH_SUMS elements a lane, numbered
 * as mma numbers them. The generated `struct Epilogue` has operands as members, which TP_EACH_OPERAND visits, and
 * `apply` to compute element i. With STAGED, matrices pass through the warp's own slots of shared memory and the copy
 * engine, so that warps seldom wait for one another; without, lanes read and write device memory themselves.
 *
 * A gated product has PARTS = 2: its result is read as two matrices side by side. A tile then holds the same WIDTH
 * columns of each, so that a gate and its value meet in one thread, and operands are as wide as one part. Unless SWAP
 * is 0, an element also reads the result at its column ^ SWAP, as rotary does. The same thread has that too.
 *
 * An operand finds its address in args[ARG] and, if it has rows, their stride in elements in args[ARG + 1]. PAIRED says
 * that n and all such strides are even, and the addresses aligned to two elements.
 *
 * Loops count with an index. The compiler may fail to unroll one over a range, and then keeps every operand in memory.
 */
#include "dtypes.h"

#include "arguments.h"
#include "pairs.cuh"
#include "tile/barrier.h"
#include "tile/tma.h"
#include "tile/wgmma.h"

constexpr int PATCH_SUMS = PATCH_N / 2, PATCH_PAIRS = PATCH_N / 4, WIDTH = TILE_N / PARTS;
constexpr bool TRANSPOSES_A = TILE_K == 128 && !A_K_MAJOR; /* see transpose.h */

extern __shared__ __align__(1024) char shared[];

TP_INLINE unsigned shared_address(int offset) { return (unsigned)__cvta_generic_to_shared(shared) + offset; }

/* Where a warp is working. */
struct Patch {
    const tp_gemm_arguments &arguments;
    int row, column; /* of its first element */
    int down;        /* its block of 64 rows within the warpgroup's */
    int across;      /* its first column within the tile */
    int pass;        /* over the tile; see statistics.h */
    int slot;        /* the offset in shared memory of the inputs or outputs being moved */
    int group, end;  /* of a grouped product, and the end of that group's rows */
    int warp;        /* of the consumers */

    /* The row of the patch that is row `number` of mma's. */
    TP_METHOD static int true_row(int number) { return TRANSPOSES_A ? number % 8 * 2 + number / 8 : number; }
    TP_METHOD static int lane_row(int i) { return true_row(lane() / 4 + i / 2 % 2 * 8); }
    TP_METHOD static int lane_column(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }
    TP_METHOD int row_of(int i) const { return row + lane_row(i); }
    TP_METHOD int column_of(int i) const { return column + lane_column(i); }
    /* Which of the lane's rows of the tile has element i. */
    TP_METHOD int row_number(int i) const { return 2 * down + i / 2 % 2; }
    TP_METHOD int rows() const { return GROUPED ? end : arguments.work.m; }
    TP_METHOD int columns() const { return arguments.work.n / PARTS; }
    TP_METHOD bool has_row(int i) const { return row_of(i) < rows(); }
    /* Whether the TMA, which clips only at the matrix's edge, would store past the group. */
    TP_METHOD bool overruns() const { return GROUPED && row + 16 > end; }
    TP_METHOD int top() const { return row - warp % 4 * 16; } /* of the warpgroup's patches */
    /* The warpgroup's row of partial results. Groups start anywhere, so each has one more than its share. */
    TP_METHOD tp_long row_block() const { return top() / GROUP_M + (GROUPED ? group : 0); }
    TP_METHOD bool has(int i) const { return has_row(i) && column_of(i) < columns(); }
    /* Shares out the patch's elements that are inside. It is seldom run, so its code is kept short. */
    template <class Task> TP_METHOD void each_element(Task task) const {
#pragma unroll 1
        for (int i = lane(); i < min(rows() - row, 16) * PATCH_N; i += 32)
            if (column + i % PATCH_N < columns()) task(i / PATCH_N, i % PATCH_N);
    }
    template <class T> TP_METHOD T *address(int arg, int i) const {
        return (T *)arguments.args[arg] + row_of(i) * arguments.args[arg + 1] + column_of(i);
    }
};

/* Every event in an operand's life, in order. Those that take an mbarrier, and `send`, run in one lane. */
struct Operand {
    TP_METHOD void begin_tile(const Patch &) {}
    TP_METHOD void request(const Patch &, unsigned) {}
    TP_METHOD void prefetch(const Patch &) {}
    TP_METHOD void begin_columns(const Patch &) {}
    TP_METHOD void read(const Patch &) {}
    TP_METHOD void write(const Patch &) {}
    TP_METHOD void written(const Patch &) {} /* to a slot, and fenced */
    TP_METHOD void send(const Patch &) {}
    TP_METHOD void copy_out(const Patch &) {} /* by the whole warp, what the TMA cannot send */
    TP_METHOD void end_columns(const Patch &) {}
    TP_METHOD void post(const Patch &, unsigned) {} /* after each pass but the last */
    TP_METHOD void collect(const Patch &, unsigned) {}
    TP_METHOD void end_tile(const Patch &) {}
    TP_METHOD void skip_row_block(const Patch &, tp_long) {} /* that no tile of a grouped product writes */
};

/* ---- Two neighbouring elements, as bits ---- */

template <int BYTES> struct Bits;
template <> struct Bits<1> {
    using One = unsigned char;
    using Two = unsigned short;
};
template <> struct Bits<2> {
    using One = unsigned short;
    using Two = unsigned;
};
template <> struct Bits<4> {
    using One = unsigned;
    using Two = tp_ulong;
};

template <class T> struct Pairs : Bits<sizeof(T)> {
    using typename Bits<sizeof(T)>::One;
    using typename Bits<sizeof(T)>::Two;
    static constexpr int BITS = 8 * sizeof(T), ROW_BYTES = PATCH_N * sizeof(T);
    static constexpr bool REAL = (T)0.5 != 0;

    TP_METHOD static One bits(T x) { return REAL ? tp_bits(x) : (One)x; }
    TP_METHOD static Two join(One low, One high) { return low | (Two)high << BITS; }
    TP_METHOD static T half(Two pair, int i) {
        One one = (One)(i % 2 ? pair >> BITS : pair);
        return REAL ? (T)tp_float(one) : (T)one;
    }

    TP_METHOD static Two load(const One *at, bool first, bool second) {
        if (PAIRED) return first ? *(const Two *)at : 0;
        return join(first ? at[0] : 0, second ? at[1] : 0);
    }
    TP_METHOD static void store(One *at, Two pair, bool first, bool second) {
        if (PAIRED && first) *(Two *)at = pair;
        if (!PAIRED && first) at[0] = (One)pair;
        if (!PAIRED && second) at[1] = (One)(pair >> BITS);
    }

    /* A slot is swizzled over the width of its rows: 32, 64 or 128 bytes. */
    TP_METHOD static int swizzled(int row, int column) {
        return row * ROW_BYTES + (column * (int)sizeof(T) ^ (row * ROW_BYTES >> 7 & (ROW_BYTES / 16 - 1)) << 4);
    }
    TP_METHOD static Two &staged(int slot, int pair) {
        return *(Two *)(shared + slot + swizzled(Patch::lane_row(2 * pair), Patch::lane_column(2 * pair)));
    }
    /* The row that this lane names when the warp moves `pair` and the three after it as matrices. */
    TP_METHOD static unsigned matrix_row(int slot, int pair) {
        return shared_address(slot + swizzled(Patch::true_row(lane() % 16), 4 * pair + lane() / 16 * 8));
    }
};

/* ---- Inputs ---- */

/* An (m, n) matrix, or a table that repeats after so many ROWS or COLUMNS, where those are not 0. MAP is its tensor
 * map, and OFFSET its place in a slot. */
template <class T, int ARG, int MAP, int OFFSET, unsigned ROWS, unsigned COLUMNS> struct Input : Operand, Pairs<T> {
    using P = Pairs<T>;
    typename P::Two pairs[PATCH_PAIRS];

    TP_METHOD static Patch in_memory(Patch at) {
        if constexpr (ROWS) at.row %= ROWS;
        if constexpr (COLUMNS) at.column %= COLUMNS;
        return at;
    }
    TP_METHOD void prefetch(const Patch &at) {
        if (!COLUMNS) box_prefetch(at.arguments.maps[MAP], at.column, in_memory(at).row);
    }
    TP_METHOD void request(const Patch &at, unsigned barrier) {
        Patch from = in_memory(at);
        box_load(shared_address(at.slot + OFFSET), at.arguments.maps[MAP], from.column, from.row, barrier);
    }
    TP_METHOD void read(const Patch &at) {
#pragma unroll
        for (int p = 0; p < PATCH_PAIRS; p++) {
            if constexpr (!STAGED)
                pairs[p] = P::load(in_memory(at).template address<typename P::One>(ARG, 2 * p), at.has(2 * p),
                                   at.has(2 * p + 1));
            else if constexpr (sizeof(T) != 2)
                pairs[p] = P::staged(at.slot + OFFSET, p);
            else if (p % 4 == 0)
                matrices_load(pairs + p, P::matrix_row(at.slot + OFFSET, p));
        }
    }
    TP_METHOD T operator[](int i) const { return P::half(pairs[i / 2], i); }
};

/* An (n) vector. The warp holds the tile's share of it from before the product, spread over its lanes. */
template <class T, int ARG> struct Vector : Operand, Pairs<T> {
    using P = Pairs<T>;
    typename P::Two held[(WIDTH + 63) / 64], pairs[PATCH_N / 8];

    TP_METHOD void begin_tile(const Patch &at) {
#pragma unroll
        for (int j = 0; 64 * j < WIDTH; j++) {
            int column = at.column + 64 * j + 2 * lane(), n = at.columns();
            held[j] = P::load((const typename P::One *)at.arguments.args[ARG] + column, column < n, column + 1 < n);
        }
    }
    /* The lane's pair of the eight columns that start at this one of the tile. */
    TP_METHOD typename P::Two pair_of(int column) const {
        return __shfl_sync(~0U, held[column / 64] + 0U, column % 64 / 2 + lane() % 4);
    }
    TP_METHOD void begin_columns(const Patch &at) {
#pragma unroll
        for (int j = 0; j < PATCH_N / 8; j++) pairs[j] = pair_of(at.across + 8 * j);
    }
    TP_METHOD T operator[](int i) const { return P::half(pairs[i / 4], i); }
    TP_METHOD T swapped(const Patch &at, int i) const {
        return SWAP == 1 ? (*this)[i ^ 1] : P::half(pair_of(at.across + i / 4 * 8 ^ SWAP), i);
    }
};

/* ---- Outputs ---- */

/* How an output's values become bits. The 16-bit floats round two at a time; the rest come already encoded. */
template <class T> struct Encoded : Pairs<T> {
    using Value = T;
    TP_METHOD static auto pack(T low, T high) { return Pairs<T>::join(Pairs<T>::bits(low), Pairs<T>::bits(high)); }
};
template <bool BRAIN> struct Rounded : Pairs<unsigned short> {
    using Value = float;
    TP_METHOD static unsigned pack(float low, float high) {
        unsigned pair;
        if (BRAIN) TP_ROUND_PAIR("bf16", pair, low, high);
        if (!BRAIN) TP_ROUND_PAIR("f16", pair, low, high);
        return pair;
    }
    TP_METHOD static float unpack(unsigned pair, int i) {
        return BRAIN ? tp_float(i % 2 ? pair & 0xFFFF0000 : pair << 16) : tp_decode_float16(half(pair, i));
    }
    /* The paired instruction runs at several times the rate of the single one. */
    TP_METHOD static float round(float x) {
        return BRAIN ? tp_float(pack(0, x)) : tp_decode_float16((tp_float16)pack(x, 0));
    }
};

using Product = Rounded<BFLOAT16_RESULT>; /* if the result has 16 bits */

/* An (m, n) matrix. */
template <class P, int ARG, int MAP, int OFFSET> struct Output : Operand {
    typename P::Value low;
    typename P::Two pairs[PATCH_PAIRS];

    TP_METHOD void set(int i, typename P::Value value) {
        if (i % 2) pairs[i / 2] = P::pack(low, value);
        low = value;
    }
    TP_METHOD void write(const Patch &at) {
#pragma unroll
        for (int p = 0; p < PATCH_PAIRS; p++) {
            if constexpr (!STAGED)
                P::store(at.address<typename P::One>(ARG, 2 * p), pairs[p], at.has(2 * p), at.has(2 * p + 1));
            else if constexpr (P::BITS != 16)
                P::staged(at.slot + OFFSET, p) = pairs[p];
            else if (p % 4 == 0)
                matrices_store(P::matrix_row(at.slot + OFFSET, p), pairs + p);
        }
    }
    TP_METHOD void send(const Patch &at) {
        if (!at.overruns()) box_store(at.arguments.maps[MAP], at.column, at.row, shared_address(at.slot + OFFSET));
    }
    TP_METHOD void copy_out(const Patch &at) {
        using One = typename P::One;
        if (!at.overruns()) return;
        at.each_element([&](int row, int column) {
            ((One *)at.arguments.args[ARG])[(at.row + row) * at.arguments.args[ARG + 1] + at.column + column] =
                *(One *)(shared + at.slot + OFFSET + P::swizzled(row, column));
        });
    }
};

/* An (n, m) matrix of bytes, such as the copy of an FP8 tensor that a weight's gradient reads. A warp's 16 bytes of a
 * column would be half a sector, so the warpgroup's patches go together: each warp's slot takes a quarter of their
 * columns, in swizzled rows of 64 bytes. */
template <int ARG, int MAP, int OFFSET> struct Transposed : Operand {
    static constexpr int QUARTER = PATCH_N / 4;
    unsigned fours[PATCH_SUMS / 4]; /* two columns, each with its two rows side by side */

    TP_METHOD static int shift(int i) { return i % 2 * 16 + i / 2 % 2 * 8; }
    TP_METHOD void set(int i, unsigned char value) { fours[i / 4] = (i % 4 ? fours[i / 4] : 0) | value << shift(i); }
    /* The TMA stores from multiples of 16 bytes and clips only at the matrix's edge, and a group lies anywhere. */
    TP_METHOD static bool is_copied(const Patch &at) { return GROUPED && (at.top() + 64 > at.end || at.row % 16); }
    /* Where the warp's 16 bytes of a column are. */
    TP_METHOD static char *staged(const Patch &at, int column) {
        int own = at.warp % 4, slot = at.slot + (column / QUARTER - own) * WARP_BYTES + OFFSET;
        return shared + slot + column % QUARTER * 64 + (own ^ column / 2 % 4) * 16;
    }
    TP_METHOD void write(const Patch &at) {
        if (!STAGED) {
            char *start = (char *)at.arguments.args[ARG];
#pragma unroll
            for (int i = 0; i < PATCH_SUMS; i++)
                if (at.has(i))
                    start[at.column_of(i) * at.arguments.args[ARG + 1] + at.row_of(i)] = fours[i / 4] >> shift(i);
            return;
        }
        warpgroup_sync(at.warp / 4);
#pragma unroll
        for (int j = 0; j < PATCH_SUMS / 4; j++) {
            /* The lane now has one column: mma's rows 2 q, 2 q + 8, 2 q + 1 and 2 q + 9, where q is lane % 4. */
            unsigned four = tp_transpose_matrix(fours[j]);
            char *column = staged(at, 8 * j + lane() / 4);
            auto *to = (unsigned short *)column + lane() % 4;
            if (TRANSPOSES_A)
                ((unsigned *)column)[lane() % 4] = four;
            else
                to[0] = __byte_perm(four, 0, 0x20), to[4] = __byte_perm(four, 0, 0x31);
        }
    }
    TP_METHOD void written(const Patch &at) { warpgroup_sync(at.warp / 4); }
    TP_METHOD void send(const Patch &at) {
        if (!is_copied(at))
            box_store(at.arguments.maps[MAP], at.top(), at.column + at.warp % 4 * QUARTER,
                      shared_address(at.slot + OFFSET));
    }
    TP_METHOD void copy_out(const Patch &at) {
        if (!is_copied(at)) return;
        at.each_element([&](int row, int column) {
            ((char *)at.arguments.args[ARG])[(at.column + column) * at.arguments.args[ARG + 1] + at.row + row] =
                staged(at, column)[row];
        });
        __syncwarp();
        warpgroup_sync(at.warp / 4);
    }
};

/* A symmetric matrix of 16 bits, which is also stored transposed, through the next map and the next part of the slot.
 * That has a row of 32 bytes, swizzled, for each column of the patch. A tile below the diagonal has all its columns, so
 * only its rows need clipping, and the TMA does that. */
template <class P, int ARG, int MAP, int OFFSET> struct Mirrored : Output<P, ARG, MAP, OFFSET> {
    using Plain = Output<P, ARG, MAP, OFFSET>;

    TP_METHOD static unsigned mirror(const Patch &at) { return shared_address(at.slot + OFFSET + 16 * P::ROW_BYTES); }
    TP_METHOD void write(const Patch &at) {
        Plain::write(at);
#pragma unroll
        for (int p = 0; p < PATCH_PAIRS; p += 4) {
            int column = 4 * p + lane() / 16 * 8 + lane() % 8, half = (lane() / 8 ^ column / 4) % 2;
            matrices_store_transposed(mirror(at) + 32 * column + 16 * half, this->pairs + p);
        }
    }
    TP_METHOD void send(const Patch &at) {
        Plain::send(at);
        int top = at.group * at.arguments.work.m;
        if (at.row - top >= at.column - at.across + TILE_N)
            box_store(at.arguments.maps[MAP + 1], at.row - top, top + at.column, mirror(at));
    }
};

/* ---- Side outputs. A later kernel finishes them. ----
 * `Fold` has `identity()`, `fold(a, b)` and `rounded(a)`, on floats. The last is for a rounding that was put off. */

/* Folds the values of the four lanes that share a row. */
template <class Fold> TP_INLINE float folded_in_row(float value) {
    value = Fold::fold(value, __shfl_xor_sync(~0U, value, 1));
    return Fold::fold(value, __shfl_xor_sync(~0U, value, 2));
}

/* Folds each column over a warpgroup's rows, into its `row_block` of a float32 matrix of n columns. */
template <class Fold, int ARG> struct Columns : Operand {
    static constexpr int KEPT = PATCH_N / 32;
    float running[PATCH_N / 4], kept[WIDTH / 32];

    TP_METHOD void begin_columns(const Patch &) {
#pragma unroll
        for (int j = 0; j < PATCH_N / 4; j++) running[j] = Fold::identity();
    }
    TP_METHOD void add(const Patch &at, int i, float value) {
        float &into = running[i / 4 * 2 + i % 2];
        if (at.has_row(i)) into = Fold::fold(into, value);
    }
    /* Eight lanes share each column. In each round a lane hands over half of its columns and folds the other half. */
    template <int BIT, int HALF> TP_METHOD void exchange() {
        bool upper = lane() & BIT;
#pragma unroll
        for (int j = 0; j < HALF; j++) {
            float low = running[j], high = running[j + HALF];
            running[j] = Fold::fold(upper ? high : low, __shfl_xor_sync(~0U, upper ? low : high, BIT));
        }
    }
    TP_METHOD void end_columns(const Patch &at) {
        exchange<16, 4 * KEPT>();
        exchange<8, 2 * KEPT>();
        exchange<4, KEPT>();
#pragma unroll
        for (int j = 0; j < KEPT; j++) kept[at.across / 32 + j] = running[j];
    }
    /* The four warps meet in their slots, which lie WARP_BYTES apart and are idle by now. */
    TP_METHOD void end_tile(const Patch &at) {
        int group = at.warp / 4, warp = at.warp % 4;
        float *mine = (float *)(shared + at.slot), *first = mine - warp * (WARP_BYTES / 4);
#pragma unroll
        for (int j = 0; j < WIDTH / 32; j++) {
            int index = lane() / 4 * KEPT + j % KEPT;
            mine[j / KEPT * PATCH_N + Patch::lane_column(index / 2 * 4 + index % 2)] = kept[j];
        }
        warpgroup_sync(group);
        float *partial = (float *)at.arguments.args[ARG] + at.row_block() * at.columns() + at.column;
#pragma unroll
        for (int from = 0; from < WIDTH; from += 128) {
            int column = from + 32 * warp + lane();
            if (column >= WIDTH || at.column + column >= at.columns() || at.top() >= at.rows()) continue;
            float value = first[column];
#pragma unroll
            for (int other = 1; other < 4; other++) value = Fold::fold(value, first[other * (WARP_BYTES / 4) + column]);
            partial[column] = Fold::rounded(value);
        }
        copy_fence();
        warpgroup_sync(group);
    }
    TP_METHOD void skip_row_block(const Patch &at, tp_long block) {
        float *partial = (float *)at.arguments.args[ARG] + block * at.columns();
        for (int column = lane(); column < at.columns(); column += 32) partial[column] = Fold::identity();
    }
};

/* Folds each warp's part of a tile, into a float32 matrix with the rows of Columns and four columns for each tile.
 * The epilogue adds no column past the edge. */
template <class Fold, int ARG> struct Total : Operand {
    float running, of_rows[2];

    TP_METHOD static int width(const Patch &at) { return (at.columns() + WIDTH - 1) / WIDTH * 4; }
    TP_METHOD void begin_columns(const Patch &at) {
        if (at.across == 0) running = Fold::identity();
    }
    TP_METHOD void read(const Patch &) { of_rows[0] = of_rows[1] = Fold::identity(); }
    TP_METHOD void add(const Patch &, int i, float value) {
        of_rows[i / 2 % 2] = Fold::fold(of_rows[i / 2 % 2], value);
    }
    TP_METHOD void write(const Patch &at) {
#pragma unroll
        for (int row = 0; row < 2; row++)
            if (at.has_row(2 * row)) running = Fold::fold(running, of_rows[row]);
        asm volatile("" : "+f"(running)); /* or the compiler holds every value until the tile's end */
    }
    TP_METHOD void end_tile(const Patch &at) {
#pragma unroll
        for (int bit = 16; bit; bit /= 2) running = Fold::fold(running, __shfl_xor_sync(~0U, running, bit));
        float *partial = (float *)at.arguments.args[ARG] + at.row_block() * width(at);
        if (lane() == 0 && at.top() < at.rows() && at.column < at.columns())
            partial[at.column / WIDTH * 4 + at.warp % 4] = Fold::rounded(running);
    }
    TP_METHOD void skip_row_block(const Patch &at, tp_long block) {
        float *partial = (float *)at.arguments.args[ARG] + block * width(at);
        for (int column = lane(); column < width(at); column += 32) partial[column] = Fold::identity();
    }
};

/* Folds each row, or unless RUN is 0 each run of so many columns in it, in pieces of PIECE columns. Row j of a float32
 * matrix takes piece j of them all. The epilogue adds no column past the edge. */
template <class Fold, int ARG> struct Rows : Operand {
    float running[GROUP_M / 32];

    TP_METHOD void begin_columns(const Patch &at) {
#pragma unroll
        for (int j = 0; j < GROUP_M / 32; j++)
            if (at.across % PIECE == 0) running[j] = Fold::identity();
    }
    TP_METHOD void add(const Patch &at, int i, float value) {
        float &into = running[at.row_number(i)];
        into = Fold::fold(into, value);
    }
    TP_METHOD void end_columns(const Patch &at) {
        if ((at.across + PATCH_N) % PIECE) return;
        unsigned first = at.column + PATCH_N - PIECE, run = RUN ? RUN : at.columns(),
                 runs = RUN ? at.columns() / run : 1;
        tp_long height = at.arguments.work.m * (GROUPED & TP_GEMM_STACKS_RESULTS ? at.arguments.groups : 1);
        float *partial = (float *)at.arguments.args[ARG] + (RUN ? first % run : first) / PIECE * height * runs;
#pragma unroll
        for (int j = 0; j < GROUP_M / 32; j++) {
            float value = folded_in_row<Fold>(running[j]);
            int row = at.row_of(2 * j) + (j / 2 - at.down) * 64;
            if (lane() % 4 == 0 && row < at.rows() && first < at.columns())
                partial[RUN ? (tp_long)row * runs + first / run : row] = Fold::rounded(value);
        }
    }
};
