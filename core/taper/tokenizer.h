/* Byte-level BPE. Text is cut at added tokens, then into words by each pattern in turn, and each word's bytes are
 * merged by rank. Add everything before the first text is encoded. */

typedef struct tp_tokenizer tp_tokenizer;

enum { TP_MOST_TOKENS = 1 << 24, TP_MOST_TOKEN_BYTES = 4096, TP_MOST_PATTERNS = 16, TP_MOST_TEXT_BYTES = 1 << 30 };

/* With `whole_words`, a word that is a token is taken without merging. */
tp_tokenizer *tp_tokenizer_new(bool whole_words);
void tp_tokenizer_free(tp_tokenizer *tokenizer);

/* Returns the token's place in the vocabulary, for tp_tokenizer_add_merge, or -1. */
int tp_tokenizer_add_token(tp_tokenizer *tokenizer, const char *bytes, int length, int id);
/* Earlier merges apply first. The three tokens are given by place. */
tp_status tp_tokenizer_add_merge(tp_tokenizer *tokenizer, int left, int right, int merged);
/* A token that is cut out wherever its text occurs, the longest first. `late` ones are sought between the others. */
tp_status tp_tokenizer_add_literal(tp_tokenizer *tokenizer, const char *text, int length, int id, bool special,
                                   bool late);
/* Cuts before and after each match of an Oniguruma pattern; NULL cuts nothing. With `prefix_space`, text that does not
 * start with a space gets one first. */
tp_status tp_tokenizer_add_pattern(tp_tokenizer *tokenizer, const char *pattern, bool prefix_space);
/* A token that goes before or after every text. */
tp_status tp_tokenizer_add_frame(tp_tokenizer *tokenizer, int id, bool after);

typedef struct {
    bool unframed;         /* leave out the tokens around the text */
    bool specials_as_text; /* special literals are ordinary text */
    int64_t dropped;       /* set by the call: the bytes that no token stands for */
} tp_encode_options;

/* int32 ids on the CPU. Each byte that is not part of valid UTF-8 is a word of its own. */
tp_tensor *tp_tokenizer_encode(tp_tokenizer *tokenizer, const char *text, int64_t length, tp_encode_options *options);
