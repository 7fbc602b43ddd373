/* Tile schedulers: how a product's tiles are shared out, for C11 and for CUDA. Comes after dtypes.h.
 *
 * A worker is a cluster, a tile is what a cluster computes, and a step is one stage's worth of k. The first `whole`
 * tiles go round the workers in turn. Stream-K (Osama et al., 2023) cuts the other `split` tiles along k:
 *
 *     | slice 0 | slice 1 | ... | tail |
 *
 * Each slice has a worker of its own, and the workers left over share the tails evenly. Slices start at the same k in
 * every tile, so workers that need the same operands read them at the same time and find them in L2; an even cut of all
 * the steps would send each worker to memory alone. The worker of slice 0 adds the other pieces' partial sums in a
 * fixed order, so results repeat to the bit. */
#ifndef TP_TILE_SCHEDULER_H
#define TP_TILE_SCHEDULER_H

typedef struct {
    int m, n, steps;
    int rows, columns; /* of tiles */
    int band;          /* tiles are visited in bands of this many rows, column by column */
    int workers, whole, split;
    int slices, slice_steps;
    int tail_steps, helper_steps; /* of one tile; of one worker left over */
} tp_tile_schedule;

typedef struct {
    int tile, first, count;
    int slot; /* where the partial sum goes; negative if this piece finishes its tile */
} tp_tile_piece;

TP_INLINE int tp_tile_least(int a, int b) { return a < b ? a : b; }

/* Odd bands run backwards, and so start on the columns that are still in L2. */
TP_INLINE void tp_tile_locate(const tp_tile_schedule *work, int tile, int *row, int *column) {
    unsigned area = (unsigned)(work->band * work->columns), band = (unsigned)tile / area, within = tile - band * area;
    unsigned top = band * work->band, height = (unsigned)tp_tile_least(work->band, work->rows - (int)top);
    unsigned across = within / height;
    *row = (int)(top + within - across * height);
    *column = (int)(band & 1 ? work->columns - 1 - across : across);
}

/* Row by row, up to the diagonal. */
TP_INLINE void tp_tile_locate_in_triangle(int tile, int *row, int *column) {
    int down = 0;
    while (tile > down) tile -= ++down;
    *row = down;
    *column = tile;
}

TP_INLINE int tp_tile_tail_slot(const tp_tile_schedule *work, int helper, int split_tile) {
    return (work->slices - 1) * work->split + helper + split_tile;
}

/* A worker's piece of the split tiles. Those that wait for others are the last blocks of the grid, which start last. */
TP_INLINE bool tp_tile_split_piece(const tp_tile_schedule *work, int worker, int index, tp_tile_piece *piece) {
    int role = work->workers - 1 - worker, helper = role - work->slices * work->split, tail = work->tail_steps;
    if (helper < 0) {
        piece->tile = work->whole + role % work->split;
        piece->first = role / work->split * work->slice_steps;
        piece->count = tp_tile_least(work->slice_steps, work->steps - piece->first);
        piece->slot = role - work->split;
        return index == 0;
    }
    int low = helper * work->helper_steps, high = tp_tile_least(low + work->helper_steps, work->split * tail);
    if (low >= high) return false;
    /* Last tile first: its share starts where a tail does, in step with the other helpers. */
    int tile = (high - 1) / tail - index, from = low > tile * tail ? low - tile * tail : 0;
    piece->tile = work->whole + tile;
    piece->first = work->steps - tail + from;
    piece->count = tp_tile_least(high - tile * tail, tail) - from;
    piece->slot = tp_tile_tail_slot(work, helper, tile);
    return piece->count > 0;
}

/* A worker's piece number `index`; false once it has no more. */
TP_INLINE bool tp_tile_next(const tp_tile_schedule *work, bool stream_k, int worker, int index, tp_tile_piece *piece) {
    piece->tile = worker + index * work->workers;
    piece->first = 0;
    piece->count = work->steps;
    piece->slot = -1;
    if (piece->tile < work->whole) return true;
    return stream_k && work->split && tp_tile_split_piece(work, worker, index - work->whole / work->workers, piece);
}

/* The slot of a tile's partial sum number `index`; negative once it has no more. */
TP_INLINE int tp_tile_partial(const tp_tile_schedule *work, int tile, int index) {
    int split_tile = tile - work->whole, tail = work->tail_steps;
    if (split_tile < 0) return -1;
    if (index < work->slices - 1) return index * work->split + split_tile;
    if (!tail) return -1;
    int helper = split_tile * tail / work->helper_steps + index - (work->slices - 1);
    return helper * work->helper_steps < (split_tile + 1) * tail ? tp_tile_tail_slot(work, helper, split_tile) : -1;
}

#endif
