/* Keeps the device busy for a while, so that the host can queue work behind it. One thread. */
extern "C" __global__ void tp_stall(long long cycles) {
    const long long start = clock64();
    while (clock64() - start < cycles) {
    }
}
