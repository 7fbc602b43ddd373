/* Byte-pair encoding. Inside this file a token is its place in `tokens`, which is dense whatever the ids are. */
#include "text/text.h"

enum { WINDOW_SYMBOLS = 512, CACHE_BITS = 15, LONG_WORD = 32, LONGEST_CHARACTER = 4 };

typedef struct {
    int32_t id, length;
    uint8_t first, last; /* of its bytes */
} token;

/* A token of a word, and the first of the word's initial tokens that it covers. */
typedef struct {
    int32_t token, start;
} found_token;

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
    tp_alphabet alphabet;
    int32_t of_byte[256]; /* the token plus 1, or 0 */
    tp_table of_bytes;    /* likewise, for tokens of one character, and for all with `whole_words` */
    tp_table merges;      /* a pair -> the rank plus 1 in the high half, and the merged token in the low */
    int merge_count;
    bool joinable[256][256]; /* whether some merge puts the second byte after the first */

    tp_ids initial; /* a word's tokens before any merge */
    TP_ARRAY(symbol) symbols;
    TP_ARRAY(candidate) heap;
    TP_ARRAY(found_token) found;
    cached_word cache[1 << CACHE_BITS];
};

tp_bpe *tp_bpe_new(bool whole_words) {
    tp_bpe *bpe = aligned_alloc(_Alignof(tp_bpe), sizeof *bpe);
    if (!bpe) return tp_set_error(TP_OUT_OF_MEMORY, "out of host memory"), NULL;
    memset(bpe, 0, sizeof *bpe);
    bpe->whole_words = whole_words;
    memset(bpe->alphabet.fallback, -1, sizeof bpe->alphabet.fallback);
    bpe->alphabet.unknown = -1;
    return bpe;
}

void tp_bpe_free(tp_bpe *bpe) {
    if (!bpe) return;
    free(bpe->tokens.at);
    free(bpe->of_bytes.slots);
    free(bpe->merges.slots);
    free(bpe->initial.at);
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
    if (!TP_PUSH(bpe->tokens, (token){id, length, (uint8_t)bytes[0], (uint8_t)bytes[length - 1]})) return -1;
    if (length == 1) bpe->of_byte[(uint8_t)*bytes] = bpe->tokens.count;
    bool is_sought = bpe->whole_words || (length <= LONGEST_CHARACTER && tp_is_continuation(bytes[length - 1]));
    if (is_sought && tp_table_put(&bpe->of_bytes, bytes_key(bytes, length), (uintptr_t)bpe->tokens.count)) return -1;
    return bpe->tokens.count - 1;
}

tp_status tp_bpe_add_merge(tp_bpe *bpe, int left, int right, int merged) {
    const token *tokens = bpe->tokens.at;
    if (tp_min(tp_min(left, right), merged) < 0 || tp_max(tp_max(left, right), merged) >= bpe->tokens.count ||
        tokens[left].length + tokens[right].length != tokens[merged].length)
        return tp_fail(TP_INVALID, "merge %d does not join two tokens into a third", bpe->merge_count + 1);
    bpe->joinable[tokens[left].last][tokens[right].first] = true;
    return tp_table_put(&bpe->merges, pair_key(left, right), (uintptr_t)++bpe->merge_count << 32 | (uint32_t)merged);
}

tp_status tp_bpe_set_alphabet(tp_bpe *bpe, const tp_alphabet *alphabet) {
    int64_t highest = alphabet->unknown;
    for (int byte = 0; byte < TP_LENGTH(alphabet->fallback); byte++)
        highest = tp_max(highest, alphabet->fallback[byte]);
    if (highest >= bpe->tokens.count) return tp_fail(TP_INVALID, "the alphabet names a token that was not added");
    bpe->alphabet = *alphabet;
    return TP_OK;
}

