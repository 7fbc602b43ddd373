/* Walks the kernel's tile scheduler on the host over many sizes. Every step of every tile must be computed once, and
 * each tile's finisher must read just the partial sums that were written for it. */
#include "backends/cuda/gemm/gemm.h"

#include <stdio.h>

enum { MOST_WORKERS = 132, MOST_TILES = 400, MOST_STEPS = 512 };

/* The scheduler needs neither. */
int tp_dtype_size(tp_dtype dtype) { return (void)dtype, 0; }
tp_status tp_cuda_map_encode(tp_device device, const tp_cuda_boxes *boxes, void *map) {
    return (void)device, (void)boxes, (void)map, TP_FAILED;
}

static unsigned char done[MOST_TILES][MOST_STEPS];
static int finishers[MOST_TILES], tile_of_slot[MOST_WORKERS]; /* the tile + 1 */

static const char *note_piece(const tp_tile_schedule *work, const tp_tile_piece *piece) {
    int row = 0, column = 0;
    tp_tile_locate(work, piece->tile, &row, &column);
    if (row < 0 || row >= work->rows || column < 0 || column >= work->columns) return "a tile lies outside";
    if (piece->count < 1 || piece->first < 0 || piece->first + piece->count > work->steps) return "steps lie outside";
    for (int step = 0; step < piece->count; step++) done[row * work->columns + column][piece->first + step]++;
    if (piece->slot < 0) return finishers[piece->tile]++, NULL;
    if (piece->slot >= work->workers || tile_of_slot[piece->slot]) return "a slot is out of range or used twice";
    tile_of_slot[piece->slot] = piece->tile + 1;
    return NULL;
}

static const char *check_tiles(const tp_tile_schedule *work) {
    for (int tile = 0; tile < work->rows * work->columns; tile++) {
        if (finishers[tile] != 1) return "a tile is not finished once";
        for (int step = 0; step < work->steps; step++)
            if (done[tile][step] != 1) return "a step is not computed once";
        for (int i = 0, slot = 0; (slot = tp_tile_partial(work, tile, i)) >= 0; i++) {
            if (slot >= work->workers || tile_of_slot[slot] != tile + 1) return "a finisher waits for the wrong slot";
            tile_of_slot[slot] = 0;
        }
    }
    for (int slot = 0; slot < MOST_WORKERS; slot++)
        if (tile_of_slot[slot]) return "a partial sum is never read";
    return NULL;
}

static const char *check(const tp_tile_schedule *work, int workers) {
    if (work->workers > workers) return "too many workers";
    memset(done, 0, sizeof *done * (size_t)(work->rows * work->columns));
    memset(finishers, 0, sizeof finishers);
    tp_tile_piece piece;
    for (int worker = 0; worker < work->workers; worker++) {
        for (int i = 0; tp_tile_next(work, true, worker, i, &piece); i++) {
            const char *fault = note_piece(work, &piece);
            if (fault) return fault;
        }
    }
    return check_tiles(work);
}

int main(void) {
    static const int WORKERS[] = {1, 3, 15, 30, 57, 66, 114, 132}, STEPS[] = {1, 2, 7, 12, 13, 29, 48, 141, 512};
    tp_gemm_config config = {.tile = {256, 128, 64}, .cluster = {1, 1, 1}, .tile_scheduler = TP_GEMM_STREAM_K};
    int split = 0, helped = 0;
    for (int shape = 0; shape < MOST_TILES; shape++) {
        for (int i = 0; i < TP_LENGTH(WORKERS) * TP_LENGTH(STEPS); i++) {
            int workers = WORKERS[i / TP_LENGTH(STEPS)], steps = STEPS[i % TP_LENGTH(STEPS)];
            tp_gemm_problem problem = {.m = shape / 16 * 256 + 5, .n = shape % 16 * 128 + 128, .k = steps * 64 - 9};
            tp_tile_schedule work = tp_gemm_share(&config, &problem, workers);
            const char *fault = check(&work, workers);
            if (fault)
                return printf("m %d, n %d, %d steps, %d workers: %s\n", work.m, work.n, steps, workers, fault), 1;
            split += work.split > 0;
            helped += work.tail_steps > 0;
        }
    }
    printf("%d split, %d with tails\n", split, helped);
    return 0;
}
