/* Regular expressions over UTF-8, through PCRE2's just-in-time compiler. */
#include "base/library.h"
#include "text/text.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

/* clang-format off */
#define FUNCTIONS(X) \
    X(compile) X(jit_compile) X(jit_match) X(match) X(code_free) X(get_error_message) X(get_startchar) \
    X(get_ovector_pointer) X(match_data_create) X(match_data_free) \
    X(match_context_create) X(match_context_free) X(set_match_limit)
/* clang-format on */

static struct {
#define X(name) __typeof__(pcre2_##name##_8) *name; /* NOLINT(bugprone-macro-parentheses) */
    FUNCTIONS(X)
#undef X
    bool ready;
} pcre;

static tp_status open_library(void) {
    if (pcre.ready) return TP_OK;
    void *library = tp_library_open((const char *[]){"libpcre2-8.so.0", NULL},
                                    "the tokenizer needs PCRE2; install the package libpcre2-8-0");
    if (!library) return tp_failure();
#define X(name) TP_TRY(tp_library_symbol(library, "pcre2_" #name "_8", &pcre.name));
    FUNCTIONS(X)
#undef X
    pcre.ready = true;
    return TP_OK;
}

struct tp_pattern {
    pcre2_code *code;
    pcre2_match_data *match;
    pcre2_match_context *context;
    const PCRE2_SIZE *span;
    uint32_t step_limit;
};

static const char *message(int code) {
    PCRE2_UCHAR text[200];
    pcre.get_error_message(code, text, sizeof text);
    return tp_brief("%s", (const char *)text);
}

static tp_status build(tp_pattern *pattern, const char *source) {
    int code = 0;
    PCRE2_SIZE at = 0;
    uint32_t flags = PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C;
    pattern->code = pcre.compile((PCRE2_SPTR)source, PCRE2_ZERO_TERMINATED, flags, &code, &at, NULL);
    if (!pattern->code) return tp_fail(TP_INVALID, "the pattern %s is invalid: %s", source, message(code));
    code = pcre.jit_compile(pattern->code, PCRE2_JIT_COMPLETE);
    if (code) return tp_fail(TP_UNAVAILABLE, "PCRE2 cannot make machine code for %s: %s", source, message(code));
    pattern->match = pcre.match_data_create(1, NULL);
    pattern->context = pcre.match_context_create(NULL);
    if (!pattern->match || !pattern->context) return tp_fail(TP_OUT_OF_MEMORY, "out of host memory");
    pattern->span = pcre.get_ovector_pointer(pattern->match);
    return TP_OK;
}

tp_pattern *tp_pattern_new(const char *source) {
    tp_pattern *pattern = open_library() ? NULL : tp_calloc(1, sizeof *pattern);
    if (!pattern || !build(pattern, source)) return pattern;
    tp_pattern_free(pattern);
    return NULL;
}

void tp_pattern_free(tp_pattern *pattern) {
    if (!pattern) return;
    pcre.match_context_free(pattern->context);
    pcre.match_data_free(pattern->match);
    pcre.code_free(pattern->code);
    free(pattern);
}

tp_status tp_pattern_find(tp_pattern *pattern, const char *text, int length, int from, int *start, int *end) {
    /* Enough for a word as long as the text, and a quick end to a pattern that backtracks without bound. */
    uint32_t step_limit = (uint32_t)tp_min(100000 + 16 * (int64_t)length, UINT32_MAX);
    if (step_limit != pattern->step_limit) pcre.set_match_limit(pattern->context, pattern->step_limit = step_limit);
    int found = pcre.jit_match(pattern->code, (PCRE2_SPTR)text, (size_t)length, (size_t)from, PCRE2_NOTEMPTY,
                               pattern->match, pattern->context);
    if (found < PCRE2_ERROR_NOMATCH) return tp_fail(TP_INVALID, "the tokenizer's pattern failed: %s", message(found));
    *start = found < 0 ? length : (int)pattern->span[0];
    *end = found < 0 ? length : (int)pattern->span[1];
    if (found >= 0 && (*start < from || *end <= *start))
        return tp_fail(TP_INVALID, "the tokenizer's pattern matches backwards");
    return TP_OK;
}

/* PCRE2 checks the text up to its first fault before it tries to match, which the limit of one step then ends. */
int tp_pattern_valid_length(tp_pattern *pattern, const char *text, int length) {
    pcre.set_match_limit(pattern->context, pattern->step_limit = 1);
    int found = pcre.match(pattern->code, (PCRE2_SPTR)text, (size_t)length, 0, PCRE2_ANCHORED, pattern->match,
                           pattern->context);
    bool is_fault = found <= PCRE2_ERROR_UTF8_ERR1 && found >= PCRE2_ERROR_UTF8_ERR21;
    return is_fault ? (int)pcre.get_startchar(pattern->match) : length;
}
