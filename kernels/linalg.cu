/* What the libraries' factorisations need around them, and a batched QR. Any grid of whole warps will do. `Element` is
 * float or double, and matrices are column-major. */

/* Copies `count` elements in all, as matrices of `size` that lie `stride` apart, to dense ones. If `side` is not 0, the
 * matrices are squares of that side, and are transposed. */
struct Copy {
    Element *target;
    const Element *source;
    long long count, size, stride, side;
};

extern "C" __global__ void copy_matrices(const Copy c) {
    long long step = (long long)gridDim.x * blockDim.x;
    for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < c.count; i += step) {
        long long at = i % c.size;
        c.target[i] = c.source[i / c.size * c.stride + (c.side ? at % c.side * c.side + at / c.side : at)];
    }
}

/* Lists the addresses of `count` matrices of one operand, and after them those of another. */
struct List {
    Element **addresses;
    long long count;
    Element *first;
    long long first_stride;
    Element *second;
    long long second_stride;
};

extern "C" __global__ void list_matrices(const List l) {
    long long step = (long long)gridDim.x * blockDim.x;
    for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < l.count; i += step) {
        l.addresses[i] = l.first + i * l.first_stride;
        l.addresses[l.count + i] = l.second + i * l.second_stride;
    }
}

/* ---- QR ---- */

enum { WARP = 32 };

template <typename Fold> __device__ Element across_warp(Element x, Fold fold) {
    for (int lanes = WARP / 2; lanes; lanes /= 2) x = fold(x, __shfl_xor_sync(~0U, x, lanes));
    return x;
}

__device__ Element warp_sum(Element x) {
    return across_warp(x, [](Element a, Element b) { return a + b; });
}

/* One warp finds the reflection I - tau v v^T that leaves only the first element of `x`, with LAPACK's signs. That
 * element replaces x[0], and v, whose first element is 1, the rest. Scaling keeps the squares from overflowing. */
__device__ Element make_reflection(Element *x, int length) {
    int lane = threadIdx.x % WARP;
    Element first = x[0], scale = 0, squares = 0;
    for (int i = 1 + lane; i < length; i += WARP) scale = fmax(scale, fabs(x[i]));
    scale = across_warp(scale, [](Element a, Element b) { return fmax(a, b); });
    if (scale == 0) scale = 1;
    for (int i = 1 + lane; i < length; i += WARP) squares += x[i] / scale * (x[i] / scale);
    squares = warp_sum(squares);
    if (squares == 0) return 0;
    Element kept = -copysign(hypot(first, scale * sqrt(squares)), first);
    for (int i = 1 + lane; i < length; i += WARP) x[i] /= first - kept;
    __syncwarp();
    if (lane == 0) x[0] = kept;
    return (kept - first) / kept;
}

/* Reflects `count` columns of `length` that lie `pitch` apart. Each warp takes whole columns. */
__device__ void reflect(const Element *v, Element tau, Element *columns, int count, int length, int pitch) {
    int lane = threadIdx.x % WARP;
    for (int c = threadIdx.x / WARP; c < count; c += blockDim.x / WARP) {
        Element *x = columns + c * pitch, along = 0;
        for (int i = lane; i < length; i += WARP) along += i ? v[i] * x[i] : x[i];
        along = tau * warp_sum(along);
        for (int i = lane; i < length; i += WARP) x[i] -= i ? along * v[i] : along;
    }
}

/* Leaves in each of `count` dense matrices `a` what LAPACK's geqrf does, and in `q` the first `q_cols` columns of Q.
 * A block takes one matrix at a time. */
struct Qr {
    Element *a, *tau, *q;
    long long count, rows, cols, q_cols;
};

extern "C" __global__ void __launch_bounds__(1024) householder_qr(const Qr job) {
    int m = job.rows, n = job.cols, k = min(m, n), q_cols = job.q_cols;
    for (long long matrix = blockIdx.x; matrix < job.count; matrix += gridDim.x) {
        Element *a = job.a + matrix * m * n, *tau = job.tau + matrix * k, *q = job.q + matrix * m * q_cols;
        for (int j = 0; j < k; j++) {
            Element *v = a + j * m + j;
            if (threadIdx.x < WARP) tau[j] = make_reflection(v, m - j);
            __syncthreads();
            reflect(v, tau[j], v + m, n - j - 1, m - j, m);
            __syncthreads();
        }
        for (int i = threadIdx.x; i < m * q_cols; i += blockDim.x) q[i] = i % m == i / m;
        for (int j = min(k, q_cols) - 1; j >= 0; j--) {
            __syncthreads();
            reflect(a + j * m + j, tau[j], q + j * m + j, q_cols - j, m - j, m);
        }
    }
}
