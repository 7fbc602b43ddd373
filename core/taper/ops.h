/* The primitive ops. Each records its gradient. A set of dimensions is a bit mask. */

/* ---- Views ---- */

tp_tensor *tp_detach(tp_tensor *x);
/* One size may be -1. tp_view fails where tp_reshape would copy. */
tp_tensor *tp_view(tp_tensor *x, int rank, const int64_t *shape);
tp_tensor *tp_reshape(tp_tensor *x, int rank, const int64_t *shape);
tp_tensor *tp_permute(tp_tensor *x, const int *order);
tp_tensor *tp_transpose(tp_tensor *x, int a, int b);
/* A size of -1 keeps that dimension. */
tp_tensor *tp_expand(tp_tensor *x, int rank, const int64_t *shape);
tp_tensor *tp_slice(tp_tensor *x, int dim, int64_t first, int64_t length, int64_t step);
tp_tensor *tp_select(tp_tensor *x, int dim, int64_t index);
tp_tensor *tp_unsqueeze(tp_tensor *x, int dim);
tp_status tp_split(tp_tensor *x, int dim, int count, const int64_t *lengths, tp_tensor **parts);
/* Any view of x's storage; `offset` counts from the start of the storage. */
tp_tensor *tp_as_strided(tp_tensor *x, int rank, const int64_t *shape, const int64_t *strides, int64_t offset);
/* The same bytes read as `stored`, which has the same width, and presented as `dtype`. Has no gradient. */
tp_tensor *tp_reinterpret(tp_tensor *x, tp_dtype stored, tp_dtype dtype);

/* ---- Copies ---- */

tp_tensor *tp_cast(tp_tensor *x, tp_dtype dtype);
tp_tensor *tp_to_device(tp_tensor *x, tp_device device);
tp_tensor *tp_clone(tp_tensor *x);
tp_tensor *tp_contiguous(tp_tensor *x);
tp_tensor *tp_cat(int count, tp_tensor *const *parts, int dim);
tp_tensor *tp_flip(tp_tensor *x, unsigned dims);
/* Writes `source`, broadcast and cast, through `target`. Every in-place op ends here. */
tp_status tp_copy(tp_tensor *target, tp_tensor *source);
/* Until the matching end, every in-place write happens only if the one-element `flag` is non-zero. */
tp_status tp_when_begin(tp_tensor *flag);
void tp_when_end(void);

/* ---- Pointwise ops, from the table in core/ir/op_table.h ---- */

typedef struct {
    const char *name, *help; /* no help: the op is internal */
    int arity;
} tp_op_info;

/* NULL past the last op. */
const tp_op_info *tp_op_describe(int op);
/* Operands past the op's arity are NULL. */
tp_tensor *tp_apply(int op, tp_tensor *a, tp_tensor *b, tp_tensor *c, tp_tensor *d);
/* The op's result written back through `a`. */
tp_status tp_apply_in_place(int op, tp_tensor *a, tp_tensor *b, tp_tensor *c, tp_tensor *d);
/* Evaluates text such as "a * exp(-b) + 1" over the operands a, b, c and d. */
tp_tensor *tp_formula(const char *text, tp_tensor *a, tp_tensor *b, tp_tensor *c, tp_tensor *d);

/* ---- New values ---- */

/* `value` is a tp_scalar or a tp_integer. */
tp_tensor *tp_full(int rank, const int64_t *shape, tp_tensor *value, tp_dtype dtype, tp_device device);
/* int64 0, 1, ..., count - 1. */
tp_tensor *tp_iota(int64_t count, tp_device device);
/* float32 in [0, 1), or with `bits` int64 in [0, 2^32). Each call advances the device's stream by one. */
tp_tensor *tp_random(int rank, const int64_t *shape, bool bits, tp_device device);
/* The device's stream as int64 {seed, offset}: save it with tp_clone and restore it with tp_copy. */
tp_tensor *tp_random_state(tp_device device);

/* ---- Reductions, indexing, ordering ---- */

enum { TP_SUM, TP_PRODUCT, TP_MAX, TP_MIN };

/* Accumulates in float32 or wider, and gives `dtype`; -1 picks PyTorch's. */
tp_tensor *tp_reduce(int reducer, tp_tensor *x, unsigned dims, bool keepdim, tp_dtype dtype);
tp_tensor *tp_cumsum(tp_tensor *x, int dim);
/* The int64 positions that sort `x` along `dim`. The sort is stable, and NaN is the largest value. */
tp_tensor *tp_argsort(tp_tensor *x, int dim, bool descending);
/* `index` clamped into [0, limit). A value outside that range is an error at the device's next read. */
tp_tensor *tp_check_index(tp_tensor *index, int64_t limit);
tp_tensor *tp_gather(tp_tensor *x, int dim, tp_tensor *index);
/* A copy of `x` with `source` written, or added, at `index` along `dim`. */
tp_tensor *tp_scatter(tp_tensor *x, int dim, tp_tensor *index, tp_tensor *source, bool add);

/* Sticky int64 flags that kernels raise on the device. */
enum { TP_FLAG_BAD_INDEX, TP_FLAG_OVERFLOW, TP_FLAG_COUNT };
/* A bool scalar that says whether an earlier op raised the flag; `reset` then lowers it. */
tp_tensor *tp_flag_read(tp_device device, int flag, bool reset);

/* ---- Matrix products ---- */

/* PyTorch's matmul: vectors, matrices and broadcast batches. */
tp_tensor *tp_matmul(tp_tensor *a, tp_tensor *b);
/* x times the transpose of `weight`, plus `bias` unless that is NULL. */
tp_tensor *tp_linear(tp_tensor *x, tp_tensor *weight, tp_tensor *bias);
/* For a grouped product on a GPU. The tensors are float32, or NULL. */
typedef struct {
    tp_tensor *groups;              /* (groups): multiplies each group's sums */
    tp_tensor *a_blocks, *b_blocks; /* or for FP8, a row for each 128 along the sum, over all the operand's rest */
    bool fast;                      /* FP8 tensor cores may accumulate with fewer bits */
} tp_grouped_scales;
/* Group g is the rows of `a` (rows, k) from ends[g - 1] to ends[g], which are int32 and must neither fall nor pass the
 * rows. With a stack b (groups, k, n), gives each group times its matrix, and zeros past the last. With b (rows, n),
 * gives the stack of each group's transpose times its rows of b. The operands are rounded to `operands`; if that is
 * e4m3 or e5m2, each must be one of those already, and the ends multiples of 128. `scales` may be NULL. No gradient. */
tp_tensor *tp_grouped_product(tp_tensor *a, tp_tensor *b, tp_tensor *ends, tp_dtype operands, tp_dtype dtype,
                              const tp_grouped_scales *scales);
/* Passes on the bool `valid`. If it is false, the device's next read reports a grouped product's counts as bad. */
tp_tensor *tp_check_counts(tp_tensor *valid);
/* Whether x's device has that op for such rows and such a stack. */
bool tp_has_grouped_product(tp_tensor *x, tp_tensor *weights, tp_dtype operands);
