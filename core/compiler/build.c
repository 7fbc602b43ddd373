/* Expands a source's includes, reports a compiler's errors, and compiles in parallel. */
#include "compiler/cache.h"

#include <stdatomic.h>
#include <stdio.h>

typedef struct {
    tp_text text;
    TP_ARRAY(const char *) included;
} Expansion;

enum { NAME_BYTES = 128 };

/* The embedded file that a line includes, looked for beside `includer` first. Leaves its path in `name`. */
static const char *included_by(const char *line, const char *includer, char name[NAME_BYTES]) {
    static const char directive[] = "#include \"";
    line += strspn(line, " \t");
    if (strncmp(line, directive, sizeof directive - 1) != 0) return NULL;
    const char *start = line + sizeof directive - 1, *slash = strrchr(includer, '/');
    int length = (int)strcspn(start, "\"\n");
    snprintf(name, NAME_BYTES, "%.*s%.*s", slash ? (int)(slash + 1 - includer) : 0, includer, length, start);
    if (!tp_embedded(name)) snprintf(name, NAME_BYTES, "%.*s", length, start);
    return tp_embedded(name);
}

static bool first_sight(Expansion *expansion, const char *file) {
    for (int i = 0; i < expansion->included.count; i++)
        if (expansion->included.at[i] == file) return false;
    expansion->text.failed |= !TP_PUSH(expansion->included, file);
    return !expansion->text.failed;
}

static void expand(Expansion *expansion, const char *source, const char *name) {
    tp_print(&expansion->text, "#line 1 \"%s\"\n", name);
    const char *line = source, *copied = source;
    for (int number = 1; *line; number++) {
        const char *end = strchrnul(line, '\n'), *next = *end ? end + 1 : end;
        char inner[NAME_BYTES];
        const char *file = included_by(line, name, inner);
        if (file) {
            tp_print(&expansion->text, "%.*s", (int)(line - copied), copied);
            if (first_sight(expansion, file)) expand(expansion, file, inner);
            tp_print(&expansion->text, "#line %d \"%s\"\n", number + 1, name);
            copied = next;
        }
        line = next;
    }
    tp_print(&expansion->text, "%s\n", copied);
}

char *tp_source_expand(const char *source) {
    Expansion expansion = {0};
    expand(&expansion, source, "kernel");
    free(expansion.included.at);
    if (!expansion.text.failed) return expansion.text.at;
    free(expansion.text.at);
    return NULL;
}

tp_status tp_source_rejected(const char *compiler, const char *name, const char *log, const char *source) {
    tp_text listing = {0};
    for (int number = 1; *source; number++) {
        int length = (int)strcspn(source, "\n");
        tp_print(&listing, "\n%4d  %.*s", number, length, source);
        source += length + (source[length] != 0);
    }
    tp_set_error(TP_FAILED, "%s could not compile %s:\n%s\nThe source:%s", compiler, name, log,
                 listing.at ? listing.at : "");
    free(listing.at);
    return TP_FAILED;
}

/* Errors are per thread, so the first one is carried over to the caller's. */
typedef struct {
    atomic_int status;
    char *message;
} Failure;

typedef struct {
    tp_status (*task)(void *context, int index);
    void *context;
    Failure *failure;
} Job;

static void run_task(const void *context, int64_t index) {
    const Job *job = context;
    if (job->failure->status) return;
    tp_status status = job->task(job->context, (int)index), none = TP_OK;
    if (status && atomic_compare_exchange_strong(&job->failure->status, &none, status))
        job->failure->message = strdup(tp_last_error());
}

tp_status tp_compile_each(int count, tp_status (*task)(void *context, int index), void *context) {
    TP_TRY(tp_cache_open());
    Failure failure = {0};
    tp_parallel(count, run_task, &(Job){task, context, &failure});
    if (failure.status) tp_set_error(failure.status, "%s", failure.message ? failure.message : "out of host memory");
    free(failure.message);
    return failure.status;
}