/* ---- Merging a run of tokens: the lowest rank first, and the leftmost among equals ---- */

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
static tp_status merge(tp_bpe *bpe, const int32_t *initial, int length) {
    bpe->symbols.count = 0;
    if (length > INT32_MAX / 4) return tp_fail(TP_INVALID, "a word of %d tokens has no place to cut", length);
    if (!TP_RESERVE(bpe->symbols, length) || !TP_RESERVE(bpe->heap, 2 * length)) return tp_failure();
    symbol *symbols = bpe->symbols.at;
    for (int i = 0; i < length; i++) symbols[i] = (symbol){initial[i], i - 1, i + 1};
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

/* Merges `initial` into `found`. A sequence of tokens is the result for its text exactly when each neighbouring pair is
 * the result for the pair's text. So a long word goes a window at a time, in linear time: each window starts a few
 * tokens back, and joins the earlier ones if it begins with the token that was there. If not, it starts further back.
 */
static tp_status merge_by_windows(tp_bpe *bpe) {
    bpe->found.count = 0;
    for (int64_t done = 0, back = 4; done < bpe->initial.count;) {
        TP_TRY(tp_check_interrupt());
        int kept = (int)tp_max(bpe->found.count - back, 0), start = kept ? bpe->found.at[kept].start : 0;
        int width = (int)(tp_min(bpe->initial.count, done + tp_max(WINDOW_SYMBOLS, done - start)) - start);
        TP_TRY(merge(bpe, bpe->initial.at + start, width));
        if (kept && bpe->symbols.at[0].token != bpe->found.at[kept].token) {
            back *= 4;
            continue;
        }
        bpe->found.count = kept;
        if (!TP_RESERVE(bpe->found, width)) return tp_failure();
        for (int at = 0; at < width; at = bpe->symbols.at[at].next)
            bpe->found.at[bpe->found.count++] = (found_token){bpe->symbols.at[at].token, start + at};
        done = start + width;
        back = 4;
    }
    return TP_OK;
}

/* ---- Words ---- */

/* The token of the byte or the character at `at`, or -1. Moves `at` past it. */
static int32_t next_symbol(const tp_bpe *bpe, const char *word, int length, int *at) {
    int start = (*at)++;
    while (bpe->alphabet.characters && *at < length && tp_is_continuation(word[*at])) ++*at;
    if (*at == start + 1) return bpe->of_byte[(uint8_t)word[start]] - 1;
    return (int32_t)tp_table_get(&bpe->of_bytes, bytes_key(word + start, *at - start)) - 1;
}

static bool has_fallback(const tp_bpe *bpe, const char *bytes, int length) {
    for (int i = 0; i < length; i++)
        if (bpe->alphabet.fallback[(uint8_t)bytes[i]] < 0) return false;
    return true;
}

/* Fills `initial`. As in the tokenizers library, an unknown token waits until the next known or unknown one. */
static tp_status find_initial_tokens(tp_bpe *bpe, const char *word, int length, int64_t *dropped) {
    const tp_alphabet *alphabet = &bpe->alphabet;
    tp_ids *initial = &bpe->initial;
    initial->count = 0;
    if (!TP_RESERVE(*initial, length)) return tp_failure();
    bool unknown_waits = false;
    for (int start = 0, at = 0; at < length; start = at) {
        int32_t known = next_symbol(bpe, word, length, &at);
        if (known < 0 && has_fallback(bpe, word + start, at - start)) {
            for (int i = start; i < at; i++) initial->at[initial->count++] = alphabet->fallback[(uint8_t)word[i]];
        } else if (known < 0 && alphabet->unknown < 0) {
            *dropped += at - start;
        } else {
            if (unknown_waits && (known >= 0 || !alphabet->fuse_unknown))
                initial->at[initial->count++] = alphabet->unknown;
            if (known >= 0) initial->at[initial->count++] = known;
            unknown_waits = known < 0;
        }
    }
    if (unknown_waits) initial->at[initial->count++] = alphabet->unknown;
    return TP_OK;
}

/* Appends the ids of a word or of a part of one, from the cache if it has them. */
static tp_status encode_part(tp_bpe *bpe, const char *word, int length, tp_ids *ids, int64_t *dropped) {
    tp_hash key = bytes_key(word, length);
    cached_word *slot = bpe->cache + (key.high >> (64 - CACHE_BITS));
    if (tp_hash_equal(slot->key, key)) {
        if (!TP_RESERVE(*ids, TP_LENGTH(slot->ids))) return tp_failure();
        memcpy(ids->at + ids->count, slot->ids, sizeof slot->ids);
        ids->count += slot->count;
        return TP_OK;
    }
    int64_t dropped_before = *dropped;
    TP_TRY(find_initial_tokens(bpe, word, length, dropped));
    TP_TRY(merge_by_windows(bpe));
    int count = bpe->found.count;
    if (!TP_RESERVE(*ids, count)) return tp_failure();
    for (int i = 0; i < count; i++) ids->at[ids->count++] = bpe->tokens.at[bpe->found.at[i].token].id;
    if (count <= TP_LENGTH(slot->ids) && *dropped == dropped_before) {
        *slot = (cached_word){.key = key, .count = count};
        for (int i = 0; i < count; i++) slot->ids[i] = ids->at[ids->count - count + i];
    }
    return TP_OK;
}

/* A long word is cut between two known symbols that no merge joins. That leaves its ids alone, and lets the cache serve
 * vocabularies such as Llama 2's, where a whole text is one word. */
tp_status tp_bpe_encode(tp_bpe *bpe, const char *word, int length, tp_ids *ids, int64_t *dropped) {
    uintptr_t whole = bpe->whole_words ? tp_table_get(&bpe->of_bytes, bytes_key(word, length)) : 0;
    if (whole) return TP_PUSH(*ids, bpe->tokens.at[whole - 1].id) ? TP_OK : tp_failure();
    int done = 0;
    bool after_known = false;
    for (int start = 0, at = 0; length > LONG_WORD && at < length; start = at) {
        bool known = next_symbol(bpe, word, length, &at) >= 0;
        if (known && after_known && !bpe->joinable[(uint8_t)word[start - 1]][(uint8_t)word[start]]) {
            TP_TRY(encode_part(bpe, word + done, start - done, ids, dropped));
            done = start;
        }
        after_known = known;
    }
    return encode_part(bpe, word + done, length - done, ids, dropped);
}
