/* Regular expressions over UTF-8. Tokenizers' patterns are written for Oniguruma, and other engines read some of them
 * differently. */
#include "base/library.h"
#include "text/text.h"

#include <oniguruma.h>

/* A search may backtrack enough for a word as long as the text, and then fails, so that no pattern runs for ever. */
enum { LEAST_RETRIES = 100000, RETRIES_PER_BYTE = 16 };

/* clang-format off */
#define FUNCTIONS(X) \
    X(initialize) X(new) X(free) X(search_with_param) X(error_code_to_str) X(region_new) X(region_free) \
    X(new_match_param) X(free_match_param) X(set_retry_limit_in_match_of_match_param) \
    X(set_retry_limit_in_search_of_match_param)
/* clang-format on */

static struct {
#define X(name) __typeof__(onig_##name) *name; /* NOLINT(bugprone-macro-parentheses) */
    FUNCTIONS(X)
#undef X
    OnigEncoding utf8;
    OnigSyntaxType *syntax;
    bool ready;
} onig;

static tp_status open_library(void) {
    if (onig.ready) return TP_OK;
    void *library = tp_library_open((const char *[]){"libonig.so.5", NULL},
                                    "the tokenizer needs Oniguruma; install the package libonig5");
    if (!library) return tp_failure();
#define X(name) TP_TRY(tp_library_symbol(library, "onig_" #name, &onig.name));
    FUNCTIONS(X)
#undef X
    TP_TRY(tp_library_symbol(library, "OnigEncodingUTF8", &onig.utf8));
    TP_TRY(tp_library_symbol(library, "OnigSyntaxOniguruma", &onig.syntax));
    if (onig.initialize(&onig.utf8, 1)) return tp_fail(TP_FAILED, "Oniguruma failed to start");
    onig.ready = true;
    return TP_OK;
}

struct tp_pattern {
    OnigRegex regex;
    OnigRegion *region;
    OnigMatchParam *limits;
};

static tp_status compile(tp_pattern *pattern, const char *source) {
    int64_t length = (int64_t)strlen(source);
    if (tp_utf8_valid_length(source, length) < length) return tp_fail(TP_INVALID, "the pattern is not UTF-8");
    const OnigUChar *text = (const OnigUChar *)source;
    OnigErrorInfo info;
    int code = onig.new(&pattern->regex, text, text + length, ONIG_OPTION_NONE, onig.utf8, onig.syntax, &info);
    if (code) {
        OnigUChar message[ONIG_MAX_ERROR_MESSAGE_LEN];
        onig.error_code_to_str(message, code, &info);
        return tp_fail(TP_INVALID, "the pattern %s is invalid: %s", source, (const char *)message);
    }
    pattern->region = onig.region_new();
    pattern->limits = onig.new_match_param();
    if (!pattern->region || !pattern->limits) return tp_fail(TP_OUT_OF_MEMORY, "out of host memory");
    return TP_OK;
}

tp_pattern *tp_pattern_new(const char *source) {
    tp_pattern *pattern = open_library() ? NULL : tp_calloc(1, sizeof *pattern);
    if (!pattern || !compile(pattern, source)) return pattern;
    tp_pattern_free(pattern);
    return NULL;
}

void tp_pattern_free(tp_pattern *pattern) {
    if (!pattern) return;
    if (pattern->limits) onig.free_match_param(pattern->limits);
    if (pattern->region) onig.region_free(pattern->region, true);
    onig.free(pattern->regex);
    free(pattern);
}

static tp_status search(tp_pattern *pattern, const char *text, int length, int from, tp_match *match) {
    const OnigUChar *start = (const OnigUChar *)text, *end = start + length;
    unsigned long retries = LEAST_RETRIES + RETRIES_PER_BYTE * (unsigned long)length;
    onig.set_retry_limit_in_match_of_match_param(pattern->limits, retries);
    onig.set_retry_limit_in_search_of_match_param(pattern->limits, retries);
    int at = onig.search_with_param(pattern->regex, start, end, start + from, end, pattern->region, ONIG_OPTION_NONE,
                                    pattern->limits);
    if (at == ONIGERR_MEMORY) return tp_fail(TP_OUT_OF_MEMORY, "out of host memory");
    if (at < ONIG_MISMATCH) return tp_fail(TP_INVALID, "the tokenizer's pattern backtracks past the match limit");
    *match =
        at < 0 ? (tp_match){length, length, false} : (tp_match){pattern->region->beg[0], pattern->region->end[0], true};
    if (match->start < from) return tp_fail(TP_INVALID, "the tokenizer's pattern matches backwards");
    return TP_OK;
}

tp_status tp_pattern_next(tp_pattern *pattern, const char *text, int length, tp_match *match) {
    tp_match last = *match;
    match->found = false, match->start = match->end = length;
    if (last.found && last.end == length) return TP_OK;
    TP_TRY(search(pattern, text, length, last.end, match));
    if (!last.found || match->end > last.end) return TP_OK;
    return search(pattern, text, length, last.end + onig.utf8->mbc_enc_len((const OnigUChar *)text + last.end), match);
}
