/* Takes a text through added tokens, normalizers and splits to words, and hands those to BPE. Each piece goes all the
 * way before the next is cut, so little is held besides the text and its ids. */
#include "text/text.h"

enum { MOST_NORMALIZERS = 16, MOST_STEPS = MOST_NORMALIZERS + 3 * TP_MOST_PATTERNS };

struct tp_tokenizer {
    tp_bpe *bpe;
    tp_added_tokens added, added_normalized;
    tp_step steps[MOST_STEPS]; /* the normalizers come first */
    int step_count, normalizer_count, split_count;
    tp_ids frames[2]; /* before and after */
};

tp_tokenizer *tp_tokenizer_new(bool whole_words) {
    tp_tokenizer *tokenizer = tp_calloc(1, sizeof *tokenizer);
    if (!tokenizer) return NULL;
    tokenizer->bpe = tp_bpe_new(whole_words);
    if (tokenizer->bpe) return tokenizer;
    free(tokenizer);
    return NULL;
}

static void free_step(const tp_step *step) {
    tp_pattern_free(step->pattern);
    free(step->text);
}

void tp_tokenizer_free(tp_tokenizer *tokenizer) {
    if (!tokenizer) return;
    tp_bpe_free(tokenizer->bpe);
    tp_added_free(&tokenizer->added);
    tp_added_free(&tokenizer->added_normalized);
    for (int i = 0; i < TP_LENGTH(tokenizer->frames); i++) free(tokenizer->frames[i].at);
    for (int i = 0; i < tokenizer->step_count; i++) free_step(tokenizer->steps + i);
    free(tokenizer);
}

static bool is_split(int kind) { return kind >= TP_TEXT_SPLIT_ISOLATED; }

static bool is_utf8(const char *text, int64_t length) { return tp_utf8_valid_length(text, length) == length; }

static tp_status normalize(const tp_tokenizer *tokenizer, tp_piece *piece) {
    for (int i = 0; i < tokenizer->normalizer_count; i++) TP_TRY(tp_rewrite(tokenizer->steps + i, piece));
    return TP_OK;
}

/* ---- Building ---- */

static tp_status check_token(int length, int id) {
    if (id < 0 || id >= TP_MOST_TOKENS) return tp_fail(TP_INVALID, "id %d is not in [0, %d)", id, TP_MOST_TOKENS);
    if (length < 1 || length > TP_MOST_TOKEN_BYTES)
        return tp_fail(TP_INVALID, "token %d has %d bytes, not 1 to %d", id, length, TP_MOST_TOKEN_BYTES);
    return TP_OK;
}

int tp_tokenizer_add_token(tp_tokenizer *tokenizer, const char *bytes, int length, int id) {
    return check_token(length, id) ? -1 : tp_bpe_add_token(tokenizer->bpe, bytes, length, id);
}

tp_status tp_tokenizer_add_merge(tp_tokenizer *tokenizer, int left, int right, int merged) {
    return tp_bpe_add_merge(tokenizer->bpe, left, right, merged);
}

tp_status tp_tokenizer_set_alphabet(tp_tokenizer *tokenizer, const tp_alphabet *alphabet) {
    return tp_bpe_set_alphabet(tokenizer->bpe, alphabet);
}

tp_status tp_tokenizer_add_added_token(tp_tokenizer *tokenizer, const char *text, int length,
                                       const tp_added_token *token) {
    TP_TRY(check_token(length, token->id));
    if (!token->normalized || !is_utf8(text, length)) return tp_added_put(&tokenizer->added, text, length, token);
    tp_piece piece = {.text = text, .length = length};
    tp_status status = normalize(tokenizer, &piece);
    if (!status) status = tp_added_put(&tokenizer->added_normalized, piece.text, piece.length, token);
    free(piece.owned);
    return status;
}

tp_status tp_tokenizer_add_literal(tp_tokenizer *tokenizer, const char *text, int length, int id, bool special,
                                   bool late) {
    tp_added_token token = {.id = id, .special = special, .normalized = late};
    return tp_tokenizer_add_added_token(tokenizer, text, length, &token);
}

tp_status tp_tokenizer_add_frame(tp_tokenizer *tokenizer, int id, bool after) {
    TP_TRY(check_token(1, id));
    return TP_PUSH(tokenizer->frames[after], id) ? TP_OK : tp_failure();
}

