/* Generation on a GPU: writing a cache of keys and values, and attention of a few queries over it. */

/* The most tensors that hold the keys, or the values: their codes, and the parts of their scales. */
enum { TP_DECODE_STREAMS = 4 };

/* Writes each rows[i] (B, G, T, n) into caches[i] (B, G, S, n), which is contiguous, from the int64 scalar `position`
 * on. All go in one launch, whose kernel does not depend on S. Passing S is a bad index. tp_when_begin has no effect on
 * it. At most 2 TP_DECODE_STREAMS. */
tp_status tp_store_rows(int count, tp_tensor *const *caches, tp_tensor *const *rows, tp_tensor *position);

/* The parameters of its lambda: the four positions and the score as in attention.h, then the float32 value of each
 * stream's field for one element. */
enum { TP_DECODE_FIELDS = 5, TP_DECODE_PARAMETERS = TP_DECODE_FIELDS + TP_DECODE_STREAMS };
/* Its results, each optional: whether the key is visible; the new score; the first key that a batch's queries may see
 * and the one after the last, as int32; and an element, from its fields. */
enum { TP_DECODE_MASK, TP_DECODE_SCORE, TP_DECODE_FIRST, TP_DECODE_END, TP_DECODE_RESTORE, TP_DECODE_RESULTS };

/* A stream has a row of fields for each key, (B, G, S, n), with the first field in the lowest bits. */
typedef struct {
    tp_tensor *keys, *values;
    tp_tensor *table; /* float32 (2^bits): what each field stands for. NULL if they are floats as they lie */
    int bits, span;   /* of a field, and the elements that share it */
} tp_decode_stream;

typedef struct {
    double scale;
    const tp_lambda *functions;
    int read_count, stream_count;
    tp_tensor *const *reads; /* from tp_lambda_end */
    /* Either keys and values of q's dtype alone; or codes of up to 8 bits, for heads of q's size, and then fields of 1,
     * 2, 4, 8, 16 or 32 bits whose spans are powers of two or multiples of 8. */
    tp_decode_stream streams[TP_DECODE_STREAMS];
} tp_decode_options;

/* tp_tiled_attention with no gradient, for a few queries and many keys. tp_tiled_attention_check must hold for q and
 * the keys and values that the streams stand for. */
tp_status tp_decode_attention(tp_tensor *q, const tp_decode_options *options, tp_tensor **results);
