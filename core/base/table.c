/* Hashing, and an open-addressed table with linear probing. */
#include "base/base.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

/* Flattened, so that xxHash's choice by length is made at compile time wherever the length is known. */
#define FLATTENED __attribute__((flatten))

static tp_hash xxh3(const void *bytes, size_t count) {
    XXH128_hash_t hash = XXH3_128bits(bytes, count);
    return (tp_hash){hash.low64, hash.high64};
}

FLATTENED tp_hash tp_hash_of(uint64_t word) { return xxh3(&word, sizeof word); }

FLATTENED void tp_hash_word(tp_hash *hash, uint64_t word) {
    uint64_t words[] = {hash->low, hash->high, word};
    *hash = xxh3(words, sizeof words);
}

FLATTENED void tp_hash_bytes(tp_hash *hash, const void *bytes, size_t count) {
    tp_hash both[] = {*hash, xxh3(bytes, count)};
    *hash = xxh3(both, sizeof both);
}

FLATTENED tp_hash tp_hasher_digest(const tp_hasher *hasher) {
    return xxh3(hasher->words, hasher->count * sizeof *hasher->words);
}

static size_t home(const tp_table *table, tp_hash key) { return (key.low ^ key.high >> 20) & (table->room - 1); }

/* The slot that holds `key`, or the empty one where it would go. */
static size_t probe(const tp_table *table, tp_hash key) {
    size_t i = home(table, key);
    while (table->slots[i].value && !tp_hash_equal(table->slots[i].key, key)) i = (i + 1) & (table->room - 1);
    return i;
}

uintptr_t tp_table_get(const tp_table *table, tp_hash key) {
    return table->room ? table->slots[probe(table, key)].value : 0;
}

tp_status tp_table_put(tp_table *table, tp_hash key, uintptr_t value) {
    if (2 * table->count >= table->room) {
        tp_table larger = {.count = table->count, .room = table->room ? 2 * table->room : 16};
        larger.slots = tp_calloc(larger.room, sizeof *larger.slots);
        if (!larger.slots) return TP_OUT_OF_MEMORY;
        for (size_t i = 0; i < table->room; i++)
            if (table->slots[i].value) larger.slots[probe(&larger, table->slots[i].key)] = table->slots[i];
        free(table->slots);
        *table = larger;
    }
    struct tp_table_slot *slot = &table->slots[probe(table, key)];
    table->count += !slot->value;
    *slot = (struct tp_table_slot){key, value};
    return TP_OK;
}

void tp_table_remove(tp_table *table, tp_hash key) {
    if (!tp_table_get(table, key)) return;
    size_t mask = table->room - 1, hole = probe(table, key);
    for (size_t i = (hole + 1) & mask; table->slots[i].value; i = (i + 1) & mask) {
        if (((i - home(table, table->slots[i].key)) & mask) < ((i - hole) & mask)) continue;
        table->slots[hole] = table->slots[i];
        hole = i;
    }
    table->slots[hole].value = 0;
    table->count--;
}
