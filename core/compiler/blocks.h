/* The block schedule, as far as both backends share it. It serves kernels whose reductions and Hadamard transforms work
 * on short runs of neighbours, which is what a block format written in ordinary ops comes to.
 *
 * Every value has a span: the length of the aligned runs of positions over which it does not change. An element has 1,
 * and the scale of a block of 32 has 32. Code works on LANES neighbouring positions at once, holds each value as an
 * array with one entry a span, and so computes what belongs to a block only once a block.
 *
 * A kernel has up to two sides. Side 0 walks a tile of the rows x cols matrix along its rows, and may stage values in
 * on-chip memory. Side 1 walks the same tile of the transposed matrix, and reads those. So one read of a matrix gives
 * it rounded both along its rows and down its columns. */
#ifndef TP_BLOCKS_H
#define TP_BLOCKS_H

#include "compiler/source.h"

/* With two sides, a run must fit a tile of moderate size. */
enum { TP_LONGEST_TILED_RUN = 128, TP_MOST_STAGED_BYTES = 4 };

/* The length of the lines that a side walks along. */
static inline int64_t tp_line_length(const tp_kernel *kernel, int side) { return side ? kernel->rows : kernel->cols; }
/* The longest run that a side works on; 1 if there is none. */
int tp_longest_run(const tp_kernel *kernel, int side);
/* The entries that `lanes` positions take of a value with that span. */
static inline int tp_entries(int lanes, int span) { return (int)tp_max(lanes / span, 1); }

/* Whether a kernel is for this schedule: it has short runs, or reads values that repeat every few positions, which
 * would keep the vectors of another schedule short. If so, shapes it and sets its schedule's kind. */
bool tp_blocks_claim(tp_kernel *kernel);

/* Whether an instruction of `side` takes its operand from an array in<i> that the backend fills: the bits of a load or
 * of a staged value, an index, or the offset of a gather. */
bool tp_blocks_reads(const tp_instruction *x, int side);
/* Whether it leaves its operand in an array a<i> for the backend: a store, a staging, or a side output. */
bool tp_blocks_writes(const tp_instruction *x, int side);
/* Opens a scope that declares `at`: the offset in an access of entry `entry` after position `column` of line `line`. */
void tp_blocks_open_offset(tp_source *source, int access, const char *entry);

/* Writes the arithmetic of one side for `lanes` positions. A store's array holds its bits, or with `wide_halves`
 * floats for a 16-bit store to round, and tp_pending_FORMAT for one of FP8 codes. The backend defines TP_EACH,
 * TP_SPREAD, TP_FOLD_RUNS and TP_HADAMARD. */
void tp_blocks_write_body(tp_source *source, int side, int lanes, bool wide_halves);

#endif
