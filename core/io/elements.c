/* Reads and writes tensors' elements. A GPU's or a strided tensor's pass through a small buffer, a piece at a time. */
#include "compiler/record.h"
#include "io/io.h"

#include <inttypes.h>

enum { PIECE_BYTES = 8 << 20 };

/* Converts `count` elements from the file's encoding to the dtype, in place. The last goes first, as they may grow. */
static tp_status decode(uint8_t *bytes, int64_t count, const tp_encoding *encoding, tp_dtype dtype) {
    int width = encoding->width, size = tp_dtype_size(dtype), spare = 64 - 8 * width;
    bool may_overflow = dtype == TP_INT64 && encoding->is_unsigned;
    if (width == size && !encoding->big_endian && !may_overflow && dtype != TP_BOOL) return TP_OK;
    for (int64_t i = count - 1; i >= 0; i--) {
        uint64_t word = 0;
        memcpy(&word, bytes + i * width, (size_t)width);
        word = encoding->big_endian ? __builtin_bswap64(word) : word << spare;
        word = encoding->is_unsigned ? word >> spare : (uint64_t)((int64_t)word >> spare);
        if (may_overflow && word > INT64_MAX) return tp_fail(TP_INVALID, "the value %" PRIu64 " exceeds int64", word);
        if (dtype == TP_BOOL) word = word != 0;
        memcpy(bytes + i * size, &word, (size_t)size);
    }
    return TP_OK;
}

static tp_status fill(tp_tensor *x, tp_file *file, int64_t offset, const tp_encoding *encoding) {
    tp_device device = x->layout.device;
    int64_t size = tp_dtype_size(x->layout.dtype), total = tp_numel(x), piece = tp_min(total, PIECE_BYTES / size);
    char *staging = device == TP_CPU ? NULL : tp_calloc((size_t)piece, (size_t)size);
    tp_status status = device == TP_CPU || staging ? TP_OK : tp_failure();
    for (int64_t first = 0; first < total && !status; first += piece) {
        int64_t count = tp_min(piece, total - first);
        char *target = x->storage->data + first * size, *host = staging ? staging : target;
        status = tp_file_read(file, offset + first * encoding->width, host, count * encoding->width);
        if (!status) status = decode((uint8_t *)host, count, encoding, x->layout.dtype);
        if (!status && staging) status = tp_device_api_of(device)->upload(device, target, host, count * size);
    }
    free(staging);
    return status;
}

tp_tensor *tp_file_read_tensor(tp_file *file, int64_t offset, const tp_encoding *encoding, int rank,
                               const int64_t *shape, tp_dtype dtype, tp_device device) {
    tp_layout layout;
    if (tp_layout_make(&layout, rank, shape, dtype, device) || tp_device_ready(device)) return NULL;
    if (tp_tracing()) return tp_refuse("a compiled function cannot read a file; load it before the call");
    if (encoding->width < 1 || encoding->width > tp_dtype_size(dtype))
        return tp_refuse("elements of %d bytes do not fit %s", encoding->width, tp_dtype_name(dtype));
    int64_t needed = tp_layout_count(&layout) * encoding->width;
    if (offset < 0 || needed > tp_file_size(file) - offset)
        return tp_refuse("the file is cut short: shape %s takes %" PRId64 " bytes, and %" PRId64 " are left",
                         tp_shape_text(rank, shape), needed, tp_file_size(file) - offset);
    tp_tensor *x = tp_result(&layout);
    return !x || tp_storage_allocate(x->storage) || fill(x, file, offset, encoding) ? NULL : x;
}

static tp_status write_piece(tp_file *file, tp_tensor *x, int64_t bytes) {
    void *staging = tp_calloc((size_t)bytes, 1);
    tp_status status = staging ? tp_to_bytes(x, staging) : tp_failure();
    if (!status) status = tp_file_write(file, staging, bytes);
    free(staging);
    return status;
}

/* Writes the elements in row-major order, halving the outermost dimension until a part fits the buffer. */
static tp_status write_elements(tp_file *file, tp_tensor *x) {
    TP_TRY(tp_materialize("save", x));
    const void *address = x->storage->data ? tp_address(x) : NULL;
    int64_t bytes = tp_numel(x) * tp_dtype_size(x->layout.stored);
    if (x->layout.device == TP_CPU && tp_is_contiguous(x)) return tp_file_write(file, address, bytes);
    if (bytes <= PIECE_BYTES) return write_piece(file, x, bytes);
    int dim = 0;
    while (x->layout.shape[dim] == 1) dim++;
    int64_t size = x->layout.shape[dim];
    TP_TRY(write_elements(file, tp_slice(x, dim, 0, size / 2, 1)));
    return write_elements(file, tp_slice(x, dim, size / 2, size - size / 2, 1));
}

tp_status tp_file_write_tensor(tp_file *file, tp_tensor *x) {
    if (!tp_given("save", x)) return tp_failure();
    size_t scope = tp_scope_begin();
    tp_status status = write_elements(file, tp_detach(x));
    tp_scope_end(scope);
    /* TP_OUT_OF_MEMORY would invite a second call, after part of the tensor has been written. */
    return status == TP_OUT_OF_MEMORY ? tp_fail(TP_FAILED, "%s", tp_last_error()) : status;
}
