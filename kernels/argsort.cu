/* A stable sort of each row of a contiguous (rows, cols) array of Element, in blocks of 256 threads. Wide is double or
 * long long. The first launch sorts runs of `width`, a power of two up to TILE, with a block for each TILE of them.
 * Each later launch merges pairs of runs, with a thread for each element. */
enum { THREADS = 256, TILE = 4 * THREADS };

typedef unsigned long long Key;

struct Words {
    long long rows, cols, width, descending;
    const void *source;                /* Elements at first, then Keys */
    const long long *source_positions; /* null at first */
    Key *keys;                         /* null if no merge follows */
    long long *positions;
};

/* Keys compare as unsigned numbers. NaN is the largest, and the two zeros are equal. */
static __device__ Key key_of(long long value) { return (Key)value ^ 1ULL << 63; }
static __device__ Key key_of(double value) {
    if (value != value) return ~0ULL;
    Key bits = __double_as_longlong(value == 0 ? 0.0 : value);
    return bits >> 63 ? ~bits : bits | 1ULL << 63;
}

/* A bitonic network on (key, place in the tile). Places are distinct, which makes it stable and keeps padding last. */
static __device__ void sort_runs(const Words &w) {
    __shared__ Key keys[TILE];
    __shared__ short places[TILE];
    const int width = (int)w.width;
    const long long padded = (w.cols + width - 1) / width * width, first = (long long)blockIdx.x * TILE;
    for (int i = threadIdx.x; i < TILE; i += THREADS) {
        long long row = (first + i) / padded, col = (first + i) % padded;
        Key key = ~0ULL;
        if (row < w.rows && col < w.cols) {
            key = key_of((Wide)((const Element *)w.source)[row * w.cols + col]);
            if (w.descending) key = ~key;
        }
        keys[i] = key;
        places[i] = (short)i;
    }
    __syncthreads();
    for (int size = 2; size <= width; size *= 2) {
        for (int gap = size / 2; gap; gap /= 2) {
            for (int pair = threadIdx.x; pair < TILE / 2; pair += THREADS) {
                int low = 2 * pair - (pair & (gap - 1)), high = gap == size / 2 ? low ^ (size - 1) : low + gap;
                Key a = keys[low], b = keys[high];
                short i = places[low], j = places[high];
                if (a < b || (a == b && i < j)) continue;
                keys[low] = b, keys[high] = a;
                places[low] = j, places[high] = i;
            }
            __syncthreads();
        }
    }
    for (int i = threadIdx.x; i < TILE; i += THREADS) {
        long long row = (first + i) / padded, col = (first + i) % padded;
        if (row >= w.rows || col >= w.cols) continue;
        w.positions[row * w.cols + col] = col + places[i] - i;
        if (w.keys) w.keys[row * w.cols + col] = keys[i];
    }
}

/* An element's place is its place in its own run plus the count of those in the other run that go before it. */
static __device__ void merge_runs(const Words &w) {
    long long at = (long long)blockIdx.x * THREADS + threadIdx.x;
    if (at >= w.rows * w.cols) return;
    long long col = at % w.cols, own = col & -w.width, other = own ^ w.width;
    const Key *row = (const Key *)w.source + (at - col), key = row[col];
    long long low = other, high = other + w.width < w.cols ? other + w.width : w.cols;
    while (low < high) {
        long long middle = (low + high) / 2;
        if (row[middle] < key || (row[middle] == key && other < own))
            low = middle + 1;
        else
            high = middle;
    }
    long long target = at - (own & w.width) + (low - other);
    w.keys[target] = key;
    w.positions[target] = w.source_positions[at];
}

extern "C" __global__ void __launch_bounds__(THREADS) argsort(const Words w) {
    if (w.source_positions)
        merge_runs(w);
    else
        sort_runs(w);
}
