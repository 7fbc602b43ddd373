/* Unscaling in eager code on a GPU. Planning a graph for thousands of tensors takes far longer than the work, so one
 * kernel, kernels/unscale.cu, walks a table of pieces of gradients. Every call lists the pieces anew. The table is
 * uploaded only if it differs from the last: the allocator usually gives a step's gradients the same addresses. */
#include "ops/precision/precision.h"

enum { PIECE_BYTES = 8192, THREADS = 256, AHEAD = 12 };
enum { CHECK = 1, WRITE = 2 };

typedef struct {
    char *data;
    int count;
    tp_dtype dtype;
} Piece;

typedef struct {
    tp_module module;
    TP_ARRAY(Piece) pieces;
    bool uploaded; /* `table` holds `pieces` */
    void *table;
    int table_room;
} Unscaler;

static Unscaler unscalers[TP_DEVICE_LIMIT];

/* The count of elements if they have no gaps, else -1. Nearly all gradients are row-major, which is quick to see. */
static int64_t dense_count(const tp_layout *layout) {
    int64_t count = 1;
    bool row_major = true;
    for (int d = layout->rank - 1; d >= 0; count *= layout->shape[d--]) row_major &= layout->strides[d] == count;
    return row_major || (tp_layout_span(layout) == count && tp_layout_distinct(layout)) ? count : -1;
}

static tp_status load(tp_device device, tp_module *module) {
    tp_text source = {0};
    tp_print(&source, "enum { FLOAT16 = %d, BFLOAT16 = %d, FLOAT32 = %d, CHECK = %d, WRITE = %d, THREADS = %d };\n%s%s",
             TP_FLOAT16, TP_BFLOAT16, TP_FLOAT32, CHECK, WRITE, THREADS, tp_embedded("dtypes.h"),
             tp_embedded("unscale.cu"));
    *module = (tp_module){source.at, "unscale", .exact = true, .threads = THREADS};
    tp_status status = source.failed ? TP_OUT_OF_MEMORY : tp_backend_of(device)->compile(device, 1, &module);
    if (status) {
        free(source.at);
        *module = (tp_module){0};
    }
    return status;
}

/* Cuts the gradients into pieces. Stops at one that is not for this kernel. `listed` counts those before it, each of
 * which has a write added to its storage's version.
 *
 * With thousands of tensors the time goes to cache misses, so the fields read here are fetched early: first a tensor's,
 * and once those have arrived, its storage's. */
static tp_status list_pieces(Unscaler *unscaler, int count, tp_tensor *const *grads, tp_device device, bool one_dtype,
                             int *listed) {
    int before = unscaler->pieces.count;
    bool same = unscaler->uploaded;
    unscaler->uploaded = false;
    unscaler->pieces.count = 0;
    for (int i = 0; i < count; i++) {
        const tp_tensor *grad = grads[i], *soon = grads[tp_min(i + AHEAD, count - 1)];
        const tp_tensor *later = grads[tp_min(i + 2 * AHEAD, count - 1)];
        if (!grad || !soon || !later || !grad->storage) return TP_OK;
        __builtin_prefetch(&later->layout);
        __builtin_prefetch(later->layout.strides);
        __builtin_prefetch((const void *)&later->storage);
        __builtin_prefetch((const char *)soon->storage + offsetof(tp_storage, writes), 1);
        __builtin_prefetch(later->layout.shape + 1);
        __builtin_prefetch((const char *)soon->storage + offsetof(tp_storage, deferred));

        tp_dtype dtype = grad->layout.stored;
        int64_t elements = dense_count(&grad->layout);
        if (grad->layout.device != device || grad->storage->deferred || elements < 0 || dtype < TP_FLOAT16 ||
            dtype > TP_FLOAT64 || (one_dtype && dtype != grads[0]->layout.stored))
            return TP_OK;
        int shift = dtype == TP_FLOAT32 ? 2 : dtype == TP_FLOAT64 ? 3 : 1;
        char *data = grad->storage->data + (grad->layout.offset << shift);
        for (int64_t left = elements << shift; left > 0; left -= PIECE_BYTES, data += PIECE_BYTES) {
            if (!TP_RESERVE(unscaler->pieces, 1)) return TP_OUT_OF_MEMORY;
            Piece piece = {data, (int)(tp_min(left, PIECE_BYTES) >> shift), dtype};
            Piece *old = &unscaler->pieces.at[unscaler->pieces.count++];
            same = same && unscaler->pieces.count <= before && old->data == data && old->count == piece.count &&
                   old->dtype == dtype;
            if (!same) *old = piece;
        }
        grad->storage->writes++;
        *listed = i + 1;
    }
    unscaler->uploaded = same;
    return TP_OK;
}

static tp_status upload(tp_device device, Unscaler *unscaler) {
    const tp_device_api *api = tp_device_api_of(device);
    if (unscaler->table_room < unscaler->pieces.count) {
        void *larger = NULL;
        TP_TRY(api->allocate(device, unscaler->pieces.room * (int64_t)sizeof(Piece), &larger));
        if (unscaler->table) api->free(device, unscaler->table);
        unscaler->table = larger;
        unscaler->table_room = unscaler->pieces.room;
    }
    int64_t bytes = unscaler->pieces.count * (int64_t)sizeof(Piece);
    if (bytes) TP_TRY(api->upload(device, unscaler->table, unscaler->pieces.at, bytes));
    unscaler->uploaded = true;
    return TP_OK;
}

tp_status tp_unscale_by_table(int count, tp_tensor *const *grads, tp_tensor *found_inf, tp_tensor *inv_scale, int mode,
                              bool *done) {
    tp_device device = found_inf->layout.device;
    const tp_backend *backend = tp_backend_of(device);
    Unscaler *unscaler = &unscalers[device];
    TP_TRY(tp_materialize("unscale_", found_inf));
    TP_TRY(tp_materialize("unscale_", inv_scale));
    int listed = 0;
    tp_status listing = list_pieces(unscaler, count, grads, device, mode == TP_UNSCALE_SATURATING, &listed);
    *done = listed == count;
    while (!*done && listed) grads[--listed]->storage->writes--; /* nothing was written after all */
    if (!*done) return listing;
    if (!unscaler->module.function) TP_TRY(load(device, &unscaler->module));
    if (!unscaler->uploaded) TP_TRY(upload(device, unscaler));
    found_inf->storage->writes++;

    int64_t blocks = tp_max(unscaler->pieces.count, 1), *status = tp_device_flags(device) + TP_FLAG_OVERFLOW;
    int64_t args[] = {CHECK | WRITE,
                      unscaler->pieces.count,
                      (int64_t)unscaler->table,
                      (int64_t)tp_address(found_inf),
                      (int64_t)tp_address(inv_scale),
                      (int64_t)status};
    if (mode == TP_UNSCALE_IEEE) return backend->launch(device, &unscaler->module, blocks, args, TP_LENGTH(args));
    args[0] = CHECK;
    TP_TRY(backend->launch(device, &unscaler->module, blocks, args, TP_LENGTH(args)));
    args[0] = WRITE;
    TP_TRY(backend->launch(device, &unscaler->module, blocks, args, TP_LENGTH(args)));
    return backend->api.upload(device, status, &(int64_t){0}, sizeof *status);
}
