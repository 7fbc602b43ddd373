/* The types of device, and the state that every open device keeps in its own memory. */
#include "runtime/device.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "dtypes.h"
#include "scalar.h"

static const tp_device_api *apis[TP_DEVICE_LIMIT / TP_DEVICES_PER_TYPE];

static struct {
    char name[16];
    int64_t *flags;    /* set once the device is open; the stream's two words follow the flags */
    tp_storage stream; /* never released, and not counted as live memory */
} devices[TP_DEVICE_LIMIT];

static uint64_t current_seed;
enum { STREAM_AT = 32, STATE_WORDS = STREAM_AT + 2 };

void tp_register_device_api(tp_device first, const tp_device_api *api) { apis[first / TP_DEVICES_PER_TYPE] = api; }
const tp_device_api *tp_device_api_of(tp_device device) { return apis[device / TP_DEVICES_PER_TYPE]; }
int64_t *tp_device_flags(tp_device device) { return devices[device].flags; }
tp_storage *tp_device_stream(tp_device device) { return &devices[device].stream; }

const char *tp_device_name(tp_device device) {
    if (device == TP_CPU) return "cpu";
    if (device < 0 || device >= TP_DEVICE_LIMIT) return "an unknown device";
    char *name = devices[device].name;
    snprintf(name, sizeof devices[device].name, "%s:%d", tp_device_api_of(device)->type, device % TP_DEVICES_PER_TYPE);
    return name;
}

int tp_device_count(const char *type) {
    for (int i = 0; type && i < TP_LENGTH(apis); i++)
        if (!strcmp(type, apis[i]->type)) return apis[i]->count();
    tp_set_error(TP_INVALID, "unknown device type '%s'", type ? type : "");
    return 0;
}

tp_status tp_device_ready(tp_device device) {
    if (device < 0 || device >= TP_DEVICE_LIMIT) return tp_fail(TP_INVALID, "%d is not a device", device);
    if (devices[device].flags) return TP_OK;
    const tp_device_api *api = tp_device_api_of(device);
    int count = api->count();
    if (!count) return tp_failure();
    if (device % TP_DEVICES_PER_TYPE >= count)
        return tp_fail(TP_UNAVAILABLE, "there is no %s: this machine has %d of that type", tp_device_name(device),
                       count);
    TP_TRY(api->open(device));

    int64_t state[STATE_WORDS] = {[STREAM_AT] = (int64_t)current_seed};
    void *data = NULL;
    TP_TRY(api->allocate(device, sizeof state, &data));
    if (api->upload(device, data, state, sizeof state)) return api->free(device, data), tp_failure();
    devices[device].flags = data;
    devices[device].stream = (tp_storage){.references = 1,
                                          .device = device,
                                          .bytes = 2 * sizeof *state,
                                          .id = -1 - device,
                                          .data = (char *)data + STREAM_AT * sizeof *state};
    return TP_OK;
}

tp_status tp_device_open(const char *name, tp_device *device) {
    for (int i = 0; i < TP_LENGTH(apis); i++) {
        size_t length = strlen(apis[i]->type);
        if (strncmp(name, apis[i]->type, length) != 0) continue;
        const char *rest = name + length;
        size_t digits = *rest == ':' ? strspn(rest + 1, "0123456789") : 0;
        if (*rest && (!digits || digits > 4 || rest[1 + digits])) continue;
        /* Under a launcher, each process on a machine takes a device of its own. */
        long index = *rest ? strtol(rest + 1, NULL, 10) : tp_dist_local_rank() % tp_max(apis[i]->count(), 1);
        if (index >= TP_DEVICES_PER_TYPE) return tp_fail(TP_UNAVAILABLE, "there is no %s", name);
        *device = i * TP_DEVICES_PER_TYPE + (int)index;
        return tp_device_ready(*device);
    }
    return tp_fail(TP_INVALID, "unknown device '%s': use \"cpu\", \"cuda\" or \"cuda:N\"", name);
}

tp_status tp_seed(uint64_t seed) {
    if (tp_tracing()) return tp_fail(TP_INVALID, "seed: call it outside the compiled function");
    current_seed = seed;
    uint64_t stream[2] = {seed, 0};
    for (tp_device device = 0; device < TP_DEVICE_LIMIT; device++)
        if (devices[device].flags)
            TP_TRY(tp_device_api_of(device)->upload(device, devices[device].stream.data, stream, sizeof stream));
    return TP_OK;
}

static const char *fault_text(int64_t value, int64_t limit) {
    static const char *const OPS[] = {"cholesky", "solve", "inv", "eigh", "svd"};
    if (limit >= 0)
        return tp_brief("index %" PRId64 " is out of range for size %" PRId64 " (values in index tensors count from 0)",
                        value, limit);
    if (limit == TP_FAULT_COUNTS)
        return "grouped_matmul: a count is negative or not aligned, or the counts sum past the rows";
    int info = (int)(value % TP_FAULT_PLACES);
    const char *why = info == TP_FAULT_NOT_FINITE ? "has an element that is not finite"
                      : limit == TP_FAULT_CHOLESKY
                          ? tp_brief("is not positive definite (pivot %d is not positive)", info)
                      : limit >= TP_FAULT_INV ? tp_brief("is singular (pivot %d is zero)", info)
                                              : "did not converge";
    return tp_brief("%s: matrix %" PRId64 " of the batch %s", OPS[-1 - limit], value / TP_FAULT_PLACES + 1, why);
}

tp_status tp_device_check(tp_device device) {
    const tp_device_api *api = tp_device_api_of(device);
    int64_t flags[TP_FLAG_WORDS], lowered = 0;
    TP_TRY(api->download(device, flags, devices[device].flags, sizeof flags));
    if (!flags[TP_AT_BAD_INDEX]) return TP_OK;
    TP_TRY(api->upload(device, devices[device].flags + TP_AT_BAD_INDEX, &lowered, sizeof lowered));
    return tp_fail(TP_INVALID, "%s%s", fault_text(flags[TP_AT_INDEX_VALUE], flags[TP_AT_INDEX_LIMIT]),
                   device == TP_CPU ? "" : tp_brief("; an earlier op on %s met it", tp_device_name(device)));
}

tp_status tp_synchronize(tp_device device) {
    if (tp_tracing()) return tp_fail(TP_INVALID, "synchronize: a compiled function cannot wait for the device");
    TP_TRY(tp_device_ready(device));
    TP_TRY(tp_device_api_of(device)->synchronize(device));
    return tp_device_check(device);
}
