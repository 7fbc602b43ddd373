/* Files that are read from start to end, and unpacked on the way. zlib passes on what is not gzip, so all bytes come
 * through it, and then through zstd if they start as that does. Nothing seeks, so a pipe works too. */
#include "base/base.h"

#include <errno.h>
#include <zlib.h>
#include <zstd.h>

enum { BUFFER = 1 << 17, WIDEST_WINDOW = 31 /* of zstd --long=31 */ };

struct tp_reader {
    gzFile file;
    ZSTD_DCtx *zstd;     /* NULL for other formats */
    ZSTD_inBuffer input; /* over `bytes` */
    bool in_frame;
    char bytes[BUFFER];
};

static tp_status refill(tp_reader *reader) {
    int count = gzread(reader->file, reader->bytes, BUFFER), code = Z_OK;
    const char *why = gzerror(reader->file, &code), *colon = strrchr(why, ':'); /* it starts with the path */
    if (code != Z_OK) return tp_fail(TP_INVALID, "cannot read it: %s", colon ? colon + 2 : why);
    reader->input = (ZSTD_inBuffer){reader->bytes, (size_t)count, 0};
    return TP_OK;
}

static tp_status start(tp_reader *reader, const char *path) {
    reader->file = gzopen(path, "rbe");
    if (!reader->file) return tp_fail(TP_FAILED, "cannot open it: %s", strerror(errno));
    TP_TRY(refill(reader));
    uint32_t magic = 0;
    memcpy(&magic, reader->bytes, sizeof magic);
    if (magic != ZSTD_MAGICNUMBER && (magic & ZSTD_MAGIC_SKIPPABLE_MASK) != ZSTD_MAGIC_SKIPPABLE_START) return TP_OK;
    reader->zstd = ZSTD_createDCtx();
    if (!reader->zstd) return tp_fail(TP_OUT_OF_MEMORY, "out of host memory");
    ZSTD_DCtx_setParameter(reader->zstd, ZSTD_d_windowLogMax, WIDEST_WINDOW);
    return TP_OK;
}

tp_reader *tp_reader_open(const char *path) {
    tp_reader *reader = tp_calloc(1, sizeof *reader);
    if (!reader || !start(reader, path)) return reader;
    tp_reader_close(reader);
    return NULL;
}

void tp_reader_close(tp_reader *reader) {
    if (!reader) return;
    if (reader->file) gzclose(reader->file);
    ZSTD_freeDCtx(reader->zstd);
    free(reader);
}

/* Moves what it can from the input to `output`. */
static tp_status unpack(tp_reader *reader, ZSTD_outBuffer *output) {
    ZSTD_inBuffer *input = &reader->input;
    if (!reader->zstd) {
        size_t count = (size_t)tp_min((int64_t)(input->size - input->pos), (int64_t)(output->size - output->pos));
        memcpy((char *)output->dst + output->pos, reader->bytes + input->pos, count);
        input->pos += count, output->pos += count;
        return TP_OK;
    }
    size_t before = output->pos, left = ZSTD_decompressStream(reader->zstd, output, input);
    if (ZSTD_isError(left)) return tp_fail(TP_INVALID, "cannot read it as zstd: %s", ZSTD_getErrorName(left));
    reader->in_frame = left > 0;
    if (!input->size && output->pos == before) return tp_fail(TP_INVALID, "cannot read it: unexpected end of file");
    return TP_OK;
}

int64_t tp_reader_read(tp_reader *reader, void *bytes, int64_t count) {
    ZSTD_outBuffer output = {bytes, (size_t)tp_max(count, 0), 0};
    while (output.pos < output.size) {
        if (reader->input.pos == reader->input.size && refill(reader)) return -1;
        if (!reader->input.size && !reader->in_frame) break;
        if (unpack(reader, &output)) return -1;
    }
    return (int64_t)output.pos;
}

int64_t tp_reader_offset(tp_reader *reader) { return tp_max(gzoffset(reader->file), 0); }
