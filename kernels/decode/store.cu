/* Copies new rows into caches, from a position on the device. A block takes one (batch, head, row) of them all, and
 * each warp a cache. */
#include "schedules.cuh"

#include "decode/arguments.h"

extern "C" __global__ void __launch_bounds__(TP_STORE_THREADS)
    store_rows(const __grid_constant__ tp_store_arguments arguments) {
    tp_start_next_kernel();
    const int row = blockIdx.x % arguments.length, plane = blockIdx.x / arguments.length;
    const int batch = plane / arguments.heads, head = plane % arguments.heads;
    tp_await_last_kernel();
    const tp_long place = *arguments.position + row;
    if (place != tp_checked_index(place, arguments.capacity, arguments.flags)) return;
    for (int i = threadIdx.x / 32; i < arguments.count; i += TP_STORE_THREADS / 32) {
        const auto &cache = arguments.caches[i];
        const char *from =
            cache.from.data + batch * cache.from.by_batch + head * cache.from.by_head + row * cache.from.by_row;
        char *to = cache.to + (plane * arguments.capacity + place) * cache.bytes;
        if (((tp_ulong)from | cache.bytes) % 8 == 0)
            for (int at = threadIdx.x % 32; at < cache.bytes / 8; at += 32) ((uint2 *)to)[at] = ((uint2 *)from)[at];
        else
            for (int at = threadIdx.x % 32; at < cache.bytes; at += 32) to[at] = from[at];
    }
}
