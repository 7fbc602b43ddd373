/* A few rows x (m, k) times the transpose of a matrix (n, k), which is read once at the speed of memory.
 *
 * A block takes 8 of the matrix's rows, and its warps share out k, in chunks of 8 items. A sum is the same in any order
 * of k, so a lane loads 16 bytes of a row and hands them to the tensor cores as they lie: its words 0 and 2 count as
 * row g there, and its words 1 and 3 as row g + 8. The rows of x are the other operand's columns.
 *
 * A constant matrix is on its way into registers while earlier kernels still compute x.
 *
 * The source first defines TP_ELEMENT, TP_ENCODE, TP_DECODE, WARPS; ROWS, which is m; and RAGGED, unless
 * the warps' chunks divide k. */
#include "decode/mma.cuh"

constexpr int ITEMS = 8, ITEM = TP_MATVEC_CHUNK / ITEMS, STRIDE = WARPS * TP_MATVEC_CHUNK;

/* A lane's part of a chunk, with zeros past the `left` elements that the row still has. It is the first to leave L2. */
TP_INLINE void load_chunk(uint4 (&items)[ITEMS], const unsigned short *from, int left) {
    tp_ulong policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    TP_UNROLL for (int i = 0; i < ITEMS; i++) {
        items[i] = {};
        if (!RAGGED || i * ITEM < left)
            asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                         : "=r"(items[i].x), "=r"(items[i].y), "=r"(items[i].z), "=r"(items[i].w)
                         : "l"(from + i * ITEM), "l"(policy));
    }
}

/* A warp's chunk of x passes through shared memory, so that it takes one load a row and few registers. */
TP_INLINE void multiply_chunk(float (&sums)[2][4], const uint4 (&items)[ITEMS], const tp_matvec_arguments &arguments,
                              int start) {
    __shared__ uint4 staged[WARPS][ROWS][32 + 4]; /* neighbouring rows lie in other banks */
    const int lane = threadIdx.x % 32, at = start + 8 * lane;
    TP_UNROLL for (int r = 0; r < ROWS; r++) {
        const uint4 x =
            !RAGGED || at < arguments.k ? *(const uint4 *)(arguments.x + r * arguments.x_stride + at) : uint4{};
        staged[threadIdx.x / 32][r][lane] = {x.x, x.z, x.y, x.w};
    }
    __syncwarp();
    TP_UNROLL for (int i = 0; i < ITEMS; i++) {
        const uint4 x = staged[threadIdx.x / 32][min(lane / 4, ROWS - 1)][4 * i + lane % 4];
        tp_mma(sums[0], items[i], {x.x, x.y});
        tp_mma(sums[1], items[i], {x.z, x.w});
    }
    __syncwarp();
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 32 / WARPS) matvec(const tp_matvec_arguments arguments) {
    const int warp = threadIdx.x / 32, row = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
    const int start = warp * TP_MATVEC_CHUNK, mine = start + 8 * quarter;
    const int n = arguments.n, k = arguments.k, first = blockIdx.x * TP_MATVEC_ROWS;
    const unsigned short *weights = arguments.matrix + min(first + row, n - 1) * arguments.matrix_stride + mine;

    tp_start_next_kernel();
    if (!arguments.constant) tp_await_last_kernel();
    uint4 items[ITEMS];
    load_chunk(items, weights, k - mine);
    if (arguments.constant) tp_await_last_kernel();

    float sums[2][4] = {};
    multiply_chunk(sums, items, arguments, start);
#pragma unroll 1
    for (int done = STRIDE; done < k; done += STRIDE) {
        load_chunk(items, weights + done, k - mine - done);
        multiply_chunk(sums, items, arguments, start + done);
    }

    __shared__ float parts[WARPS][ROWS][TP_MATVEC_ROWS];
    TP_UNROLL for (int c = 0; c < 2; c++) {
        if (2 * quarter + c < ROWS) parts[warp][2 * quarter + c][row] = sums[0][c] + sums[1][2 + c];
    }
    __syncthreads();
    const int result_row = threadIdx.x / TP_MATVEC_ROWS, column = first + threadIdx.x % TP_MATVEC_ROWS;
    if (result_row >= ROWS || column >= n) return;
    float total = 0;
    TP_UNROLL for (int i = 0; i < WARPS; i++) total += parts[i][result_row][column - first];
    if (arguments.bias) total += TP_DECODE(arguments.bias[column]);
    arguments.result[(tp_long)result_row * n + column] = TP_ENCODE(total);
}
