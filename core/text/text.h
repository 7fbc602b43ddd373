/* Tokenizers: text to token ids. tokenizer.c cuts a text into words with the patterns of pattern.c, and bpe.c merges
 * each word's bytes into tokens. lua/taper/tokenizer reads the files and builds one through taper/tokenizer.h.
 * This folder is a leaf: it may use base/ and the tensors of taper.h, and nothing in the core uses it. */
#ifndef TP_TEXT_H
#define TP_TEXT_H

#include "base/base.h"

typedef TP_ARRAY(int32_t) tp_ids;

/* ---- Patterns (pattern.c) ---- */

typedef struct tp_pattern tp_pattern;

tp_pattern *tp_pattern_new(const char *source);
void tp_pattern_free(tp_pattern *pattern);
/* Bytes [start, end) of a text. With nothing found, both are the text's length. */
typedef struct {
    int start, end;
    bool found;
} tp_match;

/* Moves `match`, which starts zeroed, to the next one in valid UTF-8. As in the tokenizers library, an empty match
 * counts unless the one before ends there. */
tp_status tp_pattern_next(tp_pattern *pattern, const char *text, int length, tp_match *match);

/* ---- Merges (bpe.c) ---- */

typedef struct tp_bpe tp_bpe;

tp_bpe *tp_bpe_new(bool whole_words);
void tp_bpe_free(tp_bpe *bpe);
int tp_bpe_add_token(tp_bpe *bpe, const char *bytes, int length, int id);
tp_status tp_bpe_add_merge(tp_bpe *bpe, int left, int right, int merged);
/* Appends a word's ids, and adds to `dropped` its bytes that have no token. */
tp_status tp_bpe_encode(tp_bpe *bpe, const char *word, int length, tp_ids *ids, int64_t *dropped);

#endif
