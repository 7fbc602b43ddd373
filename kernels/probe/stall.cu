/* Keeps the device busy for a while, so that the host can queue work behind it. One thread. */
extern "C" __global__ void tp_stall(long long nanoseconds) {
    long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do {
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    } while (now - start < nanoseconds);
}
