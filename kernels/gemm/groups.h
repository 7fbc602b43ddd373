/* Which tile a worker takes next, and where it lies. Comes after operands.h.
 *
 * A grouped product has its groups' sizes on the device, so each role walks the groups as its tiles go by. Its stacked
 * operand or result is one tall matrix, and a tile never spans two groups: it may load past its group, but not store.
 *
 *   BY_ROWS   a group is rows of a and of the result, and has its own b. The rows past the last are one more group,
 *             which loads from outside both operands, where the TMA gives zeros.
 *   BY_DEPTH  a group is a run of k, and has its own result. The last step's rows past the group are cleared.
 *   BATCHED   a group has its own a, b and result, of one size. If it is SYMMETRIC, only the tiles up to the diagonal
 *             are computed, and each is also stored transposed.
 *
 * Tiles BY_DEPTH are as long as their groups, so they are shared out by their steps. A team of `work.split` workers
 * takes that many tiles of one group side by side, which find their operands in L2. All such rounds lie end to end,
 * and each team gets an equal share of the line:
 *
 *     | group 0 | group 0 | group 1                  | group 1                  | 2 | 2 |
 *     | team 0                   | team 1                   | team 2                    |
 *
 * A team that starts inside a round posts its partial sums for the team that began it, as in Stream-K. */
constexpr bool BY_ROWS = GROUPED & TP_GEMM_BY_ROWS, BY_DEPTH = GROUPED & TP_GEMM_BY_DEPTH;
constexpr bool BATCHED = GROUPED & TP_GEMM_BATCHED, SYMMETRIC = GROUPED & TP_GEMM_SYMMETRIC;
constexpr bool GATHERS_A = GROUPED & TP_GEMM_GATHERS_A, GATHERS_B = GROUPED & TP_GEMM_GATHERS_B;

constexpr int STORE_STEPS = 4;     /* about what a tile's epilogue costs */
constexpr int SHORTEST_SHARE = 32; /* that is worth a partial sum */

struct Tiles {
    bool whole_warp = true;             /* walks them together */
    int group = -1, start = 0, end = 0; /* its rows, or its k */
    int first_tile = 0, rows = 0;       /* of tiles */
    int share, at, round;               /* BY_DEPTH: a team's steps; where the round starts in ours; its first tile */

    /* The shuffle tells the compiler that all lanes agree, so that the main loop keeps to uniform registers. */
    TP_METHOD int end_of(const tp_gemm_arguments &arguments, int group) const {
        return whole_warp ? __shfl_sync(~0U, __ldg(arguments.ends + group), 0) : __ldg(arguments.ends + group);
    }

    /* A round's length on the line. Those of all groups add up with no walk, and none is less than its steps. */
    TP_METHOD static int length(int start, int end, int groups = 1) {
        return end / TILE_K - start / TILE_K + groups * STORE_STEPS;
    }

    /* Without promotion, only a step can zero the sums, so an empty group takes one. */
    TP_METHOD int steps() const { return max((end - start + TILE_K - 1) / TILE_K, PROMOTE ? 0 : 1); }

    /* Teams that wait for others are the last blocks of the grid, which start last. */
    TP_METHOD bool next_by_depth(const tp_gemm_arguments &arguments, int worker, tp_tile_piece &piece) {
        const tp_tile_schedule &work = arguments.work;
        if (group < 0) {
            int teams = work.workers / work.split, rounds = (work.whole + work.split - 1) / work.split;
            int line = rounds * length(0, end_of(arguments, arguments.groups - 1), arguments.groups);
            share = max((line + teams - 1) / teams, SHORTEST_SHARE);
            at = -(teams - 1 - worker / work.split) * share - length(0, 0);
            round = work.whole;
        }
        do {
            at += length(start, end);
            if (at >= share) return false;
            if ((round += work.split) >= work.whole) {
                if (++group == arguments.groups) return false;
                round = 0, start = end, end = end_of(arguments, group);
            }
            piece = {round + worker % work.split, max(-at, 0), 0, at < 0 ? worker : -1};
            piece.count = min(steps(), share - at) - piece.first;
        } while (piece.tile >= work.whole || (at < 0 && piece.count <= 0));
        return true;
    }

