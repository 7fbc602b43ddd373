#include "base/base.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

void tp_print(tp_text *text, const char *format, ...) {
    if (text->failed) return;
    va_list args;
    va_start(args, format);
    int length = vsnprintf(NULL, 0, format, args);
    va_end(args);
    text->failed = !TP_RESERVE(*text, length + 1);
    if (text->failed) return;
    va_start(args, format);
    text->count += vsnprintf(text->at + text->count, (size_t)length + 1, format, args);
    va_end(args);
}

const char *tp_brief(const char *format, ...) {
    static _Thread_local char ring[32][256];
    static _Thread_local unsigned next;
    char *text = ring[next++ % TP_LENGTH(ring)];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof ring[0], format, args);
    va_end(args);
    return text;
}

const char *tp_shape_text(int rank, const int64_t *shape) {
    char sizes[TP_MAX_RANK * 24] = "";
    int length = 0;
    for (int d = 0; d < rank && d < TP_MAX_RANK; d++)
        length += snprintf(sizes + length, sizeof sizes - (size_t)length, "%s%" PRId64, d ? ", " : "", shape[d]);
    return tp_brief("(%s)", sizes);
}
