/* What every part of the core uses: errors, growing arrays, text, hashing. */
#ifndef TP_BASE_H
#define TP_BASE_H

#include "taper.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#define TP_PRINTF(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))
/* Marks a function that runs as the library loads, to register with a layer below. */
#define TP_ON_LOAD __attribute__((constructor))
#define TP_LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))

/* ---- Errors ---- */

/* Sets the last error, which may itself be an argument. */
void tp_set_error(tp_status status, const char *format, ...) TP_PRINTF(2);
/* Both set the last error; one gives the status, the other NULL. */
#define tp_fail(status, ...) (tp_set_error(status, __VA_ARGS__), (tp_status)(status))
#define tp_refuse(...) (tp_set_error(TP_INVALID, __VA_ARGS__), NULL)
/* The status that goes with a NULL result. Never TP_OK. */
static inline tp_status tp_failure(void) {
    tp_status status = tp_last_status();
    return status ? status : TP_INVALID;
}
/* Returns from the calling function if `call` fails. */
#define TP_TRY(call)                                                                                                   \
    do {                                                                                                               \
        tp_status tried_ = (call);                                                                                     \
        if (tried_) return tried_;                                                                                     \
    } while (0)

/* Fails once after each tp_interrupt(). */
tp_status tp_check_interrupt(void);
/* Zeroed host memory for bookkeeping; sets the error on failure. */
void *tp_calloc(size_t count, size_t size);

/* Between tp_heap_watch(true) and (false). Free lists stand aside then, so that each record is counted and can fail. */
static inline bool tp_heap_watched(void) {
    extern atomic_bool tp_heap_watching;
    return __builtin_expect(atomic_load_explicit(&tp_heap_watching, memory_order_relaxed), 0);
}

extern tp_mode_set tp_mode;

/* ---- Arrays ---- */

#define TP_ARRAY(type)                                                                                                 \
    struct {                                                                                                           \
        type *at;                                                                                                      \
        int count, room;                                                                                               \
    }
/* `items` is the address of an array's pointer. */
bool tp_grow(void *items, int *room, int needed, size_t item_size);
/* Both are false, with the error set, when memory runs out. */
#define TP_RESERVE(array, extra)                                                                                       \
    ((array).count + (extra) <= (array).room ||                                                                        \
     tp_grow(&(array).at, &(array).room, (array).count + (extra), sizeof((array).at[0]) /* NOLINT(*sizeof*) */))
#define TP_PUSH(array, ...) (TP_RESERVE(array, 1) && ((array).at[(array).count++] = (__VA_ARGS__), true))

static inline int64_t tp_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t tp_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t tp_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t tp_round_up(int64_t a, int64_t b) { return tp_ceil_div(a, b) * b; }

/* ---- Text ---- */

/* Starts zeroed; the owner frees `at`. After a failed append, `failed` is set and later appends do nothing. */
typedef struct {
    char *at;
    int count, room;
    bool failed;
} tp_text;

void tp_print(tp_text *text, const char *format, ...) TP_PRINTF(2);
/* Text for use within one statement or message: the 32 latest results stay valid. At most 255 bytes. */
const char *tp_brief(const char *format, ...) TP_PRINTF(1);
/* "(2, 3)", with tp_brief's lifetime. */
const char *tp_shape_text(int rank, const int64_t *shape);

/* ---- Hashing ---- */

/* Starts zeroed. At 128 bits, equal hashes are taken for equal contents. */
typedef struct {
    uint64_t low, high;
} tp_hash;

static inline void tp_hash_word(tp_hash *hash, uint64_t word) {
    uint64_t low = (hash->low ^ word) * 0x9E3779B97F4A7C15U + 1;
    uint64_t high = (hash->high + word + 1) * 0xC2B2AE3D27D4EB4FU;
    hash->low = (low ^ low >> 29) + high;
    hash->high = (high ^ high >> 32) + (hash->low << 17 | hash->low >> 47);
}
void tp_hash_bytes(tp_hash *hash, const void *bytes, size_t count);
static inline tp_hash tp_hash_of(uint64_t word) {
    tp_hash hash = {0};
    tp_hash_word(&hash, word);
    return hash;
}
static inline bool tp_hash_equal(tp_hash a, tp_hash b) { return a.low == b.low && a.high == b.high; }

/* A map from hashes to non-zero words. Starts zeroed; the owner frees `slots`. */
typedef struct {
    struct tp_table_slot {
        tp_hash key;
        uintptr_t value;
    } * slots;
    size_t count, room;
} tp_table;

/* 0 if absent. */
uintptr_t tp_table_get(const tp_table *table, tp_hash key);
tp_status tp_table_put(tp_table *table, tp_hash key, uintptr_t value);
void tp_table_remove(tp_table *table, tp_hash key);

/* ---- Files of kernels/, embedded at build time ---- */

/* The text of kernels/<name>, or NULL. */
const char *tp_embedded(const char *name);

/* ---- Threads ---- */

/* Calls task(context, i) for every i below `count`, on all threads, and returns when they have finished. */
void tp_parallel(int64_t count, void (*task)(const void *context, int64_t index), const void *context);

#endif
