/* HTTP requests through libcurl's multi interface, which returns between steps: C must never call Lua. */
#include "io/io.h"

#include <stdio.h>

#define CURL_DISABLE_TYPECHECK
#include <curl/curl.h>

enum { POLL_MILLISECONDS = 100, MOST_REDIRECTS = 10, LAST_RESPONSE = -1 };

/* clang-format off */
#define FUNCTIONS(X) \
    X(easy_init) X(easy_setopt) X(easy_getinfo) X(easy_header) X(easy_strerror) X(easy_cleanup) \
    X(multi_init) X(multi_add_handle) X(multi_perform) X(multi_poll) X(multi_info_read) X(multi_remove_handle) \
    X(multi_cleanup) X(multi_strerror)
/* clang-format on */

static struct {
#define X(name) __typeof__(curl_##name) *name; /* NOLINT(bugprone-macro-parentheses) */
    FUNCTIONS(X)
#undef X
    bool ready;
} curl;

tp_status tp_http_ready(void) {
    if (curl.ready) return TP_OK;
    void *library = tp_library_open((const char *[]){"libcurl.so.4", "libcurl-gnutls.so.4", NULL},
                                    "downloads need libcurl 7.85 or later; install the package libcurl4");
    if (!library) return tp_failure();
#define X(name) TP_TRY(tp_library_symbol(library, "curl_" #name, &curl.name));
    FUNCTIONS(X)
#undef X
    curl.ready = true;
    return TP_OK;
}

struct tp_http {
    CURLM *multi;
    CURL *easy;
    char error[CURL_ERROR_SIZE];
};

static CURLcode configure(tp_http *transfer, const tp_http_request *request) {
    const char *certificates = getenv("SSL_CERT_FILE") ? getenv("SSL_CERT_FILE") : getenv("CURL_CA_BUNDLE");
    CURLcode code = CURLE_OK;
#define SET(option, value) (code = code ? code : curl.easy_setopt(transfer->easy, CURLOPT_##option, value))
    SET(ERRORBUFFER, transfer->error);
    SET(URL, request->url);
    SET(USERAGENT, "taper");
    SET(PROTOCOLS_STR, "http,https");
    SET(NOSIGNAL, 1L);
    SET(FAILONERROR, 1L);
    SET(CONNECTTIMEOUT, (long)request->seconds);
    SET(LOW_SPEED_TIME, (long)request->seconds);
    SET(LOW_SPEED_LIMIT, 1L);
    if (certificates) SET(CAINFO, certificates);
    if (request->token) SET(HTTPAUTH, CURLAUTH_BEARER), SET(XOAUTH2_BEARER, request->token);
    if (!request->output) return SET(NOBODY, 1L);
    SET(WRITEDATA, request->output);
    SET(FOLLOWLOCATION, 1L);
    SET(MAXREDIRS, (long)MOST_REDIRECTS);
    SET(RESUME_FROM_LARGE, (curl_off_t)request->offset);
    return SET(MAXFILESIZE_LARGE, (curl_off_t)request->size);
#undef SET
}

tp_http *tp_http_start(const tp_http_request *request) {
    tp_http *transfer = tp_http_ready() ? NULL : tp_calloc(1, sizeof *transfer);
    if (!transfer) return NULL;
    transfer->multi = curl.multi_init();
    transfer->easy = curl.easy_init();
    CURLcode code = transfer->multi && transfer->easy ? configure(transfer, request) : CURLE_FAILED_INIT;
    if (!code && curl.multi_add_handle(transfer->multi, transfer->easy)) code = CURLE_FAILED_INIT;
    if (!code) return transfer;
    tp_set_error(TP_FAILED, "libcurl: %s", curl.easy_strerror(code));
    tp_http_free(transfer);
    return NULL;
}

tp_status tp_http_poll(tp_http *transfer, tp_http_state *state) {
    TP_TRY(tp_check_interrupt());
    int count = 0;
    CURLMcode code = curl.multi_poll(transfer->multi, NULL, 0, POLL_MILLISECONDS, NULL);
    if (!code) code = curl.multi_perform(transfer->multi, &count);
    if (code) return tp_fail(TP_FAILED, "libcurl: %s", curl.multi_strerror(code));
    long status = 0;
    curl_off_t received = 0;
    char *location = NULL;
    curl.easy_getinfo(transfer->easy, CURLINFO_RESPONSE_CODE, &status);
    curl.easy_getinfo(transfer->easy, CURLINFO_SIZE_DOWNLOAD_T, &received);
    curl.easy_getinfo(transfer->easy, CURLINFO_REDIRECT_URL, &location);
    *state = (tp_http_state){.done = !count, .status = (int)status, .received = received, .location = location};
    const CURLMsg *ending = curl.multi_info_read(transfer->multi, &count);
    if (ending && ending->data.result)
        state->failure = *transfer->error ? transfer->error : curl.easy_strerror(ending->data.result);
    return TP_OK;
}

const char *tp_http_header(tp_http *transfer, const char *name) {
    struct curl_header *header = NULL;
    return curl.easy_header(transfer->easy, name, 0, CURLH_HEADER, LAST_RESPONSE, &header) ? NULL : header->value;
}

void tp_http_free(tp_http *transfer) {
    if (!transfer) return;
    if (transfer->multi && transfer->easy) curl.multi_remove_handle(transfer->multi, transfer->easy);
    curl.easy_cleanup(transfer->easy);
    curl.multi_cleanup(transfer->multi);
    free(transfer);
}
