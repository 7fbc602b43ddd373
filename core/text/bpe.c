/* Byte-pair merges. Inside this file a token is its place in `tokens`, which is dense whatever the ids are. */
#include "text/text.h"

enum { WINDOW_BYTES = 512, CACHE_BITS = 15 };

typedef struct {
    int32_t id, length;
} token;

typedef struct {
    int32_t token; /* -1 once merged into the one before */
    int32_t previous, next;
} symbol;

typedef struct {
    uint64_t order; /* the rank, then the position */
    int32_t left, right, merged;
} candidate;

typedef struct {
    _Alignas(64) tp_hash key; /* one cache line */
    int32_t count, ids[11];
} cached_word;

struct tp_bpe {
    bool whole_words;
    TP_ARRAY(token) tokens;
    int32_t of_byte[256]; /* the token plus 1, or 0 */
    tp_table of_bytes;    /* likewise */
    tp_table merges;      /* a pair -> the rank plus 1 in the high half, and the merged token in the low */
    int merge_count;

    TP_ARRAY(uint8_t) known; /* the word's bytes that have a token */
    TP_ARRAY(symbol) symbols;
    TP_ARRAY(candidate) heap;
    tp_ids found;
    cached_word cache[1 << CACHE_BITS];
};

tp_bpe *tp_bpe_new(bool whole_words) {
    tp_bpe *bpe = aligned_alloc(_Alignof(tp_bpe), sizeof *bpe);
    if (!bpe) return tp_set_error(TP_OUT_OF_MEMORY, "out of host memory"), NULL;
    memset(bpe, 0, sizeof *bpe);
    bpe->whole_words = whole_words;
    return bpe;
}

void tp_bpe_free(tp_bpe *bpe) {
    if (!bpe) return;
    free(bpe->tokens.at);
    free(bpe->of_bytes.slots);
    free(bpe->merges.slots);
    free(bpe->known.at);
    free(bpe->symbols.at);
    free(bpe->heap.at);
    free(bpe->found.at);
    free(bpe);
}

/* Most words are short enough to be their own key, which is much quicker than a hash. */
static inline tp_hash bytes_key(const char *bytes, int length) {
    if (length < 8) {
        uint64_t word = (uint64_t)length;
        for (int i = 0; i < length; i++) word = word << 8 | (uint8_t)bytes[i];
        return (tp_hash){word, word * 0x9E3779B97F4A7C15U};
    }
    tp_hash key = {0};
    tp_hash_bytes(&key, bytes, (size_t)length);
    return key;
}

static tp_hash pair_key(int32_t left, int32_t right) { return tp_hash_of((uint64_t)left << 32 | (uint32_t)right); }

int tp_bpe_add_token(tp_bpe *bpe, const char *bytes, int length, int id) {
    if (!TP_PUSH(bpe->tokens, (token){id, length})) return -1;
    if (length == 1) bpe->of_byte[(uint8_t)*bytes] = bpe->tokens.count;
    if (bpe->whole_words && tp_table_put(&bpe->of_bytes, bytes_key(bytes, length), (uintptr_t)bpe->tokens.count))
        return -1;
    return bpe->tokens.count - 1;
}

tp_status tp_bpe_add_merge(tp_bpe *bpe, int left, int right, int merged) {
    const token *tokens = bpe->tokens.at;
    if (tp_min(tp_min(left, right), merged) < 0 || tp_max(tp_max(left, right), merged) >= bpe->tokens.count ||
        tokens[left].length + tokens[right].length != tokens[merged].length)
        return tp_fail(TP_INVALID, "merge %d does not join two tokens into a third", bpe->merge_count + 1);
    return tp_table_put(&bpe->merges, pair_key(left, right), (uintptr_t)++bpe->merge_count << 32 | (uint32_t)merged);
}

/* ---- Merging a stretch of bytes: the lowest rank first, and the leftmost among equals ---- */

static void propose(tp_bpe *bpe, int at) {
    const symbol *left = bpe->symbols.at + at;
    if (left->next == bpe->symbols.count) return;
    int32_t right = bpe->symbols.at[left->next].token;
    uint64_t merge = tp_table_get(&bpe->merges, pair_key(left->token, right));
    if (!merge) return;
    candidate added = {merge >> 32 << 32 | (uint32_t)at, left->token, right, (int32_t)merge}, *heap = bpe->heap.at;
    int hole = bpe->heap.count++;
    for (; hole && heap[(hole - 1) / 2].order > added.order; hole = (hole - 1) / 2) heap[hole] = heap[(hole - 1) / 2];
    heap[hole] = added;
}

static candidate take_first(tp_bpe *bpe) {
    candidate *heap = bpe->heap.at, first = heap[0], last = heap[--bpe->heap.count];
    int hole = 0;
    for (int child = 1; child < bpe->heap.count; child = 2 * hole + 1) {
        if (child + 1 < bpe->heap.count && heap[child + 1].order < heap[child].order) child++;
        if (heap[child].order >= last.order) break;
        heap[hole] = heap[child];
        hole = child;
    }
    heap[hole] = last;
    return first;
}

