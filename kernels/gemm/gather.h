/* Loads an operand whose rows are picked by an index. Hopper's TMA cannot, so all the producer's threads copy 16 bytes
 * at a time, eight of them to each row of a stage, and swizzle as the TMA would. */
constexpr bool GATHERS = GATHERS_A || GATHERS_B;
constexpr int GATHERED_BYTES = GATHERS_A ? A_BYTES : GATHERS_B ? STAGE_BYTES - A_BYTES : 0;

struct Gather {
    static constexpr int ROWS = BY_ROWS ? TILE_M : 64, PANELS = GATHERED_BYTES / (ROWS * ROW_BYTES);
    /* Along k every stage has new rows. A row's eight threads then look up eight stages at once, and wait only once. */
    static constexpr int STAGES_FOUND = BY_ROWS ? 1 : 8;
    int rows[ROWS / 16]; /* of the source; negative for zeros */

    TP_METHOD static int own_row() { return threadIdx.x % 128 / 8; }

    /* Looks up the rows from `first` on. Those from `end` on are zeros. */
    TP_METHOD void find(const tp_gemm_arguments &arguments, int first, int end) {
        first += threadIdx.x % STAGES_FOUND * ROWS + own_row();
#pragma unroll
        for (int j = 0; j < ROWS / 16; j++)
            rows[j] = first + 16 * j < end ? __ldg((const int *)(arguments.gather.index + first + 16 * j)) : -1;
    }

    /* Copies a step's rows from `column` on, and arrives at the barrier when they have landed. */
    TP_METHOD void load(const tp_gemm_arguments &arguments, unsigned stage, int step, int column,
                        unsigned barrier) const {
        int chunk = threadIdx.x % 8, byte = column * (ROW_BYTES / TILE_K) + 16 * chunk;
        unsigned to = stage + (GATHERS_B ? A_BYTES : 0) + own_row() * ROW_BYTES + 16 * (chunk ^ own_row() % 8);
#pragma unroll
        for (int j = 0; j < ROWS / 16; j++) {
            int row = BY_ROWS ? rows[j] : __shfl_sync(~0U, rows[j], step % STAGES_FOUND, STAGES_FOUND);
            const char *from = arguments.gather.source + byte + (tp_ulong)(unsigned)row * arguments.gather.stride;
#pragma unroll
            for (int panel = 0; panel < PANELS; panel++) {
                bool inside = row >= 0 && byte + panel * ROW_BYTES < arguments.gather.width;
                asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(
                                 to + (panel * ROWS + 16 * j) * ROW_BYTES),
                             "l"(from + panel * ROW_BYTES), "r"(inside ? 16 : 0)
                             : "memory");
            }
        }
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
    }

    TP_METHOD static void finish() { asm volatile("cp.async.wait_all;" ::: "memory"); }
};
