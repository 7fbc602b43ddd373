/* libFuzzer: the input picks patterns, merges and literals, and the rest of it is the text. The ids must spell that
 * text, and without patterns or literals equal those of BPE done the slow way. Then it picks any steps, over
 * characters, where the ids must only be tokens. */
#include "taper.h"

#include <assert.h>
#include <string.h>

enum { MOST_MERGES = 63, MOST_LITERALS = 3, TOKEN_BYTES = 32, MOST_TEXT = 4096 };

static const char *const patterns[] = {
    NULL,
    "\\p{N}",
    "'s|'t| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+",
    "(?i:'s|'t)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}{1,3}| "
    "?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+",
};

typedef struct {
    const uint8_t *at, *end;
    struct {
        int length, left, right;
        char bytes[TOKEN_BYTES];
    } tokens[256 + MOST_MERGES + MOST_LITERALS];
    int count;
} trial;

static int next(trial *t) { return t->at < t->end ? *t->at++ : 0; }

static int pick_token(trial *t) {
    int choice = next(t);
    return choice < 128 || t->count == 256 ? choice : 256 + choice % (t->count - 256);
}

static int merged(const trial *t, int left, int right) {
    for (int id = 256; id < t->count; id++)
        if (t->tokens[id].left == left && t->tokens[id].right == right) return id;
    return -1;
}

static void add_merge(trial *t, tp_tokenizer *tokenizer) {
    int left = pick_token(t), right = pick_token(t), id = t->count;
    int head = t->tokens[left].length, length = head + t->tokens[right].length;
    if (length > TOKEN_BYTES || merged(t, left, right) >= 0) return;
    t->tokens[id].length = length, t->tokens[id].left = left, t->tokens[id].right = right;
    memcpy(t->tokens[id].bytes, t->tokens[left].bytes, (size_t)head);
    memcpy(t->tokens[id].bytes + head, t->tokens[right].bytes, (size_t)(length - head));
    assert(tp_tokenizer_add_token(tokenizer, t->tokens[id].bytes, length, id) == t->count++);
    assert(!tp_tokenizer_add_merge(tokenizer, left, right, id));
}

static void add_literal(trial *t, tp_tokenizer *tokenizer) {
    int id = t->count++, choice = next(t), length = t->tokens[id].length = 1 + choice % 4;
    for (int i = 0; i < length; i++) t->tokens[id].bytes[i] = (char)next(t);
    assert(!tp_tokenizer_add_literal(tokenizer, t->tokens[id].bytes, length, id, choice & 4, choice & 8));
}

/* A merge only ever makes pairs of a later rank here, so one pass for each is the definition. */
static void check_slowly(const trial *t, int length, const int32_t *ids, int64_t count) {
    static int32_t word[MOST_TEXT];
    for (int i = 0; i < length; i++) word[i] = t->at[i];
    for (int id = 256; id < t->count; id++) {
        int kept = 0;
        for (int i = 0; i < length; i++) {
            bool joins = i + 1 < length && word[i] == t->tokens[id].left && word[i + 1] == t->tokens[id].right;
            word[kept++] = joins ? id : word[i];
            i += joins;
        }
        length = kept;
    }
    assert(length == count && (!count || !memcmp(word, ids, (size_t)count * sizeof *ids)));
}

static void check(const trial *t, tp_tokenizer *tokenizer, int length, bool is_one_word) {
    tp_encode_options options = {.specials_as_text = length % 2};
    tp_tensor *encoded = tp_tokenizer_encode(tokenizer, (const char *)t->at, length, &options);
    void *data = NULL;
    assert(!tp_data(encoded, &data) && !options.dropped);
    const int32_t *ids = data;
    int at = 0;
    for (int64_t i = 0; i < tp_numel(encoded); at += t->tokens[ids[i++]].length) {
        int width = t->tokens[ids[i]].length;
        assert(at + width <= length && !memcmp(t->at + at, t->tokens[ids[i]].bytes, (size_t)width));
    }
    assert(at == length);
    for (int i = 0; i < length; i++) is_one_word &= t->at[i] < 128;
    if (is_one_word) check_slowly(t, length, ids, tp_numel(encoded));
}

