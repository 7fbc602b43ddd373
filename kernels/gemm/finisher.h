/* The epilogue's loop. operands.h has the parts that it moves. */

/* Takes a warp's operands through its patches, down each column of patches and then across. The patches are numbered on
 * through all the PASSES. */
struct Finisher {
    const tp_gemm_arguments &arguments;
    int warp; /* of the consumer whose sums it takes */
    int row, column, group, end;
    unsigned parities; /* a bit for each input slot */
    unsigned tag;      /* of the tile's statistics */
    Epilogue epilogue;

    TP_METHOD Patch patch(int number, int offset = 0) const {
        int down = number % BLOCKS, across = number % PATCHES / BLOCKS * PATCH_N;
        return {arguments,
                row + 64 * down,
                column + across,
                down,
                across,
                number / PATCHES,
                SLOTS_AT + warp * WARP_BYTES + offset,
                group,
                end,
                warp};
    }
    TP_METHOD static int input_slot(int number) { return number % (STAGED_INPUTS ? INPUT_DEPTH : 1); }
    TP_METHOD Patch input_patch(int number) const { return patch(number, input_slot(number) * INPUT_SLOT_BYTES); }
    TP_METHOD Patch output_patch(int number) const {
        int slot = number % (STAGED_OUTPUTS ? OUTPUT_DEPTH : 1);
        return patch(number, INPUT_DEPTH * INPUT_SLOT_BYTES + slot * OUTPUT_SLOT_BYTES);
    }

    TP_METHOD void request(int number) {
        unsigned barrier = input_barrier(warp, input_slot(number));
        barrier_expect(barrier, INPUT_BYTES);
        Patch at = input_patch(number);
        TP_EACH_OPERAND(epilogue, request(at, barrier));
    }

    TP_METHOD void begin_kernel() {
        if (PASSES > 1) tag = first_tag(arguments, warp, WARPS);
    }

    /* Works out what does not change along the lane's rows. The first tile of a row stores such values. */
    template <int PASS> TP_METHOD void begin_rows() {
#pragma unroll
        for (int number = 0; number < 2 * BLOCKS; number++) {
            Patch at = patch(number / 2);
            bool stores = column == 0 && lane() % 4 == 0 && at.has_row(2 * number);
            epilogue.template begin_row<PASS>(arguments.args, number, min(at.row_of(2 * number), at.rows() - 1),
                                              stores);
        }
    }

    /* The product hides the wait for these, and for the first patches, which come to their slots. */
    TP_METHOD void begin(const Tiles &tiles, int tile) {
        tiles.locate(arguments, tile, cluster_rank(), row, column);
        group = tiles.group;
        end = tiles.result_end(arguments);
        row += tiles.result_row(arguments) + (PINGPONG ? 0 : warp / 4 * GROUP_M) + warp % 4 * 16;
        Patch first = patch(0);
        TP_EACH_OPERAND(epilogue, begin_tile(first));
        begin_rows<0>();
        if (STAGED_INPUTS && elected()) {
#pragma unroll
            for (int number = 0; number < INPUT_DEPTH; number++) request(number);
        }
        __syncwarp();
    }

    /* Brings the other patches to L2. Before the product would be too soon: its operands evict them. Narrow patches
     * go without, as they already keep the TMA busy. */
    TP_METHOD void prefetch() {
        if (STAGED_INPUTS && PATCH_N == 64 && elected()) {
#pragma unroll
            for (int number = INPUT_DEPTH; number < PATCHES; number++) {
                Patch at = patch(number);
                TP_EACH_OPERAND(epilogue, prefetch(at));
            }
        }
        __syncwarp();
    }

