/* The ops of generation on a GPU. They have no gradients, and their composed forms are in Lua. */
#include "ir/decode.h"

#include "compiler/lambda.h"
#include "ops/attention/operands.h"

static tp_status check_rows(const tp_tensor *cache, const tp_tensor *rows, const tp_tensor *first) {
    const tp_layout *to = &cache->layout, *from = &rows->layout;
    bool fit = to->rank == 4 && from->rank == 4 && to->stored == from->stored && to->shape[3] == from->shape[3] &&
               !memcmp(to->shape, from->shape, 2 * sizeof *to->shape) &&
               !memcmp(from->shape, first->layout.shape, 3 * sizeof *to->shape);
    if (fit && tp_is_contiguous(cache) && tp_numel(cache) && tp_numel(rows)) return TP_OK;
    return tp_fail(TP_INVALID, "store_rows: rows of %s %s do not fit a cache of %s %s", tp_dtype_name(from->stored),
                   TP_SHAPE_TEXT(rows), tp_dtype_name(to->stored), TP_SHAPE_TEXT(cache));
}

tp_status tp_store_rows(int count, tp_tensor *const *caches, tp_tensor *const *rows, tp_tensor *position) {
    const char *op = "store_rows";
    if (!tp_given(op, position)) return tp_failure();
    if (count < 1 || count > 2 * TP_DECODE_STREAMS || position->layout.stored != TP_INT64 || tp_numel(position) != 1)
        return tp_fail(TP_INVALID, "%s: needs 1 to %d caches and one int64 position", op, 2 * TP_DECODE_STREAMS);
    const tp_routine *routine = tp_backend_for(position)->store_rows;
    if (!routine) return tp_fail(TP_UNAVAILABLE, "%s: needs a GPU", op);
    tp_tensor *inputs[1 + 2 * TP_DECODE_STREAMS] = {position};
    for (int i = 0; i < count; i++) {
        if (!tp_given(op, caches[i]) || !tp_given(op, rows[i]) || !tp_same_device(op, position, caches[i]) ||
            !tp_same_device(op, position, rows[i]))
            return tp_failure();
        TP_TRY(check_rows(caches[i], rows[i], rows[0]));
        bool in_rows = rows[i]->layout.strides[3] == 1 || rows[i]->layout.shape[3] == 1;
        TP_TRY(tp_made(inputs[1 + i] = in_rows ? rows[i] : tp_contiguous(rows[i])));
    }
    for (int i = 0; i < count; i++) caches[i]->storage->writes++;
    return tp_emit_call(&(tp_call_request){routine, 1 + count, count, inputs, caches, NULL, 0, 0});
}

/* Whether the kernel would stay inside `x`, whose rows stand for `size` elements. */
static bool holds_fields(const tp_tensor *x, const tp_decode_stream *stream, const tp_tensor *keys, int64_t size) {
    const tp_layout *layout = &x->layout;
    int64_t bytes = tp_ceil_div(tp_ceil_div(size, stream->span) * stream->bits, 8);
    return layout->rank == 4 && !memcmp(layout->shape, keys->layout.shape, 3 * sizeof *layout->shape) &&
           layout->shape[3] * tp_dtype_size(layout->stored) == bytes && tp_is_contiguous(x) && !layout->offset;
}

static bool is_power_of_two(int n) { return n > 0 && !(n & (n - 1)); }

static bool is_packed_stream(const tp_decode_stream *stream, bool codes) {
    bool readable = codes ? stream->table && stream->bits >= 1 && stream->bits <= 8 && stream->span == 1
                          : is_power_of_two(stream->bits) && stream->bits <= 32 && stream->span > 0 &&
                                (is_power_of_two(stream->span) || stream->span % 8 == 0);
    if (!readable || !stream->table) return readable && stream->bits == 32;
    return stream->table->layout.stored == TP_FLOAT32 && tp_is_contiguous(stream->table) &&
           tp_numel(stream->table) == 1LL << stream->bits;
}

static tp_status check_streams(tp_tensor *q, const tp_decode_options *options) {
    const tp_decode_stream *first = options->streams;
    if (options->stream_count == 1 && !first->table)
        return tp_tiled_attention_check(q, first->keys, first->values, options->scale);
    TP_TRY(tp_tiled_attention_check(q, q, q, options->scale));
    for (const tp_decode_stream *stream = first; stream < first + options->stream_count; stream++) {
        tp_tensor *tensors[] = {stream->keys, stream->values, stream->table ? stream->table : q};
        TP_TRY(tp_attention_check_beside(q, TP_LENGTH(tensors), tensors));
        const int64_t *shape = q->layout.shape, *keys = first->keys->layout.shape;
        if (!is_packed_stream(stream, stream == first) || !holds_fields(stream->keys, stream, first->keys, shape[3]) ||
            !holds_fields(stream->values, stream, first->keys, shape[3]) || keys[0] != shape[0] || !keys[1] ||
            shape[1] % keys[1] || !keys[2] || keys[2] >= TP_ATTENTION_LONGEST)
            return tp_fail(TP_INVALID, "attention: stream %d does not fit q %s", (int)(stream - first),
                           TP_SHAPE_TEXT(q));
    }
    return TP_OK;
}

tp_status tp_decode_attention(tp_tensor *q, const tp_decode_options *options, tp_tensor **results) {
    const tp_lambda *functions = options->functions;
    if (!functions || functions->parameter_count != TP_DECODE_PARAMETERS ||
        functions->read_count != options->read_count || options->stream_count < 1 ||
        options->stream_count > TP_DECODE_STREAMS)
        return tp_fail(TP_INVALID, "attention: the lambda or the streams do not fit the options");
    TP_TRY(check_streams(q, options));
    TP_TRY(tp_attention_check_beside(q, options->read_count, options->reads));

    tp_tensor *inputs[1 + TP_DECODE_STREAMS * TP_STREAM_INPUTS + TP_LAMBDA_READS] = {tp_attention_readable(q)};
    tp_decode_settings settings;
    memset(&settings, 0, sizeof settings);
    settings.functions = functions, settings.scale = options->scale;
    bool packed = options->streams->table;
    int count = 1;
    for (int i = 0; i < options->stream_count; i++) {
        const tp_decode_stream *stream = &options->streams[i];
        settings.bits[i] = packed ? stream->bits : 16, settings.spans[i] = packed ? stream->span : 1;
        settings.tabled[i] = stream->table != NULL;
        inputs[count++] = packed ? stream->keys : tp_attention_readable(stream->keys);
        inputs[count++] = packed ? stream->values : tp_attention_readable(stream->values);
        inputs[count++] = stream->table ? stream->table : inputs[0];
    }
    for (int i = 0; i < options->read_count; i++) inputs[count++] = options->reads[i];
    for (int i = 0; i < count; i++) TP_TRY(tp_made(inputs[i]));

    tp_extent extent = tp_extent_by_token(q->layout.shape, (packed ? q : options->streams->values)->layout.shape[3]);
    tp_layout rows;
    TP_TRY(tp_layout_make(&rows, 3, q->layout.shape, TP_FLOAT32, q->layout.device));
    TP_TRY(tp_made(results[0] = tp_attention_result(&extent, q->layout.dtype, q->layout.device)));
    TP_TRY(tp_made(results[1] = tp_result(&rows)));
    return tp_emit_call(&(tp_call_request){tp_backend_for(q)->decode_attention, count, 2, inputs, results, &settings,
                                           sizeof settings, 0});
}
