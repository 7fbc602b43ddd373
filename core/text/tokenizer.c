/* Cutting text into literals and words. */
#include "text/text.h"

typedef struct {
    int32_t id; /* -1 if no literal ends here */
    bool special;
} trie_node;

/* Node 0 is the root, once there is a literal. */
typedef struct {
    TP_ARRAY(trie_node) nodes;
    tp_table edges;
    bool starts[256];
} trie;

typedef struct {
    tp_pattern *pattern;
    bool prefix_space;
    TP_ARRAY(char) prefixed;
} stage;

struct tp_tokenizer {
    tp_bpe *bpe;
    trie literals[2]; /* the early and the late */
    stage stages[TP_MOST_PATTERNS];
    int stage_count;
    tp_ids frames[2]; /* before and after */
};

tp_tokenizer *tp_tokenizer_new(bool whole_words) {
    tp_tokenizer *tokenizer = tp_calloc(1, sizeof *tokenizer);
    if (!tokenizer) return NULL;
    tokenizer->bpe = tp_bpe_new(whole_words);
    if (tokenizer->bpe) return tokenizer;
    tp_tokenizer_free(tokenizer);
    return NULL;
}

void tp_tokenizer_free(tp_tokenizer *tokenizer) {
    if (!tokenizer) return;
    tp_bpe_free(tokenizer->bpe);
    for (int i = 0; i < 2; i++) {
        free(tokenizer->literals[i].nodes.at);
        free(tokenizer->literals[i].edges.slots);
        free(tokenizer->frames[i].at);
    }
    for (int i = 0; i < tokenizer->stage_count; i++) {
        tp_pattern_free(tokenizer->stages[i].pattern);
        free(tokenizer->stages[i].prefixed.at);
    }
    free(tokenizer);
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

static tp_hash edge_key(uintptr_t node, char byte) { return tp_hash_of(node << 8 | (uint8_t)byte); }

tp_status tp_tokenizer_add_literal(tp_tokenizer *tokenizer, const char *text, int length, int id, bool special,
                                   bool late) {
    TP_TRY(check_token(length, id));
    trie *literals = tokenizer->literals + late;
    if (!TP_RESERVE(literals->nodes, length + 1)) return tp_failure();
    if (!literals->nodes.count) literals->nodes.at[literals->nodes.count++] = (trie_node){.id = -1};
    uintptr_t node = 0;
    for (int i = 0; i < length; i++) {
        tp_hash edge = edge_key(node, text[i]);
        node = tp_table_get(&literals->edges, edge);
        if (node) continue;
        node = (uintptr_t)literals->nodes.count++;
        literals->nodes.at[node] = (trie_node){.id = -1};
        TP_TRY(tp_table_put(&literals->edges, edge, node));
    }
    literals->nodes.at[node] = (trie_node){id, special};
    literals->starts[(uint8_t)*text] = true;
    return TP_OK;
}

tp_status tp_tokenizer_add_pattern(tp_tokenizer *tokenizer, const char *pattern, bool prefix_space) {
    if (tokenizer->stage_count == TP_MOST_PATTERNS)
        return tp_fail(TP_INVALID, "a tokenizer has at most %d pre-tokenizers", TP_MOST_PATTERNS);
    stage added = {.pattern = pattern ? tp_pattern_new(pattern) : NULL, .prefix_space = prefix_space};
    if (pattern && !added.pattern) return tp_failure();
    tokenizer->stages[tokenizer->stage_count++] = added;
    return TP_OK;
}

tp_status tp_tokenizer_add_frame(tp_tokenizer *tokenizer, int id, bool after) {
    TP_TRY(check_token(1, id));
    return TP_PUSH(tokenizer->frames[after], id) ? TP_OK : tp_failure();
}

/* ---- Encoding ---- */

typedef struct {
    tp_tokenizer *tokenizer;
    tp_encode_options *options;
    tp_ids ids;
} job;

static tp_status encode_word(job *job, const char *word, int length) {
    return tp_bpe_encode(job->tokenizer->bpe, word, length, &job->ids, &job->options->dropped);
}

/* Valid UTF-8, through the stages from `depth` on. */
static tp_status cut_words(job *job, int depth, const char *text, int length) {
    if (!length) return TP_OK;
    if (depth == job->tokenizer->stage_count) return encode_word(job, text, length);
    stage *stage = job->tokenizer->stages + depth;
    if (stage->prefix_space && *text != ' ') {
        if (!TP_RESERVE(stage->prefixed, length + 1)) return tp_failure();
        stage->prefixed.at[0] = ' ';
        memcpy(stage->prefixed.at + 1, text, (size_t)length++);
        text = stage->prefixed.at;
    }
    if (!stage->pattern) return cut_words(job, depth + 1, text, length);
    for (tp_match match = {0}; match.end < length;) {
        int at = match.end;
        TP_TRY(tp_pattern_next(stage->pattern, text, length, &match));
        TP_TRY(cut_words(job, depth + 1, text + at, match.start - at));
        TP_TRY(cut_words(job, depth + 1, text + match.start, match.end - match.start));
    }
    return TP_OK;
}

static tp_status cut_invalid(job *job, const char *text, int length) {
    for (int at = 0; at < length; at++) {
        int valid = (int)tp_utf8_valid_length(text + at, length - at);
        TP_TRY(cut_words(job, 0, text + at, valid));
        at += valid;
        if (at < length) TP_TRY(encode_word(job, text + at, 1));
    }
    return TP_OK;
}

/* The length of the longest literal at the start of `text`, or 0. */
static int longest_literal(const trie *literals, const char *text, int length, trie_node *literal) {
    int longest = 0;
    uintptr_t node = 0;
    for (int i = 0; i < length && (node = tp_table_get(&literals->edges, edge_key(node, text[i]))); i++) {
        if (literals->nodes.at[node].id < 0) continue;
        *literal = literals->nodes.at[node];
        longest = i + 1;
    }
    return longest;
}

static tp_status cut_literals(job *job, int pass, const char *text, int length) {
    if (pass == TP_LENGTH(job->tokenizer->literals)) return cut_invalid(job, text, length);
    const trie *literals = job->tokenizer->literals + pass;
    int done = 0;
    for (int at = 0, width = 0; at < length && literals->nodes.count; at += width ? width : 1) {
        trie_node literal = {0};
        width = literals->starts[(uint8_t)text[at]] ? longest_literal(literals, text + at, length - at, &literal) : 0;
        if (!width || (literal.special && job->options->specials_as_text)) continue;
        TP_TRY(cut_literals(job, pass + 1, text + done, at - done));
        if (!TP_PUSH(job->ids, literal.id)) return tp_failure();
        done = at + width;
    }
    return cut_literals(job, pass + 1, text + done, length - done);
}

static tp_status add_frame(job *job, const tp_ids *frame) {
    for (int i = 0; i < frame->count && !job->options->unframed; i++)
        if (!TP_PUSH(job->ids, frame->at[i])) return tp_failure();
    return TP_OK;
}

tp_tensor *tp_tokenizer_encode(tp_tokenizer *tokenizer, const char *text, int64_t length, tp_encode_options *options) {
    if (length < 0 || length >= TP_MOST_TEXT_BYTES) return tp_refuse("encode: a text must be under 1 GiB; divide it");
    job job = {.tokenizer = tokenizer, .options = options};
    options->dropped = 0;
    bool failed = add_frame(&job, tokenizer->frames) || cut_literals(&job, 0, text, (int)length) ||
                  add_frame(&job, tokenizer->frames + 1);
    tp_tensor *ids = failed ? NULL : tp_from_bytes(job.ids.at, 1, &(int64_t){job.ids.count}, TP_INT32, TP_CPU);
    free(job.ids.at);
    return ids;
}