static tp_status check_step(const tp_tokenizer *tokenizer, const tp_text_step *step) {
    int kind = step->kind;
    if (kind < 0 || kind > TP_TEXT_SPLIT_CONTIGUOUS) return tp_fail(TP_INVALID, "there is no step of kind %d", kind);
    bool has_pattern = kind == TP_TEXT_REPLACE || is_split(kind), has_text = kind >= TP_TEXT_REPLACE && !is_split(kind);
    if (has_pattern != (step->pattern != NULL) || has_text != (step->text != NULL) ||
        (has_text && !is_utf8(step->text, (int64_t)strlen(step->text))))
        return tp_fail(TP_INVALID, "a step of kind %d has the wrong pattern or text", kind);
    if (step->normalizer && (is_split(kind) || tokenizer->normalizer_count < tokenizer->step_count))
        return tp_fail(TP_INVALID, "a normalizer cannot split, or follow another kind of step");
    if (step->normalizer && tokenizer->normalizer_count == MOST_NORMALIZERS)
        return tp_fail(TP_INVALID, "a tokenizer has at most %d normalizers", MOST_NORMALIZERS);
    if (tokenizer->step_count == MOST_STEPS || tokenizer->split_count + is_split(kind) > TP_MOST_PATTERNS)
        return tp_fail(TP_INVALID, "a tokenizer has at most %d pre-tokenizers", TP_MOST_PATTERNS);
    return TP_OK;
}

tp_status tp_tokenizer_add_step(tp_tokenizer *tokenizer, const tp_text_step *step) {
    TP_TRY(check_step(tokenizer, step));
    tp_step added = {.kind = step->kind, .invert = step->invert};
    if (step->pattern && !(added.pattern = tp_pattern_new(step->pattern))) return tp_failure();
    if (step->text && !(added.text = strdup(step->text))) {
        free_step(&added);
        return tp_fail(TP_OUT_OF_MEMORY, "out of host memory");
    }
    tokenizer->steps[tokenizer->step_count++] = added;
    tokenizer->normalizer_count += step->normalizer;
    tokenizer->split_count += is_split(step->kind);
    return TP_OK;
}

tp_status tp_tokenizer_add_pattern(tp_tokenizer *tokenizer, const char *pattern, bool prefix_space) {
    tp_text_step prefix = {.kind = TP_TEXT_PREPEND_MISSING, .text = " "};
    tp_text_step split = {.kind = TP_TEXT_SPLIT_ISOLATED, .pattern = pattern};
    if (prefix_space) TP_TRY(tp_tokenizer_add_step(tokenizer, &prefix));
    return pattern ? tp_tokenizer_add_step(tokenizer, &split) : TP_OK;
}

/* ---- Encoding, from the last stage up to the first ---- */

typedef struct job {
    const tp_tokenizer *tokenizer;
    tp_encode_options *options;
    tp_ids ids;
} job;

static tp_piece part_of(const tp_piece *piece, int start, int end) {
    return (tp_piece){.text = piece->text + start, .length = end - start, .first = piece->first && !start};
}

static tp_status encode_word(job *job, const char *word, int length) {
    return tp_bpe_encode(job->tokenizer->bpe, word, length, &job->ids, &job->options->dropped);
}

static tp_status run_steps(job *job, const tp_step *step, tp_piece piece);

/* Whether a split keeps two neighbouring stretches together, given which of them are matches. */
static bool joins(int kind, bool before, bool after) {
    if (kind == TP_TEXT_SPLIT_WITH_PREVIOUS) return !before && after;
    if (kind == TP_TEXT_SPLIT_WITH_NEXT) return before && !after;
    return kind == TP_TEXT_SPLIT_CONTIGUOUS && before == after;
}

/* The word that a split is gathering. `matched` is about its last stretch. */
typedef struct {
    int start, end;
    bool matched;
} open_word;

static tp_status close_word(job *job, const tp_step *step, const tp_piece *piece, const open_word *word) {
    if (word->start == word->end || (word->matched && step->kind == TP_TEXT_SPLIT_REMOVED)) return TP_OK;
    return run_steps(job, step + 1, part_of(piece, word->start, word->end));
}

/* Adds the stretch that ends at `end` to the word, or starts the next word with it. */
static tp_status add_stretch(job *job, const tp_step *step, const tp_piece *piece, open_word *word, int end,
                             bool matched) {
    if (!joins(step->kind, word->matched, matched)) {
        TP_TRY(close_word(job, step, piece, word));
        word->start = word->end;
    }
    word->end = end;
    word->matched = matched;
    return TP_OK;
}

