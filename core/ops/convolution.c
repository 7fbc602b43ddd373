/* Convolutions. Each of the three parts is linear in the other two, so the gradient of one input is again a
 * convolution: of the other input and the result's gradient. */
#include "ops/ops.h"

enum { VECTOR = 8 }; /* 16-bit elements in 16 bytes */

/* ---- Shapes ---- */

/* Checks `given`, and fills in the settings that depend on it and on the modes. */
static tp_status settings_for(const tp_convolution *given, tp_convolution_part part,
                              tp_convolution_settings *settings) {
    *settings = (tp_convolution_settings){*given, (int32_t)part, .tf32 = tp_mode.tf32, tp_mode.repeatable};
    tp_convolution *c = &settings->c;
    bool valid = (unsigned)part < TP_CONVOLUTION_PARTS && c->dims > 0 && c->dims <= TP_CONVOLUTION_DIMS &&
                 c->batch >= 0 && c->channels >= 0 && c->filters >= 0 && c->groups > 0 &&
                 c->channels % c->groups == 0 && c->filters % c->groups == 0;
    for (int d = 0; valid && d < TP_CONVOLUTION_DIMS; d++) {
        if (d >= c->dims) c->image[d] = c->kernel[d] = c->stride[d] = c->dilation[d] = 1, c->padding[d] = 0;
        valid = c->image[d] >= 0 && c->kernel[d] > 0 && c->stride[d] > 0 && c->dilation[d] > 0 && c->padding[d] >= 0 &&
                tp_convolution_windows(c, d) > 0;
    }
    return valid ? TP_OK
                 : tp_fail(TP_INVALID, "convolution: needs 1 to 3 dimensions, groups that divide the channels and the "
                                       "filters, positive strides and dilations, and a window that fits the image");
}

static tp_status layout_of(const tp_convolution *c, int part, tp_dtype dtype, tp_device device, tp_layout *layout) {
    int64_t shape[TP_CONVOLUTION_RANK];
    tp_convolution_shape(c, part, shape);
    return tp_layout_make(layout, c->dims + 2, shape, dtype, device);
}

static bool is_empty(const tp_convolution *c) {
    return !c->batch || !c->channels || !c->filters || !c->image[0] || !c->image[1] || !c->image[2];
}

/* ---- Strides as channels ---- */

/* Tensor cores take a tap's channels 16 bytes or more at a time, so a few channels waste most of them, and cuDNN's
 * kernels for a strided single tap are slow. Both are faster with each block of stride x stride pixels as one pixel. */
static bool gains_from_blocks(const tp_convolution_settings *settings, const tp_backend *backend) {
    const tp_convolution *c = &settings->c;
    bool strided = false, plain = c->groups == 1, single = true;
    for (int d = 0; d < c->dims; d++) {
        strided |= c->stride[d] > 1;
        plain &= c->dilation[d] == 1;
        single &= c->kernel[d] == 1;
    }
    return backend->check_convolution && settings->part == TP_FEATURES && tp_dtype_size(settings->dtype) == 2 &&
           strided && plain && (single || c->channels < VECTOR);
}

/* How many of a block's pixels along `d` the kernel touches. */
static int64_t block_side(const tp_convolution *c, int d) { return tp_min(c->kernel[d], c->stride[d]); }

/* The convolution over blocks. Each pixel of a block gets `*channels`, with zeros added to fill vectors. */
static tp_convolution over_blocks(const tp_convolution *c, int64_t *channels) {
    tp_convolution blocked = *c;
    int64_t pixels = 1;
    for (int d = 0; d < c->dims; d++) {
        blocked.kernel[d] = (int32_t)tp_ceil_div(c->kernel[d], c->stride[d]);
        blocked.image[d] = (int32_t)tp_convolution_windows(c, d) + blocked.kernel[d] - 1;
        blocked.stride[d] = 1;
        blocked.padding[d] = 0;
        pixels *= block_side(c, d);
    }
    for (*channels = c->channels; *channels * pixels % VECTOR;) ++*channels;
    blocked.channels = (int32_t)(*channels * pixels);
    return blocked;
}

