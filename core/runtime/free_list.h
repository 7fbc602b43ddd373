/* Freed records of one size, kept for reuse. Lua's collector frees tensors by the ten thousand, and malloc would hand
 * those pages back to the system and then fault them in again. */
#ifndef TP_SPARES_H
#define TP_SPARES_H

#include "base/base.h"

/* AddressSanitizer must see every record freed. */
#ifdef __SANITIZE_ADDRESS__
enum { TP_MOST_SPARES = 0 };
#else
enum { TP_MOST_SPARES = 1 << 17 };
#endif
enum { TP_SPARES_AT_ONCE = 256 };

/* Starts zeroed. A spare record starts with the address of the next. */
typedef struct {
    void *first;
    int count;
} tp_spares;

static inline void tp_spare_give(tp_spares *spares, void *record) {
    if (spares->count >= TP_MOST_SPARES || tp_heap_watched()) {
        free(record);
        return;
    }
    *(void **)record = spares->first;
    spares->first = record;
    spares->count++;
}

/* A record with any contents; NULL, with the error set, when memory runs out. New ones are made in batches, so that
 * those of a kind share pages and a pass over many tensors is quick. */
static inline void *tp_spare_take(tp_spares *spares, size_t size) {
    if (!TP_MOST_SPARES || tp_heap_watched()) return tp_calloc(1, size);
    for (int wanted = spares->first ? 0 : TP_SPARES_AT_ONCE; wanted; wanted--) {
        void *made = malloc(size);
        if (made) tp_spare_give(spares, made);
    }
    void *record = spares->first;
    if (!record) return tp_calloc(1, size);
    spares->first = *(void **)record;
    spares->count--;
    for (size_t at = 0; spares->first && at < size; at += 64) __builtin_prefetch((char *)spares->first + at, 1);
    return record;
}

#endif
