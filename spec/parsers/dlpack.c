/* libFuzzer: the input is a DLPack descriptor over a small buffer. One that is accepted must have an address and an
 * extent that int64 holds, give the elements that it describes, and be deleted once. A refused one is not deleted. */
#include "taper.h"

#include <assert.h>
#include <string.h>

enum { BUFFER_BYTES = 4096, SMALL = 1, LEGACY = 2, NO_DATA = 4, NO_SHAPE = 8, NO_STRIDES = 16 };

typedef struct {
    void *data;
    int32_t device_type, device_index, rank;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} array;

typedef struct {
    array array;
    void *context;
    void (*deleter)(void *self);
} legacy_array;

typedef struct {
    uint32_t major, minor;
    void *context;
    void (*deleter)(void *self);
    uint64_t flags;
    array array;
} versioned_array;

typedef struct {
    uint8_t choices, major, flags;
    array array;
    int64_t shape[TP_MAX_RANK], strides[TP_MAX_RANK];
} request;

static _Alignas(8) uint8_t buffer[BUFFER_BYTES];
static int deletions;

static void count_deletion(void *self) { deletions += self != NULL; }

/* Small numbers get past the checks more often. */
static void shrink(request *wanted) {
    wanted->array.rank &= 3, wanted->array.byte_offset &= 63;
    for (int d = 0; d < TP_MAX_RANK; d++) wanted->shape[d] &= 7, wanted->strides[d] = (int8_t)wanted->strides[d];
}

/* The bytes from the buffer's start to the end of the last element; 0 if there is none. */
static __int128 reach(const array *from) {
    __int128 last = 0, dense = 1;
    for (int d = from->rank - 1; d >= 0; dense *= from->shape[d--]) {
        if (!from->shape[d]) return 0;
        last += (from->shape[d] - 1) * (from->strides ? from->strides[d] : dense);
    }
    return from->byte_offset + (last + 1) * (from->bits / 8);
}

static void check_elements(tp_tensor *x, const array *from) {
    static uint8_t read[8 * BUFFER_BYTES];
    int size = from->bits / 8;
    assert(!tp_to_bytes(x, read));
    for (int64_t i = 0; i < tp_numel(x); i++) {
        int64_t place = from->strides ? 0 : i, rest = i;
        for (int d = from->rank - 1; from->strides && d >= 0; rest /= from->shape[d--])
            place += rest % from->shape[d] * from->strides[d];
        assert(!memcmp(read + i * size, buffer + from->byte_offset + place * size, (size_t)size));
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    request wanted = {0};
    memcpy(&wanted, data, size < sizeof wanted ? size : sizeof wanted);
    if (wanted.choices & SMALL) shrink(&wanted);
    if (!buffer[1])
        for (int i = 0; i < BUFFER_BYTES; i++) buffer[i] = (uint8_t)(i % 61); /* no NaN in any dtype */
    array *from = &wanted.array;
    from->data = wanted.choices & NO_DATA ? NULL : buffer;
    from->shape = wanted.choices & NO_SHAPE ? NULL : wanted.shape;
    from->strides = wanted.choices & NO_STRIDES ? NULL : wanted.strides;
    if (from->device_type == 2 || from->device_type == 13) return 0; /* a GPU's memory */
    legacy_array old = {*from, NULL, count_deletion};
    versioned_array versioned = {wanted.major, 0, NULL, count_deletion, wanted.flags, *from};

    deletions = 0;
    size_t scope = tp_scope_begin();
    bool legacy = wanted.choices & LEGACY;
    tp_tensor *x = tp_from_dlpack(legacy ? (void *)&old : &versioned, legacy);
    assert(x || tp_last_status() == TP_INVALID);
    if (x && tp_numel(x)) {
        assert(from->data && reach(from) > 0 && reach(from) <= INT64_MAX);
        bool is_bool = from->code == 6;
        if (reach(from) <= BUFFER_BYTES && tp_numel(x) <= BUFFER_BYTES && !is_bool) check_elements(x, from);
    }
    tp_scope_end(scope);
    assert(deletions == (x != NULL));
    return 0;
}
