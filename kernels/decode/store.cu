/* Copies new rows into caches, from a position on the device. A warp takes one (batch, head, row) of one cache. */
#include "schedules.cuh"

#include "decode/arguments.h"

/* A lane's first piece is on its way at the same time as the position. */
template <class Piece>
TP_INLINE void store_row(const tp_store_arguments &arguments, const char *from, char *plane, int row, int bytes) {
    const int lane = threadIdx.x % 32, count = bytes / sizeof(Piece);
    Piece piece = ((const Piece *)from)[min(lane, count - 1)];
    const tp_long place = *arguments.position + row;
    const bool fits = place == tp_checked_index(place, arguments.capacity, arguments.flags);
    Piece *to = (Piece *)(plane + place * bytes);
    if (fits && lane < count) to[lane] = piece;
#pragma unroll 1
    for (int at = lane + 32; fits && at < count; at += 32) to[at] = ((const Piece *)from)[at];
}

extern "C" __global__ void __launch_bounds__(32 * TP_SMALL_WARPS)
    store_rows(const __grid_constant__ tp_store_arguments arguments) {
    tp_start_next_kernel();
    const unsigned warp = blockIdx.x * TP_SMALL_WARPS + threadIdx.x / 32, token = warp / arguments.count;
    const unsigned row = token % arguments.length, plane = token / arguments.length;
    const unsigned batch = plane / arguments.heads, head = plane % arguments.heads;
    const auto &cache = arguments.caches[warp % arguments.count];
    const tp_rows &rows = cache.from;
    const char *from = rows.data + batch * rows.by_batch + head * rows.by_head + row * rows.by_row;
    char *to = cache.to + plane * arguments.capacity * cache.bytes;
    tp_await_last_kernel(from, to);
    if (batch >= arguments.batch) return;
    if (((tp_ulong)from | (tp_ulong)to | cache.bytes) % 8 == 0)
        store_row<uint2>(arguments, from, to, row, cache.bytes);
    else
        store_row<char>(arguments, from, to, row, cache.bytes);
}
