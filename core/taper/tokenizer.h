/* BPE tokenizers. A text is cut at added tokens, normalized, and cut into words by each step in turn. Each word's bytes
 * or characters are then merged by rank. Add everything before the first text is encoded, and the normalizers before
 * the added tokens. */

typedef struct tp_tokenizer tp_tokenizer;

enum { TP_MOST_TOKENS = 1 << 24, TP_MOST_TOKEN_BYTES = 4096, TP_MOST_PATTERNS = 16, TP_MOST_TEXT_BYTES = 1 << 30 };

/* With `whole_words`, a word that is a token is taken without merging. */
tp_tokenizer *tp_tokenizer_new(bool whole_words);
void tp_tokenizer_free(tp_tokenizer *tokenizer);

/* ---- The vocabulary ---- */

/* Returns the token's place in the vocabulary, by which the calls below name it, or -1. */
int tp_tokenizer_add_token(tp_tokenizer *tokenizer, const char *bytes, int length, int id);
/* Earlier merges apply first. */
tp_status tp_tokenizer_add_merge(tp_tokenizer *tokenizer, int left, int right, int merged);

/* What merging starts from. Without a call it is a word's bytes, and one that is no token is left out. */
typedef struct {
    bool characters;   /* start from characters */
    int fallback[256]; /* the token for each byte of a character that is no token, or -1 */
    int unknown;       /* the token for what is still left, or -1 */
    bool fuse_unknown; /* one such token for a run */
} tp_alphabet;

tp_status tp_tokenizer_set_alphabet(tp_tokenizer *tokenizer, const tp_alphabet *alphabet);

/* ---- Added tokens: cut out wherever their text occurs, the longest first ---- */

typedef struct {
    int id;
    bool special;
    bool normalized;     /* sought in the normalized text between the others */
    bool single_word;    /* not next to a letter, a digit or "_" */
    bool lstrip, rstrip; /* takes the white space before it, or after it */
} tp_added_token;

tp_status tp_tokenizer_add_added_token(tp_tokenizer *tokenizer, const char *text, int length,
                                       const tp_added_token *token);
/* The short form of that call, where `late` is `normalized`. */
tp_status tp_tokenizer_add_literal(tp_tokenizer *tokenizer, const char *text, int length, int id, bool special,
                                   bool late);
/* A token that goes before or after every text. */
tp_status tp_tokenizer_add_frame(tp_tokenizer *tokenizer, int id, bool after);

/* ---- Steps. Patterns are Oniguruma's ---- */

enum {
    TP_TEXT_NFC,
    TP_TEXT_NFD,
    TP_TEXT_NFKC,
    TP_TEXT_NFKD,
    TP_TEXT_REPLACE,         /* each match of `pattern` by `text` */
    TP_TEXT_PREPEND,         /* `text` to each piece */
    TP_TEXT_PREPEND_MISSING, /* likewise, unless the piece starts with it */
    TP_TEXT_PREPEND_FIRST,   /* likewise, and only at the start of the whole text */
    /* The rest cut at the matches of `pattern`, and differ in where a match goes. */
    TP_TEXT_SPLIT_ISOLATED,
    TP_TEXT_SPLIT_REMOVED,
    TP_TEXT_SPLIT_WITH_PREVIOUS,
    TP_TEXT_SPLIT_WITH_NEXT,
    TP_TEXT_SPLIT_CONTIGUOUS,
};

typedef struct {
    int kind;
    const char *pattern, *text;
    bool invert;     /* a split takes what lies between the matches for the matches */
    bool normalizer; /* comes before the normalized added tokens are sought; no split can */
} tp_text_step;

tp_status tp_tokenizer_add_step(tp_tokenizer *tokenizer, const tp_text_step *step);
/* The short form of two steps: with `prefix_space` a missing space is prepended, and then the matches of `pattern`, if
 * it is not NULL, are isolated. */
tp_status tp_tokenizer_add_pattern(tp_tokenizer *tokenizer, const char *pattern, bool prefix_space);

/* ---- Encoding ---- */

typedef struct {
    bool unframed;         /* leave out the tokens around the text */
    bool specials_as_text; /* special added tokens are ordinary text */
    int64_t dropped;       /* set by the call: the bytes that no token stands for */
} tp_encode_options;

/* int32 ids on the CPU. Each byte that is not part of valid UTF-8 is a word of its own. */
tp_tensor *tp_tokenizer_encode(tp_tokenizer *tokenizer, const char *text, int64_t length, tp_encode_options *options);
