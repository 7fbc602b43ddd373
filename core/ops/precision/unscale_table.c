/* Unscaling in eager code on a GPU. Planning a graph for thousands of tensors takes far longer than the work, so one
 * kernel, kernels/unscale.cu, walks a table of pieces. The table stays on the device while the addresses do. */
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
    TP_ARRAY(tp_tensor *) grads; /* uncounted: those that the pieces were made from */
    int64_t changes;             /* tp_remembered_changes at that time */
    tp_cohort *cohort;           /* counted: of their storages */
    bool one_dtype;
    bool uploaded; /* `table` holds `pieces` */
    void *table;
    int table_room;
} Unscaler;

static Unscaler unscalers[TP_DEVICE_LIMIT];

static int64_t dense_count(const tp_layout *layout) {
    if (layout->rank == 1) return layout->strides[0] == 1 || layout->shape[0] < 2 ? layout->shape[0] : -1;
    int64_t count = tp_layout_count(layout);
    return tp_layout_span(layout) == count && tp_layout_distinct(layout) ? count : -1;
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

/* With thousands of tensors the time goes to fetching their descriptions from memory, so the same list is not read
 * twice. */
static bool listed_already(const Unscaler *unscaler, int count, tp_tensor *const *grads, bool one_dtype) {
    return unscaler->uploaded && unscaler->changes == tp_remembered_changes && unscaler->grads.count == count &&
           (unscaler->one_dtype || !one_dtype) &&
           !memcmp((void *)unscaler->grads.at, (const void *)grads, (size_t)count * sizeof *grads);
}

static tp_status start_cohort(Unscaler *unscaler) {
    tp_cohort *cohort = tp_calloc(1, sizeof *cohort);
    if (!cohort) return TP_OUT_OF_MEMORY;
    cohort->references = 1;
    tp_cohort_release(unscaler->cohort);
    unscaler->cohort = cohort;
    return TP_OK;
}

/* Asks for each description a little ahead. Sets `listed` unless a gradient is not for this path. */
static tp_status list_pieces(Unscaler *unscaler, int count, tp_tensor *const *grads, tp_device device, bool one_dtype,
                             bool *listed) {
    int before = unscaler->pieces.count;
    bool same = unscaler->uploaded;
    unscaler->uploaded = false;
    unscaler->pieces.count = unscaler->grads.count = 0;
    TP_TRY(start_cohort(unscaler));
    if (!TP_RESERVE(unscaler->grads, count)) return TP_OUT_OF_MEMORY;
    for (int i = 0; i < count; i++) {
        tp_tensor *grad = grads[i], *soon = grads[tp_min(i + AHEAD, count - 1)];
        const char *later = (const char *)grads[tp_min(i + 2 * AHEAD, count - 1)];
        if (!grad || !soon || !later || !grad->storage) return TP_OK;
        for (size_t line = 0; line < sizeof *grad + 63; line += 64) __builtin_prefetch(later + line);
        __builtin_prefetch(soon->storage, 1);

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
        grad->remembered = true;
        unscaler->grads.at[unscaler->grads.count++] = grad;
        tp_storage_join(grad->storage, unscaler->cohort);
    }
    unscaler->changes = tp_remembered_changes;
    unscaler->one_dtype = one_dtype;
    unscaler->uploaded = same;
    *listed = true;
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

tp_status tp_unscale_at_once(int count, tp_tensor *const *grads, tp_tensor *found_inf, tp_tensor *inv_scale, int mode,
                             bool *done) {
    tp_device device = found_inf->layout.device;
    const tp_backend *backend = tp_backend_of(device);
    Unscaler *unscaler = &unscalers[device];
    TP_TRY(tp_materialize("unscale_", found_inf));
    TP_TRY(tp_materialize("unscale_", inv_scale));
    bool one_dtype = mode == TP_UNSCALE_SATURATING;
    *done = listed_already(unscaler, count, grads, one_dtype);
    if (!*done) TP_TRY(list_pieces(unscaler, count, grads, device, one_dtype, done));
    if (!*done) return TP_OK;
    if (!unscaler->module.function) TP_TRY(load(device, &unscaler->module));
    if (!unscaler->uploaded) TP_TRY(upload(device, unscaler));
    found_inf->storage->writes++;
    unscaler->cohort->writes++;

    int64_t blocks = tp_max(unscaler->pieces.count, 1), *status = tp_device_flags(device) + TP_FLAG_OVERFLOW;
    int64_t words[] = {CHECK | WRITE,
                       unscaler->pieces.count,
                       (int64_t)unscaler->table,
                       (int64_t)tp_address(found_inf),
                       (int64_t)tp_address(inv_scale),
                       (int64_t)status};
    if (mode == TP_UNSCALE_IEEE) return backend->launch(device, &unscaler->module, blocks, words, TP_LENGTH(words));
    words[0] = CHECK;
    TP_TRY(backend->launch(device, &unscaler->module, blocks, words, TP_LENGTH(words)));
    words[0] = WRITE;
    TP_TRY(backend->launch(device, &unscaler->module, blocks, words, TP_LENGTH(words)));
    return backend->api.upload(device, status, &(int64_t){0}, sizeof *status);
}
