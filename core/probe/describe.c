#include "probe/describe.h"

const char *tp_json_text(json_t *value) {
    static char *text;
    if (!value) return NULL;
    free(text);
    text = json_dumps(value, JSON_COMPACT);
    json_decref(value);
    if (!text) tp_set_error(TP_OUT_OF_MEMORY, "out of host memory");
    return text;
}

json_t *tp_json_string(const char *text) {
    json_t *string = json_string(text);
    char *ascii = string ? NULL : strdup(text);
    for (char *at = ascii; at && *at; at++)
        if (*at & 0x80) *at = '?';
    if (ascii) string = json_string(ascii);
    free(ascii);
    return string;
}

static json_t *hexadecimal(const char *bytes, size_t count) {
    char *digits = tp_calloc(count, 2);
    for (size_t i = 0; digits && i < 2 * count; i++)
        digits[i] = "0123456789abcdef"[(unsigned char)bytes[i / 2] >> (i % 2 ? 0 : 4) & 15];
    json_t *string = digits ? json_stringn_nocheck(digits, 2 * count) : NULL;
    free(digits);
    return string;
}

void tp_describe_code(json_t *object, const tp_cuda_code *code) {
    json_object_set_new(object, "source", tp_json_string(code->source));
    json_object_set_new(object, "ptx", tp_json_string(code->ptx));
    json_object_set_new(object, "log", tp_json_string(code->log));
    json_object_set_new(object, "target", json_string(code->target));
    if (!code->cubin) return; /* only PTX: the driver assembles it, and reports no figures */
    json_object_set_new(object, "cubin", hexadecimal(code->cubin, code->cubin_bytes));
    tp_json_set_integer(object, "registers", code->registers);
    tp_json_set_integer(object, "spill_bytes", code->spill_bytes);
    tp_json_set_integer(object, "stack_bytes", code->stack_bytes);
    tp_json_set_integer(object, "shared_bytes", code->shared_bytes);
}

void tp_describe_launch(json_t *object, const tp_cuda_code *code, tp_device device, int64_t blocks, int threads,
                        int shared_bytes, int blocks_per_sm) {
    enum { WARP = 32 };
    const tp_cuda_target *target = tp_cuda_target_of(device);
    shared_bytes += code->shared_bytes;
    if (!blocks_per_sm) blocks_per_sm = tp_cuda_estimate_occupancy(target, threads, code->registers, shared_bytes);
    /* A multiprocessor's limit on threads, from the blocks that fit when registers and shared memory set none. */
    int most_threads = 256 * tp_cuda_estimate_occupancy(target, 256, 1, 0);
    tp_json_set_integer(object, "blocks", blocks);
    tp_json_set_integer(object, "threads", threads);
    tp_json_set_integer(object, "shared_bytes", shared_bytes);
    tp_json_set_integer(object, "blocks_per_sm", blocks_per_sm);
    double resident = (double)(blocks_per_sm * tp_round_up(threads, WARP));
    json_object_set_new(object, "occupancy", json_real(resident / most_threads));
}
