/* The last error, interrupts, and checked host allocation. */
#include "base/base.h"

#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>

/* Per thread, since kernels compile on several. Long messages (compiler logs) spill to the heap. */
static _Thread_local struct {
    tp_status status;
    char brief[1024]; /* the message, or its start */
    char *whole;      /* all of a longer one, or NULL */
} last;

static volatile sig_atomic_t interrupted;

void tp_set_error(tp_status status, const char *format, ...) {
    char brief[sizeof last.brief];
    char *whole = NULL;
    va_list args;
    va_start(args, format);
    int length = vsnprintf(brief, sizeof brief, format, args);
    va_end(args);
    if (length >= (int)sizeof brief) whole = malloc((size_t)length + 1);
    if (whole) {
        va_start(args, format);
        vsnprintf(whole, (size_t)length + 1, format, args);
        va_end(args);
    }
    free(last.whole);
    last.whole = whole;
    last.status = status;
    memcpy(last.brief, brief, sizeof brief);
}

const char *tp_last_error(void) { return last.whole ? last.whole : last.brief; }
tp_status tp_last_status(void) { return last.status; }

void tp_interrupt(void) { interrupted = 1; }

tp_status tp_check_interrupt(void) {
    if (!interrupted) return TP_OK;
    interrupted = 0;
    return tp_fail(TP_INTERRUPTED, "interrupted");
}

void *tp_calloc(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory) tp_set_error(TP_OUT_OF_MEMORY, "out of host memory");
    return memory;
}

bool tp_grow(void *items, int *room, int needed, size_t item_size) {
    int64_t wanted = tp_min(tp_max(tp_max(needed, 8), 2 * (int64_t)*room), INT_MAX);
    void *memory;
    memcpy(&memory, items, sizeof memory);
    memory = realloc(memory, (size_t)wanted * item_size);
    if (!memory) {
        tp_set_error(TP_OUT_OF_MEMORY, "out of host memory");
        return false;
    }
    memcpy(items, &memory, sizeof memory);
    *room = (int)wanted;
    return true;
}
