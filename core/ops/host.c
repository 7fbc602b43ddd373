/* Moving elements between the host and devices. */
#include "ops/ops.h"

#include <math.h>

/* A new tensor with these bytes. It gets memory at once even inside a graph, where it is a constant. */
static tp_tensor *uploaded(const void *bytes, const tp_layout *layout) {
    tp_tensor *x = tp_device_ready(layout->device) ? NULL : tp_result(layout);
    if (!x || tp_storage_allocate(x->storage)) return NULL;
    if (x->storage->bytes &&
        tp_device_api_of(layout->device)->upload(layout->device, x->storage->data, bytes, x->storage->bytes))
        return NULL;
    return tp_tracing() ? tp_clone(x) : x; /* each replay starts from these values, whatever it then writes */
}

tp_tensor *tp_from_bytes(const void *bytes, int rank, const int64_t *shape, tp_dtype dtype, tp_device device) {
    tp_layout layout;
    return tp_layout_make(&layout, rank, shape, dtype, device) ? NULL : uploaded(bytes, &layout);
}

tp_tensor *tp_from_numbers(const double *numbers, int rank, const int64_t *shape, tp_dtype dtype, tp_device device) {
    tp_layout layout;
    if (tp_layout_make(&layout, rank, shape, dtype, device)) return NULL;
    int64_t count = tp_layout_count(&layout);
    for (int64_t i = 0; i < count && dtype != TP_FLOAT64; i++)
        if (tp_dtype_check("tensor", dtype, numbers[i])) return NULL;
    void *bytes = tp_calloc((size_t)count, (size_t)tp_dtype_size(dtype));
    if (!bytes) return NULL;
    for (int64_t i = 0; i < count; i++)
        tp_element_store(bytes, i, dtype, tp_element_convert((tp_element){.real = numbers[i]}, TP_FLOAT64, dtype));
    tp_tensor *x = uploaded(bytes, &layout);
    free(bytes);
    return x;
}

tp_status tp_data(tp_tensor *x, void **address) {
    TP_TRY(tp_materialize("data", x));
    x->storage->exposed = true;
    *address = x->storage->data ? tp_address(x) : NULL;
    return TP_OK;
}

static tp_status download(const char *op, tp_tensor *x, void *bytes) {
    TP_TRY(tp_materialize(op, x));
    if (!tp_numel(x)) return TP_OK;
    tp_device device = x->layout.device;
    size_t scope = tp_scope_begin();
    tp_tensor *dense = tp_contiguous(tp_detach(x));
    tp_status status = tp_materialize(op, dense);
    if (!status)
        status = tp_device_api_of(device)->download(device, bytes, tp_address(dense),
                                                    tp_numel(x) * tp_dtype_size(x->layout.stored));
    tp_scope_end(scope);
    return status ? status : tp_device_check(device);
}

tp_status tp_to_bytes(tp_tensor *x, void *bytes) { return download("read", x, bytes); }

/* One element as a double. Every NaN becomes the plain one: LuaJIT would take some payloads for pointers. */
static double number_at(const void *bytes, int64_t index, tp_dtype dtype) {
    double number = tp_element_convert(tp_element_load(bytes, index, dtype), tp_dtype_compute(dtype), TP_FLOAT64).real;
    return isnan(number) ? NAN : number;
}

/* No element is wider than a double, so they are widened in place, last first. */
tp_status tp_to_numbers(tp_tensor *x, double *numbers) {
    TP_TRY(download("read", x, numbers));
    for (int64_t i = tp_numel(x) - 1; i >= 0; i--) {
        double number = number_at(numbers, i, x->layout.stored);
        memcpy(numbers + i, &number, sizeof number);
    }
    return TP_OK;
}

static tp_status move_gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    return tp_made(results[0] = tp_to_device(grads[0], node->inputs->layout.device));
}

tp_tensor *tp_to_device(tp_tensor *x, tp_device device) {
    if (!tp_given("to", x) || tp_device_ready(device)) return NULL;
    if (x->layout.device == device) return x;
    if (tp_tracing())
        return tp_refuse("to: a compiled function cannot move a tensor from %s to %s; move it before the call",
                         tp_device_name(x->layout.device), tp_device_name(device));
    tp_layout layout = tp_layout_dense(&x->layout, x->layout.dtype);
    layout.stored = x->layout.stored;
    layout.device = device;
    tp_tensor *y = NULL;
    if (device == TP_CPU) {
        y = tp_result(&layout);
        if (y && (tp_storage_allocate(y->storage) || download("to", x, y->storage->data))) return NULL;
    } else {
        tp_tensor *host = tp_contiguous(tp_to_device(tp_detach(x), TP_CPU));
        if (!tp_materialize("to", host)) y = uploaded(host->storage->data ? tp_address(host) : NULL, &layout);
    }
    return tp_tape_simple("to", move_gradient, x, y, NULL);
}

/* ---- Reads that do not wait ---- */

struct tp_pending {
    tp_device device;
    tp_dtype dtype;
    void *element_ticket, *flag_ticket; /* NULL once they have arrived */
    int64_t element, bad_index;
};

tp_pending *tp_item_async(tp_tensor *x) {
    if (tp_materialize("item_async", x)) return NULL;
    if (tp_numel(x) != 1)
        return tp_refuse("item_async: the tensor must have one element, not shape %s", TP_SHAPE_TEXT(x));
    tp_pending *pending = tp_calloc(1, sizeof *pending);
    if (!pending) return NULL;
    tp_device device = pending->device = x->layout.device;
    pending->dtype = x->layout.stored;
    const tp_device_api *api = tp_device_api_of(device);
    tp_status status = api->fetch_begin ? api->fetch_begin(device, tp_address(x), tp_dtype_size(pending->dtype),
                                                           &pending->element_ticket)
                                        : download("item_async", x, &pending->element);
    if (!status && api->fetch_begin)
        status = api->fetch_begin(device, tp_device_flags(device) + TP_FLAG_BAD_INDEX, sizeof pending->bad_index,
                                  &pending->flag_ticket);
    if (!status) return pending;
    tp_pending_free(pending);
    return NULL;
}

bool tp_pending_ready(tp_pending *pending) {
    return !pending->flag_ticket ||
           tp_device_api_of(pending->device)->fetch_ready(pending->device, pending->flag_ticket);
}

static tp_status collect(tp_device device, void **ticket, int64_t *host, int bytes) {
    void *open = *ticket;
    *ticket = NULL;
    return open ? tp_device_api_of(device)->fetch_end(device, open, host, bytes) : TP_OK;
}

tp_status tp_pending_get(tp_pending *pending, double *number) {
    TP_TRY(collect(pending->device, &pending->element_ticket, &pending->element, tp_dtype_size(pending->dtype)));
    TP_TRY(collect(pending->device, &pending->flag_ticket, &pending->bad_index, sizeof pending->bad_index));
    *number = number_at(&pending->element, 0, pending->dtype);
    return pending->bad_index ? tp_device_check(pending->device) : TP_OK;
}

void tp_pending_free(tp_pending *pending) {
    if (!pending) return;
    collect(pending->device, &pending->element_ticket, NULL, 0);
    collect(pending->device, &pending->flag_ticket, NULL, 0);
    free(pending);
}
