/* UTF-8, through utf8proc. */
#include "base/base.h"

#include <utf8proc.h>

enum { LONGEST_CHARACTER = 4, CONTINUATION = 0x80 };

int64_t tp_utf8_valid_length(const char *text, int64_t length) {
    const uint8_t *bytes = (const uint8_t *)text;
    int64_t at = 0;
    for (int32_t code; at < length;) {
        int64_t width = bytes[at] < CONTINUATION ? 1 : utf8proc_iterate(bytes + at, length - at, &code);
        if (width < 0) break;
        at += width;
    }
    return at;
}

void tp_utf8_mask_controls(char *text) {
    for (int32_t code; *text;) {
        int64_t width =
            tp_max(utf8proc_iterate((const uint8_t *)text, (int64_t)strnlen(text, LONGEST_CHARACTER), &code), 1);
        if (utf8proc_category(code) == UTF8PROC_CATEGORY_CC) memset(text, '?', (size_t)width);
        text += width;
    }
}

/* Bytes are the start of a character exactly when the lowest continuation bytes complete them to one. */
int tp_utf8_invalid_length(const char *text, int64_t length) {
    uint8_t completed[LONGEST_CHARACTER] = {(uint8_t)*text, CONTINUATION, CONTINUATION, CONTINUATION};
    int count = 1;
    for (int32_t code; count < length && count < LONGEST_CHARACTER; count++) {
        completed[count] = (uint8_t)text[count];
        if (utf8proc_iterate(completed, LONGEST_CHARACTER, &code) < 0) break;
    }
    return count;
}
