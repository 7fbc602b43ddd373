/* The convolution routines, one for each tp_convolution_part. The inputs are the other two parts. All three are
 * contiguous and of one dtype, and the sums are float32 or wider. */
#ifndef TP_CONVOLUTION_H
#define TP_CONVOLUTION_H

#include "ir/graph.h"

enum { TP_CONVOLUTION_PARTS = TP_FEATURES + 1, TP_CONVOLUTION_RANK = TP_CONVOLUTION_DIMS + 2 };

/* It is hashed, so it has no padding. Past `dims`, the convolution has sizes of 1 and no padding. */
typedef struct {
    tp_convolution c;
    int32_t part;
    int16_t dtype;
    bool tf32, repeatable;
} tp_convolution_settings;

/* How many windows fit along a dimension. */
int64_t tp_convolution_windows(const tp_convolution *c, int d);
/* Fills in the dims + 2 sizes of a part. */
void tp_convolution_shape(const tp_convolution *c, tp_convolution_part part, int64_t *shape);
double tp_convolution_flops(const tp_node *node);

/* Which part is input `index` of the routine for `part`. */
static inline tp_convolution_part tp_convolution_input(int part, int index) { return index + (index >= part); }

/* An array of tp_routine by part, for a backend that serves them all with one pair of functions. */
/* clang-format off */
#define TP_CONVOLUTION_ROUTINES(prepare, go)                                                                           \
    {{"conv_transpose", prepare, .run = (go), .flops = tp_convolution_flops, .sets_layout = true},                     \
     {"conv_weight_grad", prepare, .run = (go), .flops = tp_convolution_flops},                                        \
     {"conv", prepare, .run = (go), .flops = tp_convolution_flops, .sets_layout = true}}
/* clang-format on */

#endif
