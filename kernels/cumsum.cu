/* Running sums along the middle of a contiguous (outer, length, inner) array of Element, added up as Wide. A line is
 * one (outer, inner) pair, cut into `chunks` of `span` elements. A block of 256 threads takes one chunk of several
 * lines, with `lanes` threads along each. With several chunks, a first launch without `out` leaves each one's total. */
enum { THREADS = 256, ITEMS = 8 };

struct Arguments {
    long long lines, length, inner, lanes, span, chunks;
    const Element *x;
    Element *out;
    Wide *totals; /* (lines, chunks) */
};

/* The sum of `value` over the earlier lanes of this thread's line; `total` gets that over all its lanes. */
static __device__ Wide sum_before(Wide value, int side_by_side, Wide &total) {
    __shared__ Wide sums[THREADS];
    const int thread = threadIdx.x;
    __syncthreads();
    sums[thread] = value;
    __syncthreads();
    for (int gap = side_by_side; gap < THREADS; gap *= 2) {
        if (thread >= gap) value += sums[thread - gap];
        __syncthreads();
        sums[thread] = value;
        __syncthreads();
    }
    total = sums[THREADS - side_by_side + thread % side_by_side];
    return thread >= side_by_side ? sums[thread - side_by_side] : 0;
}

extern "C" __global__ void __launch_bounds__(THREADS) cumsum(const Arguments w) {
    const int side_by_side = THREADS / (int)w.lanes, lane = threadIdx.x / side_by_side;
    const long long chunk = blockIdx.x % w.chunks;
    const long long line = blockIdx.x / w.chunks * side_by_side + threadIdx.x % side_by_side;
    const long long start = line / w.inner * w.length * w.inner + line % w.inner;
    const long long end = (chunk + 1) * w.span < w.length ? (chunk + 1) * w.span : w.length;
    const bool real = line < w.lines;

    Wide carried = 0;
    if (w.out && chunk) {
        Wide earlier = 0;
        for (long long i = lane; real && i < chunk; i += w.lanes) earlier += w.totals[line * w.chunks + i];
        sum_before(earlier, side_by_side, carried);
    }
    for (long long step = chunk * w.span; step < end; step += w.lanes * ITEMS) {
        const long long first = step + lane * ITEMS;
        Wide running[ITEMS], own = 0, total;
#pragma unroll
        for (int i = 0; i < ITEMS; i++) {
            if (real && first + i < end) own += w.x[start + (first + i) * w.inner];
            running[i] = own;
        }
        Wide before = carried + sum_before(own, side_by_side, total);
#pragma unroll
        for (int i = 0; i < ITEMS; i++)
            if (w.out && real && first + i < end) w.out[start + (first + i) * w.inner] = (Element)(before + running[i]);
        carried += total;
    }
    if (!w.out && real && !lane) w.totals[line * w.chunks + chunk] = carried;
}
