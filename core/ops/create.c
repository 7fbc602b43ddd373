/* Ops that make values from nothing: constants, counts, random numbers, and the device's flags. */
#include "ops/ops.h"

static tp_tensor *fresh(const char *op, int rank, const int64_t *shape, tp_dtype dtype, tp_device device) {
    tp_layout layout;
    if (tp_layout_make(&layout, rank, shape, dtype, device)) return tp_refuse("%s: %s", op, tp_last_error());
    return tp_device_ready(device) ? NULL : tp_result(&layout);
}

tp_tensor *tp_full(int rank, const int64_t *shape, tp_tensor *value, tp_dtype dtype, tp_device device) {
    tp_tensor *y = value ? fresh("full", rank, shape, dtype, device) : NULL;
    if (y && value->storage) return tp_refuse("full: the value must be a number");
    return !y || tp_check_number("full", dtype, value) || tp_write(y, value, false) ? NULL : y;
}

tp_tensor *tp_full_like(const tp_layout *like, double value, tp_dtype dtype) {
    return tp_full(like->rank, like->shape, tp_scalar(value), dtype, like->device);
}

/* Fills `y` with `op` of the operands given and then the element's index. `operands` has room for two more. */
static tp_tensor *from_index(tp_tensor *y, int op, int given, tp_operand *operands) {
    operands[given] = (tp_operand){TP_INDEX, TP_INT64, .value = -1, .map = tp_map_identity(tp_numel(y))};
    operands[given + 1] = tp_operand_of(y, &y->layout);
    tp_node node = {
        TP_MAP, op, TP_INT64, tp_numel(y), .input_count = given + 1, .output_count = 1, .operands = operands};
    return node.count && tp_emit(y->layout.device, &node) ? NULL : y;
}

tp_tensor *tp_iota(int64_t count, tp_device device) {
    tp_tensor *y = fresh("arange", 1, &count, TP_INT64, device);
    tp_operand operands[2];
    return y ? from_index(y, TP_OP_copy, 0, operands) : NULL;
}

tp_tensor *tp_random_state(tp_device device) {
    if (tp_device_ready(device)) return NULL;
    return tp_tensor_new(tp_device_stream(device), &(tp_layout){device, TP_INT64, TP_INT64, 1, 0, {2}, {1}});
}

static tp_tensor *draw(tp_tensor *y, int op) {
    tp_tensor *state = y ? tp_random_state(y->layout.device) : NULL;
    if (!state) return NULL;
    tp_operand operands[4];
    for (int word = 0; word < 2; word++)
        operands[word] =
            tp_operand_of(state, &(tp_layout){y->layout.device, TP_INT64, TP_INT64, 1, word, {tp_numel(y)}, {0}});
    if (!from_index(y, op, 2, operands)) return NULL;
    /* Adding {0, 1} replaces the whole state, which lets a graph fold many advances into one. */
    return tp_apply_in_place(TP_OP_add, state, tp_iota(2, y->layout.device), NULL, NULL) ? NULL : y;
}

tp_tensor *tp_random(int rank, const int64_t *shape, bool bits, tp_device device) {
    size_t scope = tp_scope_begin();
    tp_fuse_begin();
    return tp_fuse_leave(scope, draw(fresh("rand", rank, shape, bits ? TP_INT64 : TP_FLOAT32, device),
                                     bits ? TP_OP_random_bits : TP_OP_random_unit));
}

tp_tensor *tp_random_dither(int rank, const int64_t *shape, tp_device device) {
    size_t scope = tp_scope_begin();
    tp_fuse_begin();
    return tp_fuse_leave(scope, draw(fresh("rand", rank, shape, TP_FLOAT32, device), TP_OP_random_dither));
}

/* ---- Flags ---- */

typedef struct {
    int flag;
    bool reset;
} FlagSettings;

/* The word after the flags that kernels use is never written, and serves as a zero to copy from. */
static tp_status read_flag(const tp_call *call) {
    enum { ZERO_AT = 16 };
    const FlagSettings *settings = call->settings;
    const tp_device_api *api = tp_device_api_of(call->device);
    int64_t *flags = tp_device_flags(call->device);
    TP_TRY(api->copy(call->device, call->outputs->data, flags + settings->flag, sizeof *flags));
    return settings->reset ? api->copy(call->device, flags + settings->flag, flags + ZERO_AT, sizeof *flags) : TP_OK;
}

tp_tensor *tp_flag_read(tp_device device, int flag, bool reset) {
    static const tp_routine reading = {"read_flag", .run = read_flag},
                            resetting = {"reset_flag", .run = read_flag, .has_effects = true};
    if (flag < 0 || flag >= TP_FLAG_COUNT) return tp_refuse("%d is not a flag", flag);
    size_t scope = tp_scope_begin();
    tp_fuse_begin(); /* a reset must not happen without its result */
    tp_tensor *word = fresh("flag", 0, NULL, TP_INT64, device);
    tp_call_request request = {reset ? &resetting : &reading, 0,        1, NULL, &word, &(FlagSettings){flag, reset},
                               sizeof(FlagSettings),          1 << flag};
    return tp_fuse_leave(scope, !word || tp_emit_call(&request) ? NULL : tp_binary(ne, word, tp_integer(0)));
}

tp_tensor *tp_empty(int rank, const int64_t *shape, tp_dtype dtype, tp_device device) {
    tp_layout layout;
    if (tp_layout_make(&layout, rank, shape, dtype, device) || tp_device_ready(device)) return NULL;
    tp_tensor *x = tp_result(&layout);
    return !x || tp_record_blank(x->storage) ? NULL : x;
}
