/* Which keys a query may see: those in the band (causal, window) for which the user's mask holds.
 *
 * The scores are cut into tiles of 128 x 128. The band's part in a tile's kind follows from its corners; the mask's is
 * found by tiles.cu. core/backends/cuda/attention/source.c writes the constants, `sizes_of`, and the functions that
 * user.h declares. */
#include "tile/warp.h"

constexpr int TILE = 128;

/* A tile's kind. A full tile is VISITED alone. */
enum { EMPTY = 0, VISITED = 1, CUT_BY_BAND = 2, CUT_BY_MASK = 4 };

TP_INLINE int tiles_in(int length) { return (length + TILE - 1) / TILE; }

/* The user's functions never see a position past the end. Telling the compiler so removes their index checks. */
TP_INLINE Position position(const tp_attention_sizes &sizes, int batch, int head, int query, int key) {
    if (RAGGED) query = min(query, sizes.queries - 1), key = min(key, sizes.keys - 1);
    __builtin_assume((unsigned)batch < (unsigned)sizes.batch);
    __builtin_assume((unsigned)head < (unsigned)sizes.heads);
    __builtin_assume((unsigned)query < (unsigned)sizes.queries);
    __builtin_assume((unsigned)key < (unsigned)sizes.keys);
    return {batch, head, query, key};
}

/* The ends of the sequences count as edges of the band. */
TP_INLINE int kind_by_band(const tp_attention_sizes &sizes, int query_tile, int key_tile) {
    int ahead = (key_tile - query_tile) * TILE, reach = TILE - 1;
    if (ahead - reach > sizes.ahead || -ahead - reach > sizes.behind) return EMPTY;
    bool ragged = (query_tile + 1) * TILE > sizes.queries || (key_tile + 1) * TILE > sizes.keys;
    return ragged || ahead + reach > sizes.ahead || -ahead + reach > sizes.behind ? VISITED | CUT_BY_BAND : VISITED;
}

TP_INLINE int kind_of(const tp_attention_arguments &arguments, int batch, int head, int query_tile, int key_tile) {
    tp_attention_sizes sizes = sizes_of(arguments);
    if (!MASKED) return kind_by_band(sizes, query_tile, key_tile);
    int plane = (MASK_BY_BATCH ? batch : 0) * (MASK_BY_HEAD ? sizes.heads : 1) + (MASK_BY_HEAD ? head : 0);
    return __ldg(arguments.tiles + (plane * tiles_in(sizes.queries) + query_tile) * tiles_in(sizes.keys) + key_tile);
}

/* Stands for the device's flags while the user's functions run, so that checking an index takes no branch. */
struct Faults {
    tp_long flags[TP_FLAG_WORDS] = {};

    TP_METHOD void report(tp_long *device) const {
        if (flags[TP_AT_BAD_INDEX]) tp_raise(flags[TP_AT_INDEX_VALUE], flags[TP_AT_INDEX_LIMIT], device);
        if (flags[TP_AT_OVERFLOW]) device[TP_AT_OVERFLOW] = 1;
    }
};
