/* Fills `count` 64-bit words with hashed bits, of which those outside `varying` come from `fixed`. Any grid will do. */
struct Words {
    unsigned long long *data;
    long long count;
    unsigned long long varying, fixed;
};

extern "C" __global__ void noise(const Words w) {
    long long step = (long long)gridDim.x * blockDim.x;
    for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < w.count; i += step) {
        unsigned long long bits = (i + 1) * 0x9E3779B97F4A7C15ULL;
        bits = (bits ^ bits >> 29) * 0xBF58476D1CE4E5B9ULL;
        w.data[i] = ((bits ^ bits >> 32) & w.varying) | w.fixed;
    }
}
