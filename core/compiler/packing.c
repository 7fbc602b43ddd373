/* What is alive at the fullest step is stacked with no gap, the longest lives lowest. From that step one walk goes
 * forwards and one backwards, each giving a tenant the gap that fits it best. Gaps thus open only where less is alive.
 * Tenants that need more headroom are stacked first, and take the lowest gap if the best would make the arena grow. */
#include "compiler/packing.h"

enum { MOST_ROUNDS = 4, TINY_SHARE = 256 };

typedef struct {
    int time; /* twice the step, in the walk's direction, and one more for leaving */
    tp_tenant *tenant;
} Event;

typedef struct {
    int64_t start, end;
} Gap;

typedef struct {
    tp_tenant *tenants;
    int count;
    Event *events;
    Gap *gaps; /* in order */
    int gap_count;
    int64_t top, size;        /* where the tenants end; the same with their headroom */
    const tp_tenant *highest; /* the one that ends at `size` */
} Packing;

static int by_time(const void *left, const void *right) {
    const Event *a = left, *b = right;
    return a->time != b->time ? a->time - b->time : (int)(a->tenant - b->tenant);
}

static bool leaves(const Event *event) { return event->time & 1; }

/* Every tenant's arrival and departure, in the order in which a walk in `direction`, 1 or -1, meets them. */
static void list_events(Packing *packing, int direction) {
    Event *event = packing->events;
    for (tp_tenant *tenant = packing->tenants; tenant < packing->tenants + packing->count; tenant++) {
        *event++ = (Event){direction > 0 ? 2 * tenant->first : -2 * tenant->last, tenant};
        *event++ = (Event){(direction > 0 ? 2 * tenant->last : -2 * tenant->first) + 1, tenant};
    }
    qsort(packing->events, 2 * (size_t)packing->count, sizeof *event, by_time);
}

static int fullest_step(Packing *packing) {
    int64_t alive = 0, most = 0;
    int step = 0;
    list_events(packing, 1);
    for (const Event *event = packing->events; event < packing->events + 2L * packing->count; event++) {
        alive += leaves(event) ? -event->tenant->bytes : event->tenant->bytes;
        if (alive > most) step = event->tenant->first;
        most = tp_max(most, alive);
    }
    return step;
}

static void put(Packing *packing, tp_tenant *tenant, int64_t offset) {
    tenant->offset = offset;
    packing->top = tp_max(packing->top, offset + tenant->bytes);
    if (offset + tenant->bytes + tenant->headroom <= packing->size) return;
    packing->size = offset + tenant->bytes + tenant->headroom;
    packing->highest = tenant;
}

static int lowest_first(const void *left, const void *right) {
    int64_t more = ((const Event *)right)->tenant->headroom - ((const Event *)left)->tenant->headroom;
    return more ? (more > 0) - (more < 0) : by_time(left, right);
}

static void stack(Packing *packing, int step) {
    size_t count = 0;
    for (tp_tenant *tenant = packing->tenants; tenant < packing->tenants + packing->count; tenant++)
        if (tenant->first <= step && step <= tenant->last)
            packing->events[count++] = (Event){tenant->first - tenant->last, tenant};
    qsort(packing->events, count, sizeof(Event), lowest_first);
    for (size_t i = 0; i < count; i++) put(packing, packing->events[i].tenant, packing->top);
}

static void remove_gap(Packing *packing, int at) {
    memmove(packing->gaps + at, packing->gaps + at + 1, (size_t)(--packing->gap_count - at) * sizeof(Gap));
}

static void take_gap(Packing *packing, tp_tenant *tenant) {
    Gap *gaps = packing->gaps;
    int best = -1, last = packing->gap_count - 1;
    for (int i = 0; i <= last; i++) {
        int64_t room = gaps[i].end - gaps[i].start;
        bool too_high = gaps[i].start + tenant->bytes + tenant->headroom > packing->size;
        if (room >= tenant->bytes && (best < 0 || (!too_high && room < gaps[best].end - gaps[best].start))) best = i;
    }
    if (best < 0 && last >= 0 && gaps[last].end == packing->top) best = last;
    put(packing, tenant, best < 0 ? packing->top : gaps[best].start);
    if (best >= 0) gaps[best].start += tenant->bytes;
    if (best >= 0 && gaps[best].start >= gaps[best].end) remove_gap(packing, best);
}

