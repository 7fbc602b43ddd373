/* The registry of backends. */
#include "ir/backend.h"

static const tp_backend *backends[TP_DEVICE_LIMIT / TP_DEVICES_PER_TYPE];

void tp_register_backend(tp_device first, const tp_backend *backend) {
    backends[first / TP_DEVICES_PER_TYPE] = backend;
    tp_register_device_api(first, &backend->api);
}

const tp_backend *tp_backend_of(tp_device device) { return backends[device / TP_DEVICES_PER_TYPE]; }
