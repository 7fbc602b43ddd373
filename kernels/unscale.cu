/* Unscales pieces of gradients, one piece a block of THREADS threads. Comes after dtypes.h and the constants of
 * core/ops/precision/unscale_table.c.
 *
 * CHECK | WRITE multiplies and reports to `found_inf`. CHECK alone reports to the sticky `status`, and WRITE alone
 * then multiplies unless that is set. */

struct Piece {
    void *data;
    int count, dtype;
};

struct Arguments {
    tp_long work, piece_count;
    const Piece *pieces;
    float *found_inf;
    const float *inv_scale;
    tp_long *status;
};

/* Says whether this thread met a result that is not finite. */
template <typename Stored, typename Real, Real decode(Stored), Stored encode(Real)>
static __device__ bool unscale_piece(Piece piece, Real factor, bool write) {
    enum { LANES = 16 / sizeof(Stored), IN_FLIGHT = 4 };
    union Vector {
        int4 whole;
        Stored lanes[LANES];
    };
    bool fault = false;
    auto unscaled = [&](Stored x) {
        Stored y = encode(decode(x) * factor);
        fault |= decode(y) - decode(y) != 0;
        return y;
    };

    int vectors = (tp_ulong)piece.data % 16 ? 0 : piece.count / LANES;
    int4 *wide = (int4 *)piece.data;
    for (int first = threadIdx.x; first < vectors; first += IN_FLIGHT * THREADS) {
        Vector held[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            if (first + i * THREADS < vectors) held[i].whole = wide[first + i * THREADS];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            if (first + i * THREADS >= vectors) break;
#pragma unroll
            for (int lane = 0; lane < LANES; lane++) held[i].lanes[lane] = unscaled(held[i].lanes[lane]);
            if (write) wide[first + i * THREADS] = held[i].whole;
        }
    }
    Stored *narrow = (Stored *)piece.data;
    for (int i = vectors * LANES + threadIdx.x; i < piece.count; i += THREADS) {
        Stored y = unscaled(narrow[i]);
        if (write) narrow[i] = y;
    }
    return fault;
}

#define UNSCALE_AS(name, Real) unscale_piece<tp_##name, Real, tp_decode_##name, tp_encode_##name>(piece, factor, write)

extern "C" __global__ void __launch_bounds__(THREADS) unscale(Arguments arguments) {
    if (arguments.work == WRITE && *arguments.status) {
        if (blockIdx.x == 0 && threadIdx.x == 0) *arguments.found_inf = 1;
        return;
    }
    if (blockIdx.x >= arguments.piece_count) return;
    Piece piece = arguments.pieces[blockIdx.x];
    float factor = *arguments.inv_scale;
    bool write = arguments.work & WRITE;
    bool fault = piece.dtype == FLOAT32    ? UNSCALE_AS(float32, float)
                 : piece.dtype == BFLOAT16 ? UNSCALE_AS(bfloat16, float)
                 : piece.dtype == FLOAT16  ? UNSCALE_AS(float16, float)
                                           : UNSCALE_AS(float64, double);
    if (fault && write) *arguments.found_inf = 1;
    if (fault && !write) *arguments.status = 1;
}
