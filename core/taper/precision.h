/* Number formats, scaled products and loss scaling. */

/* ---- Formats ---- */

typedef struct {
    tp_dtype stored; /* TP_HIF8, TP_E4M3 or TP_E5M2; -1 for a format that no dtype holds */
    int mantissa;    /* stored bits, at most 22; not for HiF8 */
    double normal;   /* the power of two below which the step stops shrinking; not for HiF8 */
    double largest;  /* finite value */
    double overflow; /* what a larger magnitude becomes unless the cast saturates: infinity, NaN or `largest` */
} tp_number_format;

/* The format of TP_HIF8, TP_E4M3 or TP_E5M2; NULL for another dtype. */
const tp_number_format *tp_number_format_of(tp_dtype stored);

/* HiF8 has AWAY, ZERO, STOCHASTIC and HYBRID; the other formats have all but HYBRID. */
enum { TP_ROUND_EVEN, TP_ROUND_AWAY, TP_ROUND_ZERO, TP_ROUND_STOCHASTIC, TP_ROUND_HYBRID };

typedef struct {
    int rounding;
    bool saturate; /* clamp to the largest value; a non-finite input then raises TP_FLAG_OVERFLOW */
    bool nan_to_zero;
    bool report_clipping; /* so does a finite input that is clamped: for gradients with no scale of their own */
} tp_cast_options;

/* `x` times `scale` (NULL: 1), rounded once to the format: as float32 values, or stored in the format's dtype, with
 * HiF8 presenting float32. Neither has a gradient. */
tp_tensor *tp_round_to(tp_tensor *x, tp_tensor *scale, const tp_number_format *format, const tp_cast_options *options);
tp_tensor *tp_encode_as(tp_tensor *x, tp_tensor *scale, tp_dtype stored, const tp_cast_options *options);
/* An alias of `y` whose gradient goes unchanged to `x`, which has the same shape. */
tp_tensor *tp_straight_through(tp_tensor *x, tp_tensor *y);

/* A HiF8 tensor that presents x's dtype if that is float16 or bfloat16, else float32. Gradients pass straight through.
 */
tp_tensor *tp_hif8_cast(tp_tensor *x, const tp_cast_options *options);
/* The same codes with another nominal dtype. */
tp_tensor *tp_hif8_to_dtype(tp_tensor *x, tp_dtype dtype);

/* ---- Block formats ---- */

/* Reductions over a power of two of neighbours, up to this many, fuse with everything around them. */
enum { TP_LONGEST_RUN = 256 };

/* The last dimension, a power of two up to TP_LONGEST_RUN, times Sylvester's Hadamard matrix of ones and minus ones. */
tp_tensor *tp_hadamard(tp_tensor *x);
/* tp_contiguous of tp_permute, with no gradient, as a loop in the order of `x`. It can join the kernel that makes `x`,
 * and for a matrix also the block kernels that read the result. */
tp_tensor *tp_permuted_copy(tp_tensor *x, const int *order);
/* If the graph being recorded joined the matrix `x` from runs of its columns, gives those, with no gradient. What is
 * computed from them can share the kernels that make them. `*count` is the room in `parts`, and becomes their number or
 * 0. */
tp_status tp_column_parts(tp_tensor *x, int *count, tp_tensor **parts);
/* If that graph made the matrix `x` by copying rows of a shorter one, gives that one, the row that each copy is of, and
 * perhaps a flag for each that is false where zeros took its place. Otherwise it leaves the three places alone. */
tp_status tp_row_origin(tp_tensor *x, tp_tensor **origin);
/* Uniform float32 multiples of 2^-16 below 1, at half the cost of tp_random. */
tp_tensor *tp_random_dither(int rank, const int64_t *shape, tp_device device);

/* ---- Scaled products ---- */

enum { TP_SCALE_BLOCK = 128 };

/* A matrix (rows, k), or a batch of them with no block scales, that stands for `values` times `scale`. */
typedef struct {
    tp_tensor *values;
    tp_tensor *scale; /* float32: NULL, one element, or one for each block of block_rows x TP_SCALE_BLOCK */
    int block_rows;   /* 0, 1 or TP_SCALE_BLOCK; blocks need tp_has_fp8_products */
} tp_factor;

/* Whether the device multiplies e4m3 and e5m2 on its tensor cores, with `blocks` under block scales. */
bool tp_has_fp8_products(tp_device device, bool blocks);
/* Whether it reads a column-major `a` of such a product where that lies, if there are no block scales and no `fast`. */
bool tp_transposes_fp8(tp_device device);
/* `a` times the transpose of `b`, plus `bias` unless that is NULL, as `dtype`. Any sizes and strides will do. With
 * `fast`, FP8 tensor cores may accumulate with fewer bits. Has no gradient. */
tp_tensor *tp_scaled_product(const tp_factor *a, const tp_factor *b, tp_tensor *bias, tp_dtype dtype, bool fast);

/* ---- Loss scaling ---- */

enum {
    TP_UNSCALE_IEEE,      /* multiplies everything */
    TP_UNSCALE_SATURATING /* also reads and resets TP_FLAG_OVERFLOW; multiplies nothing if it finds a fault */
};

/* Multiplies `grads` by `inv_scale` in place, and sets `found_inf` to 1 if a value is infinite or NaN before or after.
 * Both are one-element float32 tensors. Never waits for the device. Unless NULL, `slow` receives whether eager code on
 * a GPU had to plan kernels for the list, because a gradient has gaps between its elements or only 8 bits. */
tp_status tp_unscale(int count, tp_tensor *const *grads, tp_tensor *found_inf, tp_tensor *inv_scale, int mode,
                     bool *slow);

/* ---- Anomaly mode ---- */

/* From here on, every op that runs or is traced also checks whether it made a NaN or an infinity that its inputs did
 * not have. The check stays part of a traced program. */
void tp_anomaly_begin(void);
/* Says where the ops that follow were written, such as "model.lua:12". */
void tp_anomaly_locate(const char *line);
void tp_anomaly_end(void);
/* Waits for the devices, and forgets what they found. `report` receives the line, layer and op of the first anomaly, or
 * NULL; the text lasts until the next call. */
tp_status tp_anomaly_take(const char **report);
