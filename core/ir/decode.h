/* The routines of generation (taper/decode.h).
 *
 *   store_rows        the position, then each tensor of rows -> each cache, in place
 *   decode_attention  q; each stream's keys, values and table; the lambda's reads -> out, lse
 *
 * Any tensor stands for a table that a stream lacks. The results are those of tiled attention's forward pass. */
#ifndef TP_IR_DECODE_H
#define TP_IR_DECODE_H

#include "ir/graph.h"

enum { TP_STREAM_KEYS, TP_STREAM_VALUES, TP_STREAM_TABLE, TP_STREAM_INPUTS };

static inline int tp_stream_input(int stream, int which) { return 1 + stream * TP_STREAM_INPUTS + which; }

typedef struct {
    const tp_lambda *functions;
    double scale;
    int bits[TP_DECODE_STREAMS], spans[TP_DECODE_STREAMS]; /* zeros past the last stream */
    int tabled[TP_DECODE_STREAMS];
} tp_decode_settings;

#endif
