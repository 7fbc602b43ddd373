/* Which tile a worker takes next, and where it lies. Comes after operands.h.
 *
 * A grouped product has its groups' sizes on the device, so each role walks the groups as its tiles go by. Its stacked
 * operand or result is one tall matrix, and a tile never spans two groups: it may load past its group, but not store.
 *
 *   BY_ROWS   a group is rows of a and of the result, and has its own b. The rows past the last are one more group,
 *             which loads from outside both operands, where the TMA gives zeros.
 *   BY_DEPTH  a group is a run of k, and has its own result. The last step's rows past the group are cleared. */
constexpr bool BY_ROWS = GROUPED == TP_GEMM_BY_ROWS, BY_DEPTH = GROUPED == TP_GEMM_BY_DEPTH;

struct Tiles {
    int group = -1, start = 0, end = 0; /* its rows, or its k */
    int first_tile = 0, rows = 0;       /* of tiles */

    /* A worker's piece number `index`, which must not fall from call to call; false once it has no more. */
    TP_METHOD bool next(const tp_gemm_arguments &arguments, int worker, int index, tp_tile_piece &piece) {
        const tp_tile_schedule &work = arguments.work;
        if (!GROUPED) return tp_tile_next(&work, STREAM_K, worker, index, &piece);
        piece = {worker + index * work.workers, 0, work.steps, -1};
        while (piece.tile >= first_tile + rows * work.columns) {
            if (++group == arguments.groups + BY_ROWS) return false;
            first_tile += rows * work.columns;
            start = end;
            end = group < arguments.groups ? __ldg(arguments.ends + group) : work.m;
            rows = BY_ROWS ? (end - start + TILE_M * CLUSTER_M - 1) / (TILE_M * CLUSTER_M) : work.rows;
        }
        if (BY_DEPTH) piece.count = end > start ? (end - start + TILE_K - 1) / TILE_K : 1;
        return true;
    }

    /* The first row of a and column of b for the block of this rank in its cluster. */
    TP_METHOD void locate(const tp_gemm_arguments &arguments, int tile, int rank, int &row, int &column) const {
        tp_tile_schedule work = arguments.work;
        if (GROUPED) work.rows = rows;
        tp_tile_locate(&work, tile - first_tile, &row, &column);
        row = (row * CLUSTER_M + rank % CLUSTER_M) * TILE_M + (BY_ROWS ? start : 0);
        column = (column * CLUSTER_N + rank / CLUSTER_M) * WIDTH;
    }

    /* What the group adds to k in a, to k and the column in b, and to the result's row; and that row's end. */
    TP_METHOD int a_k(const tp_gemm_arguments &arguments) const {
        return BY_DEPTH ? start : BY_ROWS && group == arguments.groups ? arguments.work.steps * TILE_K : 0;
    }
    TP_METHOD int b_k(const tp_gemm_arguments &arguments) const {
        return BY_DEPTH ? start : BY_ROWS && !B_K_MAJOR ? group * arguments.k : 0;
    }
    TP_METHOD int b_column(const tp_gemm_arguments &arguments) const {
        return BY_ROWS && B_K_MAJOR ? group * arguments.work.n : 0;
    }
    TP_METHOD int result_row(const tp_gemm_arguments &arguments) const {
        return BY_DEPTH ? group * arguments.work.m : 0;
    }
    TP_METHOD int result_end(const tp_gemm_arguments &arguments) const {
        return BY_ROWS ? end : result_row(arguments) + arguments.work.m;
    }
};
