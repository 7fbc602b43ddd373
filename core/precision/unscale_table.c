/* Unscaling in eager code on a GPU. Planning a graph for thousands of tensors takes far longer than the work, so one
 * kernel, kernels/unscale.cu, walks a table of pieces. The table stays on the device while the addresses do. */
#include "precision/precision.h"

enum { PIECE_BYTES = 32768, THREADS = 256 };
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

static int64_t dense_count(const tp_layout *layout) {
    if (layout->rank == 1) return layout->strides[0] == 1 || layout->shape[0] < 2 ? layout->shape[0] : -1;
    int64_t count = tp_layout_count(layout);
    return tp_layout_span(layout) == count ? count : -1;
}

bool tp_can_unscale_at_once(int count, tp_tensor *const *grads) {
    if (grads[0]->layout.device == TP_CPU || tp_tracing() || tp_conditional()) return false;
    for (int i = 0; i < count; i++) {
        const tp_layout *layout = &grads[i]->layout;
        if (layout->stored < TP_FLOAT16 || layout->stored > TP_FLOAT64 || dense_count(layout) < 0) return false;
    }
    return true;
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

static tp_status list_pieces(Unscaler *unscaler, int count, tp_tensor *const *grads) {
    int before = unscaler->pieces.count;
    bool same = unscaler->uploaded;
    unscaler->uploaded = false;
    unscaler->pieces.count = 0;
    for (int i = 0; i < count; i++) {
        const tp_tensor *grad = grads[i];
        if (grad->storage->deferred) return tp_graph_escaped();
        tp_dtype dtype = grad->layout.stored;
        int shift = dtype == TP_FLOAT32 ? 2 : dtype == TP_FLOAT64 ? 3 : 1;
        char *data = grad->storage->data + (grad->layout.offset << shift);
        for (int64_t left = dense_count(&grad->layout) << shift; left > 0; left -= PIECE_BYTES, data += PIECE_BYTES) {
            if (!TP_RESERVE(unscaler->pieces, 1)) return TP_OUT_OF_MEMORY;
            Piece piece = {data, (int)(tp_min(left, PIECE_BYTES) >> shift), dtype};
            Piece *old = &unscaler->pieces.at[unscaler->pieces.count++];
            same = same && unscaler->pieces.count <= before && !memcmp(old, &piece, sizeof piece);
            *old = piece;
        }
        grad->storage->version++;
    }
    unscaler->uploaded = same;
    return TP_OK;
}

static tp_status upload(tp_device device, Unscaler *unscaler) {
    const tp_backend *backend = tp_backend_of(device);
    if (unscaler->table_room < unscaler->pieces.count) {
        void *larger = NULL;
        TP_TRY(backend->allocate(device, unscaler->pieces.room * (int64_t)sizeof(Piece), &larger));
        if (unscaler->table) backend->free(device, unscaler->table);
        unscaler->table = larger;
        unscaler->table_room = unscaler->pieces.room;
    }
    int64_t bytes = unscaler->pieces.count * (int64_t)sizeof(Piece);
    if (bytes) TP_TRY(backend->upload(device, unscaler->table, unscaler->pieces.at, bytes));
    unscaler->uploaded = true;
    return TP_OK;
}

tp_status tp_unscale_at_once(int count, tp_tensor *const *grads, tp_tensor *found_inf, tp_tensor *inv_scale, int mode) {
    tp_device device = found_inf->layout.device;
    const tp_backend *backend = tp_backend_of(device);
    Unscaler *unscaler = &unscalers[device];
    TP_TRY(tp_record_settle("unscale_", found_inf));
    TP_TRY(tp_record_settle("unscale_", inv_scale));
    if (!unscaler->module.function) TP_TRY(load(device, &unscaler->module));
    TP_TRY(list_pieces(unscaler, count, grads));
    if (!unscaler->uploaded) TP_TRY(upload(device, unscaler));
    found_inf->storage->version++;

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
    return backend->upload(device, status, &(int64_t){0}, sizeof *status);
}
