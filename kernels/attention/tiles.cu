/* Finds the kind of each tile of scores, from all its elements. A block takes a tile, and a thread one of its keys. */
#include "attention/positions.h"

extern "C" __global__ void __launch_bounds__(TILE)
    TP_ATTENTION_NAME(const __grid_constant__ tp_attention_arguments arguments) {
    tp_attention_sizes sizes = sizes_of(arguments);
    int columns = tiles_in(sizes.keys), rows = tiles_in(sizes.queries), heads = MASK_BY_HEAD ? sizes.heads : 1;
    int key_tile = blockIdx.x % columns, query_tile = blockIdx.x / columns % rows, plane = blockIdx.x / columns / rows;
    int kind = kind_by_band(sizes, query_tile, key_tile);
    if (kind != EMPTY) {
        Faults faults;
        bool shown = false, hidden = false;
        int key = key_tile * TILE + threadIdx.x;
        int first = max(query_tile * TILE, key - sizes.ahead);
        int end = key < sizes.keys ? min(min(query_tile * TILE + TILE, sizes.queries), key + sizes.behind + 1) : 0;
#pragma unroll 8
        for (int query = first; query < end; query++) {
            Position at = position(sizes, plane / heads, plane % heads, query, key);
            bool visible = user_mask(arguments.words, faults.flags, at);
            shown |= visible, hidden |= !visible;
        }
        faults.report(arguments.flags);
        if (__syncthreads_or(hidden)) kind |= CUT_BY_MASK;
        if (!__syncthreads_or(shown)) kind = EMPTY;
    }
    if (threadIdx.x == 0) arguments.tiles[blockIdx.x] = kind;
}
