/* libFuzzer: the input is a file, and its first bytes say what to read from it. A tensor that is read must be backed by
 * the file, and one in the file's own encoding must hold the file's bytes. */
#include "taper.h"

#include <assert.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct {
    int64_t offset, shape[TP_MAX_RANK + 1];
    int8_t rank, dtype, width, flags;
} request;

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    request wanted;
    if (size < sizeof wanted) return 0;
    memcpy(&wanted, data, sizeof wanted);
    if (wanted.flags & 4) { /* small numbers, which get past the checks more often */
        wanted.offset = (int8_t)wanted.offset, wanted.rank &= 3;
        for (int d = 0; d < wanted.rank; d++) wanted.shape[d] &= 7;
    }
    char path[64];
    int descriptor = memfd_create("input", 0);
    assert(write(descriptor, data, size) == (ssize_t)size);
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);

    size_t scope = tp_scope_begin();
    tp_file *file = tp_file_open(path);
    tp_encoding encoding = {wanted.width, wanted.flags & 1, wanted.flags & 2};
    tp_tensor *x = tp_file_read_tensor(file, wanted.offset, &encoding, wanted.rank, wanted.shape, wanted.dtype, TP_CPU);
    assert(x || tp_last_status() == TP_INVALID);
    if (x) {
        int64_t bytes = tp_numel(x) * wanted.width;
        bool as_is = wanted.width == tp_dtype_size(wanted.dtype) && !encoding.big_endian && wanted.dtype != TP_BOOL;
        void *elements = NULL;
        assert(wanted.offset + bytes <= (int64_t)size && !tp_data(x, &elements));
        assert(!bytes || !as_is || !memcmp(elements, data + wanted.offset, (size_t)bytes));
    }
    tp_file_close(file);
    tp_scope_end(scope);
    close(descriptor);
    return 0;
}