/* Leaves the result as a list in `symbols` that starts at the first. */
static tp_status merge(tp_bpe *bpe, const uint8_t *bytes, int length) {
    bpe->symbols.count = 0;
    if (length > INT32_MAX / 4) return tp_fail(TP_INVALID, "a word of %d bytes has no place to cut", length);
    if (!TP_RESERVE(bpe->symbols, length) || !TP_RESERVE(bpe->heap, 2 * length)) return tp_failure();
    symbol *symbols = bpe->symbols.at;
    for (int i = 0; i < length; i++) symbols[i] = (symbol){bpe->of_byte[bytes[i]] - 1, i - 1, i + 1};
    bpe->symbols.count = length;
    for (int i = 0; i < length; i++) propose(bpe, i);
    while (bpe->heap.count) {
        candidate pair = take_first(bpe);
        int at = (int32_t)pair.order;
        symbol *left = symbols + at, *right = symbols + left->next;
        if (left->token != pair.left || left->next == length || right->token != pair.right) continue;
        left->token = pair.merged;
        left->next = right->next;
        right->token = -1;
        if (left->next < length) symbols[left->next].previous = at;
        if (left->previous >= 0) propose(bpe, left->previous);
        propose(bpe, at);
    }
    return TP_OK;
}

/* A sequence of tokens is the result for its bytes exactly when each neighbouring pair is the result for the pair's
 * bytes. So a long word goes a window at a time, in linear time: each window starts a few tokens back, and joins the
 * earlier ones if it begins with the token that was there. If not, it starts further back. */
static tp_status merge_by_windows(tp_bpe *bpe, const uint8_t *bytes, int length) {
    tp_ids *found = &bpe->found;
    found->count = 0;
    for (int64_t done = 0, back = 4; done < length;) {
        int kept = (int)tp_max(found->count - back, 0);
        int64_t start = done;
        for (int i = kept; i < found->count; i++) start -= bpe->tokens.at[found->at[i]].length;
        int width = (int)(tp_min(length, done + tp_max(WINDOW_BYTES, done - start)) - start);
        TP_TRY(merge(bpe, bytes + start, width));
        if (kept && bpe->symbols.at[0].token != found->at[kept]) {
            back *= 4;
            continue;
        }
        found->count = kept;
        if (!TP_RESERVE(*found, width)) return tp_failure();
        for (int at = 0; at < width; at = bpe->symbols.at[at].next)
            found->at[found->count++] = bpe->symbols.at[at].token;
        done = start + width;
        back = 4;
    }
    return TP_OK;
}

/* ---- Words ---- */

/* Leaves the word's tokens in `found`. */
static tp_status find_tokens(tp_bpe *bpe, const char *word, int length, int64_t *dropped) {
    uintptr_t whole = bpe->whole_words ? tp_table_get(&bpe->of_bytes, bytes_key(word, length)) : 0;
    bpe->found.count = bpe->known.count = 0;
    if (whole) return TP_PUSH(bpe->found, (int32_t)whole - 1) ? TP_OK : tp_failure();
    if (!TP_RESERVE(bpe->known, length)) return tp_failure();
    for (int i = 0; i < length; i++)
        if (bpe->of_byte[(uint8_t)word[i]]) bpe->known.at[bpe->known.count++] = (uint8_t)word[i];
    *dropped += length - bpe->known.count;
    return merge_by_windows(bpe, bpe->known.at, bpe->known.count);
}

tp_status tp_bpe_encode(tp_bpe *bpe, const char *word, int length, tp_ids *ids, int64_t *dropped) {
    tp_hash key = bytes_key(word, length);
    cached_word *slot = bpe->cache + (key.high >> (64 - CACHE_BITS));
    if (tp_hash_equal(slot->key, key)) {
        if (!TP_RESERVE(*ids, TP_LENGTH(slot->ids))) return tp_failure();
        memcpy(ids->at + ids->count, slot->ids, sizeof slot->ids);
        ids->count += slot->count;
        return TP_OK;
    }
    int64_t dropped_before = *dropped;
    TP_TRY(tp_check_interrupt());
    TP_TRY(find_tokens(bpe, word, length, dropped));
    int count = bpe->found.count;
    if (!TP_RESERVE(*ids, count)) return tp_failure();
    for (int i = 0; i < count; i++) ids->at[ids->count++] = bpe->tokens.at[bpe->found.at[i]].id;
    if (count <= TP_LENGTH(slot->ids) && *dropped == dropped_before) {
        *slot = (cached_word){.key = key, .count = count};
        for (int i = 0; i < count; i++) slot->ids[i] = ids->at[ids->count - count + i];
    }
    return TP_OK;
}
