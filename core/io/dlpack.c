/* DLPack 1.x. Its binary layout is declared here because Debian's header, at 0.6, has neither the versioned struct nor
 * bool and the 8-bit floats, and the build uses no other source of packages. spec/cross checks it against PyTorch. */
#include "io/io.h"

enum { MAJOR = 1, MINOR = 1, READ_ONLY = 1 };
enum { ON_CPU = 1, ON_CUDA = 2, ON_PINNED_CPU = 3, ON_MANAGED_CUDA = 13 };

typedef struct {
    void *data;
    int32_t device_type, device_index, rank;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} array;

typedef struct legacy_array {
    array array;
    void *context;
    void (*deleter)(struct legacy_array *self);
} legacy_array;

typedef struct versioned_array {
    uint32_t major, minor;
    void *context;
    void (*deleter)(struct versioned_array *self);
    uint64_t flags;
    array array;
} versioned_array;

static const uint8_t codes[TP_DTYPE_COUNT] = {
    [TP_INT8] = 0,    [TP_INT32] = 0,    [TP_INT64] = 0, [TP_UINT8] = 1, [TP_FLOAT16] = 2, [TP_FLOAT32] = 2,
    [TP_FLOAT64] = 2, [TP_BFLOAT16] = 4, [TP_BOOL] = 6,  [TP_E4M3] = 10, [TP_E5M2] = 12};

/* ---- Exporting: the context is an alias that holds the storage, the shape and the strides ---- */

static void delete_legacy(legacy_array *self) {
    tp_release(self->context);
    free(self);
}

static void delete_versioned(versioned_array *self) {
    tp_release(self->context);
    free(self);
}

void *tp_to_dlpack(tp_tensor *x, bool legacy) {
    if (!tp_given("to_dlpack", x)) return NULL;
    if (x->layout.stored == TP_HIF8) return tp_refuse("to_dlpack: DLPack has no HiF8; pass its codes or dequantize it");
    void *data = NULL;
    if (tp_data(x, &data) || tp_synchronize(x->layout.device)) return NULL;
    tp_tensor *alias = tp_tensor_new(x->storage, &x->layout);
    void *managed = alias ? tp_calloc(1, sizeof(versioned_array)) : NULL;
    if (!managed) return NULL;
    tp_layout *layout = &tp_retain(alias)->layout;
    array exported = {.data = data,
                      .device_type = layout->device == TP_CPU ? ON_CPU : ON_CUDA,
                      .device_index = layout->device % TP_DEVICES_PER_TYPE,
                      .rank = layout->rank,
                      .code = codes[layout->dtype],
                      .bits = (uint8_t)(8 * tp_dtype_size(layout->dtype)),
                      .lanes = 1,
                      .shape = layout->shape,
                      .strides = layout->strides};
    if (legacy)
        *(legacy_array *)managed = (legacy_array){exported, alias, delete_legacy};
    else
        *(versioned_array *)managed = (versioned_array){MAJOR, MINOR, alias, delete_versioned, 0, exported};
    return managed;
}

/* ---- Importing ---- */

static tp_device device_of(const array *from) {
    if (from->device_type == ON_CPU || from->device_type == ON_PINNED_CPU) return TP_CPU;
    bool is_cuda = from->device_type == ON_CUDA || from->device_type == ON_MANAGED_CUDA;
    return is_cuda && from->device_index >= 0 && from->device_index < TP_DEVICES_PER_TYPE ? TP_CUDA + from->device_index
                                                                                          : -1;
}

static tp_status layout_of(const array *from, tp_layout *layout) {
    if (device_of(from) < 0)
        return tp_fail(TP_INVALID, "device %d of type %d is not supported", from->device_index, from->device_type);
    tp_dtype dtype = 0;
    while (dtype < TP_DTYPE_COUNT &&
           (dtype == TP_HIF8 || codes[dtype] != from->code || 8 * tp_dtype_size(dtype) != from->bits))
        dtype++;
    if (dtype == TP_DTYPE_COUNT || from->lanes != 1)
        return tp_fail(TP_INVALID, "no dtype has code %d, %d bits and %d lanes", from->code, from->bits, from->lanes);
    if (from->rank > 0 && !from->shape) return tp_fail(TP_INVALID, "the shape is null");
    if (from->byte_offset >> 56) return tp_fail(TP_INVALID, "the offset reaches past any address");
    TP_TRY(tp_layout_make(layout, from->rank, from->shape, dtype, device_of(from)));
    for (int d = 0; from->strides && d < from->rank; d++)
        if (from->shape[d] > 1) layout->strides[d] = from->strides[d];
    return TP_OK;
}

/* Waits for queued kernels before the memory goes back, since its owner may reuse it at once. */
static void wait_for_device(const array *from) { tp_device_api_of(device_of(from))->synchronize(device_of(from)); }

static void release_legacy(void *managed) {
    legacy_array *self = managed;
    wait_for_device(&self->array);
    if (self->deleter) self->deleter(self);
}

static void release_versioned(void *managed) {
    versioned_array *self = managed;
    wait_for_device(&self->array);
    if (self->deleter) self->deleter(self);
}

tp_tensor *tp_from_dlpack(void *managed, bool legacy) {
    legacy_array *old = managed;
    versioned_array *versioned = managed;
    if (!managed) return tp_refuse("from_dlpack: the pointer is null");
    if (tp_tracing()) return tp_refuse("from_dlpack: import the tensor before the compiled function is called");
    if (!legacy && versioned->major != MAJOR)
        return tp_refuse("from_dlpack: version %u is not supported; is it a legacy DLManagedTensor?", versioned->major);
    if (!legacy && versioned->flags & READ_ONLY)
        return tp_refuse("from_dlpack: the memory is read-only, and every tensor can be written; export a copy");
    void (*release)(void *) = legacy ? release_legacy : release_versioned;

    /* Our own memory comes back as the storage that it was, or the compiler would miss the aliasing. */
    if (legacy ? old->deleter == delete_legacy : versioned->deleter == delete_versioned) {
        tp_tensor *exported = legacy ? old->context : versioned->context;
        tp_tensor *x = tp_tensor_new(exported->storage, &exported->layout);
        if (x) release(managed);
        return x;
    }
    const array *from = legacy ? &old->array : &versioned->array;
    tp_layout layout;
    tp_tensor *x = layout_of(from, &layout) ? NULL
                                            : tp_adopt(from->data ? (char *)from->data + from->byte_offset : NULL,
                                                       &layout, release, managed);
    if (!x) tp_set_error(tp_failure(), "from_dlpack: %s", tp_last_error());
    return x;
}