/* The images or the weight, as `counts` blocks that start `before` it. What lies outside it is zeros. */
static tp_tensor *in_blocks(tp_tensor *x, const tp_convolution *c, const int32_t *counts, const int32_t *before,
                            int64_t channels) {
    int last = c->dims + 1;
    tp_layout frame = x->layout;
    bool inside = channels == frame.shape[last];
    frame.shape[last] = channels;
    for (int d = 0; d < c->dims; d++) {
        frame.shape[d + 1] =
            tp_max((counts[d] - 1) * (int64_t)c->stride[d] + block_side(c, d), before[d] + x->layout.shape[d + 1]);
        inside &= frame.shape[d + 1] == x->layout.shape[d + 1];
    }
    if (!inside) {
        tp_tensor *framed = tp_full_like(&frame, 0, frame.dtype), *place = framed;
        for (int d = 1; d <= last; d++) place = tp_slice(place, d, d < last ? before[d - 1] : 0, x->layout.shape[d], 1);
        if (tp_write(place, x, false)) return NULL;
        x = framed;
    }
    tp_layout blocks = x->layout;
    blocks.rank = 2 * last;
    for (int d = 0; d < c->dims; d++) {
        blocks.shape[d + 1] = counts[d];
        blocks.strides[d + 1] = x->layout.strides[d + 1] * c->stride[d];
        blocks.shape[last + d] = block_side(c, d);
        blocks.strides[last + d] = x->layout.strides[d + 1];
    }
    blocks.shape[blocks.rank - 1] = channels;
    blocks.strides[blocks.rank - 1] = 1;
    tp_tensor *copy = tp_clone(tp_alias(x, &blocks));
    blocks.shape[last] = -1;
    return tp_view(copy, last + 1, blocks.shape);
}

/* ---- One part, without a gradient ---- */

/* Sets the dtype that the routine works in, for operands and a result of these. */
static void choose_dtype(tp_convolution_settings *settings, const tp_backend *backend, tp_dtype operands,
                         tp_dtype result) {
    bool as_given = backend->matmul_dtypes >> operands & 1 && result == operands;
    settings->dtype = (int16_t)(as_given ? operands : tp_dtype_compute(operands));
    settings->tf32 |= tp_dtype_size(operands) <= 2; /* TF32 holds such values, so their products stay exact */
}

tp_status tp_check_convolution(const tp_convolution *c, tp_convolution_part part, tp_dtype dtype, tp_device device) {
    tp_convolution_settings settings;
    TP_TRY(settings_for(c, part, &settings));
    TP_TRY(tp_device_ready(device));
    if (!tp_dtype_name(dtype) || !tp_dtype_is_float(dtype))
        return tp_fail(TP_INVALID, "convolution: the dtype must be floating");
    const tp_backend *backend = tp_backend_of(tp_imitated(device));
    if (!backend->check_convolution || is_empty(&settings.c)) return TP_OK;
    choose_dtype(&settings, backend, dtype, dtype);
    if (gains_from_blocks(&settings, backend)) settings.c = over_blocks(&settings.c, &(int64_t){0});
    return backend->check_convolution(tp_imitated(device), &settings);
}

/* `x` as `dtype`, contiguous and on a 16-byte boundary. */
static tp_tensor *arranged(tp_tensor *x, tp_dtype dtype) {
    const tp_layout *given = &x->layout;
    bool aligned = ((uintptr_t)x->storage->data | (uint64_t)given->offset * tp_dtype_size(given->stored)) % 16 == 0;
    if (given->stored == dtype && aligned && tp_is_contiguous(x)) return tp_detach(x);
    tp_layout layout = tp_layout_dense(given, dtype);
    tp_tensor *y = tp_result(&layout);
    return tp_write(y, x, false) ? NULL : y;
}

/* The result has `dtype` or a wider one. */
static tp_tensor *compute(tp_convolution_settings settings, tp_tensor *const *operands, tp_dtype dtype) {
    const tp_backend *backend = tp_backend_for(operands[0]);
    choose_dtype(&settings, backend, operands[0]->layout.dtype, dtype);
    tp_layout layout;
    if (layout_of(&settings.c, settings.part, settings.dtype, operands[0]->layout.device, &layout)) return NULL;
    if (is_empty(&settings.c)) return tp_full_like(&layout, 0, dtype);
    tp_tensor *inputs[] = {arranged(operands[0], settings.dtype), arranged(operands[1], settings.dtype)};
    if (inputs[0] && inputs[1] && gains_from_blocks(&settings, backend)) {
        int64_t channels = 0;
        tp_convolution c = settings.c;
        settings.c = over_blocks(&c, &channels);
        inputs[0] = in_blocks(inputs[0], &c, settings.c.image, c.padding, channels);
        inputs[1] = in_blocks(inputs[1], &c, settings.c.kernel, settings.c.padding, channels);
    }
    tp_tensor *y = inputs[0] && inputs[1] ? tp_result(&layout) : NULL;
    tp_call_request request = {&backend->convolutions[settings.part], 2, 1, inputs, &y, &settings, sizeof settings, 0};
    return !y || tp_emit_call(&request) ? NULL : y;
}

