/* Finds added tokens in a text, as the tokenizers library does. */
#include "text/text.h"

#include <utf8proc.h>

static tp_hash edge_key(uintptr_t node, char byte) { return tp_hash_of(node << 8 | (uint8_t)byte); }

tp_status tp_added_put(tp_added_tokens *tokens, const char *text, int length, const tp_added_token *token) {
    if (!length) return tp_fail(TP_INVALID, "added token %d is empty once it is normalized", token->id);
    if (!TP_RESERVE(tokens->nodes, length + 1)) return tp_failure();
    if (!tokens->nodes.count) tokens->nodes.at[tokens->nodes.count++] = (tp_added_token){.id = -1};
    uintptr_t node = 0;
    for (int i = 0; i < length; i++) {
        tp_hash edge = edge_key(node, text[i]);
        node = tp_table_get(&tokens->edges, edge);
        if (node) continue;
        node = (uintptr_t)tokens->nodes.count++;
        tokens->nodes.at[node] = (tp_added_token){.id = -1};
        TP_TRY(tp_table_put(&tokens->edges, edge, node));
    }
    tokens->nodes.at[node] = *token;
    tokens->starts[(uint8_t)*text] = true;
    return TP_OK;
}

void tp_added_free(tp_added_tokens *tokens) {
    free(tokens->nodes.at);
    free(tokens->edges.slots);
}

/* ---- The characters around a token. A byte that is not UTF-8, and either end of the text, is -1 ---- */

static int32_t character_at(const char *text, int length, int at, int *end) {
    int32_t code = -1;
    *end = at + (int)utf8proc_iterate((const uint8_t *)text + at, length - at, &code);
    return code;
}

static int32_t character_before(const char *text, int at, int *start) {
    int end = 0;
    for (*start = at - 1; *start > 0 && *start > at - 4 && tp_is_continuation(text[*start]);) --*start;
    int32_t code = at ? character_at(text, at, *start, &end) : -1;
    return end == at ? code : -1;
}

static bool is_space(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    bool is_separator = category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
    return is_separator || (code >= '\t' && code <= '\r') || code == 0x85;
}

/* A letter, a mark, a digit, a connector such as "_", or one of the two joiners. */
static bool is_word(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    bool is_alphanumeric = category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL;
    return is_alphanumeric || category == UTF8PROC_CATEGORY_PC || code == 0x200C || code == 0x200D;
}

/* ---- Searching ---- */

/* The longest token that starts at `match->start`, with its end in `match`; or NULL. */
static const tp_added_token *longest_at(const tp_added_tokens *tokens, const char *text, int length, tp_match *match) {
    const tp_added_token *longest = NULL;
    uintptr_t node = 0;
    for (int i = match->start; i < length && (node = tp_table_get(&tokens->edges, edge_key(node, text[i]))); i++) {
        if (tokens->nodes.at[node].id < 0) continue;
        longest = tokens->nodes.at + node;
        match->end = i + 1;
    }
    return longest;
}

const tp_added_token *tp_added_next(const tp_added_tokens *tokens, const char *text, int length, bool skip_special,
                                    int *from, tp_match *match) {
    int earliest = *from, edge = 0;
    for (; *from < length && tokens->nodes.count; *from = match->end) {
        *match = (tp_match){*from, *from + 1, true};
        const tp_added_token *token =
            tokens->starts[(uint8_t)text[*from]] ? longest_at(tokens, text, length, match) : NULL;
        if (!token || (token->special && skip_special)) continue;
        if (token->single_word && (is_word(character_before(text, match->start, &edge)) ||
                                   is_word(character_at(text, length, match->end, &edge))))
            continue;
        *from = match->end;
        while (token->lstrip && match->start > earliest && is_space(character_before(text, match->start, &edge)))
            match->start = edge;
        while (token->rstrip && is_space(character_at(text, length, match->end, &edge))) match->end = edge;
        return token;
    }
    *match = (tp_match){length, length, false};
    return NULL;
}
