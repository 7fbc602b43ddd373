#include "base/base.h"

#include <inttypes.h>
#include <stdio.h>

void tp_vprint(tp_text *text, const char *format, va_list args) {
    if (text->failed) return;
    va_list again;
    va_copy(again, args);
    int length = vsnprintf(NULL, 0, format, again);
    va_end(again);
    text->failed = !TP_RESERVE(*text, length + 1);
    if (!text->failed) text->count += vsnprintf(text->at + text->count, (size_t)length + 1, format, args);
}

void tp_print(tp_text *text, const char *format, ...) {
    va_list args;
    va_start(args, format);
    tp_vprint(text, format, args);
    va_end(args);
}

/* Short text allocates nothing, so it can describe a failed allocation. */
const char *tp_brief(const char *format, ...) {
    static _Thread_local struct { char small[256], *large; } ring[32];
    static _Thread_local unsigned next;
    unsigned i = next++ % TP_LENGTH(ring);
    free(ring[i].large);
    ring[i].large = NULL;
    va_list args;
    va_start(args, format);
    int length = vsnprintf(ring[i].small, sizeof ring[i].small, format, args);
    va_end(args);
    if (length < (int)sizeof ring[i].small) return ring[i].small;
    ring[i].large = malloc((size_t)length + 1);
    if (!ring[i].large) return "<out of host memory>";
    va_start(args, format);
    vsnprintf(ring[i].large, (size_t)length + 1, format, args);
    va_end(args);
    return ring[i].large;
}

const char *tp_shape_text(int rank, const int64_t *shape) {
    char sizes[TP_MAX_RANK * 24] = "";
    int length = 0;
    for (int d = 0; d < rank && d < TP_MAX_RANK; d++)
        length += snprintf(sizes + length, sizeof sizes - (size_t)length, "%s%" PRId64, d ? ", " : "", shape[d]);
    return tp_brief("(%s)", sizes);
}
