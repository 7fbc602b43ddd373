#include "ir/convolution.h"

_Static_assert(sizeof(tp_convolution_settings) <= TP_SETTINGS_BYTES, "a node holds the settings");

int64_t tp_convolution_windows(const tp_convolution *c, int d) {
    int64_t room = c->image[d] + 2 * (int64_t)c->padding[d] - (c->kernel[d] - 1) * (int64_t)c->dilation[d] - 1;
    return room < 0 ? 0 : room / c->stride[d] + 1;
}

void tp_convolution_shape(const tp_convolution *c, tp_convolution_part part, int64_t *shape) {
    shape[0] = part == TP_WEIGHT ? c->filters : c->batch;
    for (int d = 0; d < c->dims; d++)
        shape[d + 1] = part == TP_IMAGES   ? c->image[d]
                       : part == TP_WEIGHT ? c->kernel[d]
                                           : tp_convolution_windows(c, d);
    shape[c->dims + 1] = part == TP_IMAGES ? c->channels : part == TP_WEIGHT ? c->channels / c->groups : c->filters;
}

double tp_convolution_flops(const tp_node *node) {
    const tp_convolution *c = &((const tp_convolution_settings *)node->settings)->c;
    double flops = 2.0 * c->batch * c->filters * c->channels / c->groups;
    for (int d = 0; d < c->dims; d++) flops *= (double)tp_convolution_windows(c, d) * c->kernel[d];
    return flops;
}