static void open_gap(Packing *packing, Gap gap) {
    if (gap.start == gap.end) return;
    Gap *gaps = packing->gaps;
    int at = packing->gap_count++;
    for (; at && gaps[at - 1].start > gap.start; at--) gaps[at] = gaps[at - 1];
    gaps[at] = gap;
    for (int left = at; left >= at - 1 && left >= 0; left--) {
        if (left + 1 == packing->gap_count || gaps[left].end != gaps[left + 1].start) continue;
        gaps[left].end = gaps[left + 1].end;
        remove_gap(packing, left + 1);
    }
}

/* `stacked` bytes are in use at `step`. */
static void walk(Packing *packing, int step, int direction, int64_t stacked) {
    packing->gap_count = 0;
    open_gap(packing, (Gap){stacked, packing->top});
    list_events(packing, direction);
    for (const Event *event = packing->events; event < packing->events + 2L * packing->count; event++) {
        tp_tenant *tenant = event->tenant;
        if (event->time <= 2 * step * direction) continue;
        if (leaves(event))
            open_gap(packing, (Gap){tenant->offset, tenant->offset + tenant->bytes});
        else
            take_gap(packing, tenant);
    }
}

/* Returns the tenant that gives the arena its size, or NULL if there is none. */
static const tp_tenant *pack(Packing *packing, int step) {
    packing->top = packing->size = 0;
    packing->highest = NULL;
    stack(packing, step);
    int64_t stacked = packing->top;
    walk(packing, step, 1, stacked);
    walk(packing, step, -1, stacked);
    return packing->highest;
}

/* Lets the tenants that are tiny beside their headroom live until `step`, which stacks them low at almost no cost. */
static void prolong_tiny(const Packing *packing, int step) {
    for (tp_tenant *tenant = packing->tenants; tenant < packing->tenants + packing->count; tenant++) {
        if (tenant->bytes >= tenant->headroom / TINY_SHARE) continue;
        tenant->first = (int)tp_min(tenant->first, step);
        tenant->last = (int)tp_max(tenant->last, step);
    }
}

/* A tenant that finds no gap goes on top, and the arena grows by its headroom too. So this tries again with that tenant
 * in the stack, on a copy of the lives, and keeps the best offsets. Returns their size. */
static int64_t pack_best(Packing *packing, tp_tenant *tenants) {
    memcpy(packing->tenants, tenants, (size_t)packing->count * sizeof *tenants);
    int step = fullest_step(packing);
    int64_t best = INT64_MAX;
    for (int round = 0; round < MOST_ROUNDS; round++) {
        const tp_tenant *highest = pack(packing, step);
        for (int t = 0; packing->size < best && t < packing->count; t++) tenants[t].offset = packing->tenants[t].offset;
        best = tp_min(best, packing->size);
        if (!highest || !highest->headroom || (highest->first <= step && step <= highest->last)) break;
        prolong_tiny(packing, step);
        step = (int)tp_min(tp_max(step, highest->first), highest->last);
    }
    return best;
}

tp_status tp_pack_tenants(tp_tenant *tenants, int count, int64_t *arena_bytes) {
    Packing packing = {tp_calloc((size_t)count + 1, sizeof *tenants), count,
                       .events = tp_calloc(2 * (size_t)count + 1, sizeof(Event)),
                       .gaps = tp_calloc((size_t)count + 2, sizeof(Gap))};
    bool ready = packing.tenants && packing.events && packing.gaps;
    if (ready) *arena_bytes = pack_best(&packing, tenants);
    free(packing.tenants);
    free(packing.events);
    free(packing.gaps);
    return ready ? TP_OK : TP_OUT_OF_MEMORY;
}
