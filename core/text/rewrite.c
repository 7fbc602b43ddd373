/* The steps that change a text: Unicode's normal forms, replacing and prepending. */
#include "text/text.h"

#include <utf8proc.h>

/* A piece that is being edited from left to right. Its bytes before `done` have gone to `result`. */
typedef struct {
    const tp_piece *piece;
    TP_ARRAY(char) result;
    int done;
    bool changed;
} editor;

static tp_status append(editor *editor, const char *text, int64_t length) {
    if (editor->result.count + length >= TP_MOST_TEXT_BYTES)
        return tp_fail(TP_INVALID, "encode: the normalized text must be under 1 GiB; divide it");
    if (!length) return TP_OK;
    if (!TP_RESERVE(editor->result, (int)length)) return tp_failure();
    memcpy(editor->result.at + editor->result.count, text, (size_t)length);
    editor->result.count += (int)length;
    return TP_OK;
}

/* Puts `text` in place of the piece's bytes [start, end). */
static tp_status edit(editor *editor, int start, int end, const char *text, int64_t length) {
    if (length == end - start && !memcmp(editor->piece->text + start, text, (size_t)length)) return TP_OK;
    TP_TRY(append(editor, editor->piece->text + editor->done, start - editor->done));
    editor->done = end;
    editor->changed = true;
    return append(editor, text, length);
}

static bool is_ascii(char byte) { return !(byte & 0x80); }

/* No normal form changes an ASCII character or joins it to the one before. So each run of other characters is
 * normalized on its own, with the character before it. */
static tp_status normalize(editor *editor, int kind) {
    const char *text = editor->piece->text;
    utf8proc_option_t options = UTF8PROC_STABLE;
    options |= kind == TP_TEXT_NFC || kind == TP_TEXT_NFKC ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE;
    options |= kind == TP_TEXT_NFKC || kind == TP_TEXT_NFKD ? UTF8PROC_COMPAT : 0;
    TP_ARRAY(int32_t) codes = {0};
    tp_status status = TP_OK;
    for (int at = 0, length = editor->piece->length; at < length && !status; at++) {
        if (is_ascii(text[at])) continue;
        int start = (int)tp_max(at - 1, 0);
        while (at < length && !is_ascii(text[at])) at++;
        const uint8_t *run = (const uint8_t *)text + start;
        int64_t count = utf8proc_decompose(run, at - start, codes.at, codes.room, options);
        if (count >= codes.room && count < TP_MOST_TEXT_BYTES) {
            if (!TP_RESERVE(codes, (int)count + 1)) return free(codes.at), tp_failure();
            count = utf8proc_decompose(run, at - start, codes.at, codes.room, options);
        }
        count = count >= 0 && count < codes.room ? utf8proc_reencode(codes.at, count, options) : -1;
        status = count < 0 ? tp_fail(TP_INVALID, "encode: the text cannot be normalized")
                           : edit(editor, start, at, (const char *)codes.at, count);
    }
    free(codes.at);
    return status;
}

static tp_status apply(editor *editor, const tp_step *step) {
    const tp_piece *piece = editor->piece;
    if (step->kind < TP_TEXT_REPLACE) return normalize(editor, step->kind);
    int64_t length = (int64_t)strlen(step->text);
    for (tp_match match = {0}; step->kind == TP_TEXT_REPLACE;) {
        TP_TRY(tp_pattern_next(step->pattern, piece->text, piece->length, &match));
        if (!match.found) return TP_OK;
        TP_TRY(edit(editor, match.start, match.end, step->text, length));
    }
    bool present = length <= piece->length && !memcmp(piece->text, step->text, (size_t)length);
    bool wanted =
        step->kind == TP_TEXT_PREPEND || (!present && (step->kind == TP_TEXT_PREPEND_MISSING || piece->first));
    return wanted ? edit(editor, 0, 0, step->text, length) : TP_OK;
}

tp_status tp_rewrite(const tp_step *step, tp_piece *piece) {
    if (!piece->length) return TP_OK;
    editor editor = {.piece = piece};
    tp_status status = apply(&editor, step);
    if (!status && editor.changed) status = append(&editor, piece->text + editor.done, piece->length - editor.done);
    if (status || !editor.changed) return free(editor.result.at), status;
    free(piece->owned);
    *piece = (tp_piece){editor.result.at, editor.result.count, piece->first, editor.result.at};
    return TP_OK;
}