    TP_METHOD void read(int number) {
        if (STAGED_INPUTS) {
            barrier_wait(input_barrier(warp, input_slot(number)), parities >> input_slot(number) & 1);
            parities ^= 1 << input_slot(number);
        }
        Patch at = input_patch(number);
        TP_EACH_OPERAND(epilogue, read(at));
        if (!STAGED_INPUTS) return;
        copy_fence();
        __syncwarp();
        if (number + INPUT_DEPTH < PASSES * PATCHES && elected()) request(number + INPUT_DEPTH);
    }

    TP_METHOD void write(int number) {
        if (STAGED_OUTPUTS) {
            if (number % PATCHES == 0) stores_wait<0>();
            if (number % PATCHES >= OUTPUT_DEPTH) stores_wait<STAGED_OUTPUTS ? OUTPUT_DEPTH - 1 : 0>();
            __syncwarp();
        }
        Patch at = output_patch(number);
        TP_EACH_OPERAND(epilogue, write(at));
        if (!STAGED_OUTPUTS) return;
        copy_fence();
        __syncwarp();
        TP_EACH_OPERAND(epilogue, written(at));
        if (elected()) {
            TP_EACH_OPERAND(epilogue, send(at));
            stores_commit();
        }
        TP_EACH_OPERAND(epilogue, copy_out(at));
        if (GROUPED) __syncwarp();
    }

    /* The other sum that goes with sum j: that of a gate's second part, or of the swapped column. */
    TP_METHOD static int partner(int j) { return PARTS > 1 ? j + WIDTH / 2 : j ^ (SWAP + 1) / 2; }

    /* A template, because registers need constant indices and a compiler may decline to unroll so long a loop. */
    template <int NUMBER, class Source> TP_METHOD void finish_from(Source &sums) {
        Patch at = patch(NUMBER);
        if (NUMBER % BLOCKS == 0) TP_EACH_OPERAND(epilogue, begin_columns(at));
        read(NUMBER);
#pragma unroll
        for (int i = 0, j = at.across / 2; i < PATCH_SUMS; i++, j++)
            epilogue.template apply<NUMBER / PATCHES>(at, i, sums(at.down, j), sums(at.down, partner(j)));
        if constexpr (NUMBER / PATCHES == PASSES - 1) {
            write(NUMBER);
            if (NUMBER % BLOCKS == BLOCKS - 1) TP_EACH_OPERAND(epilogue, end_columns(at));
        } else if constexpr ((NUMBER + 1) % PATCHES == 0) {
            TP_EACH_OPERAND(epilogue, post(at, tag));
            TP_EACH_OPERAND(epilogue, collect(at, tag));
            begin_rows<NUMBER / PATCHES + 1>();
            sums.forget();
        }
        if constexpr (NUMBER + 1 < PASSES * PATCHES) finish_from<NUMBER + 1>(sums);
    }

    template <class Source> TP_METHOD void finish(Source sums) {
        prefetch();
        finish_from<0>(sums);
        tag = next_tag(tag);
        /* Column folds borrow the start of the slots, which is an output's if there is no input. */
        if (FOLDS_COLUMNS && STAGED_OUTPUTS && !STAGED_INPUTS) stores_wait<0>();
        __syncwarp();
        Patch first = patch(0);
        TP_EACH_OPERAND(epilogue, end_tile(first));
        __syncwarp(); /* as in post_partial */
    }

    TP_METHOD void end_kernel() {
        if (GROUPED) skip_row_blocks();
        if (STAGED_OUTPUTS) stores_wait<0>();
    }

    /* A group's tiles may not reach its last row block, which must then change no fold. */
    TP_METHOD void skip_row_blocks() {
        for (int number = blockIdx.x * WARPS + warp; number <= arguments.groups; number += gridDim.x * WARPS) {
            int first = Tiles::result_start(arguments, number), last = Tiles::result_start(arguments, number + 1);
            if (first / GROUP_M + (last - first + GROUP_M - 1) / GROUP_M <= last / GROUP_M)
                TP_EACH_OPERAND(epilogue, skip_row_block(patch(0), last / GROUP_M + number));
        }
    }
};
