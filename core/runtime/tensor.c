/* The lifetime of storages and tensors. */
#include "runtime/device.h"
#include "runtime/free_list.h"

static TP_ARRAY(tp_tensor *) scoped; /* one reference each; a scope is a position in this array */
static TP_ARRAY(tp_tensor *) orphans;
static tp_free_list free_storages, free_tensors;
static int64_t next_storage_id = 1;
void (*tp_drop_autograd_state)(tp_tensor *x);
bool tp_trace_is_open;
int64_t tp_latest_body;

bool tp_tracing(void) { return tp_trace_is_open; }

/* ---- Storage ---- */

tp_storage *tp_storage_new(tp_device device, int64_t bytes) {
    tp_storage *storage = tp_free_list_pop(&free_storages, sizeof *storage);
    if (!storage) return NULL;
    *storage =
        (tp_storage){.references = 1, .device = device, .bytes = bytes, .id = next_storage_id++, .deferred = bytes};
    return storage;
}

tp_status tp_storage_allocate(tp_storage *storage) {
    if (!storage->deferred) return TP_OK;
    storage->block = tp_allocate(storage->device, storage->bytes);
    if (!storage->block) return tp_failure();
    storage->data = tp_block_data(storage->block);
    storage->deferred = false;
    return TP_OK;
}

void tp_storage_release(tp_storage *storage) {
    if (!storage || --storage->references) return;
    tp_deallocate(storage->block);
    if (storage->release) storage->release(storage->owner);
    tp_free_list_push(&free_storages, storage);
}

/* ---- Scopes ---- */

tp_tensor *tp_retain(tp_tensor *x) {
    if (x) x->references++;
    return x;
}

void tp_release(tp_tensor *x) {
    while (x && !--x->references) {
        tp_tensor *base = x->base;
        tp_storage_release(x->storage);
        if (x->history.node || x->grad || x->hooks.at) tp_drop_autograd_state(x);
        tp_free_list_push(&free_tensors, x);
        x = base;
    }
}

tp_tensor *tp_scoped(tp_tensor *x) {
    if (!x || TP_PUSH(scoped, x)) return x;
    tp_release(x);
    return NULL;
}

size_t tp_scope_begin(void) { return (size_t)scoped.count; }

void tp_scope_end(size_t scope) {
    while ((size_t)scoped.count > scope) tp_release(scoped.at[--scoped.count]);
}

void tp_release_later(tp_tensor *x) {
    if (x && !TP_PUSH(orphans, x)) tp_release(x);
}

void tp_sweep(void) {
    while (orphans.count) tp_release(orphans.at[--orphans.count]);
}

bool tp_claim(tp_tensor *x) {
    tp_retain(x);
    tp_sweep();
    tp_scope_end(0);
    return tp_memory_pressed();
}

/* ---- Making tensors ---- */

tp_tensor *tp_tensor_new(tp_storage *storage, const tp_layout *layout) {
    tp_tensor *x = tp_free_list_pop(&free_tensors, sizeof *x);
    if (!x) return NULL;
    *x = (tp_tensor){
        .layout = *layout, .references = 1, .storage = storage, .traced = tp_tracing(), .latest_body = tp_latest_body};
    if (storage) storage->references++;
    return tp_scoped(x);
}

tp_tensor *tp_result(const tp_layout *layout) {
    tp_storage *storage = tp_storage_new(layout->device, tp_layout_span(layout) * tp_dtype_size(layout->stored));
    tp_tensor *x = storage ? tp_tensor_new(storage, layout) : NULL;
    tp_storage_release(storage);
    return x;
}

tp_tensor *tp_scalar(double value) {
    tp_tensor *x = tp_tensor_new(NULL, &(tp_layout){.dtype = TP_FLOAT64, .stored = TP_FLOAT64});
    if (x) x->number.real = value;
    return x;
}

tp_tensor *tp_integer(int64_t value) {
    tp_tensor *x = tp_tensor_new(NULL, &(tp_layout){.dtype = TP_INT64, .stored = TP_INT64});
    if (x) x->number.whole = value;
    return x;
}

tp_tensor *tp_boolean(bool value) {
    tp_tensor *x = tp_integer(value);
    if (x) x->layout.stored = TP_BOOL;
    return x;
}

tp_tensor *tp_adopt(void *data, const tp_layout *layout, void (*release)(void *owner), void *owner) {
    tp_layout checked;
    if (tp_layout_make(&checked, layout->rank, layout->shape, layout->dtype, layout->device)) return NULL;
    if (tp_device_ready(layout->device)) return NULL;
    for (int d = 0; d < layout->rank; d++)
        if (layout->strides[d] < 0) return tp_refuse("adopt: strides must not be negative");
    if (!tp_layout_addressable(layout)) return tp_refuse("adopt: the strides reach past any address");
    if (!data && tp_layout_count(layout)) return tp_refuse("adopt: the address is null");
    int size = tp_dtype_size(layout->stored);
    if ((uintptr_t)data % (unsigned)size) return tp_refuse("adopt: the address is not a multiple of %d", size);
    tp_tensor *x = tp_result(layout);
    if (!x) return NULL;
    x->storage->bytes += layout->offset * size;
    x->storage->deferred = false;
    x->storage->exposed = true;
    x->storage->data = data;
    x->storage->release = release;
    x->storage->owner = owner;
    return x;
}

/* ---- Questions ---- */

const tp_layout *tp_layout_of(const tp_tensor *x) { return &x->layout; }
int64_t tp_numel(const tp_tensor *x) { return tp_layout_count(&x->layout); }
bool tp_is_contiguous(const tp_tensor *x) { return tp_layout_contiguous(&x->layout); }
bool tp_overlaps(const tp_tensor *x) { return !tp_layout_distinct(&x->layout); }
bool tp_is_leaf(tp_tensor *x) { return !x->history.node && !(x->base && x->rewrites != x->base->rewrites); }
int64_t tp_storage_id(const tp_tensor *x) { return x->storage ? x->storage->id : 0; }
int64_t tp_version(const tp_tensor *x) { return x->storage ? x->storage->writes : 0; }

bool tp_given(const char *op, const tp_tensor *x) {
    if (x && !x->storage) tp_set_error(TP_INVALID, "%s: expected a tensor, got a number", op);
    return x && x->storage;
}

bool tp_given_dim(const char *op, const tp_tensor *x, int dim) {
    if (!tp_given(op, x)) return false;
    if (dim >= 0 && dim < x->layout.rank) return true;
    tp_set_error(TP_INVALID, "%s: the dimension is out of range for shape %s", op, TP_SHAPE_TEXT(x));
    return false;
}

bool tp_same_device(const char *op, const tp_tensor *a, const tp_tensor *b) {
    if (a->layout.device == b->layout.device) return true;
    tp_set_error(TP_INVALID, "%s: the tensors are on different devices, %s and %s", op,
                 tp_device_name(a->layout.device), tp_device_name(b->layout.device));
    return false;
}