static void add_any_step(trial *t, tp_tokenizer *tokenizer, bool normalizer) {
    static const char *const any_patterns[] = {" ", "\\b|e*", "\\p{L}+", "^"}, *const texts[] = {"", " ", "\u2581"};
    int choice = next(t);
    tp_text_step step = {.kind = next(t) % (normalizer ? TP_TEXT_SPLIT_ISOLATED : TP_TEXT_SPLIT_CONTIGUOUS + 1),
                         .invert = choice & 4,
                         .normalizer = normalizer};
    bool splits = step.kind >= TP_TEXT_SPLIT_ISOLATED;
    if (splits || step.kind == TP_TEXT_REPLACE) step.pattern = any_patterns[choice & 3];
    if (!splits && step.kind >= TP_TEXT_REPLACE) step.text = texts[(choice >> 3) % 3];
    assert(!tp_tokenizer_add_step(tokenizer, &step));
}

static void check_any_steps(trial *t) {
    enum { ASCII = 128, ADDED = 3 };
    tp_tokenizer *tokenizer = tp_tokenizer_new(false);
    int choice = next(t);
    tp_alphabet alphabet = {.characters = true, .unknown = choice & 1 ? 0 : -1, .fuse_unknown = choice & 2};
    for (int byte = 0; byte < 256; byte++) {
        if (byte < ASCII) assert(tp_tokenizer_add_token(tokenizer, &(char){(char)byte}, 1, byte) == byte);
        alphabet.fallback[byte] = byte < choice ? byte % ASCII : -1;
    }
    assert(!tp_tokenizer_set_alphabet(tokenizer, &alphabet));
    for (int i = 0; i < 5; i++) add_any_step(t, tokenizer, i < 2);
    for (int i = 0; i < ADDED; i++) {
        int flags = next(t);
        tp_added_token token = {ASCII + i, flags & 1, flags & 2, flags & 4, flags & 8, flags & 16};
        tp_tokenizer_add_added_token(tokenizer, &(char){(char)next(t)}, 1, &token); /* a step may empty it */
    }
    tp_tensor *encoded = tp_tokenizer_encode(tokenizer, (const char *)t->at, t->end - t->at, &(tp_encode_options){0});
    void *data = NULL;
    assert(!tp_data(encoded, &data));
    for (int64_t i = 0; i < tp_numel(encoded); i++) assert(((const uint32_t *)data)[i] < ASCII + ADDED);
    tp_tokenizer_free(tokenizer);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size > MOST_TEXT) return 0;
    trial t = {.at = data, .end = data + size};
    int choice = next(&t);
    size_t scope = tp_scope_begin();
    tp_tokenizer *tokenizer = tp_tokenizer_new(choice & 64);
    for (; t.count < 256; t.count++) {
        t.tokens[t.count].length = 1, t.tokens[t.count].bytes[0] = (char)t.count;
        assert(tp_tokenizer_add_token(tokenizer, t.tokens[t.count].bytes, 1, t.count) == t.count);
    }
    for (int stage = 0; stage < 2; stage++)
        assert(!tp_tokenizer_add_pattern(tokenizer, patterns[choice >> 2 * stage & 3], false));
    for (int merges = next(&t) % (MOST_MERGES + 1); merges; merges--) add_merge(&t, tokenizer);
    for (int literals = choice >> 4 & MOST_LITERALS; literals; literals--) add_literal(&t, tokenizer);
    check(&t, tokenizer, (int)(t.end - t.at), !(choice & 127));
    tp_tokenizer_free(tokenizer);
    check_any_steps(&t);
    tp_scope_end(scope);
    return 0;
}
