/* Index maps: how views reach the graph. A map takes position i of a loop to an element of a buffer: write i in the
 * mixed radix `size` (last digit fastest), multiply the digits by `stride`, and add `offset`. */
#ifndef TP_MAP_H
#define TP_MAP_H

#include "runtime/tensor.h"

enum { TP_MAP_RANK = TP_MAX_RANK + 2 };

typedef struct {
    int rank;
    int64_t offset;
    int64_t size[TP_MAP_RANK], stride[TP_MAP_RANK];
} tp_map;

/* A layout's map, dimension for dimension. */
tp_map tp_map_view(const tp_layout *layout);
/* The rest make and expect canonical maps: no size of 1, and no neighbours that could be one dimension. */
tp_map tp_map_of(const tp_layout *layout);
tp_map tp_map_identity(int64_t count);
/* Position i of rows x cols goes to its row. */
tp_map tp_map_rows(int64_t rows, int64_t cols);

int64_t tp_map_count(const tp_map *map);
/* The count without repeats from zero strides. */
int64_t tp_map_distinct(const tp_map *map);
bool tp_map_is_identity(const tp_map *map);
/* Whether neighbouring positions lie apart. */
static inline bool tp_map_transposes(const tp_map *map) { return map->rank > 1 && map->stride[map->rank - 1] > 1; }
bool tp_map_equal(const tp_map *a, const tp_map *b);
static inline void tp_map_hash(const tp_map *map, tp_hasher *hasher) {
    tp_hasher_add(hasher, (uint64_t)map->offset * 16 + (uint64_t)map->rank);
    for (int d = 0; d < map->rank; d++) {
        tp_hasher_add(hasher, (uint64_t)map->size[d]);
        tp_hasher_add(hasher, (uint64_t)map->stride[d]);
    }
}

/* result(i) = outer(inner(i)); false if that is no map. */
bool tp_map_compose(const tp_map *outer, const tp_map *inner, tp_map *result);
/* result(i * n + j) = outer(i) + inner(j), where inner has n positions. The two ranks must fit one map. */
void tp_map_join(const tp_map *outer, const tp_map *inner, tp_map *result);
/* For a map that visits each of its first `count` elements once: the map from an element back to its position. */
bool tp_map_invert(const tp_map *map, tp_map *inverse);
/* map(row * cols + col) = by_row(row) + by_col(col); false if `cols` cuts a dimension unevenly. */
bool tp_map_split(const tp_map *map, int64_t cols, tp_map *by_row, tp_map *by_col);

/* Whether the map is `rows` x `cols` with these strides. */
static inline bool tp_map_is_matrix(const tp_map *map, int64_t rows, int64_t cols, int64_t down, int64_t across) {
    return map->rank == 2 && map->size[0] == rows && map->size[1] == cols && map->stride[0] == down &&
           map->stride[1] == across;
}

#endif