    /* A worker's piece number `index`, which must not fall from call to call; false once it has no more. */
    TP_METHOD bool next(const tp_gemm_arguments &arguments, int worker, int index, tp_tile_piece &piece) {
        const tp_tile_schedule &work = arguments.work;
        if (!GROUPED) return tp_tile_next(&work, STREAM_K, worker, index, &piece);
        if (BY_DEPTH) return next_by_depth(arguments, worker, piece);
        piece = {worker + index * work.workers, 0, work.steps, -1};
        if (BATCHED) {
            group = piece.tile / work.whole, first_tile = group * work.whole;
            return group < arguments.groups;
        }
        while (piece.tile >= first_tile + rows * work.columns) {
            if (++group > arguments.groups) return false;
            first_tile += rows * work.columns;
            start = end;
            end = group < arguments.groups ? end_of(arguments, group) : work.m;
            rows = (end - start + TILE_M * CLUSTER_M - 1) / (TILE_M * CLUSTER_M);
        }
        if (B_BLOCK_ROWS && is_rest(arguments)) piece.count = 0; /* it has no scales of b */
        return true;
    }

    /* The slot of partial sum number `index` of the tile that `worker` is finishing; negative once it has no more. */
    TP_METHOD int partial(const tp_gemm_arguments &arguments, int worker, int tile, int index) const {
        if (!BY_DEPTH) return tp_tile_partial(&arguments.work, tile, index);
        return (index + 1) * share < at + steps() ? worker - (index + 1) * arguments.work.split : -1;
    }

    /* The first row of a and column of b for the block of this rank in its cluster. */
    TP_METHOD void locate(const tp_gemm_arguments &arguments, int tile, int rank, int &row, int &column) const {
        tp_tile_schedule work = arguments.work;
        if (BY_ROWS) work.rows = rows;
        if (SYMMETRIC)
            tp_tile_locate_in_triangle(tile - first_tile, &row, &column);
        else
            tp_tile_locate(&work, tile - first_tile, &row, &column);
        row = (row * CLUSTER_M + rank % CLUSTER_M) * TILE_M + (BY_ROWS ? start : 0);
        column = (column * CLUSTER_N + rank / CLUSTER_M) * WIDTH;
    }

    /* Whether this is the rows past the last group. */
    TP_METHOD bool is_rest(const tp_gemm_arguments &arguments) const { return BY_ROWS && group == arguments.groups; }

    /* How much of k is the group's own, from the start of the piece. */
    TP_METHOD int depth(const tp_gemm_arguments &arguments, const tp_tile_piece &piece) const {
        return BY_DEPTH ? end - start - piece.first * TILE_K : arguments.k;
    }

    /* What the group adds to the row and k in a, to k and the column in b, and to the result's row; and that row's end.
     */
    TP_METHOD int a_row(const tp_gemm_arguments &arguments) const {
        return BATCHED && A_K_MAJOR ? group * arguments.a_pitch : 0;
    }
    TP_METHOD int a_k(const tp_gemm_arguments &arguments) const {
        if (BATCHED) return A_K_MAJOR ? 0 : group * arguments.a_pitch;
        return BY_DEPTH ? start : is_rest(arguments) ? arguments.work.steps * TILE_K : 0;
    }
    TP_METHOD int b_k(const tp_gemm_arguments &arguments) const {
        return BY_DEPTH ? start : GROUPED && !B_K_MAJOR ? group * arguments.b_pitch : 0;
    }
    TP_METHOD int b_column(const tp_gemm_arguments &arguments) const {
        return GROUPED && !BY_DEPTH && B_K_MAJOR ? group * arguments.b_pitch : 0;
    }
    TP_METHOD int result_row(const tp_gemm_arguments &arguments) const {
        return GROUPED & TP_GEMM_STACKS_RESULTS ? group * arguments.work.m : 0;
    }
    TP_METHOD int result_end(const tp_gemm_arguments &arguments) const {
        return BY_ROWS ? end : result_row(arguments) + arguments.work.m;
    }

    /* Where any group's rows of the result start. The rest comes after the last, and then the result's end. */
    TP_METHOD static int result_start(const tp_gemm_arguments &arguments, int group) {
        if (GROUPED & TP_GEMM_STACKS_RESULTS) return min(group, arguments.groups) * arguments.work.m;
        return group > arguments.groups ? arguments.work.m : group ? __ldg(arguments.ends + group - 1) : 0;
    }
};
