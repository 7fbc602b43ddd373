/* HTTP requests through libcurl, which is opened at the first one. The caller polls, so it can show progress. */

typedef struct tp_http tp_http;

typedef struct {
    const char *url;
    const char *token; /* a bearer token for the URL's own host alone, or NULL */
    int seconds;       /* how long the server may stay silent */
    void *output;      /* a FILE * for the body, following redirects; with NULL the request is one HEAD */
    int64_t offset;    /* the first byte wanted */
    int64_t size;      /* the most bytes to accept, or 0 for any number */
} tp_http_request;

/* Its strings last as long as the transfer. */
typedef struct {
    bool done;
    int status; /* 0 until a server answers */
    int64_t received;
    const char *failure;  /* why the transfer ended early, or NULL */
    const char *location; /* where a redirect leads, or NULL */
} tp_http_state;

/* Opens libcurl, which must be 7.85 or later. */
tp_status tp_http_ready(void);
tp_http *tp_http_start(const tp_http_request *request);
/* Moves the transfer on for up to a tenth of a second. */
tp_status tp_http_poll(tp_http *transfer, tp_http_state *state);
/* A header of the last response, valid until the next call; or NULL. */
const char *tp_http_header(tp_http *transfer, const char *name);
void tp_http_free(tp_http *transfer);
