/* What every part of the core uses: errors, growing arrays, text, hashing. This folder uses no other. */
#ifndef TP_BASE_H
#define TP_BASE_H

#include "taper.h"

#include <stdarg.h>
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
void tp_vprint(tp_text *text, const char *format, va_list args) __attribute__((format(printf, 2, 0)));
/* Formats text of any length for use within one statement or message: a thread's 32 latest results stay valid. If
 * there is no memory for a long text, the result says so instead. */
const char *tp_brief(const char *format, ...) TP_PRINTF(1);
/* Overwrites control characters with "?", so that text from outside can go to a terminal. */
void tp_utf8_mask_controls(char *text);
/* "(2, 3)", with tp_brief's lifetime. */
const char *tp_shape_text(int rank, const int64_t *shape);

/* ---- Hashing ---- */

/* An XXH3 hash. Starts zeroed. At 128 bits, equal hashes are taken for equal contents. */
typedef struct {
    uint64_t low, high;
} tp_hash;

tp_hash tp_hash_of(uint64_t word);
/* Both add to a hash. Where one call ends and the next begins is part of what is hashed. */
void tp_hash_word(tp_hash *hash, uint64_t word);
void tp_hash_bytes(tp_hash *hash, const void *bytes, size_t count);
static inline void tp_hash_text(tp_hash *hash, const char *text) { tp_hash_bytes(hash, text, strlen(text)); }
static inline bool tp_hash_equal(tp_hash a, tp_hash b) { return a.low == b.low && a.high == b.high; }

/* Gathers words and hashes them in bulk, which is several times quicker than one by one. Starts zeroed. */
typedef struct {
    size_t count;
    uint64_t words[16];
} tp_hasher;

tp_hash tp_hasher_digest(const tp_hasher *hasher);
static inline void tp_hasher_add(tp_hasher *hasher, uint64_t word) {
    if (hasher->count == TP_LENGTH(hasher->words)) {
        tp_hash so_far = tp_hasher_digest(hasher);
        memcpy(hasher->words, &so_far, sizeof so_far);
        hasher->count = sizeof so_far / sizeof word;
    }
    hasher->words[hasher->count++] = word;
}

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
