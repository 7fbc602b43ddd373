/* Convolutions over one to three dimensions, with the channels last. */

enum { TP_CONVOLUTION_DIMS = 3 };

/* Entries past `dims` are ignored. */
typedef struct {
    int32_t dims, batch, channels, filters, groups;
    int32_t image[TP_CONVOLUTION_DIMS], kernel[TP_CONVOLUTION_DIMS];
    int32_t stride[TP_CONVOLUTION_DIMS], padding[TP_CONVOLUTION_DIMS], dilation[TP_CONVOLUTION_DIMS];
} tp_convolution;

/* A convolution relates three tensors, and each follows from the other two:
 *   images    (batch, image..., channels), by the transposed convolution, which is also their gradient
 *   weight    (filters, kernel..., channels / groups), by its gradient
 *   features  (batch, one size for the windows along each dimension, filters), by the cross-correlation */
typedef enum { TP_IMAGES, TP_WEIGHT, TP_FEATURES } tp_convolution_part;

/* `part` from the other two, given in that order, plus `bias` along its last dimension unless that is NULL. Sums are
 * float32 or wider. With a `dtype` of -1, autocast applies as in tp_matmul. */
tp_tensor *tp_convolve(const tp_convolution *c, tp_convolution_part part, tp_tensor *a, tp_tensor *b, tp_tensor *bias,
                       tp_dtype dtype);
/* TP_UNAVAILABLE, with the reason, if the device has no kernel for that part of `dtype`. */
tp_status tp_check_convolution(const tp_convolution *c, tp_convolution_part part, tp_dtype dtype, tp_device device);
