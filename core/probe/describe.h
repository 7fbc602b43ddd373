/* Helpers that describe kernels and launches as JSON, which Lua then formats. */
#ifndef TP_PROBE_DESCRIBE_H
#define TP_PROBE_DESCRIBE_H

#include "backends/cuda/driver/code.h"

#include <jansson.h>

/* Serialises `value` and releases it. The text lasts until the next call. NULL gives NULL, and keeps the last error. */
const char *tp_json_text(json_t *value);
/* Text as a JSON string, with any bytes that are not UTF-8 replaced. */
json_t *tp_json_string(const char *text);
/* Adds to `object` what compiling gave: source, ptx, log, target, registers, spill_bytes, stack_bytes and
 * shared_bytes. */
void tp_describe_code(json_t *object, const tp_cuda_code *code);
/* Adds how a kernel is launched: blocks, threads, shared_bytes (static and dynamic), blocks_per_sm and occupancy.
 * `blocks_per_sm` is 0 to have it estimated. */
void tp_describe_launch(json_t *object, const tp_cuda_code *code, tp_device device, int64_t blocks, int threads,
                        int shared_bytes, int blocks_per_sm);

static inline void tp_json_set_integer(json_t *object, const char *key, int64_t value) {
    json_object_set_new(object, key, json_integer(value));
}

#endif
