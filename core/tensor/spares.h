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

/* Starts zeroed. A spare record starts with the address of the next. */
typedef struct {
    void *first;
    int count;
} tp_spares;

/* A record with any contents; NULL, with the error set, when memory runs out. */
static inline void *tp_spare_take(tp_spares *spares, size_t size) {
    void *record = spares->first;
    if (!record || tp_heap_watched()) return tp_calloc(1, size);
    spares->first = *(void **)record;
    spares->count--;
    for (size_t at = 0; spares->first && at < size; at += 64) __builtin_prefetch((char *)spares->first + at, 1);
    return record;
}

static inline void tp_spare_give(tp_spares *spares, void *record) {
    if (spares->count >= TP_MOST_SPARES || tp_heap_watched()) {
        free(record);
        return;
    }
    *(void **)record = spares->first;
    spares->first = record;
    spares->count++;
}

#endif
