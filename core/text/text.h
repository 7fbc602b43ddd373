/* Tokenizers: text to token ids. tokenizer.c takes a text through the parts below, in the order in which they stand.
 * lua/taper/tokenizer reads the files and builds one through taper/tokenizer.h.
 * This folder is a leaf: it may use base/ and the tensors of taper.h, and nothing in the core uses it. */
#ifndef TP_TEXT_H
#define TP_TEXT_H

#include "base/base.h"

typedef TP_ARRAY(int32_t) tp_ids;

/* Bytes [start, end) of a text. With nothing found, both are the text's length. */
typedef struct {
    int start, end;
    bool found;
} tp_match;

/* ---- Added tokens (added.c) ---- */

/* A trie of their texts. Starts zeroed. */
typedef struct {
    TP_ARRAY(tp_added_token) nodes; /* the token that ends at each, or the id -1; the first is the root */
    tp_table edges;
    bool starts[256];
} tp_added_tokens;

tp_status tp_added_put(tp_added_tokens *tokens, const char *text, int length, const tp_added_token *token);
void tp_added_free(tp_added_tokens *tokens);
/* The first token at or after `*from`, which moves past it; or NULL. `match` includes the space that it strips. */
const tp_added_token *tp_added_next(const tp_added_tokens *tokens, const char *text, int length, bool skip_special,
                                    int *from, tp_match *match);

/* ---- Patterns (pattern.c) ---- */

typedef struct tp_pattern tp_pattern;

tp_pattern *tp_pattern_new(const char *source);
void tp_pattern_free(tp_pattern *pattern);
/* Moves `match`, which starts zeroed, to the next one in valid UTF-8. As in the tokenizers library, an empty match
 * counts unless the one before ends there. */
tp_status tp_pattern_next(tp_pattern *pattern, const char *text, int length, tp_match *match);

/* ---- Steps that rewrite text (rewrite.c) ---- */

/* A tp_text_step that owns its parts. */
typedef struct {
    int kind;
    tp_pattern *pattern;
    char *text;
    bool invert;
} tp_step;

/* Valid UTF-8 on its way through the steps. */
typedef struct {
    const char *text;
    int length;
    bool first;  /* at the start of the whole text */
    char *owned; /* the memory of `text` once a step has changed it, for the holder to free */
} tp_piece;

/* Applies a step that is no split. Text that it leaves alone is not copied. */
tp_status tp_rewrite(const tp_step *step, tp_piece *piece);

/* ---- Merges (bpe.c) ---- */

typedef struct tp_bpe tp_bpe;

tp_bpe *tp_bpe_new(bool whole_words);
void tp_bpe_free(tp_bpe *bpe);
int tp_bpe_add_token(tp_bpe *bpe, const char *bytes, int length, int id);
tp_status tp_bpe_add_merge(tp_bpe *bpe, int left, int right, int merged);
tp_status tp_bpe_set_alphabet(tp_bpe *bpe, const tp_alphabet *alphabet);
/* Appends a word's ids, and adds to `dropped` its bytes that have no token. */
tp_status tp_bpe_encode(tp_bpe *bpe, const char *word, int length, tp_ids *ids, int64_t *dropped);

/* Whether a byte of UTF-8 is other than the first of its character. */
static inline bool tp_is_continuation(char byte) { return (byte & 0xC0) == 0x80; }

#endif
