/* Freed records of one size, kept for reuse. Lua's collector frees tensors by the ten thousand, and malloc would hand
 * those pages back to the system and then fault them in again. */
#ifndef TP_FREE_LIST_H
#define TP_FREE_LIST_H

#include "base/base.h"

/* AddressSanitizer must see every record freed. */
#ifdef __SANITIZE_ADDRESS__
enum { TP_FREE_LIST_MAX = 0 };
#else
enum { TP_FREE_LIST_MAX = 1 << 17 };
#endif
enum { TP_FREE_LIST_REFILL = 256 };

/* Starts zeroed. A free record starts with the address of the next. */
typedef struct {
    void *first;
    int count;
} tp_free_list;

static inline void tp_free_list_push(tp_free_list *list, void *record) {
    if (list->count >= TP_FREE_LIST_MAX || tp_heap_watched()) {
        free(record);
        return;
    }
    *(void **)record = list->first;
    list->first = record;
    list->count++;
}

/* A record with any contents; NULL, with the error set, when memory runs out. New ones are made in batches, so that
 * those of a kind share pages and a pass over many tensors is quick. */
static inline void *tp_free_list_pop(tp_free_list *list, size_t size) {
    if (!TP_FREE_LIST_MAX || tp_heap_watched()) return tp_calloc(1, size);
    for (int wanted = list->first ? 0 : TP_FREE_LIST_REFILL; wanted; wanted--) {
        void *made = malloc(size);
        if (made) tp_free_list_push(list, made);
    }
    void *record = list->first;
    if (!record) return tp_calloc(1, size);
    list->first = *(void **)record;
    list->count--;
    for (size_t at = 0; list->first && at < size; at += 64) __builtin_prefetch((char *)list->first + at, 1);
    return record;
}

#endif
