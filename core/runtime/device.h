/* Devices: opening them, their memory, and the state that each keeps in that memory. */
#ifndef TP_DEVICE_H
#define TP_DEVICE_H

#include "runtime/tensor.h"

/* How to reach a type of device. Every function takes the device, works on its current stream, and leaves the caller's
 * current device as it was. */
typedef struct {
    const char *type; /* "cpu" */
    /* How many there are. If none, it sets the error to say why. */
    int (*count)(void);
    tp_status (*open)(tp_device device);

    tp_status (*allocate)(tp_device device, int64_t bytes, void **data);
    void (*free)(tp_device device, void *data);
    /* Returns once `host` may be reused, without waiting for the device. */
    tp_status (*upload)(tp_device device, void *data, const void *host, int64_t bytes);
    /* Returns once the bytes have arrived. */
    tp_status (*download)(tp_device device, void *host, const void *data, int64_t bytes);
    /* Within the device. It can be part of a CUDA graph. */
    tp_status (*copy)(tp_device device, void *target, const void *source, int64_t bytes);
    tp_status (*synchronize)(tp_device device);

    /* Optional, as a set: a download of at most 64 bytes that does not wait. `host` may be NULL to give it up. */
    tp_status (*fetch_begin)(tp_device device, const void *data, int bytes, void **ticket);
    bool (*fetch_ready)(tp_device device, void *ticket);
    tp_status (*fetch_end)(tp_device device, void *ticket, void *host, int bytes);
} tp_device_api;

/* Makes `api` serve the TP_DEVICES_PER_TYPE devices from `first` on. */
void tp_register_device_api(tp_device first, const tp_device_api *api);
const tp_device_api *tp_device_api_of(tp_device device);

/* Checks the device and opens it if need be. */
tp_status tp_device_ready(tp_device device);
/* The address of an open device's flags: TP_FLAG_WORDS int64 words, laid out in kernels/scalar.h. */
int64_t *tp_device_flags(tp_device device);
/* The storage of an open device's random stream. */
tp_storage *tp_device_stream(tp_device device);
/* What else raises the bad-index flag. The detail is TP_FAULT_PLACES times the matrix's place in its batch, plus
 * LAPACK's `info`, or plus TP_FAULT_NOT_FINITE. */
enum { TP_FAULT_CHOLESKY = -1, TP_FAULT_SOLVE = -2, TP_FAULT_INV = -3, TP_FAULT_EIGH = -4, TP_FAULT_SVD = -5 };
enum { TP_FAULT_COUNTS = -6 }; /* of a grouped product; it has no detail */
enum { TP_FAULT_PLACES = 1 << 30, TP_FAULT_NOT_FINITE = TP_FAULT_PLACES - 1 };
/* Waits, then reports and lowers the bad-index flag. */
tp_status tp_device_check(tp_device device);

#endif
