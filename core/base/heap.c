/* Counts host allocations and makes them fail on demand, for the specs. The linker sends every allocating call in the
 * core here (base.mk), so none is missed. Until tp_heap_watch turns this on, each costs one test of a flag. */
#include "base/base.h"

#include <errno.h>

/* Atomic, since kernels compile on several threads. */
atomic_bool tp_heap_watching;
static struct { atomic_llong requests, refused, blocks, first_refused, refusals; } heap;

void tp_heap_watch(bool on) {
    heap.requests = heap.refused = heap.blocks = heap.refusals = 0;
    tp_heap_watching = on;
}

void tp_heap_fail(int64_t after, int64_t count) {
    heap.first_refused = heap.requests + after;
    heap.refusals = count;
}

void tp_heap_counts(tp_heap_stats *stats) { *stats = (tp_heap_stats){heap.requests, heap.refused, heap.blocks}; }

static bool should_fail(void) {
    int64_t past = heap.requests++ - heap.first_refused;
    if (past < 0 || past >= heap.refusals) return false;
    heap.refused++;
    errno = ENOMEM;
    return true;
}

static void *counted(void *block) {
    heap.blocks += block != NULL;
    return block;
}

/* NOLINTBEGIN(*reserved-identifier,cert-dcl*): the linker chooses these names. */
#define ALLOCATOR(name, parameters, arguments)                                                                         \
    void *__real_##name parameters;                                                                                    \
    void *__wrap_##name parameters {                                                                                   \
        if (!tp_heap_watched()) return __real_##name arguments;                                                        \
        return should_fail() ? NULL : counted(__real_##name arguments);                                                \
    }

ALLOCATOR(malloc, (size_t bytes), (bytes))
ALLOCATOR(calloc, (size_t count, size_t size), (count, size))
ALLOCATOR(aligned_alloc, (size_t alignment, size_t bytes), (alignment, bytes))
ALLOCATOR(strdup, (const char *text), (text))
ALLOCATOR(strndup, (const char *text, size_t most), (text, most))

void *__real_realloc(void *block, size_t bytes);
void *__wrap_realloc(void *block, size_t bytes) {
    if (!tp_heap_watched()) return __real_realloc(block, bytes);
    if (should_fail()) return NULL;
    return block ? __real_realloc(block, bytes) : counted(__real_realloc(NULL, bytes));
}

int __real_posix_memalign(void **block, size_t alignment, size_t bytes);
int __wrap_posix_memalign(void **block, size_t alignment, size_t bytes) {
    if (!tp_heap_watched()) return __real_posix_memalign(block, alignment, bytes);
    int error = should_fail() ? ENOMEM : __real_posix_memalign(block, alignment, bytes);
    heap.blocks += !error;
    return error;
}

void __real_free(void *block);
void __wrap_free(void *block) {
    if (tp_heap_watched()) heap.blocks -= block != NULL;
    __real_free(block);
}
/* NOLINTEND(*reserved-identifier,cert-dcl*) */