/* ---- With its gradient ---- */

static tp_gradient_rule gradient;

/* Multiplies `inputs[0]` and `inputs[1]` rounded to `rounded`, and adds `inputs[2]` if there is one. */
static tp_tensor *convolve(const tp_convolution *c, int part, tp_tensor *const *inputs, tp_dtype rounded,
                           tp_dtype dtype) {
    tp_convolution_settings settings;
    if (settings_for(c, part, &settings)) return NULL;
    tp_tensor *operands[] = {arranged(inputs[0], rounded), arranged(inputs[1], rounded)};
    if (!operands[0] || !operands[1]) return NULL;
    size_t scope = tp_scope_begin();
    tp_fuse_begin();
    tp_tensor *y = compute(settings, operands, dtype);
    if (inputs[2]) y = tp_binary(add, y, tp_cast(tp_detach(inputs[2]), dtype));
    y = tp_fuse_leave(scope, tp_cast(y, dtype));
    tp_tensor *saved[] = {tp_requires_grad(inputs[1]) ? operands[0] : NULL,
                          tp_requires_grad(inputs[0]) ? operands[1] : NULL};
    tp_tape_notes notes = {.op = part, .convolution = *c, .second_order = true, .saves_casts = true};
    return !y || tp_tape_record(&(tp_tape_entry){"convolution", gradient, 3, 1, 2, inputs, &y, saved, &notes}) ? NULL
                                                                                                               : y;
}

static tp_status gradient(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results) {
    int made = node->notes.op;
    results[2] = grads[0];
    for (int i = 0; i < 2; i++) {
        if (!tp_wanted(node, i)) continue;
        tp_tensor *other = tp_saved(node, !i);
        bool other_first = (int)tp_convolution_input(made, !i) < made;
        tp_tensor *inputs[] = {other_first ? other : grads[0], other_first ? grads[0] : other, NULL};
        tp_dtype dtype = other->layout.dtype; /* a float32 weight's too: cuDNN's kernels for a wider result are slow */
        results[i] = convolve(&node->notes.convolution, tp_convolution_input(made, i), inputs, dtype, dtype);
        TP_TRY(tp_made(results[i]));
    }
    return TP_OK;
}

tp_tensor *tp_convolve(const tp_convolution *c, tp_convolution_part part, tp_tensor *a, tp_tensor *b, tp_tensor *bias,
                       tp_dtype dtype) {
    static const char op[] = "convolution";
    tp_tensor *inputs[] = {a, b, bias};
    tp_convolution_settings settings;
    tp_layout expected;
    if (settings_for(c, part, &settings)) return NULL;
    for (int i = 0; i < 2 + (bias != NULL); i++) {
        if (!tp_given(op, inputs[i]) || !tp_same_device(op, a, inputs[i])) return NULL;
        if (layout_of(c, i < 2 ? tp_convolution_input(part, i) : part, TP_FLOAT32, TP_CPU, &expected)) return NULL;
        if (i == 2) expected = (tp_layout){.rank = 1, .shape = {expected.shape[expected.rank - 1]}};
        if (!tp_dtype_is_float(inputs[i]->layout.dtype) || !tp_layout_same_shape(&expected, &inputs[i]->layout))
            return tp_refuse("%s: operand %d must be floating and of shape %s, not %s %s", op, i + 1,
                             tp_shape_text(expected.rank, expected.shape), tp_dtype_name(inputs[i]->layout.dtype),
                             TP_SHAPE_TEXT(inputs[i]));
    }
    if (dtype >= 0 && (!tp_dtype_name(dtype) || !tp_dtype_is_float(dtype)))
        return tp_refuse("%s: the result must be floating", op);
    if (dtype >= 0) return convolve(c, part, inputs, tp_dtype_promote(a->layout.dtype, b->layout.dtype), dtype);
    return tp_product_dtype(op, a, b, &dtype) ? NULL : convolve(c, part, inputs, dtype, dtype);
}
