#include "ir/map.h"

static bool append(tp_map *map, int64_t size, int64_t stride) {
    if (size == 1) return true;
    int last = map->rank - 1;
    if (last >= 0 && map->stride[last] == size * stride) {
        map->size[last] *= size;
        map->stride[last] = stride;
        return true;
    }
    if (map->rank == TP_MAP_RANK) return false;
    map->size[map->rank] = size;
    map->stride[map->rank++] = stride;
    return true;
}

tp_map tp_map_view(const tp_layout *layout) {
    tp_map map = {.rank = layout->rank, .offset = layout->offset};
    memcpy(map.size, layout->shape, (size_t)layout->rank * sizeof *map.size);
    memcpy(map.stride, layout->strides, (size_t)layout->rank * sizeof *map.stride);
    return map;
}

tp_map tp_map_of(const tp_layout *layout) {
    tp_map map = {.offset = layout->offset};
    for (int d = 0; d < layout->rank; d++) append(&map, layout->shape[d], layout->strides[d]);
    return map;
}

void tp_map_join(const tp_map *outer, const tp_map *inner, tp_map *result) {
    tp_map map = {.offset = outer->offset + inner->offset};
    for (int d = 0; d < outer->rank; d++) append(&map, outer->size[d], outer->stride[d]);
    for (int d = 0; d < inner->rank; d++) append(&map, inner->size[d], inner->stride[d]);
    *result = map;
}

tp_map tp_map_identity(int64_t count) { return tp_map_rows(count, 1); }

tp_map tp_map_rows(int64_t rows, int64_t cols) {
    tp_map map = {0};
    append(&map, rows, 1);
    append(&map, cols, 0);
    return map;
}

int64_t tp_map_count(const tp_map *map) {
    int64_t count = 1;
    for (int d = 0; d < map->rank; d++) count *= map->size[d];
    return count;
}

int64_t tp_map_distinct(const tp_map *map) {
    int64_t count = 1;
    for (int d = 0; d < map->rank; d++) count *= map->stride[d] ? map->size[d] : 1;
    return count;
}

bool tp_map_is_identity(const tp_map *map) {
    return !map->offset && (map->rank == 0 || (map->rank == 1 && map->stride[0] == 1));
}

bool tp_map_equal(const tp_map *a, const tp_map *b) {
    if (a->rank != b->rank || a->offset != b->offset) return false;
    for (int d = 0; d < a->rank; d++)
        if (a->size[d] != b->size[d] || a->stride[d] != b->stride[d]) return false;
    return true;
}

/* Each dimension of `inner` must move whole digits of `outer`, and together they must never carry. */
typedef struct {
    const tp_map *outer;
    int64_t place[TP_MAP_RANK];                  /* what one step of each digit is worth */
    int64_t low[TP_MAP_RANK], high[TP_MAP_RANK]; /* the range that each digit takes so far */
    tp_map result;
} Composition;

static bool compose_dimension(Composition *c, int64_t size, int64_t stride) {
    if (!stride) return append(&c->result, size, 0);
    int d = 0;
    while (c->place[d] > llabs(stride)) d++;
    if (stride % c->place[d]) return false;
    int64_t step = stride / c->place[d], room = c->outer->size[d];
    if (d > 0 && llabs(step) * (size - 1) >= room) { /* it runs on into the next digit: cut it in two */
        int64_t run = room / llabs(step);
        if (room % step || size % run || !compose_dimension(c, size / run, stride * run)) return false;
        size = run;
    }
    *(step > 0 ? &c->high[d] : &c->low[d]) += step * (size - 1);
    return c->low[d] >= 0 && c->high[d] < room && append(&c->result, size, step * c->outer->stride[d]);
}

bool tp_map_compose(const tp_map *outer, const tp_map *inner, tp_map *result) {
    Composition c = {.outer = outer, .result.offset = outer->offset};
    int64_t place = 1;
    for (int d = outer->rank - 1; d >= 0; d--) {
        c.place[d] = place;
        c.low[d] = c.high[d] = inner->offset / place % outer->size[d];
        c.result.offset += c.low[d] * outer->stride[d];
        place *= outer->size[d];
    }
    for (int d = 0; d < inner->rank; d++)
        if (!compose_dimension(&c, inner->size[d], outer->rank ? inner->stride[d] : 0)) return false;
    *result = c.result;
    return true;
}

bool tp_map_invert(const tp_map *map, tp_map *inverse) {
    *inverse = (tp_map){.rank = map->rank};
    int64_t stride = 1;
    for (int at = map->rank - 1; at >= 0; at--) {
        int d = map->rank - 1;
        int64_t place = 1;
        for (; d >= 0 && map->stride[d] != stride; d--) place *= map->size[d];
        if (d < 0) return false;
        inverse->size[at] = map->size[d];
        inverse->stride[at] = place;
        stride *= map->size[d];
    }
    return !map->offset;
}

bool tp_map_split(const tp_map *map, int64_t cols, tp_map *by_row, tp_map *by_col) {
    *by_row = (tp_map){.offset = map->offset};
    *by_col = (tp_map){0};
    int64_t inside = tp_map_count(map); /* positions within one step of the dimension before d */
    for (int d = 0; d < map->rank; d++) {
        int64_t below = inside / map->size[d];
        if (below >= cols) {
            if (below % cols) return false;
            append(by_row, map->size[d], map->stride[d]);
        } else if (inside <= cols) {
            append(by_col, map->size[d], map->stride[d]);
        } else {
            if (cols % below || inside % cols) return false;
            append(by_row, inside / cols, map->stride[d] * (cols / below));
            append(by_col, cols / below, map->stride[d]);
        }
        inside = below;
    }
    return true;
}
