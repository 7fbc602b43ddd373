/* What the libraries' factorisations need around them. Any grid will do. `Element` is float or double. */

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
