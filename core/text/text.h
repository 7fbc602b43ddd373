/* The parts of a tokenizer: patterns that find words, and the merges that turn a word into tokens. */
#ifndef TP_TEXT_H
#define TP_TEXT_H

#include "base/base.h"

typedef TP_ARRAY(int32_t) tp_ids;

/* ---- Patterns (pattern.c) ---- */

typedef struct tp_pattern tp_pattern;

tp_pattern *tp_pattern_new(const char *source);
void tp_pattern_free(tp_pattern *pattern);
/* The first non-empty match at or after `from` in valid UTF-8. With none, both ends are `length`. */
tp_status tp_pattern_find(tp_pattern *pattern, const char *text, int length, int from, int *start, int *end);
/* How many bytes at the start of `text` are valid UTF-8. */
int tp_pattern_valid_length(tp_pattern *pattern, const char *text, int length);

/* ---- Merges (bpe.c) ---- */

typedef struct tp_bpe tp_bpe;

tp_bpe *tp_bpe_new(bool whole_words);
void tp_bpe_free(tp_bpe *bpe);
int tp_bpe_add_token(tp_bpe *bpe, const char *bytes, int length, int id);
tp_status tp_bpe_add_merge(tp_bpe *bpe, int left, int right, int merged);
/* Appends a word's ids, and adds to `dropped` its bytes that have no token. */
tp_status tp_bpe_encode(tp_bpe *bpe, const char *word, int length, tp_ids *ids, int64_t *dropped);

#endif