/* A piece's stretches are its matches, and the gaps between them that are not empty. */
static tp_status split(job *job, const tp_step *step, const tp_piece *piece) {
    open_word word = {0};
    for (tp_match match = {0}; word.end < piece->length;) {
        TP_TRY(tp_pattern_next(step->pattern, piece->text, piece->length, &match));
        if (word.end < match.start) TP_TRY(add_stretch(job, step, piece, &word, match.start, step->invert));
        if (match.found) TP_TRY(add_stretch(job, step, piece, &word, match.end, !step->invert));
    }
    return close_word(job, step, piece, &word);
}

/* Takes a piece through the steps from `step` on. */
static tp_status run_steps(job *job, const tp_step *step, tp_piece piece) {
    const tp_step *end = job->tokenizer->steps + job->tokenizer->step_count;
    tp_status status = TP_OK;
    while (step < end && !is_split(step->kind) && !status) status = tp_rewrite(step++, &piece);
    if (!status && piece.length)
        status = step < end ? split(job, step, &piece) : encode_word(job, piece.text, piece.length);
    free(piece.owned);
    return status;
}

static tp_status pre_tokenize(job *job, tp_piece piece) {
    return run_steps(job, job->tokenizer->steps + job->tokenizer->normalizer_count, piece);
}

/* Gives the ids of the added tokens in a piece, and hands what lies between them to `next`. */
static tp_status cut_added(job *job, const tp_added_tokens *tokens, const tp_piece *piece,
                           tp_status (*next)(struct job *, tp_piece)) {
    bool skip_special = job->options->specials_as_text;
    for (int from = 0, done = 0;;) {
        tp_match match;
        const tp_added_token *token = tp_added_next(tokens, piece->text, piece->length, skip_special, &from, &match);
        if (done < match.start) TP_TRY(next(job, part_of(piece, done, match.start)));
        if (!token) return TP_OK;
        if (!TP_PUSH(job->ids, token->id)) return tp_failure();
        done = match.end;
    }
}

static tp_status encode_valid(job *job, tp_piece piece) {
    tp_status status = normalize(job->tokenizer, &piece);
    if (!status) status = cut_added(job, &job->tokenizer->added_normalized, &piece, pre_tokenize);
    free(piece.owned);
    return status;
}

/* Makes a word of each byte that is not UTF-8, so that no step sees one. */
static tp_status cut_invalid(job *job, tp_piece piece) {
    for (int at = 0; at < piece.length; at++) {
        int start = at;
        at += (int)tp_utf8_valid_length(piece.text + at, piece.length - at);
        TP_TRY(encode_valid(job, part_of(&piece, start, at)));
        if (at < piece.length) TP_TRY(encode_word(job, piece.text + at, 1));
    }
    return TP_OK;
}

static tp_status add_frame(job *job, const tp_ids *frame) {
    for (int i = 0; i < frame->count && !job->options->unframed; i++)
        if (!TP_PUSH(job->ids, frame->at[i])) return tp_failure();
    return TP_OK;
}

/* A tensor that takes over the memory of the ids, unless it fails. */
static tp_tensor *adopt(tp_ids *ids) {
    int32_t *trimmed = realloc(ids->at, (size_t)tp_max(ids->count, 1) * sizeof *trimmed);
    if (!trimmed) return tp_set_error(TP_OUT_OF_MEMORY, "out of host memory"), NULL;
    ids->at = trimmed;
    tp_layout layout = {.rank = 1, .shape = {ids->count}, .strides = {1}};
    layout.dtype = layout.stored = TP_INT32;
    layout.device = TP_CPU;
    return tp_adopt(trimmed, &layout, free, trimmed);
}

tp_tensor *tp_tokenizer_encode(tp_tokenizer *tokenizer, const char *text, int64_t length, tp_encode_options *options) {
    if (length < 0 || length >= TP_MOST_TEXT_BYTES) return tp_refuse("encode: a text must be under 1 GiB; divide it");
    job job = {.tokenizer = tokenizer, .options = options};
    tp_piece whole = {.text = text, .length = (int)length, .first = true};
    options->dropped = 0;
    bool failed = add_frame(&job, tokenizer->frames) || cut_added(&job, &tokenizer->added, &whole, cut_invalid) ||
                  add_frame(&job, tokenizer->frames + 1);
    tp_tensor *ids = failed ? NULL : adopt(&job.ids);
    if (!ids) free(job.ids.at);
    return ids;
}
